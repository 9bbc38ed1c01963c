"""Can forgetting be undone by realigning readouts, without restricting learning? Repair against four strategies."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common import Code, notice
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.results import stamp
from pentimento.common.sweep import stored_as
from pentimento.continual.diagnose import diagnose
from pentimento.continual.heads.budget import Budget
from pentimento.continual.heads.score import final_score, try_budgets
from pentimento.continual.runs.sources import open_runs
from pentimento.papers.claims import claims_dataset
from pentimento.papers.image_runs import ImageRuns
from pentimento.papers.strategies_claims import judge
from pentimento.papers.training.settings import PRESETS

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


def reproduce(*, preset: str, seeds: int | None = None, **where: Any) -> xr.Dataset:
    """Choose each strategy's strength on validation images, then run every seed on test images."""
    base, count, runs = replace(PROTOCOLS[preset], transfer=False), seeds or SEEDS[preset], ImageRuns(**where)
    tried = [(seed, name, each) for seed in range(TUNING_SEEDS) for name in STRENGTHS for each in STRENGTHS[name]]
    trials = [replace(base, strategy=name, strength=each, validation=True, seed=seed) for seed, name, each in tried]
    ends = [float(cell["end"]) for cell in runs.measure(strategy_trial, trials)]
    scores = np.reshape(ends, (TUNING_SEEDS, len(STRENGTHS), -1)).mean(0)
    chosen = {"none": 0.0} | {name: STRENGTHS[name][row.argmax()] for name, row in zip(STRENGTHS, scores, strict=True)}
    finals = [
        replace(base, strategy=name, strength=chosen[name], seed=seed) for seed in range(count) for name in chosen
    ]
    cells = runs.measure(strategy_run, finals)
    grid = [cells[seed * len(chosen) : (seed + 1) * len(chosen)] for seed in range(count)]
    result = xr.combine_nested(grid, ["seed", "strategy"]).assign_coords(seed=[*range(count)], strategy=list(chosen))
    result = result.assign(
        strength=("strategy", list(chosen.values())),
        tried_strength=(("tuned", "trial"), list(STRENGTHS.values())),
        tried_score=(("tuned", "trial"), scores),
    ).assign_coords(tuned=list(STRENGTHS))
    at_edge = [name for name, each in STRENGTHS.items() if chosen[name] in (each[0], each[-1])]
    notices = [notice(Code.STRENGTH_AT_EDGE, strategy=name, strength=chosen[name]) for name in at_edge]
    shared = {name: value for name, value in base.described().items() if value and name != "strategy"}
    settings = {"preset": preset, "seeds": count} | shared | runs.described
    return stamp(result.assign(claims_dataset(judge(result))), "strategies", settings, notices)


@stored_as("pentimento.studies.strategies", "strategy_trial")
def strategy_trial(folder: Path, costs: dict[str, float]) -> xr.Dataset:
    """The mean live accuracy of all tasks at the end."""
    ((run,),) = open_runs(folder)
    heads = [(task, run.head(task, run.phases[-1])) for task in run.learned]
    return xr.Dataset({"end": np.mean([final_score(run, task, head) for task, head in heads if head])})


@stored_as("pentimento.studies.strategies", "strategy_run", revision="3")
def strategy_run(folder: Path, costs: dict[str, float]) -> xr.Dataset:
    """Accuracies over all tasks (`onset`, `end`, and `repaired` by budget), the split, and the costs."""
    found = diagnose(folder, repair=False).isel(run=0, layer=0, drop=True)
    started = time.process_time()
    repair = try_budgets([Budget(open_runs(folder)[0][0])], CLASSIFICATION)
    seconds = time.process_time() - started
    earlier, newest = found.sizes["task"] - 1, float(found["live"][-1, -1])
    return xr.Dataset(
        {
            "onset": found["live"].sel(phase=found["onset"].astype(int)).mean(),
            "end": found["live"].isel(phase=-1, drop=True).mean(),
            "repaired": (earlier * repair["repaired"] + newest) / (earlier + 1),
            "split": found["final_split"],
            "strategy_bytes": costs["bytes"],
            "repair_bytes": repair["repair_bytes"] * (earlier + 1),
            "train_seconds": costs["seconds"],
            "repair_seconds": seconds,
        }
    )
