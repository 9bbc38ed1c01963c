"""Lay the runs of a sweep out as one dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pentimento.theory.measures import AXES

_FIRST_LABELS = {"task": 1, "task2": 1, "phase": 1, "unit": 0, "unit2": 0, "teacher_unit": 0, "teacher_unit2": 0}
"""The axes that are labelled by counting, and where each count starts."""
_RENAMED_SETTINGS = {"time": "task_time", "heads": "head_mode"}
"""Settings whose names the result uses already."""
_CLOCK_VARIABLES = ("step", "tau", "end_step")
"""These become coordinates. If all runs agree on one, it has no axes for the sweep."""


def stack_runs(runs: Sequence[Mapping[str, np.ndarray]]) -> xr.Dataset:
    """Stack several runs' variables along a first axis, `run`."""
    batches = []
    for variables in runs:
        batches.append({name: np.asarray(values)[None] for name, values in variables.items()})
    return xr.Dataset({name: (("run", *AXES[name]), values) for name, values in _concatenate(batches).items()})


def assemble_result(
    stacks: Sequence[xr.Dataset], swept: Mapping[str, list[Any]], seeds: list[int], horizons: Sequence[int]
) -> xr.Dataset:
    """Join stacks of runs, in which the seed varies slowest, with an axis for each swept setting and the seed."""
    batches = []
    for stack in stacks:
        batches.append({str(name): stack.variables[name].values for name in stack.data_vars})
    arrays = _concatenate(batches)
    repeats_previous_step = np.r_[False, (np.diff(arrays["step"]) == 0).all(0)]

    coordinates: dict[str, Any] = {
        _RENAMED_SETTINGS.get(name, name): _to_labels(values) for name, values in swept.items()
    }
    sweep_axes = [*coordinates, "seed"]
    sweep_shape = [len(seeds), *map(len, swept.values())]
    variables: dict[str, Any] = {}
    for name, values in arrays.items():
        own_axes = AXES[name]
        if "time" in own_axes:
            values = values.compress(~repeats_previous_step, 1 + own_axes.index("time"))
        own_shape = values.shape[1:]

        if name in _CLOCK_VARIABLES and (values == values[0]).all():
            coordinates[name] = (own_axes, values[0])
        else:
            with_seed_last = np.moveaxis(values.reshape(*sweep_shape, *own_shape), 0, len(swept))
            destination = coordinates if name in _CLOCK_VARIABLES else variables
            destination[name] = ([*sweep_axes, *own_axes], with_seed_last)
        for axis, size in zip(own_axes, own_shape, strict=True):
            if axis in _FIRST_LABELS:
                coordinates[axis] = _FIRST_LABELS[axis] + np.arange(size)

    coordinates["seed"] = seeds
    if horizons:
        coordinates["horizon"] = list(horizons)
    return xr.Dataset(variables, coordinates)


def _concatenate(batches: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate each variable along its first axis, padded to the largest size of each other axis."""
    sizes: dict[str, int] = {}
    for batch in batches:
        for name, values in batch.items():
            for axis, size in zip(AXES[name], values.shape[1:], strict=True):
                sizes[axis] = max(size, sizes.get(axis, 0))
    names = [name for name in AXES if any(name in batch for batch in batches)]
    return {name: np.concatenate([_pad_variable(batch, name, sizes) for batch in batches]) for name in names}


def _pad_variable(batch: Mapping[str, np.ndarray], name: str, sizes: Mapping[str, int]) -> np.ndarray:
    """Bring a variable up to `sizes`. A shorter run repeats its end; whatever else it lacks is zeros."""
    if name in batch:
        values = batch[name]
    else:
        n_runs = len(batch["step"])
        values = np.zeros([n_runs] + [1] * len(AXES[name]), int)
    for index, axis in enumerate(AXES[name], start=1):
        n_missing = sizes[axis] - values.shape[index]
        if n_missing:
            padding = [(0, 0)] * values.ndim
            padding[index] = (0, n_missing)
            values = np.pad(values, padding, "edge") if axis in ("time", "phase") else np.pad(values, padding)
    return values


def _to_labels(values: list[Any]) -> list[Any]:
    """Make labels that NetCDF can hold. `None` means off, so among numbers it is 0; lists become text."""
    numbers = [0 if value is None else value for value in values]
    if all(isinstance(value, int | float) for value in numbers) and len(set(numbers)) == len(values):
        return numbers
    return [str(list(value) if isinstance(value, tuple) else value) for value in values]
