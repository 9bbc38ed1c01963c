"""Matrix products in bfloat16, where that is quicker. The weights and the sums stay in float32."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from pentimento.checkpoints.data.corpus import Corpus

_WIDE = 256
"""Narrower models gain nothing."""
_SHORT = 512


def quickly(model: Any, wanted: bool = True) -> AbstractContextManager[object]:
    if wanted and _gains(model):
        return torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False)
    return nullcontext()


@contextmanager
def plain_attention(model: Any, corpora: Iterable[Corpus]) -> Iterator[None]:
    """On a CPU, the gradient of PyTorch's fused attention is slow in bfloat16. On short rows, do without it."""
    own, longest = model.config._attn_implementation, max(len(row.targets) for each in corpora for row in each.examples)
    swaps = own == "sdpa" and model.device.type == "cpu" and longest <= _SHORT and _gains(model)
    if swaps:
        model.set_attn_implementation("eager")
    try:
        yield
    finally:
        if swaps:
            model.set_attn_implementation(own)


def _gains(model: Any) -> bool:
    """A CPU without instructions for bfloat16 would be several times slower in it."""
    width, device = getattr(model.config.get_text_config(), "hidden_size", 0), model.device.type
    able = torch.cpu._is_avx512_bf16_supported() if device == "cpu" else device == "cuda" and _cuda_is_able()
    return able and width >= _WIDE and model.dtype == torch.float32


def _cuda_is_able() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)
