"""Repaired readouts in the shape of the heads that they replace."""

import json

import numpy as np
import xarray as xr
from safetensors.numpy import save_file

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike, atomic
from pentimento.diagnosis.readout import Readout

FORMAT_VERSION = 1
_NEVER = -1e4  # A logit that never wins, and that float16 can hold.


def as_head(readout: Readout, classes: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`weight` and `bias` for a head of `rows` rows that stand for `classes`; one row is a two-class logit."""
    weight, bias = np.zeros((len(classes), readout.weight.shape[1])), np.full(len(classes), _NEVER)
    known = np.isin(classes, readout.classes)
    sources = readout.rows_of(classes[known])
    weight[known], bias[known] = readout.weight[sources], readout.bias[sources]
    return (np.diff(weight, axis=0), np.diff(bias)) if rows == 1 else (weight, bias)


def save_heads(result: xr.Dataset, path: PathLike) -> None:
    """Write the repaired heads of a result as safetensors: `<task>.weight` and `<task>.bias`, in float32.

    Rows are in the order of the original heads. The metadata's `classes` is JSON: each task's row labels.
    """
    if "classes" not in getattr(result, "attrs", {}):
        raise InputError("save_heads takes the result of realign, or of diagnose_finetuning with new_data.")
    tensors = {}
    for task in result["task"].values:
        weight, bias = result["weight"].sel(task=task).values, result["bias"].sel(task=task).values
        rows, units = ~np.isnan(bias), ~np.isnan(weight[0])
        tensors[f"{task}.weight"] = np.ascontiguousarray(weight[rows][:, units], np.float32)
        tensors[f"{task}.bias"] = bias[rows].astype(np.float32)
    metadata = {"format_version": str(FORMAT_VERSION), "classes": result.attrs["classes"]}
    with atomic(path) as temporary:
        save_file(tensors, temporary, metadata)


def heads_dataset(heads: dict[str, tuple[np.ndarray, np.ndarray]], classes: dict[str, np.ndarray]) -> xr.Dataset:
    """Heads by task as `weight` (task, row, feature) and `bias` (task, row), padded with NaN."""
    rows, units = np.max([weight.shape for weight, _ in heads.values()], axis=0)
    weights, biases = np.full((len(heads), rows, units), np.nan), np.full((len(heads), rows), np.nan)
    for at, (weight, bias) in enumerate(heads.values()):
        weights[at, : len(weight), : weight.shape[1]], biases[at, : len(bias)] = weight, bias
    labels = json.dumps({name: each.tolist() for name, each in classes.items()})
    variables = {"weight": (("task", "row", "feature"), weights), "bias": (("task", "row"), biases)}
    return xr.Dataset(variables, {"task": list(heads)}, {"classes": labels})
