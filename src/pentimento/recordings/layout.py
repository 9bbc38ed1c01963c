"""What a user says about their files: which column or variable is what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from pentimento.common import InputError, PathLike
from pentimento.common.checks import check_integer
from pentimento.common.objectives import get_objective
from pentimento.common.objectives.base import Objective
from pentimento.recordings.reading.conditions import list_condition_names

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
    """The user's options for reading files, checked. Without `labels`, the trials are only to be decoded."""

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
    def from_options(
        cls,
        label_column: str | Sequence[str],
        objective: str,
        ignore_columns: str | Sequence[str] = (),
        **options: Any,
    ) -> "Layout":
        """Parse and check the keywords of a public call. Commas separate the targets of a regression."""
        unknown = set(options) - {field.name for field in fields(cls)}
        if unknown:
            raise TypeError(f"There is no keyword {min(unknown)!r}.")
        parsed_objective = get_objective(objective)
        if parsed_objective.name not in _OBJECTIVES:
            raise InputError(f"objective is {objective!r}; for trials, choose from {', '.join(_OBJECTIVES)}.")
        labels = _as_tuple(label_column)
        if not parsed_objective.exclusive:
            labels = tuple(name.strip() for label in labels for name in label.split(","))
        elif len(labels) > 1:
            raise InputError("Stimuli are in one column. Several need --objective regression.")

        parsed: dict[str, Any] = {}
        for name, value in options.items():
            parse = _PARSERS.get(name, str)
            parsed[name] = None if value is None else parse(value)
        layout = cls(objective=parsed_objective, labels=labels, ignore_columns=_as_tuple(ignore_columns), **parsed)
        if layout.bin_size or layout.segment_file:
            layout.refuse_options(["window", "event_column"], "with --bin-size or --segment-file")
        if layout.undetected not in ("missing", "silent"):
            raise InputError(f"undetected is {layout.undetected!r}; choose missing or silent.")
        if layout.date_order not in (None, "ymd", "dmy", "mdy"):
            raise InputError(f"date_order is {layout.date_order!r}; choose ymd, dmy or mdy.")
        return layout

    @property
    def id_columns(self) -> list[str]:
        """The columns that say when, and from whom, a trial was recorded."""
        return [name for name in (self.phase_column, self.group_column, self.session_column) if name is not None]

    @property
    def keys(self) -> list[str]:
        """The columns that describe a trial."""
        return [*self.id_columns, *self.labels]

    def settings(self) -> dict[str, object]:
        """Return the options as a result stores them. `Layout.from_options` takes them back."""
        settings = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "labels"}
        settings["label_column"] = ",".join(self.labels)
        settings["objective"] = self.objective.name
        return {name: value for name, value in settings.items() if value is not None}

    def refuse_options(self, names: Sequence[str], where: str) -> None:
        """Stop if any of these options was given, since it would have no effect."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} ({name}=) cannot be used {where}.")


def _as_tuple(names: object) -> tuple[str, ...]:
    return (str(names),) if np.isscalar(names) else tuple(map(str, names))  # type: ignore[call-overload]


def _parse_window(window: Sequence[float]) -> tuple[float, float]:
    try:
        start, stop = map(float, window)
    except (TypeError, ValueError):
        start = stop = np.nan
    if not -np.inf < start < stop < np.inf:
        raise InputError(f"window is {window!r}; it must be a start and a later stop, such as 0.05 0.5.")
    return start, stop


def _parse_positive_number(name: str, unit: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise InputError(f"{name} is {value!r}; it must be a number of {unit}.")
    return float(value)


def _parse_session_order(order: Any) -> tuple[str, ...]:
    """Read a list of names, or one text with commas between them."""
    names = tuple(name.strip() for name in (order.split(",") if isinstance(order, str) else _as_tuple(order)))
    if len(set(names)) < len(names):
        raise InputError(f"session_order is {order!r}; it must name each session once.")
    return names


def parse_map_days(days: Any) -> tuple[int, ...]:
    """Read a list of column numbers, or one text with commas between them."""
    items = days.split(",") if isinstance(days, str) else np.atleast_1d(days).tolist()
    numbers = []
    for item in items:
        number = int(item) if str(item).strip().isdecimal() else item
        numbers.append(check_integer("map_days", number, 1))
    if not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"map_days is {days!r}; it must name another column for each day.")
    return tuple(numbers)


def _parse_conditions(texts: object) -> tuple[str, ...] | None:
    """Check the syntax of the conditions, and return them as text; or None if there are none."""
    return _as_tuple(texts) if list_condition_names(_as_tuple(texts)) else None


# How each option is checked and converted. Those that are not listed are text.
_PARSERS: dict[str, Callable[[Any], object]] = {
    "window": _parse_window,
    "bin_size": partial(_parse_positive_number, "bin_size", "frames, or for NWB of seconds"),
    "map_days": parse_map_days,
    "where": _parse_conditions,
    "cells_where": _parse_conditions,
    "channels": lambda names: _as_tuple(names) or None,
    "merge_spellings": bool,
    "fill_gaps": bool,
    "match_by_id": bool,
    "session_order": _parse_session_order,
    "session_gap": partial(_parse_positive_number, "session_gap", "minutes"),
    "cell_axis": lambda axis: check_integer("cell_axis", axis, 0, 1),
    "first_frame": lambda number: check_integer("first_frame", number, 0, 1),
}
