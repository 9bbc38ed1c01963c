"""What a user says about their files: which column or variable is what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from pentimento.core import InputError, PathLike
from pentimento.core.checks import whole_number
from pentimento.objectives import objective_named
from pentimento.objectives.base import Objective
from pentimento.recordings.reading.conditions import names_in

_OBJECTIVES = ("classification", "balanced", "regression")


class FileOptions(TypedDict, total=False):
    """The keywords for files that are not plain tables with a column for each channel."""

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


def _bin_size(size: Any) -> float:
    if not isinstance(size, Real) or not 0 < float(size) < np.inf:
        raise InputError(f"bin_size is {size!r}; it must be a number of frames, or for NWB of seconds.")
    return float(size)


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
    "bin_size": _bin_size,
    "map_days": _map_days,
    "where": _conditions,
    "cells_where": _conditions,
}
