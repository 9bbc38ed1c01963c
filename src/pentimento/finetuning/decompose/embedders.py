"""The diagnosis of a sentence embedder. The old index is its head: each stored document is a row.

So `continual` is new queries against the old index, `live` is new queries against a new index, and the maps take a
new query back to the old index, which is left as it is.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pentimento.common import InputError, Notice, stepper
from pentimento.common.results import make_interval_variables
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.options import DataConfig
from pentimento.finetuning.data.retrieval import Queries, texts_corpus
from pentimento.finetuning.decompose.curves import CURVES, Curves
from pentimento.finetuning.decompose.maps import FOLDS, CrossFitted, Moments, fit_maps
from pentimento.finetuning.decompose.summary import new_summary, old_summary
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.metrics.recall import ranks
from pentimento.finetuning.models.embedding import embedded, index_of
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import release_model
from pentimento.finetuning.pair import SIDES, Job

_TOPS = (1, 5, 10)
_OPTIONS = ("continual", "diagnostic", "live")
_METRICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "recall@1": lambda rank: rank < 1,
    "recall@10": lambda rank: rank < 10,
    "MRR": lambda rank: 1 / (rank + 1),
}


class Retrieval(NamedTuple):
    """The vectors of some queries, and of the documents that they search by the model's `similarity`."""

    queries: Tensor
    documents: Tensor
    similarity: str

    @classmethod
    def of(
        cls, model: Callable[[], Any], texts: Sequence[Corpus], longest: int, cache: DiskCache, step: Callable[[], None]
    ) -> "Retrieval":
        """`texts` are the queries and the documents. What is in `cache` already is not embedded again."""

        def embed(corpus: Corpus, places: list[int]) -> Tensors:
            some = [corpus.examples[at].inputs for at in places]
            return {"vectors": embedded(model(), some, longest, queries=corpus is texts[0])}

        found = []
        for corpus in texts:
            parts, plan = [], corpus.plan_batches()
            for at, places in enumerate(plan):
                parts.append(
                    cache.get_or_compute(f"{corpus.name} {at}", partial(embed, corpus, places))["vectors"].clone()
                )
                step()
            found.append(torch.cat(parts)[np.argsort(np.concatenate(plan))].to(model().device))
        if not all(each.isfinite().all() for each in found):
            raise InputError("An embedder gives vectors that are NaN or infinite.")
        return cls(found[0], found[1], model().similarity_fn_name)

    def scores(self, score: Callable[[LinearHead, Tensor, Tensor], Tensor], data: Queries) -> np.ndarray:
        answers = data.answers.to(self.documents.device)
        return score(index_of(self.documents, self.similarity), self.queries, answers).cpu().double().numpy()


def diagnose_embedders(job: Job, tuned: DiskCache) -> tuple[xr.Dataset, list[Notice]]:
    """The variables of the result, and what was noticed. What depends on the fine-tuned model is kept in `tuned`."""
    pair, old, new, data_config, cache, progress = job
    data, measure = cast(list[Queries], [*old, *new]), metrics_for(old[0])[0]
    texts = {side: texts_of(data, pair.preprocessing[side].processor, data_config) for side in SIDES}
    step = stepper(
        progress, sum(len(corpus.plan_batches()) for side in SIDES for both in texts[side] for corpus in both)
    )
    found = []
    for side, kept in zip(SIDES, (cache, tuned), strict=True):
        model = functools.cache(partial(pair.load, side))
        found.append([Retrieval.of(model, both, data_config.longest, kept / side, step) for both in texts[side]])
        release_model(model)
    before, after = found

    searches, moments = zip(*map(searches_of, data[: len(old)], before, after), strict=True)
    _, affine = fit_maps([reduce(add, fold) for fold in zip(*moments, strict=True)])
    curves = [scored(each, measure.score, queries) for each, queries in zip(searches, data, strict=False)]
    ranked = [scored(each, ranks, queries) for each, queries in zip(searches, data, strict=False)]
    gains = (_gain_by_reindexing(each, measure.terms.sign) for each in curves)
    gaps = [queries.mean([gain], data_config.seed).interval()[0] for gain, queries in zip(gains, old, strict=True)]
    result = old_summary(curves, old, measure, data_config.seed).assign(
        top=[*_TOPS],
        recall=(("data", "curve", "top"), [[np.mean(r[:, None] < _TOPS, 0) for r in each.values()] for each in ranked]),
        map_weight=(("old_unit", "new_unit"), affine.matrix.T.cpu().numpy()),
        map_bias=("old_unit", affine.offset.cpu().numpy()),
    )
    result.update(make_interval_variables("reindexing", "data", gaps))
    if new:
        first, second = before[-1], after[-1]
        old_scores, new_scores = (each.scores(measure.score, data[-1]) for each in (first, second))
        result.update(new_summary(old_scores, new_scores, data[-1], measure, data_config.seed))
        on_old_index = (first._replace(queries=each) for each in (second.queries, affine(second.queries)))
        ranked.append(scored(dict(zip(_OPTIONS, (*on_old_index, second), strict=True)), ranks, data[-1]))
    domains = [each.name for each in old] + [f"{each.name} (new)" for each in new]
    result.update(_options(ranked, data, domains, data_config.seed))
    return result.assign_attrs(normalised=int(after[0].similarity == "cosine")), []


