import numpy as np
import pytest
import xarray as xr
from planted import final_split, one_task, project, rotation, sequence, turn
from scipy.linalg import sqrtm

import pentimento
from pentimento.common.results import get_warnings
from pentimento.continual.decompose import summary


def diagnose(runs, **options):
    return pentimento.diagnose(runs, repair=False, **{"resamples": 50} | options)


def shear(x):
    """Mix noise units into the informative ones. In whitened coordinates it is symmetric: no rotation helps."""
    means = 2.8 * np.eye(4, 12)
    root = sqrtm(np.eye(12) + np.cov(means.T, bias=True))
    stretch = np.kron([[1, 1.2, 0], [1.2, 2, 0], [0, 0, 1]], np.eye(4))
    return (x - means.mean(0)) @ np.linalg.solve(root, stretch @ root) + means.mean(0)


@pytest.mark.parametrize(("change", "part"), [(turn, "rigid"), (shear, "deformation"), (project, "forgotten")])
def test_each_planted_change_lands_in_its_own_part(change, part):
    split = final_split(diagnose(one_task(change, train=2000, test=4000)))
    lost = split.pop("lost")
    assert lost > 0.1
    assert sum(split.values()) == pytest.approx(lost)
    assert split.pop(part) == pytest.approx(lost, abs=0.025)
    assert max(map(abs, split.values())) < 0.025


@pytest.mark.parametrize("options", [{}, {"units": 200, "train": 60}])
def test_nothing_is_lost_if_nothing_moved(options):
    result = diagnose(one_task(lambda x: x, **options))
    assert set(final_split(result).values()) == {0}
    assert any("cannot be separated reliably" in warning for warning in get_warnings(result)) == bool(options)


def test_test_examples_never_influence_a_fit():
    """The accuracy on a test set is then the mean of the accuracies on its halves, scored apart."""
    run = one_task(shear, turn)
    del run["a/weight"], run["a/bias"]
    whole, first, second = (
        diagnose({key: value[rows] if key.endswith("test") else value for key, value in run.items()})
        for rows in (slice(None), slice(300), slice(300, None))
    )
    for name in ("live", "continual", "procrustes", "diagnostic", "probe_strength", "cka"):
        xr.testing.assert_allclose(whole[name], (first[name] + second[name]) / 2)


def rename_labels(run):
    names = np.array(["pear", "fig", "Äpfel", "10"])
    return run | {"a/classes": names} | {key: names[run[key]] for key in run if "labels" in key}


def add_dead_units(run):
    return {key: np.pad(value, [(0, 0), (3, 0)]) if np.ndim(value) == 2 else value for key, value in run.items()}


def renumber_phases(run):
    return {key.replace("/0/", "/-3/").replace("/1/", "/10/"): value for key, value in run.items()} | {"a/onset": -3}


def rename_task(run):
    return {"x/1/train" + key[1:]: value for key, value in run.items()}


def halve_precision(run):
    return {key: value.astype(np.float16) if np.ndim(value) == 2 else value for key, value in run.items()}


@pytest.mark.parametrize("rewrite", [rename_labels, add_dead_units, renumber_phases, rename_task, halve_precision])
def test_other_ways_of_writing_a_run_give_the_same_split(rewrite):
    run = one_task(lambda x: turn(shear(x)))
    assert final_split(diagnose(rewrite(run))) == pytest.approx(final_split(diagnose(run)), abs=0.004)


def test_one_logit_is_positive_for_the_second_class():
    run = one_task(turn, classes=2)
    single = run | {"a/weight": np.diff(run["a/weight"], axis=0), "a/bias": np.array([0.3])}
    expected = np.mean((run["a/0/test"] @ single["a/weight"][0] + 0.3 > 0) == run["a/labels_test"])
    assert diagnose(single)["continual"].sel(phase=0).item() == expected > 0.9


def test_a_class_with_one_example():
    run = one_task(turn)
    run["a/labels_train"] = np.r_[3, run["a/labels_train"][1:] % 3]
    split = final_split(diagnose(run))
    assert split["rigid"] == pytest.approx(split["lost"])


def test_a_layer_that_widens():
    run = one_task(lambda x: x @ rotation(20)[:12])
    with pytest.raises(pentimento.InputError, match=r"has 20 units and the onset had 12.*resize_heads=True"):
        diagnose(run)
    result = diagnose(run, resize_heads=True)
    assert final_split(result)["rigid"] == pytest.approx(final_split(result)["lost"])
    appended = diagnose(one_task(lambda x: np.hstack([x, x**2])), resize_heads=True)
    assert final_split(appended)["lost"] == 0


def test_live_follows_the_latest_head_and_continual_does_not():
    run = one_task(lambda x: -x, lambda x: -x)
    result = diagnose(run | {"a/1/weight": -run["a/weight"]}).squeeze()
    assert result["live"].values.tolist() == [result["continual"][0].item()] * 3
    assert result["continual"][2] < 0.05


def test_the_probe_stands_in_for_a_missing_head():
    result = diagnose({key: value for key, value in one_task(turn).items() if key not in ("a/weight", "a/bias")})
    assert result["edge"].item() == 0
    assert "stands in" in get_warnings(result)[0]


