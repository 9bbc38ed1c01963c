"""A map of cells across days, as CellReg makes it: each cell's number on each day, from 1, or else 0."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np

from pentimento.common import InputError, listed
from pentimento.recordings.reading.arrays import Session, as_matrix


def whole_map(given: object, days: int) -> np.ndarray:
    """Return the map as (cells, days of the map), which may be more than `days`."""
    index = as_matrix(given, "The cell map").astype(float)
    if index.shape[1] != days and (len(index) == days or len(index) < index.shape[1]):
        index = index.T
    counted_from_0 = np.isnan(index).any() and (index == 0).any()
    index = np.nan_to_num(index)
    if counted_from_0 or (index < 0).any() or (index % 1).any():
        raise InputError("The cell map must number cells from 1, with 0 for an undetected one, as CellReg does.")
    return index.astype(int)


def digests_of(index: np.ndarray) -> list[str]:
    """Return a digest of each column. Two maps that share one have the same cells in the same rows."""
    columns = (np.trim_zeros(column, "b").tolist() for column in index.T)
    return [hashlib.sha256(str(column).encode()).hexdigest()[:12] for column in columns]


def columns_for(
    index: np.ndarray, sessions: Sequence[Session], chosen: Sequence[int] | None, *, in_order: bool
) -> list[int]:
    """Return each session's column of the map, from 0.

    Unless they were `chosen`, from 1, the counts of cells must show which is which. If the sessions are `in_order` of
    time, so must their columns be.
    """
    n_columns = index.shape[1]
    if chosen is not None:
        if len(chosen) != len(sessions) or max(chosen) > n_columns:
            raise InputError(f"--map-days must name {len(sessions)} of the cell map's {n_columns} columns, one a day.")
        return [column - 1 for column in chosen]
    if n_columns < len(sessions):
        raise InputError(f"The cell map has shape {index.shape}, but needs a column for each of {len(sessions)} days.")

    candidates = [fitting_columns(index, session) for session in sessions]
    if in_order and n_columns == len(sessions):
        # Even CellReg's own maps lack a day's last cell now and then.
        if np.mean([column in fitting for column, fitting in enumerate(candidates)]) <= 0.5:
            raise unknown_columns(index, sessions)
        return list(range(n_columns))
    columns = [fitting[0] for fitting in candidates if len(fitting) == 1]
    if len(set(columns)) < len(sessions) or (in_order and columns != sorted(columns)):
        raise unknown_columns(index, sessions)
    return columns


def fitting_columns(index: np.ndarray, session: Session, taken: Collection[int] = ()) -> list[int]:
    """Return the columns that count up to the session's last cell, other than those that are `taken`."""
    last_numbers = {session.width}
    if session.iscell is not None and session.iscell.any():
        last_numbers |= {int(session.iscell.sum()), int(np.flatnonzero(session.iscell)[-1]) + 1}
    return [column for column, highest in enumerate(index.max(0)) if highest in last_numbers and column not in taken]


def unknown_columns(index: np.ndarray, sessions: Sequence[Session]) -> InputError:
    """Return the error for a map whose counts of cells do not show which column is which day."""
    return InputError(
        f"The cell map's columns count up to {listed(index.max(0).tolist(), 12)}, and the days "
        f"{listed([session.name for session in sessions])} have {listed([session.width for session in sessions])} "
        "cells, which does not show that it is their map, or which column is which. If it is theirs, give their "
        "columns, from 1, with --map-days (map_days=)."
    )


def places_in(index: np.ndarray, columns: Sequence[int], sessions: Sequence[Session]) -> np.ndarray:
    """Return (cells, sessions): each cell's place among all of a session's, from 1."""
    pairs = zip(columns, sessions, strict=True)
    return np.column_stack([_places(index[:, column], column + 1, session) for column, session in pairs])


def _places(column: np.ndarray, number: int, session: Session) -> np.ndarray:
    highest = column.max()
    if highest > session.width:
        raise InputError(
            f"Column {number} of the cell map names cell {highest}, but {session.name} has only {session.width}. "
            "The columns must be the days, in order."
        )
    if len(np.unique(column[column > 0])) < (column > 0).sum():
        raise InputError(f"Column {number} of the cell map names a cell twice.")
    if session.iscell is None or highest > session.iscell.sum() or session.iscell[:highest].all():
        return column
    if (column > 0).sum() == session.iscell.sum():
        return np.append(0, np.flatnonzero(session.iscell) + 1)[column]
    if session.iscell[column[column > 0] - 1].all():
        return column
    raise InputError(f"Column {number} of the cell map fits neither all ROIs of {session.name} nor those in iscell.")
