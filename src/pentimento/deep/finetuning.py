"""Recording a run of two phases from a model before and after fine-tuning."""

import copy
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from pentimento.core.errors import InputError
from pentimento.deep.examples import Inputs, check_limit, draw, freeze, thaw
from pentimento.deep.features import OUTPUT, Forward, Pool, Tap
from pentimento.deep.heads import Head, check_classes, head_arrays, resolve
from pentimento.diagnosis.run import Run
from pentimento.repair.drift import Current

TASK = "old task"
_MOST_LAYERS = 8


def two_phases(
    before: Any,
    after: Any,
    data: Mapping[str, Any],
    *,
    head: Head | None,
    model: nn.Module | None,
    layers: str | Sequence[str] | None,
    classes: Any,
    pool: Pool,
    forward: Forward | None,
    max_examples: int | None,
) -> tuple[list[Run], Current | None]:
    """A run for each layer, the head's last; and that layer's features of `data["new"]`, before and after.

    `data` has "train" and "test" for the old task, and optionally "new".
    """
    check_limit(max_examples)
    template = next((each for each in (model, before, after) if isinstance(each, nn.Module)), None)
    head_name = _name_of(head, [before, model, after])
    models = [_as_model(each, template, role, head_name) for each, role in ((before, "before"), (after, "after"))]
    if isinstance(head, nn.Module) and head_name and not isinstance(before, nn.Module):
        head = head_name  # The head's weights are then those in the state dict.
    forwards = [None if forward is None else _bound(forward, each) for each in models]
    with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
        folders = {split: Path(scratch, split) for split in data}
        labels = {
            split: freeze(draw(examples, f"the {split} data", max_examples, split != "new"), folders[split])
            for split, examples in data.items()
        }
        batch = next(thaw(folders["train"]))
        names = (
            _default_layers(models[0], batch, pool, forwards[0]) if layers is None else Tap(models[0], layers).layers
        )
        readout = {} if head is None else head_arrays(models[0], head, classes)
        if head is not None:
            check_classes(TASK, readout, labels["train"])
            read = _head_layer(Tap(models[0], names, pool), head, batch, forwards[0])
            read = read or (OUTPUT if layers is None else names[-1])
            names = [*(name for name in names if name != read), read]
        features = {
            (split, phase): Tap(each, names[-1:] if split == "new" else names, pool).read(thaw(folder), forwards[phase])
            for split, folder in folders.items()
            for phase, each in enumerate(models)
        }
    runs = []
    for name in names:
        arrays = {"onset": np.array(0)} | (readout if name == names[-1] else {})
        for split in ("train", "test"):
            arrays[f"labels_{split}"] = labels[split]
            arrays |= {f"{phase}/{split}": features[split, phase][name] for phase in (0, 1)}
        runs.append(Run({f"{TASK}/{key}": value for key, value in arrays.items()}, "fine-tuning", name))
    if "new" not in data:
        return runs, None
    return runs, Current(features["new", 0][names[-1]], features["new", 1][names[-1]], labels["new"])


def _bound(forward: Forward, model: nn.Module) -> Forward:
    return lambda *arguments, **keywords: forward(model, *arguments, **keywords)


def _name_of(head: Head | None, owners: list[Any]) -> str | None:
    modules = (pair for owner in owners if isinstance(owner, nn.Module) for pair in owner.named_modules())
    return head if isinstance(head, str) else next((name for name, module in modules if module is head), None)


def _as_model(given: Any, template: nn.Module | None, role: str, head_name: str | None) -> nn.Module:
    """`given` itself, or a copy of `template` with those weights. Fine-tuning may have replaced the head."""
    if isinstance(given, nn.Module):
        return given
    if isinstance(given, str | os.PathLike):
        try:
            given = load_file(given)
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{given} is not a readable safetensors file ({error}). Pickles are never opened: load other "
                "checkpoints yourself, and pass the state dict."
            ) from error
    if not isinstance(given, Mapping) or template is None:
        raise InputError(f"'{role}' must be a model, or a state dict or safetensors file together with model=.")
    model = copy.deepcopy(template)
    state = dict(given)
    if role == "after" and head_name:
        state = {key: value for key, value in state.items() if not key.startswith(f"{head_name}.")}
        state |= model.get_submodule(head_name).state_dict(prefix=f"{head_name}.")
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"The weights given as '{role}' do not fit the model. {error!s:.600}") from error
    return model


def _head_layer(tap: Tap, head: Head, batch: Inputs, forward: Forward | None) -> str | None:
    """The layer that the head reads, which may have to be its own input; None if the model never calls it."""
    linear = resolve(tap.model, head)
    matches = tap.read_by(linear, batch, forward) if isinstance(linear, nn.Module) else None
    if matches is None:
        return None
    return matches[-1] if matches else f"{_name_of(linear, [tap.model])}:input"


def _default_layers(model: nn.Module, batch: Inputs, pool: Pool, forward: Forward | None) -> list[str]:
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
