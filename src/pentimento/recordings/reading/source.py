"""A table with a row for each trial, and the names of its columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from pentimento.common import InputError, Notice
from pentimento.common.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.found import Found

FILE_AS_DAY = "file or sheet"


@dataclass(frozen=True)
class Source:
    """A table whose `layout` names its columns exactly. If it was joined from files, its rows are in no order."""

    title: str
    table: pd.DataFrame
    layout: Layout
    notices: list[Notice] = field(default_factory=list)
    found: Found = field(default_factory=Found)
    rows_in_order: bool = True


def resolved(layout: Layout, table: pd.DataFrame) -> Layout:
    """The layout with its columns spelt as the table spells them. A target `xy` may be the columns xy[1] and xy[2]."""
    named = {key: getattr(layout, key) for key in ("phase_column", "group_column", "session_column")}
    if not layout.labels:  # New trials need not say when, or from whom, they were recorded.
        known = {name.casefold() for name in table.columns}
        named = {key: name if name and name.casefold() in known else None for key, name in named.items()}
    labels: list[str] = []
    for label in layout.labels:
        parts = [name for name in table.columns if name.startswith(f"{label}[")]
        labels += parts if parts and label not in table else [find_column(label, table.columns)]
    if len(labels) > 1 and layout.objective.exclusive:
        raise InputError(f"{layout.labels[0]!r} has several values for each trial, which needs --objective regression.")
    columns: dict[str, Any] = {key: name and find_column(name, table.columns) for key, name in named.items()}
    exact = replace(layout, labels=tuple(labels), **columns)
    if len(set(exact.keys)) < len(exact.keys):
        raise InputError(f"The day, stimulus and group need a column each, not {', '.join(map(repr, exact.keys))}.")
    return exact
