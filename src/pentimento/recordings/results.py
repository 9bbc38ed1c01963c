"""What the diagnosis and the repair of recordings share: their settings, and one result for all animals."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, Notice, merge_notices, notice, prefix_errors
from pentimento.recordings.notices import Code
from pentimento.recordings.pairs import MIN_TRIALS_PER_STIMULUS
from pentimento.recordings.recording import Day, Recording

# Days and animals differ in their blocks, channels and stimuli, so they are joined with NaN for what one lacks.
_OUTER_JOIN: dict[str, Any] = {"join": "outer", "data_vars": "all", "coords": "minimal", "compat": "override"}


def record_inputs(table: object) -> dict[str, str]:
    """Return the attribute `inputs`, from which a report writes its next command; or nothing for tables in memory."""
    items = table if isinstance(table, list | tuple) else [table]
    paths = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    return {"inputs": json.dumps(paths)} if len(paths) == len(items) else {}


def find_reference_days(runs: Mapping[str, Recording], reference: object) -> dict[str, int]:
    """Find the index of each run's reference day."""
    indices = {}
    for name, recording in runs.items():
        with prefix_errors(name):
            indices[name] = recording.find_day_index(reference)
    return indices


def concat_sessions(days: Mapping[int, xr.Dataset], recording: Recording, reference_index: int) -> xr.Dataset:
    """Join one animal's results by day, and add what each day recorded. The days that `days` lacks are NaN."""
    measured = xr.concat(days.values(), pd.Index(list(days), name="session"), **_OUTER_JOIN)
    return measured.reindex(session=np.arange(len(recording.days))).assign(
        day=("session", np.array([day.name for day in recording.days], object)),
        recorded_trials=("session", [float(len(day.responses) + len(day.unlabelled)) for day in recording.days]),
        recorded_neurons=("session", [float(day.detected.sum()) for day in recording.days]),
        reference=reference_index,
    )


def concat_runs(results: Mapping[str, xr.Dataset], runs: Mapping[str, Recording]) -> xr.Dataset:
    """Join the animals' results, and add the role of every column of their tables."""
    names = pd.Index(list(results), name="run", dtype=object)
    result = xr.concat(results.values(), names, fill_value={"day": ""}, **_OUTER_JOIN)
    roles = pd.DataFrame([recording.roles for recording in runs.values()], names).fillna("")
    coords = {"run": names, "column": roles.columns.to_numpy(object)}
    return result.assign(role=xr.DataArray(roles.to_numpy(object), coords))


def merge_run_notices(notices: list[Notice], name: str, n_runs: int) -> list[Notice]:
    """Merge the notices of one run, and put its `name` on them if there are other runs."""
    merged = merge_notices(notices)
    return [finding.with_place(name) for finding in merged] if n_runs > 1 else merged


def report_rare_stimuli(reference: Day, other: Day, used_targets: np.ndarray) -> list[Notice]:
    """Name the stimuli of two days that are not among the `used_targets`. A regression has none."""
    if used_targets.ndim > 1:
        return []
    rare = np.setdiff1d(np.union1d(reference.targets, other.targets), used_targets)
    return [notice(Code.FEW_TRIALS, rare.tolist(), least=MIN_TRIALS_PER_STIMULUS)] if rare.size else []


def report_skipped_days(reasons: Mapping[str, str], n_other_days: int, reference: str) -> list[Notice]:
    """Say why these days, by name, have no result. It is an error if no day but the reference has one."""
    if reasons and len(reasons) == n_other_days:
        reason = next(iter(reasons.values()))
        raise InputError(f"No day can be compared with the reference, day {reference!r}: {reason}.")
    return [notice(Code.NOT_COMPARED, [day], reason=reason) for day, reason in reasons.items()]
