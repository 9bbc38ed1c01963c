"""Arrays in memory as a table of trials."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pentimento.core import InputError, Notice, PathLike, said_once, titled, warn
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.arrays import Session, as_matrix, is_turned, stacked
from pentimento.recordings.reading.cell_maps import columns_for, places_in, whole_map
from pentimento.recordings.reading.found import MAPPED
from pentimento.recordings.reading.matlab import read_cell_map


def trial_table(
    responses: Sequence[ArrayLike],
    labels: Sequence[ArrayLike] | None = None,
    *,
    cell_map: ArrayLike | PathLike | None = None,
    days: Sequence[object] | None = None,
    map_days: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Arrays for each day as one table, with the columns `day`, `label`, and `cell1`, `cell2` and so on.

    Args:
        responses: For each day, (trials, cells). The days may have different cells if there is a `cell_map`.
        labels: For each day, the trials' stimuli, or their targets as (trials,) or (trials, outputs).
        cell_map: (cells, days), as CellReg's `cell_to_index_map`: each cell's column on each day, counted from 1, and
            0 where it was not detected. Or the path of CellReg's `.mat` file.
        days: The days' numbers, dates or names; by default 1, 2 and so on.
        map_days: If the map has more days, these days' columns in it, counted from 1.
    """
    days = list(range(1, len(responses) + 1)) if days is None else list(days)
    if not len(responses) or {len(days), len(responses if labels is None else labels)} != {len(responses)}:
        raise InputError("responses, labels and days must each have one entry for every day.")
    if len(set(map(str, days))) < len(days):
        raise InputError("days names a day twice.")
    matrices = [as_matrix(each, f"responses[{at}]") for at, each in enumerate(responses)]
    counts = map(len, matrices if labels is None else (np.atleast_1d(np.squeeze(each)) for each in labels))
    ways = [is_turned(each, n, f"responses[{at}]") for at, (each, n) in enumerate(zip(matrices, counts, strict=True))]
    sessions, index, notices = [], None, list[Notice]()
    for at, (day, matrix, way) in enumerate(zip(days, matrices, ways, strict=True)):
        keys: dict[str, object] = {"day": day} if labels is None else {"day": day, "label": labels[at]}
        turned = {*ways} - {None} == {True} if way is None else way
        sessions.append(Session(f"day {day}", matrix.T if turned else matrix, keys))
    if isinstance(cell_map, str | os.PathLike):
        with titled(cell_map):
            cell_map = read_cell_map(Path(cell_map))
    if cell_map is not None:
        chosen = Layout.of((), "classification", map_days=map_days).map_days
        columns, notices = columns_for(whole := whole_map(cell_map, len(days)), sessions, chosen)
        index = places_in(whole, columns, sessions)
    table, told = stacked(sessions, index)
    for each in said_once(notices + told):
        warn(each)
    table.attrs[MAPPED] = index is not None
    return table.reset_index(drop=True)
