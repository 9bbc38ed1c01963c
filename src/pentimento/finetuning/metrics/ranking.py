"""The metrics of rerankers and embedders: how well each query's candidates are put in order."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from pentimento.common.terms import Terms
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.retrieval import EmbeddingCorpus
from pentimento.finetuning.metrics.base import Metric, PooledMetric, divide_or_zero
from pentimento.finetuning.models.embedders import build_retrieval_head
from pentimento.finetuning.models.head import LinearHead

# A query counts as answered if its document is among so many of the first results. The metric's unit names this number.
_RECALL_TOP_K = 10

# Queries are scored against the index so many at a time, which bounds the size of the matrix of scores.
_QUERY_BATCH_SIZE = 512

# The inverse temperatures that `RankingLoss` tries, for scores whose standard deviation within a query is 1.
_INVERSE_TEMPERATURES = 2.0 ** np.arange(-4, 5.01, 0.25)

# Added to that standard deviation, which is zero for a model that gives all candidates one score.
_EPSILON = 1e-30


class RecallAtK(Metric):
    """The share of queries whose document is among the first ten results. The head's rows are the documents."""

    key = "recall"
    terms = Terms(objective="retrieval", unit="recall@10", group="document", loss="rank", percent=True)
    suits = ("documents",)

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        return (compute_ranks(head, hidden_states, targets) < _RECALL_TOP_K).float()


def compute_ranks(index: LinearHead, queries: Tensor, document_ids: Tensor) -> Tensor:
    """Count, for each query, the other documents that score at least as high as its own.

    A tie counts against the query, so a model whose embeddings have collapsed finds nothing.

    Args:
        index: A head with one row for each document.
        queries: The queries' embeddings, of shape (n_queries, hidden_size).
        document_ids: The row of each query's document, of shape (n_queries,).

    Returns:
        The ranks, counted from 0, of shape (n_queries,).
    """
    batch_ranks = []
    batches = zip(queries.split(_QUERY_BATCH_SIZE), document_ids.split(_QUERY_BATCH_SIZE), strict=True)
    for batch_queries, batch_document_ids in batches:
        scores = index.logits(batch_queries)  # (batch_size, n_documents)
        own_scores = scores.gather(1, batch_document_ids[:, None])
        batch_ranks.append((scores >= own_scores).sum(dim=1) - 1)
    return torch.cat(batch_ranks)


class _ScoredQuery(NamedTuple):
    """The candidates of one query, as a model scored them.

    Attributes:
        example_index: The example of the corpus that carries this query's statistics. The others carry zeros.
        scores: The score of each candidate, of shape (n_candidates,).
        is_relevant: Whether each candidate is relevant, of shape (n_candidates,).
    """

    example_index: int
    scores: np.ndarray
    is_relevant: np.ndarray


class _RankingMetric(PooledMetric):
    """A mean over queries. It is pooled because a query involves several of the corpus's examples."""

    suits = ("ranks", "vectors")

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Return a reranker's score of each candidate, or an embedder's embedding of each text."""
        return head.logits(hidden_states)


class ReciprocalRank(_RankingMetric):
    """The mean reciprocal rank (MRR) of the first relevant candidate.

    A tie counts against the relevant candidate, so a model whose scores have collapsed finds nothing.
    """

    key = "mrr"
    terms = Terms(objective="ranking", unit="MRR", group="query", loss="cross-entropy")

    def compute_statistics(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        """Give each query its reciprocal rank, and a count of 1."""
        statistics = np.zeros((len(corpus), 2))
        for query in _iter_queries(corpus, scores):
            best_relevant_score = query.scores[query.is_relevant].max()
            is_beaten = query.scores[~query.is_relevant] < best_relevant_score
            rank = 1 + np.sum(~is_beaten)
            statistics[query.example_index] = (1 / rank, 1)
        return statistics

    def aggregate(self, means: np.ndarray) -> np.ndarray:
        return divide_or_zero(means[:, 0], means[:, 1])


class RankingLoss(_RankingMetric):
    """The cross-entropy of choosing a relevant candidate, at the temperature that suits the scores best.

    Like a rank, it does not change when the scores are shifted or scaled. Otherwise a repair could win by making a
    model less confident.
    """

    key = "loss"
    terms = Terms(objective="choice", unit="nats a query", group="query", loss="cross-entropy", higher_is_better=False)

    def compute_statistics(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        """Give each query a count of 1, and then its loss at each temperature."""
        queries = list(_iter_queries(corpus, scores))
        std_within_query = np.sqrt(np.mean([query.scores.var() for query in queries]))
        scales = _INVERSE_TEMPERATURES[:, None] / (std_within_query + _EPSILON)

        statistics = np.zeros((len(corpus), 1 + len(_INVERSE_TEMPERATURES)))
        for query in queries:
            logits = scales * query.scores  # (n_temperatures, n_candidates)
            relevant_logits = scales * query.scores[query.is_relevant]
            statistics[query.example_index, 0] = 1
            statistics[query.example_index, 1:] = logsumexp(logits, axis=1) - logsumexp(relevant_logits, axis=1)
        return statistics

    def aggregate(self, means: np.ndarray) -> np.ndarray:
        lowest_loss = means[:, 1:].min(axis=1)
        return lowest_loss / means[:, 0]


def _iter_queries(corpus: Corpus, outputs: np.ndarray) -> Iterator[_ScoredQuery]:
    """Yield each query's scored candidates, given the model's output for each example."""
    if isinstance(corpus, EmbeddingCorpus):
        return _iter_embedder_queries(corpus, outputs)
    return _iter_reranker_queries(corpus, outputs)


def _iter_reranker_queries(corpus: Corpus, scores: np.ndarray) -> Iterator[_ScoredQuery]:
    """Yield a reranker's queries. Each example is one candidate, and those of a query share their `document`."""
    for indices in corpus.examples_by_document:
        is_relevant = corpus.all_targets[indices, 0] > 0
        yield _ScoredQuery(indices[0], scores[indices, 0], is_relevant)


def _iter_embedder_queries(corpus: EmbeddingCorpus, embeddings: np.ndarray) -> Iterator[_ScoredQuery]:
    """Yield an embedder's queries. The candidates of each are all the documents in the corpus."""
    is_document = ~corpus.is_query
    index = build_retrieval_head(torch.tensor(embeddings[is_document]), corpus.similarity)
    for query_index in np.flatnonzero(corpus.is_query).tolist():
        query_embedding = torch.tensor(embeddings[query_index][None])  # (1, hidden_size)
        scores = index.logits(query_embedding)[0].numpy()
        is_relevant = corpus.document_indices[is_document] == corpus.document_indices[query_index]
        yield _ScoredQuery(query_index, scores, is_relevant)
