"""Find how the parameters of a head's module relate to the logits that the model makes of them."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from pentimento.common.pytorch.state import observing
from pentimento.continual.pytorch.reading.calling import tensors_in
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.head_check import Reading
from pentimento.continual.pytorch.reading.heads import Linear, Parts, agree, precision_of
from pentimento.continual.runs.head_module import HeadModule


def head_arrays(
    head: nn.Module | Parts, reading: Reading, classes: np.ndarray, earlier: HeadModule | None = None
) -> dict[str, np.ndarray]:
    """Return what a run stores of a head, by the names of its parts.

    That is the map from features to the model's logits, and a `HeadModule` unless the module's own `weight` and `bias`
    are that map. `earlier` says what the model does to the logits, for a phase in which it did not use the head.
    """
    module = _module_of(head, reading)
    weight, bias = reading.linear.weight, reading.linear.bias
    if earlier is not None:
        parameters = module or reading.own
        module = replace(earlier, weight=parameters.weight, bias=parameters.bias)
        weight, bias = module.effective()
    return {"weight": weight, "bias": bias, "classes": classes} | (module.parts() if module else {})


def _module_of(head: nn.Module | Parts, reading: Reading) -> HeadModule | None:
    """Describe the head's module, or return None if its `weight` and `bias` give the model's logits as they are.

    A module without such parameters, such as an adapter, is described as the one linear layer that could replace it.
    """
    own = reading.own
    ones = np.ones(len(own.bias))
    inner = HeadModule(
        weight=own.weight,
        bias=own.bias,
        rows=np.arange(len(own.bias)),
        weight_gain=ones,
        bias_gain=ones * own.form.biased,
        offset=0 * ones,
        equal_rows=np.array(own.form.equal_rows),
    )
    rescaled = _rescaled_inside(head, own, inner) if isinstance(head, nn.Module) else None
    if rescaled is None and not reading.finish.changes(len(own.bias)):
        return None
    inner = rescaled or inner
    rows, gain, offset = reading.finish
    return replace(
        inner,
        rows=rows,
        weight_gain=gain * inner.weight_gain[rows],
        bias_gain=gain * inner.bias_gain[rows],
        offset=gain * inner.offset[rows] + offset,
    )


def _rescaled_inside(head: nn.Module, own: Linear, plain: HeadModule) -> HeadModule | None:
    """Describe a module whose `weight` and `bias` are scaled or shifted on the way to its `own` logits."""
    parameters = dict(head.named_parameters(recurse=False))
    weight = parameters.get("weight")
    if weight is None or weight.is_meta or weight.shape != own.weight.shape or own.form.equal_rows:
        return None
    values = as_array(weight)
    bias = as_array(parameters["bias"]).reshape(-1) if "bias" in parameters else np.zeros(len(values))
    if bias.shape != own.bias.shape:
        return None
    precision = 10 * precision_of(weight)
    size = np.abs(own.weight).max()
    if np.allclose(own.weight, values, precision, precision * size) and np.allclose(own.bias, bias, precision, 1e-4):
        return None

    weight_gain = (own.weight * values).sum(1) / (values**2).sum(1).clip(min=1e-30)
    if not agree((weight_gain[:, None] * values).T, own.weight.T, precision):
        return None

    def logits_at_zero(bias_value: float) -> np.ndarray:
        changed = {"bias": torch.full_like(parameters["bias"], bias_value)} if "bias" in parameters else {}
        with observing(head):
            output = torch.func.functional_call(head, changed, (torch.zeros_like(weight[:1]),))
        return as_array(next(tensors_in(output))).reshape(-1).astype(float)

    offset = logits_at_zero(0.0)
    bias_gain = logits_at_zero(1.0) - offset
    if not np.isfinite(bias_gain).all():  # The module divides by the length of its input.
        return None
    return replace(plain, weight=values, bias=bias, weight_gain=weight_gain, bias_gain=bias_gain, offset=offset)
