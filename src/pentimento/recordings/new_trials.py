"""Reading new trials as a repair read its own: with the same days, cells and map."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from pentimento.core import InputError, Notice, listed, notice, titled
from pentimento.recordings.decoders import Decoders, day_among, which_run
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.arrays import Session, stacked
from pentimento.recordings.reading.cell_maps import columns_for, places_in
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.places import Place
from pentimento.recordings.reading.source import FILE_AS_DAY, Source, resolved
from pentimento.recordings.reading.sources import day_of, is_plain_table, read_file
from pentimento.recordings.reading.table_files import sheets_of


def read_new(
    known: Decoders, item: Place | pd.DataFrame, number: int, day: object, run: str | None, column: int | None
) -> Iterator[tuple[Source, Mapping[str, Found]]]:
    """Each table or session in a file, with the runs that it may be of."""
    layout = known.layout
    if not isinstance(item, Place) or is_plain_table(item, layout):
        for source in sheets_of(item, number, layout):
            title, animal = (source.title, item.animal) if isinstance(item, Place) else ("", "")
            runs = known.runs_for(title, animal, run)
            yield replace(source, notices=source.notices + _doubts(source, next(iter(runs.values())))), runs
        return
    runs = known.runs_for(str(item.path), item.animal, run)
    if len({each.source for each in runs.values()}) > 1:
        raise which_run(runs)
    file = read_file(item, layout, found := next(iter(runs.values())))
    subject, doubts = file.found.subject, list[Notice]()
    if subject and found.subject and subject != found.subject:
        doubts.append(notice(Code.OTHER_SUBJECT, subject=subject, known=found.subject))
    elif subject and len(runs) > 1 and not layout.group_column:
        runs = known.runs_for("", subject, None)
    for session in file.sessions:
        with titled(item.path):
            index, told = _cells(known, session, found, day, column)
            keys = session.keys if layout.phase_column else {FILE_AS_DAY: session.name, **session.keys}
            table, more = stacked([replace(session, keys=keys)], index)
        exact = resolved(replace(layout, phase_column=layout.phase_column or FILE_AS_DAY), table)
        table = table if session.rows is None else table.set_axis(session.rows)
        yield Source(str(item.path), table, exact, doubts + told + more), runs


def _cells(
    known: Decoders, session: Session, found: Found, day: object, column: int | None
) -> tuple[np.ndarray | None, list[Notice]]:
    """The place in the session of each row of the map. Its day is its own, or else the one that was asked for."""
    if found.cell_map is None:
        if known.settings.get("cell_map"):
            raise InputError("This result lacks its cell map. Repair again, or decode a pentimento.trial_table.")
        if session.cells is None and found.cells and session.width not in found.cells.values():
            raise InputError(f"It has {session.width} cells, and the repaired days had {max(found.cells.values())}.")
        return None, []
    whole, typed = np.array(found.cell_map), [*found.columns]
    names = [next((name for name, text in found.days.items() if text == each), each) for each in typed]
    own = day_among(day_of(session, known.layout), names, typed, loosely=known.layout.phase_column in session.keys)
    asked = None if day is None else day_among(day, names, typed, loosely=True)
    if own is not None and column is None and session.width != found.cells[typed[own]]:
        raise InputError(f"It has {session.width} cells, and day {names[own]!r} had {found.cells[typed[own]]}.")
    if own is None and asked is not None and session.width == found.cells[typed[asked]]:
        own = asked
    chosen = [column] if column else None if own is None else [found.columns[typed[own]] + 1]
    if chosen is None and len(typed) == whole.shape[1]:
        raise InputError(
            f"Its cells are of none of the cell map's days, {listed(names)}. Name its day with --day (day=), or repair "
            "again with a map that has it."
        )
    columns, told = columns_for(whole, [session], chosen, {*found.columns.values()})
    return places_in(whole, columns, [session]), told


def _doubts(source: Source, found: Found) -> list[Notice]:
    """On a table, whose cells were matched before it came here, or not at all."""
    if found.mapped and (source.found.mapped is False or (found.cell_map and not source.found.mapped)):
        return [notice(Code.NOT_MAPPED)]
    return [notice(Code.MAPPED)] * (found.mapped is False and bool(source.found.mapped))
