"""A table with a row for each trial, and the names of its columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from pentimento.common import InputError, Notice
from pentimento.common.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.metadata import SourceMetadata

FILE_AS_DAY = "file or sheet"


@dataclass(frozen=True)
class Source:
    """A table whose `layout` names its columns exactly. If it was joined from files, its rows are in no order."""

    title: str
    table: pd.DataFrame
    layout: Layout
    notices: list[Notice] = field(default_factory=list)
    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    rows_in_order: bool = True


def resolve_columns(layout: Layout, table: pd.DataFrame) -> Layout:
    """Spell the layout's columns as the table spells them. A target `xy` may be the columns xy[1] and xy[2]."""
    labels: list[str] = []
    for label in layout.labels:
        components = [name for name in table.columns if name.startswith(f"{label}[")]
        if components and label not in table:
            labels += components
        else:
            labels.append(find_column(label, table.columns))
    if len(labels) > 1 and layout.objective.exclusive:
        raise InputError(f"{layout.labels[0]!r} has several values for each trial, which needs --objective regression.")

    present = {name.casefold() for name in table.columns}
    columns: dict[str, Any] = {}
    for option in ("phase_column", "group_column", "session_column"):
        name = getattr(layout, option)
        if not layout.labels and (not name or name.casefold() not in present):
            columns[option] = None  # New trials need not say when, or from whom, they were recorded.
        elif name:
            columns[option] = find_column(name, table.columns)
    resolved = replace(layout, labels=tuple(labels), **columns)
    if len(set(resolved.keys)) < len(resolved.keys):
        raise InputError(
            "The day, the stimulus and the group must be in different columns, not "
            f"{', '.join(map(repr, resolved.keys))}."
        )
    return resolved
