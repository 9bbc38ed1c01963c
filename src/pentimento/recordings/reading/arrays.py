"""Arrays for each day, and a map of cells across days, as one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from pentimento.core import Code, InputError, Notice, listed, notice


@dataclass(frozen=True)
class Session:
    """One day's `responses` (trials, cells), its `keys` by name, and the cells' names if they have any."""

    name: str
    responses: np.ndarray
    keys: Mapping[str, object]
    cells: Sequence[str] | None = None


def as_trials(responses: object, trials: int | None, what: str) -> np.ndarray:
    """(trials, cells), from an array that has `trials` along either axis."""
    try:
        array = np.asarray(responses.toarray() if sparse.issparse(responses) else responses, float)  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers.") from None
    if array.ndim != 2 or not array.size:
        raise InputError(f"{what} has shape {array.shape}. Give one number for each trial and cell.")
    if trials is None or len(array) == trials:
        return array
    if array.shape[1] != trials:
        raise InputError(f"{what} has shape {array.shape}, but there are {trials} labels.")
    return array.T


def stacked(sessions: Sequence[Session], cell_map: ArrayLike | None) -> tuple[pd.DataFrame, list[Notice]]:
    """A row for each trial and a column for each cell, which is empty on the days when it was not detected."""
    widths = [session.responses.shape[1] for session in sessions]
    if cell_map is None and len(set(widths)) > 1 and sessions[0].cells is None:
        raise InputError(f"The days have {listed(widths)} cells. Say which is which with --cell-map (cell_map=).")
    index = None if cell_map is None else _checked(cell_map, sessions)
    tables, notices = [], []
    for at, session in enumerate(sessions):
        numbers = np.arange(1, widths[at] + 1)
        if index is None:
            cells = pd.DataFrame(session.responses, columns=session.cells or [f"cell{n}" for n in numbers])
        else:
            rows = np.flatnonzero(index[:, at])
            cells = pd.DataFrame(session.responses[:, index[rows, at] - 1], columns=[f"cell{n + 1}" for n in rows])
            notices += [notice(Code.UNMAPPED_CELLS, [session.name])] * (len(rows) < widths[at])
        tables.append(pd.concat([_key_columns(session), cells], axis=1))
    table = pd.concat(tables, ignore_index=True)
    if index is not None:
        keys = list(_key_columns(sessions[0]))
        table = table[keys + [f"cell{n + 1}" for n in np.flatnonzero(index.any(1))]]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row")), notices


def _key_columns(session: Session) -> pd.DataFrame:
    """A key with several values for each trial gets the columns name[1], name[2] and so on."""
    columns, trials = dict[str, np.ndarray](), len(session.responses)
    for name, given in session.keys.items():
        values = np.squeeze(np.asarray(given))
        values = values.T if values.ndim == 2 and len(values) != trials else values
        if values.ndim > 2 or values.shape[:1] not in ((), (trials,)):
            raise InputError(f"{name!r} of {session.name} has shape {values.shape}, and there are {trials} trials.")
        if values.ndim == 2:
            columns |= {f"{name}[{number}]": column for number, column in enumerate(values.T, 1)}
        else:
            columns[name] = np.broadcast_to(values, trials)
    return pd.DataFrame(columns, range(trials))


def _checked(cell_map: ArrayLike, sessions: Sequence[Session]) -> np.ndarray:
    """(cells, days): each cell's number on each day, from 1, and 0 where it was not detected."""
    index = as_trials(cell_map, None, "The cell map")
    if index.shape[1] != len(sessions):
        index = index.T
    if index.shape[1] != len(sessions):
        raise InputError(
            f"The cell map has shape {index.T.shape}, but needs a column for each of {len(sessions)} days."
        )
    counted_from_0 = np.isnan(index).any() and (index == 0).any()
    index = np.nan_to_num(index)
    if counted_from_0 or (index < 0).any() or (index % 1).any():
        raise InputError("The cell map must number cells from 1, with 0 for an undetected one, as CellReg does.")
    for number, (column, session) in enumerate(zip(index.T, sessions, strict=True), 1):
        if column.max() > session.responses.shape[1]:
            raise InputError(
                f"Column {number} of the cell map names cell {column.max():.0f}, but {session.name} has only "
                f"{session.responses.shape[1]}. The columns must be the days, in order."
            )
        if len(np.unique(column[column > 0])) < (column > 0).sum():
            raise InputError(f"Column {number} of the cell map names a cell twice.")
    return index.astype(int)
