"""Classes as Gaussians with one shared covariance."""

import numpy as np
from scipy import linalg


def class_means(features: np.ndarray, labels: np.ndarray, rows: np.ndarray | bool = True) -> np.ndarray:
    """(classes, units), in the order of the sorted labels, over the examples in the mask `rows`."""
    return np.stack([features[(labels == label) & rows].mean(0, dtype=float) for label in np.unique(labels)])


def class_statistics(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means (classes, units) and the covariance within classes, for `targets` numbered from 0."""
    means = class_means(features, targets)
    within = features - means[targets]
    return means, within.T @ within / len(within)


def padded(covariance: np.ndarray, share: float, units: int | None = None) -> np.ndarray:
    """`covariance` with `share` of its mean variance added in every direction. It may be a subspace of more `units`."""
    return covariance + share * (np.trace(covariance) / (units or len(covariance)) or 1.0) * np.eye(len(covariance))


def discriminant(means: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight and bias of linear discriminant analysis, for equally likely classes."""
    centre = means.mean(0)
    weight = linalg.cho_solve(linalg.cho_factor(covariance), (means - centre).T).T
    return weight, -(weight * (means + centre)).sum(1) / 2
