"""Check a new head against the one that it would replace, on examples that it was not fitted to."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.common.linear import Readout
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.tracker import Tracker

MARGIN = 1.5
"""By how many standard errors a head must win to replace another. `benchmarks/harm.py` measures the outcome."""

NOT_STORED = -1
"""The fold of an example that no head was fitted to."""


class CheckSet(NamedTuple):
    """One task's examples to check on, and for each its fold among the stored examples."""

    objective: Objective
    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray

    @classmethod
    def unseen(cls, objective: Objective, features: np.ndarray, targets: np.ndarray) -> "CheckSet":
        """Make a set of examples that are not stored."""
        return cls(objective, features, targets, np.full(len(targets), NOT_STORED))


class Tallies(NamedTuple):
    """What a head's score needs to know of each of one task's examples."""

    objective: Objective
    values: np.ndarray

    @classmethod
    def of(cls, head: Readout, examples: CheckSet) -> "Tallies":
        """Score a head that was fitted to none of the examples."""
        return cls(examples.objective, examples.objective.tallies(head, examples.features, examples.targets))

    @property
    def score(self) -> float:
        """The score on all examples."""
        return self.objective.score_of(self.values)

    @property
    def merit(self) -> float:
        """The score, turned so that more is better."""
        return self.objective.terms.sign * self.score

    def leave_one_out(self) -> np.ndarray:
        """Return the score without each example in turn."""
        values = self.values.astype(float)
        return self.objective.summarise((values.sum(0) - values) / max(len(values) - 1, 1))


class NewHead:
    """The head that `build` makes from a tracker. On the stored examples it is scored by cross-validation.

    `fold_trackers` returns the trackers that followed the same tasks without one fold each. It is called if needed.
    """

    def __init__(
        self, build: Callable[[Tracker], Readout], tracker: Tracker, fold_trackers: Callable[[], Sequence[Tracker]]
    ) -> None:
        self._fold_trackers = fold_trackers
        self._build = build
        self.head = build(tracker)

    def tallies(self, examples: CheckSet) -> Tallies:
        """Score each example by a head that was not fitted to it."""
        tallies = Tallies.of(self.head, examples)
        for fold in np.unique(examples.folds[examples.folds != NOT_STORED]):
            in_fold = examples.folds == fold
            tallies.values[in_fold] = Tallies.of(self._fold_heads[fold], examples).values[in_fold]
        return tallies

    @cached_property
    def _fold_heads(self) -> list[Readout]:
        return [self._build(tracker) for tracker in self._fold_trackers()]


def clearly_better(challenger: Sequence[Tallies], incumbent: Sequence[Tallies], margin: float = MARGIN) -> bool:
    """Tell whether one head's mean score over some tasks is above another's by `margin` standard errors.

    The error is the jackknife's, of the paired difference. The doubt of one more example is added, so that a few
    examples never look certain.
    """
    gain = 0.0
    variance = 0.0
    for new, old in zip(challenger, incumbent, strict=True):
        count = len(new.values)
        differences = new.leave_one_out() - old.leave_one_out()
        differences = differences[~np.isnan(differences)]
        gain += new.merit - old.merit
        variance += (count - 1) * differences.var() + 1 / count**2 if differences.size else np.inf
    return bool(gain > margin * np.sqrt(variance))
