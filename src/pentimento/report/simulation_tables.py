"""A simulation's result as tables and plain records."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.core.results import settings_of

_CURVES = ["error", "best_error", "forgetting", "misalignment", "true_loss", "transfer"]


def swept(result: xr.Dataset) -> list[str]:
    """The axes that stand for settings, `similarity` last."""
    return [str(axis) for axis in result.error.dims if axis not in ("seed", "task", "time")]


def runs(result: xr.Dataset) -> list[dict[str, Any]]:
    """A record for each run: its settings, its seed, and `error` and `best_error` as [task][time]."""
    axes, tasks = [*swept(result), "seed"], settings_of(result).get("tasks")
    labels = {axis: result[axis].values.tolist() for axis in axes}
    error, best = result.error.values, result.best_error.values
    steps = result.step.broadcast_like(result.error.isel(task=0)).transpose(*axes, "time").values
    records = []
    for index in np.ndindex(*error.shape[:-2]):
        record = {axis: labels[axis][position] for axis, position in zip(axes, index, strict=True)}
        step, first = np.unique(steps[index], return_index=True)
        kept = np.s_[: record.get("tasks", tasks), first]
        records.append(record | {"step": step, "error": error[index][kept], "best_error": best[index][kept]})
    return records


def curves(result: xr.Dataset) -> pd.DataFrame:
    """A row for each run, task and recorded step."""
    axes = [*swept(result), "seed", "task"]
    table = result[_CURVES].to_dataframe([*axes, "time"]).reset_index()
    return table[[*axes, "step", "tau", *_CURVES]].drop_duplicates([*axes, "step"])


def summary(result: xr.Dataset) -> pd.DataFrame:
    """The first task's forgetting and the last task's error at the end, as means over seeds."""
    end = result.isel(time=-1)
    first, last = (
        end.sel(task=1),
        end.error.sel(task=result.tasks if "tasks" in result.dims else result.task[-1]),
    )
    columns = {name.replace("_", " "): first[name] for name in ("forgetting", "misalignment", "true_loss")}
    columns["last error"] = last
    means = xr.Dataset({name: values.reset_coords(drop=True).mean("seed") for name, values in columns.items()})
    table = means.to_dataframe(swept(result)).reset_index()
    for column in table:  # Errors span many decades, so they keep three digits, not three decimals.
        table[column] = table[column].map("{:.2e}".format if column in columns else label)
    return table


def label(value: object) -> str:
    """A setting's value, as it would be typed."""
    return f"{value:g}" if isinstance(value, float) else str(value)
