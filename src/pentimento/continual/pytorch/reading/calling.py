"""Calling a user's model on one batch: where its inputs go, which of them marks padding, and what comes back."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import nn

Forward = Callable[..., object]

Context = Callable[[], AbstractContextManager[object]]
"""Entered around each call of the model, as a trainer's mixed precision is."""

Inputs = dict[str, torch.Tensor]
"""A batch's inputs. Keys that are digits are positional arguments; the others are keywords."""

STAYS = "@cpu"
"""Ends the key of an input that came on the CPU while others did not, as sequence lengths do."""


@dataclass(frozen=True)
class Call:
    """A model, and the function that is called in its place, if any. Use it while `observing` the model."""

    model: nn.Module
    forward: Forward | None = None
    context: Context = nullcontext

    def __call__(self, inputs: Inputs) -> object:
        device, staying = device_of(self.model), {key for key in inputs if key.endswith(STAYS)}
        try:
            return self._on(device, inputs, staying)
        except RuntimeError:  # Where all came on the CPU, only the model can tell that lengths must stay there.
            counts = {key for key, value in inputs.items() if value.ndim == 1 and not value.is_floating_point()}
            if device.type == "cpu" or counts <= staying:
                raise
            return self._on(device, inputs, staying | counts)

    def real_tokens(self, inputs: Inputs, tokens: int) -> torch.Tensor | None:
        """(examples, tokens), false for padding; from a mask or from lengths, by keyword or by position."""
        for name, value in self._named(inputs).items():
            if value.shape[1:] == (tokens,) and ("mask" in name or name.isdigit()) and _is_flags(value):
                if "pad" in name or "attention_mask" in name:
                    return value == ("pad" not in name)
                ends = (value[:, end] for end in (0, -1) if (value[:, end] == value[0, end]).all())
                return value == next(ends, value.new_ones(1))[0]  # Whichever end is never padded shows what is real.
            if value.ndim == 1 and "len" in name and not value.is_floating_point():
                return torch.arange(tokens) < value[:, None]
        return None

    def unpadded(self, inputs: Inputs, tokens: int) -> torch.Tensor | None:
        """The same from the padding token in a Transformers model's config, as its decoders find their last token."""
        configs = (getattr(module, "config", None) for module in self.model.modules())
        pad = next((each.pad_token_id for each in configs if each is not None and hasattr(each, "pad_token_id")), None)
        ids = inputs.get("input_ids", inputs.get("0"))
        return None if pad is None or ids is None or ids.shape[1:] != (tokens,) else ids != pad

    def _on(self, device: torch.device, inputs: Inputs, staying: set[str]) -> object:
        given = {  # Copies, since models may work in place.
            key.removesuffix(STAYS): value.to("cpu" if key in staying else device, copy=True)
            for key, value in inputs.items()
        }
        positional = [given.pop(key) for key in sorted(filter(str.isdigit, given), key=int)]
        with self.context():
            return (self.forward or self.model)(*positional, **given)

    def _named(self, inputs: Inputs) -> Inputs:
        """All inputs but a positional first, under their arguments' names where those are known."""
        names: list[str] = []
        with suppress(TypeError, ValueError):
            arguments = inspect.signature(self.forward or self.model.forward).parameters.values()
            names = [each.name for each in arguments if each.kind <= each.POSITIONAL_OR_KEYWORD]
        named = {}
        for key, value in sorted(inputs.items()):
            if (key := key.removesuffix(STAYS)) != "0":
                name = names[int(key)] if key.isdigit() and int(key) < len(names) else key
                named[key if key.isdigit() and len(name) == 1 and value.ndim == 2 else name.lower()] = value
        return named


def device_of(model: nn.Module) -> torch.device:
    """Where inputs go. Offloaded weights are on no device, and their hooks move the inputs."""
    return next((tensor.device for tensor in model.parameters() if not tensor.is_meta), torch.device("cpu"))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Every tensor in what a module takes or returns, in order."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)


def count_of(inputs: Inputs) -> int:
    """How many examples a batch has."""
    return len(next(iter(inputs.values())))


def resized_batch(inputs: Inputs, count: int) -> Inputs:
    """`count` examples spread over the batch, repeated if need be. They stay in order, which packing may need."""
    rows = torch.linspace(0, count_of(inputs) - 1, count).round().long()
    return {key: value[rows] for key, value in inputs.items()}


def _is_flags(value: torch.Tensor) -> bool:
    return bool(((value == 0) | (value == 1)).all())
