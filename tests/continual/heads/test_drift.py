"""The shortcuts of drift compensation give what the plain formulas give."""

import numpy as np
import pytest

from pentimento.continual.heads.drift_compensation import fit
from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.covariance import Covariance
from pentimento.continual.heads.drift_compensation.drift import Drift, RestrictedDrift
from pentimento.continual.heads.method import CurrentData, FeaturePair


@pytest.mark.parametrize("n_columns_after", [8, 12, 16])
def test_a_covariance_goes_through_the_map_as_in_the_plain_formula(n_columns_after):
    rng = np.random.default_rng(0)
    columns = np.array([0, 1, 2, 5, 6, 10, 11])
    sources = np.array([0, 2, 4, 10])
    targets = np.array([0, 2, 3, 4, n_columns_after - 1])
    factor = rng.normal(size=(4, 5))
    residual = Covariance.from_rows(rng.normal(size=(20, 5)))
    drift = Drift(np.zeros(12), np.zeros(n_columns_after), 0.7, sources, targets, [factor], residual)
    covariance = Covariance.from_rows(rng.normal(size=(30, 7)))

    matrix = 0.7 * np.eye(12, n_columns_after)
    matrix[np.ix_(sources, targets)] += factor
    expected = matrix[columns].T @ covariance.matrix @ matrix[columns]
    expected[np.ix_(targets, targets)] += 0.25 * residual.matrix

    restricted = RestrictedDrift(drift, columns)
    kept = restricted.output_columns
    moved = restricted.move_covariance(**covariance.pack(), residual_share=0.25)
    moved_matrix = Covariance.unpack(**moved, n_columns=len(kept)).matrix
    np.testing.assert_allclose(moved_matrix, expected[np.ix_(kept, kept)], atol=1e-6 * expected.max())


def test_the_fit_from_products_is_the_fit_from_rows(monkeypatch):
    rng = np.random.default_rng(0)
    before = rng.normal(size=(230, 6))
    before[:200, 0] = 0  # This unit varies only in the exemplars.
    after = (before @ rng.normal(size=(6, 7)) + 1).clip(0)
    fitter = fit.DriftFitter(CurrentData(before[:200], after[:200], np.arange(200) % 3), CompensationConfig())
    exemplars = [FeaturePair(before[200:], after[200:])]

    from_products = fitter.fit(exemplars)
    monkeypatch.setattr(fit, "_has_more_examples_than_sources", lambda *_: False)
    from_rows = fitter.fit(exemplars)
    points = rng.normal(size=(20, 12))
    np.testing.assert_allclose(from_products(points), from_rows(points), atol=1e-8)
    np.testing.assert_allclose(from_products.residual.matrix, from_rows.residual.matrix, atol=1e-8)
