"""The settings of a data-mixing run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from pentimento.common import InputError
from pentimento.common.checks import whole_number

# The smallest and largest value of each whole number.
_RANGES = {"hidden": (1, 4096), "epochs": (1, 10_000), "seeds": (1, 100_000), "seed": (0, 2**62)}
_RANGES |= {"image_size": (1, 1024)}


@dataclass(frozen=True, kw_only=True)
class MixingSettings:
    """A data-mixing run. The network and data are by default those of Lee et al. (2022), Appendix A.

    Attributes:
        alpha: The first data set's shares in the second task. At 1 the first task goes on; 0 is all new.
        pairing: Which examples are blended: those with the same "label", or "random" ones, whose labels
            may conflict.
        whiten: Whether each task's inputs are whitened by a PCA of its own training examples; or only the
            "first" or the "second" task's.
        redraw_signs: Give the principal axes new signs for each seed and α. A PCA leaves them open, and they decide
            how the tasks are related. By default each axis has its largest entry positive.
        hidden: The number of sigmoid units.
        lr: The SGD step on the squared error (without a half), for both layers.
        epochs: Passes over the training examples, per task.
        validation: The share of training examples held out. The second task starts from the epoch of the
            first with the lowest error on them. At 0 there is no early stopping.
        seeds: How many networks to train, with the seeds `seed`, `seed + 1`, ...
        seed: The first seed. A seed sets the starting weights and the order of examples.
        first_classes: The two classes of the first data set, where data is a folder of IDX files.
        second_classes: Those of the second.
        image_size: The side that images from IDX files are resized to.
    """

    alpha: Sequence[float] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    pairing: Literal["label", "random"] = "random"
    whiten: bool | Literal["first", "second"] = False
    redraw_signs: bool = False
    hidden: int = 8
    lr: float = 0.001
    epochs: int = 50
    validation: float = 0.1
    seeds: int = 4
    seed: int = 0
    first_classes: Sequence[int] = (0, 5)
    second_classes: Sequence[int] = (2, 7)
    image_size: int = 32

    def __post_init__(self) -> None:
        def settle(name: str, valid: bool, rule: str, convert: Callable[[Any], object]) -> None:
            if not valid:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)!r}.")
            object.__setattr__(self, name, convert(getattr(self, name)))

        for name, bounds in _RANGES.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), *bounds))
        settle("lr", isinstance(self.lr, Real) and 0 < self.lr < math.inf, "a positive number", float)
        valid = isinstance(self.validation, Real) and 0 <= self.validation < 1
        settle("validation", valid, "at least 0 and below 1", float)
        settle("pairing", self.pairing in ("label", "random"), "'label' or 'random'", str)
        valid = self.whiten in (True, False, "first", "second")
        settle("whiten", valid, "True or False, or 'first' or 'second'", lambda v: v if isinstance(v, str) else bool(v))
        settle("redraw_signs", self.redraw_signs in (False, bool(self.whiten)), "False, or True with whiten", bool)

        alpha = _items(self.alpha)
        valid = bool(alpha) and all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in alpha)
        settle("alpha", valid, "one or more numbers from 0 to 1", lambda _: tuple(sorted({*map(float, alpha)})))
        for name in ("first_classes", "second_classes"):
            pair = _items(getattr(self, name))
            valid = len(pair) == 2 and all(isinstance(label, Integral) for label in pair) and pair[0] != pair[1]
            settle(name, valid, "two different class numbers", lambda value: tuple(map(int, value)))


def _items(value: Any) -> list[Any]:
    """The items of a sequence, or a lone value as the only one."""
    try:
        return list(value)
    except TypeError:
        return [value]
