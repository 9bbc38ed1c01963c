"""Writing new weights into a head of any kind, and reading them back from the model to see that they took."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from pentimento.common import InputError
from pentimento.common.linear import Form, Readout, unit_rows
from pentimento.common.objectives.base import Objective
from pentimento.common.saved_heads import as_saved
from pentimento.continual.pytorch.reading.answers import Finish
from pentimento.continual.pytorch.reading.calling import Forward, Inputs
from pentimento.continual.pytorch.reading.features import Tap
from pentimento.continual.pytorch.reading.head_check import Reading, read_head
from pentimento.continual.pytorch.reading.heads import Linear, agree, precision_of
from pentimento.continual.runs.head_module import MASKED

Saved = list[tuple[torch.Tensor, torch.Tensor]]

_ATTEMPTS = 3


@dataclass
class Writable:
    """A task's head, once it is known to read the tap's one layer and to take new weights.

    `finish` is what the model did to its logits when that was `tested`, and `classes` what its rows stand for.
    """

    tap: Tap
    module: nn.Module
    objective: Objective
    forward: Forward | None
    task: str
    form: Form
    finish: Finish
    classes: np.ndarray

    @classmethod
    def tested(
        cls,
        tap: Tap,
        module: nn.Module,
        objective: Objective,
        forward: Forward | None,
        task: str,
        batch: Inputs,
        targets: np.ndarray,
        named: np.ndarray | None,
        repool: bool = False,
    ) -> "Writable":
        """Refuse a head that fails a trial on `batch`, or whose rows, `named` or not, do not answer the `targets`."""
        try:
            first = read_head(tap, module, objective, batch, forward, repool)
        except InputError as error:
            raise InputError(f"The head of task '{task}' does not read layer '{tap.layers[0]}'. {error}") from None
        first.refuse_doubt(task, tap.layers)
        tap.pools |= dict.fromkeys(tap.layers, first.pool) if first.pool else {}
        own, (_, gain, offset), copies = first.own, first.finish, saved(module)
        if not own.form.biased and (np.abs(offset) > 1e-3 * np.abs(gain))[np.abs(gain) > MASKED].any():
            raise InputError(f"The model shifts the logits of task '{task}', so repair needs its head to have a bias.")
        classes = first.classes(task, named, objective, targets)
        head = cls(tap, module, objective, forward, task, own.form, first.finish, classes)
        try:  # Rows that are moved round by one unit are as long as they were, so every form can hold them.
            took = head._write(own._replace(weight=np.roll(own.weight, 1, axis=1)), batch)
        finally:
            restore(module, copies)
        if not took:
            raise InputError(
                f"The head of task '{task}' does not keep the weights that are written to it, so repair cannot "
                "update it. It may be offloaded, quantised, or constrained in a way that Pentimento does not know."
            )
        return head

    def readout(self, batch: Inputs) -> Readout:
        """The head as it is now, with what the model did to its logits at first."""
        linear = Reading(self._read(batch), self.finish).linear
        if self.objective.answers(len(linear.bias)) != len(self.classes):
            before, now = len(self.classes), len(linear.bias)
            raise InputError(f"The head of task '{self.task}' had {before} rows, and has {now}.")
        return Readout.from_head(linear.weight, linear.bias, self.classes)

    def write(self, new: Readout, batch: Inputs) -> None:
        """Make the model answer as `new` does. If the module cannot hold that precisely, it is left as it was."""
        own, (columns, gain, offset), copies = self._read(batch), self.finish, saved(self.module)
        if new.weight.shape[1] != own.weight.shape[1]:
            before, now = own.weight.shape[1], new.weight.shape[1]
            raise InputError(f"An old head takes {before} features, but the layer now has {now}.")
        new = as_saved(new.ordered(self.classes), new.weight.shape[1], single_logit=len(columns) < len(self.classes))
        weight, bias, free = own.weight.astype(float), own.bias.astype(float), np.abs(gain) > MASKED
        weight[columns[free]] = new.weight[free] / gain[free, None]
        bias[columns[free]] = (new.bias - offset)[free] / gain[free] if self.form.biased else 0
        took = False
        try:
            took = self._write(Linear(weight, bias, self.form), batch)
        finally:
            if not took:
                restore(self.module, copies)

    def _read(self, batch: Inputs) -> Linear:
        own = read_head(self.tap, self.module, self.objective, batch, self.forward).own
        return own._replace(weight=self.form.weight(own.weight))

    def _write(self, new: Linear, batch: Inputs) -> bool:
        """Write weights, and tell whether the model then has them."""
        precision = precision_of(*self.module.parameters())
        # A write adds a difference, so weights far smaller than the old ones are at first lost in its rounding.
        for _ in range(_ATTEMPTS):
            _write(self.module, new, lambda: self._read(batch))
            found = self._read(batch)
            if self.form.equal_rows:
                pairs = [(unit_rows(found.weight), unit_rows(new.weight))]
            else:
                pairs = [(found.weight, new.weight), (np.c_[found.weight, found.bias], np.c_[new.weight, new.bias])]
            if all(agree(ours.T, wanted.T, precision) for ours, wanted in pairs):
                return True
        return False


def saved(head: nn.Module) -> Saved:
    """Each parameter with a copy of it, for `restore`."""
    return [(each, each.detach().clone()) for each in head.parameters() if not each.is_meta]


def restore(head: nn.Module, copies: Saved) -> None:
    """Put the parameters back."""
    for parameter, copy in copies:
        parameter.data.copy_(copy)
    refresh(head)


def _write(head: nn.Module, new: Linear, read: Callable[[], Linear]) -> None:
    """Change the head's main weight and its bias, so that `read` gives `new`. Adapters and scales stay."""
    if new.form.equal_rows:
        _assign(head, "weight", new.weight, lambda now, wanted: wanted * _lengths(now) / _lengths(wanted))
        return
    for part in ("weight", "bias"):
        wanted, before = getattr(new, part), getattr(read(), part)
        _assign(head, part, wanted - before, torch.add)
        # The head may scale its parameters. How far the first step went tells by how much.
        after = getattr(read(), part)
        scale = np.vdot(after - before, wanted - before) / (np.vdot(wanted - before, wanted - before) or np.inf)
        if scale and abs(scale - 1) > 1e-3:
            _assign(head, part, (wanted - after) / scale, torch.add)


