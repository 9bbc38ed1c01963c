"""The checks that every objective passes. A new one needs only a row in `objective_examples.EXAMPLES`."""

import copy
import json

import numpy as np
import pytest
import torch
import xarray as xr
from objective_examples import EXAMPLES, HEAD, LowerIsBetter, drifting, one_task
from planted import bend, final_split, project, rotation, turn
from recorded import within_budget
from safetensors.numpy import load_file
from torch import nn

import pentimento
from pentimento.common.linear.readout import Readout
from pentimento.common.objectives import OBJECTIVES
from pentimento.common.objectives.base import TargetError
from pentimento.common.results import get_warnings
from pentimento.continual.decompose.importance import compute_unit_importance


def test_every_objective_is_in_the_battery():
    assert set(OBJECTIVES) <= set(EXAMPLES)


@pytest.fixture(params=EXAMPLES)
def example(request, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "absoluteerror", LowerIsBetter())
    return EXAMPLES[request.param]


@pytest.fixture
def objective(example):
    return OBJECTIVES[example.name]


def diagnose(run, **options):
    return pentimento.diagnose(run, **{"repair": False, "resamples": 50} | options)


def shear(x):
    """Mix noise units into those that the head reads. It is symmetric, and sized so that no rescaling helps."""
    stretch = np.kron([[1, 1.2, 0], [1.2, 2, 0], [0, 0, 1]], np.eye(4))
    return x @ stretch * np.trace(stretch) / np.trace(stretch @ stretch)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("change", "part"), [(turn, "rigid"), (shear, "deformation"), (project, "forgotten")])
def test_each_planted_change_lands_in_its_own_part(example, change, part, seed):
    split = final_split(diagnose(one_task(example, change, train=3000, test=4000, seed=seed)))
    lost = split.pop("lost")
    assert lost > 0.15
    assert sum(split.values()) == pytest.approx(lost)
    assert split.pop(part) == pytest.approx(lost, abs=0.03)
    assert max(map(abs, split.values())) < 0.03


def test_without_drift_nothing_is_lost_and_no_head_changes(example):
    run = drifting(example, lambda x, phase: x)
    assert max(map(abs, final_split(diagnose(run)).values())) < 1e-12
    for exemplars in (0, 3):
        heads = pentimento.realign(run, exemplars=exemplars)
        np.testing.assert_allclose(heads["weight"].sel(task="t0"), run["t0/weight"], atol=1e-9)


def test_scores_are_scikit_learns(example):
    run = one_task(example, shear)
    continual = diagnose(run)["continual"].values.ravel()
    for phase in (0, 1):
        logits = run[f"a/{phase}/test"] @ run["a/weight"].T + run["a/bias"]
        assert continual[phase] == pytest.approx(example.score(run["a/labels_test"], logits), abs=1e-6)


def test_a_constant_answer_scores_what_the_terms_say(example, objective):
    run, rng = one_task(example), np.random.default_rng(0)
    features, targets = run["a/0/test"], objective.read(run["a/labels_test"])
    constants = [Readout(0 * HEAD, bias, np.arange(4)) for bias in (*rng.normal(size=(20, 4)), np.ones(4), -np.ones(4))]
    constants.append(objective.fit_probe(np.ones_like(features), targets))
    terms, head = objective.terms, Readout(run["a/weight"], run["a/bias"], np.arange(4))
    best = max(terms.sign * objective.score(constant, features, targets) for constant in constants)
    assert best < terms.sign * objective.score(head, features, targets) - 0.4
    assert terms.constant is None or terms.sign * best == pytest.approx(terms.constant, abs=1e-6)


@pytest.mark.parametrize(("examples", "units"), [(300, 12), (40, 90)])
def test_the_probe_ignores_rotation_shift_and_scale(example, objective, examples, units):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(examples + 50, units))
    targets = objective.read(example.targets(features[:examples, :12] @ HEAD.T, rng))
    moved = 1e-3 * (features @ rotation(units) + 100)
    first, second = (objective.fit_probe(x[:examples], targets).logits(x[examples:]) for x in (features, moved))
    np.testing.assert_allclose(first, second, atol=5e-3 * np.abs(first).max())


def test_the_probe_is_about_as_good_as_the_true_head(example):
    assert abs(diagnose(one_task(example, shear, train=3000, test=4000))["edge"].item()) < 0.015


