"""Weigh the gain against forgetting at each checkpoint of a run, and select the best step."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr


class _Forgetting(NamedTuple):
    """How much one checkpoint forgot, and in which unit."""

    value: float
    unit: str


def summarise_steps(
    results: Mapping[int, xr.Dataset], steps: Sequence[int], unit: str, keep: float = 0.97
) -> xr.Dataset:
    """Summarise the diagnoses of a run's checkpoints, along the dimension `step`.

    Args:
        results: The diagnosis at each step that has one.
        steps: All the steps. Those without a diagnosis have diverged.
        unit: The unit of the scores on the old data.
        keep: The best step is the one that forgets least, among those with this share of the run's best exact match
            and largest gain.
    """
    scored_steps = list(results)
    diagnoses = list(results.values())
    measured = [_get_forgetting(diagnosis, unit) for diagnosis in diagnoses]
    forgetting = np.array([measurement.value for measurement in measured])
    gains = np.array([float(diagnosis.get("gain", np.nan)) for diagnosis in diagnoses])

    variables = {"step_gain": ("step", gains)}
    is_eligible = np.ones(len(diagnoses), bool)
    if any("exact" in diagnosis for diagnosis in diagnoses):
        exact_match = np.array([_get_exact_match(diagnosis) for diagnosis in diagnoses])
        variables["step_exact"] = ("step", exact_match)
        is_eligible = _keep_near_best(is_eligible, exact_match, keep)
    is_eligible = _keep_near_best(is_eligible, gains, keep)
    variables["step_forgetting"] = ("step", forgetting)

    best_index = min(np.flatnonzero(is_eligible), key=lambda index: (forgetting[index], -gains[index]))
    attrs = {"best": scored_steps[best_index], "forgetting_unit": measured[0].unit}
    summary = xr.Dataset(variables, {"step": scored_steps}, attrs).reindex(step=steps)
    return summary.assign(step_diverged=("step", [step not in results for step in steps]))


def _keep_near_best(is_eligible: np.ndarray, scores: np.ndarray, keep: float) -> np.ndarray:
    """Narrow the eligible steps to those with the share `keep` of the best score among them, if any has a score."""
    if not np.isfinite(scores[is_eligible]).any():
        return is_eligible
    best_score = np.nanmax(scores[is_eligible])
    threshold = best_score - (1 - keep) * abs(best_score)  # The best gain can be negative.
    return is_eligible & (scores >= threshold)


def _get_exact_match(diagnosis: xr.Dataset) -> float:
    """Return the fine-tuned model's exact match on the new task, or NaN if it was not measured."""
    return float(diagnosis["exact"][-1]) if "exact" in diagnosis else np.nan


def _get_forgetting(diagnosis: xr.Dataset, old_data_unit: str) -> _Forgetting:
    """Return the first that was measured of: the user's questions, a harness task, generated prompts, the old data."""
    if "questions" in diagnosis:
        change = float(diagnosis["questions"].diff("model").mean())
        return _Forgetting(-change, "share of the questions")
    if "harness_score" in diagnosis:
        task = diagnosis.isel(harness=0)  # This is the first task or group that the user named.
        lost = -task["harness_sign"] * task["harness_score"].diff("model")
        return _Forgetting(lost.item(), f"{task['harness_metric'].item()} on {task['harness_task'].item()}")
    if "answers" in diagnosis:
        changed = diagnosis["answers"].sel(effect="changed", model="after")
        return _Forgetting(changed.item(), "share of answers changed")
    return _Forgetting(diagnosis["final_split"].sel(part="total").item(), old_data_unit)