def _assign(head: nn.Module, part: str, values: np.ndarray, combine: Callable[..., torch.Tensor]) -> None:
    """Combine `values` with the tensors called `part` that hold them."""
    with torch.no_grad():
        for module, given in _holders(head, part, torch.from_numpy(np.ascontiguousarray(values))):
            now = getattr(module, part)
            turned = now.shape != given.shape
            new = combine((now.T if turned else now).float(), given.to(now.device, torch.float32)).to(now.dtype)
            new = new.T if turned else new
            if parametrize.is_parametrized(module, part):
                with suppress(RuntimeError):  # It has no inverse.
                    setattr(module, part, new)
            elif hook := next((each for each in _weight_norms(module) if each.name == part), None):
                getattr(module, f"{part}_v").copy_(new)
                getattr(module, f"{part}_g").copy_(torch.norm_except_dim(new, 2, hook.dim))
                refresh(head)
            else:
                now.copy_(new)


def _holders(head: nn.Module, part: str, values: torch.Tensor) -> list[tuple[nn.Module, torch.Tensor]]:
    """The first module whose `part` has the shape of `values`, or its transpose; or several with some rows each."""
    found = ((module, getattr(module, part, None)) for module in head.modules())
    shapes = {module: now.shape for module, now in found if isinstance(now, torch.Tensor) and not now.is_meta}
    if whole := [module for module, shape in shapes.items() if sorted(shape) == sorted(values.shape)]:
        return [(whole[0], values)]
    rows = {module: shape[0] for module, shape in shapes.items() if shape and shape[1:] == values.shape[1:]}
    return list(zip(rows, values.split([*rows.values()]), strict=True)) if sum(rows.values()) == len(values) else []


def _lengths(rows: torch.Tensor) -> torch.Tensor:
    return rows.norm(dim=1, keepdim=True).clamp(min=1e-12)


def _weight_norms(module: nn.Module) -> list[WeightNorm]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm)]


def refresh(head: nn.Module) -> None:
    """The older `weight_norm` keeps its product in a plain attribute, until the next call."""
    for module in head.modules():
        for hook in _weight_norms(module):
            hook(module, None)
