"""What was forgotten: each class's accuracy and split, and the examples that were right at onset and are wrong now."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.decomposition import SPLIT_CURVES, split_loss
from pentimento.continual.decompose.measure import Cell
from pentimento.continual.runs.run import Learned, Run

MOMENTS = ("onset", "end")
_CAUSES = {"live_within": "confusion", "continual": "head_change", "procrustes": "rigid", "diagnostic": "deformation"}


class ByClass(NamedTuple):
    """One task's `counts` of test examples by class, `scores` by (curve, moment, class), and its `lost` examples."""

    counts: np.ndarray
    scores: np.ndarray
    lost: pd.DataFrame


def by_class(
    run: Run, task: Learned, tallies: Mapping[Cell, np.ndarray], answers: np.ndarray, curves: Sequence[str]
) -> ByClass:
    """`answers` are the model's own at the task's last phase.

    A lost example's cause is named after the first readout that still gets it right, from the live head within the
    task to a new probe.
    """
    labels, last = task.targets["test"], task.phases[-1]
    members = task.labels.searchsorted(labels)
    counts = np.bincount(members, minlength=len(task.labels))
    scores = np.full((len(curves), len(MOMENTS), len(counts)), np.nan)
    for (row, column), _ in np.ndenumerate(scores[..., 0]):
        if (right := tallies.get((curves[row], (task.onset, last)[column]))) is not None:
            scores[row, column] = np.bincount(members, right > 0, len(counts)) / np.where(counts, counts, np.nan)

    own = "live_seen" if "live_seen" in curves else "live"
    if run.head_removed:
        own = "continual"
    rows = np.flatnonzero((tallies[own, task.onset] > 0) & (tallies[own, last] == 0))
    found = {cause: tallies[curve, last][rows] > 0 for curve, cause in _CAUSES.items() if curve in curves}
    lost = {
        "run": run.name,
        "task": task.name,
        "index": run.test_index(task)[rows],
        "label": labels[rows].astype(str),
        "answer": answers[rows].astype(str),
        "cause": np.select(list(found.values()), list(found), "forgotten"),
    }
    return ByClass(counts, scores, pd.DataFrame(lost))


def class_cells(run: Run, found: Mapping[str, ByClass], curves: Sequence[str], members: int) -> xr.Dataset:
    """All tasks' classes, padded with NaN to so many `members`."""
    counts = np.full((len(run.tasks), members), np.nan)
    scores = np.full((len(curves), len(MOMENTS), *counts.shape), np.nan)
    for row, task in enumerate(run.tasks):
        if each := found.get(task.name):
            counts[row, : len(each.counts)], scores[:, :, row, : len(each.counts)] = each.counts, each.scores
    parts = split_loss(*(-np.diff(scores[curves.index(curve)], axis=0)[0] for curve in SPLIT_CURVES))
    variables = {
        "class_count": (("task", "member"), counts),
        "class_accuracy": (("curve", "moment", "task", "member"), scores),
        "class_split": (("part", "task", "member"), np.stack(list(parts.values()))),
    }
    return xr.Dataset(variables, {"curve": list(curves), "moment": list(MOMENTS)})


def lost_dataset(tables: Sequence[pd.DataFrame]) -> xr.Dataset:
    """The lost examples of all tasks and runs, as `lost_<column>` along `lost_example`."""
    if not (filled := [table for table in tables if len(table)]):
        return xr.Dataset()
    columns = pd.concat(filled).items()
    values = {name: each.to_numpy(int if name == "index" else object) for name, each in columns}
    return xr.Dataset({f"lost_{name}": ("lost_example", each) for name, each in values.items()})
