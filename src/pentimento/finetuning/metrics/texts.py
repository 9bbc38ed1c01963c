"""Metrics of the texts that an encoder-decoder generates. They are reported beside the loss, and are not decomposed."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pentimento.common.terms import Terms
from pentimento.finetuning.data.languages import TargetLanguage


class TargetText(NamedTuple):
    """The text that an encoder-decoder should generate, and the special tokens around it. It is an example's `origin`.

    Attributes:
        text: The reference text.
        prefix_length: The number of tokens before the text, such as a language's code.
        is_english: Whether the text is normalized as English before it is scored, or None if that is not known.
        suffix_ids: The tokens after the text, such as the end token.
        n_tokens: The number of tokens in the reference that the data gave, or 0 if it gave none.
        language: The language of the text, if the tokenizer marks it.
        spellings: The table by which Whisper's English normalizer makes British spellings American.
    """

    text: str
    prefix_length: int
    is_english: bool | None = None
    suffix_ids: Sequence[int] = ()
    n_tokens: int = 0
    language: TargetLanguage | None = None
    spellings: Mapping[str, str] | None = None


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
        # A letter and its accent may be stored as one code point or as two, and are the same text either way.
        return unicodedata.normalize("NFC", text)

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
