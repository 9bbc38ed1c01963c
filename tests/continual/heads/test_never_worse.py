"""No head is written or saved unless it beats the one that it replaces, on examples that it was not fitted to."""

import copy

import numpy as np
import pytest
import torch
from drifting_layer import drifting_layer
from odd_models import Net, accuracy, blobs, trained
from planted import one_head_run, sequence
from safetensors.numpy import load_file
from torch import nn

import pentimento
from benchmarks.harm import digits, realigner_gains
from pentimento import InputError, Realigner
from pentimento.common.linear import Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.continual.heads.drift_compensation.covariance import Covariance
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.heads.validation import CandidateHead, ExampleScores, ValidationSet, is_significantly_better
from pentimento.continual.runs.sources import open_runs


@pytest.mark.parametrize("kind", ["split", "shifted"])
def test_a_default_realigner_helps_and_does_no_harm(kind):
    gains = []
    for seed in range(5):
        torch.manual_seed(seed)
        gains += realigner_gains(open_runs(digits(kind, 48, 150, 0.01, nn.SiLU))[0][0])
    assert min(gains) > -0.03
    assert np.mean(gains) > 0.1


@pytest.mark.parametrize("objective", ["classification", "regression"])
@pytest.mark.parametrize("exemplars", [0, 2, 100])
@pytest.mark.parametrize("seed", range(3))
def test_a_saved_head_is_no_worse_than_the_live_one(seed, exemplars, objective):
    run = drifting_layer(seed, train=100, own_place=2.0, threshold=0.5, turn=0.15, amplify=2.0, objective=objective)
    result = pentimento.realign(run, exemplars=exemplars)
    assert result["saved"] > result["live"] - 0.02


def test_stored_examples_are_scored_by_heads_that_were_not_fitted_to_them():
    """The later features are noise, which a head can learn by heart."""
    run, rng = sequence(tasks=2, units=100, train=40), np.random.default_rng(0)
    run |= {key: rng.normal(size=value.shape) for key, value in run.items() if "/2/" in key}
    budget = OnlineRun(open_runs(run)[0][0])
    tracker = budget.follow(Tracker(10))
    examples = ValidationSet(CLASSIFICATION, *tracker.get_exemplars("t0"), tracker.get_exemplar_folds("t0"))
    new = CandidateHead(lambda fitted: fitted.readout("t0"), tracker, lambda: budget.follow_folds(tracker))
    assert ExampleScores.compute(new.head, examples).score > 0.9
    assert new.cross_validate(examples).score < 0.45


@pytest.mark.parametrize(("wins", "losses", "clear"), [(1, 0, False), (4, 0, True), (12, 10, False), (20, 5, True)])
def test_a_gain_must_be_larger_than_its_error(wins, losses, clear):
    new = np.repeat([True, False, True], [wins, losses, 50])
    old = np.repeat([False, True, True], [wins, losses, 50])
    assert is_significantly_better([ExampleScores(CLASSIFICATION, new)], [ExampleScores(CLASSIFICATION, old)]) == clear


def test_an_earlier_repair_is_taken_back_when_the_features_return():
    model = Net()
    realigner = Realigner(model, layer="body")
    heads = [*model.heads, nn.Linear(8, 3)]
    with realigner.task("a", blobs(0), head=heads[0]):
        trained(model, blobs(0))
    as_trained = copy.deepcopy(model)
    with realigner.task("b", blobs(2), head=heads[1]):
        model.turn()
    assert realigner.repaired == ("a",)
    with realigner.task("c", blobs(3), head=heads[2]):
        model.body.load_state_dict(as_trained.body.state_dict())
    assert "a" not in realigner.repaired
    assert torch.equal(heads[0].weight, as_trained.heads[0].weight)


