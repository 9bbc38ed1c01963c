"""One tiny file for each version of each stored format. These files never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from lightning.pytorch import LightningModule, Trainer
from one_head import OneHeadNet, held_out, new_classes
from safetensors import safe_open
from safetensors.torch import load_file
from scipy.io import savemat

import pentimento
from pentimento.continual.pytorch.recorded_repair import RecordedRepair
from pentimento.continual.runs.sources import open_runs
from pentimento.finetuning.save import MapWriter, Outcome
from pentimento.integrations.lightning import RecorderCallback
from pentimento.papers.training.checkpoint import load_checkpoint

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["features-v1.npz", "run-v1", "features-v2.npz", "run-v2"])
def test_runs_open(name):
    """The first task's one feature changes sign, under a head that reads it."""
    result = pentimento.diagnose(STORED / name, repair=False)
    assert result["final_split"].values.tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize("name", ["features-v2.npz", "run-v2"])
def test_a_heads_form_and_the_models_own_output_open(name):
    """The head has no bias. The model negates its logits in the last phase, which undoes the features' change."""
    result = pentimento.diagnose(STORED / name, repair=False)
    assert result["head_change"].item() == -1
    assert open_runs(STORED / name)[0][0].learned[0].form.name == "linear"


def test_a_recorded_run_resumes(tmp_path):
    shutil.copytree(STORED / "run-v1", tmp_path / "run")
    model = torch.nn.Identity()
    recorder = pentimento.Recorder(model, tmp_path / "run", resume=True)
    recorder.watch("a", None, None, head=lambda: (np.ones((1, 1)), None))
    recorder.snapshot()
    assert pentimento.diagnose(recorder, repair=False)["live"].sel(phase=[1, 2, 3]).values.ravel().tolist() == [1, 0, 1]


@pytest.mark.parametrize(("version", "unit", "lost"), [(1, "accuracy", 1), (2, "R²", 4)])
def test_a_result_opens_and_draws(version, unit, lost, tmp_path):
    result = pentimento.load_result(STORED / f"result-v{version}.nc")
    assert result["final_split"].values.tolist() == [[lost, lost, 0, 0]]
    assert (result.format_version, result.attrs["unit"], json.loads(result.notices)) == (3, unit, [])
    assert pentimento.figures(result)["curves"].axes[0].get_ylabel() == f"test {unit}"
    pentimento.save_result(result, tmp_path / "again.nc")
    xr.testing.assert_identical(pentimento.load_result(tmp_path / "again.nc"), result)


def test_a_regression_run_opens():
    """Its one output is its one feature, which changes sign."""
    result = pentimento.diagnose(STORED / "regression-v1.npz", repair=False)
    np.testing.assert_allclose(result["final_split"], [[4, 4, 0, 0]], atol=1e-6)


def test_heads_are_still_written_as_they_were(tmp_path):
    """Only users' programs read these files, so it is the writer that has to stay the same."""
    pentimento.save_heads(pentimento.realign(STORED / "features-v1.npz"), tmp_path / "heads.safetensors")
    old = STORED / "heads-v1.safetensors"
    new = tmp_path / "heads.safetensors"
    assert safe_open(new, "pt").metadata() == safe_open(old, "pt").metadata()
    torch.testing.assert_close(load_file(new), load_file(old), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("checkpoint-diagnosis", "loss per token went from 2.103 to 4.770"),
        ("checkpoint-repair", "recovered 89% (87% to 91%)"),
        ("embedder-diagnosis", "8.0% on the old index, 72.7% through the map"),
    ],
)
def test_a_result_on_checkpoints_opens_and_draws(name, said, tmp_path):
    pentimento.write_report(pentimento.load_result(STORED / f"{name}-v2.nc"), tmp_path / "report.html")
    assert said in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "intervals"),
    [
        ("checkpoint-diagnosis", {"split": "split_interval", "final_split": "final_interval", "gain": "gain_interval"}),
        ("checkpoint-repair", {"share": "share_interval"}),
        (
            "embedder-diagnosis",
            {"split": "split_interval", "final_split": "final_interval", "reindexing": "reindexing_interval"},
        ),
    ],
)
def test_version_2_opens_whole_with_its_intervals_as_low_and_high(name, intervals):
    stored = xr.load_dataset(STORED / f"{name}-v2.nc")
    migrated = pentimento.load_result(STORED / f"{name}-v2.nc")

    expected = stored.drop_dims("bound").assign_attrs(format_version=3)
    for variable, interval in intervals.items():
        expected[f"{variable}_low"] = stored[interval].sel(bound="low", drop=True)
        expected[f"{variable}_high"] = stored[interval].sel(bound="high", drop=True)
    xr.testing.assert_identical(migrated, expected)
    # A report migrates a result that another reader opened.
    assert pentimento.summary(stored) == pentimento.summary(migrated)


def test_version_3_opens_as_it_was_stored_and_draws(tmp_path):
    path = STORED / "checkpoint-diagnosis-v3.nc"
    result = pentimento.load_result(path)
    xr.testing.assert_identical(result, xr.load_dataset(path))
    assert result["gain_low"] < result["gain"] < result["gain_high"]
    pentimento.write_report(result, tmp_path / "report.html")
    assert "On the old data the model got worse" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_an_embedders_map_is_still_written_as_it_was(tmp_path):
    old = STORED / "map-v1.safetensors"
    new = tmp_path / "map.safetensors"
    MapWriter().write(Outcome(None, pentimento.load_result(STORED / "embedder-diagnosis-v2.nc")), new)
    assert safe_open(new, "pt").metadata() == safe_open(old, "pt").metadata()
    torch.testing.assert_close(load_file(new), load_file(old), atol=0, rtol=0)


