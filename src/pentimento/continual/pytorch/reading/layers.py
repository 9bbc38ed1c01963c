"""Choosing which layers of a model to look at, where the user has not said."""

import numpy as np
from torch import nn

from pentimento.continual.pytorch.reading.calling import Forward, Inputs
from pentimento.continual.pytorch.reading.features import OUTPUT, Pool, Tap

_MOST_LAYERS = 8


def default_layers(model: nn.Module, batch: Inputs, pool: Pool, forward: Forward | None) -> list[str]:
    """The model's blocks in the order they run, without its last layer, thinned to `_MOST_LAYERS`."""
    total = _size(model)

    def blocks(module: nn.Module, prefix: str) -> list[str]:
        names = []
        for name, child in module.named_children():
            container = any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in child.modules())
            container = (container and not isinstance(module, nn.ModuleList)) or _size(child) > 0.8 * total
            if container and any(map(_size, child.children())):
                names += blocks(child, f"{prefix}{name}.")
            elif _size(child):
                names.append(prefix + name)
        return names

    names = Tap(model, blocks(model, "") or [OUTPUT], pool).usable(batch, forward)
    if names and isinstance(dict(model.named_modules()).get(names[-1]), nn.Linear):
        names.pop()
    names = names or [OUTPUT]
    return [names[at] for at in np.unique(np.linspace(0, len(names) - 1, _MOST_LAYERS).round().astype(int))]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
