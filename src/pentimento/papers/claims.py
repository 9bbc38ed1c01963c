"""A paper's claim, the statistic that tests it, and the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.common.verdicts import combine_verdicts, judge_above

Estimate = tuple[float, float, float]
"""A value, and the low and high ends of its 95% interval."""


@dataclass(frozen=True)
class Claim:
    """A claim with its verdict, which is one of `common.verdicts`. `low` and `high` bound `value` over seeds."""

    claim: str
    statistic: str
    value: float
    low: float
    high: float
    verdict: str
    note: str = ""


def build_claims_dataset(claims: Sequence[Claim]) -> xr.Dataset:
    """Lay claims out as variables `claim_<field>` along the axis `claim`, to merge into a study's result."""
    names = [field.name for field in fields(Claim)]
    return xr.Dataset({f"claim_{name}": ("claim", [getattr(claim, name) for claim in claims]) for name in names})


class ClaimTest(NamedTuple):
    """The test of a claim. It holds in a set-up if the whole interval is above `threshold`, and fails if none is."""

    claim: str
    statistic: str
    threshold: float
    estimate: Callable[[xr.Dataset], Estimate]

    def judge_first(self, setups: Sequence[str], estimates: np.ndarray, statistic: str, number_format: str) -> Claim:
        """Give the first set-up's value and verdict, from the (setups, 3) estimates. The note has the others."""
        notes = []
        for setup, (value, low, high) in zip(setups[1:], estimates[1:].tolist(), strict=True):
            bounds = f"{low:{number_format}} to {high:{number_format}}"
            notes.append(f"{setup.capitalize()}: {value:{number_format}} ({bounds}).")
        value, low, high = estimates[0].tolist()
        return Claim(self.claim, statistic, value, low, high, judge_above(low, high, self.threshold), " ".join(notes))

    def judge_all(self, setups: Sequence[str], estimates: np.ndarray, statistic: str, number_format: str) -> Claim:
        """Do as `judge_first` does, but give a verdict that says in which set-ups the claim holds."""
        verdicts = {}
        for setup, (_, low, high) in zip(setups, estimates.tolist(), strict=True):
            verdicts[setup] = judge_above(low, high, self.threshold)
        claim = self.judge_first(setups, estimates, statistic, number_format)
        return replace(claim, verdict=combine_verdicts(verdicts))
