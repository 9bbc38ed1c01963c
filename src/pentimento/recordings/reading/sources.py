"""From whatever a user gives to tables with a row for each trial: one for each repetition."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pentimento.common import InputError, titled
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.array_files import ArrayFile
from pentimento.recordings.reading.arrays import Session, stacked
from pentimento.recordings.reading.axes import shared_axis
from pentimento.recordings.reading.cell_maps import columns_for, digests_of, places_in, whole_map
from pentimento.recordings.reading.columns import refuse_doubtful_neurons
from pentimento.recordings.reading.companions import check_companions, companion_of
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.matching import refuse_other_ids, refuse_renumbered
from pentimento.recordings.reading.matlab import map_in, read_cell_map
from pentimento.recordings.reading.nwb import read_nwb
from pentimento.recordings.reading.places import ADVICE, Place, Table, places_of, refuse_several_animals
from pentimento.recordings.reading.sessions import calendar_of
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolved
from pentimento.recordings.reading.spellings import one_spelling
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
    """Read the files of each animal."""
    items = places_of(given)
    places = [item for item in items if isinstance(item, Place)]
    for template in filter(None, (layout.label_file, layout.segment_file)):
        check_companions(places, template)
    if layout.cell_map:
        _check_cell_maps(places, layout.cell_map)

    animals: dict[str, list[Place | pd.DataFrame]] = {}
    for item in items:
        animals.setdefault(item.animal if isinstance(item, Place) else "", []).append(item)
    sources = []
    for animal, own_items in animals.items():
        own = _of_one_animal(own_items, layout)
        sources += [replace(own[0], title=animal)] if animal and len(own) == 1 else own
    return sources


def is_plain_table(item: Place | pd.DataFrame, layout: Layout) -> bool:
    """Tell whether it has a row for each trial, with the labels."""
    if not isinstance(item, Place):
        layout.refuse(["label_file", "segment_file", "bin_size"], "with a DataFrame")
        return True
    return item.path.suffix.lower() not in _ARRAYS and not (layout.label_file or layout.segment_file or layout.bin_size)


def read_files(places: Sequence[Place], layout: Layout, known: Found) -> list[File]:
    """Read files of one format that are no plain tables. What a repair has `known` decides where they do not."""
    layout.refuse(["channel_column", "trial_column"], "with MATLAB, NumPy or NWB files, or with frames")
    if _is_nwb(places[0]):
        layout.refuse(["label_file", "segment_file", "cell_axis", "first_frame"], "with NWB files")
        return [_nwb_file(place, layout, known) for place in places]
    layout.refuse(["intervals"], "outside NWB files")

    # Frames are large, so files are read one at a time. Those that do not show their axis are read again at the end.
    files = {}
    proven_axes = []
    for place in places:
        file = ArrayFile(place, layout, known)
        with titled(place.path):
            proven_axes += file.cell_axes
            if None not in file.cell_axes:
                files[place] = _array_file(file, None)
    usual_axis = shared_axis(proven_axes)
    if usual_axis is None and not layout.labels:
        usual_axis = 0 if known.turned else 1
    for place in places:
        if place not in files:
            with titled(place.path):
                files[place] = _array_file(ArrayFile(place, layout, known), usual_axis)
    return [files[place]._replace(found=replace(files[place].found, turned=usual_axis == 0)) for place in places]


def day_of(session: Session, layout: Layout) -> str:
    """Return the day as it was typed for the first trial, or as the file is called; and the session, if it is named."""
    return " ".join(filter(None, _day_and_part(session, layout)))


def animal_of(session: Session, layout: Layout) -> str:
    """Return the animal that the first trial names, if it names one."""
    return _first_value(session.keys.get(layout.group_column or "", ""))


def _first_value(values: object) -> str:
    return str(one_spelling(pd.Series(values)).iloc[0])


def _day_and_part(session: Session, layout: Layout) -> tuple[str, str]:
    day = session.keys.get(layout.phase_column or "", session.name)
    part = session.keys.get(layout.session_column or "", "")
    return _first_value(day), _first_value(part)


def _is_nwb(place: Place) -> bool:
    return place.path.suffix.lower() == ".nwb"


def _nwb_file(place: Place, layout: Layout, known: Found) -> File:
    with titled(place.path):
        session, found = read_nwb(place.path, replace(layout, intervals=layout.intervals or known.intervals))
    return File(place, [replace(session, name=place.day) if "{day}" in place.pattern else session], found)


def _array_file(file: ArrayFile, usual_axis: int | None) -> File:
    label_level = file.label_file.level if file.label_file else None
    found = Found(responses=file.name, by_trial=file.by_trial, label_level=label_level)
    return File(file.place, file.sessions(usual_axis), found, map_in(file.variables))


def _of_one_animal(items: list[Place | pd.DataFrame], layout: Layout) -> list[Source]:
    """Read files as one recording, unless each has several days, the same as another's, and so is an animal."""
    places = [item for item in items if isinstance(item, Place)]
    if all(is_plain_table(item, layout) for item in items):
        return from_tables(items, layout)
    if len(places) < len(items) or len({place.path.suffix.lower() for place in places}) > 1:
        raise InputError("MATLAB, NumPy and NWB files cannot go with files of another format.")
    files = read_files(places, layout, Found())
    if len(files) == 1:
        return [_source(files, layout)]

    days = [_days_in(file, layout) for file in files]
    several = [len(file.sessions) > 1 for file in files]
    repeated = len(set().union(*days)) < sum(map(len, days)) and not (layout.group_column or layout.session_column)
    if all(several) or (repeated and min(map(len, days)) > 1 and not files[0].found.subject):
        return [_source([file], layout) for file in files]
    if any(several):
        raise InputError(f"{files[several.index(True)].place.path}: It has several days, and other files have one.")
    if not layout.group_column and not files[0].found.subject:
        refuse_several_animals(places)
    return [_source(files, layout)]


