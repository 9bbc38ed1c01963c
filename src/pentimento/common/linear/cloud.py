"""Centred features, prepared once for the probe, the alignment and the similarity measures."""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

_MANY = 500_000


class Cloud:
    """Features of shape (examples, units), centred and without the units that never vary.

    `centred` has one column for each index in `alive`. It is in float64, unless there are many features in float32
    and no unit is nearly a sum of others, so that the cheaper products lose nothing that matters.
    """

    def __init__(self, features: np.ndarray) -> None:
        features = np.asarray(features)
        self.examples, self.units = features.shape
        self.alive = np.flatnonzero(varying(features))
        living = features.take(self.alive, axis=1)
        self.mean = features[0].astype(float)
        self.mean[self.alive] = living.mean(0, dtype=float)
        if living.dtype == np.float32 and living.size > _MANY and not self.wide:
            self.centred = living - self.mean[self.alive].astype(np.float32)
            if _well_conditioned(self.gram):
                return
            del self.gram
        self.centred = living - self.mean[self.alive]

    @property
    def wide(self) -> bool:
        """Whether there are too few examples to span the living units."""
        return self.examples <= len(self.alive)

    @cached_property
    def gram(self) -> np.ndarray:
        """XᵀX, or XXᵀ if that is smaller. Both have the same non-zero eigenvalues."""
        with np.errstate(over="ignore"):
            return (self.centred @ self.centred.T if self.wide else self.centred.T @ self.centred).astype(float)

    @property
    def norm(self) -> float:
        """The Frobenius norm of the centred features."""
        return float(np.sqrt(np.trace(self.gram)))

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The sum of squares along each direction in which `centred` varies, rising; and those directions."""
        values, vectors = np.linalg.eigh(self.gram)
        kept = values > 1e-13 * values.max(initial=0)
        values, vectors = values[kept], vectors[:, kept]
        return values, self.centred.T @ (vectors / np.sqrt(values)) if self.wide else vectors

    def principal_axes(self) -> np.ndarray:
        """The directions in which `centred` varies, (living units, axes), in order of rising variance."""
        return self.spectrum[1]

    def coordinates(self) -> np.ndarray:
        """The examples along the principal axes."""
        return self.centred @ self.principal_axes()

    @property
    def scale(self) -> float:
        """The factor that gives the features a total variance of one."""
        return float(np.sqrt(self.examples) / self.norm)

    def in_units(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A readout of `centred`, as the weight and bias that read the features themselves."""
        whole = np.zeros((len(weight), self.units))
        whole[:, self.alive] = weight
        return whole, bias - whole @ self.mean


def _well_conditioned(gram: np.ndarray) -> bool:
    """Whether every direction of the units' correlations has a variance far above single precision."""
    if not (np.isfinite(gram).all() and gram.diagonal().min() > 1e-20):
        return False
    sizes = np.sqrt(gram.diagonal())
    return lapack.dpotrf(gram / np.outer(sizes, sizes) - 1e-3 * np.eye(len(gram)))[1] == 0


def varying(table: np.ndarray) -> np.ndarray:
    """A mask of the columns that hold more than one value."""
    return (table != table[0]).any(0)


def as_cloud(features: "np.ndarray | Cloud") -> Cloud:
    """`features` as a `Cloud`, unless they are one."""
    return features if isinstance(features, Cloud) else Cloud(features)
