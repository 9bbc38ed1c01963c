"""Values as people read them. A share is always a percentage, and a difference of two is in points."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from pentimento.common.terms import Terms


def share(value: float | None) -> str:
    """A part of a whole: "87%"."""
    return "–" if value is None or value != value else f"{value:z.0%}"


def in_units(
    table: pd.DataFrame, terms: Terms, scores: Iterable[str] = (), differences: Iterable[str] = ()
) -> pd.DataFrame:
    """The table with those of these columns that it has written as its sentences write them."""
    written = dict.fromkeys(scores, terms.level) | dict.fromkeys(differences, terms.amount)
    return table.assign(**{k: table[k].map(write, na_action="ignore") for k, write in written.items() if k in table})


def format_cell(value: object) -> str:
    """Three decimals, powers of ten for tiny values, and a dash for none."""
    if value is None or value != value:
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2e}" if 1e-12 < abs(value) < 1e-4 else f"{value:z.3f}"


def is_figures(column: Iterable[object]) -> bool:
    """Whether a column is to be aligned on the right."""
    return all(re.fullmatch(r"([-−–+\d.,e%±() ]|to)+", format_cell(each)) for each in column)


def setting_rows(settings: Mapping[str, object], owner: str = "") -> Iterator[tuple[str, str]]:
    """Each setting that has a value, with nested ones after the name of their `owner`."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from setting_rows(value, f"{owner}{name}: ")
        elif value not in (None, "", []):
            yield owner + name, typed(value)


def typed(value: object) -> str:
    """A setting's value, much as it would be typed."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {text}" for name, text in setting_rows(value))
    if isinstance(value, list | tuple):
        nested = any(isinstance(each, Mapping | list | tuple) for each in value)
        return ("; " if nested else ", ").join(map(typed, value)) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else format_cell(value)