def _days_in(file: File, layout: Layout) -> set[str]:
    typed = (pd.Series(session.keys.get(layout.phase_column or "", session.name)) for session in file.sessions)
    return {day for column in typed for day in one_spelling(column)}


def _source(files: list[File], layout: Layout) -> Source:
    """Stack the files' days into one table, with the same cell in each column."""
    first = files[0]
    cell_map = _cell_map(files, layout)
    sessions, layout = _with_days_and_subjects(files, layout)
    sessions, order_is_known = _in_order_of_days(sessions, layout)
    days = [day_of(session, layout) for session in sessions]
    found = replace(
        first.found,
        pattern=first.place.pattern,
        subject=first.found.subject if len({file.found.subject for file in files}) == 1 else "",
        cells={day: session.width for day, session in zip(days, sessions, strict=True)},
        mapped=cell_map is not None,
    )
    if first.place.path.suffix.lower() not in _ARRAYS:
        layout = replace(layout, ignore_columns=())  # They were dropped from the frames.
    title = str(first.place.path) + f" and {len(files) - 1} more" * (len(files) > 1)
    with titled(title):
        if cell_map is None:
            layout.refuse(["map_days"], "without a cell map")
            index = None
            names = _cell_names_by_animal(sessions, layout)
            refuse_unmatched = refuse_other_ids if _is_nwb(first.place) else refuse_renumbered
            for own_days in () if layout.match_by_id else names.values():
                refuse_unmatched(own_days)
            if _is_nwb(first.place):
                found = replace(found, cell_ids={animal: list(own[0]) for animal, own in names.items()})
        else:
            if not layout.channels:  # The map would count a column of times as a cell, and its name would be lost.
                refuse_doubtful_neurons(sessions[0].cells or ())
            whole = whole_map(cell_map, len(sessions))
            columns = columns_for(whole, sessions, layout.map_days, in_order=order_is_known or len(files) == 1)
            index = places_in(whole, columns, sessions)
            by_day = dict(zip(days, columns, strict=True))
            found = replace(found, cell_map=whole.tolist(), columns=by_day, map_digests=digests_of(whole))
        table = stacked(sessions, index)
        notices = [notice for session in sessions for notice in session.notices]
        return Source(title, table, resolved(layout, table), notices, found, rows_in_order=len(files) == 1)


