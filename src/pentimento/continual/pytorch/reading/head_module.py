"""Find how the parameters of a head's module relate to the logits that the model makes of them."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from pentimento.common.pytorch.state import inspection_mode
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.forward import iter_tensors
from pentimento.continual.pytorch.reading.head_analysis import HeadAnalysis
from pentimento.continual.pytorch.reading.heads import HeadArrays, LinearMap, get_precision, tables_agree
from pentimento.continual.runs.head_module import HeadModule


def get_head_arrays(
    head: nn.Module | HeadArrays, analysis: HeadAnalysis, classes: np.ndarray, earlier_module: HeadModule | None = None
) -> dict[str, np.ndarray]:
    """Return what a run stores of a head, by the names of its parts.

    That is the map from features to the model's logits, and a `HeadModule` unless the module's own `weight` and `bias`
    are that map. `earlier_module` says what the model does to the logits, in a phase that did not use the head.
    """
    module = _describe_module(head, analysis)
    weight = analysis.effective_map.weight
    bias = analysis.effective_map.bias
    if earlier_module is not None:
        parameters = module or analysis.module_map
        module = replace(earlier_module, weight=parameters.weight, bias=parameters.bias)
        weight, bias = module.compute_effective_head()
    return {"weight": weight, "bias": bias, "classes": classes} | (module.to_arrays() if module else {})


def _describe_module(head: nn.Module | HeadArrays, analysis: HeadAnalysis) -> HeadModule | None:
    """Describe the head's module, or return None if its `weight` and `bias` give the model's logits as they are.

    A module without such parameters, such as an adapter, is described as the one linear layer that could replace it.
    """
    module_map = analysis.module_map
    ones = np.ones(len(module_map.bias))
    module = HeadModule(
        weight=module_map.weight,
        bias=module_map.bias,
        rows=np.arange(len(module_map.bias)),
        weight_gain=ones,
        bias_gain=ones * module_map.form.biased,
        offset=0 * ones,
        equal_rows=np.array(module_map.form.equal_rows),
    )
    rescaled = _describe_rescaling_module(head, module_map, module) if isinstance(head, nn.Module) else None
    if rescaled is None and not analysis.transform.changes_logits(len(module_map.bias)):
        return None
    module = rescaled or module
    rows, gain, offset = analysis.transform
    return replace(
        module,
        rows=rows,
        weight_gain=gain * module.weight_gain[rows],
        bias_gain=gain * module.bias_gain[rows],
        offset=gain * module.offset[rows] + offset,
    )


def _describe_rescaling_module(
    head: nn.Module, module_map: LinearMap, unscaled_module: HeadModule
) -> HeadModule | None:
    """Describe a module whose `weight` and `bias` are scaled or shifted on the way to its logits."""
    parameters = dict(head.named_parameters(recurse=False))
    weight = parameters.get("weight")
    if weight is None or weight.is_meta or weight.shape != module_map.weight.shape or module_map.form.equal_rows:
        return None
    weight_array = as_array(weight)
    bias = as_array(parameters["bias"]).reshape(-1) if "bias" in parameters else np.zeros(len(weight_array))
    if bias.shape != module_map.bias.shape:
        return None
    precision = 10 * get_precision(weight)
    largest_weight = np.abs(module_map.weight).max()
    if np.allclose(module_map.weight, weight_array, precision, precision * largest_weight) and np.allclose(
        module_map.bias, bias, precision, 1e-4
    ):
        return None

    weight_gain = (module_map.weight * weight_array).sum(1) / (weight_array**2).sum(1).clip(min=1e-30)
    if not tables_agree((weight_gain[:, None] * weight_array).T, module_map.weight.T, precision):
        return None

    def logits_at_zero(bias_value: float) -> np.ndarray:
        changed = {"bias": torch.full_like(parameters["bias"], bias_value)} if "bias" in parameters else {}
        with inspection_mode(head):
            output = torch.func.functional_call(head, changed, (torch.zeros_like(weight[:1]),))
        return as_array(next(iter_tensors(output))).reshape(-1).astype(float)

    offset = logits_at_zero(0.0)
    bias_gain = logits_at_zero(1.0) - offset
    if not np.isfinite(bias_gain).all():  # The module divides by the length of its input.
        return None
    return replace(
        unscaled_module, weight=weight_array, bias=bias, weight_gain=weight_gain, bias_gain=bias_gain, offset=offset
    )
