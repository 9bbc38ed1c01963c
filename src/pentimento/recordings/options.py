"""Parsing and checking the options for reading trials. It imports no solver, so a mistake is refused at once."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from pentimento.common import InputError
from pentimento.common.checks import check_integer
from pentimento.recordings.reading.conditions import list_condition_names

_OBJECTIVES = ("classification", "balanced", "regression")
_MAX_BLOCKS = 100


def check_objective(objective: object) -> None:
    """Refuse an objective that trials cannot have. Like `get_objective`, this ignores case and hyphens."""
    if re.sub(r"[-_\s]", "", str(objective)).lower() not in _OBJECTIVES:
        raise InputError(f"objective is {objective!r}; for trials, choose from {', '.join(_OBJECTIVES)}.")


def check_blocks(blocks: object) -> int:
    """Return the number of cross-validation blocks as an `int`, and refuse one that is out of range."""
    return check_integer("blocks", blocks, 2, _MAX_BLOCKS)


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check each option, and convert it to the form that a `Layout` holds."""
    parsed: dict[str, Any] = {}
    for name, value in options.items():
        parse = _PARSERS.get(name, str)
        parsed[name] = None if value is None else parse(value)
    if parsed.get("undetected", "missing") not in ("missing", "silent"):
        raise InputError(f"undetected is {parsed['undetected']!r}; choose missing or silent.")
    if parsed.get("date_order") not in (None, "ymd", "dmy", "mdy"):
        raise InputError(f"date_order is {parsed['date_order']!r}; choose ymd, dmy or mdy.")
    return parsed


def as_tuple(names: object) -> tuple[str, ...]:
    """Convert one name, or several, to a tuple of text."""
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
    names = tuple(name.strip() for name in (order.split(",") if isinstance(order, str) else as_tuple(order)))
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
        raise InputError(f"map_days is {days!r}; it must name a different column of the cell map for each day.")
    return tuple(numbers)


def _parse_conditions(texts: object) -> tuple[str, ...] | None:
    """Check the syntax of the conditions, and return them as text; or None if there are none."""
    return as_tuple(texts) if list_condition_names(as_tuple(texts)) else None


# How each option is checked and converted. Those that are not listed are text.
_PARSERS: dict[str, Callable[[Any], object]] = {
    "window": _parse_window,
    "bin_size": partial(_parse_positive_number, "bin_size", "frames, or for NWB of seconds"),
    "map_days": parse_map_days,
    "where": _parse_conditions,
    "cells_where": _parse_conditions,
    "channels": lambda names: as_tuple(names) or None,
    "merge_spellings": bool,
    "fill_gaps": bool,
    "match_by_id": bool,
    "session_order": _parse_session_order,
    "session_gap": partial(_parse_positive_number, "session_gap", "minutes"),
    "cell_axis": lambda axis: check_integer("cell_axis", axis, 0, 1),
    "first_frame": lambda number: check_integer("first_frame", number, 0, 1),
}
