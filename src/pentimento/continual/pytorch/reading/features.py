"""Reading the features of named layers out of any model."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from pentimento.common import InputError
from pentimento.common.pytorch.state import observing
from pentimento.continual.pytorch.reading.calling import (
    Call,
    Context,
    Forward,
    Inputs,
    count_of,
    resized_batch,
    tensors_in,
)
from pentimento.continual.pytorch.reading.layouts import POOLS, LayerAxes, axis_of_size, examples_axis, units_axis

Pool = str | Callable[[torch.Tensor], torch.Tensor]

Known = dict[tuple[str, object], LayerAxes | None]
"""The axes of each layer for each kind of input, or None where they are unclear."""

OUTPUT = "output"
"""The layer name that stands for whatever the model returns."""


class Seen(NamedTuple):
    """Each layer's pooled features, (examples, units) in float32; and what was picked from the model's output."""

    features: dict[str, np.ndarray]
    answers: np.ndarray | None


class Raw(NamedTuple):
    """One batch's layers before pooling, in the order that they ran, and the model's output.

    `ran` has the modules with parameters, in the order that they ended; `ran_before` says how many preceded a layer.
    """

    values: dict[str, torch.Tensor]
    output: object
    ran: list[nn.Module]
    ran_before: dict[str, int]


class Tap:
    """Named layers of a model. `"name"` is that module's output and `"name:input"` is its input.

    `pools` has the layers that are pooled in another way than `pool`, because a head reads them so.
    """

    def __init__(self, model: nn.Module, layers: str | Sequence[str], pool: Pool = "mean") -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        if not callable(pool) and pool not in POOLS:
            raise InputError(f"pool is {pool!r}; use a function or one of {', '.join(POOLS)}.")
        self.model, self.pool = model, pool
        self.pools: dict[str, str] = {}
        self.context: Context = nullcontext
        self.layers = [layers] if isinstance(layers, str) else list(dict.fromkeys(layers))
        if not self.layers:
            raise InputError("Name at least one layer.")
        for layer in self.layers:
            self._module(layer)
        self.known: Known = {}

    def call(self, forward: Forward | None) -> Call:
        """The way to run the model."""
        return Call(self.model, forward, self.context)

    def read(self, batches: Iterable[Inputs], forward: Forward | None = None) -> dict[str, np.ndarray]:
        """Each layer's features. The model is left as it was."""
        return self.see(batches, forward).features

    def see(
        self, batches: Iterable[Inputs], forward: Forward | None, pick: Callable[[object], np.ndarray] | None = None
    ) -> Seen:
        """The same, with what `pick` takes from the model's output for each batch."""
        call, answers = self.call(forward), []
        parts: list[dict[str, np.ndarray]] = []
        with observing(self.model):
            for inputs in batches:
                layouts = self.layouts(inputs, call)
                parts.append({})

                def keep(layer: str, value: torch.Tensor) -> None:
                    parts[-1][layer] = self.pooled(layer, value, layouts, inputs, call)  # noqa: B023 (used at once)

                output = self._run(inputs, call, keep)
                if idle := [layer for layer in self.layers if layer not in parts[-1]]:
                    raise InputError(f"Layer '{idle[0]}' did not run in the forward pass, or gave no tensor.")
                answers += [pick(output)] if pick else []
        features = {layer: np.concatenate([part[layer] for part in parts]) for layer in self.layers}
        for layer, values in features.items():
            if not np.isfinite(values).all():
                raise InputError(f"Layer '{layer}' gives NaN or infinite features. Training may have diverged.")
        return Seen(features, np.concatenate(answers) if answers else None)

    def usable(self, inputs: Inputs, forward: Forward | None = None) -> list[str]:
        """The layers that run and give one vector for each example, in the order that they run."""
        call, usable = self.call(forward), []
        with observing(self.model):
            layouts, small = self.layouts(inputs, call), self.small(inputs, call, 3)
            for layer, value in self.raw(small, call).values.items():
                with suppress(InputError):
                    self.pooled(layer, value, layouts, small, call)
                    usable.append(layer)
        return usable

    def pooled(
        self,
        layer: str,
        value: torch.Tensor,
        layouts: dict[str, LayerAxes],
        inputs: Inputs,
        call: Call,
        pool: Pool | None = None,
    ) -> np.ndarray:
        """A layer's `value` as (examples, units)."""
        pool, count = pool or self.pools.get(layer, self.pool), count_of(inputs)
        if callable(pool):
            pooled = pool(value.float())
        elif layer in layouts and max(layouts[layer]) < max(value.ndim, 2):
            pooled = layouts[layer].pooled(value.float(), pool, partial(real_tokens, call, inputs, pool))
        else:
            pooled = None
        if pooled is None or pooled.ndim != 2 or len(pooled) != count:
            raise InputError(
                f"Layer '{layer}' gives shape {tuple(value.shape)} for {count} examples, and running the model does "
                "not show which axes hold examples and units. Pass pool= a function that gives (examples, units)."
            )
        return pooled.float().cpu().numpy().copy()

    def raw(self, inputs: Inputs, call: Call) -> Raw:
        """Run the model on a small batch, while `observing` it."""
        values, ran_before, ran = {}, {}, list[nn.Module]()

        def keep(layer: str, value: torch.Tensor) -> None:
            values[layer], ran_before[layer] = value.float().clone(), len(ran)

        with ExitStack() as stack:
            for module in self.model.modules():
                if module._parameters or "parametrizations" in module._modules:
                    stack.enter_context(module.register_forward_hook(lambda module, *_: ran.append(module)))
            return Raw(values, self._run(inputs, call, keep), ran, ran_before)

    def small(self, inputs: Inputs, call: Call, count: int) -> Inputs:
        """A batch of `count` examples, unless the model takes only its own size."""
        try:
            call(small := resized_batch(inputs, count))
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return inputs
        return small

    def layouts(self, inputs: Inputs, call: Call) -> dict[str, LayerAxes]:
        """The axes of each layer for which they are clear. The model is tested once for each kind of input."""
        if callable(self.pool):
            return {}
        kind = tuple(sorted((key, value.ndim) for key, value in inputs.items()))
        if untested := [layer for layer in self.layers if (layer, kind) not in self.known]:
            batches = [self.small(inputs, call, count) for count in (2, 3)]
            fewer, more = (self.raw(batch, call) for batch in batches)
            for layer in (each for each in untested if each in fewer.values and each in more.values):
                shapes = [each.values[layer].shape for each in (fewer, more)]
                examples = examples_axis(shapes, [count_of(batch) for batch in batches])
                units = None if examples is None else self._units(layer, examples, more, batches[1], call)
                self.known[layer, kind] = None if examples is None or units is None else LayerAxes(examples, units)
        return {layer: layout for layer in self.layers if (layout := self.known.get((layer, kind)))}

    def _units(self, layer: str, examples: int, raw: Raw, inputs: Inputs, call: Call) -> int | None:
        value, split = raw.values[layer], raw.ran_before[layer]
        others = [axis for axis in range(value.ndim) if axis != examples]
        if value.ndim <= 2 or self.pool == "flatten":
            return others[-1] if others else 1
        found = units_axis(value, examples, raw.ran[:split], lambda: self.raw(inputs, call).values[layer])
        if found is None and not split:  # No parameter has made it. What reads it, or a mask, may tell.
            widths = ("in_features", "in_channels", "input_size")
            sizes = [getattr(each, name, 0) for each in raw.ran[:1] for name in widths]
            found = axis_of_size(value, examples, sizes)
        if found is None and value.ndim == 3:
            unmasked = [axis for axis in others if call.real_tokens(inputs, value.shape[axis]) is None]
            found = unmasked[0] if len(unmasked) == 1 else None
        wide = [axis for axis in others if value.shape[axis] > 1] or others[-1:]
        return wide[0] if found is None and len(wide) == 1 else found

    def _module(self, layer: str) -> nn.Module:
        name = layer.removesuffix(":input")
        if name == OUTPUT and OUTPUT not in self.model._modules:
            return self.model
        return find_module(self.model, name)

    def _run(self, inputs: Inputs, call: Call, keep: Callable[[str, torch.Tensor], None]) -> object:
        def hook(layer: str, module: nn.Module, *given: object) -> None:
            if (value := next(tensors_in(given if layer.endswith(":input") else given[-1]), None)) is not None:
                keep(layer, value)

        with ExitStack() as stack:
            for layer in self.layers:
                module = self._module(layer)
                add = module.register_forward_pre_hook if layer.endswith(":input") else module.register_forward_hook
                stack.enter_context(add(partial(hook, layer), with_kwargs=True))
            return call(inputs)


def real_tokens(call: Call, inputs: Inputs, pool: str, tokens: int) -> torch.Tensor | None:
    """The mask that `pool` goes by."""
    mask = call.real_tokens(inputs, tokens)
    return call.unpadded(inputs, tokens) if mask is None and pool == "last" else mask


def find_module(model: nn.Module, name: str) -> nn.Module:
    """The submodule called `name`, or an error that suggests the nearest names."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = [each for each, _ in model.named_modules() if each]
        nearest = difflib.get_close_matches(str(name), names, n=5, cutoff=0)
        raise InputError(f"The model has no module '{name}'. The nearest names are {nearest}.") from None
