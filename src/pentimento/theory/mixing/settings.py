"""The settings of a data-mixing run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from pentimento.common import InputError
from pentimento.common.checks import check_integer

_RANGES = {
    "hidden": (1, 4096),
    "epochs": (1, 10_000),
    "seeds": (1, 100_000),
    "seed": (0, 2**62),
    "image_size": (1, 1024),
}
"""The smallest and largest value of each whole number."""


@dataclass(frozen=True, kw_only=True)
class MixingSettings:
    """A data-mixing run. The network and data are by default those of Lee et al. (2022), Appendix A.

    Attributes:
        alpha: The first data set's shares in the second task. At 1 the first task goes on; 0 is all new.
        pairing: Which examples are blended: those with the same "label", or "random" ones, whose labels
            may conflict. "auto" means "label" if the targets are classes, and otherwise "random".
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
    pairing: Literal["auto", "label", "random"] = "auto"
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
        # Each setting is stored in one plain form, since the settings are part of a stored cell's key.
        for name, (low, high) in _RANGES.items():
            self._set(name, check_integer(name, getattr(self, name), low, high))

        self._require("lr", isinstance(self.lr, Real) and 0 < self.lr < math.inf, "a positive number")
        self._set("lr", float(self.lr))
        is_share = isinstance(self.validation, Real) and 0 <= self.validation < 1
        self._require("validation", is_share, "at least 0 and below 1")
        self._set("validation", float(self.validation))
        self._require("pairing", self.pairing in ("auto", "label", "random"), "'auto', 'label' or 'random'")
        self._set("pairing", str(self.pairing))

        self._require(
            "whiten", self.whiten in (True, False, "first", "second"), "True or False, or 'first' or 'second'"
        )
        if not isinstance(self.whiten, str):
            self._set("whiten", bool(self.whiten))
        self._require("redraw_signs", self.redraw_signs in (False, bool(self.whiten)), "False, or True with whiten")
        self._set("redraw_signs", bool(self.redraw_signs))

        alphas = _as_list(self.alpha)
        are_shares = all(isinstance(alpha, Real) and 0 <= float(alpha) <= 1 for alpha in alphas)
        self._require("alpha", bool(alphas) and are_shares, "one or more numbers from 0 to 1")
        self._set("alpha", tuple(sorted({float(alpha) for alpha in alphas})))

        for name in ("first_classes", "second_classes"):
            labels = _as_list(getattr(self, name))
            is_pair = len(labels) == 2 and all(isinstance(label, Integral) for label in labels)
            self._require(name, is_pair and labels[0] != labels[1], "two different class numbers")
            self._set(name, tuple(map(int, labels)))

    def _require(self, name: str, is_valid: bool, rule: str) -> None:
        if not is_valid:
            raise InputError(f"{name} must be {rule}, not {getattr(self, name)!r}.")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)  # The class is frozen.


def _as_list(value: Any) -> list[Any]:
    """List the items of a sequence, or a lone value as the only one."""
    try:
        return list(value)
    except TypeError:
        return [value]
