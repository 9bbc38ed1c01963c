"""Turn the forms in which users give a head into arrays. A module is read by calling it, not by its attributes."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from pentimento.common import InputError
from pentimento.common.linear import AFFINE, HeadForm, find_form
from pentimento.common.objectives.base import Objective
from pentimento.common.pytorch.state import inspection_mode
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.features import find_module
from pentimento.continual.pytorch.reading.forward import get_device, iter_tensors

Values: TypeAlias = torch.Tensor | ArrayLike
HeadArrays: TypeAlias = tuple[Values, Values | None] | tuple[Values, Values | None, Values]

Head: TypeAlias = nn.Module | str | Callable[[], nn.Module | HeadArrays]
"""A linear or cosine module, its name in the model, or a function that returns the module,
`(weight, bias)` or `(weight, bias, classes)`. Names and functions are looked up afresh each time."""

Classes: TypeAlias = Values | Callable[[], Values]
"""What each row of a head stands for, or a function that returns that."""

# Test inputs are this large, which lifts the weights above the rounding of the bias.
_TEST_INPUT_SIZE = 64.0


class LinearMap(NamedTuple):
    """What a head computes: `weight` (rows, units) and `bias` (rows,), on features as its `form` reads them."""

    weight: np.ndarray
    bias: np.ndarray
    form: HeadForm

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.form.transform_features(features) @ self.weight.T + self.bias


def resolve_head(model: nn.Module, head: Head) -> nn.Module | HeadArrays:
    """Return the module, or the tuple of arrays, that `head` stands for now."""
    resolved: object = head
    if isinstance(head, str):
        resolved = find_module(model, head)
    elif callable(head) and not isinstance(head, nn.Module):
        resolved = head()
    if not isinstance(resolved, tuple | nn.Module):
        raise InputError(
            f"The head is a {type(resolved).__name__}. Pass a module, the name of a module, or a (weight, bias) pair."
        )
    return resolved


def extract_linear_map(head: nn.Module | HeadArrays, input_sizes: list[int]) -> LinearMap:
    """Extract what a head computes now. `input_sizes` are the numbers of features to try, if it does not say."""
    if isinstance(head, tuple):
        return _build_linear_map(head[0], head[1], AFFINE)
    with inspection_mode(head):
        is_customized = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
        if type(head) is nn.Linear and not is_customized:
            return _build_linear_map(head.weight, head.bias, find_form(biased=head.bias is not None))
        declared_sizes = [module.in_features for module in head.modules() if isinstance(module, nn.Linear)]
        for input_size in dict.fromkeys([*declared_sizes[:1], *input_sizes]):
            linear_map = _extract_by_calling(head, input_size)
            if linear_map is not None:
                return linear_map
    raise InputError(
        f"The head is a {type(head).__name__}, which is not one linear layer or a cosine head. Pass its last "
        "nn.Linear and record that layer's input. Or leave out head=, so that a linear probe is used in its place."
    )


def get_named_classes(head: nn.Module | HeadArrays | None, classes: Classes | None) -> np.ndarray | None:
    """Return the class of each of the head's rows, if the user has given them."""
    if isinstance(head, tuple) and len(head) == 3:
        values: Values | None = head[2]
    else:
        values = classes() if callable(classes) else classes
    return None if values is None else as_array(values)


def check_rows(
    task: str, n_rows: int, classes: np.ndarray, classes_are_named: bool, objective: Objective, targets: np.ndarray
) -> None:
    """Refuse a head whose rows do not answer the task's targets."""
    row_classes = classes.tolist()
    labels = objective.labels(targets).tolist()
    if len(set(row_classes)) != len(row_classes) or len(row_classes) != objective.count_labels(n_rows):
        raise InputError(f"The head of task '{task}' has {n_rows} rows but {len(set(row_classes))} classes.")
    missing_labels = set(labels) - set(row_classes)
    if objective.exclusive and missing_labels:
        raise InputError(
            f"Task '{task}' has label {min(missing_labels)!r}, but its head's rows stand for {row_classes[0]!r} to "
            f"{row_classes[-1]!r}. Pass classes= with the label of each row, written as in your data, or objective= if "
            "these are not classes. To show names in reports, use the names both as labels and in classes=."
        )
    if not objective.exclusive and (missing_labels or (n_rows != len(labels) and not classes_are_named)):
        raise InputError(
            f"The targets of task '{task}' have {len(labels)} columns, which its head's {n_rows} rows do not match. "
            "Pass classes= with the number of the column that each row predicts."
        )


