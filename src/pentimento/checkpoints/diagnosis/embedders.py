"""The diagnosis of a sentence embedder. The old index is its head: each stored document is a row.

So `continual` is new queries against the old index, `live` is new queries against a new index, and the maps take a
new query back to the old index, which is left as it is.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import add
from typing import NamedTuple, cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pentimento.checkpoints.data.corpus import Batch, Corpus
from pentimento.checkpoints.data.retrieval import Queries, texts_corpus
from pentimento.checkpoints.diagnosis.curves import CURVES, Curves
from pentimento.checkpoints.diagnosis.maps import FOLDS, CrossFitted, Moments, fit_maps
from pentimento.checkpoints.diagnosis.summary import new_summary, old_summary
from pentimento.checkpoints.measures.recall import ranks
from pentimento.checkpoints.models.embedding import Embedding
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.loading import release
from pentimento.checkpoints.pair import SIDES, Job, Pair
from pentimento.checkpoints.work import Tensors, Work
from pentimento.core import Code, InputError, Notice, notice, stepper

_TOPS = (1, 5, 10)


class Retrieval(NamedTuple):
    """The vectors of some queries, and of the documents that they search."""

    queries: Tensor
    documents: Tensor

    def scores(self, score: Callable[[LinearHead, Tensor, Tensor], Tensor], data: Queries) -> np.ndarray:
        answers = data.answers.to(self.documents.device)
        return score(LinearHead(self.documents, None), self.queries, answers).cpu().double().numpy()


def diagnose_embedders(job: Job) -> tuple[xr.Dataset, list[Notice]]:
    """The variables of the result, and what was noticed."""
    pair, old, new, how, work, progress = job
    data, measure = cast(list[Queries], [*old, *new]), pair.kind.measures[0]
    described = {side: Embedding.described_by(getattr(pair, side)) for side in SIDES}
    either = described["before"] or described["after"]
    embeddings = {side: each or either or Embedding() for side, each in described.items()}
    texts = {side: _texts(data, embeddings[side], pair.takes[side].processor, how.context) for side in SIDES}
    step = stepper(progress, sum(len(corpus.plan()) for each in texts.values() for corpus in each))
    before, after = (_embedded(pair, side, embeddings[side], texts[side], work / side, step) for side in SIDES)

    curves, recalls, gaps, moments = [], [], [], []
    for queries, first, second in zip(data[: len(old)], before, after, strict=False):
        searches, by_fold = _searches(queries, first, second)
        curves.append({curve: each.scores(measure.score, queries) for curve, each in searches.items()})
        recalls.append([np.mean(each.scores(ranks, queries)[:, None] < _TOPS, 0) for each in searches.values()])
        gaps.append(queries.mean([_gain_by_reindexing(curves[-1], measure.terms.sign)], how.seed).interval()[0])
        moments.append(by_fold)
    _, affine = fit_maps([reduce(add, fold) for fold in zip(*moments, strict=True)])
    result = old_summary(curves, old, measure, how.seed).assign(
        top=[*_TOPS],
        recall=(("data", "curve", "top"), recalls),
        reindexing_interval=(("data", "bound"), gaps),
        map_weight=(("old_unit", "new_unit"), affine.matrix.T.cpu().numpy()),
        map_bias=("old_unit", affine.offset.cpu().numpy()),
    )
    if new:
        first_scores, second_scores = (side[-1].scores(measure.score, data[-1]) for side in (before, after))
        result.update(new_summary(first_scores, second_scores, data[-1], measure, how.seed))
    notices = [] if either else [notice(Code.POOLING_ASSUMED)]
    return result.assign_attrs(normalised=int(embeddings["after"].normalised)), notices


def _texts(data: Sequence[Queries], embedding: Embedding, tokenizer: object, context: int) -> list[Corpus]:
    """Queries and documents in turn."""
    found, context = [], min(context, embedding.longest or context)
    for each in data:
        queries = [query.inputs for query in each.examples]
        for texts, prompt in zip((queries, each.index), embedding.prompts, strict=True):
            found.append(texts_corpus(texts, prompt, tokenizer, context))
    return found


def _embedded(
    pair: Pair, side: str, embedding: Embedding, texts: list[Corpus], work: Work, step: Callable[[], None]
) -> list[Retrieval]:
    model = cache(partial(pair.load, side))

    def embed(batch: Batch) -> Tensors:
        return {"vectors": embedding.vectors(model(), batch)}

    found = []
    for number, corpus in enumerate(texts):
        parts, plan = [], corpus.plan()
        for at, places in enumerate(plan):
            parts.append(work.once(f"{number} {at}", partial(embed, corpus.batch(places)))["vectors"].clone())
            step()
        found.append(torch.cat(parts)[np.argsort(np.concatenate(plan))].to(pair.device))
    if not all(each.isfinite().all() for each in found):
        raise InputError(f"{getattr(pair, side).name} gives vectors that are NaN or infinite.")
    release(model)
    return list(map(Retrieval, found[::2], found[1::2]))


def _searches(data: Queries, before: Retrieval, after: Retrieval) -> tuple[dict[str, Retrieval], list[Moments]]:
    """The search behind each curve, and the moments of each fold: of its queries, and of their documents."""
    folds, index, moments = torch.from_numpy(data.parts([1] * FOLDS)), before.documents, []
    for asked in (folds == fold for fold in range(FOLDS)):
        answers = data.answers[asked]
        found = answers.unique()
        of_documents = Moments.of(after.documents[found], index[found], index[found])
        moments.append(of_documents + Moments.of(after.queries[asked], before.queries[asked], index[answers]))
    maps = CrossFitted(moments)
    on_old_index = after.queries, maps.rigid(after.queries, folds), maps.affine(after.queries, folds)
    searches = before, after, *(Retrieval(queries, index) for queries in on_old_index)
    return dict(zip(CURVES, searches, strict=True)), moments


def _gain_by_reindexing(curves: Curves, sign: int) -> np.ndarray:
    """Over the better way to keep the old index."""
    return sign * curves["live"] - max(sign * curves["continual"], sign * curves["diagnostic"], key=sum)
