"""What each constant of the shared head is worth: the points of the gap that are no longer closed without it.

python benchmarks/tuning.py RUN...
"""

import sys
from dataclasses import replace

import pandas as pd
from shared_head import BUDGETS, Gap

from pentimento.continual.heads.carry import Carry
from pentimento.continual.heads.carry.tuning import SharedTuning, Tuning
from pentimento.continual.heads.tracker import Tracker

# The value that switches each one off. `prior_variance` falls back on that of a single task's head.
OFF = dict.fromkeys(["carried_head", "old_head_share", "evening", "own_covariance", "steepening", "handicap"], 0.0)
OFF |= {"shrinkage": 1e-3, "spread": 1.0, "prior_variance": Tuning().prior_variance}


def worth(gap: Gap, exemplars: int) -> dict[str, float]:
    tracker = gap.budget.with_latest(gap.budget.follow(Tracker(exemplars)))

    def closed(**changed: float) -> float:
        method = Carry(Tuning(shared=SharedTuning(**changed)))
        return 100 * gap.share(gap.problem.repaired(replace(tracker, method=method)))

    whole = closed()
    return {name: whole - closed(**{name: value}) for name, value in OFF.items()}


if __name__ == "__main__":
    gaps = {path: Gap(path) for path in sys.argv[1:] or sys.exit(__doc__)}
    table = {(path, count): worth(gap, count) for path, gap in gaps.items() for count in BUDGETS}
    print(pd.DataFrame(table).round(1).to_string())