def get_precision(*tensors: torch.Tensor) -> float:
    """Return the relative error that rounding alone can leave in results that are made of these tensors."""
    precision = 1e-3 if any(tensor.is_cuda for tensor in tensors) else 1e-5  # GPUs may multiply in TF32.
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() < 4:
            precision = max(precision, torch.finfo(tensor.dtype).eps)
    return precision


def tables_agree(actual: np.ndarray, expected: np.ndarray, precision: float) -> bool:
    """Tell whether two matrices differ, beyond rounding, by under 1% of how the rows of `expected` vary."""
    if actual.shape != expected.shape:
        return False
    spread = np.linalg.norm(expected - expected.mean(0))
    magnitude = np.abs(expected)
    beyond_rounding = (np.abs(actual - expected) - 2 * precision * magnitude).clip(min=0)
    return bool(np.linalg.norm(beyond_rounding) <= (0.01 + 4 * precision) * spread)


def _build_linear_map(weight: Values, bias: Values | None, form: HeadForm) -> LinearMap:
    weight_array = np.atleast_2d(_to_single_precision(weight))
    if bias is None:
        return LinearMap(weight_array, np.zeros(len(weight_array), weight_array.dtype), form)
    return LinearMap(weight_array, np.atleast_1d(_to_single_precision(bias)), form)


def _extract_by_calling(head: nn.Module, input_size: int) -> LinearMap | None:
    """Read a head's weight by calling it on each unit alone. Return None unless random features confirm the result."""
    float_parameters = (parameter for parameter in head.parameters() if parameter.is_floating_point())
    reference = next(float_parameters, torch.zeros(1))  # Inputs get its dtype.

    def compute_logits(features: torch.Tensor) -> np.ndarray:
        batches = []
        for batch in features.split(1024):
            logits = next(iter_tensors(head(batch.to(get_device(head), reference.dtype))))
            batches.append(logits.reshape(len(logits), -1))
        return as_array(torch.cat(batches)).astype(float)

    # The random features have four different lengths, which tells a cosine head from a linear one.
    random_features = torch.randn(24, input_size, generator=torch.Generator().manual_seed(0))
    random_features = random_features.to(reference.dtype).float()
    random_features *= 2.0 ** (torch.arange(24)[:, None] % 4 - 2)
    try:
        positive = compute_logits(_TEST_INPUT_SIZE * torch.eye(input_size))
        negative = compute_logits(-_TEST_INPUT_SIZE * torch.eye(input_size))
        expected = compute_logits(random_features)
        bias = (expected + compute_logits(-random_features)).mean(0) / 2
    except (RuntimeError, TypeError, ValueError, IndexError, StopIteration):
        return None
    unit_responses = (positive - negative).T / 2  # (rows, units)
    precision = get_precision(reference)
    has_bias = bool(bias.any()) or any(name.endswith("bias") for name, _ in head.named_parameters())

    for normalised in (False, True):
        weight = unit_responses if normalised else unit_responses / _TEST_INPUT_SIZE
        row_norms = np.linalg.norm(weight, axis=1)
        has_equal_rows = len(weight) > 1 and np.ptp(row_norms) < 10 * precision * row_norms.mean()
        form = find_form(biased=has_bias, equal_rows=has_equal_rows, normalised=normalised)
        linear_map = LinearMap(weight.astype(np.float32), bias.astype(np.float32), form)
        if tables_agree(linear_map(random_features.numpy()), expected, precision):
            return linear_map
    return None


def _to_single_precision(value: Values) -> np.ndarray:
    """Copy to NumPy. A tensor becomes float32, and an array keeps its dtype."""
    return as_array(value.float() if isinstance(value, torch.Tensor) else value)
