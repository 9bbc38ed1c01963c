"""The fast paths of the diagnosis and the recalibration give what the direct computations give."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from pentimento.common.linear.procrustes import align
from pentimento.recordings.alignment import apply_procrustes
from pentimento.recordings.recalibration.drift_model import DriftModel, Kernel


@pytest.mark.parametrize("case", ["unrelated", "same", "low rank", "dead channels", "disjoint", "constant"])
def test_procrustes_in_subspaces_is_the_general_one(case):
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 20, 70))
    if case == "same":
        target = source
    elif case == "low rank":
        source = source[:, :3] @ rng.normal(size=(3, 70))
    elif case == "dead channels":
        source[:, :10] = 1
        target[:, 5:15] = 2
    elif case == "disjoint":
        source[:, :35] = 0
        target[:, 35:] = 0
    elif case == "constant":
        source = np.ones_like(source)
    responses = rng.normal(size=(9, 70))
    expected = align(source, target)(responses)
    np.testing.assert_allclose(apply_procrustes(source, target, responses), expected, atol=1e-10)


def test_the_drift_model_gives_the_gaussian_posterior_under_the_likeliest_kernel():
    rng = np.random.default_rng(0)
    labels = np.eye(3)[[0, 1, 2, 0, 1, 0]]
    means = rng.normal(size=(3, 2))
    responses = labels @ (means + 2) + rng.normal(size=(6, 2))
    spectrum = np.array([0.5, 2.0])
    model = DriftModel(responses, labels, means, labels.mean(0), spectrum, means @ means.T)

    def compute_posterior(kernel):
        prior = kernel.size * (model.similarity + kernel.independent * np.eye(3)) + kernel.offset
        gain = 0
        drifts = []
        for variance, residuals in zip(spectrum, (responses - labels @ means).T, strict=True):
            covariance = variance * labels @ prior @ labels.T + np.eye(6)
            gain += multivariate_normal.logpdf(residuals, cov=covariance)
            gain -= multivariate_normal.logpdf(residuals, cov=np.eye(6))
            drifts.append(variance * prior @ labels.T @ np.linalg.solve(covariance, residuals))
        return gain, means + np.transpose(drifts), kernel

    kernels = [Kernel(0.1, 1, 0.1), Kernel(0.1, 1, 1), Kernel(0.01, 0.1, 0.01)]
    gain, posterior_means, kernel = max(map(compute_posterior, kernels), key=lambda fit: fit[0])
    found = model.infer_means(labels, kernels)
    assert (found[0], found[2]) == (pytest.approx(gain), kernel)
    np.testing.assert_allclose(found[1], posterior_means, atol=1e-7)
