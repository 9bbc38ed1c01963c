"""A simulation's result as tables and plain records."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import format_setting
from pentimento.common.results import get_settings


def list_swept_axes(result: xr.Dataset) -> list[str]:
    """List the axes that stand for settings, `similarity` last."""
    return [str(axis) for axis in result.error.dims if axis not in ("seed", "task", "time")]


def format_swept_value(axis: str, value: object) -> str:
    """Format a value on a swept axis as it is typed. The axis of replay periods has 0 for no replay."""
    return "none" if axis == "replay_period" and value == 0 else format_setting(value)


def name_settings(point: xr.Dataset | xr.DataArray, axes: list[str]) -> str:
    """Name the settings at one point of a sweep, as in "ewc 0.1, similarity 0.5"."""
    return ", ".join(f"{axis} {format_swept_value(axis, point[axis].item())}" for axis in axes)


def build_run_records(result: xr.Dataset) -> list[dict[str, Any]]:
    """Make a record for each run: its settings, its seed, and `error` and `best_error` as [task][time]."""
    axes = [*list_swept_axes(result), "seed"]
    labels = {axis: result[axis].values.tolist() for axis in axes}
    default_n_tasks = get_settings(result).get("tasks")
    errors = {name: result[name].values for name in ("error", "best_error")}
    steps = result.step.broadcast_like(result.error.isel(task=0)).transpose(*axes, "time").values

    records = []
    for index in np.ndindex(*steps.shape[:-1]):
        record = {axis: labels[axis][position] for axis, position in zip(axes, index, strict=True)}
        if "diverged" in result:
            record["diverged"] = bool(result.diverged.values[index])
        # Leave out the padding that a run with fewer tasks or steps than the others was given.
        n_tasks = record.get("tasks", default_n_tasks)
        record["step"], distinct_records = np.unique(steps[index], return_index=True)
        for name, values in errors.items():
            record[name] = values[index][:n_tasks, distinct_records]
        records.append(record)
    return records


def build_curves_table(result: xr.Dataset) -> pd.DataFrame:
    """Make a row for each run, task and recorded step."""
    axes = [*list_swept_axes(result), "seed", "task"]
    names = ["error", "best_error", *_list_forgetting_variables(result), "transfer"]
    if "diverged" in result:
        names.append("diverged")
    table = result[names].to_dataframe([*axes, "time"]).reset_index()
    return table[[*axes, "step", "tau", *names]].drop_duplicates([*axes, "step"])


def build_summary_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the first task's forgetting and the last one's error, as means over seeds that did not diverge."""
    end = result.isel(time=-1)
    last_task = result.tasks if "tasks" in result.dims else result.task[-1]
    columns = {name.replace("_", " "): end[name].sel(task=1) for name in _list_forgetting_variables(result)}
    columns["last task's error" if columns else "error"] = end.error.sel(task=last_task)
    error_columns = set(columns)
    if "diverged" in result:
        columns["diverged"] = result.diverged

    means = xr.Dataset({name: values.reset_coords(drop=True).mean("seed") for name, values in columns.items()})
    table = means.to_dataframe(list_swept_axes(result)).reset_index()
    for column in table:
        table[column] = table[column].map(
            _format_error if column in error_columns else partial(format_swept_value, column)
        )
    return table


def build_orders_table(result: xr.Dataset) -> pd.DataFrame:
    """Rank the orders of the tasks from best to worst, by the mean of all final errors, at each other setting."""
    axes = list_swept_axes(result)
    other_axes = [axis for axis in axes if axis != "order" and result.sizes[axis] > 1]
    end = result[["error", "forgetting"]].isel(time=-1)
    means = end.mean("task", skipna=False).mean("seed").reset_coords(drop=True)
    table = means.to_dataframe(axes).reset_index()[[*other_axes, "order", "error", "forgetting"]]
    return table.sort_values([*other_axes, "error"], ignore_index=True)


def describe_orders(result: xr.Dataset) -> list[str]:
    """Name the best and the worst order, if orders alone were swept."""
    if "order" not in result.dims:
        return []
    table = build_orders_table(result).dropna()
    if table.empty or list(table.columns) != ["order", "error", "forgetting"]:
        return []
    best = table.iloc[0]
    worst = table.iloc[-1]
    return [
        f"The best order is {best.order}, with a mean final error of {best.error:.3g}. "
        f"The worst is {worst.order}, with {worst.error:.3g}."
    ]


def _list_forgetting_variables(result: xr.Dataset) -> list[str]:
    return ["forgetting", "misalignment", "true_loss"] if result.sizes["task"] > 1 else []


def _format_error(error: float) -> str:
    """Write three digits, and not three decimals, since errors span many decades."""
    return "–" if np.isnan(error) else f"{error:.2e}"
