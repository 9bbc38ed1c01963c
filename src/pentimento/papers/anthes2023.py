"""Figure 1 of Anthes et al. (2023), from this project's own runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from pentimento.common.results import stamp
from pentimento.common.sweep import stored_as
from pentimento.continual.diagnose import diagnose
from pentimento.papers.anthes2023_claims import curve_losses, judge
from pentimento.papers.claims import claims_dataset
from pentimento.papers.image_runs import ImageRuns
from pentimento.papers.training.settings import PRESETS

REPETITIONS = {"paper": {512: 5, 32: 3, 64: 3, 128: 3, 1024: 3, 2048: 3}, "quick": {512: 3, 32: 1, 2048: 1}}
"""For each preset, how many seeds are run at each width. The first width is the main one, and only
it needs feature transfer."""


def reproduce(*, preset: str, **where: Any) -> xr.Dataset:
    """Run every repetition at every width, and judge the paper's claims."""
    plan = REPETITIONS[preset]
    cases, main = [(width, seed) for width in plan for seed in range(plan[width])], next(iter(plan))
    protocols = [replace(PRESETS[preset], width=width, seed=seed, transfer=width == main) for width, seed in cases]
    runs = ImageRuns(**where)
    result = xr.concat(runs.measure(anthes_run, protocols), "run", data_vars="all", join="outer")
    widths, seeds = zip(*cases, strict=True)
    result = result.assign_coords(width=("run", [*widths]), seed=("run", [*seeds])).assign_attrs(main_width=main)
    result["loss"] = curve_losses(result)
    described = protocols[0].described()
    shared = {name: value for name, value in described.items() if value and name not in ("width", "seed")}
    settings = {"preset": preset, "repetitions by width": plan} | shared | runs.described
    return stamp(result.assign(claims_dataset(judge(result))), "anthes2023", settings)


@stored_as("pentimento.studies.anthes2023", "anthes_run")
def anthes_run(folder: Path, costs: dict[str, float]) -> xr.Dataset:
    """One run's accuracies by (curve, task, t), and its first task's class means by (t, member, axis)."""
    found = diagnose(folder, repair=False).isel(run=0, layer=0, drop=True)
    curves = found[["continual", "procrustes", "diagnostic"]].to_dataarray("curve")

    def since_onset(values: xr.DataArray, task: int) -> xr.DataArray:
        values = values.isel(task=task, drop=True).rename(phase="t")
        return values.assign_coords(t=values["t"] - int(found["onset"][task]))

    accuracy = xr.concat([since_onset(curves, task) for task in range(found.sizes["task"])], "task", join="outer")
    return xr.Dataset({"accuracy": accuracy, "mds": since_onset(found["mds"], 0).reindex(t=accuracy["t"])})
