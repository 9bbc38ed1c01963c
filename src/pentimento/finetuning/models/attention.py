"""Eager attention for grouped queries, which does not copy the keys and values for each query head.

On a CPU in bfloat16 those copies take most of the time that attention needs to generate a token.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

_NAME = "pentimento_grouped"
# The families whose attention is known to be the plain formula, with no cap, sinks or bias.
_PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def choose_eager_attention(config: Any) -> str:
    """Return the name of the fastest eager implementation that computes this model's attention."""
    return _NAME if config.model_type in _PLAIN_FAMILIES else "eager"


def grouped_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute attention, with the query heads that share a key head stacked as more rows of one product."""
    batch_size, n_heads, n_queries, head_size = query.shape
    n_key_heads, n_keys = key.shape[1:3]

    stacked_queries = (query * scaling).reshape(batch_size, n_key_heads, -1, head_size)
    scores = (stacked_queries @ key.transpose(2, 3)).view(batch_size, n_heads, n_queries, n_keys)
    if attention_mask is not None:
        # Adding tensors of two types is slow. The clamp keeps the mask finite, or a padded row would become NaN.
        lowest = torch.finfo(scores.dtype).min / 2
        scores = scores + attention_mask[..., :n_keys].clamp(min=lowest).to(scores.dtype)
    weights = scores.softmax(-1).to(query.dtype)  # It sums in float32 for any type.
    weights = nn.functional.dropout(weights, dropout, module.training)

    output = weights.view(batch_size, n_key_heads, -1, n_keys) @ value
    return output.view(batch_size, n_heads, n_queries, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, grouped_attention)
AttentionMaskInterface.register(_NAME, eager_mask)