def _cell_names_by_animal(sessions: list[Session], layout: Layout) -> dict[str, list[Sequence[str]]]:
    """Return the names of the cells on each of each animal's days. A matrix has none."""
    names: dict[str, list[Sequence[str]]] = {}
    for session in sessions:
        names.setdefault(animal_of(session, layout), []).append(session.cells or ())
    return names


def _with_days_and_subjects(files: list[File], layout: Layout) -> tuple[list[Session], Layout]:
    """Take from the files what the layout names no column for."""
    sessions = [session for file in files for session in file.sessions]
    if len({file.found.subject for file in files}) > 1 and layout.group_column is None:
        if layout.cell_map:
            raise InputError(f"The files are of several subjects, and each needs a cell map of its own. {ADVICE}")
        sessions = [replace(s, keys={**s.keys, _SUBJECT: file.found.subject}) for file in files for s in file.sessions]
        layout = replace(layout, group_column=_SUBJECT)
    if layout.phase_column is None:
        if len({(session.name, session.keys.get(_SUBJECT)) for session in sessions}) < len(sessions):
            raise InputError(f"Two files have the same name or time, so their days cannot be told apart. {ADVICE}")
        sessions = [replace(session, keys={FILE_AS_DAY: session.name, **session.keys}) for session in sessions]
        layout = replace(layout, phase_column=FILE_AS_DAY)
    return sessions, layout


def _check_cell_maps(places: list[Place], template: str) -> None:
    """Refuse a map that two animals would share, and a name that stands for two files."""
    animals = list({place.animal: place for place in places[::-1]}.values())
    check_companions(animals, template)
    paths = []
    for place in animals:
        with titled(place.path):
            paths.append(companion_of(place, template).path)
    if len(set(paths)) < len(paths):
        raise InputError(f"Several animals would get the cell map {template}. Put each one's own in its folder.")
    if len(animals) == 1:
        typed = Path(animals[0].filled(template))
        if typed.is_file() and not typed.samefile(paths[0]):
            raise InputError(f"The cell map could be {typed.resolve()} or {paths[0]}. Give its full path.")


def _cell_map(files: list[File], layout: Layout) -> np.ndarray | None:
    """Read the map that the user named, or else the one in the files."""
    if layout.cell_map is not None:
        path = companion_of(files[0].place, layout.cell_map).path
        with titled(path):
            return read_cell_map(path)
    maps = [file.cell_map for file in files if file.cell_map is not None]
    if any(not np.array_equal(other, maps[0], equal_nan=True) for other in maps[1:]):
        raise InputError("The files hold different cell maps. Name the one to use with --cell-map (cell_map=).")
    return maps[0] if maps else None


def _in_order_of_days(sessions: list[Session], layout: Layout) -> tuple[list[Session], bool]:
    """Sort the sessions as a map's columns are, since a shell lists day10 before day2. Tell whether they could be."""
    names = pd.DataFrame([_day_and_part(session, layout) for session in sessions], columns=["day", "part"])
    days = calendar_of(names.day, layout)
    parts = calendar_of(names.part, layout)
    if not days.days:
        return sessions, False
    moments = [
        (days.days[day][0], parts.days[part][0] if parts.days else 0, str(days.times.get(day)))
        for day, part in names.itertuples(index=False)
    ]
    order = sorted(range(len(sessions)), key=moments.__getitem__)
    return [sessions[number] for number in order], len(set(moments)) == len(moments)
