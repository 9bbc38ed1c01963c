"""Find, by running the model, which axes of a layer hold examples, units and positions, and pool the positions."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

POOLS = ("mean", "first", "last", "flatten")
"""The ways to pool that users can ask for."""

OTHER_POOLS = ("max", "first position", "last position", "mean position")
"""Further ways in which a model may pool for its head. A position counts whether it is padding or not."""

# Each try costs a forward pass.
_MAX_PARAMETERS_TRIED = 8


class LayerAxes(NamedTuple):
    """The axes of examples and of units. Any others are positions: tokens, or places in a map."""

    examples: int
    units: int

    def pool(self, value: torch.Tensor, pool: str, get_mask: Callable[[int], torch.Tensor | None]) -> torch.Tensor:
        """Pool `value` to (examples, units). `get_mask` gives the mask of real tokens for a length, if there is one."""
        if value.ndim <= 2 or pool == "flatten":
            return value.movedim(self.examples, 0).reshape(value.shape[self.examples], -1)
        is_feature_map = value.ndim > 3 or self.units != 2
        value = value.movedim((self.examples, self.units), (0, -1)).flatten(1, -2)  # (examples, positions, units)
        if is_feature_map and pool in POOLS:
            return value.mean(1)

        mask = None if is_feature_map or pool.endswith("position") else get_mask(value.shape[1])
        if mask is None:
            mask = torch.ones_like(value[..., 0], dtype=torch.bool)
        mask = mask.to(value.device)
        if pool.startswith("mean"):
            return value.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        if pool == "max":
            return value.masked_fill(~mask[..., None], -torch.inf).amax(1)
        position = mask.int().argmax(1) if pool.startswith("first") else -1 - mask.flip(1).int().argmax(1)
        return value[torch.arange(len(value)), position]


def find_examples_axis(shapes: Sequence[Sequence[int]], batch_sizes: Sequence[int]) -> int | None:
    """Find the one axis whose size is the batch size in each of some batches."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if list(sizes) == list(batch_sizes)]
    return axes[0] if len(axes) == 1 else None


def find_units_axis(
    value: torch.Tensor, examples_axis: int, earlier_modules: Sequence[nn.Module], recompute: Callable[[], torch.Tensor]
) -> int | None:
    """Find the axis along which `value` has the units of the modules that ran before it, or None if that is unclear.

    One unit's parameter is changed, and the layer is recomputed. That changes every position, but only one unit. Where
    parameters cannot be changed, the axis that alone has their size will do.
    """
    axes = [axis for axis in range(value.ndim) if axis != examples_axis and value.shape[axis] > 1]
    parameters = list(_iter_unit_parameters(earlier_modules))[:_MAX_PARAMETERS_TRIED]
    for parameter in parameters:
        if parameter.is_meta or parameter.is_inference() or not parameter.is_floating_point():
            continue
        original = parameter[0].clone()
        try:
            parameter[0] += 1 + 3 * original.abs().max()
            squared_change = (recompute() - value).nan_to_num() ** 2
        finally:
            parameter[0] = original
        ranking = sorted((_measure_concentration(squared_change, axis), axis) for axis in axes)
        if ranking:
            best_concentration, best_axis = ranking.pop()
            runner_up = max((concentration for concentration, _ in ranking), default=0)
            if best_concentration > 0.3 + runner_up:
                return best_axis

    last_module = earlier_modules[-1] if earlier_modules else None
    if isinstance(
        last_module, nn.RNNBase
    ):  # Its parameters hold several gates, so their size is not that of the units.
        n_directions = 2 if last_module.bidirectional else 1
        sizes = [(last_module.proj_size or last_module.hidden_size) * n_directions]
    else:
        sizes = [len(parameter) for parameter in parameters[:1]]
    return find_axis_of_size(value, examples_axis, sizes)


def find_axis_of_size(value: torch.Tensor, examples_axis: int, sizes: Sequence[int]) -> int | None:
    """Find the one axis, besides that of the examples, that has one of these sizes."""
    axes = [axis for axis, size in enumerate(value.shape) if axis != examples_axis and size in sizes]
    return axes[0] if len(axes) == 1 or (axes and value.shape[axes[0]] == 1) else None


def _iter_unit_parameters(modules: Sequence[nn.Module]) -> Iterator[torch.Tensor]:
    """Yield for each module, latest first, a view of one parameter whose first axis is the module's units."""
    for module in reversed(modules):
        parameters = [parameter.data for parameter in module.parameters() if parameter.ndim]
        vectors = [parameter for parameter in parameters if parameter.ndim == 1]
        if isinstance(module, nn.RNNBase) and not module.bias:
            input_weights = [parameter.data for name, parameter in module.named_parameters() if "weight_ih" in name]
            yield input_weights[-1]
        elif vectors:
            yield vectors[-1]
        elif parameters:
            rows_are_units = hasattr(module, "out_features") or hasattr(module, "out_channels")
            yield parameters[-1] if rows_are_units else parameters[-1].movedim(-1, 0)


def _measure_concentration(change: torch.Tensor, axis: int) -> float:
    """Return 1 if all of the change is at one index along the axis, and 0 if it is spread evenly."""
    totals = change.movedim(axis, 0).flatten(1).sum(1)
    if not totals.any():
        return 0.0
    even_share = 1 / len(totals)
    return float((totals.max() / totals.sum() - even_share) / (1 - even_share))
