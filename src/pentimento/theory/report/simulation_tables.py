"""A simulation's result as tables and plain records."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import typed
from pentimento.common.results import settings_of

_FORGETTING = ["forgetting", "misalignment", "true_loss"]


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
        record |= {"diverged": bool(result.diverged.values[index])} if "diverged" in result else {}
        step, first = np.unique(steps[index], return_index=True)
        kept = np.s_[: record.get("tasks", tasks), first]
        records.append(record | {"step": step, "error": error[index][kept], "best_error": best[index][kept]})
    return records


def curves(result: xr.Dataset) -> pd.DataFrame:
    """A row for each run, task and recorded step."""
    axes, names = [*swept(result), "seed", "task"], ["error", "best_error", *_forgetting(result), "transfer"]
    names += ["diverged"] * ("diverged" in result)
    table = result[names].to_dataframe([*axes, "time"]).reset_index()
    return table[[*axes, "step", "tau", *names]].drop_duplicates([*axes, "step"])


def summary(result: xr.Dataset) -> pd.DataFrame:
    """The first task's forgetting and the last task's error at the end, as means over seeds that did not diverge."""
    end = result.isel(time=-1)
    first, last = (end.sel(task=1), end.error.sel(task=result.tasks if "tasks" in result.dims else result.task[-1]))
    columns = {name.replace("_", " "): first[name] for name in _forgetting(result)}
    columns["last task's error" if columns else "error"] = last
    columns |= {"diverged": result.diverged} if "diverged" in result else {}
    means = xr.Dataset({name: values.reset_coords(drop=True).mean("seed") for name, values in columns.items()})
    table = means.to_dataframe(swept(result)).reset_index()
    for column in table:  # Errors span many decades, so they keep three digits, not three decimals.
        table[column] = table[column].map(_in_digits if column in columns.keys() - {"diverged"} else typed)
    return table


def orders(result: xr.Dataset) -> pd.DataFrame:
    """The orders of the tasks from the best to the worst, by the mean of all final errors, at each other setting."""
    end = result[["error", "forgetting"]].isel(time=-1).mean("task", skipna=False).mean("seed").reset_coords(drop=True)
    others = [axis for axis in swept(result) if axis != "order" and result.sizes[axis] > 1]
    table = end.to_dataframe(swept(result)).reset_index()[[*others, "order", "error", "forgetting"]]
    return table.sort_values([*others, "error"], ignore_index=True)


def order_answer(result: xr.Dataset) -> list[str]:
    """The best and the worst order, if orders alone were swept."""
    if "order" not in result.dims or len((table := orders(result).dropna()).columns) > 3 or table.empty:
        return []
    best, worst = table.iloc[0], table.iloc[-1]
    return [
        f"The best order is {best.order}, with a mean final error of {best.error:.3g}. "
        f"The worst is {worst.order}, with {worst.error:.3g}."
    ]


def _forgetting(result: xr.Dataset) -> list[str]:
    return _FORGETTING * (result.sizes["task"] > 1)


def _in_digits(error: float) -> str:
    return "–" if np.isnan(error) else f"{error:.2e}"
