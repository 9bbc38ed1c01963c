"""Turning the ways that users hold a head into arrays."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from pentimento.core.errors import InputError
from pentimento.deep.examples import as_array
from pentimento.deep.features import find_module
from pentimento.objectives.base import Objective

Values: TypeAlias = torch.Tensor | ArrayLike
Parts: TypeAlias = tuple[Values, Values | None] | tuple[Values, Values | None, Values]

Head: TypeAlias = nn.Module | str | Callable[[], nn.Module | Parts]
"""A linear module, its name in the model, or a function that returns the module,
`(weight, bias)` or `(weight, bias, classes)`. Names and functions are looked up afresh each time."""

Classes: TypeAlias = Values | Callable[[], Values]
"""What each row of a head stands for, or a function that returns that."""

_TRANSPARENT = nn.Dropout | nn.Identity | nn.Flatten


class HeadArrays(NamedTuple):
    """`weight` (rows, units), `bias` (rows,), what the rows stand for, and whether the user said that."""

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray
    named: bool

    def by_part(self) -> dict[str, np.ndarray]:
        """The arrays under the names that a run gives them."""
        return {"weight": self.weight, "bias": self.bias, "classes": self.classes}


def resolve(model: nn.Module, head: Head) -> nn.Linear | Parts:
    """The `nn.Linear`, or the tuple of arrays, that `head` stands for now."""
    given = find_module(model, head) if isinstance(head, str) else head
    found = given() if callable(given) and not isinstance(given, nn.Module) else given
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


def head_arrays(model: nn.Module, head: Head, classes: Classes | None, objective: Objective) -> HeadArrays:
    """A copy of the head as it is now."""
    found = resolve(model, head)
    parts: Parts = found if isinstance(found, tuple) else (found.weight, found.bias)
    weight, bias = _single(parts[0]), parts[1]
    named = parts[2] if len(parts) == 3 else classes() if callable(classes) else classes
    return HeadArrays(
        weight,
        np.zeros(len(weight), weight.dtype) if bias is None else _single(bias),
        np.arange(objective.answers(len(weight))) if named is None else as_array(named),
        named is not None,
    )


def check_rows(task: str, head: HeadArrays, objective: Objective, targets: np.ndarray) -> None:
    """Refuse a head whose rows do not answer the task's targets."""
    rows, classes, labels = len(head.weight), head.classes.tolist(), objective.labels(targets).tolist()
    if len(classes) != objective.answers(rows):
        raise InputError(f"The head of task '{task}' has {rows} rows but {len(classes)} classes.")
    strays = set(labels) - set(classes)
    if objective.exclusive and strays:
        raise InputError(
            f"Task '{task}' has label {min(strays)!r}, but its head's rows stand for {classes[0]!r} to "
            f"{classes[-1]!r}. Pass classes= with the label of each row, or objective= if these are not classes."
        )
    if not objective.exclusive and (strays or (rows != len(labels) and not head.named)):
        raise InputError(
            f"The targets of task '{task}' have {len(labels)} columns, which its head's {rows} rows do not match. "
            "Pass classes= with the number of the column that each row answers."
        )


def _single(value: Values) -> np.ndarray:
    """Tensors are kept in single precision."""
    return as_array(value.float() if isinstance(value, torch.Tensor) else value)
