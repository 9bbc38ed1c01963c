"""Choosing which examples to store, and refining a readout on them."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize
from scipy.special import log_softmax

# Chosen on one CIFAR run; the manual reports on others.
PRIOR_VARIANCE = 1.3
LOGIT_WEIGHT = 0.06
SHARPNESS = 4.0
_CANDIDATES = 2000


class Stored(NamedTuple):
    """The stored examples: their features now, their classes' numbers, and their logits at onset."""

    features: np.ndarray
    targets: np.ndarray
    logits: np.ndarray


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


def refine(weight: np.ndarray, bias: np.ndarray, stored: Stored, metric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a few examples' labels, and the logits that they had at onset, staying near the given readout.

    The loss is cross-entropy + `LOGIT_WEIGHT`/2 × the squared error in the logits. The Gaussian prior's covariance
    is proportional to `metric`⁻¹, and gives the change in a typical example's logit a variance of `PRIOR_VARIANCE`.
    """
    centre, lower = stored.features.mean(0), linalg.cholesky(metric, lower=True)
    white = linalg.solve_triangular(lower, (stored.features - centre).T, lower=True).T
    scale = np.sqrt(len(white)) / (np.linalg.norm(white) or 1.0)
    design = np.column_stack([scale * white, np.full(len(white), 0.5)])
    logits, one_hot = (
        contrasts(stored.features @ weight.T + bias),
        stored.targets[:, None] == np.arange(len(bias)),
    )
    wanted = stored.logits * logits.std() / (stored.logits.std() or 1.0)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        changed = logits + design @ flat.reshape(-1, len(bias))
        log_p, error = log_softmax(changed, axis=1), changed - wanted
        gradient = (design.T @ (np.exp(log_p) - one_hot + LOGIT_WEIGHT * error)).ravel() + flat / PRIOR_VARIANCE
        return -log_p[one_hot].sum() + (
            LOGIT_WEIGHT * np.vdot(error, error) + flat @ flat / PRIOR_VARIANCE
        ) / 2, gradient

    start = np.zeros(design.shape[1] * len(bias))
    change = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=1e-7).x.reshape(-1, len(bias))
    step = scale * linalg.solve_triangular(lower, change[:-1], lower=True, trans="T").T
    return weight + step, bias + 0.5 * change[-1] - step @ centre


def contrasts(logits: np.ndarray) -> np.ndarray:
    """(examples, classes) less their mean over classes, which no prediction depends on."""
    return logits - logits.mean(1, keepdims=True)
