"""A paper's claim, the statistic that tests it, and the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.common.verdicts import above, over

Estimate = tuple[float, float, float]


@dataclass(frozen=True)
class Claim:
    """`verdict` is one of `core.verdicts`. `low` and `high` bound `value` over seeds."""

    claim: str
    statistic: str
    value: float
    low: float
    high: float
    verdict: str
    note: str = ""


def claims_dataset(claims: Sequence[Claim]) -> xr.Dataset:
    """The claims as variables `claim_<field>` along the axis `claim`, to merge into a study's result."""
    names = [field.name for field in fields(Claim)]
    return xr.Dataset({f"claim_{name}": ("claim", [getattr(claim, name) for claim in claims]) for name in names})


class Test(NamedTuple):
    """A claim holds in a set-up if the whole 95% interval of `estimate` is above `bar`, and fails if none is."""

    claim: str
    statistic: str
    bar: float
    estimate: Callable[[xr.Dataset], Estimate]

    def judged(self, setups: Sequence[str], estimates: np.ndarray, statistic: str, digits: str, joint: str) -> Claim:
        """From its (setups, 3) estimates. The value is that of the first set-up, and the note has the others."""
        by_setup = dict(zip(setups, estimates.tolist(), strict=True))
        told = (
            f"{name.capitalize()}: {v:{digits}} ({a:{digits}} to {b:{digits}})." for name, (v, a, b) in by_setup.items()
        )
        verdicts = {name: above(low, high, self.bar) for name, (_, low, high) in by_setup.items()}
        value, low, high = by_setup[setups[0]]
        return Claim(self.claim, statistic, value, low, high, over(verdicts, joint), " ".join([*told][1:]))
