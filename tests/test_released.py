"""What the release af72fb1 printed and stored, for one call of each mode. `stored/af72fb1.tar.xz` never changes.

It holds tiny inputs; `calls.json`, with each command and what it gave; and each one's `results`.
"""

import json
import pickle
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import tiny_checkpoints as tiny
import torch
from transformers import AutoModel

import pentimento
from pentimento.common.output_folder import list_output_files
from pentimento.continual.pytorch.recorded_repair import RecordedRepair

ARCHIVE = Path(__file__).parent / "stored/af72fb1.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    CALLS = json.load(archive.extractfile("calls.json"))
CHECKPOINTS = [name for name, call in CALLS.items() if "-data" in call["command"]]


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_holds(actual, promised, tolerance):
    """Check that all that was promised is still there. Without a `tolerance`, only the keys are compared.

    Keys may be added, and the wording of warnings may change.
    """
    if isinstance(promised, dict):
        for key in promised.keys() - {"warnings"}:
            assert_holds(actual[key], promised[key], tolerance)
    elif isinstance(promised, list):
        assert tolerance is None or len(actual) == len(promised)
        for item, promised_item in zip(actual, promised, strict=False):
            assert_holds(item, promised_item, tolerance)
    elif tolerance is not None:
        assert actual == pytest.approx(promised, abs=tolerance)


def get_dims(result):
    return {name: variable.dims for name, variable in result.variables.items()}


@pytest.mark.parametrize("name", CALLS)
def test_a_command_prints_and_writes_what_it_did(name, cli):
    """Searches take other steps on other processors, so only keys count."""
    call = CALLS[name]
    stored = pentimento.load_result(Path("results", name, "result.nc"))
    out = Path("today")
    if name == "embedder":  # The upgrade step for checkpoints that do not say how they pool.
        tiny.pooled(AutoModel.from_pretrained("embedder0"), Path("embedder0"))
    printed = cli(*call["command"].split(), "--json", "--out", out).json
    searches = name == "schedule" or (name in CHECKPOINTS and "repair" in name)
    assert_holds(printed, call["printed"], None if searches else 1e-3)

    result = pentimento.load_result(out / "result.nc")
    removed = ["reuse", "reuse_cosine"] if stored.kind == "diagnosis" else []  # The changelog has the upgrade step.
    assert get_dims(stored.drop_vars(removed)).items() <= get_dims(result).items()
    assert "bound" not in result.dims
    assert set(call["files"]) - {"model", "heads.safetensors", "map.safetensors"} <= set(list_output_files(result.kind))
    for file, columns in call["files"].items():
        assert (out / file).exists()
        assert not columns or [*pd.read_csv(out / file).columns][: len(columns)] == columns


@pytest.mark.parametrize("name", CALLS)
def test_a_result_opens_with_its_numbers_and_figures(name):
    result = pentimento.load_result(f"results/{name}/result.nc")
    assert_holds(pentimento.summary(result), CALLS[name]["summary"], 1e-12)
    assert set(CALLS[name]["figures"]) <= set(pentimento.figures(result))


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        (
            "repair results/recordings/result.csv --phase-column day --label-column x --out results/recordings",
            "result.csv",
        ),
        ("diagnose matrix.csv --phase-column day --label-column stimulus --out .", "matrix.csv"),
        ("decode results/recordings-repair predictions.csv --out .", "predictions.csv"),
        ("compare results/run results/shared --out results/run", "result.nc"),
        ("diagnose run.npz --out results/recordings-repair", "result.nc"),
        ("simulate --time 5 --out results/schedule", "result.nc"),
        ("diagnose language0 language1 --old-data text0.jsonl --out results/run", "result.nc"),
    ],
)
def test_no_command_writes_over_an_input_or_another_kind_of_result(cli, line, kept):
    for name in ("matrix.csv", "predictions.csv", "results/recordings/result.csv"):
        shutil.copy("mice.csv", name)
    path = Path(line.split()[-1], kept)
    content = path.read_bytes()
    outcome = cli(*line.split())
    assert (outcome.code, path.read_bytes()) == (2, content)
    assert "Choose another folder" in outcome.err


def test_the_part_of_a_pickled_avalanche_strategy_that_is_ours_loads():
    """Avalanche's checkpoints pickle the plugin, whose module imports `RecordedRepair` before this part is read."""
    repair = pickle.loads(Path("recorded-repair.pickle").read_bytes())
    assert type(repair) is RecordedRepair
    assert pickle.dumps(repair).count(b"pentimento") == 1  # A new checkpoint names no other class.
    repair = pickle.loads(pickle.dumps(repair))
    shutil.copy(ARCHIVE.parent / "overwritten-v1.safetensors", "overwritten.safetensors")
    model = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(model.weight)
    repair.put_back(model)
    assert model.weight.tolist() == [[2, 3]]
