"""Reading the features of named layers out of any model."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import torch
from torch import nn

from pentimento.core.errors import InputError
from pentimento.deep.examples import Inputs
from pentimento.deep.state import evaluating, kept_randomness

Pool = str | Callable[[torch.Tensor], torch.Tensor]
Forward = Callable[..., object]

OUTPUT = "output"
"""The layer name that stands for whatever the model returns."""

_POOLS = ("mean", "first", "last", "flatten")


class Tap:
    """Named layers of a model. `"name"` is that module's output and `"name:input"` is its input."""

    def __init__(self, model: nn.Module, layers: str | Sequence[str], pool: Pool = "mean") -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        if not callable(pool) and pool not in _POOLS:
            raise InputError(f"pool is {pool!r}; use a function or one of {', '.join(_POOLS)}.")
        self.model, self.pool = model, pool
        self.layers = [layers] if isinstance(layers, str) else list(dict.fromkeys(layers))
        if not self.layers:
            raise InputError("Name at least one layer.")
        for layer in self.layers:
            self._module(layer)

    def read(self, batches: Iterable[Inputs], forward: Forward | None = None) -> dict[str, np.ndarray]:
        """Each layer's pooled features, (examples, units) in float32. The model is left as it was."""
        parts = [self._run(inputs, forward) for inputs in batches]
        features = {layer: np.concatenate([part[layer] for part in parts]) for layer in self.layers}
        for layer, values in features.items():
            if not np.isfinite(values).all():
                raise InputError(f"Layer '{layer}' gives NaN or infinite features. Training may have diverged.")
        return features

    def read_by(self, head: nn.Module, inputs: Inputs, forward: Forward | None = None) -> list[str] | None:
        """The layers whose features are what `head` receives, or None if the model never calls it."""
        received: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, given: received.extend(x.float().cpu() for x in given[:1])):
            features = self._run(inputs, forward)
        if not received:
            return None
        seen = received[-1].flatten(1).numpy()
        return [
            layer
            for layer, values in features.items()
            if values.shape == seen.shape and np.allclose(values, seen, rtol=1e-2, atol=1e-3 * np.abs(seen).max())
        ]

    def usable(self, inputs: Inputs, forward: Forward | None = None) -> list[str]:
        """The layers that run and give one vector for each example, in the order that they run."""
        return list(self._run(inputs, forward, strict=False))

    def _module(self, layer: str) -> nn.Module:
        name = layer.removesuffix(":input")
        if name == OUTPUT and OUTPUT not in self.model._modules:
            return self.model
        return find_module(self.model, name)

    def _run(self, inputs: Inputs, forward: Forward | None, strict: bool = True) -> dict[str, np.ndarray]:
        device = next((tensor.device for tensor in self.model.parameters()), torch.device("cpu"))
        count = len(next(iter(inputs.values())))
        given = {key: value.to(device, copy=True) for key, value in inputs.items()}  # Models may work in place.
        captured: dict[str, np.ndarray] = {}

        def capture(layer: str, module: nn.Module, arguments: tuple[object, ...], *output: object) -> None:
            with suppress(*([] if strict else [InputError])):
                value = _first_tensor(output or arguments, layer).float()
                pooled = self._pooled(value, module, given.get("attention_mask"))
                if pooled.ndim != 2 or len(pooled) != count:
                    raise InputError(
                        f"Layer '{layer}' gives shape {tuple(value.shape)} for {count} examples. "
                        "Pass pool= a function that turns that into (examples, units)."
                    )
                captured[layer] = pooled.cpu().numpy().copy()

        with ExitStack() as stack, evaluating(self.model), kept_randomness(), torch.no_grad():
            for layer in self.layers:
                module = self._module(layer)
                register = (
                    module.register_forward_pre_hook if layer.endswith(":input") else module.register_forward_hook
                )
                stack.enter_context(register(partial(capture, layer)))
            positional = [given[key] for key in sorted(filter(str.isdigit, given), key=int)]
            keywords = {key: value for key, value in given.items() if not key.isdigit()}
            (forward or self.model)(*positional, **keywords)
        if strict and (idle := [layer for layer in self.layers if layer not in captured]):
            raise InputError(f"Layer '{idle[0]}' did not run in the forward pass.")
        return captured

    def _pooled(self, value: torch.Tensor, module: nn.Module, mask: torch.Tensor | None) -> torch.Tensor:
        if callable(self.pool):
            return self.pool(value)
        if value.ndim <= 2 or self.pool == "flatten":
            return value.reshape(len(value), -1)
        if value.ndim > 3 or self._channels_first(value, module):
            return value.flatten(2).mean(2)
        real = torch.ones_like(value[..., 0])  # (examples, tokens): 1 for a token, 0 for padding
        if mask is not None and mask.shape == real.shape:
            real = mask.to(real)
        if self.pool == "mean":
            return (value * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        token = real.argmax(1) if self.pool == "first" else real.shape[1] - 1 - real.flip(1).argmax(1)
        return value[torch.arange(len(value)), token]

    def _channels_first(self, value: torch.Tensor, module: nn.Module) -> bool:
        """Whether three axes are (examples, channels, time), judged by the last layer that set the width."""
        modules = list(self.model.modules())
        upto = modules[: modules.index(list(module.modules())[-1]) + 1]
        sized = [each for each in upto if isinstance(each, nn.Conv1d | nn.Linear | nn.Embedding | nn.RNNBase)]
        return bool(sized) and isinstance(sized[-1], nn.Conv1d) and sized[-1].out_channels == value.shape[1]


def find_module(model: nn.Module, name: str) -> nn.Module:
    """The submodule called `name`, or an error that suggests the nearest names."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = [each for each, _ in model.named_modules() if each]
        nearest = difflib.get_close_matches(str(name), names, n=5, cutoff=0)
        raise InputError(f"The model has no module '{name}'. The nearest names are {nearest}.") from None


def _first_tensor(value: object, layer: str) -> torch.Tensor:
    while isinstance(value, tuple | list | Mapping) and len(value):
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    if not isinstance(value, torch.Tensor):
        raise InputError(f"Layer '{layer}' gives a {type(value).__name__}, not a tensor.")
    return value