def test_transfer_onset_order_and_probed_tasks():
    run = dict(reversed(sequence().items()))
    del run["t1/onset"]
    result = diagnose(run).squeeze()
    assert result["task"].values.tolist() == ["t0", "t2", "t1"]
    assert result["diagnostic"].notnull().all()
    assert result["continual"].notnull().sum("phase").values.tolist() == [3, 1, 0]
    assert result["aligned"].sel(curve="diagnostic", t=-3) == result["diagnostic"].sel(task="t2", phase=0)
    assert result["final_split"].sel(part="lost") == result["split"].sel(task="t0", phase=3, part="lost")


def test_summaries_by_hand():
    nan = np.nan
    live, onsets = np.array([[0.8, 0.9, 0.5], [nan, 0.7, 0.6], [nan, nan, 1.0]]), np.arange(3)
    scores = {"live": live, "continual": live, "procrustes": live / 2, "diagnostic": live / 10}
    scores["diagnostic"][2, 1] = 0.04  # Before that task's onset.

    def means(scores, sign):
        total = summary.RunningSummary(scores, onsets, 3)
        for task in onsets:
            total.add(
                summary.TaskCurves({name: each[task] for name, each in scores.items()}, np.array(0.01), task, sign)
            )
        return total.means()

    found, errors = means(scores, 1), means({name: 1 - values for name, values in scores.items()}, -1)
    np.testing.assert_allclose(found["metrics"], [0.7, -0.2, 0.2, 0.25])
    np.testing.assert_allclose(errors["metrics"], [0.3, -0.2, 0.2, 0.25])
    np.testing.assert_allclose(errors["aligned_split"], found["aligned_split"], atol=1e-12)
    np.testing.assert_allclose(found["final_split"], [0.2, 0.1, 0.08, 0.02])
    assert found["mean_split"][0] == pytest.approx(((-0.1 + 0.3) / 2 + 0.1) / 2)
    np.testing.assert_allclose(found["aligned"].sel(curve="live"), [nan, nan, 2.5 / 3, 0.75, 0.5])
    assert (found["learning_added"], found["learning_kept"]) == pytest.approx((0.065, 0.045))


def test_bootstrap_interval_matches_the_paired_standard_error():
    run = one_task(shear)
    right = [(run[f"a/{phase}/test"] @ run["a/weight"].T).argmax(1) == run["a/labels_test"] for phase in (0, 1)]
    error = np.std(right[0] * 1.0 - right[1]) / np.sqrt(600)
    lost = diagnose(run, resamples=2000).sel(part="lost")
    assert (lost["final_split_high"] - lost["final_split_low"]).item() == pytest.approx(3.92 * error, rel=0.1)


def test_repetitions_give_standard_errors_even_with_other_names_and_lengths():
    runs = [
        one_task(shear, seed=1),
        one_task(turn, shear, name="b", seed=2, classes=3),
        one_task(project, seed=3),
    ]
    alone = [final_split(diagnose(run))["lost"] for run in runs]
    together = diagnose(runs).sel(part="lost")
    assert together["final_split"].item() == pytest.approx(np.mean(alone))
    assert together["final_split_se"].item() == pytest.approx(np.std(alone, ddof=1) / np.sqrt(3))


def class_incremental(bias):
    """Two tasks whose features never move, under one head whose later rows gain `bias`."""
    rng, run = np.random.default_rng(0), {}
    for onset, name in enumerate("ab"):
        run |= {f"{name}/onset": onset, f"{name}/classes": np.arange(4), f"{name}/weight": np.eye(4)}
        run[f"{name}/bias"] = np.array([0, 0, bias, bias]) * onset
        for split in ("train", "test"):
            labels = run[f"{name}/labels_{split}"] = 2 * onset + np.arange(200) % 2
            features = 8 * np.eye(4)[labels] + rng.normal(size=(200, 4))
            run |= {f"{name}/{phase}/{split}": features for phase in (0, 1)}
    return run | {"a/1/weight": np.eye(4), "a/1/bias": run["b/bias"]}


@pytest.mark.parametrize(("bias", "confusion"), [(0, 0), (100, 1)])
def test_a_shared_head_sets_confusion_apart(bias, confusion):
    result = diagnose(class_incremental(bias), shared_head=True).squeeze()
    expected = {"lost": confusion, "within": 0, "confusion": confusion, "head_change": 0}
    assert result["shared_split"].to_series().to_dict() == expected
    assert result["joint"].sel(task="a", phase=1) == 1
    assert "--shared-head" in get_warnings(diagnose(class_incremental(bias)))[0]


def test_reuse_is_high_only_for_tasks_on_the_same_units():
    run = one_task(lambda x: x, lambda x: x[:, ::-1])
    for name, onset, order in (("same", 1, slice(None)), ("other", 2, slice(None, None, -1))):
        run |= {name + key[1:]: value for key, value in run.items() if key[0] == "a"}
        run |= {f"{name}/onset": onset, f"{name}/weight": run["a/weight"][:, order]}
    result = diagnose(run).squeeze().sel(task="a")
    assert result["reused"].sel(later_task="same") > 0.9
    assert result["reused"].sel(later_task="other") == 0
    assert result["pair_forgetting"].sel(later_task="same") == 0
    assert result["pair_forgetting"].sel(later_task="other") == result["live"][1] - result["live"][2]
