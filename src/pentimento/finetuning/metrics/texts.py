"""Scores of whole texts that a model wrote. They are reported beside the loss, and are not split."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jiwer
import numpy as np
import sacrebleu
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from pentimento.common.terms import Terms
from pentimento.finetuning.data.translations import TargetText

_GROUPS = 20


class TextMetric(NamedTuple):
    """`score` takes what was said and what was wanted, both as `written` gives them."""

    terms: Terms
    score: Callable[[list[str], list[str]], float]
    written: Callable[[str, TargetText], str] = lambda text, _: text

    def values(self, said: Sequence[str], wanted: Sequence[TargetText]) -> np.ndarray:
        """The jackknife's values for some groups of rows. Their mean is the score, and they vary as it does."""
        rows = [
            (self.written(text, each), self.written(each.text, each)) for text, each in zip(said, wanted, strict=True)
        ]
        groups = min(_GROUPS, len(rows))
        parts = ([row for at, row in enumerate(rows) if at % groups != left] for left in range(groups + 1))
        *without, whole = (self.score([each[0] for each in part], [each[1] for each in part]) for part in parts)
        return whole + (groups - 1) * (np.mean(without) - np.array(without))


_ENGLISH, _BASIC = EnglishTextNormalizer({}), BasicTextNormalizer()

CHRF = TextMetric(
    Terms(objective="chrf", unit="chrF", group="text", loss="cross-entropy", percent=True),
    lambda said, wanted: sacrebleu.corpus_chrf(said, [wanted]).score / 100,
)
WORD_ERRORS = TextMetric(
    Terms(
        objective="wer",
        unit="word error rate",
        group="clip",
        loss="cross-entropy",
        percent=True,
        higher_is_better=False,
    ),
    lambda said, wanted: jiwer.wer(wanted, said),
    lambda text, form: (_ENGLISH if form.english else _BASIC)(text),
)
