"""Arrays in memory as a table of trials."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pentimento.common import InputError, PathLike, prefix_errors
from pentimento.recordings.options import parse_map_days
from pentimento.recordings.reading.arrays import Session, as_matrix, stack_sessions
from pentimento.recordings.reading.axes import find_common_axis, infer_axis_from_labels
from pentimento.recordings.reading.cell_maps import (
    build_cell_index,
    hash_map_columns,
    match_map_columns,
    parse_cell_map,
)
from pentimento.recordings.reading.matlab import read_cell_map
from pentimento.recordings.reading.metadata import MAP_DIGESTS, MAPPED


def trial_table(
    responses: Sequence[ArrayLike],
    labels: Sequence[ArrayLike] | None = None,
    *,
    cell_map: ArrayLike | PathLike | None = None,
    days: Sequence[object] | None = None,
    map_days: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Join arrays for each day into one table, with the columns `day`, `label`, and `cell1`, `cell2` and so on.

    Args:
        responses: For each day, (trials, cells). The days may have different cells if there is a `cell_map`.
        labels: For each day, the trials' stimuli, or their targets as (trials,) or (trials, outputs).
        cell_map: (cells, days), as CellReg's `cell_to_index_map`: each cell's column on each day, counted from 1, and
            0 where it was not detected. Or the path of CellReg's `.mat` file.
        days: The days' numbers, dates or names; by default 1, 2 and so on.
        map_days: These days' columns in the map, counted from 1. They are needed unless each day's number of cells
            shows which column is its own.
    """
    days = list(range(1, len(responses) + 1)) if days is None else list(days)
    n_days = len(responses)
    if not n_days or len(days) != n_days or (labels is not None and len(labels) != n_days):
        raise InputError("responses, labels and days must each have one entry for every day.")
    if len(set(map(str, days))) < len(days):
        raise InputError("days lists the same day twice.")
    matrices = [as_matrix(matrix, f"responses[{number}]") for number, matrix in enumerate(responses)]
    if labels is not None:
        matrices = _as_trials_by_cells(matrices, labels)
    sessions = []
    for number, (day, matrix) in enumerate(zip(days, matrices, strict=True)):
        keys = {"day": day} if labels is None else {"day": day, "label": labels[number]}
        sessions.append(Session(f"day {day}", matrix, keys))

    if isinstance(cell_map, str | os.PathLike):
        with prefix_errors(cell_map):
            cell_map = read_cell_map(Path(cell_map))
    index = None
    digests = []
    if cell_map is not None:
        parsed_map = parse_cell_map(cell_map, n_days)
        chosen = None if map_days is None else parse_map_days(map_days)
        columns = match_map_columns(parsed_map, sessions, chosen, in_order=True)
        index = build_cell_index(parsed_map, columns, sessions)
        digests = hash_map_columns(parsed_map)
    table = stack_sessions(sessions, index).reset_index(drop=True)
    table.attrs = {MAPPED: index is not None, MAP_DIGESTS: digests}
    return table


def _as_trials_by_cells(matrices: list[np.ndarray], labels: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Transpose the matrices whose labels prove them to be (cells, trials), and square ones if all others are so."""
    cell_axes = []
    for number, (matrix, own_labels) in enumerate(zip(matrices, labels, strict=True)):
        n_labels = len(np.atleast_1d(np.squeeze(own_labels)))
        cell_axes.append(infer_axis_from_labels(matrix.shape, n_labels, f"responses[{number}]"))
    usual_axis = find_common_axis(cell_axes)
    cell_axes = [usual_axis if axis is None else axis for axis in cell_axes]
    return [matrix.T if axis == 0 else matrix for matrix, axis in zip(matrices, cell_axes, strict=True)]
