"""A map of cells across days, as CellReg makes it: each cell's number on each day, from 1, or else 0."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np

from pentimento.common import InputError, format_list
from pentimento.recordings.reading.arrays import Session, as_matrix


def parse_cell_map(given: object, days: int) -> np.ndarray:
    """Return the map as (cells, days of the map), which may be more than `days`."""
    cell_map = as_matrix(given, "The cell map").astype(float)
    if cell_map.shape[1] != days and (len(cell_map) == days or len(cell_map) < cell_map.shape[1]):
        cell_map = cell_map.T
    counted_from_0 = np.isnan(cell_map).any() and (cell_map == 0).any()
    cell_map = np.nan_to_num(cell_map)
    if counted_from_0 or (cell_map < 0).any() or (cell_map % 1).any():
        raise InputError("The cell map must number cells from 1, with 0 for an undetected one, as CellReg does.")
    return cell_map.astype(int)


def hash_map_columns(cell_map: np.ndarray) -> list[str]:
    """Return a digest of each column. Two maps that share one have the same cells in the same rows."""
    # Without its trailing zeros, a column stays the same when later days add cells to the map.
    columns = [np.trim_zeros(column, "b").tolist() for column in cell_map.T]
    return [hashlib.sha256(str(column).encode()).hexdigest()[:12] for column in columns]


def match_map_columns(
    cell_map: np.ndarray, sessions: Sequence[Session], chosen: Sequence[int] | None, *, in_order: bool
) -> list[int]:
    """Return each session's column of the map, from 0.

    Unless they were `chosen`, from 1, the counts of cells must show which is which. If the sessions are `in_order` of
    time, so must their columns be.
    """
    n_columns = cell_map.shape[1]
    if chosen is not None:
        if len(chosen) != len(sessions) or max(chosen) > n_columns:
            raise InputError(
                f"--map-days must name {len(sessions)} of the cell map's {n_columns} columns, one for each day."
            )
        return [column - 1 for column in chosen]
    if n_columns < len(sessions):
        raise InputError(
            f"The cell map has shape {cell_map.shape}, but needs a column for each of {len(sessions)} days."
        )

    candidates = [find_candidate_columns(cell_map, session) for session in sessions]
    if in_order and n_columns == len(sessions):
        # Even CellReg's own maps lack a day's last cell now and then.
        fits_own_column = [column in fitting for column, fitting in enumerate(candidates)]
        if np.mean(fits_own_column) <= 0.5:
            raise make_unknown_columns_error(cell_map, sessions)
        return list(range(n_columns))
    columns = [fitting[0] for fitting in candidates if len(fitting) == 1]
    if len(set(columns)) < len(sessions) or (in_order and columns != sorted(columns)):
        raise make_unknown_columns_error(cell_map, sessions)
    return columns


def find_candidate_columns(cell_map: np.ndarray, session: Session, taken: Collection[int] = ()) -> list[int]:
    """Return the columns that count up to the session's last cell, other than those that are `taken`."""
    last_numbers = {session.n_cells}
    if session.iscell is not None and session.iscell.any():
        last_numbers |= {int(session.iscell.sum()), int(np.flatnonzero(session.iscell)[-1]) + 1}
    return [column for column, highest in enumerate(cell_map.max(0)) if highest in last_numbers and column not in taken]


def make_unknown_columns_error(cell_map: np.ndarray, sessions: Sequence[Session]) -> InputError:
    """Return the error for a map whose counts of cells do not show which column is which day."""
    return InputError(
        f"The cell map's columns count up to {format_list(cell_map.max(0).tolist(), 12)}, and the days "
        f"{format_list([session.name for session in sessions])} have "
        f"{format_list([session.n_cells for session in sessions])} cells. These counts do not show which column "
        "belongs to which day, or that this is the right map. If it is, give each day's column, counted from 1, with "
        "--map-days (map_days=)."
    )


def build_cell_index(cell_map: np.ndarray, columns: Sequence[int], sessions: Sequence[Session]) -> np.ndarray:
    """Return (n_cells, n_sessions): each cell's number among all of a session's ROIs, from 1."""
    pairs = zip(columns, sessions, strict=True)
    return np.column_stack([_index_session(cell_map[:, column], column + 1, session) for column, session in pairs])


def _index_session(cell_numbers: np.ndarray, column_number: int, session: Session) -> np.ndarray:
    """Check one column of the map, and renumber it if it counts only the ROIs that suite2p calls cells."""
    highest = cell_numbers.max()
    if highest > session.n_cells:
        raise InputError(
            f"Column {column_number} of the cell map names cell {highest}, but {session.name} has only "
            f"{session.n_cells}. The columns must be the days, in order."
        )
    detected = cell_numbers[cell_numbers > 0]
    if len(np.unique(detected)) < len(detected):
        raise InputError(f"Column {column_number} of the cell map names a cell twice.")

    iscell = session.iscell
    if iscell is None or highest > iscell.sum() or iscell[:highest].all():
        return cell_numbers  # It counts all ROIs, or both ways of counting agree.
    if len(detected) == iscell.sum():
        roi_numbers = np.append(0, np.flatnonzero(iscell) + 1)
        return roi_numbers[cell_numbers]
    if iscell[detected - 1].all():
        return cell_numbers
    raise InputError(
        f"Column {column_number} of the cell map fits neither all ROIs of {session.name} nor those in iscell."
    )
