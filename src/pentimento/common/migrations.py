"""Migrations that bring a stored result up to the current format, so that reports only ever see one form.

| version | what changed |
|---|---|
| 1 | Every score is an accuracy. |
| 2 | The attributes name the score's unit, and hold each warning as data as well as in words. |
| 3 | The interval of a variable `x` is stored only as `x_low` and `x_high`. |

To change the format, raise `FORMAT_VERSION`, add a function to `_MIGRATIONS`, and add a file to `tests/stored/`.
"""

import xarray as xr

from pentimento.common.intervals import half_width
from pentimento.common.terms import ACCURACY

FORMAT_VERSION = 3
"""The version of the results that this release writes."""

_VERSION_2_INTERVALS = {
    "split_interval": "split",
    "final_interval": "final_split",
    "gain_interval": "gain",
    "share_interval": "share",
    "text_change_interval": "text_change",
    "text_share_interval": "text_share",
    "reindexing_interval": "reindexing",
    "reindexing_gain": "reindexing_gain",
}
"""The variables that hold both ends of an interval along an axis `bound`, each with the stem of its new names."""


def migrate_result(result: xr.Dataset) -> xr.Dataset:
    """Apply every migration that a result needs. A result of the current version is returned as it is."""
    stored_version = int(result.attrs.get("format_version", FORMAT_VERSION))
    for version in range(stored_version, FORMAT_VERSION):
        result = _MIGRATIONS[version](result)
        result = result.assign_attrs(format_version=version + 1)
    return result


def migrate_from_version_1(result: xr.Dataset) -> xr.Dataset:
    """Label the scores as accuracies. The warnings stay in words only."""
    if result.attrs["kind"] in ("diagnosis", "repair", "recordings"):
        result = result.assign_attrs(ACCURACY.attributes())
    return result.assign_attrs(notices="[]")


def migrate_from_version_2(result: xr.Dataset) -> xr.Dataset:
    """Give every interval as `x_low` and `x_high`, and every diagnosis of recordings a decomposition for each day."""
    kind = result.attrs["kind"]
    if kind in ("checkpoint_diagnosis", "checkpoint_repair"):
        return _replace_bound_axis(result)
    if kind == "recordings" and "split" not in result:
        return _add_daily_decomposition(result)
    return result


_MIGRATIONS = {1: migrate_from_version_1, 2: migrate_from_version_2}
"""For each earlier version, the function that takes a result to the next one."""


def _replace_bound_axis(result: xr.Dataset) -> xr.Dataset:
    """Replace each variable along the axis `bound` by one variable for each end of the interval."""
    ends = {}
    for name, stem in _VERSION_2_INTERVALS.items():
        if name in result:
            ends[f"{stem}_low"] = result[name].sel(bound="low", drop=True)
            ends[f"{stem}_high"] = result[name].sel(bound="high", drop=True)
    return result.assign(ends).drop_vars([*_VERSION_2_INTERVALS, "bound"], errors="ignore")


def _add_daily_decomposition(result: xr.Dataset) -> xr.Dataset:
    """Compute the variables that the earliest diagnoses of recordings lack.

    Those matched trials and neurons across all days, and measured every loss from the first day.
    """

    def compute_loss(curve: str) -> xr.DataArray:
        loss = result[curve].isel(session=0) - result[curve]
        return loss.where(result["session"] > 0)

    lost = compute_loss("continual")
    lost_after_rigid_map = compute_loss("procrustes")
    forgotten = compute_loss("diagnostic")
    rigid = lost - lost_after_rigid_map
    deformation = lost_after_rigid_map - forgotten
    misalignment = lost - forgotten

    by_block = xr.concat([lost, rigid, deformation, forgotten, misalignment], result["part"])
    by_block = by_block.transpose("block", "run", "session", "part")
    mean = by_block.mean("block")
    margin = half_width(by_block.values)

    is_recorded = result["day"] != ""
    return result.assign(
        used_trials=result["trials"].where(is_recorded),
        used_neurons=result["neurons"].where(is_recorded),
        used_stimuli=result["stimuli"].where(is_recorded),
        split=mean,
        split_low=mean - margin,
        split_high=mean + margin,
        reference=xr.zeros_like(result["trials"]),
        last=is_recorded.sum("session") - 1,
        day_recovery=result["recovery"].where(result["geometry_p"].notnull()),
    )
