"""From whatever a user gives to tables with a row for each trial: one for each repetition."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pentimento.common import InputError, prefix_errors
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.array_files import ArrayFile
from pentimento.recordings.reading.arrays import Session, stack_sessions
from pentimento.recordings.reading.axes import find_common_axis
from pentimento.recordings.reading.cell_ids import refuse_other_ids, refuse_renumbered
from pentimento.recordings.reading.cell_maps import (
    build_cell_index,
    hash_map_columns,
    match_map_columns,
    parse_cell_map,
)
from pentimento.recordings.reading.columns import refuse_doubtful_neurons
from pentimento.recordings.reading.locations import ADVICE, FileLocation, Table, locate_files, refuse_several_animals
from pentimento.recordings.reading.matlab import find_cell_map, read_cell_map
from pentimento.recordings.reading.metadata import SourceMetadata
from pentimento.recordings.reading.nwb import read_nwb
from pentimento.recordings.reading.sessions import infer_calendar
from pentimento.recordings.reading.sidecars import check_sidecars, require_sidecar
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolve_columns
from pentimento.recordings.reading.spellings import normalise_names
from pentimento.recordings.reading.table_files import read_and_join_tables

_SUBJECT = "subject of the file"
_ARRAY_SUFFIXES = (".mat", ".npy", ".nwb")


class FileContents(NamedTuple):
    """What one file holds."""

    location: FileLocation
    sessions: list[Session]
    metadata: SourceMetadata
    cell_map: np.ndarray | None = None


def read_sources(given: Table | Sequence[Table], layout: Layout) -> list[Source]:
    """Read the files of each animal."""
    items = locate_files(given)
    locations = [item for item in items if isinstance(item, FileLocation)]
    for template in filter(None, (layout.label_file, layout.segment_file)):
        check_sidecars(locations, template)
    if layout.cell_map:
        _check_cell_maps(locations, layout.cell_map)

    animals: dict[str, list[FileLocation | pd.DataFrame]] = {}
    for item in items:
        animals.setdefault(item.animal if isinstance(item, FileLocation) else "", []).append(item)
    sources = []
    for animal, animal_items in animals.items():
        animal_sources = _read_animal(animal_items, layout)
        if animal and len(animal_sources) == 1:
            animal_sources = [replace(animal_sources[0], title=animal)]
        sources += animal_sources
    return sources


def is_plain_table(item: FileLocation | pd.DataFrame, layout: Layout) -> bool:
    """Tell whether it has a row for each trial, with the labels."""
    if not isinstance(item, FileLocation):
        layout.refuse_options(["label_file", "segment_file", "bin_size"], "with a DataFrame")
        return True
    return item.path.suffix.lower() not in _ARRAY_SUFFIXES and not (
        layout.label_file or layout.segment_file or layout.bin_size
    )


def read_files(locations: Sequence[FileLocation], layout: Layout, known: SourceMetadata) -> list[FileContents]:
    """Read files of one format that are no plain tables. What a repair has `known` decides where they do not."""
    layout.refuse_options(["channel_column", "trial_column"], "with MATLAB, NumPy or NWB files, or with frames")
    if _is_nwb(locations[0]):
        layout.refuse_options(["label_file", "segment_file", "cell_axis", "first_frame"], "with NWB files")
        return [_read_nwb_file(location, layout, known) for location in locations]
    layout.refuse_options(["intervals"], "outside NWB files")

    # Frames are large, so files are read one at a time. Those that do not show their axis are read again at the end.
    files = {}
    proven_axes = []
    for location in locations:
        file = ArrayFile(location, layout, known)
        with prefix_errors(location.path):
            proven_axes += file.cell_axes
            if None not in file.cell_axes:
                files[location] = _read_array_file(file, None)
    usual_axis = find_common_axis(proven_axes)
    if usual_axis is None and not layout.labels:
        usual_axis = 0 if known.turned else 1
    for location in locations:
        if location not in files:
            with prefix_errors(location.path):
                files[location] = _read_array_file(ArrayFile(location, layout, known), usual_axis)
    contents = [files[location] for location in locations]
    return [file._replace(metadata=replace(file.metadata, turned=usual_axis == 0)) for file in contents]


def get_day(session: Session, layout: Layout) -> str:
    """Return the day as it was typed for the first trial, or as the file is called; and the session, if it is named."""
    return " ".join(filter(None, _day_and_part(session, layout)))


def get_animal(session: Session, layout: Layout) -> str:
    """Return the animal that the first trial names, if it names one."""
    return _first_value(session.keys.get(layout.group_column or "", ""))


def _first_value(values: object) -> str:
    return str(normalise_names(pd.Series(values)).iloc[0])


def _day_and_part(session: Session, layout: Layout) -> tuple[str, str]:
    day = session.keys.get(layout.phase_column or "", session.name)
    part = session.keys.get(layout.session_column or "", "")
    return _first_value(day), _first_value(part)


def _is_nwb(location: FileLocation) -> bool:
    return location.path.suffix.lower() == ".nwb"


def _read_nwb_file(location: FileLocation, layout: Layout, known: SourceMetadata) -> FileContents:
    layout = replace(layout, intervals=layout.intervals or known.intervals)
    with prefix_errors(location.path):
        session, metadata = read_nwb(location.path, layout)
    if "{day}" in location.pattern:
        session = replace(session, name=location.day)
    return FileContents(location, [session], metadata)


def _read_array_file(file: ArrayFile, usual_axis: int | None) -> FileContents:
    label_level = file.label_file.level if file.label_file else None
    metadata = SourceMetadata(responses=file.name, by_trial=file.by_trial, label_level=label_level)
    return FileContents(file.location, file.sessions(usual_axis), metadata, find_cell_map(file.variables))


def _read_animal(items: list[FileLocation | pd.DataFrame], layout: Layout) -> list[Source]:
    """Read files as one recording, unless each has several days, the same as another's, and so is an animal."""
    locations = [item for item in items if isinstance(item, FileLocation)]
    if all(is_plain_table(item, layout) for item in items):
        return read_and_join_tables(items, layout)
    if len(locations) < len(items) or len({location.path.suffix.lower() for location in locations}) > 1:
        raise InputError("MATLAB, NumPy and NWB files cannot be combined with files of another format.")
    files = read_files(locations, layout, SourceMetadata())
    if len(files) == 1:
        return [_join_files(files, layout)]

    days = [_list_days(file, layout) for file in files]
    n_days = [len(file_days) for file_days in days]
    share_a_day = len(set().union(*days)) < sum(n_days)
    are_told_apart = layout.group_column or layout.session_column or files[0].metadata.subject
    with_several_sessions = [file for file in files if len(file.sessions) > 1]
    if len(with_several_sessions) == len(files) or (share_a_day and min(n_days) > 1 and not are_told_apart):
        return [_join_files([file], layout) for file in files]
    if with_several_sessions:
        raise InputError(
            f"{with_several_sessions[0].location.path}: This file has several days, but other files have only one."
        )
    if not layout.group_column and not files[0].metadata.subject:
        refuse_several_animals(locations)
    return [_join_files(files, layout)]


