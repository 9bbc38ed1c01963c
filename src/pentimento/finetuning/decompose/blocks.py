"""Attribute the rise in loss to the model's blocks, by integrated gradients in weight space.

Along the straight line from the base weights to the fine-tuned ones, the rise in loss is the integral of
gradient · update. That product is a sum over tensors. So each block has a share, the shares add up to the whole, and no
order of the blocks has to be chosen.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn

from pentimento.finetuning.data.corpus import BATCH_TOKENS, Corpus
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.models.gradients import compute_blend_gradients
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.onednn import onednn_linear_layers
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import WeightVersions

_N_NODES = 3
"""Gauss-Legendre nodes along the line. Three are exact for a loss that is a polynomial of degree six along it."""

PASSES_PER_CORPUS = _N_NODES + 2
"""One pass for the gradient at each node, and one for the loss at each end of the line."""

_SAMPLE_TOKENS = 2048
"""Backward passes are slow, so only this many tokens of each corpus are used."""

_MIN_SAMPLE_EXAMPLES = 8
"""Where one example has many tokens that only an encoder reads, the sample grows to hold about this many examples."""

_RELATIVE_TOLERANCE = 0.1
"""By how much of the whole change the sum of the shares may miss it."""

_ABSOLUTE_TOLERANCE = 0.002
"""A gap in loss that is allowed on top of that, so that a model that hardly changed passes."""

DOES_NOT_ADD_UP = (
    "The blocks' shares differ from the total change by over a tenth. Either the loss is not smooth between the two "
    "models, or running statistics have changed."
)
"""The reason to give if `shares_add_up` is false."""


def attribute_to_blocks(
    weights: WeightVersions, corpora: Sequence[Corpus], head: LinearHead | None, advance: Callable[[], None]
) -> xr.Dataset:
    """Compute each block's share of the rise in loss, on the first tokens of each corpus.

    Args:
        weights: The model, with its base and fine-tuned weights.
        corpora: The old data.
        head: A head to use in place of the model's own.
        advance: Called `PASSES_PER_CORPUS` times for each corpus.

    Returns:
        `block_damage` (data, block), and `block_total` (data), the measured rise in loss that it should add up to.
    """
    block_names = np.array([_get_block_name(weights, name) for name in weights.changed])
    damage = []
    totals = []
    for corpus_index, corpus in enumerate(corpora):
        sample = corpus.take_tokens(max(_SAMPLE_TOKENS, _MIN_SAMPLE_EXAMPLES * corpus.examples[0].n_encoder_tokens))
        tensor_shares, total = _integrate_gradients(weights, sample, head, f"blocks/{corpus_index}", advance)
        damage.append(pd.Series(tensor_shares).groupby(block_names, sort=False).sum())
        totals.append(total)
    variables = {"block_damage": (("data", "block"), np.array(damage)), "block_total": ("data", totals)}
    return xr.Dataset(variables, {"block": list(damage[0].index)})


def shares_add_up(attribution: xr.Dataset) -> bool:
    """Tell whether the blocks' shares add up to about the whole change, on every data set."""
    total = attribution["block_total"]
    gap = abs(attribution["block_damage"].sum("block") - total)
    return bool((gap <= _RELATIVE_TOLERANCE * abs(total) + _ABSOLUTE_TOLERANCE).all())


def iter_batch_losses(predictor: Predictor, corpus: Corpus, head: LinearHead | None = None) -> Iterator[Tensor]:
    """Yield terms that add up to the mean loss, each from a batch that is small enough for a backward pass."""
    loss_metric = get_metrics(corpus)[-1]
    n_targets = int(corpus.n_targets.sum())
    for batch in corpus.iter_batches(BATCH_TOKENS // 2):
        hidden_states = predictor.hidden_states(batch)
        losses = loss_metric.score(head or predictor.head, hidden_states, batch.targets.to(hidden_states.device))
        yield losses.sum() / n_targets


def _integrate_gradients(
    weights: WeightVersions, corpus: Corpus, head: LinearHead | None, cache_key: str, advance: Callable[[], None]
) -> tuple[np.ndarray, float]:
    """Return each changed tensor's share of the rise in loss, and the whole rise as measured at the line's ends."""

    def compute_loss(fraction: float) -> dict[str, Tensor]:
        weights.load({"after": fraction})
        batch_losses = list(iter_batch_losses(weights.predictor, corpus, head))
        return {"value": torch.stack(batch_losses).double().sum()}

    def compute_gradients(fraction: float) -> dict[str, Tensor]:
        weights.load({"after": fraction})
        return {"value": compute_blend_gradients(weights, iter_batch_losses(weights.predictor, corpus, head))}

    # The rule is for the interval from -1 to 1, and the fraction of the update runs from 0 to 1.
    nodes, node_weights = np.polynomial.legendre.leggauss(_N_NODES)
    fractions = (nodes + 1) / 2
    node_weights = node_weights / 2

    passes = [partial(compute_loss, 0), partial(compute_loss, 1)]
    passes += [partial(compute_gradients, fraction) for fraction in fractions]
    values = []
    for index, run_pass in enumerate(passes):
        with onednn_linear_layers(weights.predictor.model):
            cached = weights.store.cache.get_or_compute(f"{cache_key} {index}", run_pass)
        values.append(cached["value"].numpy().copy())
        advance()

    base_loss, finetuned_loss, *gradients = values  # gradients: (n_nodes, n_changed_tensors)
    return node_weights @ gradients, float(finetuned_loss - base_loss)


def _get_block_name(weights: WeightVersions, tensor_name: str) -> str:
    """Name the part of the model that a tensor belongs to, such as "embeddings", "block 3", "head" or "other"."""
    predictor = weights.predictor
    for block in predictor.blocks:
        if tensor_name.startswith(f"{block}."):
            number = block.rpartition(".")[2]
            if not predictor.model.config.is_encoder_decoder:
                return f"block {number}"
            stack = "encoder" if "encoder" in block else "decoder"
            return f"{stack} block {number}"

    module_name = tensor_name.rpartition(".")[0]
    is_embedding = "embed" in tensor_name or isinstance(predictor.model.get_submodule(module_name), nn.Embedding)
    is_head = any(weights.tensors[tensor_name] is parameter for parameter in predictor.head_layer.parameters())
    if is_head:
        return "embeddings, tied to the head" if is_embedding else "head"
    return "embeddings" if is_embedding else "other"
