"""Faster float32 linear layers on AMD's CPUs.

PyTorch multiplies float32 matrices with MKL, which runs at about half speed there. oneDNN, which PyTorch also
includes, does not. The results agree to within rounding.
"""

from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from pentimento.finetuning.models.hooks import replace_forwards

# For a smaller product, converting the inputs and the outputs costs as much as oneDNN saves.
_MIN_ROWS = 128
_MIN_FEATURES = 256

# oneDNN caches a kernel for each shape, and many of those fragment the heap. So the rows are padded to a multiple.
_ROW_MULTIPLE = 128


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `functional.linear`, with oneDNN where that is faster."""
    is_large = min(weight.shape) >= _MIN_FEATURES and inputs.shape[:-1].numel() >= _MIN_ROWS
    is_float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_large and is_float32 and inputs.is_cpu and _is_mkl_slow():
        return _linear_with_onednn(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def _linear_with_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.flatten(0, -2)
    n_rows = len(rows)
    padded = functional.pad(rows, (0, 0, 0, -n_rows % _ROW_MULTIPLE))
    outputs = functional.linear(padded.to_mkldnn(), weight, bias).to_dense()
    return outputs[:n_rows].unflatten(0, inputs.shape[:-1])


def onednn_linear_layers(model: nn.Module) -> AbstractContextManager[None]:
    """Make a model's linear layers use `linear`. A backward pass must be inside the same `with` block."""
    layers = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)] if _is_mkl_slow() else []
    # A layer that has its own `forward` is offloaded, and that function loads its weight.
    return replace_forwards({layer: partial(_forward, layer) for layer in layers if "forward" not in vars(layer)})


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # Conv1D stores the transpose.
    return linear(inputs, weight, layer.bias)


@cache
def _is_mkl_slow() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # Older versions of PyTorch do not name the CPU.
        return False
    is_amd = torch.cpu.get_capabilities()["cpu_name"].startswith("AMD")
    return is_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
