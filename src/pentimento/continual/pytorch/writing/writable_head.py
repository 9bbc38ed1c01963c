"""Write new weights into a head of any kind, and read them back from the model to see that it has them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from pentimento.common import InputError
from pentimento.common.linear import HeadForm, Readout, normalise_rows
from pentimento.common.objectives.base import Objective
from pentimento.common.saved_heads import reshape_for_saving
from pentimento.continual.pytorch.reading.features import FeatureExtractor
from pentimento.continual.pytorch.reading.forward import Forward, Inputs
from pentimento.continual.pytorch.reading.head_analysis import HeadAnalysis, analyze_head
from pentimento.continual.pytorch.reading.heads import LinearMap, get_precision, tables_agree
from pentimento.continual.pytorch.reading.outputs import LogitTransform
from pentimento.continual.runs.head_module import MIN_GAIN

ParameterCopies = list[tuple[torch.Tensor, torch.Tensor]]

# A write adds a difference, so weights far smaller than the old ones are at first lost in its rounding.
_MAX_WRITE_ATTEMPTS = 3


@dataclass
class WritableHead:
    """A task's head, once it is known to read the extractor's one layer and to take new weights.

    `transform` is what the model did to its logits when `from_module` tested it, and `classes` has each row's class.
    """

    extractor: FeatureExtractor
    module: nn.Module
    objective: Objective
    forward: Forward | None
    task: str
    form: HeadForm
    transform: LogitTransform
    classes: np.ndarray

    @classmethod
    def from_module(
        cls,
        extractor: FeatureExtractor,
        module: nn.Module,
        objective: Objective,
        forward: Forward | None,
        task: str,
        batch: Inputs,
        targets: np.ndarray,
        named_classes: np.ndarray | None,
        try_other_pools: bool = False,
    ) -> "WritableHead":
        """Test a module on `batch`. Refuse one that cannot be written to, or whose rows do not cover the `targets`."""
        try:
            analysis = analyze_head(extractor, module, objective, batch, forward, try_other_pools)
        except InputError as error:
            layer = extractor.layers[0]
            raise InputError(f"The head of task '{task}' does not read layer '{layer}'. {error}") from None
        analysis.raise_if_unverified(task, extractor.layers)
        if analysis.pool:
            extractor.pools.update(dict.fromkeys(extractor.layers, analysis.pool))

        module_map = analysis.module_map
        _, gain, offset = analysis.transform
        is_shifted = np.abs(offset) > 1e-3 * np.abs(gain)
        is_unmasked = np.abs(gain) > MIN_GAIN
        if not module_map.form.biased and (is_shifted & is_unmasked).any():
            raise InputError(f"The model shifts the logits of task '{task}', so repair needs its head to have a bias.")
        classes = analysis.resolve_classes(task, named_classes, objective, targets)
        head = cls(extractor, module, objective, forward, task, module_map.form, analysis.transform, classes)

        # Rows that are rolled by one unit are as long as they were, so every form of head can hold them.
        trial_map = module_map._replace(weight=np.roll(module_map.weight, 1, axis=1))
        original_parameters = copy_parameters(module)
        try:
            is_writable = head._write_and_verify(trial_map, batch)
        finally:
            restore_parameters(module, original_parameters)
        if not is_writable:
            raise InputError(
                f"The head of task '{task}' does not keep the weights that are written to it, so repair cannot "
                "update it. It may be offloaded, quantised, or constrained in a way that Pentimento does not know."
            )
        return head

    def read(self, batch: Inputs) -> Readout:
        """Read the head as it is now, with `transform` applied to it."""
        linear_map = HeadAnalysis(self._read_module_map(batch), self.transform).effective_map
        n_rows = len(linear_map.bias)
        if self.objective.count_labels(n_rows) != len(self.classes):
            raise InputError(f"The head of task '{self.task}' had {len(self.classes)} rows, and has {n_rows}.")
        return Readout.from_head(linear_map.weight, linear_map.bias, self.classes)

    def write(self, new_head: Readout, batch: Inputs) -> None:
        """Make the model predict as `new_head` does. If the module cannot hold that precisely, it is left as it was."""
        module_map = self._read_module_map(batch)
        n_units = new_head.weight.shape[1]
        if n_units != module_map.weight.shape[1]:
            raise InputError(
                f"An old head takes {module_map.weight.shape[1]} features, but the layer now has {n_units}."
            )
        columns, gain, offset = self.transform
        new_head = reshape_for_saving(
            new_head.reorder_classes(self.classes), n_units, single_logit=len(columns) < len(self.classes)
        )

        # Invert the transform. The rows that the model masks or does not use stay as they are.
        is_unmasked = np.abs(gain) > MIN_GAIN
        rows = columns[is_unmasked]
        weight = module_map.weight.astype(float)
        bias = module_map.bias.astype(float)
        weight[rows] = new_head.weight[is_unmasked] / gain[is_unmasked, None]
        bias[rows] = (new_head.bias - offset)[is_unmasked] / gain[is_unmasked] if self.form.biased else 0

        original_parameters = copy_parameters(self.module)
        is_written = False
        try:
            is_written = self._write_and_verify(LinearMap(weight, bias, self.form), batch)
        finally:
            if not is_written:
                restore_parameters(self.module, original_parameters)

    def _read_module_map(self, batch: Inputs) -> LinearMap:
        module_map = analyze_head(self.extractor, self.module, self.objective, batch, self.forward).module_map
        return module_map._replace(weight=self.form.weight(module_map.weight))

    def _write_and_verify(self, target: LinearMap, batch: Inputs) -> bool:
        """Write weights, and tell whether the model then has them."""
        precision = get_precision(*self.module.parameters())
        for _ in range(_MAX_WRITE_ATTEMPTS):
            _write_linear_map(self.module, target, lambda: self._read_module_map(batch))
            if self._matches(self._read_module_map(batch), target, precision):
                return True
        return False

    def _matches(self, actual: LinearMap, target: LinearMap, precision: float) -> bool:
        if self.form.equal_rows:  # The module decides the rows' length, so only their directions count.
            return tables_agree(normalise_rows(actual.weight).T, normalise_rows(target.weight).T, precision)
        # The weight is also compared alone, because a large bias would hide its errors.
        if not tables_agree(actual.weight.T, target.weight.T, precision):
            return False
        return tables_agree(np.c_[actual.weight, actual.bias].T, np.c_[target.weight, target.bias].T, precision)


def copy_parameters(head: nn.Module) -> ParameterCopies:
    """Pair each parameter with a copy of it, for `restore_parameters`."""
    return [(parameter, parameter.detach().clone()) for parameter in head.parameters() if not parameter.is_meta]


def restore_parameters(head: nn.Module, copies: ParameterCopies) -> None:
    """Put the parameters back."""
    for parameter, copy in copies:
        parameter.data.copy_(copy)
    refresh_weight_norm(head)


def _write_linear_map(head: nn.Module, target: LinearMap, read: Callable[[], LinearMap]) -> None:
    """Change the head's main weight and its bias, so that `read` gives `target`. Adapters and scales stay."""
    if target.form.equal_rows:
        _assign(head, "weight", target.weight, lambda old, new: new * _row_norms(old) / _row_norms(new))
        return
    for name in ("weight", "bias"):
        wanted = getattr(target, name)
        before = getattr(read(), name)
        step = wanted - before
        _assign(head, name, step, torch.add)
        # The head may scale its parameters. How far the first step went tells by how much.
        after = getattr(read(), name)
        scale = np.vdot(after - before, step) / (np.vdot(step, step) or np.inf)
        if scale and abs(scale - 1) > 1e-3:
            _assign(head, name, (wanted - after) / scale, torch.add)


