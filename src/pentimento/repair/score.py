"""Scoring finished repairs on test data, which the repair itself never sees."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pentimento.core.notices import Code, Notice, notice
from pentimento.core.progress import Progress
from pentimento.core.terms import LITTLE, terms_of
from pentimento.linear.readout import Readout
from pentimento.objectives.base import Objective
from pentimento.repair.budget import Budget
from pentimento.repair.export import heads_dataset, like_head
from pentimento.repair.tracker import Tracker
from pentimento.runs.run import Learned, Run
from pentimento.runs.selection import scored_by

BUDGETS = (0, 1, 5, 20)


def final_score(run: Run, task: Learned, readout: Readout) -> float:
    """The task's test score at the last phase."""
    return task.objective.score(readout, run.both_splits(task, run.phases[-1]).test, task.targets["test"])


def final_probe(run: Run, task: Learned, seed: int) -> Readout:
    """The mark to reach: a probe on all of the task's training examples at the last phase."""
    return task.objective.fit_probe(run.features(task, run.phases[-1], "train"), task.targets["train"], seed=seed)


def repair_run(
    budget: Budget,
    objective: Objective,
    exemplars: int,
    seed: int,
    shared: bool = False,
    progress: Progress | None = None,
) -> xr.Dataset:
    """New heads for the old tasks that have `objective`, and each one's last score without and with them."""
    run, tracker = scored_by(budget.run, objective), budget.follow(Tracker(exemplars), progress)
    readouts, heads, rows = tracker.readouts(), {}, []
    for task in run.old_tasks:
        old, new = budget.old_head(task), readouts[task.name]
        heads[task.name] = like_head(new, old, objective, single_logit=run.head_rows(task) == 1)
        rows.append(
            {
                "continual": final_score(run, task, old.only(task.labels) if shared else old),
                "repaired": final_score(run, task, new),
                "diagnostic": final_score(run, task, final_probe(run, task, seed)),
                "bytes_kept": tracker.nbytes(task.name),
                "examples_kept": len(tracker.rows(task.name)),
            }
        )
    columns = {name: ("task", [row[name] for row in rows]) for name in rows[0]}
    return heads_dataset(heads).assign(columns).assign_attrs(objective.terms.attributes(), exemplars=exemplars)


def harm_notices(repaired: xr.Dataset) -> list[Notice]:
    """What to say of the heads, if any, that `repair_run` made worse."""
    worse = terms_of(repaired).sign * (repaired["continual"] - repaired["repaired"]) > LITTLE
    return [notice(Code.REPAIR_HARMS, repaired["task"][worse].values.tolist())] if worse.any() else []


def try_budgets(budgets: Sequence[Budget], objective: Objective) -> xr.Dataset:
    """For each of `BUDGETS`, the mean over runs of the score after repair and of a task's bytes of statistics."""
    scores = [[_mean_score(budget, objective, count) for count in BUDGETS] for budget in budgets]
    repaired, size = np.mean(scores, axis=0).T
    return xr.Dataset(
        {"repaired": ("exemplars", repaired), "repair_bytes": ("exemplars", size)}, {"exemplars": list(BUDGETS)}
    )


def _mean_score(budget: Budget, objective: Objective, exemplars: int) -> np.ndarray:
    run, tracker = scored_by(budget.run, objective), budget.follow(Tracker(exemplars))
    readouts = tracker.readouts()
    pairs = [(final_score(run, task, readouts[task.name]), tracker.nbytes(task.name)) for task in run.old_tasks]
    return np.mean(pairs, axis=0)
