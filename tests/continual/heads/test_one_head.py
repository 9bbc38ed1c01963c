import json

import numpy as np
import pytest
from drifting_layer import drifting_layer
from planted import bend, one_head_run, rotation, sequence
from safetensors import safe_open
from sklearn.linear_model import LogisticRegression, Ridge

import pentimento
from benchmarks.rivals import Dpcr, weights_aligned
from pentimento.common.linear.forms import FORMS, normalise_rows
from pentimento.common.linear.readout import Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.saved_heads import add_missing_classes
from pentimento.continual.heads.method import CurrentData, OnsetData
from pentimento.continual.heads.tracker import Tracker


def pooled(run, split, step=0):
    features = np.concatenate([run[f"t{task}/3/{split}"] for task in range(3)])
    return features, np.concatenate([run[f"t{task}/labels_{split}"] + step * task for task in range(3)])


@pytest.mark.parametrize(("make", "step"), [(one_head_run, 0), (sequence, 4)])
def test_the_saved_head_scores_as_reported_and_as_well_as_scikit_learn(make, step, cli, tmp_path):
    np.savez(tmp_path / "run.npz", **(run := make()))
    apart = ["--no-same-classes"] if step else []
    final = cli("repair", tmp_path / "run.npz", "--shared-head", *apart, "--out", tmp_path, "--json").json["final"]
    (features, labels), file = pooled(run, "test", step), safe_open(tmp_path / "heads.safetensors", "np")
    logits = features @ file.get_tensor("shared.weight").T + file.get_tensor("shared.bias")
    assert final["repaired"] == pytest.approx(np.mean(logits.argmax(1) == labels), abs=1e-3)
    truth = LogisticRegression(max_iter=1000).fit(*pooled(run, "train", step)).score(features, labels)
    assert final["diagnostic"] == pytest.approx(truth, abs=0.02)
    assert final["repaired"] > truth - 0.04 > final["continual"] + 0.3
    assert json.loads(file.metadata()["classes"])["shared"][5] == (["t1", 1] if step else 5)


def test_a_run_with_one_head_gets_it_unasked_beside_the_heads_that_it_always_got():
    result, alone = (pentimento.realign(one_head_run(), shared_head=asked) for asked in (None, True))
    assert result["weight"].sizes["task"] == 2
    np.testing.assert_array_equal(result["shared_weight"], alone["shared_weight"])
    assert "shared_weight" not in pentimento.realign(sequence())


def test_equal_labels_of_separate_heads_are_one_class_only_if_that_is_said():
    apart, same = (pentimento.realign(sequence(), shared_head=True, same_classes=each) for each in (False, True))
    assert (len(apart["shared_bias"]), len(same["shared_bias"])) == (12, 4)
    with pytest.raises(pentimento.InputError, match=r"same_classes=True.*same_classes=False"):
        pentimento.realign(sequence(), shared_head=True)
    with pytest.raises(pentimento.InputError, match="Add --shared-head"):
        pentimento.realign(sequence(), same_classes=True)


def test_a_new_head_that_is_worse_than_the_models_own_is_not_saved():
    """The first task alone turns, unseen, and the model's head has followed it."""
    run = one_head_run()
    for split in ("train", "test"):
        run[f"t0/3/{split}"] = run[f"t0/3/{split}"] @ rotation(12, 7)
    truth = LogisticRegression(max_iter=1000).fit(*pooled(run, "train"))
    for task in range(3):
        run |= {f"t{task}/3/weight": truth.coef_, f"t{task}/3/bias": truth.intercept_}
    result = pentimento.realign(run, shared_head=True)
    assert result["repaired"].mean() < result["live"].mean() - 0.1
    np.testing.assert_allclose(result["shared_weight"], truth.coef_)
    assert set(result["saved_head"].values) == {"live"}


def test_a_cosine_head_with_more_classes_than_units_is_about_as_good_as_a_free_one():
    run = drifting_layer(0, classes=12, units=8, apart=12.0, spectrum=1.0, own_place=1.0, turn=0.2)
    run |= {
        f"{task}/labels_{split}": run[f"{task}/labels_{split}"] + 12 * task
        for task in range(2)
        for split in ("train", "test")
    }
    free, cosine = (
        pentimento.realign(run | {f"{task}/form": form for task in range(2)}, shared_head=True, exemplars=10)
        for form in ("normalised affine", "cosine")
    )
    assert np.ptp(np.linalg.norm(cosine["shared_weight"], axis=1)) < 1e-6
    assert cosine["repaired"].mean() > free["repaired"].mean() - 0.03


def test_no_old_example_is_read_after_its_onset():
    run, rng = one_head_run(change=bend), np.random.default_rng(0)
    late = [f"t{task}/{phase}/train" for task in range(2) for phase in range(task + 2, 4)]
    scrambled = run | {key: rng.normal(size=run[key].shape) for key in late}
    one, other = (pentimento.realign(each, shared_head=True)["repaired"] for each in (run, scrambled))
    np.testing.assert_array_equal(one, other)


def test_a_diagnosis_advises_the_repair_of_the_shared_head(tmp_path):
    result = pentimento.diagnose(run := one_head_run(), shared_head=True, resamples=20)
    repaired = pentimento.realign(run, shared_head=True, exemplars=5)
    assert result["repaired_all_classes"].sel(exemplars=5) == pytest.approx(repaired["repaired"].mean())
    pentimento.write_report(result, tmp_path / "report.html")
    assert "realign(run, shared_head=True" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("form", FORMS.values())
def test_idle_rows_change_no_answer(form):
    rng = np.random.default_rng(0)
    features, weight = form.transform_features(np.abs(rng.normal(size=(500, 9)))), form.weight(rng.normal(size=(6, 9)))
    head = Readout(weight, form.biased * rng.normal(size=6), np.arange(2, 8))
    whole = add_missing_classes(head, np.arange(10), form, features.mean(0))
    np.testing.assert_array_equal(whole.predict(features), head.predict(features))


def test_dpcr_under_linear_drift_is_ridge_regression_on_the_moved_features():
    rng, tracker = np.random.default_rng(0), Tracker(0, Dpcr(ridge=0.1, map_ridge=0))
    features, current, drift, labels = *rng.normal(size=(2, 90, 6)), rng.normal(size=(6, 6)), np.arange(90) % 3
    tracker.learn("a", OnsetData(CLASSIFICATION, features, labels, None))
    tracker.advance(CurrentData(current, current @ drift), {})
    moved = features @ drift
    truth = Ridge(0.1 * (moved**2).sum() / 6, fit_intercept=False).fit(moved, np.eye(3)[labels])
    np.testing.assert_allclose(tracker.readout("a").weight, normalise_rows(truth.coef_), atol=1e-8)


def test_weight_aligning_undoes_a_scaling_of_one_tasks_rows():
    weight = normalise_rows(np.random.default_rng(0).normal(size=(4, 5)))
    head = Readout(weight * [[1], [1], [3], [3]], np.zeros(4), np.arange(4))
    np.testing.assert_allclose(weights_aligned(head, [np.arange(2), np.arange(2, 4)], biased=False).weight, 2 * weight)
