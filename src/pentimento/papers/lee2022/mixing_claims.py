"""The claims of Lee et al. about data mixing, judged in the paper's own set-up and measured in its variants too."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from scipy import stats

from pentimento.common.intervals import interval
from pentimento.papers.claims import Claim, ClaimTest, Estimate
from pentimento.theory.mixing.peak import estimate_hump


def estimate_hump_over_time(run: xr.Dataset) -> xr.DataArray:
    """Estimate the hump in every epoch after the switch."""
    errors = run.old_error.transpose("epoch", "seed", "alpha").values
    estimates = [estimate_hump(error - errors[0]) for error in errors]
    return xr.DataArray(estimates, {"epoch": run.epoch.values, "bound": ["value", "low", "high"]})


def estimate_dominance(run: xr.Dataset) -> Estimate:
    """Estimate the share of all positive importance that the two most important units hold at the switch."""
    importance = np.sort(run.first_importance.values.clip(min=0), axis=1)
    return interval(importance[:, -2:].sum(axis=1) / importance.sum(axis=1))


def estimate_reuse_trend(run: xr.Dataset) -> Estimate:
    """Estimate the rank correlation of I¹·I² with α within a seed."""
    return interval(_compute_trend(run.reuse.values))


def estimate_decile_trend(run: xr.Dataset) -> Estimate:
    """Estimate the lowest rank correlation with α among the nine deciles of I¹·I², with a bootstrap over seeds."""
    reuse = run.reuse.values

    def compute_lowest_trend(sample: np.ndarray) -> np.ndarray:
        return _compute_trend(np.quantile(sample, np.arange(1, 10) / 10, axis=-2)).min(axis=0)

    draws = np.random.default_rng(0).integers(len(reuse), size=(2000, len(reuse)))
    low, high = np.quantile(compute_lowest_trend(reuse[draws]), (0.025, 0.975))
    return float(compute_lowest_trend(reuse)), float(low), float(high)


def _compute_trend(values: np.ndarray) -> np.ndarray:
    """Compute Spearman's correlation of the last axis with its order; 0 where it is constant."""
    count = values.shape[-1]
    # Both are centred.
    ranks = stats.rankdata(values, axis=-1) - (count + 1) / 2
    order = np.arange(count) - (count - 1) / 2
    return ranks @ order / np.sqrt((ranks**2).sum(axis=-1) * (order @ order)).clip(min=1e-12)


_TESTS = (
    # The paper's Fig. 1b reads forgetting 10,000 steps after the switch, and an epoch has 10,800.
    ClaimTest(
        "Fig. 4a: on mixed data, middling similarity is worst for forgetting",
        "forgetting after one epoch at the worst inner α minus that at the worse end",
        0,
        lambda run: estimate_hump(run.early_forgetting.values),
    ),
    ClaimTest(
        "Beyond Fig. 4a: it is still worst at the end of training",
        "the same after the last epoch",
        0,
        lambda run: estimate_hump(run.forgetting.values),
    ),
    ClaimTest(
        "Fig. 4b: one or two units dominate at the switch",
        "share of importance in the top two of eight units",
        0.5,
        estimate_dominance,
    ),
    ClaimTest("Fig. 4c: I¹·I² rises with α", "rank correlation with α within a seed", 0, estimate_reuse_trend),
    ClaimTest(
        "Fig. 8: I¹·I² rises with α in every decile",
        "lowest rank correlation with α among the deciles",
        0,
        estimate_decile_trend,
    ),
)


def judge(runs: Mapping[str, xr.Dataset]) -> tuple[xr.Dataset, list[Claim]]:
    """Run every test in every condition, and give one claim per test, with the first condition's verdict."""
    names = list(runs)
    estimates = np.array([[test.estimate(run) for run in runs.values()] for test in _TESTS])
    holds = estimates[..., 1] > np.array([test.threshold for test in _TESTS])[:, None]
    first_condition = f"{names[0]}; {runs[names[0]].sizes['seed']} seeds"
    claims = []
    for test, test_estimates in zip(_TESTS, estimates, strict=True):
        statistic = f"{test.statistic}, above {test.threshold} ({first_condition})"
        claims.append(test.judge_first(names, test_estimates, statistic, number_format=".3g"))
    tests = xr.Dataset(
        {"estimate": (("test", "condition", "bound"), estimates), "holds": (("test", "condition"), holds)},
        coords={"test": [test.claim for test in _TESTS], "condition": names, "bound": ["value", "low", "high"]},
    )
    return tests, claims
