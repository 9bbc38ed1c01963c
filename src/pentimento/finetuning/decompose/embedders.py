"""Diagnose a sentence embedder. The old index plays the part of the head, with a row for each document.

So `continual` is new queries on the old index, and `live` is new queries on a new index. The maps take a new query's
embedding back to the old index, which is left as it is.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pentimento.common import InputError, Notice, stepper
from pentimento.common.results import make_interval_variables
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.options import DataConfig
from pentimento.finetuning.data.retrieval import RetrievalCorpus, make_text_corpus
from pentimento.finetuning.decompose.curves import Curves
from pentimento.finetuning.decompose.maps import N_FOLDS, AffineMap, CrossFittedMaps, Moments, fit_maps, sum_moments
from pentimento.finetuning.decompose.summary import summarise_new_data, summarise_old_data
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.metrics.ranking import compute_ranks
from pentimento.finetuning.models.embedders import build_retrieval_head, embed_texts
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import release_model
from pentimento.finetuning.models.onednn import onednn_linear_layers
from pentimento.finetuning.pair import SIDES, Job

ScoreFunction: TypeAlias = Callable[[LinearHead, Tensor, Tensor], Tensor]
"""Takes an index, the queries' embeddings and each query's relevant document, and gives a number for each query."""

_RECALL_CUTOFFS = (1, 5, 10)
"""The values of k for which recall@k is stored. Reports take the last to be the main score's."""

_SERVING_OPTIONS = ("continual", "diagnostic", "live")
"""The ways to serve the fine-tuned model: on the old index, on the old index through the map, and on a new index."""

_RANK_METRICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "recall@1": lambda rank: rank < 1,
    "recall@10": lambda rank: rank < 10,
    "MRR": lambda rank: 1 / (rank + 1),
}
"""The metrics by which those ways are compared. Each takes the rank of the relevant document, counted from 0."""


class RetrievalTexts(NamedTuple):
    """The texts of one retrieval data set, ready to be embedded in batches."""

    queries: Corpus
    documents: Corpus


@dataclass(frozen=True)
class Retrieval:
    """The embeddings of some queries and of the documents that they search, with the model's similarity function."""

    queries: Tensor  # (n_queries, embedding_size)
    documents: Tensor  # (n_documents, embedding_size)
    similarity: str

    def score(self, score_function: ScoreFunction, dataset: RetrievalCorpus) -> np.ndarray:
        """Search the documents, and score each query."""
        index = build_retrieval_head(self.documents, self.similarity)
        relevant = dataset.document_ids.to(self.documents.device)
        return score_function(index, self.queries, relevant).cpu().double().numpy()


def diagnose_embedders(job: Job, finetuned_cache: DiskCache) -> tuple[xr.Dataset, list[Notice]]:
    """Decompose what fine-tuning lost on the old data, and weigh re-indexing against keeping the old index.

    Args:
        job: The two checkpoints and their data. Its cache holds what depends only on the base model.
        finetuned_cache: Holds what depends on the fine-tuned model.

    Returns:
        The variables of the result, and what to warn of.
    """
    old_datasets = cast(list[RetrievalCorpus], job.old_data)
    datasets = cast(list[RetrievalCorpus], [*job.old_data, *job.new_data])
    metric = get_metrics(job.old_data[0])[0]
    seed = job.data_config.seed
    base, finetuned = _embed_with_both_models(job, datasets, finetuned_cache)

    curves_by_dataset = []
    ranks_by_dataset = []
    moments_by_dataset = []
    for index, dataset in enumerate(old_datasets):
        moments = compute_fold_moments(dataset, base[index], finetuned[index])
        retrievals = build_retrievals(dataset, base[index], finetuned[index], moments)
        curves_by_dataset.append(score_retrievals(retrievals, metric.score, dataset))
        ranks_by_dataset.append(score_retrievals(retrievals, compute_ranks, dataset))
        moments_by_dataset.append(moments)

    # The map that is saved for the user is fitted on all of the old data.
    pooled_folds = [sum_moments(fold) for fold in zip(*moments_by_dataset, strict=True)]
    query_map = fit_maps(pooled_folds).affine

    result = summarise_old_data(curves_by_dataset, old_datasets, metric, seed)
    result.update(_summarise_recall(ranks_by_dataset))
    result.update(_summarise_reindexing(curves_by_dataset, old_datasets, metric, seed))
    result["map_weight"] = (("old_unit", "new_unit"), query_map.matrix.T.cpu().numpy())
    result["map_bias"] = ("old_unit", query_map.offset.cpu().numpy())

    if job.new_data:
        new_dataset = datasets[-1]
        base_scores = base[-1].score(metric.score, new_dataset)
        finetuned_scores = finetuned[-1].score(metric.score, new_dataset)
        result.update(summarise_new_data(base_scores, finetuned_scores, new_dataset, metric, seed))
        ranks_by_dataset.append(_rank_new_data(new_dataset, base[-1], finetuned[-1], query_map))

    domains = [corpus.name for corpus in job.old_data] + [f"{corpus.name} (new)" for corpus in job.new_data]
    result.update(_compare_serving_options(ranks_by_dataset, datasets, domains, seed))
    return result.assign_attrs(normalised=int(finetuned[0].similarity == "cosine")), []


