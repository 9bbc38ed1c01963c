"""Reading new trials as a repair read its own: with the same days, cells and map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pentimento.common import InputError, format_list, prefix_errors
from pentimento.recordings.reading.arrays import Session, stack_sessions
from pentimento.recordings.reading.cell_ids import refuse_other_ids
from pentimento.recordings.reading.cell_maps import (
    build_cell_index,
    find_candidate_columns,
    make_unknown_columns_error,
    match_map_columns,
)
from pentimento.recordings.reading.columns import list_animals
from pentimento.recordings.reading.loading import get_animal, get_day, is_plain_table, read_files
from pentimento.recordings.reading.locations import FileLocation
from pentimento.recordings.reading.metadata import SourceMetadata
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolve_columns
from pentimento.recordings.reading.table_files import read_table_sources
from pentimento.recordings.saved_decoders import LATEST, SavedDecoders, make_ambiguous_run_error, match_day

_MATCH_BY_ID_HINT = (
    "If the column names already identify the same cells as the decoder's, give --match-by-id (match_by_id=True)."
)


@dataclass(frozen=True)
class DecodeOptions:
    """What the user says of a file of new trials. `map_column` counts from 1."""

    day: object
    run: str | None
    map_column: int | None
    match_by_id: bool


def read_new_trials(
    decoders: SavedDecoders, item: FileLocation | pd.DataFrame, number: int, options: DecodeOptions
) -> Iterator[tuple[Source, Mapping[str, SourceMetadata]]]:
    """Yield each table or session in the `number`-th input, with the runs that it may be of."""
    if isinstance(item, FileLocation) and not is_plain_table(item, decoders.layout):
        yield from _read_array_sessions(decoders, item, options)
        return
    for source in read_table_sources(item, number, decoders.layout):
        if isinstance(item, FileLocation):
            runs = decoders.find_runs(source.title, item.animal, options.run)
        else:
            runs = decoders.find_runs("", "", options.run)
        if options.run is None and len(runs) == 1:
            for subject in list_animals(source.table):
                _check_subject(source.title, subject, runs, ignores_case=True)  # People type a table's names.
        if not options.match_by_id:
            with prefix_errors(source.title):
                _check_table_cells(source, decoders, runs)
        yield source, runs


def _read_array_sessions(
    decoders: SavedDecoders, location: FileLocation, options: DecodeOptions
) -> Iterator[tuple[Source, Mapping[str, SourceMetadata]]]:
    """Yield each session in a MATLAB, NumPy or NWB file, or in a table of frames, with the decoder's cells."""
    layout = decoders.layout
    runs = decoders.find_runs(str(location.path), location.animal, options.run)
    if len({metadata.source for metadata in runs.values()}) > 1:
        raise make_ambiguous_run_error(runs)
    repaired = next(iter(runs.values()))
    (file,) = read_files([location], layout, repaired)

    subject = file.metadata.subject
    if subject and options.run is None:
        _check_subject(str(location.path), subject, runs)
        if len(runs) > 1 and not layout.group_column:
            runs = decoders.find_runs("", subject, None)
            repaired = next(iter(runs.values()))

    layout_with_day = replace(layout, phase_column=layout.phase_column or FILE_AS_DAY)
    for session in file.sessions:
        with prefix_errors(location.path):
            cell_index = _index_cells(decoders, session, repaired, options)
            keys = session.keys if layout.phase_column else {FILE_AS_DAY: session.name, **session.keys}
            table = stack_sessions([replace(session, keys=keys)], cell_index)
        if session.rows is not None:
            table = table.set_axis(session.rows)
        yield Source(str(location.path), table, resolve_columns(layout_with_day, table)), runs


def _check_subject(title: str, subject: str, runs: Mapping[str, SourceMetadata], *, ignores_case: bool = False) -> None:
    """Refuse trials of another subject than the one that the decoders were made for, if that is known."""
    repaired_subject = next(iter(runs.values())).subject
    is_same = subject == repaired_subject or (ignores_case and subject.casefold() == repaired_subject.casefold())
    if repaired_subject and not is_same:
        raise InputError(
            f"{title} was recorded from subject {subject!r}, but the decoder was made for {repaired_subject!r}. To use "
            f"a decoder anyway, choose it with --run (run=) from {format_list(runs)}."
        )


