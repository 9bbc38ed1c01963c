"""Finding out, by running the model, which axes of a layer hold examples, units and positions; and pooling them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

POOLS = ("mean", "first", "last", "flatten")
"""The ones that users name."""

OTHER_POOLS = ("max", "first position", "last position", "mean position")
"""Further ways in which a model may pool for its head. A position counts whether it is padding or not."""

_MOST_TRIES = 8


class LayerAxes(NamedTuple):
    """The axes of examples and of units. Any others are positions: tokens, or places in a map."""

    examples: int
    units: int

    def pooled(self, value: torch.Tensor, pool: str, real: Callable[[int], torch.Tensor | None]) -> torch.Tensor:
        """(examples, units). `real` gives the mask of real tokens for a length, if there is one."""
        if value.ndim <= 2 or pool == "flatten":
            return value.movedim(self.examples, 0).reshape(value.shape[self.examples], -1)
        is_map = value.ndim > 3 or self.units != 2
        value = value.movedim((self.examples, self.units), (0, -1)).flatten(1, -2)  # (examples, positions, units)
        if is_map and pool in POOLS:
            return value.mean(1)
        mask = None if is_map or pool.endswith("position") else real(value.shape[1])
        mask = torch.ones_like(value[..., 0], dtype=torch.bool) if mask is None else mask.to(value.device)
        if pool.startswith("mean"):
            return value.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        if pool == "max":
            return value.masked_fill(~mask[..., None], -torch.inf).amax(1)
        token = mask.int().argmax(1) if pool.startswith("first") else -1 - mask.flip(1).int().argmax(1)
        return value[torch.arange(len(value)), token]


def examples_axis(shapes: Sequence[Sequence[int]], counts: Sequence[int]) -> int | None:
    """The one axis whose size is the number of examples, in each of some batches."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if list(sizes) == list(counts)]
    return axes[0] if len(axes) == 1 else None


def units_axis(
    value: torch.Tensor, examples: int, earlier: Sequence[nn.Module], again: Callable[[], torch.Tensor]
) -> int | None:
    """The axis along which `value` has the units of the modules that ran `earlier`, or None if that is unclear.

    One unit's parameter is changed, and the layer is computed `again`. That changes every position, but one unit.
    Where parameters cannot be changed, the axis that alone has their size will do.
    """
    axes = [axis for axis in range(value.ndim) if axis != examples and value.shape[axis] > 1]
    units = list(_unit_parameters(earlier))[:_MOST_TRIES]
    for parameter in units:
        if parameter.is_meta or parameter.is_inference() or not parameter.is_floating_point():
            continue
        kept = parameter[0].clone()
        try:
            parameter[0] += 1 + 3 * kept.abs().max()
            change = (again() - value).nan_to_num() ** 2
        finally:
            parameter[0] = kept
        focus = sorted((_focus(change, axis), axis) for axis in axes)
        if focus and focus[-1][0] > 0.3 + max((each for each, _ in focus[:-1]), default=0):
            return focus[-1][1]
    sizes = [len(parameter) for parameter in units[:1]]
    if earlier and isinstance(last := earlier[-1], nn.RNNBase):  # Its parameters hold several gates.
        sizes = [(last.proj_size or last.hidden_size) * (1 + last.bidirectional)]
    return axis_of_size(value, examples, sizes)


def axis_of_size(value: torch.Tensor, examples: int, sizes: Sequence[int]) -> int | None:
    """The one axis, besides the examples', that has one of these sizes."""
    axes = [axis for axis, size in enumerate(value.shape) if axis != examples and size in sizes]
    return axes[0] if len(axes) == 1 or (axes and value.shape[axes[0]] == 1) else None


def _unit_parameters(modules: Sequence[nn.Module]) -> Iterator[torch.Tensor]:
    """Of each module, latest first, a view of one parameter whose first axis is its units."""
    for module in reversed(modules):
        parameters = [each.data for each in module.parameters() if each.ndim]
        if isinstance(module, nn.RNNBase) and not module.bias:
            yield [each.data for name, each in module.named_parameters() if "weight_ih" in name][-1]
        elif vectors := [each for each in parameters if each.ndim == 1]:
            yield vectors[-1]
        elif parameters:
            rows_are_units = hasattr(module, "out_features") or hasattr(module, "out_channels")
            yield parameters[-1] if rows_are_units else parameters[-1].movedim(-1, 0)


def _focus(change: torch.Tensor, axis: int) -> float:
    """1 if all of the change is at one place along the axis, and 0 if it is spread evenly."""
    along = change.movedim(axis, 0).flatten(1).sum(1)
    return float((along.max() / along.sum() - 1 / len(along)) / (1 - 1 / len(along))) if along.any() else 0.0
