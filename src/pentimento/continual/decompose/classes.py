"""Break the forgetting down by class, and list the examples that were right at onset and are wrong now."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.decomposition import DECOMPOSITION_CURVES, decompose_loss
from pentimento.continual.decompose.measure import Cell
from pentimento.continual.runs.run import LearnedTask, Run

MOMENTS = ("onset", "end")
# A lost example's cause is that of the first of these curves that still gets it right.
_CAUSES = {"live_within": "confusion", "continual": "head_change", "procrustes": "rigid", "diagnostic": "deformation"}


class ClassBreakdown(NamedTuple):
    """One task's `counts` of test examples by class, `scores` by (curve, moment, class), and its `lost` examples."""

    counts: np.ndarray
    scores: np.ndarray
    lost: pd.DataFrame


def break_down_by_class(
    run: Run, task: LearnedTask, tallies: Mapping[Cell, np.ndarray], predictions: np.ndarray, curves: Sequence[str]
) -> ClassBreakdown:
    """Score each class of a task, and find its lost examples. `predictions` are the model's at the last phase."""
    labels = task.targets["test"]
    last_phase = task.phases[-1]
    class_indices = task.labels.searchsorted(labels)
    counts = np.bincount(class_indices, minlength=len(task.labels))
    scores = np.full((len(curves), len(MOMENTS), len(counts)), np.nan)
    for curve_index, curve in enumerate(curves):
        for moment_index, phase in enumerate((task.onset, last_phase)):
            if (curve, phase) in tallies:
                n_correct = np.bincount(class_indices, tallies[curve, phase] > 0, len(counts))
                scores[curve_index, moment_index] = n_correct / np.where(counts, counts, np.nan)

    model_curve = "live_seen" if "live_seen" in curves else "live"
    if run.head_removed:
        model_curve = "continual"
    lost_rows = np.flatnonzero((tallies[model_curve, task.onset] > 0) & (tallies[model_curve, last_phase] == 0))
    still_correct = {
        cause: tallies[curve, last_phase][lost_rows] > 0 for curve, cause in _CAUSES.items() if curve in curves
    }
    lost_examples = {
        "run": run.name,
        "task": task.name,
        "index": run.test_index(task)[lost_rows],
        "label": labels[lost_rows].astype(str),
        "answer": predictions[lost_rows].astype(str),
        "cause": np.select(list(still_correct.values()), list(still_correct), "forgotten"),
    }
    return ClassBreakdown(counts, scores, pd.DataFrame(lost_examples))


def build_class_dataset(
    run: Run, breakdowns: Mapping[str, ClassBreakdown], curves: Sequence[str], max_classes: int
) -> xr.Dataset:
    """Stack all tasks' classes along the axis `member`, padded with NaN to `max_classes`."""
    counts = np.full((len(run.tasks), max_classes), np.nan)
    scores = np.full((len(curves), len(MOMENTS), *counts.shape), np.nan)
    for task_index, task in enumerate(run.tasks):
        if task.name in breakdowns:
            breakdown = breakdowns[task.name]
            n_classes = len(breakdown.counts)
            counts[task_index, :n_classes] = breakdown.counts
            scores[:, :, task_index, :n_classes] = breakdown.scores
    losses = [-np.diff(scores[curves.index(curve)], axis=0)[0] for curve in DECOMPOSITION_CURVES]
    parts = decompose_loss(*losses)
    variables = {
        "class_count": (("task", "member"), counts),
        "class_accuracy": (("curve", "moment", "task", "member"), scores),
        "class_split": (("part", "task", "member"), np.stack(list(parts.values()))),
    }
    return xr.Dataset(variables, {"curve": list(curves), "moment": list(MOMENTS)})


def build_lost_examples_dataset(tables: Sequence[pd.DataFrame]) -> xr.Dataset:
    """Join the lost examples of all tasks and runs, as `lost_<column>` along the axis `lost_example`."""
    nonempty_tables = [table for table in tables if len(table)]
    if not nonempty_tables:
        return xr.Dataset()
    variables = {}
    for name, column in pd.concat(nonempty_tables).items():
        variables[f"lost_{name}"] = ("lost_example", column.to_numpy(int if name == "index" else object))
    return xr.Dataset(variables)
