"""A paper's claim, the statistic that tests it, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import stats

HOLDS, FAILS = "holds", "does not hold"


@dataclass(frozen=True)
class Claim:
    """`verdict` is "holds", "does not hold" or "holds only when …". `low` and `high` bound `value` over seeds."""

    claim: str
    statistic: str
    value: float
    low: float
    high: float
    verdict: str
    note: str = ""


def interval(values: ArrayLike) -> tuple[float, float, float]:
    """The mean over seeds and its 95% Student interval, which is NaN for a single seed."""
    sample = np.asarray(values, float).ravel()
    mean = float(sample.mean())
    if sample.size < 2:
        return mean, np.nan, np.nan
    half = float(stats.t.ppf(0.975, sample.size - 1) * sample.std(ddof=1) / np.sqrt(sample.size))
    return mean, mean - half, mean + half


def claims_dataset(claims: Sequence[Claim]) -> xr.Dataset:
    """The claims as variables `claim_<field>` along the axis `claim`, to merge into a study's result."""
    names = [field.name for field in fields(Claim)]
    return xr.Dataset({f"claim_{name}": ("claim", [getattr(claim, name) for claim in claims]) for name in names})
