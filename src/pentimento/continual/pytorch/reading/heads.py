"""Turning the ways that users hold a head into arrays. A module is read by calling it, not by its attributes."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from pentimento.common import InputError
from pentimento.common.linear import AFFINE, Form, form_with
from pentimento.common.objectives.base import Objective
from pentimento.common.pytorch.state import observing
from pentimento.continual.pytorch.reading.calling import device_of, tensors_in
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.features import find_module

Values: TypeAlias = torch.Tensor | ArrayLike
Parts: TypeAlias = tuple[Values, Values | None] | tuple[Values, Values | None, Values]

Head: TypeAlias = nn.Module | str | Callable[[], nn.Module | Parts]
"""A linear or cosine module, its name in the model, or a function that returns the module,
`(weight, bias)` or `(weight, bias, classes)`. Names and functions are looked up afresh each time."""

Classes: TypeAlias = Values | Callable[[], Values]
"""What each row of a head stands for, or a function that returns that."""

_SIZE = 64.0  # Of the test inputs. It lifts the weights above the rounding of the bias.


class Linear(NamedTuple):
    """What a head computes: `weight` (rows, units) and `bias` (rows,), on features as its `form` reads them."""

    weight: np.ndarray
    bias: np.ndarray
    form: Form

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.form.reads(features) @ self.weight.T + self.bias


def resolve(model: nn.Module, head: Head) -> nn.Module | Parts:
    """The module, or the tuple of arrays, that `head` stands for now."""
    given = find_module(model, head) if isinstance(head, str) else head
    found = given() if callable(given) and not isinstance(given, nn.Module) else given
    if not isinstance(found, tuple | nn.Module):
        raise InputError(f"The head is a {type(found).__name__}. Give a module, its name, or (weight, bias).")
    return found


def linear_of(head: nn.Module | Parts, widths: list[int]) -> Linear:
    """The head as it is now. `widths` are those that it might read, if it does not say."""
    if isinstance(head, tuple):
        weight = np.atleast_2d(_single(head[0]))
        bias = np.zeros(len(weight), weight.dtype) if head[1] is None else np.atleast_1d(_single(head[1]))
        return Linear(weight, bias, AFFINE)
    own = [each.in_features for each in head.modules() if isinstance(each, nn.Linear)]
    with observing(head):
        if type(head) is nn.Linear and not (head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)):
            return linear_of((head.weight, head.bias), [])._replace(form=form_with(biased=head.bias is not None))
        for width in dict.fromkeys([*own[:1], *widths]):
            if found := _by_calling(head, width):
                return found
    raise InputError(
        f"The head is a {type(head).__name__}, which is not one linear layer or a cosine head. Give its last "
        "nn.Linear and record that layer's input, or leave the head out so that a probe stands in for it."
    )


def named_classes(head: nn.Module | Parts | None, classes: Classes | None) -> np.ndarray | None:
    """What the user says that the head's rows stand for."""
    named = head[2] if isinstance(head, tuple) and len(head) == 3 else classes() if callable(classes) else classes
    return None if named is None else as_array(named)


def check_rows(
    task: str, rows: int, classes: np.ndarray, named: bool, objective: Objective, targets: np.ndarray
) -> None:
    """Refuse a head whose rows do not answer the task's targets."""
    listed, labels = classes.tolist(), objective.labels(targets).tolist()
    if len(set(listed)) != len(listed) or len(listed) != objective.answers(rows):
        raise InputError(f"The head of task '{task}' has {rows} rows but {len(set(listed))} classes.")
    strays = set(labels) - set(listed)
    if objective.exclusive and strays:
        raise InputError(
            f"Task '{task}' has label {min(strays)!r}, but its head's rows stand for {listed[0]!r} to "
            f"{listed[-1]!r}. Pass classes= with the label of each row, or objective= if these are not classes."
        )
    if not objective.exclusive and (strays or (rows != len(labels) and not named)):
        raise InputError(
            f"The targets of task '{task}' have {len(labels)} columns, which its head's {rows} rows do not match. "
            "Pass classes= with the number of the column that each row answers."
        )


def precision_of(*tensors: torch.Tensor) -> float:
    """The relative error that rounding alone can leave in results made of these."""
    halves = [torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point() and each.element_size() < 4]
    return max([1e-3 if any(each.is_cuda for each in tensors) else 1e-5, *halves])  # GPUs may multiply in TF32.


def agree(one: np.ndarray, other: np.ndarray, precision: float) -> bool:
    """Whether two tables differ by under 1% of how their rows vary, beyond rounding."""
    if one.shape != other.shape:
        return False
    spread, size = np.linalg.norm(other - other.mean(0)), np.abs(other)
    beyond_rounding = (np.abs(one - other) - 2 * precision * size).clip(min=0)
    return bool(np.linalg.norm(beyond_rounding) <= (0.01 + 4 * precision) * spread)


def _by_calling(head: nn.Module, width: int) -> Linear | None:
    """Each unit alone, positive and negative, gives a column of the weight. Random features then test the result."""
    like = next((each for each in head.parameters() if each.is_floating_point()), torch.zeros(1))

    def call(features: torch.Tensor) -> np.ndarray:
        logits = (next(tensors_in(head(part.to(device_of(head), like.dtype)))) for part in features.split(1024))
        return as_array(torch.cat([each.reshape(len(each), -1) for each in logits])).astype(float)

    trial = torch.randn(24, width, generator=torch.Generator().manual_seed(0)).to(like.dtype).float()
    trial *= 2.0 ** (torch.arange(24)[:, None] % 4 - 2)
    try:
        up, down, wanted = call(_SIZE * torch.eye(width)), call(-_SIZE * torch.eye(width)), call(trial)
        middle = (wanted + call(-trial)).mean(0) / 2
    except (RuntimeError, TypeError, ValueError, IndexError, StopIteration):
        return None
    weight, precision = (up - down).T / 2, precision_of(like)
    biased = bool(middle.any()) or any(name.endswith("bias") for name, _ in head.named_parameters())
    for normalised, scaled in ((False, weight / _SIZE), (True, weight)):
        lengths = np.linalg.norm(scaled, axis=1)
        equal = len(scaled) > 1 and np.ptp(lengths) < 10 * precision * lengths.mean()
        form = form_with(biased=biased, equal_rows=equal, normalised=normalised)
        found = Linear(scaled.astype(np.float32), middle.astype(np.float32), form)
        if agree(found(trial.numpy()), wanted, precision):
            return found
    return None


def _single(value: Values) -> np.ndarray:
    """Tensors are kept in single precision."""
    return as_array(value.float() if isinstance(value, torch.Tensor) else value)
