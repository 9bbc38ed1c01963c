"""Metrics of the texts that an encoder-decoder generates. They are reported beside the loss, and are not decomposed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from pentimento.common import require
from pentimento.common.terms import Terms
from pentimento.finetuning.data.translations import TargetText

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

    def values(self, predictions: Sequence[str], targets: Sequence[TargetText]) -> np.ndarray:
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


class WordErrorRate(TextMetric):
    """JiWER's word error rate, on texts that are normalized as in Whisper's evaluation."""

    terms = Terms(
        objective="wer",
        unit="word error rate",
        group="clip",
        loss="cross-entropy",
        percent=True,
        higher_is_better=False,
    )

    def __init__(self) -> None:
        self._english_normalizer = EnglishTextNormalizer({})
        self._basic_normalizer = BasicTextNormalizer()

    def normalize(self, text: str, target: TargetText) -> str:
        normalizer = self._english_normalizer if target.is_english else self._basic_normalizer
        return normalizer(text)

    def score(self, predictions: list[str], references: list[str]) -> float:
        require("jiwer", "transformers")
        import jiwer

        return jiwer.wer(references, predictions)


WORD_ERRORS = WordErrorRate()
