"""What a user says about their files: which column or variable is what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from pentimento.common import InputError, PathLike
from pentimento.common.checks import whole_number
from pentimento.common.objectives import objective_named
from pentimento.common.objectives.base import Objective
from pentimento.recordings.reading.conditions import names_in

_OBJECTIVES = ("classification", "balanced", "regression")


class FileOptions(TypedDict, total=False):
    """The keywords that say how to read the files, where they do not show it themselves."""

    session_column: str | None
    channel_column: str | None
    response_column: str | None
    trial_column: str | None
    cell_map: PathLike | None
    window: Sequence[float] | None
    event_column: str | None
    map_days: Sequence[int] | None
    label_file: PathLike | None
    segment_file: PathLike | None
    bin_size: float | None
    intervals: str | None
    where: str | Sequence[str] | None
    cells_where: str | Sequence[str] | None
    channels: str | Sequence[str] | None
    merge_spellings: bool | None
    fill_gaps: bool | None
    session_order: Sequence[object] | str | None
    date_order: str | None
    session_gap: float | None
    cell_axis: int | None
    first_frame: int | None
    match_by_id: bool | None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Checked options. Without `labels`, the trials are only to be decoded."""

    objective: Objective
    labels: tuple[str, ...]
    phase_column: str | None = None
    group_column: str | None = None
    ignore_columns: tuple[str, ...] = ()
    undetected: str = "missing"
    session_column: str | None = None
    channel_column: str | None = None
    response_column: str | None = None
    trial_column: str | None = None
    cell_map: str | None = None
    window: tuple[float, float] | None = None
    event_column: str | None = None
    map_days: tuple[int, ...] | None = None
    label_file: str | None = None
    segment_file: str | None = None
    bin_size: float | None = None
    intervals: str | None = None
    where: tuple[str, ...] | None = None
    cells_where: tuple[str, ...] | None = None
    channels: tuple[str, ...] | None = None
    merge_spellings: bool | None = None
    fill_gaps: bool | None = None
    reference: str | None = None
    session_order: tuple[str, ...] | None = None
    date_order: str | None = None
    session_gap: float | None = None
    cell_axis: int | None = None
    first_frame: int | None = None
    match_by_id: bool | None = None

    @classmethod
    def of(
        cls,
        label_column: str | Sequence[str],
        objective: str,
        ignore_columns: str | Sequence[str] = (),
        **names: Any,
    ) -> "Layout":
        """From the keywords of a public call. Commas part the targets of a regression."""
        if unknown := set(names) - {each.name for each in fields(cls)}:
            raise TypeError(f"There is no keyword {min(unknown)!r}.")
        if (found := objective_named(objective)).name not in _OBJECTIVES:
            raise InputError(f"objective is {objective!r}; for trials, choose from {', '.join(_OBJECTIVES)}.")
        labels = _several(label_column)
        if not found.exclusive:
            labels = tuple(name.strip() for label in labels for name in label.split(","))
        elif len(labels) > 1:
            raise InputError("Stimuli are in one column. Several need --objective regression.")
        given = {name: None if value is None else _READERS.get(name, str)(value) for name, value in names.items()}
        layout = cls(objective=found, labels=labels, ignore_columns=_several(ignore_columns), **given)  # type: ignore[arg-type]
        if layout.bin_size or layout.segment_file:
            layout.refuse(["window", "event_column"], "with --bin-size or --segment-file")
        if layout.undetected not in ("missing", "silent"):
            raise InputError(f"undetected is {layout.undetected!r}; choose missing or silent.")
        if layout.date_order not in (None, "ymd", "dmy", "mdy"):
            raise InputError(f"date_order is {layout.date_order!r}; choose ymd, dmy or mdy.")
        return layout

    @property
    def naming(self) -> list[str]:
        """The columns that say when, and from whom, a trial was recorded."""
        return [name for name in (self.phase_column, self.group_column, self.session_column) if name is not None]

    @property
    def keys(self) -> list[str]:
        """The columns that describe a trial."""
        return [*self.naming, *self.labels]

    def settings(self) -> dict[str, object]:
        """As a result stores them. `Layout.of` takes them back."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "labels"}
        named = values | {"label_column": ",".join(self.labels), "objective": self.objective.name}
        return {name: value for name, value in named.items() if value is not None}

    def refuse(self, names: Sequence[str], where: str) -> None:
        """Stop if any of these options was given, since it would have no effect."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} ({name}=) cannot be used {where}.")


def _several(names: object) -> tuple[str, ...]:
    return (str(names),) if np.isscalar(names) else tuple(map(str, names))  # type: ignore[call-overload]


def _window(window: Sequence[float]) -> tuple[float, float]:
    try:
        start, stop = map(float, window)
    except (TypeError, ValueError):
        start = stop = np.nan
    if not -np.inf < start < stop < np.inf:
        raise InputError(f"window is {window!r}; it must be a start and a later stop, such as 0.05 0.5.")
    return start, stop


def _positive_number(name: str, unit: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise InputError(f"{name} is {value!r}; it must be a number of {unit}.")
    return float(value)


def _session_order(order: Any) -> tuple[str, ...]:
    """Read a list of names, or one text with commas between them."""
    names = tuple(name.strip() for name in (order.split(",") if isinstance(order, str) else _several(order)))
    if len(set(names)) < len(names):
        raise InputError(f"session_order is {order!r}; it must name each session once.")
    return names


def _map_days(days: Any) -> tuple[int, ...]:
    """Also as typed, with commas."""
    parts = days.split(",") if isinstance(days, str) else np.atleast_1d(days).tolist()
    found = tuple(whole_number("map_days", int(e) if str(e).strip().isdecimal() else e, 1) for e in parts)
    if not found or len(set(found)) < len(found):
        raise InputError(f"map_days is {days!r}; it must name another column for each day.")
    return found


def _conditions(texts: object) -> tuple[str, ...] | None:
    return _several(texts) if names_in(_several(texts)) else None


_READERS: dict[str, Callable[[Any], object]] = {
    "window": _window,
    "bin_size": partial(_positive_number, "bin_size", "frames, or for NWB of seconds"),
    "map_days": _map_days,
    "where": _conditions,
    "cells_where": _conditions,
    "channels": lambda names: _several(names) or None,
    "merge_spellings": bool,
    "fill_gaps": bool,
    "match_by_id": bool,
    "session_order": _session_order,
    "session_gap": partial(_positive_number, "session_gap", "minutes"),
    "cell_axis": lambda axis: whole_number("cell_axis", axis, 0, 1),
    "first_frame": lambda number: whole_number("first_frame", number, 0, 1),
}
