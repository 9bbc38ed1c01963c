"""Choose which layers of a model to look at, where the user has not said."""

import numpy as np
from torch import nn

from pentimento.continual.pytorch.reading.features import OUTPUT, FeatureExtractor, Pool
from pentimento.continual.pytorch.reading.forward import Forward, Inputs

# Each layer is probed on its own, so a deep model's blocks are thinned to this many.
_MAX_LAYERS = 8


def choose_default_layers(model: nn.Module, batch: Inputs, pool: Pool, forward: Forward | None) -> list[str]:
    """List up to `_MAX_LAYERS` of the model's blocks, in the order in which they run, without a last linear layer."""
    blocks = _list_blocks(model, "", _count_parameters(model))
    names = FeatureExtractor(model, blocks or [OUTPUT], pool).find_usable_layers(batch, forward)
    if names and isinstance(dict(model.named_modules()).get(names[-1]), nn.Linear):
        names.pop()
    if not names:
        return [OUTPUT]
    indices = np.unique(np.linspace(0, len(names) - 1, _MAX_LAYERS).round().astype(int))
    return [names[index] for index in indices]


def _list_blocks(module: nn.Module, prefix: str, n_model_parameters: int) -> list[str]:
    """Name the children that have parameters. A child that is only a container is replaced by its own blocks."""
    names = []
    for name, child in module.named_children():
        holds_list = any(isinstance(submodule, nn.ModuleList | nn.ModuleDict) for submodule in child.modules())
        is_list_item = isinstance(module, nn.ModuleList)
        is_most_of_model = _count_parameters(child) > 0.8 * n_model_parameters
        is_container = (holds_list and not is_list_item) or is_most_of_model
        if is_container and any(_count_parameters(grandchild) for grandchild in child.children()):
            names += _list_blocks(child, f"{prefix}{name}.", n_model_parameters)
        elif _count_parameters(child):
            names.append(prefix + name)
    return names


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
