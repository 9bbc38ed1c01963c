"""The parts of the loss, for each day, each animal, and all animals."""

import numpy as np
import xarray as xr

from pentimento.common.decomposition import PARTS, SPLIT_CURVES, split_loss
from pentimento.common.intervals import half_width

ALL_PARTS = (*PARTS, "misalignment", "offset_gain", "remapping")
_ENDS = {"": 0, "_low": -1, "_high": 1}


def summarised(result: xr.Dataset) -> xr.Dataset:
    """With the splits, and Student's 95% intervals: over blocks within a run, and over runs if there are several."""
    loss = {str(curve): result.baseline.sel(curve=curve, drop=True) - result[curve] for curve in result.curve.values}
    parts = split_loss(*(loss[curve] for curve in SPLIT_CURVES))
    parts["misalignment"] = loss["continual"] - loss["diagnostic"]
    parts["offset_gain"] = loss["continual"] - loss["offset_gain"]
    parts["remapping"] = loss["offset_gain"] - loss["diagnostic"]
    values = np.stack([parts[part].transpose("block", "run", "session") for part in ALL_PARTS], axis=-1)

    found = xr.Dataset(coords={"part": list(ALL_PARTS)})
    by_day = xr.DataArray(values).mean("dim_0").values  # (runs, sessions, parts)
    for end, side in _ENDS.items():
        found["split" + end] = ("run", "session", "part"), by_day + (side and side * half_width(values))
    compared = [np.flatnonzero(~np.isnan(run[:, 0])) for run in by_day]
    for name, days in (("final", [each[-1:] for each in compared]), ("mean", compared)):
        means = np.array([run[own].mean(0) for run, own in zip(by_day, days, strict=True)])
        sample = means if len(means) > 1 else values[:, 0, days[0]].mean(1)
        for end, side in _ENDS.items():
            found[f"{name}_split{end}"] = "part", means.mean(0) + (side and side * half_width(sample))
    return result.merge(found).assign(last=("run", [each[-1] for each in compared]))
