"""From whatever a user gives to tables with a row for each trial. Files of one day each become one table."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from pentimento.core import Code, InputError, Notice, PathLike, notice, titled
from pentimento.core.tables import find_column, read_table
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.arrays import Session, stacked
from pentimento.recordings.reading.columns import one_spelling
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.files import read_sheets
from pentimento.recordings.reading.long import widened
from pentimento.recordings.reading.matlab import read_cell_map, read_matlab
from pentimento.recordings.reading.nwb import read_nwb
from pentimento.recordings.reading.sessions import find_sessions

Table: TypeAlias = pd.DataFrame | PathLike
FILE_AS_DAY, _SUBJECT = "file or sheet", "subject of the file"


@dataclass(frozen=True)
class Source:
    """A table with a row for each trial. Its `layout` names its columns exactly."""

    title: str
    table: pd.DataFrame
    layout: Layout
    notices: list[Notice] = field(default_factory=list)


def read_sources(given: Table | Sequence[Table], layout: Layout) -> list[Source]:
    """One source for each repetition."""
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not items:
        raise InputError("No table was given.")
    for item in items:
        if not isinstance(item, pd.DataFrame | str | os.PathLike):
            raise InputError(
                f"A table is a DataFrame or a path, not a {type(item).__name__}. pentimento.trial_table takes arrays."
            )
        if not isinstance(item, pd.DataFrame) and not Path(item).is_file():
            raise InputError(f"{item}: There is no such file.")
    kinds = {"" if isinstance(item, pd.DataFrame) else Path(item).suffix.lower() for item in items}
    if kinds & {".mat", ".nwb"}:
        if len(kinds) > 1:
            raise InputError("MATLAB and NWB files cannot go with files of another format.")
        return [_from_arrays([Path(item) for item in items], layout)]
    layout.refuse(["cell_map", "window", "event_column"], "with tables")
    sheets = [sheet for number, item in enumerate(items, 1) for sheet in _sheets(item, number, layout)]
    if len(sheets) == 1 or not layout.labels:
        return sheets
    days = [_sessions(sheet) for sheet in sheets]
    if all(any(len(of_group) > 1 for of_group in each.values()) for each in days):
        return sheets
    return [_joined(sheets, days)]


def _sheets(item: Table, number: int, layout: Layout) -> Iterator[Source]:
    title = f"table {number}" if isinstance(item, pd.DataFrame) else str(item)
    header = [*layout.keys, *filter(None, (layout.channel_column, layout.response_column))]
    with titled(title):
        if isinstance(item, pd.DataFrame):
            tables, notices = {"": read_table(item, header)[0]}, list[Notice]()
        else:
            tables, notices = read_sheets(Path(item), header)
    for sheet, table in tables.items():
        place = f"{title}, sheet {sheet}" if sheet else title
        with titled(place):
            exact = _resolved(layout, table)
            if layout.channel_column or layout.response_column or layout.trial_column:
                table = widened(table, exact)
        if layout.phase_column is None and layout.labels:
            day = pd.Series(sheet or Path(title).stem, table.index, name=FILE_AS_DAY)
            table, exact = pd.concat([day, table], axis=1), replace(exact, phase_column=FILE_AS_DAY)
        yield Source(place, table, exact, notices)


def _resolved(layout: Layout, table: pd.DataFrame) -> Layout:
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


def _sessions(source: Source) -> dict[str, list[str]]:
    """The sessions that a table has of each animal."""
    layout = source.layout
    names = pd.DataFrame({key: one_spelling(source.table[key]) for key in layout.keys})
    names = names[(names != "").all(axis=1)]
    found = {}
    with titled(source.title):
        for group, rows in names.groupby(layout.group_column or (lambda _: "")):
            days, within = rows[layout.phase_column], rows.get(layout.session_column)
            sessions = find_sessions(days, read_calendar(days), within)[0]
            typed = days if within is None else days + " " + within
            found[str(group)] = list(typed.groupby(sessions, observed=True).first())
    return found


def _joined(sheets: list[Source], days: list[dict[str, list[str]]]) -> Source:
    layout, seen, tables = sheets[0].layout, dict[tuple[str, str], str](), []
    for sheet, of_groups in zip(sheets, days, strict=True):
        for key in ((group, day) for group, of_group in of_groups.items() for day in of_group):
            if key in seen:
                raise InputError(
                    f"{seen[key]} and {sheet.title} both hold day {key[1]!r}. Tell animals apart with --group-column "
                    "and sessions with --session-column, or join the files."
                )
            seen[key] = sheet.title
        table = sheet.table.rename(columns=dict(zip(sheet.layout.keys, layout.keys, strict=True)))
        table = table.assign(**{key: one_spelling(table[key]) for key in layout.naming})
        tables.append(table.set_axis([f"{row} of {sheet.title}" for row in table.index]))
    table = pd.concat(tables).rename_axis(sheets[0].table.index.name)
    return Source(
        f"{sheets[0].title} and {len(sheets) - 1} more", table, layout, [n for s in sheets for n in s.notices]
    )


def _from_arrays(paths: list[Path], layout: Layout) -> Source:
    is_nwb = paths[0].suffix.lower() == ".nwb"
    layout.refuse(["channel_column", "trial_column"], "with MATLAB or NWB files")
    if not is_nwb:
        layout.refuse(["window", "event_column"], "with MATLAB files")
    if not layout.labels and (layout.cell_map or not is_nwb):
        raise InputError("To decode arrays, or cells that have a map, make a table with pentimento.trial_table.")
    sessions, subjects, cell_map = list[Session](), [], None
    for path in paths:
        with titled(path):
            if is_nwb:
                session, subject = read_nwb(path, layout)
                sessions.append(session)
                subjects.append(subject)
            else:
                found, inside = read_matlab(path, layout)
                if len(found) > 1 and len(paths) > 1:
                    raise InputError("It has several days. Give it alone, or give a file for each day.")
                sessions, cell_map = sessions + found, cell_map if inside is None else inside
    if layout.cell_map is not None:
        with titled(layout.cell_map):
            cell_map = read_cell_map(Path(layout.cell_map))

    if len(set(subjects)) > 1 and layout.group_column is None:
        layout.refuse(["cell_map"], "with files of several subjects")
        sessions = [replace(s, keys={**s.keys, _SUBJECT: who}) for s, who in zip(sessions, subjects, strict=True)]
        layout = replace(layout, group_column=_SUBJECT)
    if layout.phase_column is None:
        if len(set(keys := [(each.name, each.keys.get(_SUBJECT)) for each in sessions])) < len(keys):
            raise InputError("Two files have the same name or time, so their days cannot be told apart.")
        sessions = [replace(each, keys={FILE_AS_DAY: each.name, **each.keys}) for each in sessions]
        layout = replace(layout, phase_column=FILE_AS_DAY)
    sessions = _in_order_of_days(sessions, str(layout.phase_column))
    title = str(paths[0]) + f" and {len(paths) - 1} more" * (len(paths) > 1)
    with titled(title):
        table, notices = stacked(sessions, cell_map)
        if cell_map is None and layout.labels:
            notices.append(notice(Code.CELLS_BY_NUMBER))
        return Source(title, table, _resolved(layout, table), notices)


def _in_order_of_days(sessions: list[Session], phase: str) -> list[Session]:
    """A map's columns are in order of time, whereas a shell lists day10 before day2."""
    names = one_spelling(pd.Series([pd.Series(each.keys[phase]).iloc[0] for each in sessions], name=phase))
    calendar = read_calendar(names)
    places = [(calendar.days[name][0], str(calendar.times.get(name))) if calendar.days else (0, "") for name in names]
    return [sessions[at] for at in sorted(range(len(sessions)), key=places.__getitem__)]
