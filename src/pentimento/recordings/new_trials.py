"""Reading new trials as a repair read its own: with the same days, cells and map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pentimento.common import InputError, listed, titled
from pentimento.recordings.decoders import LATEST, Decoders, day_among, which_run
from pentimento.recordings.reading.arrays import Session, stacked
from pentimento.recordings.reading.cell_maps import columns_for, fitting_columns, places_in, unknown_columns
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.matching import refuse_other_ids
from pentimento.recordings.reading.places import Place
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolved
from pentimento.recordings.reading.sources import animal_of, day_of, is_plain_table, read_files
from pentimento.recordings.reading.table_files import sheets_of

_BY_ID = "If each column is already the decoder's cell of that name, give --match-by-id (match_by_id=True)."


@dataclass(frozen=True)
class Choices:
    """What the user says of a file of new trials. `map_column` counts from 1."""

    day: object
    run: str | None
    map_column: int | None
    match_by_id: bool


def read_new(
    decoders: Decoders, item: Place | pd.DataFrame, number: int, choices: Choices
) -> Iterator[tuple[Source, Mapping[str, Found]]]:
    """Yield each table or session in a file, with the runs that it may be of."""
    layout = decoders.layout
    if not isinstance(item, Place) or is_plain_table(item, layout):
        for source in sheets_of(item, number, layout):
            title, animal = (source.title, item.animal) if isinstance(item, Place) else ("", "")
            runs = decoders.runs_for(title, animal, choices.run)
            if not choices.match_by_id:
                with titled(source.title):
                    _check_table_cells(source, decoders, runs)
            yield source, runs
        return

    runs = decoders.runs_for(str(item.path), item.animal, choices.run)
    if len({found.source for found in runs.values()}) > 1:
        raise which_run(runs)
    found = next(iter(runs.values()))
    (file,) = read_files([item], layout, found)
    subject = file.found.subject
    if subject and choices.run is None:
        if found.subject and subject != found.subject:
            raise InputError(
                f"{item.path} is of subject {subject!r}, and the decoder was made for {found.subject!r}. To use it all "
                f"the same, name it with --run (run=): {listed(runs)}."
            )
        if len(runs) > 1 and not layout.group_column:
            runs = decoders.runs_for("", subject, None)
            found = next(iter(runs.values()))
    for session in file.sessions:
        with titled(item.path):
            index = _cell_places(decoders, session, found, choices)
            keys = session.keys if layout.phase_column else {FILE_AS_DAY: session.name, **session.keys}
            table = stacked([replace(session, keys=keys)], index)
        exact = resolved(replace(layout, phase_column=layout.phase_column or FILE_AS_DAY), table)
        yield Source(str(item.path), table if session.rows is None else table.set_axis(session.rows), exact), runs


def _cell_places(decoders: Decoders, session: Session, found: Found, choices: Choices) -> np.ndarray | None:
    """Return the place in the session of each row of the repair's cell map, or None if it had no map."""
    if found.cell_map is not None:
        cell_map = np.array(found.cell_map)
        column = choices.map_column or _map_column(decoders, session, found, cell_map, choices.day) + 1
        return places_in(cell_map, columns_for(cell_map, [session], [column], in_order=True), [session])
    if decoders.settings.get("cell_map"):
        raise InputError("This result lacks its cell map. Repair again, or decode a pentimento.trial_table.")
    if session.cells is not None and (choices.match_by_id or decoders.layout.match_by_id):
        return None
    if found.cell_ids:
        repaired_ids = found.cell_ids.get(animal_of(session, decoders.layout)) or found.cell_ids.get(found.group, [])
        refuse_other_ids([repaired_ids, session.cells or ()])
    elif session.cells is None and found.cells and session.width not in found.cells.values():
        raise InputError(f"It has {session.width} cells, and the repaired days had {max(found.cells.values())}.")
    return None


def _map_column(decoders: Decoders, session: Session, found: Found, cell_map: np.ndarray, day: object) -> int:
    """Return the session's column of the map, from 0: that of its own day, or else the only one that its cells fit."""
    layout = decoders.layout
    typed = list(found.columns)
    name_by_typed = {text: name for name, text in found.days.items()}
    names = [name_by_typed.get(text, text) for text in typed]
    own = day_among(day_of(session, layout), names, typed, layout, loosely=layout.phase_column in session.keys)
    if own is not None:
        if session.width != found.cells[typed[own]]:
            raise InputError(f"It has {session.width} cells, and day {names[own]!r} had {found.cells[typed[own]]}.")
        return found.columns[typed[own]]

    columns = fitting_columns(cell_map, session, taken=set(found.columns.values()))
    # "latest" chooses a decoder, and does not say that the cells are those of its day.
    asked = None if day in (None, LATEST) else day_among(day, names, typed, layout, loosely=True)
    if asked is not None and session.width == found.cells[typed[asked]]:
        columns.append(found.columns[typed[asked]])
    if len(columns) == 1:
        return columns[0]
    if len(typed) < cell_map.shape[1]:
        raise unknown_columns(cell_map, [session])
    raise InputError(
        f"Its cells are of none of the cell map's days, {listed(names)}. Name its day with --day (day=), or repair "
        "again with a map that has it."
    )


def _check_table_cells(source: Source, decoders: Decoders, runs: Mapping[str, Found]) -> None:
    """Refuse a table whose cells are not known to be numbered as the decoder's are."""
    table = source.found
    run, repair = next(iter(runs.items()))
    if repair.mapped and (table.mapped is False or (repair.cell_map and not table.mapped)):
        raise InputError(
            "The decoder's channels are the rows of a cell map, and these trials are not known to have gone through "
            f"it. Give the map to pentimento.trial_table, or decode the files themselves. {_BY_ID}"
        )
    if repair.mapped is False and table.mapped:
        raise InputError(f"These trials went through a cell map, and those of the repair did not. {_BY_ID}")
    if repair.map_digests and table.map_digests and set(repair.map_digests).isdisjoint(table.map_digests):
        raise InputError(f"These trials went through another cell map than those of the repair. {_BY_ID}")
    if repair.mapped is False and table.mapped is False and len(runs) == 1:
        roles = decoders.result.role.sel(run=run).to_series()
        n_repaired = max(repair.cells.values(), default=_count_cells(roles.index[roles != ""]))
        n_cells = _count_cells(source.table.columns)
        if n_cells != n_repaired:
            raise InputError(f"It has {n_cells} cells, and the repaired days had {n_repaired}. {_BY_ID}")


def _count_cells(columns: pd.Index) -> int:
    """Count the columns that `trial_table` made of cells."""
    return int(columns.str.fullmatch(r"cell\d+").sum())