def texts_of(data: Sequence[Queries], tokenizer: object, data_config: DataConfig) -> list[tuple[Corpus, Corpus]]:
    """Each one's queries and documents, with names under which to keep their vectors."""
    return [
        (
            texts_corpus(str(2 * at), [query.inputs for query in each.examples], tokenizer, data_config),
            texts_corpus(str(2 * at + 1), each.index, tokenizer, data_config),
        )
        for at, each in enumerate(data)
    ]


def searches_of(data: Queries, before: Retrieval, after: Retrieval) -> tuple[dict[str, Retrieval], list[Moments]]:
    """The search behind each curve, and the moments of each fold: of its queries, and of their documents."""
    if (old := before.queries.shape[1]) != (new := after.queries.shape[1]):
        raise InputError(f"The old vectors have {old} units and the new {new}, so you must re-index.")
    folds, index, moments = torch.from_numpy(data.parts([1] * FOLDS)), before.documents, []
    for asked in (folds == fold for fold in range(FOLDS)):
        answers = data.answers[asked]
        found = answers.unique()
        of_documents = Moments.of(after.documents[found], index[found], index[found])
        moments.append(of_documents + Moments.of(after.queries[asked], before.queries[asked], index[answers]))
    maps = CrossFitted(moments)
    on_old_index = after.queries, maps.rigid(after.queries, folds), maps.affine(after.queries, folds)
    searches = before, after, *(before._replace(queries=queries) for queries in on_old_index)
    return dict(zip(CURVES, searches, strict=True)), moments


def scored(
    searches: dict[str, Retrieval], score: Callable[[LinearHead, Tensor, Tensor], Tensor], data: Queries
) -> Curves:
    return {curve: each.scores(score, data) for curve, each in searches.items()}


def _options(ranked: Sequence[Curves], data: Sequence[Queries], names: list[str], seed: int) -> xr.Dataset:
    """Each way to serve the new model, by each metric on each domain; and what re-indexing gains over it."""
    means, gains = [], []
    for found, queries in zip(ranked, data, strict=True):
        values = np.array([[metric(found[each]) for metric in _METRICS.values()] for each in _OPTIONS], float)
        means.append(values.mean(-1))
        gains.append([queries.mean([*values[-1] - each], seed).interval() for each in values])
    axes = "domain", "option", "metric"
    variables = {"search": (axes, means), **make_interval_variables("reindexing_gain", axes, gains)}
    return xr.Dataset(variables, {"domain": names, "option": [*_OPTIONS], "metric": [*_METRICS]})


def _gain_by_reindexing(curves: Curves, sign: int) -> np.ndarray:
    """Over the better way to keep the old index."""
    return sign * curves["live"] - max(sign * curves["continual"], sign * curves["diagnostic"], key=sum)
