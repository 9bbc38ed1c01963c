"""Repair knows when it cannot follow a task, keeps what it does not repair, and advises only what works."""

import numpy as np
import pytest
import torch
from drifting_layer import drifting_layer
from odd_models import Net, accuracy, blobs, trained
from planted import rotation, sequence
from recorded import within_budget

from pentimento import Realigner, diagnose, realign
from pentimento.common.linear.forms import equalise_row_norms
from pentimento.continual.heads.drift_compensation import covariance, fit
from pentimento.continual.report.advice import budget_table, next_steps


def test_a_task_far_from_the_current_data_keeps_its_old_head():
    run = drifting_layer(0, threshold=0.5, own_place=6.0, turn=0.3, amplify=2.0)
    result = realign(run)
    assert (result["trust"], result["repaired"]) == (0, result["continual"])
    assert realign(run, exemplars=1)["trust"] == 1


@pytest.mark.parametrize("noise", [0, 0.05])
def test_affine_drift_is_followed_however_far(noise):
    result = realign(drifting_layer(0, own_place=6.0, turn=1.5, noise=noise))
    assert result["trust"] == 1
    assert result["repaired"] > result["diagnostic"] - 0.02 > result["continual"] + 0.3


def test_directions_that_the_current_data_lacks_are_not_guessed_at():
    run, turn = sequence(lambda x, phase: x, tasks=2), np.eye(12)
    turn[:6, :6] = rotation(6)
    for split in ("train", "test"):
        for phase in range(3):
            run[f"t1/{phase}/{split}"] = run[f"t1/{phase}/{split}"] * (np.arange(12) < 6)
        run[f"t1/2/{split}"] = run[f"t1/2/{split}"] @ turn
    np.testing.assert_array_equal(within_budget(run)["t0"][0], run["t0/weight"])


def test_test_examples_that_favour_neither_head_change_no_choice():
    run, rng = sequence(), np.random.default_rng(0)
    scrambled = run | {key: rng.normal(size=value.shape) for key, value in run.items() if key.endswith("/test")}
    assert realign(scrambled)["saved_head"].values.tolist() == ["new", "new"]


def test_a_live_head_that_was_trained_on_is_kept_if_it_is_better():
    run = sequence(lambda x, phase: np.tanh(x @ rotation(12, phase)), tasks=2)
    best = realign(run, exemplars=150)
    live = {"t0/2/weight": best["weight"][0].values, "t0/2/bias": best["bias"][0].values}
    run["t1/2/train"] = np.tanh(run["t1/1/train"] @ rotation(12, 9))
    result = realign(run | live)
    assert (result["saved_head"], result["saved"]) == ("live", result["live"])
    assert result["live"] > result["repaired"] + 0.2
    diagnosis = diagnose(run | live)
    assert budget_table(diagnosis)["before"][0] == f"{result['live'].item():.1%}"
    assert "leave the heads as they are" in next_steps(diagnosis)[0]


def test_rows_of_unseen_classes_follow_the_drift():
    run, extra = sequence(), np.random.default_rng(0).normal(size=(2, 12))
    run |= {"t0/weight": np.vstack([run["t0/weight"], extra]), "t0/bias": np.r_[run["t0/bias"], -3, 1]}
    result = realign(run | {"t0/classes": np.arange(6)}).sel(task="t0")
    then = run["t0/1/test"] @ run["t0/weight"].T + run["t0/bias"]
    now = run["t0/3/test"] @ result["weight"].values.T + result["bias"].values
    np.testing.assert_allclose(now - now[:, :1], then - then[:, :1], atol=0.02)


def test_advice_names_only_tools_that_suit_the_run():
    run = sequence()
    assert "Realigner" in next_steps(diagnose(run))[0]
    headless = {key: value for key, value in run.items() if not key.endswith(("weight", "bias"))}
    assert "Realigner" not in next_steps(diagnose(headless))[0]
    assert "realign(run, shared_head=True" in next_steps(diagnose(run, shared_head=True))[0]


@pytest.mark.parametrize("exemplars", [1, 5, 10])
def test_realigner_leaves_a_head_that_it_cannot_improve(exemplars):
    """The body changes only where the new task's inputs lie, far from the old task's."""
    model, old, (x, y) = Net(), blobs(0), blobs(2)
    model.body.register_forward_hook(lambda body, given, out: out.where(given[0][:, 7:] < 20, (body.far * out).sin()))
    model.body.far, realigner = 1, Realigner(model, layer="body", exemplars=exemplars)
    with realigner.task("a", old, head=model.heads[0]):
        score = accuracy(trained(model, old), blobs(1))
    with realigner.task("b", (0.1 * x + 40 * torch.eye(8)[7], y), head=model.heads[1]):
        model.body.far = -30
    assert accuracy(model, blobs(1)) >= score - 0.02


@pytest.mark.parametrize("exemplars", [0, 5])
def test_working_in_the_span_of_the_examples_changes_nothing(exemplars, monkeypatch):
    run = drifting_layer(0, tasks=3, units=400, train=40, apart=12.0, turn=0.5, noise=0.1)
    small = within_budget(run, exemplars)
    monkeypatch.setattr(covariance.Covariance, "from_rows", lambda rows: covariance.Covariance(rows.T @ rows))
    monkeypatch.setattr(fit, "_has_more_examples_than_sources", lambda *_: True)
    for name, (weight, _) in within_budget(run, exemplars).items():
        np.testing.assert_allclose(small[name][0], weight, atol=1e-2 * np.abs(weight).max())


@pytest.mark.parametrize("length", [0.5, 50])
def test_rows_of_one_length_rank_the_classes_as_before(length):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(5, 9)) * rng.uniform(0.2, 3, (5, 1)), rng.normal(size=(200, 9))
    equal = equalise_row_norms(weight, length)
    np.testing.assert_allclose(np.linalg.norm(equal, axis=1), length)
    np.testing.assert_array_equal((x @ equal.T).argsort(1), (x @ weight.T).argsort(1))
