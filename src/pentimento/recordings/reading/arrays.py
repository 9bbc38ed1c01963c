"""Arrays for each day as one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pentimento.common import InputError, Notice, format_list


@dataclass(frozen=True)
class Session:
    """One day's `responses` (trials, cells), and its `keys` by name.

    Attributes:
        cells: Their names, if they have any.
        used: Which of them count, if not all do.
        iscell: Which of them suite2p calls cells. A map may number these alone.
        rows: Where each trial is in its file, if it is not a row there.
    """

    name: str
    responses: np.ndarray
    keys: Mapping[str, Any]
    cells: Sequence[str] | None = None
    used: np.ndarray | None = None
    iscell: np.ndarray | None = None
    rows: pd.Index | None = None
    notices: Sequence[Notice] = ()

    @property
    def n_cells(self) -> int:
        return self.responses.shape[1]


def as_matrix(values: object, what: str) -> np.ndarray:
    """Convert `values` to a dense matrix of numbers. `what` names them in an error."""
    try:
        array = np.asarray(values.toarray() if sparse.issparse(values) else values)  # type: ignore[attr-defined]
        if array.dtype.kind not in "fiu":
            array = array.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers.") from None
    if array.ndim != 2 or not array.size:
        advice = ", for example by averaging over time" if array.ndim > 2 else ""
        raise InputError(f"{what} has shape {array.shape}. Give one number for each trial and cell{advice}.")
    return array


def stack_sessions(sessions: Sequence[Session], cell_index: np.ndarray | None) -> pd.DataFrame:
    """Return a row for each trial and a column for each cell, which is empty on the days when it was not detected.

    `cell_index` is (n_cells, n_sessions): each cell's number in each session, from 1, or 0 if it was not detected.
    """
    cell_counts = [session.n_cells for session in sessions]
    if cell_index is None and len(set(cell_counts)) > 1 and sessions[0].cells is None:
        raise InputError(
            f"The days have {format_list(cell_counts)} cells. Match the cells across days with --cell-map (cell_map=)."
        )
    tables = []
    for number, session in enumerate(sessions):
        cells = _tabulate_cells(session, None if cell_index is None else cell_index[:, number])
        keys = tabulate_keys(session.keys, len(cells), session.name)
        tables.append(pd.concat([keys, cells], axis=1))
    table = pd.concat(tables, ignore_index=True)
    if cell_index is not None:  # Put the cells in the order of the map, and not of their first detection.
        names = [f"cell{row + 1}" for row in range(len(cell_index)) if f"cell{row + 1}" in table]
        table = table[[*table.columns.difference(names, sort=False), *names]]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _tabulate_cells(session: Session, cell_numbers: np.ndarray | None) -> pd.DataFrame:
    """Return the responses of the cells that are used. With `cell_numbers` from a map, they are named by its rows."""
    used = np.ones(session.n_cells, bool) if session.used is None else session.used
    columns = np.arange(session.n_cells) if cell_numbers is None else cell_numbers - 1
    cells = np.flatnonzero((columns >= 0) & used[columns]).tolist()
    if session.cells and cell_numbers is None:
        names = [session.cells[cell] for cell in cells]
    else:
        names = [f"cell{cell + 1}" for cell in cells]
    return pd.DataFrame(session.responses[:, columns[cells]].astype(float), columns=names)


def tabulate_keys(keys: Mapping[str, object], n_trials: int, session_name: str) -> pd.DataFrame:
    """Make a table of a session's keys. One with several values a trial gets the columns name[1], name[2] and so on."""
    columns: dict[str, np.ndarray] = {}
    for name, given in keys.items():
        values = np.squeeze(np.asarray(given))
        if values.ndim == 2 and len(values) != n_trials:
            values = values.T
        if values.ndim > 2 or (values.ndim > 0 and len(values) != n_trials):
            raise InputError(f"{name!r} of {session_name} has shape {values.shape}, and there are {n_trials} trials.")
        if values.ndim == 2:
            for number, column in enumerate(values.T, 1):
                columns[f"{name}[{number}]"] = column
        else:
            columns[name] = np.broadcast_to(values, n_trials)
    return pd.DataFrame(columns, range(n_trials))
