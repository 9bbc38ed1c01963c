"""Choosing which examples to store, and refining a readout on them."""

import numpy as np
from scipy import linalg, optimize
from scipy.special import log_softmax

# Chosen on one CIFAR run; the manual reports on others.
PRIOR_VARIANCE = 1.3
SHARPNESS = 4.0
_CANDIDATES = 2000


def herd(features: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """The sorted rows of up to `count` examples of each class, picked greedily to cover its distribution.

    This is kernel herding (Chen, Welling and Smola 2010), on the directions of the feature vectors.
    """
    rows = []
    for target in np.unique(targets) if count else ():
        members = np.flatnonzero(targets == target)
        members = members[:: 1 + len(members) // max(_CANDIDATES, 2 * count)]
        vectors = features[members].astype(float)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-300)
        kernel = np.exp(SHARPNESS * (vectors @ vectors.T - 1))
        density, covered = kernel.mean(1), np.zeros(len(members))
        for picked in range(min(count, len(members))):
            best = np.argmax(density - covered / (picked + 1))
            covered += kernel[best]
            density[best] = -np.inf
            rows.append(members[best])
    return np.sort(np.array(rows, int))


def refine(
    weight: np.ndarray, bias: np.ndarray, features: np.ndarray, targets: np.ndarray, metric: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Logistic regression on a few examples, under a Gaussian prior centred on the given readout.

    The prior's covariance is proportional to `metric`⁻¹, and gives the change in a typical example's logit
    a variance of `PRIOR_VARIANCE`.
    """
    centre, lower = features.mean(0), linalg.cholesky(metric, lower=True)
    white = linalg.solve_triangular(lower, (features - centre).T, lower=True).T
    scale = np.sqrt(len(white)) / (np.linalg.norm(white) or 1.0)
    design = np.column_stack([scale * white, np.full(len(white), 0.5)])
    logits, one_hot = features @ weight.T + bias, targets[:, None] == np.arange(len(bias))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = log_softmax(logits + design @ flat.reshape(-1, len(bias)), axis=1)
        gradient = (design.T @ (np.exp(log_p) - one_hot)).ravel() + flat / PRIOR_VARIANCE
        return -log_p[one_hot].sum() + flat @ flat / (2 * PRIOR_VARIANCE), gradient

    start = np.zeros(design.shape[1] * len(bias))
    change = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=1e-7).x.reshape(
        -1, len(bias)
    )
    step = scale * linalg.solve_triangular(lower, change[:-1], lower=True, trans="T").T
    return weight + step, bias + 0.5 * change[-1] - step @ centre
