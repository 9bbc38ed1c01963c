"""Scoring finished repairs on test data, which the repair itself never sees."""

from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr

from pentimento.diagnosis.probe import fit_probe
from pentimento.diagnosis.readout import Readout
from pentimento.diagnosis.run import Run, Task
from pentimento.repair.budget import Budget
from pentimento.repair.drift import Current
from pentimento.repair.export import as_head, heads_dataset
from pentimento.repair.follow import follow

BUDGETS = (0, 1, 5, 20)
Progress = Callable[[int, int], None] | None


def final_accuracy(run: Run, task: Task, readout: Readout) -> float:
    """The task's test accuracy at the last phase."""
    return float(np.mean(readout.predict(run.both_splits(task, run.phases[-1])[1]) == task.labels["test"]))


def repair_run(
    run: Run,
    exemplars: int,
    seed: int,
    shared: bool = False,
    current: Current | None = None,
    progress: Progress = None,
) -> xr.Dataset:
    """One budget's new heads, and each old task's accuracy at the last phase without and with them."""
    budget = Budget(run, seed, current)
    memories = follow(budget, exemplars, progress)
    heads, classes, rows = {}, {}, []
    for task in budget.old_tasks:
        assert task.onset is not None
        memory, labels = memories[task.name], task.labels["train"]
        readout = memory.readout()
        original = run.head(task, task.onset) or fit_probe(run.features(task, task.onset, "train"), labels, seed=seed)
        probe = fit_probe(run.features(task, run.phases[-1], "train"), labels, seed=seed)
        classes[task.name] = original.classes
        heads[task.name] = as_head(readout, original.classes, run.logit_rows(task) or len(original.classes))
        scored = (original.only(task.classes) if shared else original, readout, probe)
        rows.append([*(final_accuracy(run, task, each) for each in scored), memory.nbytes, len(memory.rows)])
    names = ("continual", "repaired", "diagnostic", "bytes_kept", "examples_kept")
    columns = {name: ("task", list(column)) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
    return heads_dataset(heads, classes).assign(columns).assign_attrs(exemplars=exemplars)


def try_budgets(runs: Sequence[Run], seed: int, current: Current | None = None) -> xr.Dataset:
    """For each of `BUDGETS`, the mean accuracy after repair and the mean bytes of statistics for a task."""
    budgets = [Budget(run, seed, current) for run in runs]
    scores = []
    for run, budget in zip(runs, budgets, strict=True):
        scores.append([_mean_score(run, budget, count) for count in BUDGETS])
    accuracy, size = np.mean(scores, axis=0).T
    return xr.Dataset(
        {"repaired": ("exemplars", accuracy), "repair_bytes": ("exemplars", size)},
        {"exemplars": list(BUDGETS)},
    )


def _mean_score(run: Run, budget: Budget, exemplars: int) -> np.ndarray:
    pairs = zip(budget.old_tasks, follow(budget, exemplars).values(), strict=True)
    return np.mean([(final_accuracy(run, task, memory.readout()), memory.nbytes) for task, memory in pairs], axis=0)
