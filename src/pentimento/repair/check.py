"""The last word on which head is saved. It uses old training examples, so it is no part of any budget's score."""

import numpy as np

from pentimento.linear import Readout
from pentimento.repair.budget import Budget
from pentimento.runs.run import Learned


def checked_head(budget: Budget, task: Learned, new: Readout, stored: np.ndarray, shared: bool) -> tuple[str, Readout]:
    """Of the live, the old and the `new` head, the first that scores best on the task's training examples now."""
    run, old, rows = budget.run, budget.old_head(task), unseen_rows(task, stored)
    candidates = {"live": budget.live_head(task, shared), "old": old, "new": new.ordered(old.classes)}
    features, targets = run.features(task, run.phases[-1], "train")[rows], task.targets["train"][rows]

    def merit(name: str) -> float:
        readout = candidates[name].only(task.labels) if shared else candidates[name]
        return task.objective.merit(readout, features, targets)

    best = max(candidates, key=merit)
    return best, candidates[best]


def unseen_rows(task: Learned, stored: np.ndarray) -> np.ndarray:
    """A mask that leaves out the `stored` examples, which a new head was fitted to, unless they are most of a group."""
    groups = task.objective.groups(task.targets["train"]).numbers
    rows = np.ones(len(groups), bool)
    rows[stored] = False
    return rows | (np.bincount(groups, rows) < np.bincount(groups) / 4)[groups]
