"""Every caller of `sweep` looks for its cells under the file names that the release 6ce9a07 gave them.

`stored/cell-names-6ce9a07.json` was written by that release, for these very calls. It never changes.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from pentimento import Experiment, MixingSettings, mix, optimise, simulate
from pentimento.papers import anthes2023, strategies
from pentimento.papers.image_runs import ImageRuns
from pentimento.papers.lee2022 import runs as lee_runs
from pentimento.papers.training.settings import TrainingSettings

RELEASED_NAMES = Path(__file__).parents[1] / "stored/cell-names-6ce9a07.json"
TINY = TrainingSettings(width=8, epochs=1, pretrain_epochs=1, batch_size=16, tasks=2)
PROTOCOLS = [TINY, replace(TINY, scenario="class")]
START = {"heads": np.array([[0.5, 0.25], [1.0, 2.0]])}
INPUTS = np.arange(60).reshape(20, 3)
LABELS = np.arange(20) % 2
DATA_SETS = [(INPUTS, LABELS, INPUTS + 1, LABELS), (-INPUTS, LABELS, 1 - INPUTS, LABELS)]


def write_images(folder):
    labels = np.arange(40) % 4
    pixels = np.arange(40 * 3072).reshape(40, 3072) % 97 + 50 * labels[:, None]
    for name in ("cifar10", "cifar100"):
        (folder / name).mkdir(parents=True)
        for shift, file in enumerate(("train.bin", "test.bin")):
            np.column_stack([labels, labels, pixels + shift]).astype(np.uint8).tofile(folder / name / file)
    return folder


def measure_images(function, store):
    ImageRuns(write_images(store / "images"), store, "cpu", workers=1).measure(function, PROTOCOLS)


CALLS = {
    "ode": lambda store: simulate(seeds=200, sweep={"similarity": [0, 1]}, start=START, store=store, workers=1),
    "sgd": lambda store: simulate(engine="sgd", seeds=40, mark_diverged=True, store=store, workers=1),
    "weights": lambda store: simulate(Experiment(weight_decay=0.1), engine="weights", seeds=2, store=store, workers=1),
    "optimise": lambda store: optimise(seeds=2, start=START, store=store),
    "optimise learning": lambda store: optimise(budget_of="learning", store=store),
    "mix": lambda store: mix(DATA_SETS, MixingSettings(pairing="random"), store=store),
    "mix with signs": lambda store: mix(
        DATA_SETS, MixingSettings(pairing="random", whiten=True, redraw_signs=True), store=store
    ),
    "lee2022": lambda store: lee_runs.run(lee_runs.Seeds(plain=9, remedies=1, marks=1), store=store),
    "anthes2023": lambda store: measure_images(anthes2023.anthes_run, store),
    "strategy trials": lambda store: measure_images(strategies.strategy_trial, store),
    "strategy runs": lambda store: measure_images(strategies.strategy_run, store),
}


class SweepStoppedError(Exception):
    """Raised once every cell has been stored, since empty cells make no result."""


def run_empty_jobs(function, jobs, workers, scheduler):
    for index in jobs:
        yield index, xr.Dataset()
    raise SweepStoppedError


@pytest.mark.parametrize("call", CALLS)
def test_cells_have_the_names_that_the_release_gave_them(call, tmp_path, monkeypatch):
    monkeypatch.setattr("pentimento.common.sweep.run_jobs", run_empty_jobs)
    with pytest.raises(SweepStoppedError):
        CALLS[call](tmp_path)
    names = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.nc"))
    assert names == json.loads(RELEASED_NAMES.read_text())["cells"][call]


def test_the_trainer_stores_its_runs_under_the_names_that_the_release_gave_them(tmp_path):
    """These are what a killed study resumes from: the run's folder, the shared pretraining, and their tensors."""
    from safetensors import safe_open

    protocol = replace(TINY, strategy="si")
    ImageRuns(write_images(tmp_path / "images"), tmp_path, "cpu", workers=1).measure(
        strategies.strategy_trial, [protocol]
    )
    tensor_names = {}
    for path in [*tmp_path.glob("pretrained/*.safetensors"), *tmp_path.glob("runs/*/checkpoint.safetensors")]:
        with safe_open(path, "np") as file:
            tensor_names[str(path.relative_to(tmp_path))] = " ".join(sorted(file.keys()))
    assert tensor_names == json.loads(RELEASED_NAMES.read_text())["checkpoints"]
