import numpy as np
import pytest
from objective_examples import EXAMPLES, one_task
from planted import final_split
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import pentimento
from pentimento.common.objectives import OBJECTIVES
from pentimento.common.results import get_warnings

MULTILABEL, EXAMPLE = OBJECTIVES["multilabel"], EXAMPLES["multilabel"]


def diagnose(run):
    return pentimento.diagnose(run, repair=False, resamples=200)


@pytest.mark.parametrize(("examples", "units"), [(400, 8), (60, 90)])
@pytest.mark.parametrize("strength", [1e-2, 1e-5])
def test_probabilities_match_scikit_learn(examples, units, strength):
    rng = np.random.default_rng(units)
    features = rng.normal(size=(examples, units))
    targets = features[:, :3] + rng.normal(size=(examples, 3)) > [0, 1, 2.5]
    features *= rng.lognormal(size=units)
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    probe = MULTILABEL.fit_probe(features, targets, strength=strength)
    peer = LogisticRegression(C=1 / (strength * examples), solver="newton-cholesky", tol=1e-12, max_iter=500)
    expected = [peer.fit(scaled, column).predict_proba(scaled)[:, 1] for column in targets.T]
    assert probe.converged
    np.testing.assert_allclose(expit(probe.logits(features)).T, expected, atol=3e-3)


def test_rare_labels_do_not_make_noise_look_like_knowledge():
    """Answering "never" gets 98% of these labels right."""
    run, rng = one_task(EXAMPLE, lambda x: x[::-1], train=2000, test=2000), np.random.default_rng(1)
    run |= {f"a/labels_{split}": run[f"a/0/{split}"][:, :4] > 2 for split in ("train", "test")}
    run |= {f"a/1/{split}": rng.normal(size=(2000, 12)) for split in ("train", "test")} | {"a/bias": np.full(4, -6)}
    result = diagnose(run).squeeze()
    assert result["continual"][0] == 1
    assert result["diagnostic"].values == pytest.approx([1, 0], abs=0.1)
    assert final_split(diagnose(run))["forgotten"] > 0.9


def test_a_shift_that_keeps_every_ranking_is_still_a_loss():
    split = final_split(diagnose(one_task(EXAMPLE, lambda x: x + 3)))
    assert split["rigid"] == pytest.approx(split["lost"])
    assert split["lost"] > 0.4


def test_labels_that_never_or_hardly_occur():
    run = one_task(EXAMPLE, lambda x: -x)
    run["a/labels_train"][:, 2], run["a/labels_test"][:, 3] = 0, 0
    run["a/labels_train"][:, 1] = np.arange(600) == 7
    result = diagnose(run)
    assert get_warnings(result) == ["Column 3 of 'a/labels_test' never varies, so it is left out of the score."]
    logits = run["a/0/test"] @ run["a/weight"].T + run["a/bias"]
    expected = EXAMPLE.score(run["a/labels_test"][:, :3], logits[:, :3])
    assert result["continual"].sel(phase=0).item() == pytest.approx(expected)


def test_one_label_with_one_test_example_still_gets_an_interval():
    run = one_task(EXAMPLE, lambda x: -x)
    top = run["a/0/test"][:, 0]
    run |= {"a/labels_train": run["a/labels_train"][:, 0], "a/labels_test": top == top.max()}
    result = diagnose(run | {"a/weight": run["a/weight"][:1], "a/bias": -3 * np.sort(top)[-2:].mean()})
    assert 0.9 < result["final_split_low"].sel(part="lost") <= result["final_split_high"].sel(part="lost")


def test_groups_follow_the_rarest_label():
    groups = MULTILABEL.groups(np.array([[1, 0, 0], [1, 1, 0], [1, 0, 0], [0, 0, 0]], bool))
    assert (groups.names, groups.numbers.tolist()) == (["label 0", "label 1", "no label"], [0, 1, 0, 2])


@pytest.mark.parametrize("value", [-1, 2, 0.9])
def test_anything_but_zero_and_one_is_refused(value):
    run = one_task(EXAMPLE, lambda x: x)
    run["a/labels_train"] = np.where(run["a/labels_train"], 1, value)
    with pytest.raises(pentimento.InputError, match=f"'a/labels_train' holds {value}, but must have 0 or 1"):
        diagnose(run)
