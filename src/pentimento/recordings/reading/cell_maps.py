"""A map of cells across days, as CellReg makes it: each cell's number on each day, from 1, or else 0."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from pentimento.core import InputError, Notice, listed, notice
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.arrays import Session, as_matrix


def whole_map(given: object, days: int) -> np.ndarray:
    """(cells, days of the map), which may be more than `days`."""
    index = as_matrix(given, "The cell map").astype(float)
    if index.shape[1] != days and (len(index) == days or len(index) < index.shape[1]):
        index = index.T
    counted_from_0 = np.isnan(index).any() and (index == 0).any()
    index = np.nan_to_num(index)
    if counted_from_0 or (index < 0).any() or (index % 1).any():
        raise InputError("The cell map must number cells from 1, with 0 for an undetected one, as CellReg does.")
    return index.astype(int)


def columns_for(
    index: np.ndarray, sessions: Sequence[Session], chosen: Sequence[int] | None = None, taken: Collection[int] = ()
) -> tuple[list[int], list[Notice]]:
    """Each session's column, from 0: as `chosen`, from 1; or all in order; or that with as many cells as it has.

    Between columns with equally many, the number that its name ends in decides.
    """
    count = index.shape[1]
    if chosen is not None:
        if len(chosen) != len(sessions) or max(chosen) > count:
            raise InputError(f"--map-days must name {len(sessions)} of the cell map's {count} columns, one a day.")
        return [each - 1 for each in chosen], []
    if count < len(sessions):
        raise InputError(f"The cell map has shape {index.shape}, but needs a column for each of {len(sessions)} days.")
    if count == len(sessions) and not taken:
        return [*range(count)], []
    sizes = index.max(0)
    fits = [[at for at in range(count) if at not in taken and sizes[at] in _counts(each)] for each in sessions]
    numbers = ([int(digits) - 1 for digits in re.findall(r"\d+$", each.name)] for each in sessions)
    fits = [[at for at in own if at in number] or own for own, number in zip(fits, numbers, strict=True)]
    columns = [each[0] for each in fits if len(each) == 1]
    if len(columns) < len(sessions) or columns != sorted(set(columns)):
        raise InputError(
            f"The cell map has {count} days, with {listed(sizes.tolist(), 12)} cells, and that does not tell which "
            f"{listed([each.name for each in sessions])} are. Give their columns, from 1, with --map-days (map_days=)."
        )
    return columns, [notice(Code.MAP_DAYS, [each + 1 for each in columns], days=count)]


def places_in(index: np.ndarray, columns: Sequence[int], sessions: Sequence[Session]) -> np.ndarray:
    """(cells, sessions): each cell's place among all of a session's, from 1."""
    return np.column_stack([_places(index[:, at], at + 1, each) for at, each in zip(columns, sessions, strict=True)])


def _counts(session: Session) -> list[int]:
    return [session.width] + ([] if session.iscell is None else [int(session.iscell.sum())])


def _places(column: np.ndarray, number: int, session: Session) -> np.ndarray:
    if (most := column.max()) > session.width:
        raise InputError(
            f"Column {number} of the cell map names cell {most}, but {session.name} has only {session.width}. "
            "The columns must be the days, in order."
        )
    if len(np.unique(column[column > 0])) < (column > 0).sum():
        raise InputError(f"Column {number} of the cell map names a cell twice.")
    if session.iscell is None or most > session.iscell.sum() or session.iscell[:most].all():
        return column
    if (column > 0).sum() == session.iscell.sum():
        return np.append(0, np.flatnonzero(session.iscell) + 1)[column]
    if session.iscell[column[column > 0] - 1].all():
        return column
    raise InputError(f"Column {number} of the cell map fits neither all ROIs of {session.name} nor those in iscell.")
