"""Whether forgetting peaks at an intermediate α."""

import numpy as np

from pentimento.common.intervals import half_width


def estimate_hump(forgetting: np.ndarray) -> tuple[float, float, float]:
    """Estimate forgetting at the worst inner α minus that at the worse end, from (seed, α) values.

    Return it with the ends of its 95% interval, which is paired by seed and widened for the choice of α
    (Bonferroni), so that noise makes no hump.
    """
    rises = forgetting[:, 1:-1, None] - forgetting[:, None, [0, -1]]  # (seed, inner α, end)
    half = half_width(rises, miss=0.05 / rises.shape[1])
    mean_rises = rises.mean(axis=0)

    def find_peak(rises: np.ndarray) -> float:
        return float(rises.min(axis=1).max())

    return find_peak(mean_rises), find_peak(mean_rises - half), find_peak(mean_rises + half)
