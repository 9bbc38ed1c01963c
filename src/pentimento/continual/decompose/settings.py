"""The settings of a diagnosis."""

from dataclasses import dataclass

from pentimento.common import InputError
from pentimento.common.checks import check_integer, check_seed
from pentimento.common.linear.procrustes import SCALINGS


@dataclass(frozen=True, kw_only=True)
class DiagnosisConfig:
    """The settings of a diagnosis. `pentimento.diagnose` describes each field."""

    scaling: str = "least-squares"
    shared_head: bool | None = None
    resamples: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.scaling not in SCALINGS:
            raise InputError(f"scaling is {self.scaling!r}; choose from {', '.join(SCALINGS)}.")
        object.__setattr__(self, "resamples", check_integer("resamples", self.resamples, 20, 100_000))
        object.__setattr__(self, "seed", check_seed(self.seed))
