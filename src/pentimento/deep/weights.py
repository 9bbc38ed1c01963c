"""Models from the ways that users hold their weights."""

import copy
import os
from collections.abc import Mapping
from typing import TypeAlias

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike

Weights: TypeAlias = nn.Module | Mapping[str, torch.Tensor] | PathLike
"""A model, a state dict, or a safetensors file."""


def as_model(given: Weights, template: nn.Module | None, role: str, keep: str | None = None) -> nn.Module:
    """`given` itself, or a copy of `template` with those weights in all but its module `keep`."""
    if isinstance(given, nn.Module):
        return given
    state = _read(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(state, Mapping) or template is None:
        raise InputError(f"'{role}' must be a model, or a state dict or safetensors file together with model=.")
    model = copy.deepcopy(template)
    if keep:
        others = {key: value for key, value in state.items() if not key.startswith(f"{keep}.")}
        state = others | model.get_submodule(keep).state_dict(prefix=f"{keep}.")
    try:
        model.load_state_dict(dict(state))
    except RuntimeError as error:
        raise InputError(f"The weights given as '{role}' do not fit the model. {error!s:.600}") from error
    return model


def _read(path: PathLike) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a readable safetensors file ({error}). Pickles are never opened: load other "
            "checkpoints yourself, and pass the state dict."
        ) from error
