"""Repaired readouts in the shape of the heads that they replace."""

import json
from collections.abc import Mapping

import numpy as np
import xarray as xr
from safetensors.numpy import save

from pentimento.common import InputError, PathLike, write_whole
from pentimento.common.linear import Form, Readout, resized, unit_rows

FORMAT_VERSION = 1


def as_saved(head: Readout, units: int, *, single_logit: bool) -> Readout:
    """`head` for a layer of so many `units`; as a `single_logit` for two classes, if the original was one."""
    weight, bias = resized(head.weight, units), head.bias
    if single_logit:
        weight, bias = np.diff(weight, axis=0), np.diff(bias)
    return Readout(weight, bias, head.classes)


def with_idle_rows(head: Readout, classes: np.ndarray, form: Form, centre: np.ndarray) -> Readout:
    """`head` with a row for each of `classes`, in their order. Those that it lacks are kept from winning.

    They get the mean row, whose logit is never the largest; or, if rows have one length, point away from the
    features' `centre`.
    """
    idle = np.setdiff1d(classes, head.classes)
    away = -np.linalg.norm(head.weight, axis=1).mean() * unit_rows(centre[None])[0]
    weight = np.vstack([head.weight, np.tile(away if form.equal_rows else head.weight.mean(0), (len(idle), 1))])
    bias = np.append(head.bias, np.full(len(idle), head.bias.mean() - form.biased))
    return Readout(weight, bias, np.concatenate([head.classes, idle])).ordered(classes)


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
    if reason := why_nothing_to_save(result):
        raise InputError(reason)
    tensors, classes = {}, json.loads(attributes.get("classes", "{}"))
    for task in list(classes):
        weight, bias = result["weight"].sel(task=task).values, result["bias"].sel(task=task).values
        rows, units = ~np.isnan(bias), ~np.isnan(weight[0])
        if not rows.any():
            del classes[task]
            continue
        tensors[f"{task}.weight"] = np.ascontiguousarray(weight[rows][:, units], np.float32)
        tensors[f"{task}.bias"] = bias[rows].astype(np.float32)
    if "shared_classes" in attributes and result["shared_bias"].notnull().all():
        name = "shared"
        while name in classes:
            name += "_"
        classes[name] = json.loads(attributes["shared_classes"])
        for part in ("weight", "bias"):
            tensors[f"{name}.{part}"] = np.ascontiguousarray(result[f"shared_{part}"], np.float32)
    metadata = {"format_version": str(FORMAT_VERSION), "classes": json.dumps(classes)}
    write_whole(path, save(tensors, metadata))


def heads_dataset(heads: Mapping[str, Readout]) -> xr.Dataset:
    """Heads by task as `weight` (task, row, feature) and `bias` (task, row), padded with NaN."""
    rows, units = np.max([head.weight.shape for head in heads.values()], axis=0)
    weights, biases = np.full((len(heads), rows, units), np.nan), np.full((len(heads), rows), np.nan)
    for at, head in enumerate(heads.values()):
        weights[at, : len(head.weight), : head.weight.shape[1]], biases[at, : len(head.bias)] = head.weight, head.bias
    labels = json.dumps({name: head.classes.tolist() for name, head in heads.items()})
    variables = {"weight": (("task", "row", "feature"), weights), "bias": (("task", "row"), biases)}
    return xr.Dataset(variables, {"task": list(heads)}, {"classes": labels})
