"""One tiny file for each version of each stored format. These files never change."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import pentimento
from pentimento.training.checkpoint import load_checkpoint

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["features-v1.npz", "run-v1"])
def test_runs_open(name):
    """The first task's one feature changes sign, under a head that reads it."""
    result = pentimento.diagnose(STORED / name, repair=False)
    assert result["final_split"].values.tolist() == [[1, 1, 0, 0]]


def test_a_recorded_run_resumes(tmp_path):
    shutil.copytree(STORED / "run-v1", tmp_path / "run")
    model = torch.nn.Identity()
    recorder = pentimento.Recorder(model, tmp_path / "run", resume=True)
    recorder.watch("a", None, None, head=lambda: (np.ones((1, 1)), None))
    recorder.snapshot()
    assert pentimento.diagnose(recorder, repair=False)["live"].sel(phase=[1, 2, 3]).values.ravel().tolist() == [1, 0, 1]


def test_a_result_opens_and_draws():
    result = pentimento.load_result(STORED / "result-v1.nc")
    assert result["final_split"].values.tolist() == [[1, 1, 0, 0]]
    assert "curves" in pentimento.figures(result)


def test_heads_and_checkpoints_open():
    assert load_file(STORED / "heads-v1.safetensors")["a.weight"].item() == pytest.approx(-1, abs=1e-3)
    groups, notes = load_checkpoint(STORED / "checkpoint-v1.safetensors", "cpu")
    assert groups["body"]["1.bias"].tolist() == [0, 1]
    assert notes == {"phase": 1, "epoch": 2, "seconds": 3.0}
