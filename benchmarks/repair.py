"""Compare repair with baselines that get the same stored examples.

    python benchmarks/repair.py TUNING_RUN OTHER_RUN...

Scores are the percentage of the gap from the old heads to a linear probe that a method closes. Each baseline gets the
setting that scores best on the first run's test data, so only the other runs are a fair test.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from oracles import true_drift
from rivals import NearestMean, StoredProbe, ldc, sdc

from pentimento.common.linear.gaussian import class_statistics, fit_lda, regularise_covariance
from pentimento.common.linear.readout import Readout
from pentimento.continual.heads.drift_compensation import DriftCompensation
from pentimento.continual.heads.method import RealignmentMethod
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.score import BUDGETS, fit_final_probe, score_at_last_phase
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.run import Run
from pentimento.continual.runs.sources import open_runs

COSINE = (False, True)
METHODS: dict[str, list[RealignmentMethod]] = {
    "pentimento": [DriftCompensation()],
    "probe on stored examples": [StoredProbe(strength) for strength in (1e-1, 1e-2, 1e-3, 1e-4)],
    "nearest class mean": [NearestMean(cosine=cosine) for cosine in COSINE],
    "LDC": [NearestMean(partial(ldc, ridge=ridge), cosine) for ridge in (0.001, 0.03) for cosine in COSINE],
    "SDC": [NearestMean(partial(sdc, width=width), cosine) for width in (0.1, 0.2, 0.3) for cosine in COSINE],
}


class Gap:
    """One run's way from its old heads to a new probe."""

    def __init__(self, run: Run) -> None:
        self.run, self.budget = run, OnlineRun(run)
        self.low = self.score({task.name: self.budget.get_onset_head(task) for task in run.old_tasks})
        self.high = self.score({task.name: fit_final_probe(run, task, 0) for task in run.old_tasks})

    def score(self, readouts: dict[str, Readout]) -> float:
        return np.mean([score_at_last_phase(self.run, task, readouts[task.name]) for task in self.run.old_tasks])

    def share(self, readouts: dict[str, Readout]) -> float:
        return (self.score(readouts) - self.low) / (self.high - self.low)

    def closed_by(self, tracker: Tracker) -> float:
        return self.share(self.budget.follow(tracker).readouts())


def true_statistics(run: Run) -> dict[str, Readout]:
    """Discriminant analysis on what no repair can know: about the ceiling for methods that carry statistics."""
    readouts = {}
    for task in run.old_tasks:
        groups = task.objective.groups(task.targets["train"]).numbers
        means, covariance = class_statistics(run.features(task, run.phases[-1], "train"), groups)
        readouts[task.name] = Readout(*fit_lda(means, regularise_covariance(covariance, 0.25)), task.labels)
    return readouts


def main(paths: list[str]) -> None:
    settings = {(name, count): methods for name, methods in METHODS.items() for count in BUDGETS}
    del settings["probe on stored examples", 0]
    table: dict[tuple[str, str], dict[int, float]] = {}
    for path in paths:
        gap = Gap(open_runs(path)[0][0])
        print(f"{path}: continual {gap.low:.3f}, diagnostic {gap.high:.3f}", flush=True)
        table["(true means and covariance)", path] = {0: gap.share(true_statistics(gap.run))}
        table["(drift fitted on old examples)", path] = {0: gap.share(true_drift(gap.budget).readouts())}
        for (name, count), methods in settings.items():
            shares = [gap.closed_by(Tracker(count, method)) for method in methods]
            settings[name, count] = [methods[np.argmax(shares)]]  # Later runs get only the first one's best.
            table.setdefault((name, path), {})[count] = max(shares)
    print(pd.DataFrame(table).T.sort_index().round(3).to_string())
    for (name, count), (method,) in settings.items():
        if len(METHODS[name]) > 1:
            print(f"{name}, {count}: {method}")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
