"""Responses as a matrix of trials or frames, with their labels in the same file or in another.

The matrix is a MATLAB variable, a NumPy file, or the columns of a table. The layout's columns are variables.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from pentimento.common import InputError, format_list, prefix_errors
from pentimento.common.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading import axes, frames
from pentimento.recordings.reading.arrays import Session, as_matrix, tabulate_keys
from pentimento.recordings.reading.columns import UNNAMED, match_columns
from pentimento.recordings.reading.conditions import evaluate_conditions, list_condition_names
from pentimento.recordings.reading.files import read_array, read_sheet
from pentimento.recordings.reading.locations import FileLocation
from pentimento.recordings.reading.matlab import MAP, read_variables
from pentimento.recordings.reading.metadata import SourceMetadata
from pentimento.recordings.reading.numbers import read_finite_numbers, read_numbers
from pentimento.recordings.reading.sidecars import Sidecar, find_sidecar, require_sidecar
from pentimento.recordings.reading.spellings import read_labels

_TABLE = "the table"
"""The variable that a table's channels are."""


class _RawDay(NamedTuple):
    """One day of a file, as it was saved."""

    name: str
    responses: Any
    keys: dict[str, Any]


@dataclass(frozen=True)
class ArrayFile:
    """A file of responses. A repair's `metadata` is used only where the file does not tell, as without labels."""

    location: FileLocation
    layout: Layout
    metadata: SourceMetadata

    @cached_property
    def variables(self) -> dict[str, Any]:
        """Read the file's arrays, by name."""
        path = self.location.path
        if path.suffix.lower() == ".mat":
            return read_variables(path)
        if path.suffix.lower() != ".npy":
            return self._split_table(read_sheet(path, []))
        if self.layout.labels and not self.layout.label_file:
            raise InputError("A NumPy file has no labels. Give --label-file, or give arrays to pentimento.trial_table.")
        iscell = path.with_name("iscell.npy")
        if not iscell.is_file():
            return {path.stem: read_array(path)}
        name = self.layout.response_column or path.stem  # Such as suite2p's F.
        return {name: read_array(path.with_name(f"{name.removesuffix('.npy')}.npy")), "iscell": read_array(iscell)}

    @cached_property
    def name(self) -> str:
        """Find the variable that holds the responses."""
        if self.layout.response_column:
            return _find_variable(self.layout.response_column, self.variables)
        known = self.metadata.responses or ("spks" if "iscell" in self.variables else None)
        if known and known in self.variables:
            return _find_variable(known, self.variables)
        others = {*self._variable_by_name.values(), "iscell"}
        names = [name for name in self.variables if name not in others and not name.endswith(MAP)]
        names = [name for name in names if _holds_matrices(self.variables[name])]
        if self.layout.labels and not (self.layout.label_file or self.layout.segment_file) and self._labels_are_nested:
            # Labels for each day need responses for each day.
            names = [name for name in names if isinstance(self.variables[name], list)] or names
        if len(names) != 1:
            variables = format_list(names or self.variables)
            raise InputError(
                f"Name the variable that holds the responses with --response-column. The variables are {variables}."
            )
        return names[0]

    @cached_property
    def by_trial(self) -> bool:
        """Tell whether each trial has a matrix of its own, with an axis of time."""
        if not self.layout.labels:
            return self.metadata.by_trial
        return _is_matrices(self.variables[self.name]) and not self._labels_are_nested

    @cached_property
    def label_file(self) -> Sidecar | None:
        """Find the label file. New trials need it only for their events."""
        layout = self.layout
        if not layout.label_file:
            return None
        if layout.labels or layout.event_column:
            return require_sidecar(self.location, layout.label_file, self.metadata.label_level)
        return find_sidecar(self.location, layout.label_file, self.metadata.label_level) if layout.id_columns else None

    @cached_property
    def cell_axes(self) -> list[int | None]:
        """Find the axis of the cells on each of the file's days, where the file or the user tells it."""
        return [self._infer_cell_axis(day) for day in self._days]

    def sessions(self, usual_axis: int | None) -> list[Session]:
        """Return the file's days. Those that do not show their cells' axis have the `usual_axis`."""
        sessions = []
        for day, own_axis in zip(self._days, self.cell_axes, strict=True):
            axis = usual_axis if own_axis is None else own_axis
            if axis is None:
                shape = np.shape(day.responses[0] if self.by_trial else day.responses)
                raise InputError(f"Either axis of {self.name!r}, of shape {shape}, could be the cells. {axes.ADVICE}")
            sessions.append(
                self._session_from_trials(day, axis) if self.by_trial else self._session_from_matrix(day, axis)
            )
        return sessions

    @cached_property
    def _days(self) -> list[_RawDay]:
        responses = self.variables[self.name]
        if self.by_trial:
            trials = [as_matrix(trial, f"Trial {row} of {self.name!r}") for row, trial in enumerate(responses, 1)]
            return [_RawDay(self.location.day, trials, self._keys)]
        if not _is_matrices(responses):
            return [_RawDay(self.location.day, as_matrix(responses, repr(self.name)), self._keys)]
        by_day = {key: _split_by_day(key, value, len(responses)) for key, value in self._keys.items()}
        days = []
        for index, matrix in enumerate(responses):
            keys = {key: values[index] for key, values in by_day.items()}
            days.append(_RawDay(str(index + 1), as_matrix(matrix, repr(self.name)), keys))
        return days

    @cached_property
    def _label_variables(self) -> dict[str, Any]:
        if self.label_file is None:
            return {}
        path = self.label_file.path
        with prefix_errors(path):
            if path.suffix.lower() == ".npy":
                # It has no names, so it holds the first variable that is wanted.
                name = self.layout.labels[0] if self.layout.labels else self.layout.event_column
                return {name or "": read_array(path)}
            if path.suffix.lower() == ".mat":
                return read_variables(path)
            return {str(name): column.to_numpy() for name, column in read_sheet(path, self._wanted_names).items()}

    @property
    def _wanted_names(self) -> list[str]:
        return [*self.layout.keys, *list_condition_names(self.layout.where), *filter(None, [self.layout.event_column])]

    @cached_property
    def _variable_by_name(self) -> dict[str, str]:
        """Find the variable that each wanted name stands for. New trials need only their events."""
        variables = self.variables | self._label_variables
        named = {}
        for name in self._wanted_names:
            try:
                named[name] = _find_variable(name, variables)
            except InputError:
                if self.layout.labels or name == self.layout.event_column:
                    raise
        return named

    @cached_property
    def _keys(self) -> dict[str, Any]:
        variables = self.variables | self._label_variables
        return {name: variables[variable] for name, variable in self._variable_by_name.items()}

    @property
    def _labels_are_nested(self) -> bool:
        return frames.is_nested(self._keys[self.layout.labels[0]])

    @cached_property
    def _segments(self) -> np.ndarray | None:
        if not self.layout.segment_file or not self.layout.labels:
            return None
        path = require_sidecar(self.location, self.layout.segment_file).path
        with prefix_errors(path):
            return frames.read_segments(path, self.layout.first_frame)

    def _split_table(self, table: pd.DataFrame) -> dict[str, Any]:
        """Split a table of frames into its keys and its channels. A cell map counts only the channels."""
        wanted = {name.casefold() for name in self._wanted_names}
        keys = [name for name in table if name.casefold() in wanted]
        ignored = match_columns(self.layout.ignore_columns, list(table), required=bool(self.layout.labels))
        channels = table.drop(columns=[*keys, *ignored, *table.columns[table.columns.str.fullmatch(UNNAMED)]])
        values = read_finite_numbers(channels) if self.layout.labels else read_numbers(channels)[0]
        return {name: table[name].to_numpy() for name in keys} | {_TABLE: pd.DataFrame(values, columns=[*channels])}

    def _read_iscell(self, matrix: np.ndarray) -> np.ndarray | None:
        """Return a mask of the rows of `matrix` that suite2p calls cells, if its flags fit them."""
        flags = self.variables.get("iscell", ())
        return flags[:, 0] > 0 if np.shape(flags) == (len(matrix), 2) else None

    def _read_events(self, day: _RawDay) -> np.ndarray:
        """Return the frame of each trial's event, from 0."""
        column = pd.DataFrame({self.layout.event_column: np.ravel(day.keys[self.layout.event_column or ""])})
        events = read_finite_numbers(column.set_axis(pd.RangeIndex(1, len(column) + 1, name="trial")))[:, 0]
        return events - (self.layout.first_frame or 0)

    def _infer_cell_axis(self, day: _RawDay) -> int | None:
        """Return the axis of the cells, or None if neither the file nor the user tells it."""
        layout = self.layout
        if self.by_trial:
            fixed = [axis for axis in (0, 1) if len({trial.shape[axis] for trial in day.responses}) == 1]
            if not fixed or (layout.cell_axis is not None and layout.cell_axis not in fixed):
                raise InputError(
                    f"{self.name!r} must hold one matrix for each trial, with the same cells in all of them."
                )
            if len(fixed) == 1:
                return fixed[0]
        elif self.name == _TABLE:
            return 1
        elif self._read_iscell(day.responses) is not None:
            return 0
        if layout.cell_axis is not None:
            return layout.cell_axis

        shape = np.shape(day.responses[0] if self.by_trial else day.responses)
        if not layout.labels:
            known = self.metadata.cells
            return axes.infer_axis_from_cell_counts(shape, [known[day.name]] if day.name in known else known.values())
        if self.by_trial:
            return None
        if layout.event_column:
            return axes.infer_axis_from_frames(shape, self._read_events(day), repr(self.name))
        if self._segments is not None:
            return axes.infer_axis_from_frames(shape, self._segments.mean(1), repr(self.name))
        labels = day.keys[layout.labels[0]]
        slack = frames.compute_slack(layout.bin_size)
        try:
            return axes.infer_axis_from_labels(shape, frames.count_labels(labels), repr(self.name), slack)
        except InputError as error:
            advice = " Say which frames they are for, with --segment-file." if frames.is_nested(labels) else ""
            raise InputError(f"{error}{advice}") from None

    def _session_from_trials(self, day: _RawDay, cell_axis: int) -> Session:
        """Average each trial's matrix over time."""
        series = [trial.T if cell_axis == 0 else trial for trial in day.responses]
        means = [
            frames.average_windows(trial, np.zeros(1), self.layout.window or (0, len(trial)))[0] for trial in series
        ]
        return self._select_trials(Session(day.name, np.array(means), day.keys))

    def _session_from_matrix(self, day: _RawDay, cell_axis: int) -> Session:
        """Make trials from a matrix: its rows, bins of its frames, or a window after each event."""
        layout = self.layout
        matrix = day.responses.T if cell_axis == 0 else day.responses
        iscell = self._read_iscell(day.responses)
        used = evaluate_conditions(layout.cells_where, self._get_variable, matrix.shape[1], layout.merge_spellings)
        cells = list(self.variables[_TABLE]) if self.name == _TABLE else None
        session = Session(day.name, matrix, day.keys, cells, used if iscell is None else used & iscell, iscell)
        if layout.event_column:
            if not layout.window:
                raise InputError(
                    "--event-column (event_column=) needs --window, which gives the frames to average after each event."
                )
            means = frames.average_windows(matrix, self._read_events(day), layout.window)
            return self._select_trials(replace(session, responses=means))
        if layout.window:
            raise InputError(
                "--window (window=) needs --event-column, which gives the frame at which each trial begins."
            )
        return self._bin(session) if layout.bin_size or self._segments is not None else self._select_trials(session)

    def _get_variable(self, name: str) -> Any:
        return self.variables[_find_variable(name, self.variables)]

    def _bin(self, session: Session) -> Session:
        """Describe each bin as its middle frame is described. Without a label there, it is left out."""
        layout = self.layout
        n_frames = len(session.responses)
        size = layout.bin_size or 1
        if size % 1:
            raise InputError(
                f"--bin-size is {size:g}, but it must be a whole number of frames. It is in seconds only for NWB files."
            )
        means, first_frames = frames.bin_frames(session.responses, int(size))
        middles = first_frames + int(size) // 2
        if not layout.labels:
            keys = {name: value for name, value in session.keys.items() if np.shape(value) in ((), (n_frames,))}
            rows = tabulate_keys(keys, n_frames, session.name).iloc[middles]
            return replace(session, responses=means, keys=dict(rows.items()), rows=first_frames)
        slack = frames.compute_slack(size)
        paired = frames.pair_with_labels(session.keys, layout.labels[0], n_frames, self._segments, slack, session.name)
        row_indices = paired.row_indices[middles]
        rows = paired.rows.iloc[row_indices]
        label_columns = [name for name in rows if name.partition("[")[0] in layout.labels]
        labels = rows[label_columns].apply(read_labels)
        kept = (row_indices >= 0) & (labels != "").all(axis=1).to_numpy()
        keys = dict(rows[kept].items())
        return self._select_trials(replace(session, responses=means[kept], keys=keys, notices=paired.notices))

    def _select_trials(self, session: Session) -> Session:
        """Keep the trials that meet the conditions, and drop the keys that only the conditions needed."""
        layout = self.layout
        rows = tabulate_keys(session.keys, len(session.responses), session.name)
        met = evaluate_conditions(layout.where, lambda name: rows[name].to_numpy(), len(rows), layout.merge_spellings)
        keys = {}
        for column in rows:
            variable = column.partition("[")[0]  # xy[1] is a column of xy.
            if column in layout.keys or variable in layout.keys:
                keys[column] = rows[column][met]
        return replace(session, responses=session.responses[met], keys=keys)


def _find_variable(wanted: str, variables: Mapping[str, object]) -> str:
    """Find a variable as `find_column` finds a column, or as the only field of that name in a struct."""
    fields = [name for name in variables if name.endswith(f".{wanted}")]
    try:
        name = fields[0] if len(fields) == 1 and wanted not in variables else find_column(wanted, variables)
    except InputError as error:
        raise InputError(str(error).replace("column", "variable", 2)) from None
    if variables[name] is None:
        raise InputError(
            f"{name!r} is a MATLAB object, which cannot be read. Save it as numbers, or as cellstr if it is text."
        )
    return name


def _is_matrices(value: object) -> bool:
    return isinstance(value, list) and bool(value) and getattr(value[0], "ndim", 0) == 2


def _holds_matrices(value: object) -> bool:
    return _is_matrices(value) or sparse.issparse(value) or getattr(value, "ndim", 0) >= 2


def _split_by_day(name: str, value: object, days: int) -> list[object]:
    if isinstance(value, str) or np.isscalar(value):
        return [value] * days
    if not isinstance(value, list | np.ndarray) or len(value) != days:
        raise InputError(f"{name!r} needs an entry for each of the {days} days.")
    return list(value)
