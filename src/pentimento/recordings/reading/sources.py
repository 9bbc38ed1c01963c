"""From whatever a user gives to tables with a row for each trial: one for each repetition."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pentimento.core import InputError, Notice, notice, titled
from pentimento.recordings.layout import Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.array_files import ArrayFile
from pentimento.recordings.reading.arrays import Session, stacked
from pentimento.recordings.reading.cell_maps import columns_for, places_in, whole_map
from pentimento.recordings.reading.columns import one_spelling
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.matlab import map_in, read_cell_map
from pentimento.recordings.reading.nwb import read_nwb
from pentimento.recordings.reading.places import ADVICE, Place, Table, places_of
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolved
from pentimento.recordings.reading.table_files import from_tables

_SUBJECT = "subject of the file"
_ARRAYS = (".mat", ".npy", ".nwb")


class File(NamedTuple):
    """What one file holds."""

    place: Place
    sessions: list[Session]
    found: Found
    cell_map: np.ndarray | None = None


def read_sources(given: Table | Sequence[Table], layout: Layout) -> list[Source]:
    animals: dict[str, list[Place | pd.DataFrame]] = {}
    for item in places_of(given):
        animals.setdefault(item.animal if isinstance(item, Place) else "", []).append(item)
    found = []
    for animal, items in animals.items():
        sources = _of_one_animal(items, layout)
        found += [replace(sources[0], title=animal)] if animal and len(sources) == 1 else sources
    return found


def is_plain_table(item: Place | pd.DataFrame, layout: Layout) -> bool:
    """Whether it has a row for each trial, with the labels."""
    if not isinstance(item, Place):
        layout.refuse(["label_file", "segment_file", "bin_size"], "with a DataFrame")
        return True
    return item.path.suffix.lower() not in _ARRAYS and not (layout.label_file or layout.segment_file or layout.bin_size)


def read_file(place: Place, layout: Layout, known: Found) -> File:
    """Of a file that is no plain table. What is `known` decides where the file does not."""
    layout.refuse(["channel_column", "trial_column"], "with MATLAB, NumPy or NWB files, or with frames")
    with titled(place.path):
        if place.path.suffix.lower() == ".nwb":
            layout.refuse(["label_file", "segment_file"], "with NWB files")
            session, found = read_nwb(place.path, replace(layout, intervals=layout.intervals or known.intervals))
            return File(place, [replace(session, name=place.day) if "{day}" in place.pattern else session], found)
        layout.refuse(["intervals"], "outside NWB files")
        file = ArrayFile(place, layout, known)
        found = Found(responses=file.name, by_trial=file.by_trial)
        return File(place, file.sessions(known.turned), found, map_in(file.variables))


def day_of(session: Session, layout: Layout) -> str:
    """As it was typed for the first trial, or as the file is called."""
    return str(one_spelling(pd.Series(session.keys.get(layout.phase_column or "", session.name))).iloc[0])


def _of_one_animal(items: list[Place | pd.DataFrame], layout: Layout) -> list[Source]:
    """Unless each file has several days, the same as another's, and so is an animal."""
    if all(is_plain_table(each, layout) for each in items):
        return from_tables(items, layout)
    places = [each for each in items if isinstance(each, Place)]
    if len(places) < len(items) or len({each.path.suffix.lower() for each in places}) > 1:
        raise InputError("MATLAB, NumPy and NWB files cannot go with files of another format.")
    files = [read_file(each, layout, Found()) for each in places]
    days = [_days_in(each, layout) for each in files]
    several = [len(each.sessions) > 1 for each in files]
    repeated = len(set().union(*days)) < sum(map(len, days)) and not (layout.group_column or layout.session_column)
    if len(files) > 1 and (all(several) or (repeated and min(map(len, days)) > 1 and not files[0].found.subject)):
        return [_source([each], layout) for each in files]
    if len(files) > 1 and any(several):
        raise InputError(f"{files[several.index(True)].place.path}: It has several days, and other files have one.")
    return [_source(files, layout)]


