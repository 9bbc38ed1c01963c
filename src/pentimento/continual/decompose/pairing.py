"""Pair the runs of one method with those of another."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from pentimento.continual.notices import Code


class RunIdentity(NamedTuple):
    """A run's digests, its training seed and its name. `examples` and `seed` are empty where they are not known."""

    labels: str
    examples: str
    seed: str
    name: str

    def has_same_test_set(self, other: "RunIdentity") -> bool:
        """Compare the test sets by their examples, or else by their labels."""
        return self.examples == other.examples if self.examples and other.examples else self.labels == other.labels

    def can_pair_with(self, other: "RunIdentity") -> bool:
        """Tell whether two runs have the same test set, and no different seeds."""
        return self.has_same_test_set(other) and (self.seed == other.seed or not (self.seed and other.seed))


def pair_runs(
    first: Sequence[RunIdentity | None], second: Sequence[RunIdentity | None]
) -> tuple[np.ndarray | None, Code | None]:
    """Find the partner in the `second` method of each run of the `first`.

    Among equals, runs with the same file name go together, and then those in the same position.

    Returns:
        The partners' indices, or None if the runs cannot be paired; and any notice that says why not.
    """
    if None in (*first, *second):
        return None, None
    first_runs = cast(Sequence[RunIdentity], first)
    second_runs = cast(Sequence[RunIdentity], second)

    def tabulate(relation: Callable[[RunIdentity, RunIdentity], bool]) -> np.ndarray:
        return np.array([[relation(run, other) for other in second_runs] for run in first_runs])

    same_test_set = tabulate(RunIdentity.has_same_test_set)
    if not (same_test_set.any(0).all() and same_test_set.any(1).all()):
        return None, Code.OTHER_EXAMPLES
    can_pair = tabulate(RunIdentity.can_pair_with)
    same_name = tabulate(lambda run, other: Path(run.name).stem == Path(other.name).stem)
    position_distance = np.subtract.outer(np.arange(len(first_runs)), np.arange(len(second_runs))) ** 2
    rows, partners = linear_sum_assignment(1e6 * can_pair + same_name - 1e-6 * position_distance, maximize=True)
    if len(first_runs) != len(second_runs) or not can_pair[rows, partners].all():
        return None, None
    return partners, None
