"""Matrix products in bfloat16, where that is quicker. The weights and the sums stay in float32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_WIDE = 256
"""Narrower models gain nothing."""


def quickly(model: Any, wanted: bool = True) -> AbstractContextManager[object]:
    """A CPU without instructions for bfloat16 would be several times slower in it."""
    width, device = getattr(model.config.get_text_config(), "hidden_size", 0), model.device.type
    able = torch.cpu._is_avx512_bf16_supported() if device == "cpu" else device == "cuda" and _cuda_is_able()
    if wanted and able and width >= _WIDE and model.dtype == torch.float32:
        return torch.autocast(device, torch.bfloat16, cache_enabled=False)
    return nullcontext()


def _cuda_is_able() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)
