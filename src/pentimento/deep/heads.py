"""Turning the ways that users hold a head into arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from pentimento.core.errors import InputError
from pentimento.deep.features import find_module

Head = nn.Module | str | Callable[[], Any]
"""A linear module, its name in the model, or a function that returns the module,
`(weight, bias)` or `(weight, bias, classes)`. Names and functions are looked up afresh each time."""

_TRANSPARENT = nn.Dropout | nn.Identity | nn.Flatten


def resolve(model: nn.Module, head: Head) -> Any:
    """The `nn.Linear`, or the tuple of arrays, that `head` stands for now."""
    found = find_module(model, head) if isinstance(head, str) else head
    if callable(found) and not isinstance(found, nn.Module):
        found = found()
    if isinstance(found, tuple | nn.Linear):
        return found
    if isinstance(found, nn.Sequential):
        working = [module for module in found if not isinstance(module, _TRANSPARENT)]
        if len(working) == 1:
            return resolve(model, working[0])
    raise InputError(
        f"The head is a {type(found).__name__}, not one linear layer. Give its last nn.Linear and record "
        "that layer's input, or leave the head out so that a probe stands in for it."
    )


def head_arrays(model: nn.Module, head: Head, classes: Any = None) -> dict[str, np.ndarray]:
    """A copy of the head's `weight` (rows, units), `bias` (rows,) and `classes`."""
    found = resolve(model, head)
    weight, bias, *own = found if isinstance(found, tuple) else (found.weight, found.bias)
    weight = _array(weight)
    classes = own[0] if own else classes() if callable(classes) else classes
    return {
        "weight": weight,
        "bias": np.zeros(len(weight), weight.dtype) if bias is None else _array(bias),
        "classes": np.arange(max(len(weight), 2)) if classes is None else _array(classes),
    }


def check_classes(task: str, arrays: dict[str, np.ndarray], labels: np.ndarray) -> None:
    """Refuse a head that has no row for one of the task's labels."""
    classes = arrays["classes"].tolist()
    if len(classes) != max(len(arrays["weight"]), 2):
        raise InputError(f"The head of task '{task}' has {len(arrays['weight'])} rows but {len(classes)} classes.")
    if strays := set(labels.tolist()) - set(classes):
        raise InputError(
            f"Task '{task}' has label {min(strays)!r}, but its head's rows stand for {classes[0]!r} to "
            f"{classes[-1]!r}. Pass classes= with the label of each row."
        )


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy().copy()
    return np.array(value)
