"""Arrays in memory as a table of trials."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pentimento.core import InputError, PathLike, said_once, titled, warn
from pentimento.recordings.reading.arrays import Session, as_trials, stacked
from pentimento.recordings.reading.matlab import read_cell_map


def trial_table(
    responses: Sequence[ArrayLike],
    labels: Sequence[ArrayLike] | None = None,
    *,
    cell_map: ArrayLike | PathLike | None = None,
    days: Sequence[object] | None = None,
) -> pd.DataFrame:
    """Arrays for each day as one table, with the columns `day`, `label`, and `cell1`, `cell2` and so on.

    Args:
        responses: For each day, (trials, cells). The days may have different cells if there is a `cell_map`.
        labels: For each day, the trials' stimuli, or their targets as (trials,) or (trials, outputs).
        cell_map: (cells, days), as CellReg's `cell_to_index_map`: each cell's column on each day, counted from 1, and
            0 where it was not detected. Or the path of CellReg's `.mat` file.
        days: The days' numbers, dates or names; by default 1, 2 and so on.
    """
    days = list(range(1, len(responses) + 1)) if days is None else list(days)
    if not len(responses) or {len(days), len(responses if labels is None else labels)} != {len(responses)}:
        raise InputError("responses, labels and days must each have one entry for every day.")
    if len(set(map(str, days))) < len(days):
        raise InputError("days names a day twice.")
    sessions = []
    for at, day in enumerate(days):
        keys: dict[str, object] = {"day": day} if labels is None else {"day": day, "label": labels[at]}
        count = None if labels is None else len(np.atleast_1d(np.squeeze(labels[at])))
        sessions.append(Session(f"day {day}", as_trials(responses[at], count, f"responses[{at}]"), keys))
    if isinstance(cell_map, str | os.PathLike):
        with titled(cell_map):
            cell_map = read_cell_map(Path(cell_map))
    table, notices = stacked(sessions, cell_map)
    for each in said_once(notices):
        warn(each)
    return table.reset_index(drop=True)