def prepare_texts(
    datasets: Sequence[RetrievalCorpus], tokenizer: object, data_config: DataConfig
) -> list[RetrievalTexts]:
    """Make a corpus of each data set's queries, and one of its documents. They are numbered, to key the cache."""
    prepared = []
    for index, dataset in enumerate(datasets):
        query_texts = [example.inputs for example in dataset.examples]
        queries = make_text_corpus(str(2 * index), query_texts, tokenizer, data_config)
        documents = make_text_corpus(str(2 * index + 1), dataset.index, tokenizer, data_config)
        prepared.append(RetrievalTexts(queries, documents))
    return prepared


def embed_retrieval_texts(
    load_model: Callable[[], Any], texts: RetrievalTexts, max_length: int, cache: DiskCache, advance: Callable[[], None]
) -> Retrieval:
    """Embed the queries and the documents. Batches that are in `cache` are not embedded again.

    Args:
        load_model: Returns the `SentenceTransformer`. It is called many times, so it must cache the model.
        texts: What to embed.
        max_length: The most tokens of a text.
        cache: Where the embeddings of this model are kept.
        advance: Called after each batch.
    """

    def embed_batch(corpus: Corpus, indices: list[int], are_queries: bool) -> Tensors:
        batch_texts = [corpus.examples[index].inputs for index in indices]
        with onednn_linear_layers(load_model()):
            return {"vectors": embed_texts(load_model(), batch_texts, max_length, queries=are_queries)}

    def embed_corpus(corpus: Corpus, *, are_queries: bool) -> Tensor:
        batches = corpus.plan_batches()
        embeddings = []
        for number, indices in enumerate(batches):
            compute = partial(embed_batch, corpus, indices, are_queries)
            embeddings.append(cache.get_or_compute(f"{corpus.name} {number}", compute)["vectors"].clone())
            advance()
        original_order = np.argsort(np.concatenate(batches))  # Batches are sorted by length.
        return torch.cat(embeddings)[original_order].to(load_model().device)

    queries = embed_corpus(texts.queries, are_queries=True)
    documents = embed_corpus(texts.documents, are_queries=False)
    if not (queries.isfinite().all() and documents.isfinite().all()):
        raise InputError("An embedder gives vectors that are NaN or infinite.")
    return Retrieval(queries, documents, load_model().similarity_fn_name)


def compute_fold_moments(dataset: RetrievalCorpus, base: Retrieval, finetuned: Retrieval) -> list[Moments]:
    """Compute the moments of each fold, over both its queries and their relevant documents."""
    base_size = base.queries.shape[1]
    finetuned_size = finetuned.queries.shape[1]
    if base_size != finetuned_size:
        raise InputError(f"The embedding size changed from {base_size} to {finetuned_size}, so you must re-index.")

    fold_ids = _assign_folds(dataset)
    old_index = base.documents
    moments = []
    for fold in range(N_FOLDS):
        in_fold = fold_ids == fold
        relevant = dataset.document_ids[in_fold]
        document_ids = relevant.unique()
        # A document's row of the head is its own embedding in the old index.
        of_documents = Moments.from_hidden_states(
            finetuned.documents[document_ids], old_index[document_ids], old_index[document_ids]
        )
        of_queries = Moments.from_hidden_states(finetuned.queries[in_fold], base.queries[in_fold], old_index[relevant])
        moments.append(of_documents + of_queries)
    return moments


def build_retrievals(
    dataset: RetrievalCorpus, base: Retrieval, finetuned: Retrieval, fold_moments: Sequence[Moments]
) -> dict[str, Retrieval]:
    """Pair queries with an index for each curve."""
    fold_ids = _assign_folds(dataset)
    maps = CrossFittedMaps(fold_moments)
    return {
        "before": base,
        "live": finetuned,
        "continual": replace(base, queries=finetuned.queries),
        "procrustes": replace(base, queries=maps.apply_rigid(finetuned.queries, fold_ids)),
        "diagnostic": replace(base, queries=maps.apply_affine(finetuned.queries, fold_ids)),
    }


