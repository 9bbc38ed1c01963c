"""Gain against forgetting at each checkpoint of a run, and the best step."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

KEPT = 0.97
"""The best step forgets least, of those that have this share of the run's largest gain."""


def steps_summary(results: Mapping[int, xr.Dataset], steps: Sequence[int], unit: str) -> xr.Dataset:
    """Summarise each step's diagnosis. Those `steps` that have none diverged. `unit` is that of the data's scores."""
    forgetting, units = zip(*(_forgetting(each, unit) for each in results.values()), strict=True)
    gains = {"step_gain": np.array([float(each.get("gain", np.nan)) for each in results.values()])}
    if any("exact" in each for each in results.values()):
        gains["step_exact"] = np.array([each["exact"][-1] if "exact" in each else np.nan for each in results.values()])
    kept = np.ones(len(results), bool)
    for each in reversed(gains.values()):
        if np.isfinite(each[kept]).any():
            kept &= each >= (most := np.nanmax(each[kept])) - (1 - KEPT) * abs(most)
    best = min(np.flatnonzero(kept), key=lambda at: (forgetting[at], -gains["step_gain"][at]))
    variables = {name: ("step", each) for name, each in (gains | {"step_forgetting": np.array(forgetting)}).items()}
    about = {"best": [*results][best], "forgetting_unit": units[0]}
    summary = xr.Dataset(variables, {"step": [*results]}, about).reindex(step=steps)
    return summary.assign(step_diverged=("step", [step not in results for step in steps]))


def _forgetting(result: xr.Dataset, unit: str) -> tuple[float, str]:
    """By the first of these that was measured: the user's questions, a task, the old model's requests, the old data."""
    if "questions" in result:
        return -float(result["questions"].diff("model").mean()), "share of the questions"
    if "harness_score" in result:
        first = result.isel(harness=0)
        lost = -first["harness_sign"] * first["harness_score"].diff("model")
        return lost.item(), f"{first['harness_metric'].item()} on {first['harness_task'].item()}"
    if "answers" in result:
        return result["answers"].sel(effect="changed", model="after").item(), "share of answers changed"
    return result["final_split"].sel(part="total").item(), unit
