"""Scoring finished repairs on test data, which the repair itself never sees."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import xarray as xr

from pentimento.common.linear import Readout
from pentimento.common.objectives.base import Objective
from pentimento.common.saved_heads import heads_dataset
from pentimento.continual.heads.budget import Budget
from pentimento.continual.heads.choice import choose_task_head, live_tallies
from pentimento.continual.heads.loadable import parameters_for, why_not_saved
from pentimento.continual.heads.one_head import OneHead
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.classes import all_classes
from pentimento.continual.runs.run import Learned, Run
from pentimento.continual.runs.selection import scored_by

BUDGETS = (0, 1, 5, 20)


def final_score(run: Run, task: Learned, readout: Readout, shared: bool = False) -> float:
    """The task's test score at the last phase. A `shared` head chooses among the task's own classes."""
    features = run.features(task, run.phases[-1], "test")
    return task.objective.score(readout.only(task.labels) if shared else readout, features, task.targets["test"])


def final_probe(run: Run, task: Learned, seed: int) -> Readout:
    """The mark to reach: a probe on all of the task's training examples at the last phase."""
    return task.objective.probe(run.both_splits(task, run.phases[-1]).train, task.targets["train"], seed)


def repair_run(budget: Budget, tracker: Tracker, objective: Objective, seed: int, shared: bool = False) -> xr.Dataset:
    """Choose the head to save for each old task that has `objective`, and score every candidate at the last phase."""
    run = scored_by(budget.run, objective)
    heads = {}
    rows = []
    for task in run.old_tasks:
        new = tracker.readout(task.name)
        choice = choose_task_head(budget, task, tracker, shared)
        heads[task.name] = parameters_for(run, task, choice.head)
        live = live_tallies(budget, task, shared).score
        rows.append(
            {
                "live": live,
                "continual": final_score(run, task, budget.old_head(task), shared),
                "repaired": final_score(run, task, new, shared),
                "saved": live if choice.head is None else final_score(run, task, choice.head),
                "diagnostic": final_score(run, task, final_probe(run, task, seed)),
                "saved_head": choice.name,
                "trust": getattr(new, "trust", 1.0),
                "bytes_kept": tracker.nbytes(task.name),
                "examples_kept": len(tracker.rows(task.name)),
            }
        )
    columns = {name: ("task", [row[name] for row in rows]) for name in rows[0]}
    result = heads_dataset(heads).assign(columns)
    if result["bias"].isnull().all("row").any():
        result.attrs["not_saved"] = why_not_saved(run, run.old_tasks)
    return result.assign_attrs(objective.terms.attributes(), exemplars=tracker.exemplars)


def try_budgets(budgets: Sequence[Budget], objective: Objective, shared: bool = False) -> xr.Dataset:
    """For each of `BUDGETS`: the mean score after repair, the least gain of any task over the live model, and the
    bytes of a task's statistics. No check on old examples has a part in these.

    With a `shared` head there is also the mean score of all tasks among all classes, before and after.
    """
    problems = {budget: OneHead(budget, all_classes(budget.run, True)) for budget in budgets if shared}
    found: list[list[np.ndarray]] = [[] for _ in BUDGETS]
    among_all: list[list[float]] = [[] for _ in BUDGETS]
    for (at, count), budget in product(enumerate(BUDGETS), budgets):
        tracker = budget.follow(Tracker(count))
        found[at].append(_scores(budget, tracker, objective, shared))
        if problem := problems.get(budget):
            among_all[at].append(problem.scores(problem.repaired(budget.with_latest(tracker))).mean())
    repaired, _, size = np.array([np.mean([run.mean(0) for run in runs], axis=0) for runs in found]).T
    least = [min(run[:, 1].min() for run in runs) for runs in found]
    columns = {"repaired": repaired, "repair_least_gain": least, "repair_bytes": size}
    result = xr.Dataset({name: ("exemplars", values) for name, values in columns.items()}, {"exemplars": list(BUDGETS)})
    if shared:
        result["repaired_all_classes"] = "exemplars", np.mean(among_all, axis=1)
        result["live_all_classes"] = np.mean([problem.live_scores().mean() for problem in problems.values()])
    return result


def _scores(budget: Budget, tracker: Tracker, objective: Objective, shared: bool) -> np.ndarray:
    """For each task: its score after repair, its gain, and its bytes."""
    run = scored_by(budget.run, objective)
    readouts, rows = tracker.readouts(), []
    for task in run.old_tasks:
        score = final_score(run, task, readouts[task.name], shared)
        gain = objective.terms.sign * (score - live_tallies(budget, task, shared).score)
        rows.append((score, gain, tracker.nbytes(task.name)))
    return np.array(rows)
