"""The settings of a diagnosis."""

from dataclasses import dataclass
from numbers import Integral

from pentimento.core.errors import InputError
from pentimento.diagnosis.procrustes import SCALINGS


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `pentimento.diagnose`."""

    scaling: str = "least-squares"
    shared_head: bool | None = None
    resamples: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.scaling not in SCALINGS:
            raise InputError(f"scaling is {self.scaling!r}; choose from {', '.join(SCALINGS)}.")
        for name, least, most in (("resamples", 20, 100_000), ("seed", 0, 2**63)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or not least <= int(value) <= most:
                raise InputError(f"{name} is {value!r}; it must be a whole number from {least} to {most}.")
            object.__setattr__(self, name, int(value))
