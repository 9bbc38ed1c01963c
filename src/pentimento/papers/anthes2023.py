"""Figure 1 of Anthes et al. (2023), from this project's own runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from pentimento.common.results import add_metadata
from pentimento.common.sweep import stored_as
from pentimento.continual.diagnose import diagnose
from pentimento.papers.anthes2023_claims import compute_accuracy_losses, judge
from pentimento.papers.claims import build_claims_dataset
from pentimento.papers.image_runs import ImageRuns
from pentimento.papers.training.settings import PRESETS

REPETITIONS = {"paper": {512: 5, 32: 3, 64: 3, 128: 3, 1024: 3, 2048: 3}, "quick": {512: 3, 32: 1, 2048: 1}}
"""For each preset, how many seeds are run at each width. The first width is the main one, and only
it needs feature transfer."""


def reproduce(*, preset: str, **run_options: Any) -> xr.Dataset:
    """Run every repetition at every width, and judge the paper's claims. `run_options` go to `ImageRuns`."""
    repetitions = REPETITIONS[preset]
    main_width = next(iter(repetitions))
    protocols = [
        replace(PRESETS[preset], width=width, seed=seed, transfer=width == main_width)
        for width, n_seeds in repetitions.items()
        for seed in range(n_seeds)
    ]
    runs = ImageRuns(**run_options)
    result = xr.concat(runs.measure(anthes_run, protocols), "run", data_vars="all", join="outer")
    result = result.assign_coords(
        width=("run", [protocol.width for protocol in protocols]),
        seed=("run", [protocol.seed for protocol in protocols]),
    )
    result.attrs["main_width"] = main_width
    result["loss"] = compute_accuracy_losses(result)
    result = result.assign(build_claims_dataset(judge(result)))

    first_settings = protocols[0].to_stored_settings()
    shared = {name: value for name, value in first_settings.items() if value and name not in ("width", "seed")}
    settings = {"preset": preset, "repetitions by width": repetitions} | shared | runs.data_settings
    return add_metadata(result, "anthes2023", settings)


@stored_as("pentimento.studies.anthes2023", "anthes_run")
def anthes_run(folder: Path, costs: dict[str, float]) -> xr.Dataset:
    """Measure one run's accuracies by (curve, task, t), and its first task's class means by (t, member, axis)."""
    diagnosis = diagnose(folder, repair=False).isel(run=0, layer=0, drop=True)
    curves = diagnosis[["continual", "procrustes", "diagnostic"]].to_dataarray("curve")

    def align_to_onset(values: xr.DataArray, task: int) -> xr.DataArray:
        values = values.isel(task=task, drop=True).rename(phase="t")
        return values.assign_coords(t=values["t"] - int(diagnosis["onset"][task]))

    accuracy = xr.concat(
        [align_to_onset(curves, task) for task in range(diagnosis.sizes["task"])], "task", join="outer"
    )
    return xr.Dataset({"accuracy": accuracy, "mds": align_to_onset(diagnosis["mds"], 0).reindex(t=accuracy["t"])})