def _days_in(file: File, layout: Layout) -> set[str]:
    typed = (pd.Series(each.keys.get(layout.phase_column or "", each.name)) for each in file.sessions)
    return {day for each in typed for day in one_spelling(each)}


def _one_way_round(files: list[File], layout: Layout) -> tuple[list[File], bool, list[Notice]]:
    """A square matrix lies as the others do."""
    ways = {each.turned for file in files for each in file.sessions}
    square = [each.name for file in files for each in file.sessions if each.turned is None]
    if turned := ways - {None} == {True}:
        again = (any(each.turned is None for each in file.sessions) for file in files)
        files = [read_file(f.place, layout, Found(turned=True)) if a else f for f, a in zip(files, again, strict=True)]
    return files, turned, [notice(Code.SQUARE_MATRIX, square)] * (bool(square) and len(ways) != 2)


def _source(files: list[File], layout: Layout) -> Source:
    files, turned, notices = _one_way_round(files, layout)
    first, given = files[0], _cell_map(files, layout)
    sessions, layout = _with_days_and_subjects(files, layout)
    days, index = [day_of(each, layout) for each in sessions], None
    found = replace(
        first.found,
        pattern=first.place.pattern,
        subject=first.found.subject if len({each.found.subject for each in files}) == 1 else "",
        turned=turned,
        cells={day: each.width for day, each in zip(days, sessions, strict=True)},
        mapped=given is not None,
    )
    with titled(title := str(first.place.path) + f" and {len(files) - 1} more" * (len(files) > 1)):
        if given is None:
            layout.refuse(["map_days"], "without a cell map")
            numbered = len(sessions) > 1 and first.place.path.suffix.lower() in _ARRAYS
            notices += [notice(Code.CELLS_BY_NUMBER)] * numbered
        else:
            columns, told = columns_for(whole := whole_map(given, len(sessions)), sessions, layout.map_days)
            index, notices = places_in(whole, columns, sessions), notices + told
            found = replace(found, cell_map=whole.tolist(), columns=dict(zip(days, columns, strict=True)))
        table, told = stacked(sessions, index)
        return Source(title, table, resolved(layout, table), notices + told, found)


def _with_days_and_subjects(files: list[File], layout: Layout) -> tuple[list[Session], Layout]:
    """In order of time. What the layout names no column for is taken from the files."""
    sessions = [each for file in files for each in file.sessions]
    if len({each.found.subject for each in files}) > 1 and layout.group_column is None:
        if layout.cell_map:
            raise InputError(f"The files are of several subjects, and each needs a cell map of its own. {ADVICE}")
        sessions = [replace(s, keys={**s.keys, _SUBJECT: file.found.subject}) for file in files for s in file.sessions]
        layout = replace(layout, group_column=_SUBJECT)
    if layout.phase_column is None:
        if len(set(keys := [(each.name, each.keys.get(_SUBJECT)) for each in sessions])) < len(keys):
            raise InputError(f"Two files have the same name or time, so their days cannot be told apart. {ADVICE}")
        sessions = [replace(each, keys={FILE_AS_DAY: each.name, **each.keys}) for each in sessions]
        layout = replace(layout, phase_column=FILE_AS_DAY)
    return _in_order_of_days(sessions, layout), layout


def _cell_map(files: list[File], layout: Layout) -> np.ndarray | None:
    """One that is not where it was typed is looked for beside the responses."""
    if layout.cell_map is None:
        return next((each.cell_map for each in files[::-1] if each.cell_map is not None), None)
    place = files[0].place
    path = Path(place.filled(layout.cell_map))
    with titled(path := path if path.is_file() else place.beside(layout.cell_map) or path):
        return read_cell_map(path)


def _in_order_of_days(sessions: list[Session], layout: Layout) -> list[Session]:
    """A map's columns are in order of time, whereas a shell lists day10 before day2."""
    names = pd.Series([day_of(each, layout) for each in sessions], name=layout.phase_column)
    calendar = read_calendar(names)
    places = [(calendar.days[name][0], str(calendar.times.get(name))) if calendar.days else (0, "") for name in names]
    return [sessions[at] for at in sorted(range(len(sessions)), key=places.__getitem__)]
