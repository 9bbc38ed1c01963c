"""Load models from the forms in which users hold their weights."""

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


def load_model(weights: Weights, template: nn.Module | None, role: str, head: str | None = None) -> nn.Module:
    """Return `weights` if it is a model, or else load it into a copy of `template`.

    If the weights have no such `head`, the copy keeps its own. `role` is what errors call the weights.
    """
    if isinstance(weights, nn.Module):
        return weights
    state = _read_safetensors(Path(weights)) if isinstance(weights, str | os.PathLike) else weights
    if not isinstance(state, Mapping) or template is None:
        raise InputError(f"'{role}' must be a model, or a state dict or safetensors file together with model=.")
    model = _copy_model(template)
    state = dict(state)
    if head and not has_head(state, model, head):
        without_head = {key: value for key, value in state.items() if not key.startswith(f"{head}.")}
        state = without_head | model.get_submodule(head).state_dict(prefix=f"{head}.")
    state = _restore_tied_weights(state, model)
    if state.keys() != model.state_dict().keys() and hasattr(model, "save_pretrained"):
        state = _rename_with_transformers(state, model)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"The weights given as '{role}' do not fit the model. {error!s:.600}") from error
    return model


def has_head(weights: Weights, model: nn.Module, head: str) -> bool:
    """Tell whether the weights have a module `head` that can stand where the model's does, even if it is wrapped."""
    expected = find_module(model, head).state_dict(prefix=f"{head}.")
    if isinstance(weights, nn.Module):
        module = dict(weights.named_modules(remove_duplicate=False)).get(head)
        if module is None:
            return False
        shapes = [tensor.shape for tensor in module.state_dict().values()]
        return all(tensor.shape in shapes for tensor in expected.values() if tensor.ndim > 1)
    state = dict(weights) if isinstance(weights, Mapping) else _read_safetensors(Path(weights))
    state = _restore_tied_weights(state, model)
    return all(key in state and state[key].shape == tensor.shape for key, tensor in expected.items())


def check_distinct(
    before: Weights, after: Weights, models: tuple[nn.Module, nn.Module], template: nn.Module | None
) -> None:
    """Refuse a `before` that fine-tuning has changed as well. `models` are the two as they were loaded."""
    modules = [weights for weights in (before, after, template) if isinstance(weights, nn.Module)]
    frozen: set[tuple[torch.device, int]] = set()
    for module in modules:
        frozen |= {_get_address(parameter) for parameter in module.parameters() if not parameter.requires_grad}
        frozen |= {_get_address(buffer) for buffer in module.buffers()}
    before_addresses = _get_addresses(before)
    shared = before_addresses & _get_addresses(after)
    # Where all of `before` is in `after`, nothing tells the two apart, whether it is frozen now or not.
    aliased = bool(shared - frozen) or (bool(before_addresses) and shared == before_addresses)

    paths = [weights for weights in (before, after) if isinstance(weights, str | os.PathLike)]
    same_file = len(paths) == 2 and os.path.samefile(*paths)

    # A model that was trained in place also differs from no copy that was made of it afterwards.
    in_use = before is template or (template is not None and bool(before_addresses & _get_addresses(template)))
    two_models = isinstance(before, nn.Module) and isinstance(after, nn.Module)
    if aliased or same_file or (in_use and not two_models and _have_same_weights(*models)):
        raise InputError(
            "'before' holds weights of the fine-tuned model itself, so no change can be measured. Both "
            "model.state_dict() and a shallow copy keep changing with the model. Call "
            "copy.deepcopy(model.state_dict()) before fine-tuning, or save the weights to a separate file."
        )


def _get_addresses(weights: Weights) -> set[tuple[torch.device, int]]:
    if isinstance(weights, nn.Module):
        tensors: list[torch.Tensor] = list(weights.parameters())
    else:
        tensors = (
            [value for value in weights.values() if torch.is_tensor(value)] if isinstance(weights, Mapping) else []
        )
    return {_get_address(tensor) for tensor in tensors if tensor.numel() and not tensor.is_meta}


def _have_same_weights(first: nn.Module, second: nn.Module) -> bool:
    first_state = first.state_dict()
    second_state = second.state_dict()
    if first_state.keys() != second_state.keys():
        return False
    return all(
        torch.equal(value.cpu(), second_state[key].cpu())
        for key, value in first_state.items()
        if torch.is_tensor(value)
    )


def _get_address(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.data_ptr()


def _copy_model(model: nn.Module) -> nn.Module:
    """Copy a model. The classic `weight_norm` and pruning leave computed weights, which `deepcopy` alone refuses."""
    copies = {}
    for module in model.modules():
        for attribute in vars(module).values():
            if torch.is_tensor(attribute) and not attribute.is_leaf:
                copies[id(attribute)] = attribute.detach().clone()
    return copy.deepcopy(model, copies)


def _restore_tied_weights(state: dict[str, torch.Tensor], model: nn.Module) -> dict[str, torch.Tensor]:
    """Add the other names of tied weights, which safetensors keeps under only one."""
    model_state = model.state_dict(keep_vars=True)
    values_by_id = {id(model_state[key]): value for key, value in state.items() if key in model_state}
    return {key: values_by_id[id(value)] for key, value in model_state.items() if id(value) in values_by_id} | state


def _rename_with_transformers(state: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Let Transformers load the weights. It saves some under other names than its models have."""
    with preserve_rng_state(), suppress(RuntimeError, ValueError, TypeError, AttributeError):
        loaded, loading_info = type(model).from_pretrained(
            None, config=copy.deepcopy(model.config), state_dict=dict(state), output_loading_info=True
        )
        if not (loading_info["missing_keys"] or loading_info["mismatched_keys"]):
            return loaded.state_dict()
    return state


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """Read one file, or all the shards in a folder."""
    files = sorted(path.glob("model*.safetensors")) if path.is_dir() else [path]
    try:
        return {key: value for file in files or [path / "model.safetensors"] for key, value in load_file(file).items()}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a readable safetensors file ({error}). Pickles are never opened, so load other "
            "checkpoints yourself, and pass the state dict."
        ) from error
