import numpy as np
import pytest
import torch
import xarray as xr
from objective_examples import EXAMPLES, drifting, one_task
from planted import final_split, rotation
from recorded import arrays_in
from sklearn.linear_model import Ridge, RidgeCV
from torch import nn

import pentimento
from pentimento import InputError
from pentimento.common.linear.features import PreparedFeatures
from pentimento.common.linear.ridge import RIDGE_STRENGTHS, fit_ridge
from pentimento.common.objectives import OBJECTIVES
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_warnings

REGRESSION, CLASSES = EXAMPLES["regression"], EXAMPLES["classification"]


def squash(x, phase):
    return np.tanh(x @ rotation(12, phase)) * (1 + phase)


@pytest.mark.parametrize(("examples", "units"), [(200, 10), (30, 29), (30, 80)])
def test_the_probe_is_scikit_learns_ridge_with_leave_one_out(examples, units):
    rng = np.random.default_rng(units)
    features = rng.normal(size=(examples, units)) * rng.lognormal(size=units) + 5
    targets = features @ rng.normal(size=(units, 3)) + [1, 5, 30] * rng.normal(size=(examples, 3))
    new, size = rng.normal(size=(9, units)), features.var(0).sum() * examples
    tuned = RidgeCV(RIDGE_STRENGTHS * size, alpha_per_target=True).fit(features, targets)
    for peer, strength in ((tuned, None), (Ridge(0.01 * size).fit(features, targets), 0.01)):
        ours = fit_ridge(PreparedFeatures(features), targets, strength)
        np.testing.assert_allclose(ours.logits(new), peer.predict(new), rtol=1e-4, atol=1e-4)


def test_no_outputs_unit_matters():
    run, scale, offset = drifting(REGRESSION, squash), np.array([1e6, 1, 1e-5, 1]), np.array([1e8, 0, 0, -7])
    scaled = dict(run)
    for name in ("t0", "t1", "t2"):
        scaled |= {key: run[key] * scale + offset for key in (f"{name}/labels_train", f"{name}/labels_test")}
        scaled[f"{name}/weight"] = run[f"{name}/weight"] * scale[:, None]
        scaled[f"{name}/bias"] = run[f"{name}/bias"] * scale + offset
    first, second = (pentimento.diagnose(variant, resamples=20) for variant in (run, scaled))
    for name in ("final_split", "final_split_low", "repaired", "importance"):
        xr.testing.assert_allclose(first[name], second[name], atol=1e-4)


def test_other_ways_of_writing_one_output_agree():
    run = one_task(REGRESSION, lambda x: x[:, ::-1])
    column = run | {key: run[key][:, :1] for key in ("a/labels_train", "a/labels_test")}
    column |= {"a/weight": run["a/weight"][:1], "a/bias": run["a/bias"][:1]}
    flat = column | {key: column[key].ravel() for key in ("a/labels_train", "a/labels_test", "a/weight")}
    spelled = flat | {"a/objective": np.array([b" Regression"]), "a/bias": 0}
    splits = [final_split(pentimento.diagnose(variant, repair=False)) for variant in (column, flat, spelled)]
    assert splits[0] == splits[1] == splits[2]
    assert splits[0]["rigid"] == pytest.approx(2 * 9 / 9.49, abs=0.2)  # The head reads another unit of equal variance.


def test_classes_say_which_column_each_row_answers_and_other_rows_are_carried():
    run = drifting(REGRESSION, squash)
    extra = np.full((1, 12), 0.5)
    wide = run | {"t0/weight": np.vstack([run["t0/weight"][::-1], extra]), "t0/bias": np.r_[run["t0/bias"][::-1], 2]}
    with pytest.raises(InputError, match="5 rows and the targets have 4 columns"):
        pentimento.realign(wide)
    plain, named = (
        pentimento.realign(variant).sel(task="t0") for variant in (run, wide | {"t0/classes": [3, 2, 1, 0, -1]})
    )
    assert named["repaired"] == plain["repaired"]
    np.testing.assert_allclose(named["weight"][:4], plain["weight"][::-1])
    then, now = run["t0/1/test"] @ extra[0] + 2, run["t0/3/test"] @ named["weight"][4].values + named["bias"][4].item()
    assert np.mean((now - then) ** 2) < 0.2 * then.var()


def test_a_constant_output_is_left_out_and_said_so():
    run = one_task(REGRESSION, lambda x: -x)
    three = run | {key: run[key][:, :3] for key in run if "labels" in key}
    three |= {"a/weight": run["a/weight"][:3], "a/bias": np.zeros(3)}
    four = run | {key: np.where(np.arange(4) == 3, 0.1, run[key]) for key in run if "labels" in key}
    result = pentimento.diagnose(four, repair=False)
    assert final_split(result) == pytest.approx(final_split(pentimento.diagnose(three, repair=False)))
    assert get_warnings(result) == ["Column 3 of 'a/labels_test' never varies, so it is left out of the score."]


def test_tied_targets_stay_in_one_quintile():
    groups = OBJECTIVES["regression"].groups(np.repeat([[3.0], [1.0], [2.0]], [10, 70, 20], axis=0))
    assert groups.names == ["lowest fifth", "fourth fifth", "highest fifth"]
    assert groups.numbers.tolist() == [2] * 10 + [0] * 70 + [1] * 20


