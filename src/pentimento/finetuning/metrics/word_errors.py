"""The word error rate of transcripts, in any script."""

import unicodedata

import regex
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from pentimento.common import require
from pentimento.common.terms import Terms
from pentimento.finetuning.data.languages import UNSPACED_LETTER
from pentimento.finetuning.metrics.texts import TargetText, TextMetric

# Punctuation or a symbol with any marks on it, or the invisible space that Thai and Khmer may have between words.
_SEPARATOR = regex.compile(r"[\p{P}\p{S}\u200b]\p{M}*")

# A letter of a script without spaces, with its vowel and tone marks.
_UNSPACED_CHARACTER = regex.compile(UNSPACED_LETTER.pattern + r"\p{M}*")


class WordErrorRate(TextMetric):
    """JiWER's word error rate, on texts that are normalized as in Whisper's evaluation.

    In a script that has no spaces, each character counts as a word.
    """

    terms = Terms(
        objective="wer",
        unit="word error rate",
        group="clip",
        loss="cross-entropy",
        percent=True,
        higher_is_better=False,
    )

    def __init__(self) -> None:
        self._basic_normalizer = BasicTextNormalizer()
        # Whisper's own step also replaces combining marks with spaces. In Hindi or Thai they are the vowels.
        self._basic_normalizer.clean = _remove_separators

    def normalize(self, text: str, target: TargetText) -> str:
        if _is_english(target):
            text = EnglishTextNormalizer(target.spellings or {})(text)
        else:
            text = self._basic_normalizer(text)
        return _UNSPACED_CHARACTER.sub(r" \g<0> ", text)

    def score(self, predictions: list[str], references: list[str]) -> float:
        require("jiwer", "transformers")
        import jiwer

        return jiwer.wer(references, predictions)


def _is_english(target: TargetText) -> bool:
    """Tell whether to normalize as English. If the language is not known, the reference's letters decide."""
    if target.is_english is not None:
        return target.is_english
    return all(character.isascii() for character in target.text if character.isalpha())


def _remove_separators(text: str) -> str:
    """Replace punctuation and symbols with spaces, in a text that is in lower case."""
    text = unicodedata.normalize("NFKC", text)
    text = text.replace("i\u0307", "i")  # Python lowers the Turkish İ to an i with a second dot.
    return _SEPARATOR.sub(" ", text)
