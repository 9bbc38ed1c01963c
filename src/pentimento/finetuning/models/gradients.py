"""Computing gradients with little more memory than the model itself needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.hooks import replace_forwards
from pentimento.finetuning.models.predictor import Predictor, is_offloaded
from pentimento.finetuning.models.weights import CHUNK_SIZE, WeightVersions

# Up to this value of n_tokens × n_blocks × hidden_size, the activations take about 2 GB at most, and keeping them is
# faster than recomputing them.
_MAX_KEPT_HIDDEN_VALUES = 2**24


def gradient_checkpointing(predictor: Predictor, batch: Batch | None = None) -> AbstractContextManager[None]:
    """Make each block recompute its activations in the backward pass, unless `batch` is given and is small."""
    if batch is not None and _can_keep_activations(predictor, batch):
        return nullcontext()
    blocks = predictor.blocks.values()
    return replace_forwards({block: partial(checkpoint, block.forward, use_reentrant=False) for block in blocks})


def _can_keep_activations(predictor: Predictor, batch: Batch) -> bool:
    if "input_ids" not in batch.inputs:
        return False  # The number of positions in an image or a sound is not known here.
    if is_offloaded(predictor.model):
        return False  # The activations of an offloaded block would keep all its weights in memory.
    n_tokens = max(batch.inputs["input_ids"].numel(), batch.loss_mask.numel())
    hidden_size = predictor.head_layer.weight.shape[1]
    return n_tokens * len(predictor.blocks) * hidden_size <= _MAX_KEPT_HIDDEN_VALUES


def compute_blend_gradients(weights: WeightVersions, losses: Iterator[Tensor]) -> Tensor:
    """Differentiate the total loss with respect to each changed tensor's interpolation coefficient.

    If a tensor is `base + α · (finetuned − base)`, the derivative in α is `gradient · (finetuned − base)`. That is one
    number, so each tensor's gradient is freed as soon as it has been computed.

    Args:
        weights: The model. The derivatives are taken at the weights that it has loaded.
        losses: The losses to sum. They must be computed lazily, because gradients are enabled only in here.

    Returns:
        A float64 tensor of shape (len(weights.changed),).
    """
    derivatives = torch.zeros(len(weights.changed), dtype=torch.float64)

    def consume_gradient(index: int, parameter: Tensor) -> None:
        gradient = parameter.grad
        assert gradient is not None
        parameter.grad = None
        base, finetuned = weights.read_base_and_finetuned(weights.changed[index])
        chunks = [tensor.ravel().split(CHUNK_SIZE) for tensor in (gradient, base, finetuned)]
        for gradient_chunk, base_chunk, finetuned_chunk in zip(*chunks, strict=True):
            base_chunk = base_chunk.to(gradient.device, torch.float32)
            finetuned_chunk = finetuned_chunk.to(gradient.device, torch.float32)
            derivatives[index] += (gradient_chunk.float() @ (finetuned_chunk - base_chunk)).cpu()

    hooked_parameters = []
    for index, name in enumerate(weights.changed):
        tensor = weights.tensors[name]
        if isinstance(tensor, nn.Parameter):  # Buffers, such as running statistics, have no gradient.
            tensor.requires_grad_(True)
            handle = tensor.register_post_accumulate_grad_hook(partial(consume_gradient, index))
            hooked_parameters.append((tensor, handle))
    try:
        with torch.enable_grad(), gradient_checkpointing(weights.predictor):
            for loss in losses:
                if loss.requires_grad:
                    loss.backward()
    finally:
        for parameter, handle in hooked_parameters:
            handle.remove()
            parameter.requires_grad_(False)
    return derivatives
