"""R² and Matthews correlation, as for recorded runs."""

import numpy as np
from scipy.special import expit
from torch import Tensor

from pentimento.common.linear import Readout
from pentimento.common.objectives import OBJECTIVES
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics.base import PooledMetric
from pentimento.finetuning.models.head import LinearHead


class _Columns(PooledMetric):
    def __init__(self, objective: str, *suits: str) -> None:
        self.key, self.suits, self._objective = objective, suits, OBJECTIVES[objective]
        self.terms, self.summarise = self._objective.terms, self._objective.summarise

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return head.logits(states)

    def tallies(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        outputs, count = expit(scores) if corpus.task == "shares" else scores, scores.shape[1]
        unchanged = Readout(np.eye(count), np.zeros(count), np.arange(count))
        return self._objective.tallies(unchanged, outputs, self._objective.read(corpus.wanted))


class Explained(_Columns):
    """Of "shares", the head gives the logit."""

    def __init__(self) -> None:
        super().__init__("regression", "numbers", "shares")


class Matthews(_Columns):
    def __init__(self) -> None:
        super().__init__("multilabel", "labels")