def _assign(head: nn.Module, name: str, values: np.ndarray, combine: Callable[..., torch.Tensor]) -> None:
    """Set the head's tensors called `name` to `combine(present values, values)`."""
    with torch.no_grad():
        for module, module_values in _find_holders(head, name, torch.from_numpy(np.ascontiguousarray(values))):
            tensor = getattr(module, name)
            is_transposed = tensor.shape != module_values.shape  # As in the `Conv1D` of Transformers.
            present = tensor.T if is_transposed else tensor
            combined = combine(present.float(), module_values.to(tensor.device, torch.float32)).to(tensor.dtype)
            if is_transposed:
                combined = combined.T

            weight_norm_hooks = [hook for hook in _get_weight_norm_hooks(module) if hook.name == name]
            if parametrize.is_parametrized(module, name):
                with suppress(RuntimeError):  # The parametrisation has no inverse.
                    setattr(module, name, combined)
            elif weight_norm_hooks:
                getattr(module, f"{name}_v").copy_(combined)
                getattr(module, f"{name}_g").copy_(torch.norm_except_dim(combined, 2, weight_norm_hooks[0].dim))
                refresh_weight_norm(head)
            else:
                tensor.copy_(combined)


def _find_holders(head: nn.Module, name: str, values: torch.Tensor) -> list[tuple[nn.Module, torch.Tensor]]:
    """Find the modules whose tensors called `name` hold `values`, and pair each with its part of them.

    That is the first module whose tensor has the shape of `values` or its transpose, or else several with some rows
    each.
    """
    shapes = {}
    for module in head.modules():
        tensor = getattr(module, name, None)
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            shapes[module] = tensor.shape
    for module, shape in shapes.items():
        if sorted(shape) == sorted(values.shape):
            return [(module, values)]

    row_counts = {module: shape[0] for module, shape in shapes.items() if shape and shape[1:] == values.shape[1:]}
    if sum(row_counts.values()) != len(values):
        return []
    return list(zip(row_counts, values.split(list(row_counts.values())), strict=True))


def _row_norms(rows: torch.Tensor) -> torch.Tensor:
    return rows.norm(dim=1, keepdim=True).clamp(min=1e-12)


def _get_weight_norm_hooks(module: nn.Module) -> list[WeightNorm]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm)]


def refresh_weight_norm(head: nn.Module) -> None:
    """Recompute the weights of the classic `weight_norm`, which are otherwise stale until the next call."""
    for module in head.modules():
        for hook in _get_weight_norm_hooks(module):
            hook(module, None)
