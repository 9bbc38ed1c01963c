"""The last word on which head is saved. It uses old training examples, so it is no part of any budget's score."""

from collections.abc import Mapping

import numpy as np

from pentimento.linear.readout import Readout
from pentimento.runs.run import Learned, Run


def best_on_old_examples(
    run: Run, task: Learned, candidates: Mapping[str, Readout], stored: np.ndarray, shared: bool
) -> str:
    """The candidate that scores best on the task's training examples at the last phase; of equals, the first.

    The new head was fitted to the `stored` examples, so they are left out unless they are most of some group.
    """
    groups = task.objective.groups(task.targets["train"]).numbers
    rows = np.ones(len(groups), bool)
    rows[stored] = False
    rows |= (np.bincount(groups, rows) < np.bincount(groups) / 4)[groups]
    features, targets = run.features(task, run.phases[-1], "train")[rows], task.targets["train"][rows]

    def merit(name: str) -> float:
        readout = candidates[name].only(task.labels) if shared else candidates[name]
        return task.objective.merit(readout, features, targets)

    return max(candidates, key=merit)
