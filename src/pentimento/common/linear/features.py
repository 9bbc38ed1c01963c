"""Centred features, prepared once for the probe, the alignment and the similarity measures."""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

# Above this many values, float32 features stay in float32 if they can, which makes their products much cheaper.
_MIN_SIZE_FOR_FLOAT32 = 500_000


class PreparedFeatures:
    """A feature matrix that is centred and has its constant columns removed, with its PCA cached.

    Attributes:
        n_examples: The number of rows.
        n_features: The number of columns, including the constant ones.
        varying_columns: The indices of the columns that vary.
        mean: The mean of every column, of shape (n_features,).
        centred: The varying columns minus their means, of shape (n_examples, n_varying). It is in float64, unless the
            input is a large float32 matrix in which no column is nearly a sum of others, so that the cheaper products
            lose nothing that matters.
    """

    def __init__(self, features: np.ndarray) -> None:
        features = np.asarray(features)
        self.n_examples, self.n_features = features.shape
        self.varying_columns = np.flatnonzero(find_varying_columns(features))
        varying_features = features.take(self.varying_columns, axis=1)
        self.mean = features[0].astype(float)
        self.mean[self.varying_columns] = varying_features.mean(0, dtype=float)
        if varying_features.dtype == np.float32 and varying_features.size > _MIN_SIZE_FOR_FLOAT32 and not self.is_wide:
            self.centred = varying_features - self.mean[self.varying_columns].astype(np.float32)
            if _is_well_conditioned(self.gram):
                return
            del self.gram  # Drop the cached float32 product.
        self.centred = varying_features - self.mean[self.varying_columns]

    @property
    def is_wide(self) -> bool:
        """Whether there are too few examples to span the varying columns."""
        return self.n_examples <= len(self.varying_columns)

    @cached_property
    def gram(self) -> np.ndarray:
        """XᵀX, or XXᵀ if that is smaller. Both have the same non-zero eigenvalues."""
        with np.errstate(over="ignore"):
            gram = self.centred @ self.centred.T if self.is_wide else self.centred.T @ self.centred
            return gram.astype(float)

    @property
    def norm(self) -> float:
        """The Frobenius norm of the centred features."""
        return float(np.sqrt(np.trace(self.gram)))

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The non-zero eigenvalues of XᵀX in ascending order, and their eigenvectors (n_varying, n_components)."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.gram)
        nonzero = eigenvalues > 1e-13 * eigenvalues.max(initial=0)
        eigenvalues = eigenvalues[nonzero]
        eigenvectors = eigenvectors[:, nonzero]
        if self.is_wide:  # These are eigenvectors of XXᵀ.
            eigenvectors = self.centred.T @ (eigenvectors / np.sqrt(eigenvalues))
        return eigenvalues, eigenvectors

    def principal_axes(self) -> np.ndarray:
        """Return the principal axes, of shape (n_varying, n_components), in order of ascending variance."""
        return self.spectrum[1]

    def coordinates(self) -> np.ndarray:
        """Project the examples onto the principal axes."""
        return self.centred @ self.principal_axes()

    @property
    def scale(self) -> float:
        """The factor that gives the features a total variance of one."""
        return float(np.sqrt(self.n_examples) / self.norm)

    def to_original_features(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert a readout of `centred` to the weight and bias of a readout of the original features."""
        full_weight = np.zeros((len(weight), self.n_features))
        full_weight[:, self.varying_columns] = weight
        return full_weight, bias - full_weight @ self.mean


def _is_well_conditioned(gram: np.ndarray) -> bool:
    """Tell whether every eigenvalue of the columns' correlation matrix is far above single precision."""
    if not (np.isfinite(gram).all() and gram.diagonal().min() > 1e-20):
        return False
    norms = np.sqrt(gram.diagonal())
    correlation = gram / np.outer(norms, norms)
    # The Cholesky factorisation succeeds only if all eigenvalues exceed the shift.
    _, status = lapack.dpotrf(correlation - 1e-3 * np.eye(len(gram)))
    return status == 0


def find_varying_columns(table: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that hold more than one value."""
    return (table != table[0]).any(0)


def prepare_features(features: "np.ndarray | PreparedFeatures") -> PreparedFeatures:
    """Wrap `features` in a `PreparedFeatures`, unless they are one already."""
    return features if isinstance(features, PreparedFeatures) else PreparedFeatures(features)
