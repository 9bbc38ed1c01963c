import json

import numpy as np
import pytest
import xarray as xr
from planted import bend, rotation, sequence
from recorded import within_budget
from safetensors import safe_open
from safetensors.numpy import load_file

import pentimento
from pentimento import InputError
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.sources import open_runs
from pentimento.papers.digits import record_digits


def means(result):
    return [result[name].mean().item() for name in ("continual", "repaired", "diagnostic")]


@pytest.mark.parametrize("exemplars", [0, 1, 5, 20])
@pytest.mark.parametrize(("change", "share"), [(None, 0.95), (bend, 0.8)])
def test_planted_drift_is_undone(exemplars, change, share):
    before, after, probe = means(pentimento.realign(sequence(change), exemplars=exemplars))
    assert probe - before > 0.3
    assert after - before > share * (probe - before)


@pytest.mark.parametrize("exemplars", [0, 1, 20])
@pytest.mark.parametrize("options", [{}, {"units": 80, "train": 40}])
def test_without_drift_the_heads_come_back_unchanged(exemplars, options):
    run = sequence(lambda x, phase: x, **options)
    result = pentimento.realign(run, exemplars=exemplars)
    np.testing.assert_allclose(result["weight"].sel(task="t0"), run["t0/weight"], atol=1e-6)
    xr.testing.assert_equal(result["repaired"], result["continual"])


@pytest.mark.parametrize("size", [1e-4, 1e-2])
def test_slight_drift_keeps_a_head_that_class_means_could_not_replace(size):
    """One class is a lopsided mixture, which linear discriminant analysis handles worse than the trained head."""
    run = sequence(lambda x, phase: x + size * phase * np.roll(x, 1, axis=1), classes=2)
    for key in run:
        if key.startswith("t0/") and key.endswith(("/train", "/test")):
            labels = run[f"t0/labels_{key.rpartition('/')[2]}"]
            run[key] = run[key] + 40 * ((np.arange(600) % 10 == 1) & (labels == 1))[:, None] * np.diff(
                run["t0/weight"], axis=0
            )
    result = pentimento.realign(run).sel(task="t0")
    assert result["repaired"] >= result["continual"] - 0.005


@pytest.mark.parametrize("exemplars", [0, 3])
def test_scrambling_everything_beyond_the_budget_changes_no_head(exemplars):
    run, rng = sequence(bend), np.random.default_rng(0)
    tracker = OnlineRun(open_runs(run)[0][0]).follow(Tracker(exemplars))
    stored = {name: tracker.get_exemplar_rows(name) for name in tracker.state}
    assert all(
        np.bincount(run[f"{name}/labels_train"][rows], minlength=4).tolist() == [exemplars] * 4
        for name, rows in stored.items()
    )
    scrambled = dict(run)
    for key, value in run.items():
        name, *phase, split = key.split("/")
        if split == "labels_test":
            scrambled[key] = rng.permutation(value)
        elif split == "test" or (split == "train" and int(phase[0]) - run[f"{name}/onset"] not in (-1, 0)):
            scrambled[key] = rng.normal(size=value.shape)
            if split == "train" and int(phase[0]) > run[f"{name}/onset"]:
                scrambled[key][stored[name]] = value[stored[name]]
    heads = within_budget(run, exemplars)
    np.testing.assert_equal(within_budget(scrambled, exemplars), heads)
    allowed = run | {"t2/3/train": rng.permutation(run["t2/3/train"])}
    assert not np.allclose(within_budget(allowed, exemplars)["t0"][0], heads["t0"][0])


def test_stored_examples_catch_drift_that_the_current_task_does_not_show():
    run = sequence(lambda x, phase: x, tasks=2)
    for split in ("train", "test"):
        run[f"t0/2/{split}"] = run[f"t0/2/{split}"] @ rotation(12) + 2
    before, after, probe = means(pentimento.realign(run, exemplars=20))
    assert after - before > 0.7 * (probe - before) > 0.3


@pytest.mark.parametrize("examples", [40, 60, 120, 240])
def test_noisy_drift_seen_through_about_as_many_examples_as_units_does_no_harm(examples):
    rng = np.random.default_rng(0)
    run = sequence(lambda x, phase: np.maximum(x + 0.3 * rng.normal(size=x.shape), 0), units=60, train=examples)
    run |= {f"t{task}/weight": 2.8 * rotation(60, 100 + task)[:4] for task in range(3)}
    run |= {f"t{task}/bias": -run[f"t{task}/weight"] @ run[f"t{task}/0/test"].mean(0) for task in range(3)}
    before, after, probe = means(pentimento.realign(run))
    assert before > 0.7
    assert after > min(before, probe) - 0.05


def test_the_demos_network_needs_learning_and_gains_from_repair():
    runs = [record_digits(seed) for seed in range(2)]
    result = pentimento.diagnose(runs).squeeze()
    assert result["probe_before"] < 0.65 < 0.8 < result["probe_before"] + result["learning_added"]
    before, probe = (result["final_accuracy"].sel(curve=curve) for curve in ("live", "diagnostic"))
    assert (result["repaired"] - before > 0.4 * (probe - before)).all()
    assert probe - before > 0.08


def test_a_layer_that_widens_and_a_rare_class():
    run = sequence(lambda x, phase: x @ rotation(12 + 3 * phase, phase)[:12])
    run["t0/labels_train"] = np.r_[3, run["t0/labels_train"][1:] % 3]
    result = pentimento.realign(run, exemplars=5, resize_heads=True)
    assert result["examples_kept"].values.tolist() == [16, 20]
    assert result["repaired"].sel(task="t1") > result["diagnostic"].sel(task="t1") - 0.03


def test_exported_heads_keep_their_shape_and_row_order(cli, tmp_path):
    run, names = sequence(classes=2), np.array(["z", "a"])
    run |= {
        "t0/weight": np.diff(run["t0/weight"], axis=0),
        "t0/bias": np.diff(run["t0/bias"]),
        "t1/classes": names,
    }
    run |= {key: names[run[key]] for key in ("t1/labels_train", "t1/labels_test")}
    np.savez(tmp_path / "run.npz", **run)
    final = cli("repair", tmp_path / "run.npz", "--exemplars", 1, "--out", tmp_path, "--json").json["final"]
    heads = load_file(tmp_path / "heads.safetensors")
    logits = {task: run[f"{task}/3/test"] @ heads[f"{task}.weight"].T + heads[f"{task}.bias"] for task in ("t0", "t1")}
    right = [
        (logits["t0"][:, 0] > 0) == run["t0/labels_test"],
        names[logits["t1"].argmax(1)] == run["t1/labels_test"],
    ]
    assert list(final) == ["continual", "repaired", "diagnostic"]
    assert final["repaired"] == pytest.approx(np.mean(right))
    assert final["repaired"] > 0.9
    assert json.loads(safe_open(tmp_path / "heads.safetensors", "np").metadata()["classes"])["t1"] == [
        "z",
        "a",
    ]
    assert "1 stored example per class" in (tmp_path / "report.html").read_text()


def test_what_repair_lacks_is_named():
    run = {key: value for key, value in sequence().items() if not key.startswith("t2/2/")}
    with pytest.raises(InputError, match="'t2/2/train' is missing"):
        pentimento.realign(run)
    assert "'t2/2/train' is missing" in pentimento.diagnose(run).repair_skipped
    with pytest.raises(InputError, match="exemplars is -1"):
        pentimento.realign(sequence(), exemplars=-1)
