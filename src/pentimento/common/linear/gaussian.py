"""Classes as Gaussians with one shared covariance."""

import numpy as np
from scipy import linalg


def class_means(features: np.ndarray, labels: np.ndarray, rows: np.ndarray | bool = True) -> np.ndarray:
    """Average each class over the mask `rows`. The result is (n_classes, n_features), by sorted label."""
    return np.stack([features[(labels == label) & rows].mean(0, dtype=float) for label in np.unique(labels)])


def class_statistics(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the class means and the within-class covariance, for `targets` numbered from 0."""
    means = class_means(features, targets)
    within = features - means[targets]
    return means, within.T @ within / len(within)


def regularise_covariance(covariance: np.ndarray, shrinkage: float, n_features: int | None = None) -> np.ndarray:
    """Add `shrinkage` times the mean variance to the diagonal of a covariance matrix.

    If the covariance is that of a subspace, `n_features` is the size of the whole space.
    """
    mean_variance = np.trace(covariance) / (n_features or len(covariance))
    return covariance + shrinkage * (mean_variance or 1.0) * np.eye(len(covariance))


def fit_lda(means: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the weight and bias of linear discriminant analysis, for equally likely classes."""
    centre = means.mean(0)
    weight = linalg.cho_solve(linalg.cho_factor(covariance), (means - centre).T).T
    bias = -(weight * (means + centre)).sum(1) / 2
    return weight, bias
