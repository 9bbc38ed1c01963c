"""How well each query's candidates are put in order: by a reranker's scores, or by an embedder's vectors."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.data.retrieval import Texts
from pentimento.checkpoints.measures.base import Pooled, quotient
from pentimento.checkpoints.models.embedding import index_of
from pentimento.checkpoints.models.head import LinearHead
from pentimento.core.terms import Terms

_SCALE = 20
"""What Sentence Transformers' losses multiply a cosine by."""


class _Ranking(Pooled):
    """A mean over queries."""

    suits = ("ranks", "vectors")
    summarise = staticmethod(quotient)

    def of_query(self, scores: np.ndarray, relevant: np.ndarray) -> float:
        raise NotImplementedError

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return head.logits(states)

    def tallies(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        found = np.zeros((len(corpus), 2))
        for at, *candidates in _searches(corpus, scores) if isinstance(corpus, Texts) else _lists(corpus, scores):
            found[at] = self.of_query(*candidates), 1
        return found


class ReciprocalRank(_Ranking):
    """Of the first relevant candidate. A tie counts against it, so a collapsed model finds nothing."""

    key = "mrr"
    terms = Terms(objective="ranking", unit="MRR", group="query", loss="cross-entropy")

    def of_query(self, scores: np.ndarray, relevant: np.ndarray) -> float:
        return 1 / (1 + np.sum(~(scores[~relevant] < scores[relevant].max())))


class RankingLoss(_Ranking):
    """The cross-entropy of choosing a relevant candidate. Like a rank, it does not see all the scores shift."""

    key = "loss"
    terms = Terms(objective="choice", unit="nats a query", group="query", loss="cross-entropy", higher_is_better=False)

    def of_query(self, scores: np.ndarray, relevant: np.ndarray) -> float:
        return logsumexp(scores) - logsumexp(scores[relevant])


def _lists(corpus: Corpus, scores: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each document is a query's candidates."""
    for places in corpus.by_document:
        yield places[0], scores[places, 0], corpus.wanted[places, 0] > 0


def _searches(corpus: Texts, vectors: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each query searches all the corpus's documents."""
    asks = np.array([each.inputs.is_query for each in corpus.examples])
    index, scale = index_of(torch.tensor(vectors[~asks]), corpus.similarity), _SCALE ** (corpus.similarity == "cosine")
    for at in np.flatnonzero(asks).tolist():
        scores = index.logits(torch.tensor(vectors[at][None]))[0].numpy()
        yield at, scale * scores, corpus.documents[~asks] == corpus.documents[at]
