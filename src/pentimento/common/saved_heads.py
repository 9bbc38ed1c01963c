"""Repaired readouts in the shape of the heads that they replace."""

import json
from collections.abc import Mapping

import numpy as np
import xarray as xr
from safetensors.numpy import save

from pentimento.common import InputError, PathLike, write_bytes_atomically
from pentimento.common.linear import HeadForm, Readout, normalise_rows, resize_columns

FORMAT_VERSION = 1


def reshape_for_saving(head: Readout, units: int, *, single_logit: bool) -> Readout:
    """Reshape `head` for a layer of width `units`; and to a `single_logit` for two classes, if the original had one."""
    weight = resize_columns(head.weight, units)
    if single_logit:
        return Readout(np.diff(weight, axis=0), np.diff(head.bias), head.classes)
    return Readout(weight, head.bias, head.classes)


def add_missing_classes(head: Readout, classes: np.ndarray, form: HeadForm, centre: np.ndarray) -> Readout:
    """Give `head` a row for each of `classes`, in their order. The classes that it lacked are kept from winning.

    They get the mean row, whose logit is never the largest. If all rows must have one norm, they point away from the
    features' `centre` instead.
    """
    missing = np.setdiff1d(classes, head.classes)
    if form.equal_rows:
        filler_row = -np.linalg.norm(head.weight, axis=1).mean() * normalise_rows(centre[None])[0]
    else:
        filler_row = head.weight.mean(0)
    filler_bias = head.bias.mean() - 1 if form.biased else head.bias.mean()
    weight = np.vstack([head.weight, np.tile(filler_row, (len(missing), 1))])
    bias = np.append(head.bias, np.full(len(missing), filler_bias))
    return Readout(weight, bias, np.concatenate([head.classes, missing])).reorder_classes(classes)


def why_nothing_to_save(result: xr.Dataset) -> str | None:
    """Say why a repair has no head to write, or return None if it has one."""
    if any(result[name].notnull().any() for name in ("bias", "shared_bias") if name in result):
        return None
    return str(result.attrs["not_saved"])


def save_heads(result: xr.Dataset, path: PathLike) -> None:
    """Write the repaired heads of a result as safetensors: `<task>.weight` and `<task>.bias`, in float32.

    Loaded into the head's module, each gives the score that the result reports as `saved`. Where the model scales,
    shifts, masks or selects that module's logits, the saved values allow for it.

    Rows are in the order of the original heads. The metadata's `classes` is JSON: for each task, the class
    or the column of the targets that each row stands for. One head over all classes is called `shared`; if it was
    made from separate heads, each of its classes is a pair of a task and a label.
    """
    attributes = getattr(result, "attrs", {})
    if "classes" not in attributes and "shared_classes" not in attributes:
        raise InputError("save_heads takes the result of realign, or of diagnose_finetuning with new_data.")
    reason = why_nothing_to_save(result)
    if reason:
        raise InputError(reason)

    tensors = {}
    classes = {}
    for task, task_classes in json.loads(attributes.get("classes", "{}")).items():
        # Heads are padded with NaN to one shape, and a task without a repaired head is all NaN.
        weight = result["weight"].sel(task=task).values
        bias = result["bias"].sel(task=task).values
        rows = ~np.isnan(bias)
        columns = ~np.isnan(weight[0])
        if rows.any():
            tensors[f"{task}.weight"] = np.ascontiguousarray(weight[rows][:, columns], np.float32)
            tensors[f"{task}.bias"] = bias[rows].astype(np.float32)
            classes[task] = task_classes
    if "shared_classes" in attributes and result["shared_bias"].notnull().all():
        name = "shared"
        while name in classes:
            name += "_"
        classes[name] = json.loads(attributes["shared_classes"])
        for part in ("weight", "bias"):
            tensors[f"{name}.{part}"] = np.ascontiguousarray(result[f"shared_{part}"], np.float32)
    metadata = {"format_version": str(FORMAT_VERSION), "classes": json.dumps(classes)}
    write_bytes_atomically(path, save(tensors, metadata))


def heads_dataset(heads: Mapping[str, Readout]) -> xr.Dataset:
    """Stack the tasks' heads as `weight` (task, row, feature) and `bias` (task, row), padded with NaN."""
    max_rows, max_features = np.max([head.weight.shape for head in heads.values()], axis=0)
    weights = np.full((len(heads), max_rows, max_features), np.nan)
    biases = np.full((len(heads), max_rows), np.nan)
    for index, head in enumerate(heads.values()):
        n_rows, n_features = head.weight.shape
        weights[index, :n_rows, :n_features] = head.weight
        biases[index, :n_rows] = head.bias
    classes = {task: head.classes.tolist() for task, head in heads.items()}
    variables = {"weight": (("task", "row", "feature"), weights), "bias": (("task", "row"), biases)}
    return xr.Dataset(variables, coords={"task": list(heads)}, attrs={"classes": json.dumps(classes)})