def test_a_fall_far_below_zero_is_not_made_to_look_like_a_large_share():
    """Half of what the head read is gone, and a shift has thrown the old head off by far more than that."""
    run = drifting(REGRESSION, lambda x, phase: x * (np.arange(12) >= 6) + 9 if phase == 3 else x)
    diagnosed, repaired = pentimento.diagnose(run), pentimento.realign(run)
    before, after, probe = make_report(repaired).record()["final"].values()
    assert before < -20
    assert 0.3 < probe < 0.6
    first = make_report(diagnosed).answer()[1]
    assert "%" not in first
    assert f"A new linear probe still scores {probe:.3f}, compared with 0.9" in first
    assert f"closes {after / probe:.0%} of the gap from a constant answer" in make_report(repaired).answer()[1]


def test_scores_in_different_units_are_never_averaged(cli, tmp_path):
    run = drifting(REGRESSION, CLASSES, CLASSES, squash)
    np.savez(tmp_path / "run.npz", **run)
    for command in ("diagnose", "repair"):
        refused = cli(command, tmp_path / "run.npz")
        assert refused.code == 2
        assert "(regression: 't0'; classification: 't1'). Choose which" in refused.err
    actual = cli("diagnose", tmp_path / "run.npz", "--objective", "regression", "--out", tmp_path, "--json").json
    assert ({record["task"] for record in actual["records"]}, actual["unit"]) == ({"t0"}, "R²")
    assert actual["warnings"] == []
    repaired = pentimento.realign(run, objective="classification")
    assert repaired["task"].values.tolist() == ["t1"]
    assert repaired["repaired"] > repaired["continual"] + 0.3


def test_a_last_task_of_another_kind_only_moves_the_features():
    result = pentimento.diagnose(drifting(REGRESSION, REGRESSION, CLASSES, squash))
    assert (result.attrs["unit"], result["task"].values.tolist()) == ("R²", ["t0", "t1"])
    assert (result["repaired"] > 0.7).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            {"a/objective": "ranking"},
            {},
            "'a/objective' is 'ranking'; choose from classification, balanced, regression",
        ),
        ({"a/objective": 1}, {}, "'a/objective' must be one word"),
        ({"a/objective": "classification"}, {}, r"shape \(600, 4\).*set the task's objective"),
        ({"a/labels_test": np.eye(600, 3)}, {}, "'a/labels_test' has 3 columns, but the training targets have 4"),
        ({"a/labels_test": np.full((600, 4), "1")}, {}, "'a/labels_test' must hold real numbers"),
        ({}, {"shared_head": True}, "only for classification tasks"),
        ({}, {"objective": "classification"}, "has no classification task"),
    ],
)
def test_bad_runs_are_named(change, options, message):
    with pytest.raises(InputError, match=message):
        pentimento.diagnose(one_task(REGRESSION, lambda x: x) | change, **options)


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (torch.arange(20.0) / 3, {}, "not fractions. For other targets, set the task's objective"),
        (torch.eye(20, 2), {"objective": "regression", "head": nn.Linear(3, 5)}, "2 columns.*5 rows"),
        (torch.ones(20), {"objective": "regression"}, "nothing to predict"),
        (torch.ones(20) / torch.arange(20), {"objective": "regression"}, "NaN or infinite"),
    ],
)
def test_the_recorder_refuses_bad_targets_before_training(tmp_path, targets, options, message):
    data, recorder = (torch.randn(20, 3), targets), pentimento.Recorder(nn.Identity(), tmp_path)
    with pytest.raises(InputError, match=message), recorder.task("a", data, (-data[0], targets), **options):
        pytest.fail("Training began.")


def test_targets_as_datasets_give_them(tmp_path):
    """A list for each example is collated by columns, which is easiest to misread when a batch is square."""
    inputs, targets = torch.randn(8, 3), torch.randn(8, 4).bfloat16()
    lists = torch.utils.data.DataLoader(list(zip(inputs, targets.tolist(), strict=True)), batch_size=4)
    recorder = pentimento.Recorder(nn.Identity(), tmp_path)
    recorder.watch("a", lists, (inputs, targets), objective="regression")
    for split in ("train", "test"):
        np.testing.assert_array_equal(arrays_in(tmp_path, "output")[f"a/labels_{split}"], targets.float())
    with pytest.raises(InputError, match="being recorded as regression, not classification"):
        recorder.watch("a", None, None, objective="classification")
    resumed = pentimento.Recorder(nn.Identity(), tmp_path, resume=True)
    with resumed.task("a", None, None, head=nn.Linear(3, 4)):
        pass
    resumed.snapshot()
    assert pentimento.diagnose(tmp_path).attrs["unit"] == "R²"


def test_a_repair_that_stays_below_a_constant_answer_is_not_passed_off_as_a_success():
    run = drifting(REGRESSION, lambda x, phase: x + 9 * (phase == 3))
    run |= {f"t{task}/3/test": run[f"t{task}/3/test"] + 2 for task in range(2)}  # No training example shows this.
    repaired = pentimento.realign(run)
    assert repaired["continual"].mean() < repaired["repaired"].mean() < 0
    for text in (make_report(repaired).answer()[0], make_report(pentimento.diagnose(run)).next_steps()[0]):
        assert "still worse than a constant answer" in text
