"""Replay's gradient, put into Adam's momentum alone.

Added to the new task's gradient, it would share that one's clipping, and swell the second moment by which Adam divides.
Either slows the task's learning as a lower rate would.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BOUND = 3.0
"""The most of a weight's replay gradient, in roots of its second moment. A weight that the task barely moves has a
tiny one, and would otherwise be thrown far."""


def has_momentum(optimiser: Any) -> bool:
    """Whether it is PyTorch's Adam or AdamW, whose state is known."""
    adam = type(optimiser) in (torch.optim.Adam, torch.optim.AdamW)
    return adam and all(group["betas"][0] > 0 for group in optimiser.param_groups)


@torch.no_grad()
def into_momentum(optimiser: Any, longest: float, scale: float, pooled: Callable[[Tensor], Tensor] | None) -> None:
    """Take the weights' gradients away, and add them to the momentum as the next step will add its own.

    They are `pooled` over any processes, divided by the loss's `scale`, and clipped to the norm `longest` unless that
    is 0. They are dropped if they have overflowed, and for weights that have not had a step yet.
    """
    taken = []
    for group in optimiser.param_groups:
        for weight in group["params"]:
            gradient, weight.grad, state = weight.grad, None, optimiser.state.get(weight)
            if state and pooled:
                gradient = pooled(torch.zeros_like(weight) if gradient is None else gradient)
            if state and gradient is not None:
                taken.append((gradient, state, *group["betas"]))
    norms = [torch.linalg.vector_norm(each[0], dtype=torch.float32).to(taken[0][0].device) for each in taken]
    steps = float(taken[0][1]["step"]) if taken else 0  # One that overflowed leaves a state, but is not counted.
    if not steps or not (norm := torch.stack(norms).norm() / scale).isfinite():
        return
    factor = 1 / scale / max(float(norm) / longest if longest > 0 else 1, 1)
    for gradient, state, first, second in taken:
        bound, root = _BOUND / (1 - second**steps) ** 0.5, state["exp_avg_sq"].sqrt()
        gradient.mul_(factor / bound).clamp_(max=root).clamp_(min=root.neg_())
        state["exp_avg"].add_(gradient, alpha=bound * (1 - first) / first)
