"""Can forgetting be undone by realigning readouts, without restricting learning? Repair against four strategies."""

import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common import Code, notice
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.results import add_metadata
from pentimento.common.sweep import stored_as
from pentimento.continual.diagnose import diagnose
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.score import score_at_last_phase, score_exemplar_budgets
from pentimento.continual.runs.sources import open_runs
from pentimento.papers.claims import build_claims_dataset
from pentimento.papers.image_runs import ImageRuns
from pentimento.papers.strategies_claims import judge
from pentimento.papers.training.settings import PRESETS, TrainingSettings

PROTOCOLS = {
    "paper": PRESETS["paper"],
    "quick": replace(PRESETS["quick"], tasks=4, classes_per_task=5, images_per_class=100, epochs=6, task_batch_size=16),
}
SEEDS = {"paper": 5, "quick": 24}
"""Paired differences have a standard deviation near 0.04 under `quick`, so 24 bring an interval within the margin."""
TUNING_SEEDS = 2
STRENGTHS = {
    "ewc": (10.0, 100.0, 1e3, 1e4, 1e5),
    "si": (0.1, 1.0, 10.0, 100.0, 1e3),
    "lwf": (0.3, 1.0, 3.0, 10.0, 30.0),
    "replay": (0.1, 0.3, 1.0, 3.0, 10.0),
}


def reproduce(*, preset: str, seeds: int | None = None, **run_options: Any) -> xr.Dataset:
    """Choose each strategy's strength on validation images, then run every seed on test images."""
    base = replace(PROTOCOLS[preset], transfer=False)
    n_seeds = seeds or SEEDS[preset]
    runs = ImageRuns(**run_options)

    validation_scores = _score_strengths(runs, base)
    best_strengths = {"none": 0.0}
    notices = []
    for (name, strengths), scores in zip(STRENGTHS.items(), validation_scores, strict=True):
        best_strengths[name] = strengths[scores.argmax()]
        if best_strengths[name] in (strengths[0], strengths[-1]):
            notices.append(notice(Code.STRENGTH_AT_EDGE, strategy=name, strength=best_strengths[name]))

    result = _run_strategies(runs, base, best_strengths, n_seeds)
    result = result.assign(
        strength=("strategy", list(best_strengths.values())),
        tried_strength=(("tuned", "trial"), list(STRENGTHS.values())),
        tried_score=(("tuned", "trial"), validation_scores),
    ).assign_coords(tuned=list(STRENGTHS))
    result = result.assign(build_claims_dataset(judge(result)))

    shared = {name: value for name, value in base.to_stored_settings().items() if value and name != "strategy"}
    settings = {"preset": preset, "seeds": n_seeds} | shared | runs.data_settings
    return add_metadata(result, "strategies", settings, notices)


def _score_strengths(runs: ImageRuns, base: TrainingSettings) -> np.ndarray:
    """Return the final validation accuracy (strategy, strength) for each of `STRENGTHS`, as a mean over seeds."""
    protocols = []
    for seed, name in product(range(TUNING_SEEDS), STRENGTHS):
        for strength in STRENGTHS[name]:
            protocols.append(replace(base, strategy=name, strength=strength, validation=True, seed=seed))
    accuracies = [float(cell["end"]) for cell in runs.measure(strategy_trial, protocols)]
    return np.reshape(accuracies, (TUNING_SEEDS, len(STRENGTHS), -1)).mean(0)


def _run_strategies(runs: ImageRuns, base: TrainingSettings, strengths: dict[str, float], n_seeds: int) -> xr.Dataset:
    """Run each strategy at its strength, and return the measurements by (seed, strategy)."""
    protocols = [
        replace(base, strategy=name, strength=strengths[name], seed=seed)
        for seed, name in product(range(n_seeds), strengths)
    ]
    cells = runs.measure(strategy_run, protocols)
    rows = [cells[first : first + len(strengths)] for first in range(0, len(cells), len(strengths))]
    result = xr.combine_nested(rows, ["seed", "strategy"])
    return result.assign_coords(seed=list(range(n_seeds)), strategy=list(strengths))


@stored_as("pentimento.studies.strategies", "strategy_trial")
def strategy_trial(folder: Path, costs: dict[str, float]) -> xr.Dataset:
    """Measure the mean live accuracy of all tasks at the end."""
    ((run,),) = open_runs(folder)
    heads = [(task, run.head(task, run.phases[-1])) for task in run.learned]
    return xr.Dataset({"end": np.mean([score_at_last_phase(run, task, head) for task, head in heads if head])})


@stored_as("pentimento.studies.strategies", "strategy_run", revision="3")
def strategy_run(folder: Path, costs: dict[str, float]) -> xr.Dataset:
    """Measure accuracies over all tasks (`onset`, `end`, and `repaired` by budget), the decomposition, and costs."""
    diagnosis = diagnose(folder, repair=False).isel(run=0, layer=0, drop=True)
    started = time.process_time()
    repair = score_exemplar_budgets([OnlineRun(open_runs(folder)[0][0])], CLASSIFICATION)
    seconds = time.process_time() - started
    # Repair is for the earlier tasks. The last one keeps the head that it was trained with.
    n_tasks = diagnosis.sizes["task"]
    last_task_accuracy = float(diagnosis["live"][-1, -1])
    return xr.Dataset(
        {
            "onset": diagnosis["live"].sel(phase=diagnosis["onset"].astype(int)).mean(),
            "end": diagnosis["live"].isel(phase=-1, drop=True).mean(),
            "repaired": ((n_tasks - 1) * repair["repaired"] + last_task_accuracy) / n_tasks,
            "split": diagnosis["final_split"],
            "strategy_bytes": costs["bytes"],
            "repair_bytes": repair["repair_bytes"] * n_tasks,
            "train_seconds": costs["seconds"],
            "repair_seconds": seconds,
        }
    )
