"""The parts of the loss, for each day, each animal, and all animals."""

import numpy as np
import xarray as xr

from pentimento.common.decomposition import PARTS, decompose_loss
from pentimento.common.intervals import half_width

ALL_PARTS = (*PARTS, "misalignment", "offset_gain", "remapping")


def add_decomposition(result: xr.Dataset) -> xr.Dataset:
    """Add the decomposition of each day's loss, of the last day's, and of the mean over days.

    Each has Student's 95% interval: over blocks within a run, and over runs if there are several.
    """
    by_block = _decompose_blocks(result)  # (n_blocks, n_runs, n_sessions, n_parts)
    by_day = xr.DataArray(by_block).mean("dim_0").values  # It skips the NaN of days with fewer blocks.
    variables = _with_interval("split", ("run", "session", "part"), by_day, half_width(by_block))

    compared_days = [np.flatnonzero(~np.isnan(run[:, 0])) for run in by_day]
    last_days = [days[-1:] for days in compared_days]
    for name, days_by_run in (("final_split", last_days), ("mean_split", compared_days)):
        run_means = np.array([run[days].mean(0) for run, days in zip(by_day, days_by_run, strict=True)])
        sample = run_means if len(run_means) > 1 else by_block[:, 0, days_by_run[0]].mean(1)
        variables |= _with_interval(name, ("part",), run_means.mean(0), half_width(sample))

    decomposition = xr.Dataset(coords={"part": list(ALL_PARTS)}).assign(variables)
    return result.merge(decomposition).assign(last=("run", [days[-1] for days in compared_days]))


def _decompose_blocks(result: xr.Dataset) -> np.ndarray:
    """Compute `ALL_PARTS` for every block of time, as (n_blocks, n_runs, n_sessions, n_parts)."""
    loss = {str(curve): result.baseline.sel(curve=curve, drop=True) - result[curve] for curve in result.curve.values}
    parts = decompose_loss(loss["continual"], loss["procrustes"], loss["diagnostic"])
    parts["misalignment"] = loss["continual"] - loss["diagnostic"]
    parts["offset_gain"] = loss["continual"] - loss["offset_gain"]
    parts["remapping"] = loss["offset_gain"] - loss["diagnostic"]
    return np.stack([parts[part].transpose("block", "run", "session") for part in ALL_PARTS], axis=-1)


def _with_interval(
    name: str, dims: tuple[str, ...], mean: np.ndarray, margin: np.ndarray
) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    return {name: (dims, mean), f"{name}_low": (dims, mean - margin), f"{name}_high": (dims, mean + margin)}
