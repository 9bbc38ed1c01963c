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


def run(data: Path | None, *, preset: str, progress: Progress | None, **where: Any) -> tuple[xr.Dataset, list[Claim]]:
    """Run every condition and judge the claims. Every name in the result starts with `mix_`."""
    epochs, counts = PRESETS[preset]
    runs: dict[str, xr.Dataset] = {}

    def report(done: int, total: int) -> None:
        if progress:
            progress(sum(counts[: len(runs)]) + counts[len(runs)] * done // total, sum(counts))

    for (name, settings), seeds in zip(CONDITIONS.items(), counts, strict=True):
        settings = replace(settings, epochs=epochs, seeds=seeds, seed=FIRST_SEED)
        runs[name] = mix(data, settings, progress=report, **where)

    tests, claims = judge(runs)
    curves = ("first_error", "old_error")
    parts = [
        one.drop_vars("new_error").assign({name: one[name].mean("seed") for name in curves}) for one in runs.values()
    ]
    result = xr.concat(parts, pd.Index(list(runs), name="condition", dtype=object), join="outer").merge(tests)
    result = result.rename({name: f"mix_{name}" for name in result.variables}).drop_attrs()
    return result.assign(mix_preset=preset), claims
