"""Put replay's gradient into Adam's momentum alone.

Added to the new task's gradient, it would share that gradient's clipping, and swell the second moment by which Adam
divides. Either slows the task's learning, as a lower learning rate would.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _ReplayGradient(NamedTuple):
    gradient: Tensor
    adam_state: dict[str, Tensor]
    betas: tuple[float, float]


def has_momentum(optimizer: Any) -> bool:
    """Tell whether an optimizer is PyTorch's Adam or AdamW, whose state is known, and uses momentum."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(group["betas"][0] > 0 for group in optimizer.param_groups)


@torch.no_grad()
def move_gradients_to_momentum(
    optimizer: Any,
    max_grad_norm: float,
    bound: float,
    loss_scale: float = 1.0,
    all_reduce: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Take the parameters' gradients away, and add them to the momentum as the next step will add its own.

    They are dropped if they have overflowed, and for parameters that have not had a step yet.

    Args:
        max_grad_norm: The norm to which they are clipped, or 0 for no clipping.
        bound: The largest gradient of a weight, in square roots of its second moment. A weight that the task barely
            moves has a tiny second moment, and would otherwise be thrown far.
        loss_scale: The factor by which mixed precision scaled the loss.
        all_reduce: Averages a gradient over processes.
    """
    taken = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            parameter.grad = None
            adam_state = optimizer.state.get(parameter)
            if not adam_state:
                continue
            if all_reduce:  # Every process must take part, even one that has no gradient here.
                gradient = all_reduce(torch.zeros_like(parameter) if gradient is None else gradient)
            if gradient is not None:
                taken.append(_ReplayGradient(gradient, adam_state, group["betas"]))

    # A step that overflowed leaves a state behind, but is not counted.
    n_steps = float(taken[0].adam_state["step"]) if taken else 0
    if not n_steps:
        return
    device = taken[0].gradient.device
    norms = [torch.linalg.vector_norm(entry.gradient, dtype=torch.float32).to(device) for entry in taken]
    norm = float(torch.stack(norms).norm() / loss_scale)
    if not math.isfinite(norm):
        return
    clipping = max(norm / max_grad_norm, 1) if max_grad_norm > 0 else 1

    for gradient, adam_state, (beta1, beta2) in taken:
        root = adam_state["exp_avg_sq"].sqrt()
        corrected_bound = bound / math.sqrt(1 - beta2**n_steps)  # With Adam's correction of the second moment's bias.
        gradient.mul_(1 / loss_scale / clipping / corrected_bound)
        gradient.clamp_(max=root).clamp_(min=root.neg_())
        # The next step multiplies the momentum by beta1, which leaves (1 − beta1) of this gradient, as of its own.
        adam_state["exp_avg"].add_(gradient, alpha=corrected_bound * (1 - beta1) / beta1)
