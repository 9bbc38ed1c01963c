"""In which blocks the damage is done.

Along the straight line from the old weights to the new, the rise in loss is the integral of gradient · update. That
integral is a sum over tensors, so each block has a share, the shares add up to the whole, and no order is chosen.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn

from pentimento.finetuning.cache import Tensors
from pentimento.finetuning.data.corpus import BATCH_TOKENS, Corpus
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.models.gradients import share_gradients
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import Blend, WeightVersions

NODES = 3
"""Gauss-Legendre nodes along the line. They are exact for a loss that is a polynomial of degree six along it."""
STEPS = NODES + 2
_TOKENS, _EXAMPLES = 2048, 8
DOES_NOT_ADD_UP = (
    "The blocks' shares miss the whole change by over a tenth, since the loss is not smooth between the two models, "
    "or running statistics changed."
)


def by_block(
    weights: WeightVersions, corpora: Sequence[Corpus], head: LinearHead | None, step: Callable[[], None]
) -> xr.Dataset:
    """`block_damage` on the first tokens of each corpus, and `block_total`, the rise in loss that is their sum.

    `head` stands in for the model's own. It takes `STEPS` steps for each corpus.
    """
    nodes, sizes = np.polynomial.legendre.leggauss(NODES)
    points = [(_loss, 0), (_loss, 1), *((_gradient, share) for share in (nodes + 1) / 2)]
    places = np.array([_place(weights, name) for name in weights.changed])
    damage, totals = [], []
    for number, corpus in enumerate(
        each.take_tokens(max(_TOKENS, _EXAMPLES * each.examples[0].extra)) for each in corpora
    ):
        found = []
        for at, (quantity, share) in enumerate(points):
            measure = partial(quantity, weights, {"after": share}, corpus, head)
            found.append(weights.store.cache.get_or_compute(f"blocks/{number} {at}", measure)["value"].numpy().copy())
            step()
        start, end, *gradients = found
        damage.append(pd.Series(sizes / 2 @ gradients).groupby(places, sort=False).sum())
        totals.append(float(end - start))
    variables = {"block_damage": (("data", "block"), np.array(damage)), "block_total": ("data", totals)}
    return xr.Dataset(variables, {"block": [*damage[0].index]})


def adds_up(damage: xr.Dataset) -> bool:
    """Tell whether the blocks' shares are within a tenth of the whole change, on every data set."""
    gap = abs(damage["block_damage"].sum("block") - damage["block_total"])
    return bool((gap <= 0.1 * abs(damage["block_total"]) + 0.002).all())


def _place(weights: WeightVersions, name: str) -> str:
    """Where a tensor sits: "embeddings", "block 3", "head", or "other"."""
    predictor = weights.predictor
    for block in predictor.blocks:
        if name.startswith(f"{block}."):
            stack = ("decoder ", "encoder ")["encoder" in block] * predictor.model.config.is_encoder_decoder
            return f"{stack}block {block.rpartition('.')[2]}"
    embeds = "embed" in name or isinstance(predictor.model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
    if any(weights.tensors[name] is each for each in predictor.layer.parameters()):
        return "embeddings, tied to the head" if embeds else "head"
    return "embeddings" if embeds else "other"


def _loss(weights: WeightVersions, blend: Blend, corpus: Corpus, head: LinearHead | None) -> Tensors:
    weights.load(blend)
    return {"value": torch.stack([*mean_in_parts(weights.predictor, corpus, head)]).double().sum()}


def _gradient(weights: WeightVersions, blend: Blend, corpus: Corpus, head: LinearHead | None) -> Tensors:
    weights.load(blend)
    return {"value": share_gradients(weights, mean_in_parts(weights.predictor, corpus, head))}


def mean_in_parts(predictor: Predictor, corpus: Corpus, head: LinearHead | None = None) -> Iterator[Tensor]:
    """Terms that add up to the mean loss, each from a batch that is small enough to take a gradient through."""
    for batch in corpus.batches(BATCH_TOKENS // 2):
        states = predictor.hidden_states(batch)
        losses = metrics_for(corpus)[-1].score(head or predictor.head, states, batch.targets.to(states.device))
        yield losses.sum() / int(corpus.n_targets.sum())