def test_test_examples_never_influence_a_fit(example):
    run = one_task(example, shear)
    del run["a/weight"], run["a/bias"]
    other = one_task(example, shear, seed=1)
    first, second = diagnose(run), diagnose(run | {key: other[key] for key in run if key.endswith("test")})
    for name in ("probe_strength", "cka", "mds"):
        xr.testing.assert_identical(first[name], second[name])
    assert not first["diagnostic"].equals(second["diagnostic"])


def test_the_interval_matches_fresh_test_sets(example):
    def lost(run):
        scores = [example.score(run["a/labels_test"], run[f"a/{at}/test"] @ HEAD.T + run["a/bias"]) for at in (0, 1)]
        return scores[0] - scores[1]

    spread = np.std([lost(one_task(example, shear, train=1, seed=seed)) for seed in range(100)])
    result = diagnose(one_task(example, shear), resamples=1000).sel(part="lost")
    assert (result["final_split_high"] - result["final_split_low"]).item() == pytest.approx(3.92 * spread, rel=0.25)


def test_only_the_units_that_the_head_reads_are_important(example, objective):
    run = one_task(example)
    head = Readout(HEAD[::-1], run["a/bias"][::-1], np.arange(4)[::-1])
    importance = compute_unit_importance(objective, head, run["a/0/test"], objective.read(run["a/labels_test"]))
    assert (importance[:4] > 0.02).all()
    assert not importance[4:].any()


def test_groups_cover_the_examples(example, objective):
    groups = objective.groups(objective.read(one_task(example)["a/labels_train"]))
    assert len(groups.numbers) == 600
    assert np.unique(groups.numbers).tolist() == list(range(len(set(groups.names))))
    assert len(groups.names) > 1


def test_unusable_targets_are_refused(example, objective):
    good = one_task(example)["a/labels_train"]
    with_nan = good.astype(float)
    with_nan[3] = np.nan
    for bad in (with_nan, good[:0], np.zeros((5, 2, 2)), np.array(1.0), np.array([None] * 5)):
        with pytest.raises(TargetError):
            objective.read(bad)
    same = objective.read(good[[0] * 9])
    with pytest.raises(TargetError, match="nothing to"):
        objective.check(same, same)


@pytest.mark.parametrize("exemplars", [0, 5])
@pytest.mark.parametrize(("change", "share"), [(lambda x, phase: x @ rotation(12, phase) + phase, 0.95), (bend, 0.75)])
def test_repair_undoes_planted_drift(example, objective, change, share, exemplars):
    result = pentimento.realign(drifting(example, change), exemplars=exemplars).mean()
    before, after, probe = (result[name].item() for name in ("continual", "repaired", "diagnostic"))
    assert objective.terms.sign * (probe - before) > 0.3
    assert objective.terms.fraction_closed(before, after, probe) > share


def test_repair_sees_nothing_beyond_its_budget(example):
    run, rng = drifting(example, bend), np.random.default_rng(0)
    scrambled = run | {"t0/labels_test": rng.permutation(run["t0/labels_test"])}
    scrambled |= {key: rng.normal(size=run[key].shape) for key in ("t0/2/train", "t0/3/train", "t0/3/test")}
    np.testing.assert_equal(*map(within_budget, (run, scrambled)))


def test_the_commands_speak_in_the_objectives_unit(example, objective, cli, tmp_path):
    run, unit = drifting(example, bend), objective.terms.unit
    np.savez(tmp_path / "run.npz", **run)
    diagnosed = cli("diagnose", tmp_path / "run.npz", "--out", tmp_path / "diagnosis", "--json").json
    repaired = cli("repair", tmp_path / "run.npz", "--out", tmp_path / "repair", "--json").json
    assert (diagnosed["unit"], repaired["unit"], diagnosed["warnings"]) == (unit, unit, [])
    for name in ("diagnosis", "repair"):
        result = pentimento.load_result(tmp_path / name / "result.nc")
        labels = [axis.get_ylabel() for figure in pentimento.figures(result).values() for axis in figure.axes]
        page = (tmp_path / name / "report.html").read_text(encoding="utf-8")
        text = " ".join([*labels, *(line for line in page.splitlines() if "base64" not in line)])
        assert f"test {unit}" in labels
        assert "Repair the heads" in text or "That closes" in text
        assert objective.terms.percent or not any(word in text for word in ("ccuracy", " points", "per class"))
    heads = load_file(tmp_path / "repair/heads.safetensors")
    logits = run["t0/3/test"] @ heads["t0.weight"].T + heads["t0.bias"]
    assert example.score(run["t0/labels_test"], logits) == pytest.approx(repaired["tasks"][0]["repaired"], abs=1e-4)


