"""Ablate the constants of the shared head's repair.

    python benchmarks/tuning.py RUN...

For each constant, this prints the percentage points of the gap that are no longer closed when it is switched off.
"""

import sys
from dataclasses import replace

import pandas as pd
from shared_head import BUDGETS, Gap

from pentimento.continual.heads.drift_compensation import DriftCompensation
from pentimento.continual.heads.drift_compensation.config import CompensationConfig, SharedHeadConfig
from pentimento.continual.heads.tracker import Tracker

# The value that switches each one off. `prior_variance` falls back on that of a single task's head.
OFF = dict.fromkeys(
    [
        "logit_covariance_weight",
        "old_head_share",
        "row_equalization",
        "own_covariance",
        "drift_weight_scale",
        "drift_bias_penalty",
    ],
    0.0,
)
OFF |= {"shrinkage": 1e-3, "mean_distance_scale": 1.0, "prior_variance": CompensationConfig().prior_variance}


def worth(gap: Gap, exemplars: int) -> dict[str, float]:
    tracker = gap.budget.add_last_tasks(gap.budget.follow(Tracker(exemplars)))

    def closed(**changed: float) -> float:
        method = DriftCompensation(CompensationConfig(shared=SharedHeadConfig(**changed)))
        return 100 * gap.share(gap.problem.build_repaired_head(replace(tracker, method=method)))

    whole = closed()
    return {name: whole - closed(**{name: value}) for name, value in OFF.items()}


if __name__ == "__main__":
    gaps = {path: Gap(path) for path in sys.argv[1:] or sys.exit(__doc__)}
    table = {(path, count): worth(gap, count) for path, gap in gaps.items() for count in BUDGETS}
    print(pd.DataFrame(table).round(1).to_string())
