"""Tables with their labels in them. Those of one day each become one table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from pentimento.common import InputError, prefix_errors
from pentimento.common.tables import find_column, read_table
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.cell_ids import refuse_renumbered
from pentimento.recordings.reading.columns import match_columns
from pentimento.recordings.reading.conditions import evaluate_conditions, list_condition_names
from pentimento.recordings.reading.files import read_sheets
from pentimento.recordings.reading.locations import ADVICE, FileLocation, refuse_several_animals
from pentimento.recordings.reading.long_format import pivot_to_wide
from pentimento.recordings.reading.metadata import MAP_DIGESTS, MAPPED, SourceMetadata
from pentimento.recordings.reading.sessions import find_sessions, infer_calendar
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolve_columns
from pentimento.recordings.reading.spellings import normalise_names

_NOT_FOR_TABLES = ("cell_map", "map_days", "window", "event_column", "intervals", "cells_where", "cell_axis")


def read_and_join_tables(items: Sequence[FileLocation | pd.DataFrame], layout: Layout) -> list[Source]:
    """Join tables into one recording, unless each has several days and is an animal of its own."""
    layout.refuse_options([*_NOT_FOR_TABLES, "first_frame"], "with tables")
    sheets = [sheet for number, item in enumerate(items, 1) for sheet in read_table_sources(item, number, layout)]
    if len(sheets) == 1:
        return sheets
    locations = [item for item in items if isinstance(item, FileLocation)]
    days = [_list_sessions(sheet) for sheet in sheets]
    if _are_repetitions(days, named=bool(layout.group_column) or any(location.animal for location in locations)):
        return sheets
    joined = _join_sheets(sheets, days)
    if not layout.group_column:
        refuse_several_animals(locations)
    return [replace(joined, rows_in_order=len(locations) <= 1)]


def read_table_sources(item: FileLocation | pd.DataFrame, number: int, layout: Layout) -> Iterator[Source]:
    """Yield the tables of the `number`-th input.

    Without a column of days each is a day, but a DataFrame of new trials is of no day.
    """
    header = [*layout.keys, *filter(None, (layout.channel_column, layout.response_column))]
    if isinstance(item, FileLocation):
        title = str(item.path)
        default_day = item.day
        pattern = item.pattern
        with prefix_errors(title):
            tables, notices = read_sheets(item.path, header)
    else:
        title = f"table {number}"
        default_day = title if layout.labels else ""
        pattern = ""
        with prefix_errors(title):
            table, notices = read_table(item, header)
        tables = {"": table}

    for sheet, table in tables.items():
        sheet_title = f"{title}, sheet {sheet}" if sheet else title
        digests = list(table.attrs.get(MAP_DIGESTS, ()))
        metadata = SourceMetadata(pattern=pattern, mapped=table.attrs.get(MAPPED), map_digests=digests)
        with prefix_errors(sheet_title):
            sheet_layout = resolve_columns(layout, table)
            table = _select_rows(table, sheet_layout)
            if layout.channel_column or layout.response_column or layout.trial_column:
                table = pivot_to_wide(table, sheet_layout)
        if layout.phase_column is None and default_day:
            days = pd.Series(sheet or default_day, table.index, name=FILE_AS_DAY)
            table = pd.concat([days, table], axis=1)
            sheet_layout = replace(sheet_layout, phase_column=FILE_AS_DAY)
        yield Source(sheet_title, table, sheet_layout, notices, metadata)


def _select_rows(table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Keep the rows that meet the conditions. A column that one is about is no channel."""
    if not layout.where:
        return table
    columns = {name: find_column(name, table.columns) for name in list_condition_names(layout.where)}
    met = evaluate_conditions(
        layout.where, lambda name: table[columns[name]], len(table), layout.merge_spellings, table
    )
    ignored = match_columns(layout.ignore_columns, list(table), required=False)
    needed = {*layout.keys, *ignored, layout.channel_column}
    return table[met].drop(columns=list(set(columns.values()) - needed))


def _list_sessions(source: Source) -> dict[str, list[str]]:
    """Return the sessions that a table has of each animal, as they were typed."""
    layout = source.layout
    names = pd.DataFrame({key: normalise_names(source.table[key]) for key in layout.keys})
    names = names[(names != "").all(axis=1)]
    by_animal = {}
    with prefix_errors(source.title):
        for animal, rows in names.groupby(layout.group_column or (lambda _: "")):
            days = rows[layout.phase_column]
            sessions = find_sessions(rows, infer_calendar(days, layout), layout)
            raw_names = days + " " + rows[layout.session_column] if layout.session_column else days
            by_animal[str(animal)] = list(raw_names.groupby(sessions, observed=True).first())
    return by_animal


def _are_repetitions(tables: list[dict[str, list[str]]], *, named: bool) -> bool:
    """Tell whether tables are recordings of their own, from each one's days by animal. Those may be `named`."""
    if not all(any(len(days) > 1 for days in table.values()) for table in tables):
        return False
    sessions = [(animal, day) for table in tables for animal, days in table.items() for day in days]
    animals = [animal for table in tables for animal in table]
    if len(set(sessions)) < len(sessions) or len(set(animals)) == len(animals):
        return True
    if named:
        return False
    raise InputError(
        "Each table has several days, and no two tables share a day, so they could be one animal or several. Name the "
        "animals with --group-column, or mark them in the path, as in 'data/{animal}.csv' or '{animal}/week*.csv'."
    )


def _join_sheets(sheets: list[Source], days: list[dict[str, list[str]]]) -> Source:
    """Join tables into one. `days` has each table's sessions by animal, and no session may be in two tables."""
    layout = sheets[0].layout
    title_by_session: dict[tuple[str, str], str] = {}
    columns_by_animal: dict[str, list[pd.Index]] = {}
    tables = []
    for sheet, by_animal in zip(sheets, days, strict=True):
        for animal, own_days in by_animal.items():
            columns_by_animal.setdefault(animal, []).append(sheet.table.columns)
            for day in own_days:
                if (animal, day) in title_by_session:
                    raise InputError(
                        f"{title_by_session[animal, day]} and {sheet.title} both hold day {day!r}. Distinguish animals "
                        f"with --group-column and sessions with --session-column, or join the files. {ADVICE}"
                    )
                title_by_session[animal, day] = sheet.title
        table = sheet.table.rename(columns=dict(zip(sheet.layout.keys, layout.keys, strict=True)))
        table = table.assign(**{key: normalise_names(table[key]) for key in layout.id_columns})
        tables.append(table.set_axis([f"{row} of {sheet.title}" for row in table.index]))
    if not layout.match_by_id and not sheets[0].metadata.mapped:
        for columns in columns_by_animal.values():
            refuse_renumbered(columns)
    table = pd.concat(tables).rename_axis(sheets[0].table.index.name)
    notices = [notice for sheet in sheets for notice in sheet.notices]
    return Source(f"{sheets[0].title} and {len(sheets) - 1} more", table, layout, notices, sheets[0].metadata)
