import numpy as np
import pytest
from planted import rotation
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from pentimento.common.linear.search import draw_validation_mask
from pentimento.common.objectives import CLASSIFICATION


def problem(examples, units, classes, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(examples) % classes
    features = 0.6 * rng.normal(size=(classes, units))[labels] + rng.normal(size=(examples, units))
    return features * rng.lognormal(size=units), labels


@pytest.mark.parametrize(("examples", "units", "classes"), [(300, 8, 3), (40, 90, 4), (200, 5, 2)])
@pytest.mark.parametrize("strength", [1e-2, 1e-5])
def test_probabilities_match_scikit_learn(examples, units, classes, strength):
    features, labels = problem(examples, units, classes, seed=examples)
    features[:, 1] = 3.0
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    two_rows = 2 if classes == 2 else 1  # scikit-learn has one row for two classes.
    peer = LogisticRegression(C=two_rows / (strength * examples), solver="newton-cg", tol=1e-12, max_iter=500)
    probe = CLASSIFICATION.fit_probe(features, labels, strength=strength)
    ours = np.exp(probe.logits(features))
    assert probe.converged
    np.testing.assert_allclose(
        ours / ours.sum(1, keepdims=True), peer.fit(scaled, labels).predict_proba(scaled), atol=2e-3
    )


@pytest.mark.parametrize("seed", range(6))
def test_predictions_ignore_rotation_shift_and_scale(seed):
    features, labels = problem(500, 20, 5, seed)
    moved = 10.0 ** (3 * (seed - 3)) * (features @ rotation(20, seed) + 1e4)
    first, second = (CLASSIFICATION.fit_probe(x[:300], labels[:300]) for x in (features, moved))
    assert first.strength == second.strength
    np.testing.assert_array_equal(first.predict(features[300:]), second.predict(moved[300:]))


def test_finds_signal_in_a_direction_of_tiny_variance():
    rng = np.random.default_rng(0)
    labels = np.arange(1000) % 2
    features = rng.normal(size=(1000, 10))
    features[:, 0] = 1e-3 * (features[:, 0] + 6 * labels)
    assert (
        np.mean(CLASSIFICATION.fit_probe(features[:500], labels[:500]).predict(features[500:]) == labels[500:]) > 0.98
    )


def digits():
    features, labels = load_digits(return_X_y=True)
    return features[::2], labels[::2], features[1::2], labels[1::2]


def ring():
    """Twelve directions in noisy tuning curves, with few trials: accuracy wants a strong penalty."""
    rng, labels = np.random.default_rng(0), np.arange(1440) % 12
    features = 3 * np.exp(2 * np.cos(labels[:, None] * np.pi / 6 - rng.uniform(0, 2 * np.pi, 60)) - 2)
    features += rng.normal(size=features.shape)
    return features[:240], labels[:240], features[240:], labels[240:]


@pytest.mark.parametrize("data", [digits, ring])
def test_tuning_is_as_good_as_the_best_fixed_strength(data):
    train, train_labels, test, test_labels = data()

    def score(strength):
        return np.mean(CLASSIFICATION.fit_probe(train, train_labels, strength=strength).predict(test) == test_labels)

    assert score(None) >= max(map(score, np.logspace(-7, 0, 8))) - 0.015


def test_constant_features_predict_the_commonest_class():
    assert CLASSIFICATION.fit_probe(np.ones((5, 3)), np.array(list("abbbc"))).predict(np.zeros((1, 3))) == ["b"]


def test_held_out_takes_a_fifth_of_each_class_but_never_a_rare_one():
    targets = np.repeat([0, 1, 2], [100, 50, 1])
    assert np.bincount(targets[draw_validation_mask(targets, 0)], minlength=3).tolist() == [20, 10, 0]
