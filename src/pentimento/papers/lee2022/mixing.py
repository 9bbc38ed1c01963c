"""Figures 4 and 8 of Lee et al.: data mixing on Fashion-MNIST, under each choice the paper leaves open."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from pentimento.common import Progress
from pentimento.papers.claims import Claim
from pentimento.papers.lee2022.mixing_claims import judge
from pentimento.papers.lee2022.runs import FIRST_SEED
from pentimento.theory.mixing import MixingSettings, mix

# The authors' code pairs by label. Its commit 79a36a2 whitens the second task, and later ones whiten both.
CONDITIONS = {
    "paired by label, whitened": MixingSettings(pairing="label", whiten=True, redraw_signs=True),
    "paired by label, second task whitened": MixingSettings(pairing="label", whiten="second", redraw_signs=True),
    "paired by label, not whitened": MixingSettings(pairing="label", whiten=False),
    "paired at random, whitened": MixingSettings(pairing="random", whiten=True, redraw_signs=True),
    "paired at random, not whitened": MixingSettings(pairing="random", whiten=False),
}
# Epochs per task, and the number of seeds in each condition.
PRESETS = {"paper": (50, (100, 100, 100, 20, 20)), "quick": (5, (6, 6, 6, 6, 6))}


def run(
    data: Path | None, *, preset: str, progress: Progress | None, **sweep_options: Any
) -> tuple[xr.Dataset, list[Claim]]:
    """Run every condition and judge the claims. Every name in the result starts with `mix_`."""
    epochs, seed_counts = PRESETS[preset]
    runs: dict[str, xr.Dataset] = {}

    def report_progress(done: int, total: int) -> None:
        """Count progress in seeds, over all conditions."""
        if progress:
            n_finished_seeds = sum(seed_counts[: len(runs)])
            progress(n_finished_seeds + seed_counts[len(runs)] * done // total, sum(seed_counts))

    for (name, settings), n_seeds in zip(CONDITIONS.items(), seed_counts, strict=True):
        settings = replace(settings, epochs=epochs, seeds=n_seeds, seed=FIRST_SEED)
        runs[name] = mix(data, settings, progress=report_progress, **sweep_options)
    estimates, claims = judge(runs)

    # The figures need only the mean curves.
    reduced_runs = [
        run.drop_vars("new_error").assign(
            first_error=run.first_error.mean("seed"), old_error=run.old_error.mean("seed")
        )
        for run in runs.values()
    ]
    result = xr.concat(reduced_runs, pd.Index(list(runs), name="condition", dtype=object), join="outer").merge(
        estimates
    )
    result = result.rename({name: f"mix_{name}" for name in result.variables}).drop_attrs()
    return result.assign(mix_preset=preset), claims
