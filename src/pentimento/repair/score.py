"""Scoring finished repairs on test data, which the repair itself never sees."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import xarray as xr

from pentimento.core import Notice, notice
from pentimento.core.terms import LITTLE, terms_of
from pentimento.linear import Readout
from pentimento.objectives.base import Objective
from pentimento.repair.budget import Budget
from pentimento.repair.check import checked_head
from pentimento.repair.export import as_saved, heads_dataset
from pentimento.repair.one_head import OneHead
from pentimento.repair.tracker import Tracker
from pentimento.runs.classes import all_classes
from pentimento.runs.notices import Code
from pentimento.runs.run import Learned, Run
from pentimento.runs.selection import scored_by

BUDGETS = (0, 1, 5, 20)


def final_score(run: Run, task: Learned, readout: Readout, shared: bool = False) -> float:
    """The task's test score at the last phase. A `shared` head chooses among the task's own classes."""
    features = run.features(task, run.phases[-1], "test")
    return task.objective.score(readout.only(task.labels) if shared else readout, features, task.targets["test"])


def final_probe(run: Run, task: Learned, seed: int) -> Readout:
    """The mark to reach: a probe on all of the task's training examples at the last phase."""
    return task.objective.probe(run.both_splits(task, run.phases[-1]).train, task.targets["train"], seed)


def live_score(budget: Budget, task: Learned, shared: bool) -> float:
    """What the model scores at the last phase as it is: by its own output where that is given."""
    if (output := budget.run.output(task, budget.run.phases[-1])) is None:
        return final_score(budget.run, task, budget.live_head(task, shared), shared)
    return task.objective.score(output[0].only(task.labels) if shared else output[0], output[1], task.targets["test"])


def repair_run(budget: Budget, tracker: Tracker, objective: Objective, seed: int, shared: bool = False) -> xr.Dataset:
    """The heads to save for the old tasks that have `objective`, and each task's last score under every candidate."""
    run, heads, rows = scored_by(budget.run, objective), {}, []
    for task in run.old_tasks:
        old, new = budget.old_head(task), tracker.readout(task.name)
        choice, chosen = checked_head(budget, task, new, tracker.rows(task.name), shared)
        single_logit = run.head_rows(task) == 1 and len(chosen.classes) == 2
        heads[task.name] = as_saved(chosen, new.weight.shape[1], single_logit=single_logit and objective.exclusive)
        scored = {"continual": old, "repaired": new, "saved": chosen}
        row: dict[str, object] = {"live": live_score(budget, task, shared)}
        row |= {name: final_score(run, task, head, shared) for name, head in scored.items()}
        row["diagnostic"] = final_score(run, task, final_probe(run, task, seed))
        row |= {"saved_head": choice, "trust": getattr(new, "trust", 1.0)}
        rows.append(row | {"bytes_kept": tracker.nbytes(task.name), "examples_kept": len(tracker.rows(task.name))})
    columns = {name: ("task", [row[name] for row in rows]) for name in rows[0]}
    return heads_dataset(heads).assign(columns).assign_attrs(objective.terms.attributes(), exemplars=tracker.exemplars)


def repair_notices(repaired: xr.Dataset) -> Iterator[Notice]:
    """What to say of the tasks that `repair_run` could not follow, or did not improve."""
    sign, trust = terms_of(repaired).sign, repaired["trust"]
    differs = abs(repaired["repaired"] - repaired["saved"]) > 0
    findings = {
        Code.REPAIR_DECLINED: trust == 0,
        Code.REPAIR_HEDGED: (trust > 0) & (trust < 1),
        Code.REPAIR_REJECTED: (repaired["saved_head"] != "new") & differs & (trust > 0),
        Code.REPAIR_HARMS: sign * (repaired["live"] - repaired["saved"]) > LITTLE,
    }
    for code, which in findings.items():
        if which.any():
            yield notice(code, repaired["task"][which].values.tolist())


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
        gain = objective.terms.sign * (score - live_score(budget, task, shared))
        rows.append((score, gain, tracker.nbytes(task.name)))
    return np.array(rows)