def _index_cells(
    decoders: SavedDecoders, session: Session, repaired: SourceMetadata, options: DecodeOptions
) -> np.ndarray | None:
    """Return the session's cell for each row of the repair's cell map.

    If the repair had no map, return None, after checking that the cells are the repaired ones.
    """
    if repaired.cell_map is not None:
        cell_map = np.array(repaired.cell_map)
        column_number = options.map_column or _find_map_column(decoders, session, repaired, cell_map, options.day) + 1
        columns = match_map_columns(cell_map, [session], [column_number], in_order=True)
        return build_cell_index(cell_map, columns, [session])
    if decoders.settings.get("cell_map"):
        raise InputError(
            "This result does not contain its cell map. Run the repair again, or match the cells with "
            "pentimento.trial_table and decode that table."
        )
    if session.cells is not None and (options.match_by_id or decoders.layout.match_by_id):
        return None
    if repaired.cell_ids:
        animal = get_animal(session, decoders.layout)
        repaired_ids = repaired.cell_ids.get(animal) or repaired.cell_ids.get(repaired.group, [])
        refuse_other_ids([repaired_ids, session.cells or ()])
    elif session.cells is None and repaired.cells and session.n_cells not in repaired.cells.values():
        raise InputError(
            f"This file has {session.n_cells} cells, but the repaired days had {max(repaired.cells.values())}."
        )
    return None


def _find_map_column(
    decoders: SavedDecoders, session: Session, repaired: SourceMetadata, cell_map: np.ndarray, day: object
) -> int:
    """Find the session's column of the map, from 0: that of its own day, or else the only one that its cells fit."""
    layout = decoders.layout
    raw_names = list(repaired.columns)
    name_by_raw_name = {raw_name: name for name, raw_name in repaired.days.items()}
    names = [name_by_raw_name.get(raw_name, raw_name) for raw_name in raw_names]

    has_day_column = layout.phase_column in session.keys
    own_day = match_day(get_day(session, layout), names, raw_names, layout, loosely=has_day_column)
    if own_day is not None:
        n_cells = repaired.cells[raw_names[own_day]]
        if session.n_cells != n_cells:
            raise InputError(f"This file has {session.n_cells} cells, but day {names[own_day]!r} had {n_cells}.")
        return repaired.columns[raw_names[own_day]]

    candidates = find_candidate_columns(cell_map, session, taken=set(repaired.columns.values()))
    # "latest" chooses a decoder, and does not say that the cells are those of its day.
    if day not in (None, LATEST):
        named_day = match_day(day, names, raw_names, layout, loosely=True)
        if named_day is not None and session.n_cells == repaired.cells[raw_names[named_day]]:
            candidates.append(repaired.columns[raw_names[named_day]])
    if len(candidates) == 1:
        return candidates[0]
    if len(raw_names) < cell_map.shape[1]:
        raise make_unknown_columns_error(cell_map, [session])
    raise InputError(
        f"This file's cells match none of the cell map's days, which are {format_list(names)}. Name its day with --day "
        "(day=), or run the repair again with a cell map that includes it."
    )


def _check_table_cells(source: Source, decoders: SavedDecoders, runs: Mapping[str, SourceMetadata]) -> None:
    """Refuse a table whose cells are not known to be numbered as the decoder's are."""
    # `mapped` is None where it is not known, as for a table that was saved to a file.
    new = source.metadata
    run, repaired = next(iter(runs.items()))
    if repaired.mapped and (new.mapped is False or (repaired.cell_map and not new.mapped)):
        raise InputError(
            "The decoder's channels are the rows of a cell map, but these trials are not known to have been matched "
            f"with that map. Pass the map to pentimento.trial_table, or decode the original files. {_MATCH_BY_ID_HINT}"
        )
    if repaired.mapped is False and new.mapped:
        raise InputError(
            "These trials were matched with a cell map, but the trials used for the repair were not. "
            f"{_MATCH_BY_ID_HINT}"
        )
    if repaired.map_digests and new.map_digests and set(repaired.map_digests).isdisjoint(new.map_digests):
        raise InputError(
            f"These trials were matched with a different cell map from the one used for the repair. {_MATCH_BY_ID_HINT}"
        )
    if repaired.mapped is False and new.mapped is False and len(runs) == 1:
        roles = decoders.result.role.sel(run=run).to_series()
        n_repaired = max(repaired.cells.values(), default=_count_cells(roles.index[roles != ""]))
        n_cells = _count_cells(source.table.columns)
        if n_cells != n_repaired:
            raise InputError(
                f"This file has {n_cells} cells, but the repaired days had {n_repaired}. {_MATCH_BY_ID_HINT}"
            )


def _count_cells(columns: pd.Index) -> int:
    """Count the columns that `trial_table` made of cells."""
    return int(columns.str.fullmatch(r"cell\d+").sum())
