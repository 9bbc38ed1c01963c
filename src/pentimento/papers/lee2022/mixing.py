"""Figures 4 and 8 of Lee et al.: data mixing on Fashion-MNIST, in the paper's own set-up and three variants."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from pentimento.common import Progress
from pentimento.papers.claims import Claim
from pentimento.papers.lee2022.mixing_claims import estimate_hump_over_time, judge
from pentimento.theory.mixing import MixingSettings, mix

# The first is the paper's own set-up, which alone decides the verdicts. The paper never mentions whitening, and says
# that mixing breaks the inputs' isotropy. The authors' code pairs by label, and has options to whiten.
CONDITIONS = {
    "paired by label, not whitened": MixingSettings(pairing="label"),
    "paired by label, whitened": MixingSettings(pairing="label", whiten=True, redraw_signs=True),
    "paired by label, second task whitened": MixingSettings(pairing="label", whiten="second", redraw_signs=True),
    "paired at random, not whitened": MixingSettings(pairing="random"),
}
# Epochs per task, and the number of seeds in each condition.
PRESETS = {"paper": (50, (200, 20, 20, 20)), "quick": (5, (6, 6, 6, 6))}
# The tests, and the epoch at which they read forgetting, were chosen on lower seeds.
FIRST_SEED = 730_000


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
            first_error=run.first_error.mean("seed"),
            old_error=run.old_error.mean("seed"),
            hump=estimate_hump_over_time(run),
        )
        for run in runs.values()
    ]
    result = xr.concat(reduced_runs, pd.Index(list(runs), name="condition", dtype=object), join="outer").merge(
        estimates
    )
    result = result.rename({name: f"mix_{name}" for name in result.variables}).drop_attrs()
    return result.assign(mix_preset=preset), claims
