"""What the diagnosis and the repair of recordings share: their settings, and one result for all animals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, Notice, notice, said_once, titled
from pentimento.recordings.notices import Code
from pentimento.recordings.pairs import FEWEST_TRIALS
from pentimento.recordings.trials import Day, Recording

_OUTER: dict[str, Any] = {"join": "outer", "data_vars": "all", "coords": "minimal", "compat": "override"}


def references(runs: Mapping[str, Recording], reference: object) -> dict[str, int]:
    """Each run's reference day."""
    found = {}
    for name, recording in runs.items():
        with titled(name):
            found[name] = recording.position_of(reference)
    return found


def by_session(days: Mapping[int, xr.Dataset], recording: Recording, reference: int) -> xr.Dataset:
    """One animal's days side by side, with what each of them recorded. Those that `days` lacks are NaN."""
    measured = xr.concat(days.values(), pd.Index(list(days), name="session"), **_OUTER)
    return measured.reindex(session=np.arange(len(recording.days))).assign(
        day=("session", np.array([day.name for day in recording.days], object)),
        recorded_trials=("session", [float(len(day.responses) + len(day.unlabelled)) for day in recording.days]),
        recorded_neurons=("session", [float(day.detected.sum()) for day in recording.days]),
        reference=reference,
    )


def by_run(parts: Mapping[str, xr.Dataset], runs: Mapping[str, Recording]) -> xr.Dataset:
    """All animals, and the role of every column of their tables."""
    names = pd.Index(list(parts), name="run", dtype=object)
    result = xr.concat(parts.values(), names, fill_value={"day": ""}, **_OUTER)
    roles = pd.DataFrame([recording.roles for recording in runs.values()], names).fillna("")
    labels = {"run": names, "column": roles.columns.to_numpy(object)}
    return result.assign(role=xr.DataArray(roles.to_numpy(object), labels))


def placed(notices: list[Notice], name: str, runs: Mapping[str, Recording]) -> list[Notice]:
    """One run's notices, which name it if there are others."""
    return [each.at(name) if len(runs) > 1 else each for each in said_once(notices)]


def rare_stimuli(reference: Day, other: Day, used: np.ndarray) -> list[Notice]:
    """Name the stimuli of two days that are not among those `used`. A regression has none."""
    if used.ndim > 1:
        return []
    rare = np.setdiff1d(np.union1d(reference.targets, other.targets), used)
    return [notice(Code.FEW_TRIALS, rare.tolist(), least=FEWEST_TRIALS)] if rare.size else []


def not_compared(reasons: Mapping[str, str], others: int, reference: str) -> list[Notice]:
    """Why these days, by name, have no result. It is an error if none of the `others` has one."""
    if reasons and len(reasons) == others:
        reason = next(iter(reasons.values()))
        raise InputError(f"No day can be compared with the reference, day {reference!r}: {reason}.")
    return [notice(Code.NOT_COMPARED, [day], reason=reason) for day, reason in reasons.items()]
