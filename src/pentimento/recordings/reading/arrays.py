"""Arrays for each day as one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pentimento.common import InputError, Notice, listed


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
    def width(self) -> int:
        return self.responses.shape[1]


def as_matrix(values: object, what: str) -> np.ndarray:
    try:
        array = np.asarray(values.toarray() if sparse.issparse(values) else values)  # type: ignore[attr-defined]
        array = array if array.dtype.kind in "fiu" else array.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers.") from None
    if array.ndim != 2 or not array.size:
        advice = ", and so take the mean over any axis of time" * (array.ndim > 2)
        raise InputError(f"{what} has shape {array.shape}. Give one number for each trial and cell{advice}.")
    return array


def stacked(sessions: Sequence[Session], index: np.ndarray | None) -> pd.DataFrame:
    """Return a row for each trial and a column for each cell, which is empty on the days when it was not detected.

    `index` is (cells, sessions): each cell's place in each session, from 1, or 0.
    """
    widths = [session.width for session in sessions]
    if index is None and len(set(widths)) > 1 and sessions[0].cells is None:
        raise InputError(f"The days have {listed(widths)} cells. Say which is which with --cell-map (cell_map=).")
    tables = []
    for number, session in enumerate(sessions):
        used = np.ones(session.width, bool) if session.used is None else session.used
        places = np.arange(session.width) if index is None else index[:, number] - 1
        rows = np.flatnonzero((places >= 0) & used[places])
        names = [session.cells[row] if session.cells and index is None else f"cell{row + 1}" for row in rows.tolist()]
        cells = pd.DataFrame(session.responses[:, places[rows]].astype(float), columns=names)
        tables.append(pd.concat([key_columns(session.keys, len(cells), session.name), cells], axis=1))
    table = pd.concat(tables, ignore_index=True)
    if index is not None:
        names = [f"cell{row + 1}" for row in range(len(index)) if f"cell{row + 1}" in table]
        table = table[[*table.columns.difference(names, sort=False), *names]]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def key_columns(keys: Mapping[str, object], trials: int, whose: str) -> pd.DataFrame:
    """A key with several values for each trial gets the columns name[1], name[2] and so on."""
    columns = dict[str, np.ndarray]()
    for name, given in keys.items():
        values = np.squeeze(np.asarray(given))
        values = values.T if values.ndim == 2 and len(values) != trials else values
        if values.ndim > 2 or values.shape[:1] not in ((), (trials,)):
            raise InputError(f"{name!r} of {whose} has shape {values.shape}, and there are {trials} trials.")
        if values.ndim == 2:
            columns |= {f"{name}[{number}]": column for number, column in enumerate(values.T, 1)}
        else:
            columns[name] = np.broadcast_to(values, trials)
    return pd.DataFrame(columns, range(trials))
