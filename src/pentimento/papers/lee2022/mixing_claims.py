"""The claims of Lee et al. about data mixing, each tested in every condition."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from scipy import stats

from pentimento.common.intervals import half_width, interval
from pentimento.papers.claims import Claim, Estimate, Test


def hump(run: xr.Dataset) -> Estimate:
    """Forgetting at the worst inner α minus that at the worse end.

    The interval is paired by seed and widened for the choice of α (Bonferroni), so noise makes no hump.
    """
    forgetting = run.forgetting.values
    rises = forgetting[:, 1:-1, None] - forgetting[:, None, [0, -1]]  # (seed, inner α, end)
    half = half_width(rises, miss=0.05 / rises.shape[1])
    value, low, high = (float((rises.mean(axis=0) + side * half).min(axis=1).max()) for side in (0, -1, 1))
    return value, low, high


def dominance(run: xr.Dataset) -> Estimate:
    """The share of all positive importance that the two most important units hold at the switch."""
    importance = np.sort(run.first_importance.values.clip(min=0), axis=1)
    return interval(importance[:, -2:].sum(axis=1) / importance.sum(axis=1))


def rising_reuse(run: xr.Dataset) -> Estimate:
    """The rank correlation of I¹·I² with α within a seed."""
    return interval(_trend(run.reuse.values))


def rising_deciles(run: xr.Dataset) -> Estimate:
    """The lowest rank correlation with α among the nine deciles of I¹·I², with a bootstrap over seeds."""
    reuse = run.reuse.values

    def lowest(sample: np.ndarray) -> np.ndarray:
        return _trend(np.quantile(sample, np.arange(1, 10) / 10, axis=-2)).min(axis=0)

    draws = np.random.default_rng(0).integers(len(reuse), size=(2000, len(reuse)))
    low, high = np.quantile(lowest(reuse[draws]), (0.025, 0.975))
    return float(lowest(reuse)), float(low), float(high)


def _trend(values: np.ndarray) -> np.ndarray:
    """Spearman's correlation of the last axis with its order; 0 where it is constant."""
    count = values.shape[-1]
    ranks, order = stats.rankdata(values, axis=-1) - (count + 1) / 2, np.arange(count) - (count - 1) / 2
    return ranks @ order / np.sqrt((ranks**2).sum(axis=-1) * (order @ order)).clip(min=1e-12)


_TESTS = (
    Test("Fig. 4a: on mixed data, middling similarity is worst for forgetting",
         "forgetting at the worst inner α minus that at the worse end", 0, hump),
    Test("Fig. 4b: one or two units dominate at the switch",
         "share of importance in the top two of eight units", 0.5, dominance),
    Test("Fig. 4c: I¹·I² rises with α",
         "rank correlation with α within a seed", 0, rising_reuse),
    Test("Fig. 8: I¹·I² rises with α in every decile",
         "lowest rank correlation with α among the deciles", 0, rising_deciles),
)  # fmt: skip


def judge(runs: Mapping[str, xr.Dataset]) -> tuple[xr.Dataset, list[Claim]]:
    """Every test in every condition, and one claim per test, whose value is that of the first condition."""
    names = list(runs)
    estimates = np.array([[test.estimate(run) for run in runs.values()] for test in _TESTS])
    holds = estimates[..., 1] > np.array([test.bar for test in _TESTS])[:, None]
    first, claims = f"{names[0]}; {runs[names[0]].sizes['seed']} seeds", []
    for test, found in zip(_TESTS, estimates, strict=True):
        claims.append(test.judged(names, found, f"{test.statistic}, above {test.bar} ({first})", ".3g", "; or "))
    tests = xr.Dataset(
        {"estimate": (("test", "condition", "bound"), estimates), "holds": (("test", "condition"), holds)},
        coords={"test": [test.claim for test in _TESTS], "condition": names, "bound": ["value", "low", "high"]},
    )
    return tests, claims
