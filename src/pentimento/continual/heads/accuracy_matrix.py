"""The accuracy matrix of a run that was repaired at its last phase, from which `compare` makes a method's row."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.runs.run import Run


def score_live_matrix(online_run: OnlineRun, scored_run: Run, *, shared: bool, all_classes: bool) -> xr.DataArray:
    """Score the model itself on each task of `scored_run`, from its onset on. Return (learned_task, phase).

    Args:
        shared: Whether the model has one head for all tasks.
        all_classes: Whether the scores are to be among all classes, and not among a task's own. Separate heads have no
            such scores, so they are then NaN.
    """
    phases = list(scored_run.phases)
    scores = np.full((len(scored_run.learned), len(phases)), np.nan)
    for row, task in enumerate(scored_run.learned):
        for phase in task.phases:
            has_head = phase == task.onset or (phase > task.onset and not scored_run.head_removed)
            if not has_head or (all_classes and not shared):
                continue
            readout, inputs = online_run.get_live_readout(task, shared, phase)
            if shared and not all_classes:
                readout = readout.keep_classes(task.labels)
            scores[row, phases.index(phase)] = task.objective.score(readout, inputs, task.targets["test"])
    return xr.DataArray(scores, {"learned_task": [task.name for task in scored_run.learned], "phase": phases})


def replace_final_scores(matrix: xr.DataArray, final_scores: Mapping[str, float]) -> xr.DataArray:
    """Return a copy of the matrix in which some tasks have other scores at the last phase."""
    matrix = matrix.copy()
    matrix.loc[list(final_scores), matrix["phase"].values[-1]] = list(final_scores.values())
    return matrix
