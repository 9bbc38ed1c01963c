"""Writing new weights into a head of any kind, and reading them back from the model to see that they took."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from pentimento.core.errors import InputError
from pentimento.core.notices import Code
from pentimento.deep.calling import Forward, Inputs
from pentimento.deep.features import Tap
from pentimento.deep.heads import Linear, agree, precision_of
from pentimento.deep.reading import read_head
from pentimento.linear.forms import unit_rows
from pentimento.linear.readout import Readout
from pentimento.objectives.base import Objective
from pentimento.repair.export import as_saved

Saved = list[tuple[torch.Tensor, torch.Tensor]]

_MASKED = 1e-6  # Below this gain, the model overwrites a logit.


class Writable:
    """A task's head, once it is known to read the tap's one layer and to take new weights."""

    classes: np.ndarray

    def __init__(
        self,
        tap: Tap,
        module: nn.Module,
        objective: Objective,
        forward: Forward | None,
        task: str,
        batch: Inputs,
        repool: bool,
    ) -> None:
        self._tap, self.module, self.objective, self.forward, self._task = tap, module, objective, forward, task
        try:
            self._first = read_head(tap, module, objective, batch, forward, repool)
        except InputError as error:
            raise InputError(f"The head of task '{task}' does not read layer '{tap.layers[0]}'. {error}") from None
        if self._first.doubt is Code.HEAD_UNEXPLAINED:
            raise InputError(f"The head of task '{task}' does not give the model's own output.")
        if not self._first.layers:
            raise InputError(
                f"The head of task '{task}' does not read layer '{tap.layers[0]}'. "
                "Name the module that feeds it, or '<head name>:input'."
            )
        tap.pools |= dict.fromkeys(tap.layers, self._first.pool) if self._first.pool else {}
        self.form = self._first.own.form
        own, (_, gain, offset), copies = self._first.own, self._first.finish, saved(module)
        if not self.form.biased and (np.abs(offset) > 1e-3 * np.abs(gain))[np.abs(gain) > _MASKED].any():
            raise InputError(f"The model shifts the logits of task '{task}', so repair needs its head to have a bias.")
        try:  # Rows that are moved round by one unit are as long as they were, so every form can hold them.
            self._write(own._replace(weight=np.roll(own.weight, 1, axis=1)), batch)
        finally:
            restore(module, copies)

    def name_rows(self, named: np.ndarray | None, targets: np.ndarray) -> None:
        """Find what the rows stand for, and refuse if they do not answer the `targets`."""
        self.classes = self._first.classes(self._task, named, self.objective, targets)

    def readout(self, batch: Inputs) -> Readout:
        """The head as it is now, with what the model did to its logits at first."""
        linear = replace(self._first, own=self._read(batch)).linear
        return Readout.from_head(linear.weight, linear.bias, self.classes)

    def write(self, new: Readout, batch: Inputs) -> None:
        """Make the model answer as `new` does. If that does not take, the head is left as it was."""
        own, (columns, gain, offset), copies = self._read(batch), self._first.finish, saved(self.module)
        if new.weight.shape[1] != own.weight.shape[1]:
            raise InputError(
                f"An old head takes {own.weight.shape[1]} features, but the layer now has {new.weight.shape[1]}."
            )
        new = as_saved(new.ordered(self.classes), new.weight.shape[1], single_logit=len(columns) < len(self.classes))
        weight, bias, free = own.weight.astype(float), own.bias.astype(float), np.abs(gain) > _MASKED
        weight[columns[free]] = new.weight[free] / gain[free, None]
        bias[columns[free]] = (new.bias - offset)[free] / gain[free] if self.form.biased else 0
        try:
            self._write(Linear(weight, bias, self.form), batch)
        except InputError:
            restore(self.module, copies)
            raise

    def _read(self, batch: Inputs) -> Linear:
        own = read_head(self._tap, self.module, self.objective, batch, self.forward).own
        return own._replace(weight=self.form.weight(own.weight))

    def _write(self, new: Linear, batch: Inputs) -> None:
        _write(self.module, new, lambda: self._read(batch))
        found, precision = self._read(batch), precision_of(*self.module.parameters())
        tables = [
            unit_rows(each.weight) if self.form.equal_rows else np.c_[each.weight, each.bias] for each in (found, new)
        ]
        if not agree(tables[0].T, tables[1].T, precision):
            raise InputError(
                f"The head of task '{self._task}' does not keep the weights that are written to it, so repair cannot "
                "update it. It may be offloaded, quantised, or constrained in a way that Pentimento does not know."
            )


def saved(head: nn.Module) -> Saved:
    """Each parameter with a copy of it, for `restore`."""
    return [(each, each.detach().clone()) for each in head.parameters() if not each.is_meta]


def restore(head: nn.Module, copies: Saved) -> None:
    """Put the parameters back."""
    for parameter, copy in copies:
        parameter.data.copy_(copy)
    _refresh(head)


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
    """Combine `values` with the first tensor called `part` that has their shape, or its transpose."""
    given = torch.from_numpy(np.ascontiguousarray(values))
    with torch.no_grad():
        for module in head.modules():
            now = getattr(module, part, None)
            if not isinstance(now, torch.Tensor) or now.is_meta or sorted(now.shape) != sorted(given.shape):
                continue
            turned = now.shape != given.shape
            new = combine((now.T if turned else now).float(), given.to(now.device, torch.float32)).to(now.dtype)
            new = new.T if turned else new
            if parametrize.is_parametrized(module, part):
                with suppress(RuntimeError):  # It has no inverse.
                    setattr(module, part, new)
            elif hook := next((each for each in _weight_norms(module) if each.name == part), None):
                getattr(module, f"{part}_v").copy_(new)
                getattr(module, f"{part}_g").copy_(torch.norm_except_dim(new, 2, hook.dim))
                _refresh(head)
            else:
                now.copy_(new)
            return


def _lengths(rows: torch.Tensor) -> torch.Tensor:
    return rows.norm(dim=1, keepdim=True).clamp(min=1e-12)


def _weight_norms(module: nn.Module) -> list[WeightNorm]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm)]


def _refresh(head: nn.Module) -> None:
    """The older `weight_norm` keeps its product in a plain attribute, until the next call."""
    for module in head.modules():
        for hook in _weight_norms(module):
            hook(module, None)
