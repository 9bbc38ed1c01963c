"""Values as people read them. A share is always a percentage, and a difference of two is in points."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from pentimento.common.terms import Terms


def format_percent(value: float | None) -> str:
    """Format a fraction as a percentage: "87%"."""
    return "–" if value is None or value != value else f"{value:z.0%}"


def format_score_columns(
    table: pd.DataFrame, terms: Terms, scores: Iterable[str] = (), differences: Iterable[str] = ()
) -> pd.DataFrame:
    """Format these columns of scores and of differences as the report's sentences do. The table may lack some."""
    formatters = dict.fromkeys(scores, terms.format_score) | dict.fromkeys(differences, terms.format_difference)
    table = table.copy()
    for column, formatter in formatters.items():
        if column in table:
            table[column] = table[column].map(formatter, na_action="ignore")
    return table


def format_cell(value: object) -> str:
    """Format a cell with three decimals, with a power of ten if it is tiny, or as a dash if it is missing."""
    if value is None or value != value:
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2e}" if 1e-12 < abs(value) < 1e-4 else f"{value:z.3f}"


def is_numeric_column(column: Iterable[object]) -> bool:
    """Tell whether a column holds numbers, and so is to be aligned on the right."""
    return all(re.fullmatch(r"([-−–+\d.,e%±()/ ]|to|all)+", format_cell(value)) for value in column)


def setting_rows(settings: Mapping[str, object], owner: str = "") -> Iterator[tuple[str, str]]:
    """Yield each setting that has a value. A nested one is named after its `owner`."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from setting_rows(value, f"{owner}{name}: ")
        elif value not in (None, "", []):
            yield owner + name, format_setting(value)


def format_setting(value: object) -> str:
    """Format a setting's value much as it would be typed."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {text}" for name, text in setting_rows(value))
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, Mapping | list | tuple) for item in value)
        return ("; " if nested else ", ").join(map(format_setting, value)) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else format_cell(value)
