"""The base classes of metrics."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np
from torch import Tensor

from pentimento.common.terms import Terms
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.models.head import LinearHead

# The step of the central difference that gives an example's influence on a pooled metric. The statistics are in
# float64, so a step this small is not lost in rounding.
_DIFFERENCE_STEP = 1e-6


class Metric(ABC):
    """A score of a corpus that can be computed from final hidden states and any linear head.

    First `score` is called on each batch, and then `sum_by_example` gives one number for each example.
    The total of those numbers, divided by the number of targets, is the score of the corpus. Resampling them gives
    its confidence interval.

    Attributes:
        key: The name under which its values are cached.
        terms: Its unit, and whether higher is better.
        suits: The values of `Corpus.task` that it can score.
    """

    key: str
    terms: Terms
    suits: Collection[str]

    @abstractmethod
    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Score each target as `head` predicts it.

        Args:
            head: The head that reads the hidden states. It need not be the model's own.
            hidden_states: The final hidden state for each target, of shape (n_targets, hidden_size).
            targets: Label ids of shape (n_targets,), or values of shape (n_targets, n_outputs).

        Returns:
            A score for each target, or a row for each target with whatever else `sum_by_example` needs.
        """

    def sum_by_example(self, corpus: Corpus, example_indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Add up the scores of each example's targets.

        Args:
            corpus: The corpus that was scored.
            example_indices: For each target, the index of its example in `corpus`.
            scores: What `score` returned, concatenated over all batches.

        Returns:
            An array of shape (n_examples,).
        """
        return np.bincount(example_indices, weights=scores, minlength=len(corpus))


class PooledMetric(Metric):
    """A metric, such as F1, that is not a mean over examples but a smooth function of several such means.

    Each example's sum is its even share of the score, plus its influence on the score. So the sums add up to the score
    exactly, and resampling them gives the delta method's interval, also for a difference or a ratio of two scores.
    """

    @abstractmethod
    def compute_statistics(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        """Compute the statistics, of shape (n_examples, ...), whose means determine the metric.

        `scores` is what `score` returned, in the order of the corpus.
        """

    @abstractmethod
    def aggregate(self, means: np.ndarray) -> np.ndarray:
        """Compute the metric from each row of mean statistics: (n_rows, ...) to (n_rows,)."""

    def sum_by_example(self, corpus: Corpus, example_indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
        corpus_order = np.argsort(example_indices, kind="stable")
        statistics = self.compute_statistics(corpus, scores[corpus_order]).astype(float)
        means = statistics.mean(axis=0, keepdims=True)
        corpus_score = self.aggregate(means)[0]

        # An example's influence is the metric's derivative as the means move towards that example's statistics.
        steps = _DIFFERENCE_STEP * (statistics - means)
        influence = (self.aggregate(means + steps) - self.aggregate(means - steps)) / (2 * _DIFFERENCE_STEP)
        centred_influence = influence - influence.mean()
        return corpus.n_targets * corpus_score + corpus.n_targets.mean() * centred_influence


def divide_or_zero(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Divide elementwise, giving 0 where the denominator is not positive."""
    return numerators / np.where(denominators > 0, denominators, np.inf)
