"""Matrix products in bfloat16, where that is quicker. The weights and the sums stay in float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

from pentimento.finetuning.models.hooks import replace_forwards
from pentimento.finetuning.models.predictor import Predictor, is_offloaded
from pentimento.finetuning.models.sharded import ShardedPredictor

_WIDE = 256
"""Narrower models gain nothing."""
_SHORT = 512
_COPIED = 2**29
"""The most weights that have a copy in bfloat16, which is 1 GB."""


def autocast_bf16(model: Any, wanted: bool = True) -> AbstractContextManager[object]:
    if wanted and _gains(model):
        return torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False)
    return nullcontext()


@contextmanager
def cached_bf16_weights(predictor: Predictor, longest: int) -> Iterator[None]:
    """For many calls that are made `autocast_bf16` on a CPU, on rows of up to so many tokens, with the same weights.

    The weights are cast once.
    """
    model = predictor.model
    with ExitStack() as changes:
        if model.device.type == "cpu" and _gains(model):
            inner = (each for block in predictor.blocks.values() for each in block.modules())
            layers: list[Any] = [each for each in inner if type(each) in (nn.Linear, Conv1D)]
            most = 0 if is_offloaded(model) or isinstance(predictor, ShardedPredictor) else _COPIED
            totals = zip(layers, accumulate(each.weight.numel() for each in layers), strict=True)
            copies = {each: each.weight.detach().bfloat16() for each, total in totals if total <= most}
            changes.enter_context(replace_forwards({each: partial(_cast, each, copies[each]) for each in copies}))
            for name, each in model.named_modules():
                if name.endswith("rotary_emb"):
                    changes.enter_context(each.register_forward_hook(_rounded))
            changes.enter_context(fastest_attention(model, longest))
        yield


@contextmanager
def fastest_attention(model: Any, longest: int) -> Iterator[None]:
    """On a CPU in bfloat16, on rows of up to so many tokens, PyTorch's fused attention is several times slower.

    On a GPU, cuDNN's is compiled anew for each length of row.
    """
    with ExitStack() as changes:
        if model.device.type == "cuda":
            changes.enter_context(
                sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
            )
        if (
            model.device.type == "cpu"
            and _gains(model)
            and longest <= _SHORT
            and model.config._attn_implementation == "sdpa"
        ):
            model.set_attn_implementation("eager")
            changes.callback(model.set_attn_implementation, "sdpa")
        yield


def _cast(layer: Any, copy: Tensor, inputs: Tensor) -> Tensor:
    weight = copy if torch.is_autocast_enabled("cpu") else layer.weight
    return functional.linear(inputs, weight.T if isinstance(layer, Conv1D) else weight, layer.bias)


def _rounded(_module: nn.Module, _args: object, angles: Any) -> Any:
    """As a model in bfloat16 has them. Otherwise every key would be kept in float32, and cast for each new token."""
    cast = torch.is_autocast_enabled("cpu") and isinstance(angles, tuple)
    return tuple(each.bfloat16() for each in angles) if cast else angles


def _gains(model: Any) -> bool:
    """A CPU without instructions for bfloat16 would be several times slower in it."""
    width, device = getattr(model.config.get_text_config(), "hidden_size", 0), model.device.type
    able = torch.cpu._is_avx512_bf16_supported() if device == "cpu" else device == "cuda" and _cuda_is_able()
    return able and width >= _WIDE and model.dtype == torch.float32


def _cuda_is_able() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)
