"""Which run of one method goes with which of another."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from pentimento.continual.notices import Code


class Identity(NamedTuple):
    """A run's digests, its training seed and its name. `examples` and `seed` are empty where they are not known."""

    labels: str
    examples: str
    seed: str
    name: str

    def same_tests(self, other: "Identity") -> bool:
        """By the examples themselves, or else by their labels."""
        return self.examples == other.examples if self.examples and other.examples else self.labels == other.labels

    def goes_with(self, other: "Identity") -> bool:
        """Whether they have the same tests, and no different seeds."""
        return self.same_tests(other) and (self.seed == other.seed or not (self.seed and other.seed))


def paired(
    first: Sequence[Identity | None], second: Sequence[Identity | None]
) -> tuple[np.ndarray | None, Code | None]:
    """For each run of the `first` method its partner in the `second`, or None; and any notice of why there is none.

    Among equals, runs with the same file name go together, and then those in the same place.
    """
    if None in (*first, *second):
        return None, None
    ones, others = cast(Sequence[Identity], first), cast(Sequence[Identity], second)
    same = np.array([[one.same_tests(other) for other in others] for one in ones])
    if not (same.any(0).all() and same.any(1).all()):
        return None, Code.OTHER_EXAMPLES
    fits = np.array([[one.goes_with(other) for other in others] for one in ones])
    named = np.array([[Path(one.name).stem == Path(other.name).stem for other in others] for one in ones])
    places = np.subtract.outer(np.arange(len(ones)), np.arange(len(others))) ** 2
    rows, order = linear_sum_assignment(1e6 * fits + named - 1e-6 * places, maximize=True)
    return (order, None) if len(ones) == len(others) and fits[rows, order].all() else (None, None)
