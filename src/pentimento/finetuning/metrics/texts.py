"""Metrics of the texts that an encoder-decoder generates. They are reported beside the loss, and are not decomposed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pentimento.common.terms import Terms


class TargetText(NamedTuple):
    """The text that an encoder-decoder should generate, and the special tokens around it. It is an example's `origin`.

    Attributes:
        text: The reference text.
        prefix_length: The number of tokens before the text, such as a language's code. The decoder is given them.
        is_english: Whether the text is normalized as English before it is scored.
        suffix_ids: The tokens after the text, such as the end token.
    """

    text: str
    prefix_length: int
    is_english: bool = False
    suffix_ids: Sequence[int] = ()


# The jackknife leaves out one group of texts at a time. Each group costs one more pass of the metric over the corpus.
_MAX_JACKKNIFE_GROUPS = 20


class TextMetric(ABC):
    """A corpus-level score of generated texts against their references.

    Attributes:
        terms: Its unit, and whether higher is better.
    """

    terms: Terms

    @abstractmethod
    def score(self, predictions: list[str], references: list[str]) -> float:
        """Score a corpus of texts that have been through `normalize`."""

    def normalize(self, text: str, target: TargetText) -> str:
        """Bring a prediction, or the reference itself, into the form in which the two are compared."""
        return text

    def compute_pseudo_values(self, predictions: Sequence[str], targets: Sequence[TargetText]) -> np.ndarray:
        """Compute jackknife pseudo-values, of shape (n_groups,).

        Their mean is the score of the corpus, and the standard error of that mean is the score's standard error.
        """
        predictions = [self.normalize(text, target) for text, target in zip(predictions, targets, strict=True)]
        references = [self.normalize(target.text, target) for target in targets]
        n_groups = min(_MAX_JACKKNIFE_GROUPS, len(references))

        partial_scores = np.zeros(n_groups)
        for left_out_group in range(n_groups):
            kept_indices = [index for index in range(len(references)) if index % n_groups != left_out_group]
            kept_predictions = [predictions[index] for index in kept_indices]
            kept_references = [references[index] for index in kept_indices]
            partial_scores[left_out_group] = self.score(kept_predictions, kept_references)

        corpus_score = self.score(predictions, references)
        return corpus_score + (n_groups - 1) * (partial_scores.mean() - partial_scores)
