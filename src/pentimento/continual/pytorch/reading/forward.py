"""Run a user's model on one batch: put the inputs on its device, and find which of them marks padding."""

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

CPU_SUFFIX = "@cpu"
"""Ends the key of an input that came on the CPU while others did not, as sequence lengths do."""


@dataclass(frozen=True)
class ModelRunner:
    """A model, and the function that is called in its place, if any. Use it while `inspection_mode` the model."""

    model: nn.Module
    forward: Forward | None = None
    context: Context = nullcontext

    def __call__(self, inputs: Inputs) -> object:
        device = get_device(self.model)
        cpu_keys = {key for key in inputs if key.endswith(CPU_SUFFIX)}
        try:
            return self._run_on(device, inputs, cpu_keys)
        except RuntimeError:  # If all inputs came on the CPU, only the model can tell that lengths must stay there.
            length_keys = {key for key, value in inputs.items() if value.ndim == 1 and not value.is_floating_point()}
            if device.type == "cpu" or length_keys <= cpu_keys:
                raise
            return self._run_on(device, inputs, cpu_keys | length_keys)

    def infer_attention_mask(self, inputs: Inputs, n_tokens: int) -> torch.Tensor | None:
        """Find a mask or lengths among the inputs, and return (examples, tokens), which is false for padding."""
        for name, value in self._name_inputs(inputs).items():
            may_be_mask = "mask" in name or name.isdigit()
            if may_be_mask and value.shape[1:] == (n_tokens,) and _is_binary(value):
                return value == _infer_unmasked_value(name, value)
            if value.ndim == 1 and "len" in name and not value.is_floating_point():
                return torch.arange(n_tokens) < value[:, None]
        return None

    def infer_mask_from_pad_token(self, inputs: Inputs, n_tokens: int) -> torch.Tensor | None:
        """Make the mask from the padding token in a Transformers config, as its decoders find the last token."""
        pad_token_id = None
        for module in self.model.modules():
            config = getattr(module, "config", None)
            if config is not None and hasattr(config, "pad_token_id"):
                pad_token_id = config.pad_token_id
                break
        input_ids = inputs.get("input_ids", inputs.get("0"))
        if pad_token_id is None or input_ids is None or input_ids.shape[1:] != (n_tokens,):
            return None
        return input_ids != pad_token_id

    def _run_on(self, device: torch.device, inputs: Inputs, cpu_keys: set[str]) -> object:
        keywords = {  # Copies, since models may work in place.
            key.removesuffix(CPU_SUFFIX): value.to("cpu" if key in cpu_keys else device, copy=True)
            for key, value in inputs.items()
        }
        positional = [keywords.pop(key) for key in sorted(filter(str.isdigit, keywords), key=int)]
        with self.context():
            try:
                return (self.forward or self.model)(*positional, **keywords)
            except Exception as error:
                error.add_note(self._describe_call(positional, keywords))
                raise

    def _describe_call(self, positional: list[torch.Tensor], keywords: Inputs) -> str:
        """Say how the model was called, for the user who reads its error."""
        arguments = [f"<{value.dtype} {list(value.shape)}>" for value in positional]
        arguments += [f"{name}=<{value.dtype} {list(value.shape)}>" for name, value in keywords.items()]
        if self.forward:
            return f"Pentimento called your forward({', '.join(arguments)})."
        return (
            f"Pentimento called model({', '.join(arguments)}). If the model needs another argument, such as the task, "
            "or another dtype, pass a function that calls it, as in forward=lambda x: model(x.float(), task)."
        )

    def _name_inputs(self, inputs: Inputs) -> Inputs:
        """Return all inputs but a positional first, under the names of their arguments where those are known."""
        argument_names: list[str] = []
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(self.forward or self.model.forward).parameters.values()
            argument_names = [
                parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            ]

        named_inputs = {}
        for key, value in sorted(inputs.items()):
            name = key.removesuffix(CPU_SUFFIX)
            if name == "0":
                continue
            if name.isdigit() and int(name) < len(argument_names):
                argument_name = argument_names[int(name)]
                # A name of one letter says nothing. Such a matrix keeps its number, so that it may be taken as a mask.
                if len(argument_name) > 1 or value.ndim != 2:
                    name = argument_name
            named_inputs[name.lower()] = value
        return named_inputs


def get_device(model: nn.Module) -> torch.device:
    """Return the device for the model's inputs. Offloaded weights are on none, and their hooks move the inputs."""
    return next((tensor.device for tensor in model.parameters() if not tensor.is_meta), torch.device("cpu"))


def iter_tensors(value: object) -> Iterator[torch.Tensor]:
    """Yield every tensor in what a module takes or returns, in order."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iter_tensors(item)


def get_batch_size(inputs: Inputs) -> int:
    """Return the number of examples in a batch."""
    return len(next(iter(inputs.values())))


def resize_batch(inputs: Inputs, count: int) -> Inputs:
    """Take `count` examples spread over the batch, repeated if need be. They stay in order, which packing may need."""
    rows = torch.linspace(0, get_batch_size(inputs) - 1, count).round().long()
    return {key: value[rows] for key, value in inputs.items()}


def _is_binary(value: torch.Tensor) -> bool:
    return bool(((value == 0) | (value == 1)).all())


def _infer_unmasked_value(name: str, mask: torch.Tensor) -> bool | torch.Tensor:
    """Infer which of a binary mask's two values marks the real tokens."""
    if "pad" in name:
        return False
    if "attention_mask" in name:
        return True
    for position in (0, -1):  # The end at which all examples agree is the one that is never padded.
        if (mask[:, position] == mask[0, position]).all():
            return mask[0, position]
    return True
