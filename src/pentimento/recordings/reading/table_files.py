"""Tables with their labels in them. Those of one day each become one table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from pentimento.core import InputError, Notice, titled
from pentimento.core.tables import find_column, read_table
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.columns import one_spelling
from pentimento.recordings.reading.conditions import meeting, names_in
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.files import read_sheets
from pentimento.recordings.reading.found import MAPPED, Found
from pentimento.recordings.reading.long import widened
from pentimento.recordings.reading.places import ADVICE, Place
from pentimento.recordings.reading.sessions import find_sessions
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolved


def from_tables(items: Sequence[Place | pd.DataFrame], layout: Layout) -> list[Source]:
    """Tables that each have several days are repetitions."""
    layout.refuse(["cell_map", "map_days", "window", "event_column", "intervals", "cells_where"], "with tables")
    sheets = [sheet for number, item in enumerate(items, 1) for sheet in sheets_of(item, number, layout)]
    if len(sheets) == 1:
        return sheets
    days = [_sessions(sheet) for sheet in sheets]
    if all(any(len(of_group) > 1 for of_group in each.values()) for each in days):
        return sheets
    return [_joined(sheets, days)]


def sheets_of(item: Place | pd.DataFrame, number: int, layout: Layout) -> Iterator[Source]:
    """Without a column of days, each is a day. But the number of a DataFrame of new trials tells nothing."""
    header = [*layout.keys, *filter(None, (layout.channel_column, layout.response_column))]
    with titled(title := str(item.path) if isinstance(item, Place) else f"table {number}"):
        if isinstance(item, Place):
            (tables, notices), name = read_sheets(item.path, header), item.day
        else:
            tables, notices, name = {"": read_table(item, header)[0]}, list[Notice](), title * bool(layout.labels)
    for sheet, table in tables.items():
        place = f"{title}, sheet {sheet}" if sheet else title
        found = Found(pattern=item.pattern if isinstance(item, Place) else "", mapped=table.attrs.get(MAPPED))
        with titled(place):
            exact = resolved(layout, table)
            table = _selected(table, exact)
            if layout.channel_column or layout.response_column or layout.trial_column:
                table = widened(table, exact)
        if layout.phase_column is None and name:
            day = pd.Series(sheet or name, table.index, name=FILE_AS_DAY)
            table, exact = pd.concat([day, table], axis=1), replace(exact, phase_column=FILE_AS_DAY)
        yield Source(place, table, exact, notices, found)


def _selected(table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """The rows that meet the conditions. A column that one is about is no channel."""
    if not layout.where:
        return table
    met = meeting(layout.where, lambda name: table[find_column(name, table.columns)], len(table))
    spent = {find_column(name, table.columns) for name in names_in(layout.where)}
    return table[met].drop(columns=[*spent - {*layout.keys, *layout.ignore_columns, layout.channel_column}])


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
                    f"and sessions with --session-column, or join the files. Are they in folders? {ADVICE}"
                )
            seen[key] = sheet.title
        table = sheet.table.rename(columns=dict(zip(sheet.layout.keys, layout.keys, strict=True)))
        table = table.assign(**{key: one_spelling(table[key]) for key in layout.naming})
        tables.append(table.set_axis([f"{row} of {sheet.title}" for row in table.index]))
    table = pd.concat(tables).rename_axis(sheets[0].table.index.name)
    title, notices = f"{sheets[0].title} and {len(sheets) - 1} more", [n for s in sheets for n in s.notices]
    return Source(title, table, layout, notices, sheets[0].found)