def test_a_head_is_written_for_features_that_have_grown_by_orders_of_magnitude():
    model = Net()
    realigner = Realigner(model, layer="body")
    with realigner.task("a", blobs(0), head=model.heads[0]):
        onset = accuracy(trained(model, blobs(0)), blobs(1))
    with realigner.task("b", blobs(2), head=model.heads[1]):
        for parameter in model.turn().body.parameters():
            parameter.data *= 1e8
    assert accuracy(model, blobs(1)) == pytest.approx(onset, abs=0.01)


def test_a_head_that_the_user_trained_further_is_what_a_repair_must_beat():
    model = Net()
    realigner = Realigner(model, layer="body")
    with realigner.task("a", blobs(0), head=model.heads[0]):
        trained(model, blobs(0))
    with realigner.task("b", blobs(2), head=model.heads[1]):
        replayed = copy.deepcopy(trained(model.turn(), blobs(0)))
    assert torch.equal(model.heads[0].weight, replayed.heads[0].weight)


def test_without_stored_examples_a_realigner_says_so_at_once_and_writes_nothing():
    model = Net()
    with pytest.warns(UserWarning, match="exemplars=0 stores no examples"):
        realigner = Realigner(model, layer="body", exemplars=0)
    with realigner.task("a", blobs(0), head=model.heads[0]):
        trained(model, blobs(0))
    with realigner.task("b", blobs(2), head=model.heads[1]):
        drifted = accuracy(model.turn(), blobs(1))
    assert (accuracy(model, blobs(1)), realigner.repaired) == (drifted, ())


def test_a_head_that_the_test_examples_show_to_be_worse_is_not_saved():
    """Only the training examples' features have turned."""
    run = sequence(tasks=2)
    run["t0/2/test"] = run["t0/1/test"]
    result = pentimento.realign(run).squeeze()
    assert result["repaired"] < result["live"] - 0.3
    np.testing.assert_array_equal(result["weight"], run["t0/weight"])


def test_a_model_whose_head_the_run_lacks_is_compared_by_its_output(cli, tmp_path):
    run = sequence(tasks=2)
    perfect = np.eye(4)[run["t0/labels_test"]]
    assert pentimento.realign(run | {"t0/2/output": -perfect})["saved_head"] == "new"
    result = pentimento.realign(run | {"t0/2/output": perfect})
    assert (result["saved_head"], result["saved"]) == ("live", 1)
    with pytest.raises(InputError, match="No new head is clearly better"):
        pentimento.save_heads(result, tmp_path / "heads.safetensors")
    np.savez(tmp_path / "run.npz", **run, **{"t0/2/output": perfect})
    assert "No heads were written" in cli("repair", tmp_path / "run.npz", "--out", tmp_path / "out").err
    assert not (tmp_path / "out/heads.safetensors").exists()


def test_a_tasks_own_head_under_a_shared_one_gives_the_reported_score(tmp_path):
    run = one_head_run(keep=0.5)
    result = pentimento.realign(run, exemplars=2)
    pentimento.save_heads(result, tmp_path / "heads.safetensors")
    saved = load_file(tmp_path / "heads.safetensors")
    for task in ("t0", "t1"):
        head = Readout(saved[f"{task}.weight"], saved[f"{task}.bias"], np.arange(12))
        score = np.mean(head.predict(run[f"{task}/3/test"]) == run[f"{task}/labels_test"])
        assert score == pytest.approx(result["saved"].sel(task=task).item(), abs=0.002)
        assert score > 0.85


def test_a_covariance_that_rounding_made_indefinite_can_still_be_divided_by():
    matrix = 1e-14 * np.array([[1.0, 3], [3, 1]])
    np.testing.assert_allclose(Covariance(matrix).clip_to_semidefinite().values, 2e-14 * np.ones((2, 2)))
    assert np.isfinite(Covariance(matrix).clip_to_semidefinite().solve(np.eye(2), 0.1)).all()
    sound = Covariance(np.ones((2, 2)))
    assert sound.clip_to_semidefinite() is sound