def test_a_realigners_state_opens_and_carries_on():
    """It followed the first two tasks of `one_head.py`, with one stored example of each class."""
    model = OneHeadNet("fixed")
    model.load_state_dict(load_file(STORED / "realigned-model.safetensors"))
    realigner = pentimento.Realigner(model, layer="body", exemplars=1)
    realigner.load(STORED / "realigner-v1.safetensors")
    with realigner.task(2, new_classes(2), head="head"):
        model.learn(*new_classes(2))
    assert realigner.repaired == ("0", "1", "2")
    assert model.accuracy(held_out()) > 0.65


def test_version_2_of_a_realigners_state_opens_and_carries_on():
    """It followed the same two tasks, with the default number of stored examples."""
    model = OneHeadNet("fixed")
    model.load_state_dict(load_file(STORED / "realigned-model-v2.safetensors"))
    realigner = pentimento.Realigner(model, layer="body")
    realigner.load(STORED / "realigner-v2.safetensors")
    with realigner.task(2, new_classes(2), head="head"):
        model.learn(*new_classes(2))
    assert realigner.repaired == ("0", "1", "2")
    assert model.accuracy(held_out()) > 0.65


def test_the_weights_that_an_integration_overwrote_are_put_back(tmp_path):
    shutil.copy(STORED / "overwritten-v1.safetensors", tmp_path / "overwritten.safetensors")
    model = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(model.weight)
    RecordedRepair(tmp_path, 0).put_back(model)
    assert model.weight.tolist() == [[2, 3]]


def test_a_comparison_opens_and_draws():
    result = pentimento.load_result(STORED / "comparison-v2.nc")
    assert pentimento.summary(result)["value/features-v1/rigid"] == 1
    assert list(pentimento.figures(result)) == ["curves", "split", "differences"]


def test_a_checkpoint_opens():
    groups, notes = load_checkpoint(STORED / "checkpoint-v1.safetensors", "cpu")
    assert groups["body"]["1.bias"].tolist() == [0, 1]
    assert notes == {"phase": 1, "epoch": 2, "seconds": 3.0}


def test_a_toml_file_its_start_and_its_sweep_cell_open(cli, tmp_path, monkeypatch):
    fresh = cli("simulate", STORED / "simulation-v1.toml", "--json").json["runs"][0]
    shutil.copytree(STORED / "cells-v1", tmp_path / "store")
    monkeypatch.setattr("pentimento.common.workers._attempt", lambda *_: pytest.fail("The stored cell was not used."))
    kept = cli("simulate", STORED / "simulation-v1.toml", "--store", tmp_path / "store", "--json").json["runs"][0]
    assert (kept["similarity"], kept["step"][-1]) == (0.6, 640)
    np.testing.assert_allclose(kept["error"], fresh["error"], rtol=1e-5)


def test_a_lightning_checkpoints_state_is_written_and_read_as_it_was(tmp_path):
    """It was saved while task b was being learned, after task a of `run-v1`."""
    stored = json.loads((STORED / "lightning-v1.json").read_text())
    shutil.copytree(STORED / "run-v1", tmp_path / "run")
    data = (torch.tensor([[-1.0], [1.0]]), torch.arange(2))
    trainer = Trainer(logger=False, accelerator="cpu")

    class Model(LightningModule):
        def forward(self, x):
            return x

    def restart(folder):
        callback = RecorderCallback(folder)
        model = Model()
        trainer.strategy.connect(model)
        trainer._data_connector.attach_data(model)
        callback.set_task("a", data, data, head=lambda: (np.ones((1, 1)), None))
        callback.set_task("b", data, data)
        callback.load_state_dict(stored[callback.state_key])
        callback.on_fit_start(trainer, model)
        return {callback.state_key: callback.state_dict()}

    with pytest.raises(pentimento.InputError, match="follows task 'a'"):
        restart(tmp_path / "empty")
    assert restart(tmp_path / "run") == stored


def test_a_later_version_of_any_file_is_refused(tmp_path):
    later = xr.load_dataset(STORED / "result-v2.nc").assign_attrs(format_version=4)
    later.to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
    manifest = json.loads((STORED / "run-v1/manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 3}))
    for opening in (
        lambda: pentimento.load_result(tmp_path / "result.nc"),
        lambda: pentimento.diagnose(tmp_path),
        lambda: RecorderCallback(tmp_path).load_state_dict({"format_version": 2}),
    ):
        with pytest.raises(pentimento.InputError, match="Upgrade Pentimento"):
            opening()


def test_a_diagnosis_of_recordings_from_before_days_were_paired_opens_and_draws(tmp_path):
    result = pentimento.load_result(STORED / "recordings-v1.nc")
    pentimento.write_report(result, tmp_path / "report.html")
    assert "has lost 64.8 points of accuracy on average" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert pentimento.summary(result)["final_split/forgotten"] == pytest.approx(10 / 27)


def test_recalibrated_decoders_open_and_decode():
    """Two channels, of which the stimulus is the louder. On day 2 they have changed places."""
    table = pd.DataFrame({"day": [1, 1, 2, 2], "x": [9, 1, 9, 1], "y": [1, 9, 1, 9]})
    assert pentimento.decode_trials(STORED / "decoders-v2.nc", table).prediction.tolist() == list("xyyx")


def test_decoders_read_new_files_through_the_map_that_they_hold(tmp_path):
    savemat(tmp_path / "day2.mat", {"events": 4 * np.eye(3)[[1, 2, 2, 1]][:, [2, 0, 1]].T})
    decoded = pentimento.decode_trials(STORED / "decoders-with-map-v2.nc", tmp_path / "day2.mat")
    assert decoded.prediction.tolist() == list("1221")
