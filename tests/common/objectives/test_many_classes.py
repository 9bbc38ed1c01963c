"""Probes over more than 200 classes reach the solution that scikit-learn converges to."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from pentimento.common.linear import MANY_CLASSES, solver
from pentimento.common.objectives import CLASSIFICATION

N_CLASSES = MANY_CLASSES + 10
N_FEATURES = 16
LABELS = np.tile(np.arange(N_CLASSES), 8)


def heavy_tails(rng):
    means = rng.normal(size=(N_CLASSES, N_FEATURES))
    return np.exp(0.7 * (means[LABELS] + rng.normal(size=(len(LABELS), N_FEATURES))))


def superclasses(rng):
    means = 3 * rng.normal(size=(N_CLASSES // 10, N_FEATURES)).repeat(10, axis=0)
    means += rng.normal(size=means.shape)
    return (means[LABELS] + rng.normal(size=(len(LABELS), N_FEATURES))).clip(0)


def positions_on_a_ring(rng):
    angles = 2 * np.pi * LABELS[:, None] / N_CLASSES - rng.uniform(0, 2 * np.pi, N_FEATURES)
    return np.exp(2 * np.cos(angles)) + 0.3 * rng.normal(size=angles.shape)


@pytest.mark.parametrize("make_features", [heavy_tails, superclasses, positions_on_a_ring])
def test_the_probe_of_a_repair_matches_scikit_learn(make_features):
    features = make_features(np.random.default_rng(0))
    probe = CLASSIFICATION.fit_approximate_probe(features, LABELS)
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    peer = LogisticRegression(C=1 / (probe.strength * len(LABELS)), solver="newton-cg", tol=1e-9, max_iter=500)
    expected = peer.fit(scaled, LABELS).predict_proba(scaled)
    assert probe.converged
    np.testing.assert_allclose(np.exp(log_softmax(probe.logits(features), axis=1)), expected, atol=5e-3)
    assert np.mean(probe.predict(features) == expected.argmax(1)) > 0.995


def test_a_probe_that_runs_out_of_iterations_says_so(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 3)
    assert not CLASSIFICATION.fit_approximate_probe(heavy_tails(np.random.default_rng(0)), LABELS).converged


def test_features_that_vary_only_outside_the_sampled_classes():
    features = np.eye(1, len(LABELS)).T
    for seed in range(3):
        assert np.isfinite(CLASSIFICATION.fit_approximate_probe(features, LABELS, seed=seed).weight).all()
