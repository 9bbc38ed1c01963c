"""Results of any release, with the variables that today's have."""

import xarray as xr

from pentimento.common.intervals import half_width
from pentimento.common.terms import ACCURACY

_INTERVALS = {
    **{name: f"{name}_interval" for name in ("text_change", "text_share")},
    "final_split": "final_interval",
    "split": "split_interval",
    "gain": "gain_interval",
    "share": "share_interval",
}
"""Results on checkpoints have these too, with both ends along an axis `bound`."""


def from_version_1(result: xr.Dataset) -> xr.Dataset:
    """Its scores were accuracies, and its warnings stay words alone."""
    terms = ACCURACY.attributes() if result.attrs["kind"] in ("diagnosis", "repair", "recordings") else {}
    return result.assign_attrs(terms, notices="[]", format_version=2)


def in_todays_form(result: xr.Dataset) -> xr.Dataset:
    """Every interval of a variable `x` is there as `x_low` and `x_high`."""
    for name, interval in _INTERVALS.items():
        if interval in result:
            low, high = (result[interval].sel(bound=end, drop=True) for end in ("low", "high"))
            result = result.assign({f"{name}_low": low, f"{name}_high": high})
    return _with_daily_split(result) if result.attrs["kind"] == "recordings" and "split" not in result else result


def _with_daily_split(result: xr.Dataset) -> xr.Dataset:
    """The first release matched all days, and measured every loss from the first."""
    lost, rigid_left, forgotten = (
        (result[curve].isel(session=0) - result[curve]).where(result.session > 0)
        for curve in ("continual", "procrustes", "diagnostic")
    )
    parts = [lost, lost - rigid_left, rigid_left - forgotten, forgotten, lost - forgotten]
    split = xr.concat(parts, result.part).transpose("block", "run", "session", "part")
    mean, half, recorded = split.mean("block"), half_width(split.values), result.day != ""
    used = {f"used_{name}": result[name].where(recorded) for name in ("trials", "neurons", "stimuli")}
    return result.assign(used).assign(
        split=mean,
        split_low=mean - half,
        split_high=mean + half,
        reference=xr.zeros_like(result.trials),
        last=recorded.sum("session") - 1,
        day_recovery=result.recovery.where(result.geometry_p.notnull()),
    )
