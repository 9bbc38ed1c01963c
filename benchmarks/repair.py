"""Repair against its rivals at equal budgets, as shares of the gap from continual to diagnostic accuracy.

    python benchmarks/repair.py TUNING_RUN OTHER_RUN...

Each rival gets the setting that scores best on the first run's test data, as repair's own defaults did, so only
the other runs are a fair test. The rivals are written here from their papers' descriptions. With stored
examples, SDC and LDC add them to the data that they estimate the drift from.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from pentimento.diagnosis.geometry import class_means
from pentimento.diagnosis.probe import fit_probe
from pentimento.diagnosis.readout import Readout
from pentimento.diagnosis.run import Run
from pentimento.diagnosis.sources import open_runs
from pentimento.repair.budget import Budget
from pentimento.repair.exemplars import herd
from pentimento.repair.follow import follow
from pentimento.repair.gaussian import class_statistics, discriminant, padded
from pentimento.repair.score import BUDGETS, final_accuracy


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-12)


def sdc(means: np.ndarray, before: np.ndarray, after: np.ndarray, width: float) -> np.ndarray:
    """Semantic drift compensation (Yu et al. 2020): the kernel-weighted drift of nearby examples."""
    distances = cdist(unit(means), unit(before), "sqeuclidean")
    weights = np.exp((distances.min(1, keepdims=True) - distances) / (2 * width**2))
    return means + weights @ (after - before) / weights.sum(1, keepdims=True)


def ldc(means: np.ndarray, before: np.ndarray, after: np.ndarray, ridge: float) -> np.ndarray:
    """Learnable drift compensation (Gomez-Villa et al. 2024): a linear map from old to new features."""
    gram = padded((before.T @ before).astype(float), ridge)
    return means + means @ np.linalg.solve(gram, before.T @ (after - before))


def nearest_mean(means: np.ndarray, classes: np.ndarray, cosine: bool) -> Readout:
    return (
        Readout(unit(means), np.zeros(len(means)), classes)
        if cosine
        else Readout(means, -(means**2).sum(1) / 2, classes)
    )


def chased_means(budget: Budget, rows: dict, move: Callable) -> list[np.ndarray]:
    means: dict[str, np.ndarray] = {}
    for previous, phase in zip([None, *budget.phases], budget.phases, strict=False):
        if means:
            stored = [
                [budget.exemplars(name, rows[name], each) for each in (previous, phase)]
                for name in means
                if len(rows[name])
            ]
            before, after = (np.concatenate(part) for part in zip(budget.current(phase)[:2], *stored, strict=True))
            moved = move(np.concatenate(list(means.values())), before, after)
            means = dict(
                zip(
                    means,
                    np.split(moved, np.cumsum([len(each) for each in means.values()])[:-1]),
                    strict=True,
                )
            )
        means |= {onset.name: class_means(onset.features, onset.labels) for onset in budget.onsets(phase)}
    return list(means.values())


def candidates(run: Run, count: int, wanted: Callable[[str, str], bool]) -> Iterator[tuple[str, str, list[Readout]]]:
    """(method, setting, each old task's readout)."""
    budget = Budget(run)
    tasks = budget.old_tasks
    memories = follow(budget, count)
    yield "pentimento", "", [memory.readout() for memory in memories.values()]
    rows = {task.name: herd(run.features(task, task.onset, "train"), task.labels["train"], count) for task in tasks}
    movers = [("SDC", each, partial(sdc, width=each)) for each in (0.1, 0.2, 0.3)]
    movers += [("LDC", each, partial(ldc, ridge=each)) for each in (0.001, 0.03)]
    families = {
        (name, value): chased_means(budget, rows, move) for name, value, move in movers if wanted(name, f"{value} ")
    }
    if count:
        stored = [
            (
                budget.exemplars(task.name, rows[task.name], run.phases[-1]),
                task.labels["train"][rows[task.name]],
            )
            for task in tasks
        ]
        families["nearest class mean", "stored"] = [class_means(*pair) for pair in stored]
        for strength in (1e-1, 1e-2, 1e-3, 1e-4):
            yield (
                "probe on stored examples",
                f"{strength}",
                [fit_probe(*pair, strength=strength) for pair in stored],
            )
    else:
        families["nearest class mean", "onset"] = chased_means(budget, rows, lambda means, *_: means)
        true = [class_statistics(run.features(task, run.phases[-1], "train"), task.labels["train"]) for task in tasks]
        oracles = [
            Readout(*discriminant(means, padded(cov, 0.25)), task.classes)
            for task, (means, cov) in zip(tasks, true, strict=True)
        ]
        yield "(true means and covariance)", "", oracles
    for (name, value), means in families.items():
        for cosine in (False, True):
            readouts = [nearest_mean(each, task.classes, cosine) for each, task in zip(means, tasks, strict=True)]
            yield name, f"{value} {'cosine' if cosine else 'Euclidean'}", readouts


def main(paths: list[str]) -> None:
    best: dict[tuple[str, int], tuple[float, str]] = {}
    table: dict[tuple[str, str], dict[int, float]] = {}
    for path in paths:
        ((run,),) = open_runs(path)
        tasks, tuning = Budget(run).old_tasks, path == paths[0]

        def score(readouts: list[Readout], run: Run = run, tasks: list = tasks) -> float:
            return np.mean([final_accuracy(run, *pair) for pair in zip(tasks, readouts, strict=True)])

        low = score([run.head(task, task.onset) for task in tasks])
        high = score([fit_probe(run.features(task, run.phases[-1], "train"), task.labels["train"]) for task in tasks])
        print(f"{path}: continual {low:.3f}, diagnostic {high:.3f}", flush=True)
        for count in BUDGETS:

            def wanted(method: str, prefix: str, count: int = count, tuning: bool = tuning) -> bool:
                return tuning or best[method, count][1].startswith(prefix)

            for method, setting, readouts in candidates(run, count, wanted):
                share = (score(readouts) - low) / (high - low)
                if tuning:
                    best[method, count] = max(best.get((method, count), (-np.inf, "")), (share, setting))
                if setting == best[method, count][1]:
                    table.setdefault((method, path), {})[count] = share
    print(pd.DataFrame(table).T.sort_index().round(3).to_string())
    print({key: setting for key, (_, setting) in best.items() if setting})


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
