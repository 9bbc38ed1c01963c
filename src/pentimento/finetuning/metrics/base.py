"""What a measure must do."""

from collections.abc import Callable, Collection
from typing import Protocol

import numpy as np
from torch import Tensor

from pentimento.common.terms import Terms
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.models.head import LinearHead

_STEP = 1e-6


class Metric(Protocol):
    """A score of a corpus, as a sum for each example. Together, over the number of targets, they give the score.

    Attributes:
        key: Its name in stored work.
        terms: Its unit, and whether higher is better.
        suits: The `task` of the corpora that it can score.
    """

    key: str
    terms: Terms
    suits: Collection[str]

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        """Each target's score if `head` reads its state; or a row of whatever else `sums` needs of it."""

    def sums(self, corpus: Corpus, examples: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """(examples,), from all the `scores`. `examples` says whose each is."""
        return np.bincount(examples, scores, len(corpus))


class PooledMetric(Metric):
    """A score that is not a mean, such as F1, but a smooth function of some means over examples.

    Each example's sum is its even part of the score, plus its influence on it. So the sums give the score exactly, and
    resampling them gives the delta method's interval, also of a difference or a ratio of two scores.
    """

    summarise: Callable[[np.ndarray], np.ndarray]
    """From rows of mean tallies to the score of each."""

    def tallies(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        """(examples, ...), from what `score` gave, in the corpus's order."""
        raise NotImplementedError

    def sums(self, corpus: Corpus, examples: np.ndarray, scores: np.ndarray) -> np.ndarray:
        tallies = self.tallies(corpus, scores[np.argsort(examples, kind="stable")]).astype(float)
        mean = tallies.mean(0, keepdims=True)
        up, down = (self.summarise(mean + step * (tallies - mean)) for step in (_STEP, -_STEP))
        influence = (up - down) / (2 * _STEP)
        return corpus.n_targets * self.summarise(mean)[0] + corpus.n_targets.mean() * (influence - influence.mean())


def quotient(means: np.ndarray) -> np.ndarray:
    """The first tally over the second, or 0."""
    return means[:, 0] / np.where(means[:, 1] > 0, means[:, 1], np.inf)