def _list_days(file: FileContents, layout: Layout) -> set[str]:
    days: set[str] = set()
    for session in file.sessions:
        raw_names = session.keys.get(layout.phase_column or "", session.name)
        days.update(normalise_names(pd.Series(raw_names)))
    return days


def _join_files(files: list[FileContents], layout: Layout) -> Source:
    """Stack the files' days into one table, with the same cell in each column."""
    first = files[0]
    cell_map = _find_cell_map(files, layout)
    sessions, layout = _add_days_and_subjects(files, layout)
    sessions, order_is_known = _sort_by_day(sessions, layout)
    days = [get_day(session, layout) for session in sessions]
    has_one_subject = len({file.metadata.subject for file in files}) == 1
    metadata = replace(
        first.metadata,
        pattern=first.location.pattern,
        subject=first.metadata.subject if has_one_subject else "",
        cells={day: session.n_cells for day, session in zip(days, sessions, strict=True)},
        mapped=cell_map is not None,
    )
    if first.location.path.suffix.lower() not in _ARRAY_SUFFIXES:
        layout = replace(layout, ignore_columns=())  # They were dropped from the frames.
    title = str(first.location.path)
    if len(files) > 1:
        title += f" and {len(files) - 1} more"

    with prefix_errors(title):
        if cell_map is None:
            cell_index = None
            cell_ids = _check_unmapped_cells(sessions, layout, is_nwb=_is_nwb(first.location))
            metadata = replace(metadata, cell_ids=cell_ids)
        else:
            if not layout.channels:  # The map would count a column of times as a cell, and its name would be lost.
                refuse_doubtful_neurons(sessions[0].cells or ())
            cell_map = parse_cell_map(cell_map, len(sessions))
            columns = match_map_columns(cell_map, sessions, layout.map_days, in_order=order_is_known or len(files) == 1)
            cell_index = build_cell_index(cell_map, columns, sessions)
            metadata = replace(
                metadata,
                cell_map=cell_map.tolist(),
                columns=dict(zip(days, columns, strict=True)),
                map_digests=hash_map_columns(cell_map),
            )
        table = stack_sessions(sessions, cell_index)
        notices = [notice for session in sessions for notice in session.notices]
        return Source(title, table, resolve_columns(layout, table), notices, metadata, rows_in_order=len(files) == 1)


