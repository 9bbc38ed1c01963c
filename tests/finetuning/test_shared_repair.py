"""`accelerate launch -m pentimento repair`, with two processes on the CPU."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import pentimento

LAUNCH = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--multi_gpu", "--num_processes=2"]
LAUNCH += ["--main_process_port=0", "-m", "pentimento"]  # That flag starts several processes, here on the CPU.


def weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].ravel() for name in sorted(tensors)])


def test_two_processes_agree_with_one_and_one_of_them_reports(chats, tmp_path, monkeypatch):
    """With this budget the regression alone is not enough, so the processes also share the training."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = ["repair", chats.before, chats.after, "--new-data", chats.new, "--out", tmp_path / "two", "--json"]
    arguments += ["--budget", "3"]
    done = subprocess.run([*LAUNCH, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    (printed,) = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert not (tmp_path / "two/.pentimento-work").exists()

    alone = pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path / "one", budget=3)
    shared = pentimento.load_result(tmp_path / "two/result.nc")
    assert printed["chosen"] == alone.chosen
    assert "distillation" in alone.chosen
    assert shared["said"].values.tolist() == alone["said"].values.tolist()
    assert shared["tried"].values == pytest.approx(alone["tried"].values, abs=0.01)
    update = weights(tmp_path / "one/model") - weights(chats.before)
    assert (weights(tmp_path / "two/model") - weights(tmp_path / "one/model")).norm() < 0.01 * update.norm()


@pytest.mark.parametrize(
    ("machine_size", "options", "cause"),
    [
        ("1", [], "several machines"),
        ("2", ["--device", "cuda:1"], "own device"),
        ("2", ["--max-memory", "1GB"], "one process"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(chats, cli, tmp_path, monkeypatch, machine_size, options, cause):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", machine_size)
    outcome = cli("repair", chats.before, chats.after, "--new-data", chats.new, "--out", tmp_path, *options)
    assert (outcome.code, cause in outcome.err) == (2, True)
