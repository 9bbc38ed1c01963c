"""Gradients that need little more memory than the model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.hooks import replace_forwards
from pentimento.finetuning.models.predictor import Predictor, is_offloaded
from pentimento.finetuning.models.store import PIECE
from pentimento.finetuning.models.weights import WeightVersions

_HELD = 2**23
"""Up to so many units in all the blocks' states, which is about 1 GB of activations, those are kept."""


def gradient_checkpointing(predictor: Predictor, batch: Batch | None = None) -> AbstractContextManager[None]:
    """Have each block work out its activations again when its gradient is taken, unless `batch` is small.

    The activations of an offloaded block would hold all its weights.
    """
    blocks, units = [*predictor.blocks.values()], predictor.layer.weight.shape[1]
    if batch is not None and "input_ids" in batch.inputs and not is_offloaded(predictor.model):
        tokens = max(batch.inputs["input_ids"].numel(), batch.scored.numel())
        blocks = blocks if tokens * len(blocks) * units > _HELD else []
    return replace_forwards({each: partial(checkpoint, each.forward, use_reentrant=False) for each in blocks})


def share_gradients(weights: WeightVersions, losses: Iterator[Tensor]) -> Tensor:
    """For each changed tensor, the derivative of the sum of `losses` in its share of the update, as loaded.

    It is gradient · (after − before), so each tensor's gradient is dropped as soon as it is known.
    """
    found = torch.zeros(len(weights.changed), dtype=torch.float64)

    def use(at: int, tensor: Tensor) -> None:
        assert tensor.grad is not None
        whole, tensor.grad = tensor.grad, None
        stored = weights.ends(weights.changed[at])
        for pieces in zip(*(each.ravel().split(PIECE) for each in (whole, *stored)), strict=True):
            gradient, old, new = (each.to(whole.device, torch.float32) for each in pieces)
            found[at] += (gradient @ (new - old)).cpu()

    changed = enumerate(weights.tensors[name] for name in weights.changed)
    trained = {at: each.requires_grad_() for at, each in changed if isinstance(each, nn.Parameter)}
    handles = [each.register_post_accumulate_grad_hook(partial(use, at)) for at, each in trained.items()]
    try:
        with torch.enable_grad(), gradient_checkpointing(weights.predictor):
            for loss in losses:
                if loss.requires_grad:
                    loss.backward()
    finally:
        for tensor, handle in zip(trained.values(), handles, strict=True):
            handle.remove()
            tensor.requires_grad_(False)
    return found
