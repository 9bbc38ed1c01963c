"""Compare the repair of a shared head with baselines that get the same stored examples.

    python benchmarks/shared_head.py RUN...

Scores are the percentage of the gap from the model's own accuracy to a linear probe that a method closes. Repair uses
its defaults. Each baseline gets the setting that scores best on each run's test data, which favours the baselines.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from oracles import true_drift, true_statistics
from rivals import Dpcr, NearestMean, StoredProbe, ldc, weights_aligned

from pentimento.common.linear.readout import Readout
from pentimento.continual.heads.class_incremental import ClassIncrementalProblem
from pentimento.continual.heads.drift_compensation import DriftCompensation
from pentimento.continual.heads.method import RealignmentMethod
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.classes import has_one_head, merge_task_classes
from pentimento.continual.runs.sources import open_runs

BUDGETS = (0, 20)
COSINE = [{"cosine": False}, {"cosine": True}]
# Each way to follow the drift, with the settings of the readout that can share it.
METHODS: dict[str, tuple[list[RealignmentMethod], list[dict[str, float]]]] = {
    "pentimento": ([DriftCompensation()], [{}]),
    "DPCR": (
        [Dpcr(1.0), Dpcr(1.0, projected=False)],
        [{"ridge": ridge} for ridge in (0.001, 0.01, 0.1, 0.3, 1.0, 3.0)],
    ),
    "LDC": ([NearestMean(partial(ldc, ridge=ridge)) for ridge in (0.001, 0.03)], COSINE),
    "nearest class mean": ([NearestMean()], COSINE),
    "probe on stored examples": ([StoredProbe(1.0)], [{"strength": 10.0**-power} for power in range(5)]),
}


class Gap:
    """One run's way from its own head to a probe on all the data."""

    def __init__(self, path: str) -> None:
        self.run = open_runs(path)[0][0]
        self.budget = OnlineRun(self.run)
        self.problem = ClassIncrementalProblem(self.budget, merge_task_classes(self.run, has_one_head(self.run)))
        self.low, self.high = (
            self.problem.score_live_model().mean(),
            self.problem.score_tasks(self.problem.fit_probe(0)).mean(),
        )

    def share(self, head: Readout) -> float:
        return (self.problem.score_tasks(head).mean() - self.low) / (self.high - self.low)

    def closed_by(self, method: RealignmentMethod, settings: list[dict[str, float]], exemplars: int) -> float:
        tracker = self.budget.add_last_tasks(self.budget.follow(Tracker(exemplars, method)))
        trackers = (replace(tracker, method=replace(method, **each)) for each in settings)
        return max(self.share(self.problem.build_repaired_head(each)) for each in trackers)

    def aligned(self) -> float:
        tasks = list(self.problem.classes.labels.values())
        return max(
            self.share(weights_aligned(self.problem.get_live_head(), tasks, biased=each)) for each in (False, True)
        )


def main(paths: list[str]) -> None:
    for path in paths:
        gap = Gap(path)
        table = {
            name: {count: max(gap.closed_by(each, settings, count) for each in methods) for count in BUDGETS}
            for name, (methods, settings) in METHODS.items()
        }
        table["probe on stored examples"][0] = np.nan
        table["weight aligning"] = dict.fromkeys(BUDGETS, gap.aligned())
        table["(drift fitted on old examples)"] = {
            0: gap.share(gap.problem.build_repaired_head(true_drift(gap.budget)))
        }
        table["(true means and covariances)"] = {
            0: gap.share(gap.problem.build_repaired_head(true_statistics(gap.budget)))
        }
        print(f"{path}: own {gap.low:.3f}, probe {gap.high:.3f}", flush=True)
        print(pd.DataFrame(table).T.round(3).to_string(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
