"""Models from the ways that users hold their weights."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from pentimento.common import InputError, PathLike
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.continual.pytorch.reading.features import find_module

Weights: TypeAlias = nn.Module | Mapping[str, torch.Tensor] | PathLike
"""A model, a state dict, a safetensors file, or a folder that `save_pretrained` wrote."""


def as_model(given: Weights, template: nn.Module | None, role: str, head: str | None = None) -> nn.Module:
    """`given` itself, or a copy of `template` with those weights. If they have no such `head`, it keeps its own."""
    if isinstance(given, nn.Module):
        return given
    state = _read(Path(given)) if isinstance(given, str | os.PathLike) else given
    if not isinstance(state, Mapping) or template is None:
        raise InputError(f"'{role}' must be a model, or a state dict or safetensors file together with model=.")
    model, state = _copied(template), dict(state)
    if head and not has_head(state, model, head):
        others = {key: value for key, value in state.items() if not key.startswith(f"{head}.")}
        state = others | model.get_submodule(head).state_dict(prefix=f"{head}.")
    state = _with_tied(state, model)
    if state.keys() != model.state_dict().keys() and hasattr(model, "save_pretrained"):
        state = _as_transformers_reads(state, model)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"The weights given as '{role}' do not fit the model. {error!s:.600}") from error
    return model


def has_head(given: Weights, model: nn.Module, head: str) -> bool:
    """Whether the weights have a module `head` that can stand where the model's does, even if it has been wrapped."""
    own = find_module(model, head).state_dict(prefix=f"{head}.")
    if isinstance(given, nn.Module):
        theirs = dict(given.named_modules(remove_duplicate=False)).get(head)
        sizes = [] if theirs is None else [each.shape for each in theirs.state_dict().values()]
        return theirs is not None and all(value.shape in sizes for value in own.values() if value.ndim > 1)
    state = _with_tied(dict(given) if isinstance(given, Mapping) else _read(Path(given)), model)
    return all(key in state and state[key].shape == value.shape for key, value in own.items())


def check_distinct(
    before: Weights, after: Weights, models: tuple[nn.Module, nn.Module], template: nn.Module | None
) -> None:
    """Refuse a `before` that fine-tuning has changed as well. `models` are the two as they were loaded."""
    modules = [given for given in (before, after, template) if isinstance(given, nn.Module)]
    frozen: set[tuple[torch.device, int]] = set()
    for module in modules:
        frozen |= {_address(parameter) for parameter in module.parameters() if not parameter.requires_grad}
        frozen |= {_address(buffer) for buffer in module.buffers()}
    old = _addresses(before)
    shared = old & _addresses(after)
    # Where all of `before` is in `after`, nothing tells the two apart, whether it is frozen now or not.
    aliased = bool(shared - frozen) or (bool(old) and shared == old)

    paths = [given for given in (before, after) if isinstance(given, str | os.PathLike)]
    same_file = len(paths) == 2 and os.path.samefile(*paths)

    # A model that was trained in place also differs from no copy that was made of it afterwards.
    in_use = before is template or (template is not None and bool(old & _addresses(template)))
    two_models = isinstance(before, nn.Module) and isinstance(after, nn.Module)
    if aliased or same_file or (in_use and not two_models and _same_values(*models)):
        raise InputError(
            "'before' holds weights of the fine-tuned model itself, so no change to them can be seen. "
            "model.state_dict() and a shallow copy go on changing with the model: keep "
            "copy.deepcopy(model.state_dict()) before fine-tuning, or save it to a file of its own."
        )


def _addresses(given: Weights) -> set[tuple[torch.device, int]]:
    if isinstance(given, nn.Module):
        tensors: list[torch.Tensor] = list(given.parameters())
    else:
        tensors = [value for value in given.values() if torch.is_tensor(value)] if isinstance(given, Mapping) else []
    return {_address(tensor) for tensor in tensors if tensor.numel() and not tensor.is_meta}


def _same_values(first: nn.Module, second: nn.Module) -> bool:
    ours = first.state_dict()
    theirs = second.state_dict()
    if ours.keys() != theirs.keys():
        return False
    return all(torch.equal(value.cpu(), theirs[key].cpu()) for key, value in ours.items() if torch.is_tensor(value))


def _address(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.data_ptr()


def _copied(model: nn.Module) -> nn.Module:
    """The classic `weight_norm` and pruning leave a computed weight on their module, which `deepcopy` refuses."""
    held = (each for module in model.modules() for each in vars(module).values() if torch.is_tensor(each))
    return copy.deepcopy(model, {id(each): each.detach().clone() for each in held if not each.is_leaf})


def _with_tied(state: dict[str, torch.Tensor], model: nn.Module) -> dict[str, torch.Tensor]:
    """Safetensors keeps a tied weight under only one of its names."""
    own = model.state_dict(keep_vars=True)
    given = {id(own[key]): value for key, value in state.items() if key in own}
    return {key: given[id(value)] for key, value in own.items() if id(value) in given} | state


def _as_transformers_reads(state: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Transformers saves some weights under other names than its models have, and only it knows which."""
    with preserve_rng_state(), suppress(RuntimeError, ValueError, TypeError, AttributeError):
        loaded, found = type(model).from_pretrained(
            None, config=copy.deepcopy(model.config), state_dict=dict(state), output_loading_info=True
        )
        if not (found["missing_keys"] or found["mismatched_keys"]):
            return loaded.state_dict()
    return state


def _read(path: Path) -> dict[str, torch.Tensor]:
    """One file, or all the shards in a folder."""
    files = sorted(path.glob("model*.safetensors")) if path.is_dir() else [path]
    try:
        return {key: value for file in files or [path / "model.safetensors"] for key, value in load_file(file).items()}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a readable safetensors file ({error}). Pickles are never opened: load other "
            "checkpoints yourself, and pass the state dict."
        ) from error
