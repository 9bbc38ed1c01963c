"""Centred features, prepared once for the probe, the alignment and the similarity measures."""

from functools import cached_property

import numpy as np


class Cloud:
    """Features of shape (examples, units), centred in float64 and without the units that never vary.

    `centred` has one column for each index in `alive`.
    """

    def __init__(self, features: np.ndarray) -> None:
        features = np.asarray(features)
        self.examples, self.units = features.shape
        self.alive = np.flatnonzero((features != features[0]).any(0))
        self.centred = features.take(self.alive, axis=1).astype(float, copy=False)
        self.mean = features[0].astype(float)
        self.mean[self.alive] = self.centred.mean(0)
        self.centred -= self.mean[self.alive]

    @property
    def wide(self) -> bool:
        """Whether there are too few examples to span the living units."""
        return self.examples <= len(self.alive)

    @cached_property
    def gram(self) -> np.ndarray:
        """XᵀX, or XXᵀ if that is smaller. Both have the same non-zero eigenvalues."""
        return self.centred @ self.centred.T if self.wide else self.centred.T @ self.centred

    @property
    def norm(self) -> float:
        """The Frobenius norm of the centred features."""
        return float(np.sqrt(np.trace(self.gram)))


def as_cloud(features: "np.ndarray | Cloud") -> Cloud:
    """`features` as a `Cloud`, unless they are one."""
    return features if isinstance(features, Cloud) else Cloud(features)
