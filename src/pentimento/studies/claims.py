"""A paper's claim, the statistic that tests it, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import xarray as xr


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
