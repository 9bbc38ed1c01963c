"""Finding the linear map behind a model's logits, when some of them are masked or padded."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn

from pentimento.common.pytorch.state import observing


def masked_head(
    model: nn.Module, classifier: nn.Module, run: Callable[[], object]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The `(weight, bias)` that give the logits of `run()` from the input of `classifier`; None if none do.

    They are those of its last `nn.Linear` to run. A logit that is then overwritten by a constant gets a row
    of zeros and that constant as its bias. Avalanche sets inactive logits to −1000, and pads narrow heads
    with zeros, which can win the argmax and so count in its accuracy.
    """
    calls: list[tuple[nn.Module, torch.Tensor]] = []
    with ExitStack() as stack, observing(model):
        for module in classifier.modules():
            if module is classifier or isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_pre_hook(lambda m, given: calls.append((m, given[0]))))
        logits = run()
        if not calls or not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            return None
        features, linear = calls[0][1], calls[-1][0]
        if not isinstance(linear, nn.Linear) or features.shape[1:] != (linear.in_features,):
            return None
        rows = min(linear.out_features, logits.shape[1])
        weight, bias = (logits.new_zeros(logits.shape[1], linear.in_features), logits.new_zeros(logits.shape[1]))
        weight[:rows] = linear.weight[:rows]
        if linear.bias is not None:
            bias[:rows] = linear.bias[:rows]
        masked = (logits == logits[0]).all(0) & ~_close(features @ weight.T + bias, logits).all(0)
        weight[masked], bias[masked] = 0, logits[0, masked]
        rebuilt = features @ weight.T + bias
        agree = _close(rebuilt.log_softmax(1), logits.log_softmax(1)).all() and not masked.all()
    return (weight, bias) if agree else None


def _close(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return torch.isclose(one, other, rtol=1e-3, atol=1e-3)
