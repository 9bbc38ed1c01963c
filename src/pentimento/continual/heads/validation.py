"""Compare a new head with the one that it would replace, on examples that it was not fitted to."""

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


class ValidationSet(NamedTuple):
    """One task's examples to validate on. `folds` has each exemplar's fold, and `NOT_STORED` for the others."""

    objective: Objective
    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray

    @classmethod
    def from_held_out(cls, objective: Objective, features: np.ndarray, targets: np.ndarray) -> "ValidationSet":
        """Make a set of examples of which none is an exemplar."""
        return cls(objective, features, targets, np.full(len(targets), NOT_STORED))


class ExampleScores(NamedTuple):
    """A head's results on each of one task's examples, from which the objective computes its score."""

    objective: Objective
    values: np.ndarray

    @classmethod
    def compute(cls, head: Readout, examples: ValidationSet) -> "ExampleScores":
        """Score a head that was fitted to none of the examples."""
        return cls(examples.objective, examples.objective.compute_statistics(head, examples.features, examples.targets))

    @property
    def score(self) -> float:
        """The score on all examples."""
        return self.objective.score_statistics(self.values)

    @property
    def signed_score(self) -> float:
        """The score, with its sign chosen so that higher is better."""
        return self.objective.terms.sign * self.score

    def leave_one_out(self) -> np.ndarray:
        """Return the score without each example in turn."""
        values = self.values.astype(float)
        return self.objective.summarise((values.sum(0) - values) / max(len(values) - 1, 1))


class CandidateHead:
    """The head that `build` makes from a tracker. On the exemplars it is scored by cross-validation.

    `fold_trackers` returns the trackers that followed the same tasks without one fold each. It is called if needed.
    """

    def __init__(
        self, build: Callable[[Tracker], Readout], tracker: Tracker, fold_trackers: Callable[[], Sequence[Tracker]]
    ) -> None:
        self._fold_trackers = fold_trackers
        self._build = build
        self.head = build(tracker)

    def cross_validate(self, examples: ValidationSet) -> ExampleScores:
        """Score each example by a head that was not fitted to it."""
        scores = ExampleScores.compute(self.head, examples)
        for fold in np.unique(examples.folds[examples.folds != NOT_STORED]):
            in_fold = examples.folds == fold
            fold_scores = ExampleScores.compute(self._fold_heads[fold], examples)
            scores.values[in_fold] = fold_scores.values[in_fold]
        return scores

    @cached_property
    def _fold_heads(self) -> list[Readout]:
        return [self._build(tracker) for tracker in self._fold_trackers()]


def is_significantly_better(
    challenger: Sequence[ExampleScores], incumbent: Sequence[ExampleScores], margin: float = MARGIN
) -> bool:
    """Tell whether one head's mean score over some tasks is above another's by `margin` standard errors.

    The error is the jackknife's, of the paired difference. The variance of one more example is added, so that a few
    examples never look certain.
    """
    gain = 0.0
    variance = 0.0
    for new, old in zip(challenger, incumbent, strict=True):
        n_examples = len(new.values)
        differences = new.leave_one_out() - old.leave_one_out()
        differences = differences[~np.isnan(differences)]
        gain += new.signed_score - old.signed_score
        variance += (n_examples - 1) * differences.var() + 1 / n_examples**2 if differences.size else np.inf
    return bool(gain > margin * np.sqrt(variance))
