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

from pentimento.common import InputError, listed, titled
from pentimento.common.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading import axes, frames
from pentimento.recordings.reading.arrays import Session, as_matrix, key_columns
from pentimento.recordings.reading.columns import UNNAMED, matching_columns
from pentimento.recordings.reading.companions import Companion, companion_of, find_companion
from pentimento.recordings.reading.conditions import meeting, names_in
from pentimento.recordings.reading.files import read_array, read_sheet
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.matlab import MAP, read_variables
from pentimento.recordings.reading.numbers import finite_numbers, read_numbers
from pentimento.recordings.reading.places import Place
from pentimento.recordings.reading.spellings import labels_of

_TABLE = "the table"
"""The variable that a table's channels are."""


class _Day(NamedTuple):
    """One day of a file, as it was saved."""

    name: str
    responses: Any
    keys: dict[str, Any]


@dataclass(frozen=True)
class ArrayFile:
    """A file of responses. What a repair `found` is used only where the file does not tell, as without labels."""

    place: Place
    layout: Layout
    found: Found

    @cached_property
    def variables(self) -> dict[str, Any]:
        """Read the file's arrays, by name."""
        path = self.place.path
        if path.suffix.lower() == ".mat":
            return read_variables(path)
        if path.suffix.lower() != ".npy":
            return self._table_variables(read_sheet(path, []))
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
            return _find(self.layout.response_column, self.variables)
        known = self.found.responses or ("spks" if "iscell" in self.variables else None)
        if known and known in self.variables:
            return _find(known, self.variables)
        others = {*self._named.values(), "iscell"}
        names = [name for name in self.variables if name not in others and not name.endswith(MAP)]
        names = [name for name in names if _holds_matrices(self.variables[name])]
        if self.layout.labels and not (self.layout.label_file or self.layout.segment_file) and self._labels_in_parts:
            # Labels for each day need responses for each day.
            names = [name for name in names if isinstance(self.variables[name], list)] or names
        if len(names) != 1:
            variables = listed(names or self.variables)
            raise InputError(f"Name the responses with --response-column. The variables are {variables}.")
        return names[0]

    @cached_property
    def by_trial(self) -> bool:
        """Tell whether each trial has a matrix of its own, with an axis of time."""
        if not self.layout.labels:
            return self.found.by_trial
        return _is_matrices(self.variables[self.name]) and not self._labels_in_parts

    @cached_property
    def label_file(self) -> Companion | None:
        """Find the label file. New trials need it only for their events."""
        layout = self.layout
        if not layout.label_file:
            return None
        if layout.labels or layout.event_column:
            return companion_of(self.place, layout.label_file, self.found.label_level)
        return find_companion(self.place, layout.label_file, self.found.label_level) if layout.naming else None

    @cached_property
    def cell_axes(self) -> list[int | None]:
        """Find the axis of the cells on each of the file's days, where the file or the user tells it."""
        return [self._cell_axis(day) for day in self._days]

    def sessions(self, usual_axis: int | None) -> list[Session]:
        """Return the file's days. Those that do not show their cells' axis have the `usual_axis`."""
        sessions = []
        for day, own_axis in zip(self._days, self.cell_axes, strict=True):
            axis = usual_axis if own_axis is None else own_axis
            if axis is None:
                shape = np.shape(day.responses[0] if self.by_trial else day.responses)
                raise InputError(f"Either axis of {self.name!r}, of shape {shape}, could be the cells. {axes.ADVICE}")
            sessions.append(self._of_trials(day, axis) if self.by_trial else self._of_matrix(day, axis))
        return sessions

    @cached_property
    def _days(self) -> list[_Day]:
        responses = self.variables[self.name]
        if self.by_trial:
            trials = [as_matrix(trial, f"Trial {row} of {self.name!r}") for row, trial in enumerate(responses, 1)]
            return [_Day(self.place.day, trials, self._keys)]
        if not _is_matrices(responses):
            return [_Day(self.place.day, as_matrix(responses, repr(self.name)), self._keys)]
        by_day = {key: _by_day(key, value, len(responses)) for key, value in self._keys.items()}
        return [
            _Day(str(day + 1), as_matrix(matrix, repr(self.name)), {key: by_day[key][day] for key in by_day})
            for day, matrix in enumerate(responses)
        ]

    @cached_property
    def _label_variables(self) -> dict[str, Any]:
        if self.label_file is None:
            return {}
        path = self.label_file.path
        with titled(path):
            if path.suffix.lower() == ".npy":
                return {[*self.layout.labels, self.layout.event_column or ""][0]: read_array(path)}
            if path.suffix.lower() == ".mat":
                return read_variables(path)
            return {str(name): column.to_numpy() for name, column in read_sheet(path, self._wanted).items()}

    @property
    def _wanted(self) -> list[str]:
        return [*self.layout.keys, *names_in(self.layout.where), *filter(None, [self.layout.event_column])]

    @cached_property
    def _named(self) -> dict[str, str]:
        """Find the variable that each wanted name stands for. New trials need only their events."""
        variables = self.variables | self._label_variables
        named = {}
        for name in self._wanted:
            try:
                named[name] = _find(name, variables)
            except InputError:
                if self.layout.labels or name == self.layout.event_column:
                    raise
        return named

    @cached_property
    def _keys(self) -> dict[str, Any]:
        variables = self.variables | self._label_variables
        return {name: variables[variable] for name, variable in self._named.items()}

    @property
    def _labels_in_parts(self) -> bool:
        return frames.in_parts(self._keys[self.layout.labels[0]])

    @cached_property
    def _segments(self) -> np.ndarray | None:
        if not self.layout.segment_file or not self.layout.labels:
            return None
        path = companion_of(self.place, self.layout.segment_file).path
        with titled(path):
            return frames.read_segments(path, self.layout.first_frame)

    def _table_variables(self, table: pd.DataFrame) -> dict[str, Any]:
        """Split a table of frames into its keys and its channels. A cell map counts only the channels."""
        wanted = {name.casefold() for name in self._wanted}
        keys = [name for name in table if name.casefold() in wanted]
        ignored = matching_columns(self.layout.ignore_columns, list(table), required=bool(self.layout.labels))
        channels = table.drop(columns=[*keys, *ignored, *table.columns[table.columns.str.fullmatch(UNNAMED)]])
        values = finite_numbers(channels) if self.layout.labels else read_numbers(channels)[0]
        return {name: table[name].to_numpy() for name in keys} | {_TABLE: pd.DataFrame(values, columns=[*channels])}

    def _iscell(self, matrix: np.ndarray) -> np.ndarray | None:
        flags = self.variables.get("iscell", ())
        return flags[:, 0] > 0 if np.shape(flags) == (len(matrix), 2) else None

    def _events(self, day: _Day) -> np.ndarray:
        """Return the frame of each trial's event, from 0."""
        column = pd.DataFrame({self.layout.event_column: np.ravel(day.keys[self.layout.event_column or ""])})
        events = finite_numbers(column.set_axis(pd.RangeIndex(1, len(column) + 1, name="trial")))[:, 0]
        return events - (self.layout.first_frame or 0)

    def _cell_axis(self, day: _Day) -> int | None:
        layout = self.layout
        if self.by_trial:
            fixed = [axis for axis in (0, 1) if len({trial.shape[axis] for trial in day.responses}) == 1]
            if not fixed or (layout.cell_axis is not None and layout.cell_axis not in fixed):
                raise InputError(f"{self.name!r} needs a matrix of the same cells for each trial.")
            if len(fixed) == 1:
                return fixed[0]
        elif self.name == _TABLE:
            return 1
        elif self._iscell(day.responses) is not None:
            return 0
        if layout.cell_axis is not None:
            return layout.cell_axis

        shape = np.shape(day.responses[0] if self.by_trial else day.responses)
        if not layout.labels:
            known = self.found.cells
            return axes.axis_by_cell_counts(shape, [known[day.name]] if day.name in known else known.values())
        if self.by_trial:
            return None
        if layout.event_column:
            return axes.axis_by_frames(shape, self._events(day), repr(self.name))
        if self._segments is not None:
            return axes.axis_by_frames(shape, self._segments.mean(1), repr(self.name))
        labels = day.keys[layout.labels[0]]
        slack = frames.slack_for(layout.bin_size)
        try:
            return axes.axis_by_labels(shape, frames.count_labelled(labels), repr(self.name), slack)
        except InputError as error:
            advice = " Say which frames they are for, with --segment-file." * frames.in_parts(labels)
            raise InputError(f"{error}{advice}") from None

    def _of_trials(self, day: _Day, cell_axis: int) -> Session:
        """Average each trial's matrix over time."""
        series = [trial.T if cell_axis == 0 else trial for trial in day.responses]
        means = [frames.windowed(trial, np.zeros(1), self.layout.window or (0, len(trial)))[0] for trial in series]
        return self._selected(Session(day.name, np.array(means), day.keys))

    def _of_matrix(self, day: _Day, cell_axis: int) -> Session:
        layout = self.layout
        matrix = day.responses.T if cell_axis == 0 else day.responses
        iscell = self._iscell(day.responses)
        used = meeting(layout.cells_where, self._variable, matrix.shape[1], layout.merge_spellings)
        cells = list(self.variables[_TABLE]) if self.name == _TABLE else None
        session = Session(day.name, matrix, day.keys, cells, used if iscell is None else used & iscell, iscell)
        if layout.event_column:
            if not layout.window:
                raise InputError("--event-column (event_column=) needs --window here: the frames after each event.")
            means = frames.windowed(matrix, self._events(day), layout.window)
            return self._selected(replace(session, responses=means))
        if layout.window:
            raise InputError("--window (window=) needs --event-column here: the frame at which each trial begins.")
        return self._binned(session) if layout.bin_size or self._segments is not None else self._selected(session)

    def _variable(self, name: str) -> Any:
        return self.variables[_find(name, self.variables)]

    def _binned(self, session: Session) -> Session:
        """Describe each bin as its middle frame is described. Without a label there, it is left out."""
        layout = self.layout
        n_frames = len(session.responses)
        size = layout.bin_size or 1
        if size % 1:
            raise InputError(f"--bin-size is {size:g}. Outside NWB it is a whole number of frames, and not seconds.")
        means, firsts = frames.binned(session.responses, int(size))
        middles = firsts + int(size) // 2
        if not layout.labels:
            keys = {name: value for name, value in session.keys.items() if np.shape(value) in ((), (n_frames,))}
            rows = key_columns(keys, n_frames, session.name).iloc[middles]
            return replace(session, responses=means, keys=dict(rows.items()), rows=firsts)
        slack = frames.slack_for(size)
        known = frames.labelled(session.keys, layout.labels[0], n_frames, self._segments, slack, session.name)
        rows = known.rows.iloc[known.places[middles]]
        labels = rows.loc[:, [name.partition("[")[0] in layout.labels for name in rows]].apply(labels_of)
        kept = (known.places[middles] >= 0) & (labels != "").all(axis=1).to_numpy()
        keys = dict(rows[kept].items())
        return self._selected(replace(session, responses=means[kept], keys=keys, notices=known.notices))

    def _selected(self, session: Session) -> Session:
        """Keep the trials that meet the conditions, with their keys alone."""
        rows = key_columns(session.keys, len(session.responses), session.name)
        met = meeting(self.layout.where, lambda name: rows[name].to_numpy(), len(rows), self.layout.merge_spellings)
        keys = {name: rows[name][met] for name in rows if {name, name.partition("[")[0]} & {*self.layout.keys}}
        return replace(session, responses=session.responses[met], keys=keys)


def _find(wanted: str, variables: Mapping[str, object]) -> str:
    fields = [name for name in variables if name.endswith(f".{wanted}")]
    try:
        name = fields[0] if len(fields) == 1 and wanted not in variables else find_column(wanted, variables)
    except InputError as error:
        raise InputError(str(error).replace("column", "variable", 2)) from None
    if variables[name] is None:
        raise InputError(f"{name!r} is a MATLAB object. Save numbers, or text as cellstr.")
    return name


def _is_matrices(value: object) -> bool:
    return isinstance(value, list) and bool(value) and getattr(value[0], "ndim", 0) == 2


def _holds_matrices(value: object) -> bool:
    return _is_matrices(value) or sparse.issparse(value) or getattr(value, "ndim", 0) >= 2


def _by_day(name: str, value: object, days: int) -> list[object]:
    if isinstance(value, str) or np.isscalar(value):
        return [value] * days
    if not isinstance(value, list | np.ndarray) or len(value) != days:
        raise InputError(f"{name!r} needs an entry for each of the {days} days.")
    return list(value)
