"""Mixed precision: matrix products in bfloat16 where that is faster, while weights and sums stay in float32."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

from pentimento.finetuning.models.attention import choose_eager_attention
from pentimento.finetuning.models.fsdp import ShardedPredictor
from pentimento.finetuning.models.hooks import replace_forwards
from pentimento.finetuning.models.predictor import Predictor, is_offloaded

# Narrower models are no faster in bfloat16.
_MIN_HIDDEN_SIZE = 256

# On a CPU in bfloat16, PyTorch's fused attention is several times slower than eager attention up to this length.
_MAX_EAGER_ATTENTION_LENGTH = 512

# At most this many weights get a bfloat16 copy, which takes 1 GB.
_MAX_CACHED_WEIGHTS = 2**29

# All backends but cuDNN's, which is compiled again for each sequence length.
_CUDA_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def autocast_bf16(model: Any, wanted: bool = True) -> AbstractContextManager[object]:
    """Autocast to bfloat16 if that makes this model faster on its device. The second argument can turn it off."""
    if wanted and _is_bf16_faster(model):
        return torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False)
    return nullcontext()


@contextmanager
def cached_bf16_weights(predictor: Predictor, max_length: int, block_names: Sequence[str] = ()) -> Iterator[None]:
    """Speed up many forward passes under `autocast_bf16` on a CPU, by casting the weights only once.

    Args:
        predictor: The model. Its weights must not change inside the `with` block.
        max_length: The length in tokens of the longest sequence that it will be given.
        block_names: The blocks that will run, if not all of them will.
    """
    model = predictor.model
    with ExitStack() as stack:
        if model.device.type == "cpu" and _is_bf16_faster(model):
            stack.enter_context(replace_forwards(_make_bf16_forwards(predictor, block_names or predictor.blocks)))
            for name, module in model.named_modules():
                if name.endswith("rotary_emb"):
                    stack.enter_context(module.register_forward_hook(_cast_rotary_embeddings))
            stack.enter_context(fastest_attention(model, max_length))
        yield


@contextmanager
def fastest_attention(model: Any, max_length: int) -> Iterator[None]:
    """Select the fastest attention implementation for the model's device and sequences of up to `max_length` tokens."""
    with ExitStack() as stack:
        if model.device.type == "cuda":
            stack.enter_context(sdpa_kernel(_CUDA_ATTENTION_BACKENDS))
        elif model.device.type == "cpu" and _is_bf16_faster(model):
            is_short = max_length <= _MAX_EAGER_ATTENTION_LENGTH
            if is_short and model.config._attn_implementation == "sdpa":
                model.set_attn_implementation(choose_eager_attention(model.config))
                stack.callback(model.set_attn_implementation, "sdpa")
        yield


def _make_bf16_forwards(predictor: Predictor, block_names: Iterable[str]) -> dict[nn.Module, Callable[..., Tensor]]:
    """Make forward functions that hold a bfloat16 weight, for as many of the blocks' linear layers as memory allows."""
    if is_offloaded(predictor.model) or isinstance(predictor, ShardedPredictor):
        return {}  # Their weights are in memory only while a layer runs.

    linear_layers: list[Any] = []
    for name in block_names:
        linear_layers.extend(
            module for module in predictor.blocks[name].modules() if type(module) in (nn.Linear, Conv1D)
        )

    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    n_weights = 0
    for layer in linear_layers:
        n_weights += layer.weight.numel()
        if n_weights > _MAX_CACHED_WEIGHTS:
            break
        bf16_weight = layer.weight.detach().bfloat16()
        forwards[layer] = partial(_forward_with_bf16_weight, layer, bf16_weight)
    return forwards


def _forward_with_bf16_weight(layer: Any, bf16_weight: Tensor, inputs: Tensor) -> Tensor:
    """Run a linear layer with its bfloat16 weight under autocast, and with its own weight otherwise."""
    weight = bf16_weight if torch.is_autocast_enabled("cpu") else layer.weight
    if isinstance(layer, Conv1D):
        weight = weight.T  # Conv1D stores (in_features, out_features).
    return functional.linear(inputs, weight, layer.bias)


def _cast_rotary_embeddings(_module: nn.Module, _args: object, cos_and_sin: Any) -> Any:
    """Cast rotary embeddings to bfloat16 under autocast, as a model that is loaded in bfloat16 has them.

    Otherwise the key cache would be in float32, and all of it would be cast again for each generated token.
    """
    if torch.is_autocast_enabled("cpu") and isinstance(cos_and_sin, tuple):
        return tuple(tensor.bfloat16() for tensor in cos_and_sin)
    return cos_and_sin


def _is_bf16_faster(model: Any) -> bool:
    """Return whether autocasting to bfloat16 makes this model faster."""
    hidden_size = getattr(model.config.get_text_config(), "hidden_size", 0)
    return _has_native_bf16(model.device) and hidden_size >= _MIN_HIDDEN_SIZE and model.dtype == torch.float32


def _has_native_bf16(device: torch.device) -> bool:
    """Return whether a device has bfloat16 instructions. A CPU that emulates them is several times slower."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return False