def score_retrievals(
    retrievals: Mapping[str, Retrieval], score_function: ScoreFunction, dataset: RetrievalCorpus
) -> Curves:
    """Score each query under each curve."""
    return {curve: retrieval.score(score_function, dataset) for curve, retrieval in retrievals.items()}


def _assign_folds(dataset: RetrievalCorpus) -> Tensor:
    return torch.from_numpy(dataset.assign_splits([1] * N_FOLDS))


def _embed_with_both_models(
    job: Job, datasets: Sequence[RetrievalCorpus], finetuned_cache: DiskCache
) -> tuple[list[Retrieval], list[Retrieval]]:
    """Embed every data set with the base model, and then with the fine-tuned one."""
    texts_by_side = {}
    n_batches = 0
    for side in SIDES:
        texts_by_side[side] = prepare_texts(datasets, job.pair.preprocessing[side].processor, job.data_config)
        for texts in texts_by_side[side]:
            n_batches += len(texts.queries.plan_batches()) + len(texts.documents.plan_batches())
    advance = stepper(job.progress, n_batches)

    def embed_all(side: str, cache: DiskCache) -> list[Retrieval]:
        load_model = functools.cache(partial(job.pair.load_model, side))
        max_length = job.data_config.max_length
        retrievals = [
            embed_retrieval_texts(load_model, texts, max_length, cache / side, advance) for texts in texts_by_side[side]
        ]
        release_model(load_model)
        return retrievals

    base = embed_all("before", job.cache)
    finetuned = embed_all("after", finetuned_cache)
    return base, finetuned


def _rank_new_data(dataset: RetrievalCorpus, base: Retrieval, finetuned: Retrieval, query_map: AffineMap) -> Curves:
    """Rank the new data's documents under each serving option. The map has seen none of this data."""
    retrievals = {
        "continual": replace(base, queries=finetuned.queries),
        "diagnostic": replace(base, queries=query_map(finetuned.queries)),
        "live": finetuned,
    }
    return score_retrievals(retrievals, compute_ranks, dataset)


def _summarise_recall(ranks_by_dataset: Sequence[Curves]) -> xr.Dataset:
    """Compute recall@k for each old data set, curve and cutoff."""
    recall = []
    for ranks_by_curve in ranks_by_dataset:
        recall.append([np.mean(rank[:, None] < _RECALL_CUTOFFS, axis=0) for rank in ranks_by_curve.values()])
    return xr.Dataset({"recall": (("data", "curve", "top"), recall)}, {"top": list(_RECALL_CUTOFFS)})


def _summarise_reindexing(
    curves_by_dataset: Sequence[Curves], datasets: Sequence[RetrievalCorpus], metric: Metric, seed: int
) -> xr.Dataset:
    """Compute the interval of what a new index gains on each old data set, over the better way to keep the old one."""
    sign = metric.terms.sign
    intervals = []
    for curves, dataset in zip(curves_by_dataset, datasets, strict=True):
        best_on_old_index = max(sign * curves["continual"], sign * curves["diagnostic"], key=sum)
        gains = sign * curves["live"] - best_on_old_index
        intervals.append(dataset.estimate_mean([gains], seed).interval()[0])
    return xr.Dataset(make_interval_variables("reindexing", "data", intervals))


def _compare_serving_options(
    ranks_by_dataset: Sequence[Curves], datasets: Sequence[RetrievalCorpus], domains: list[str], seed: int
) -> xr.Dataset:
    """Score each serving option by each metric on each domain, with the interval of what a new index gains over it."""
    means = []
    gain_intervals = []
    for ranks_by_curve, dataset in zip(ranks_by_dataset, datasets, strict=True):
        # scores: (n_options, n_metrics, n_queries)
        scores = np.array([_apply_rank_metrics(ranks_by_curve[option]) for option in _SERVING_OPTIONS], float)
        gains = scores[_SERVING_OPTIONS.index("live")] - scores
        means.append(scores.mean(-1))
        gain_intervals.append([dataset.estimate_mean(list(option_gains), seed).interval() for option_gains in gains])

    dims = ("domain", "option", "metric")
    variables = {"search": (dims, means), **make_interval_variables("reindexing_gain", dims, gain_intervals)}
    return xr.Dataset(variables, {"domain": domains, "option": list(_SERVING_OPTIONS), "metric": list(_RANK_METRICS)})


def _apply_rank_metrics(query_ranks: np.ndarray) -> list[np.ndarray]:
    return [rank_metric(query_ranks) for rank_metric in _RANK_METRICS.values()]