def linear(weight, bias=0):
    layer = nn.Linear(*weight.shape[::-1])
    layer.weight.data, layer.bias.data = torch.tensor(weight).float(), torch.zeros(len(weight)) + torch.tensor(bias)
    return layer.float()


def tensors(run, split):
    return torch.tensor(run[f"a/0/{split}"]).float(), torch.tensor(run[f"a/labels_{split}"])


def own_score(example, model, data):
    return example.score(data[1].numpy(), model(data[0]).detach().numpy())


def test_the_recorder_and_the_realigner_agree_with_the_model(example, objective, tmp_path):
    run, body = one_task(example), linear(np.eye(12))
    train, test, heads = tensors(run, "train"), tensors(run, "test"), [linear(HEAD, run["a/bias"]) for _ in "ab"]
    recorder, realigner = pentimento.Recorder(body, tmp_path), pentimento.Realigner(body, exemplars=5)
    model, scores = nn.Sequential(body, heads[0]), []
    for name, head in zip("ab", heads, strict=True):
        options = {"head": head, "objective": example.name}
        with realigner.task(name, train, **options):
            with recorder.task(name, train, test, **options):
                body.weight.data = torch.tensor(rotation(12) if name == "b" else np.eye(12)).float()
            scores.append(own_score(example, model, test))
    result = diagnose(tmp_path).squeeze()
    assert (result.unit.size, result.attrs["unit"]) == (12, objective.terms.unit)
    np.testing.assert_allclose(result["live"].sel(task="a", phase=[1, 2]), scores, atol=1e-5)
    assert abs(scores[1] - scores[0]) > 0.3
    assert own_score(example, model, test) == pytest.approx(scores[0], abs=0.01)
    offline = pentimento.realign(tmp_path, exemplars=5)["weight"].sel(task="a")
    np.testing.assert_allclose(heads[0].weight.detach(), offline, atol=1e-4)


def test_finetuning_is_diagnosed_and_repaired(example, objective, tmp_path):
    run = one_task(example)
    train, test = tensors(run, "train"), tensors(run, "test")
    before = nn.Sequential(linear(np.eye(12)), linear(HEAD, run["a/bias"]))
    after = nn.Sequential(linear(rotation(12)), copy.deepcopy(before[1]))
    result = pentimento.diagnose_finetuning(
        before, after, train, test, head="1", objective=example.name, new_data=train[0].flip(1)
    )
    scores = [own_score(example, model, test) for model in (before, after)]
    np.testing.assert_allclose(result["continual"].values.ravel(), scores, atol=1e-5)
    assert final_split(result)["rigid"] == pytest.approx(objective.terms.sign * (scores[0] - scores[1]), abs=1e-3)
    pentimento.save_heads(result, tmp_path / "head.safetensors")
    head = load_file(tmp_path / "head.safetensors")
    after[1] = linear(head["old task.weight"], head["old task.bias"])
    assert own_score(example, after, test) == pytest.approx(scores[0], abs=0.01)
    assert (get_warnings(result), json.loads(result.attrs["classes"])) == ([], {"old task": [0, 1, 2, 3]})


def test_a_head_that_repair_made_worse_is_not_saved(example, objective):
    """Only the last task's features turn, so following them misleads."""
    run = drifting(example, lambda x, phase: x)
    run |= {key: run[key] @ rotation(12) for key in ("t2/3/train", "t2/3/test")}
    result = pentimento.realign(run)
    assert result["saved_head"].values.tolist() == ["live", "live"]
    assert (objective.terms.sign * (result["live"] - result["repaired"]) > 0.1).all()
    np.testing.assert_array_equal(result["saved"], result["live"])
    np.testing.assert_array_equal(result["weight"].sel(task="t0"), run["t0/weight"])
