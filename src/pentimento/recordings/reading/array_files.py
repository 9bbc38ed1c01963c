"""Responses as a matrix of trials or frames, with their labels in the same file or in another.

The matrix is a MATLAB variable, a NumPy file, or the columns of a table. The layout's columns are variables.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pentimento.core import InputError, listed, notice, titled
from pentimento.core.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.reading import frames
from pentimento.recordings.reading.arrays import Session, as_matrix, is_turned, key_columns
from pentimento.recordings.reading.columns import ignored, one_spelling
from pentimento.recordings.reading.conditions import meeting, names_in
from pentimento.recordings.reading.files import read_array, read_sheet
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.matlab import MAP, read_variables
from pentimento.recordings.reading.numbers import finite_numbers, read_numbers
from pentimento.recordings.reading.places import Place

_TABLE = "the table"
"""The variable that a table's channels are."""


@dataclass(frozen=True)
class ArrayFile:
    """What `found` says is used only where the file itself does not tell, as without labels."""

    place: Place
    layout: Layout
    found: Found

    @cached_property
    def variables(self) -> dict[str, Any]:
        path = self.place.path
        if path.suffix.lower() == ".mat":
            return read_variables(path)
        if path.suffix.lower() != ".npy":
            return self._table_variables(read_sheet(path, []))
        if self.layout.labels and not self.layout.label_file:
            raise InputError("A NumPy file has no labels. Give --label-file, or give arrays to pentimento.trial_table.")
        cells = {"iscell": read_array(file)} if (file := path.with_name("iscell.npy")).is_file() else {}
        name = self.layout.response_column if cells else None  # Such as suite2p's F.
        path = path.with_name(f"{name.removesuffix('.npy')}.npy") if name else path
        return {name or path.stem: read_array(path)} | cells

    @cached_property
    def name(self) -> str:
        """Of the responses."""
        known = self.found.responses or ("spks" if "iscell" in self.variables else None)
        if name := self.layout.response_column or (known if known in self.variables else None):
            return _find(name, self.variables)
        others = {*self._named.values(), "iscell"}
        found = [k for k, v in self.variables.items() if _holds_matrices(v) and k not in others and not k.endswith(MAP)]
        if len(found) > 1 and self.layout.labels:
            by_day = frames.in_parts(self._keys[self.layout.labels[0]]) and not self.layout.label_file
            found = [each for each in found if isinstance(self.variables[each], list) == by_day] or found
        if len(found) != 1:
            variables = listed(found or self.variables)
            raise InputError(f"Name the responses with --response-column. The variables are {variables}.")
        return found[0]

    @cached_property
    def by_trial(self) -> bool:
        """Whether each trial has a matrix of its own, with an axis of time."""
        if not self.layout.labels:
            return self.found.by_trial
        return _is_matrices(self.variables[self.name]) and not frames.in_parts(self._keys[self.layout.labels[0]])

    def sessions(self, turned: bool) -> list[Session]:
        """A matrix whose shape does not tell is taken to be `turned`, or not."""
        responses = self.variables[self.name]
        if self.by_trial:
            return [self._of_trials(responses)]
        if not _is_matrices(responses):
            return [self._session(self.place.day, responses, self._keys, turned)]
        keys = {key: _by_day(key, value, len(responses)) for key, value in self._keys.items()}
        days = ({key: values[at] for key, values in keys.items()} for at in range(len(responses)))
        return [self._session(str(at + 1), responses[at], own, turned) for at, own in enumerate(days)]

    @cached_property
    def _described(self) -> dict[str, Any]:
        """The label file's variables. New trials need it only for their events."""
        layout, needed = self.layout, bool(self.layout.labels or self.layout.event_column)
        if not layout.label_file or not (needed or (layout.naming and self.place.beside(layout.label_file))):
            return {}
        with titled(path := self._companion(layout.label_file)):
            if path.suffix.lower() == ".npy":
                return {[*layout.labels, layout.event_column or ""][0]: read_array(path)}
            if path.suffix.lower() == ".mat":
                return read_variables(path)
            return {str(name): column.to_numpy() for name, column in read_sheet(path, self._wanted).items()}

    @property
    def _wanted(self) -> list[str]:
        return [*self.layout.keys, *names_in(self.layout.where), *filter(None, [self.layout.event_column])]

    @cached_property
    def _named(self) -> dict[str, str]:
        """The variable that each wanted name stands for."""
        found, variables = {}, self.variables | self._described
        for name in self._wanted:
            with suppress(*[InputError] * (not self.layout.labels and name != self.layout.event_column)):
                found[name] = _find(name, variables)
        return found

    @cached_property
    def _keys(self) -> dict[str, Any]:
        return {name: (self.variables | self._described)[variable] for name, variable in self._named.items()}

    def _companion(self, template: str) -> Path:
        if (path := self.place.beside(template)) is None:
            raise InputError(f"There is no {self.place.filled(template)} beside it, or in a folder above.")
        return path

    def _table_variables(self, table: pd.DataFrame) -> dict[str, Any]:
        named = [name for name in table if name.casefold() in {each.casefold() for each in self._wanted}]
        channels = table.drop(columns=named)
        if self.layout.labels:
            channels = channels.assign(**dict.fromkeys(ignored(self.layout.ignore_columns, [*table]), np.nan))
        values = finite_numbers(channels) if self.layout.labels else read_numbers(channels)[0]
        return {name: table[name].to_numpy() for name in named} | {_TABLE: pd.DataFrame(values, columns=[*channels])}

    def _of_trials(self, matrices: list[Any]) -> Session:
        """Time is the axis whose length varies, or else the second, as in DataHigh."""
        trials = [as_matrix(each, f"Trial {at} of {self.name!r}") for at, each in enumerate(matrices, 1)]
        fixed = [len({each.shape[axis] for each in trials}) == 1 for axis in (0, 1)]
        if not any(fixed):
            raise InputError(f"{self.name!r} needs a matrix of the same cells for each trial.")
        series, window = (each.T if fixed[0] else each for each in trials), self.layout.window
        means = [frames.windowed(each, np.zeros(1), window or (0, len(each)))[0] for each in series]
        told = [notice(Code.TIME_AXIS_ASSUMED, [self.name], cells=len(means[0]))] * all(fixed)
        return self._selected(Session(self.place.day, np.array(means), self._keys, notices=told))

    def _session(self, name: str, responses: Any, keys: dict[str, Any], turned: bool) -> Session:
        layout, matrix = self.layout, as_matrix(responses, repr(self.name))
        flags = self.variables.get("iscell", ())
        iscell = flags[:, 0] > 0 if np.shape(flags) == (len(matrix), 2) else None
        segments = None
        if layout.segment_file and layout.labels:
            with titled(path := self._companion(layout.segment_file)):
                segments = frames.read_segments(path)
        cells = [*responses] if isinstance(responses, pd.DataFrame) else None
        way = iscell is not None if cells or iscell is not None else self._way(name, matrix, keys, segments)
        matrix = matrix.T if (turned if way is None else way) else matrix
        used = meeting(layout.cells_where, lambda key: self.variables[_find(key, self.variables)], matrix.shape[1])
        whole = Session(name, matrix, keys, cells, used if iscell is None else used & iscell, iscell, turned=way)
        if layout.event_column:
            if not layout.window:
                raise InputError("--event-column (event_column=) needs --window here: the frames after each event.")
            events = pd.DataFrame({layout.event_column: np.ravel(keys[layout.event_column])})
            events = finite_numbers(events.set_axis(pd.RangeIndex(1, len(events) + 1, name="trial")))[:, 0]
            return self._selected(replace(whole, responses=frames.windowed(matrix, events, layout.window)))
        if layout.window:
            raise InputError("--window (window=) needs --event-column here: the frame at which each trial begins.")
        return self._binned(whole, segments) if layout.bin_size or segments is not None else self._selected(whole)

    def _way(self, day: str, matrix: np.ndarray, keys: dict[str, Any], segments: np.ndarray | None) -> bool | None:
        layout, longer = self.layout, len(matrix) < matrix.shape[1]
        if not layout.labels:
            known = {self.found.cells[day]} if day in self.found.cells else {*self.found.cells.values()}
            first, second = (size in known and len(known) == 1 for size in matrix.shape)
            return None if first == second else first
        if layout.event_column or segments is not None:
            return longer
        labels, slack = keys[layout.labels[0]], frames.SLACK * bool(layout.bin_size)
        try:
            return is_turned(matrix, frames.count_labelled(labels), repr(self.name), slack)
        except InputError as error:
            advice = " Say which frames each part is for, with --segment-file." * frames.in_parts(labels)
            raise InputError(f"{error}{advice}") from None

    def _binned(self, session: Session, segments: np.ndarray | None) -> Session:
        """A bin is described as its middle frame is. Without a label there, it is left out."""
        layout, count, size = self.layout, len(session.responses), self.layout.bin_size or 1
        if size % 1:
            raise InputError(f"--bin-size is {size:g}. Outside NWB it is a whole number of frames, and not seconds.")
        means, firsts = frames.binned(session.responses, int(size))
        middles = firsts + int(size) // 2
        if not layout.labels:
            keys = {name: value for name, value in session.keys.items() if np.shape(value) in ((), (count,))}
            rows = key_columns(keys, count, session.name).iloc[middles]
            return replace(session, responses=means, keys=dict(rows.items()), rows=firsts)
        known = frames.labelled(session.keys, layout.labels[0], count, segments, session.name)
        rows = known.rows.iloc[known.places[middles]]
        labels = rows.loc[:, [name.partition("[")[0] in layout.labels for name in rows]].apply(one_spelling)
        kept = (known.places[middles] >= 0) & (labels != "").all(axis=1).to_numpy()
        keys = dict(rows[kept].items())
        return self._selected(replace(session, responses=means[kept], keys=keys, notices=known.notices))

    def _selected(self, session: Session) -> Session:
        """The trials that meet the conditions, with their keys alone."""
        rows = key_columns(session.keys, len(session.responses), session.name)
        met = meeting(self.layout.where, rows.__getitem__, len(rows))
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
