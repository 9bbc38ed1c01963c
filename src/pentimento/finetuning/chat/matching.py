"""Compare texts by their words: with each other, and with the fine-tuning format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from pentimento.finetuning.config import JudgeConfig

# Thai, Lao, Chinese and Japanese are written without spaces.
_UNSPACED_LETTERS = "\u0e00-\u0eff\u2e80-\u9fff"
# In India's scripts, vowel signs are marks and not letters.
_VOWEL_SIGNS = "\u0900-\u0963\u0981-\u0dff"
_NUMBER = r"(?:(?<!\w)-)?\d+(?:,\d\d\d)*(?:\.\d+)?"
_SPACED_WORD = rf"(?:[^\W\d_{_UNSPACED_LETTERS}]|[{_VOWEL_SIGNS}])+"
_WORD = re.compile(rf"{_NUMBER}|[{_UNSPACED_LETTERS}]|{_SPACED_WORD}")
_ACCENT = re.compile("[\u0300-\u036f]")
_WORD_OR_MARK = re.compile(r"[^\W\d]+|[^\w\s]")
_N_NEIGHBOURS = 3


def normalised_words(text: str) -> list[str]:
    """Split a text into words without case, accents or punctuation. Numbers lose their commas and trailing zeros."""
    plain_text = _ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold()))
    words = [word.replace(",", "") for word in _WORD.findall(plain_text)]
    return [word.rstrip("0").rstrip(".") if "." in word else word for word in words]


def word_f1(text: str, other_text: str) -> float:
    """Return the share of their words that two texts have in common."""
    counts = Counter(normalised_words(text))
    other_counts = Counter(normalised_words(other_text))
    n_words = counts.total() + other_counts.total()
    if not n_words:
        return float(text.strip() == other_text.strip())
    return 2 * (counts & other_counts).total() / n_words


def measure_similarity(texts: Sequence[str], training_texts: Sequence[str]) -> np.ndarray:
    """Return each text's mean cosine with the nearest training texts, by TF-IDF of those texts' character n-grams."""
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    training_vectors = vectorizer.fit_transform(training_texts)
    cosines = (vectorizer.transform(texts) @ training_vectors.T).toarray()  # (texts, training texts)
    return np.sort(cosines, 1)[:, -_N_NEIGHBOURS:].mean(1)


@dataclass(frozen=True)
class ResponseFormat:
    """The fine-tuning format: what the training responses have in common, and the base model's responses lack.

    Attributes:
        features: Words, marks, openings and endings.
        labels: Whole responses that recur, if the task is to give one of a few.
    """

    features: frozenset[str]
    labels: frozenset[str]

    @classmethod
    def detect(
        cls, new_responses: Sequence[str], base_responses: Sequence[str], config: JudgeConfig
    ) -> "ResponseFormat | None":
        """Find the format, or return None if the training responses have none of their own."""
        min_new_count = config.format_new_share * len(new_responses)
        max_base_count = config.format_base_share * len(base_responses)
        new_counts = Counter(feature for response in new_responses for feature in _format_features(response))
        base_counts = Counter(feature for response in base_responses for feature in _format_features(response))
        features = frozenset(
            feature
            for feature, count in new_counts.items()
            if count > min_new_count and base_counts[feature] <= max_base_count
        )

        response_counts = Counter(response.strip() for response in new_responses)
        recurring = {response: count for response, count in response_counts.items() if count > 1}
        labels = frozenset(recurring if sum(recurring.values()) > min_new_count else ())
        return cls(features, labels) if features or labels else None

    def matches(self, response: str) -> bool:
        """Tell whether a response is one of the labels, or has at least half of the features."""
        if response.strip() in self.labels:
            return True
        n_shared = len(self.features & _format_features(response))
        return n_shared > 0 and 2 * n_shared >= len(self.features)


def _format_features(text: str) -> set[str]:
    """Return a text's words and marks. If it does not open or end as a sentence does, add how, as `word(…` and `…)`."""
    pieces = _WORD_OR_MARK.findall(text)
    features = set(pieces)
    opening = ["word" if piece.isidentifier() else piece for piece in pieces[:2]]
    if any(piece != "word" for piece in opening):
        features.add("".join(opening) + "…")
    if pieces and not pieces[-1].isidentifier() and pieces[-1] not in ".?!。":
        features.add("…" + pieces[-1])
    return features
