"""Lay the runs of a sweep out as one dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pentimento.theory.measures import AXES

_COUNTED_FROM = {"task": 1, "task2": 1, "phase": 1, "unit": 0, "unit2": 0, "teacher_unit": 0, "teacher_unit2": 0}
_RENAMED = {"time": "task_time", "heads": "head_mode"}  # Settings whose names the result uses already.


def stack(runs: Sequence[Mapping[str, np.ndarray]]) -> xr.Dataset:
    """Several runs along a first axis, `run`."""
    return xr.Dataset(_join([{name: np.asarray(values)[None] for name, values in run.items()} for run in runs]))


def gather(
    parts: Sequence[xr.Dataset], axes: Mapping[str, list[Any]], seeds: list[int], horizons: Sequence[int]
) -> xr.Dataset:
    """Stacks of runs, in which the seed varies slowest, with an axis for each swept setting and the seed."""
    joined = _join([{str(name): part.variables[name].values for name in part.data_vars} for part in parts])
    repeated = np.r_[False, (np.diff(joined["step"][1]) == 0).all(0)]
    coordinates: dict[str, Any] = {_RENAMED.get(name, name): _labels(values) for name, values in axes.items()}
    leading, shape = [*coordinates, "seed"], [len(seeds), *map(len, axes.values())]
    variables: dict[str, Any] = {}
    for name, (_, values) in joined.items():
        values = values.compress(~repeated, 1 + AXES[name].index("time")) if "time" in AXES[name] else values
        if name in ("step", "tau", "end_step") and (values == values[0]).all():
            coordinates[name] = AXES[name], values[0]
        else:
            values = np.moveaxis(values.reshape(*shape, *values.shape[1:]), 0, len(axes))
            group = coordinates if name in ("step", "tau", "end_step") else variables
            group[name] = [*leading, *AXES[name]], values
        for axis, size in zip(AXES[name], joined[name][1].shape[1:], strict=True):
            if axis in _COUNTED_FROM:
                coordinates[axis] = _COUNTED_FROM[axis] + np.arange(size)
    return xr.Dataset(variables, coordinates | {"seed": seeds} | ({"horizon": list(horizons)} if horizons else {}))


def _join(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """Concatenate along the first axis. A shorter run repeats its end; a unit or task it lacks is zeros."""
    names = [name for name in AXES if any(name in part for part in parts)]
    sizes: dict[str, int] = {}
    for part in parts:
        for name, values in part.items():
            for axis, size in zip(AXES[name], values.shape[1:], strict=True):
                sizes[axis] = max(size, sizes.get(axis, 0))

    def padded(name: str, part: Mapping[str, np.ndarray]) -> np.ndarray:
        values = part[name] if name in part else np.zeros((len(part["step"]), *[1] * len(AXES[name])), int)
        for index, axis in enumerate(AXES[name], start=1):
            if missing := sizes[axis] - values.shape[index]:
                widths = [(0, missing * (other == index)) for other in range(values.ndim)]
                values = np.pad(values, widths, "edge") if axis in ("time", "phase") else np.pad(values, widths)
        return values

    return {name: (("run", *AXES[name]), np.concatenate([padded(name, part) for part in parts])) for name in names}


def _labels(values: list[Any]) -> list[Any]:
    """An axis that NetCDF can hold. `None` is off, so among numbers it is 0; lists become text."""
    numbers = [0 if value is None else value for value in values]
    if all(isinstance(value, int | float) for value in numbers) and len(set(numbers)) == len(values):
        return numbers
    return [str(list(value) if isinstance(value, tuple) else value) for value in values]
