"""How well each query's candidates are put in order: by a reranker's scores, or by an embedder's vectors."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from pentimento.common.terms import Terms
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.retrieval import Texts
from pentimento.finetuning.metrics.base import PooledMetric, quotient
from pentimento.finetuning.models.embedding import index_of
from pentimento.finetuning.models.head import LinearHead

_SCALES = 2.0 ** np.arange(-4, 5.01, 0.25)
"""That are tried, for scores whose spread within a query is 1."""
Candidates: TypeAlias = tuple[int, np.ndarray, np.ndarray]
"""A query's place, its candidates' scores, and which are relevant."""


class _Ranking(PooledMetric):
    suits = ("ranks", "vectors")

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return head.logits(states)


class ReciprocalRank(_Ranking):
    """Of the first relevant candidate. A tie counts against it, so a collapsed model finds nothing."""

    key = "mrr"
    terms = Terms(objective="ranking", unit="MRR", group="query", loss="cross-entropy")
    summarise = staticmethod(quotient)

    def tallies(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        found = np.zeros((len(corpus), 2))
        for at, own, relevant in _queries(corpus, scores):
            found[at] = 1 / (1 + np.sum(~(own[~relevant] < own[relevant].max()))), 1
        return found


class RankingLoss(_Ranking):
    """The cross-entropy of choosing a relevant candidate, at the scale that suits the scores best.

    Like a rank, it sees neither a shift nor a scale. Otherwise a repair would win by making a model less sure.
    """

    key = "loss"
    terms = Terms(objective="choice", unit="nats a query", group="query", loss="cross-entropy", higher_is_better=False)
    summarise = staticmethod(lambda means: means[:, 1:].min(1) / means[:, 0])

    def tallies(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        queries, found = [*_queries(corpus, scores)], np.zeros((len(corpus), 1 + len(_SCALES)))
        scales = _SCALES[:, None] / (np.sqrt(np.mean([own.var() for _, own, _ in queries])) + 1e-30)
        for at, own, relevant in queries:
            found[at] = 1, *(logsumexp(scales * own, 1) - logsumexp(scales * own[relevant], 1))
        return found


def _queries(corpus: Corpus, scores: np.ndarray) -> Iterator[Candidates]:
    return _searches(corpus, scores) if isinstance(corpus, Texts) else _lists(corpus, scores)


def _lists(corpus: Corpus, scores: np.ndarray) -> Iterator[Candidates]:
    """Each document is a query's candidates."""
    for places in corpus.by_document:
        yield places[0], scores[places, 0], corpus.wanted[places, 0] > 0


def _searches(corpus: Texts, vectors: np.ndarray) -> Iterator[Candidates]:
    """Each query searches all the corpus's documents."""
    asks = np.array([each.inputs.is_query for each in corpus.examples])
    index = index_of(torch.tensor(vectors[~asks]), corpus.similarity)
    for at in np.flatnonzero(asks).tolist():
        scores = index.logits(torch.tensor(vectors[at][None]))[0].numpy()
        yield at, scores, corpus.documents[~asks] == corpus.documents[at]