def _check_unmapped_cells(sessions: list[Session], layout: Layout, *, is_nwb: bool) -> dict[str, list[str]]:
    """Refuse cells without a map that may differ from day to day. For NWB files, return each animal's ids."""
    layout.refuse_options(["map_days"], "without a cell map")
    names_by_animal: dict[str, list[Sequence[str]]] = {}  # For each of its days. A matrix has no names.
    for session in sessions:
        names_by_animal.setdefault(get_animal(session, layout), []).append(session.cells or ())
    if not layout.match_by_id:
        refuse_unmatched = refuse_other_ids if is_nwb else refuse_renumbered
        for names_by_day in names_by_animal.values():
            refuse_unmatched(names_by_day)
    if not is_nwb:
        return {}
    return {animal: list(names_by_day[0]) for animal, names_by_day in names_by_animal.items()}


def _add_days_and_subjects(files: list[FileContents], layout: Layout) -> tuple[list[Session], Layout]:
    """Take from the files what the layout names no column for."""
    sessions = [session for file in files for session in file.sessions]
    if len({file.metadata.subject for file in files}) > 1 and layout.group_column is None:
        if layout.cell_map:
            raise InputError(f"The files come from several subjects, and each needs a cell map of its own. {ADVICE}")
        sessions = []
        for file in files:
            for session in file.sessions:
                sessions.append(replace(session, keys={**session.keys, _SUBJECT: file.metadata.subject}))
        layout = replace(layout, group_column=_SUBJECT)
    if layout.phase_column is None:
        if len({(session.name, session.keys.get(_SUBJECT)) for session in sessions}) < len(sessions):
            raise InputError(f"Two files have the same name or time, so their days cannot be told apart. {ADVICE}")
        sessions = [replace(session, keys={FILE_AS_DAY: session.name, **session.keys}) for session in sessions]
        layout = replace(layout, phase_column=FILE_AS_DAY)
    return sessions, layout


def _check_cell_maps(locations: list[FileLocation], template: str) -> None:
    """Refuse a map that two animals would share, and a name that stands for two files."""
    first_file_by_animal = {location.animal: location for location in reversed(locations)}
    animals = list(first_file_by_animal.values())
    check_sidecars(animals, template)
    paths = []
    for location in animals:
        with prefix_errors(location.path):
            paths.append(require_sidecar(location, template).path)
    if len(set(paths)) < len(paths):
        raise InputError(
            f"Several animals would share the cell map {template}. Put a separate map in each animal's folder."
        )
    if len(animals) == 1:
        typed = Path(animals[0].fill_template(template))
        if typed.is_file() and not typed.samefile(paths[0]):
            raise InputError(f"The cell map could be {typed.resolve()} or {paths[0]}. Give its full path.")


def _find_cell_map(files: list[FileContents], layout: Layout) -> np.ndarray | None:
    """Read the map that the user named, or else the one in the files."""
    if layout.cell_map is not None:
        path = require_sidecar(files[0].location, layout.cell_map).path
        with prefix_errors(path):
            return read_cell_map(path)
    maps = [file.cell_map for file in files if file.cell_map is not None]
    if any(not np.array_equal(other, maps[0], equal_nan=True) for other in maps[1:]):
        raise InputError("The files hold different cell maps. Name the one to use with --cell-map (cell_map=).")
    return maps[0] if maps else None


def _sort_by_day(sessions: list[Session], layout: Layout) -> tuple[list[Session], bool]:
    """Sort the sessions as a map's columns are, since a shell lists day10 before day2. Tell whether they could be."""
    names = pd.DataFrame([_day_and_part(session, layout) for session in sessions], columns=["day", "part"])
    days = infer_calendar(names.day, layout)
    parts = infer_calendar(names.part, layout)
    if not days.days:
        return sessions, False
    sort_keys = []
    for day, part in names.itertuples(index=False):
        day_position, _ = days.days[day]
        part_position = parts.days[part][0] if parts.days else 0
        sort_keys.append((day_position, part_position, str(days.times.get(day))))
    order = sorted(range(len(sessions)), key=lambda index: sort_keys[index])
    has_no_ties = len(set(sort_keys)) == len(sort_keys)
    return [sessions[index] for index in order], has_no_ties
