"""A covariance matrix that takes no more memory than the examples that it came from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg


class Covariance(NamedTuple):
    """A covariance matrix. `values` is the matrix itself or, if `factored`, rows R such that it is RᵀR."""

    values: np.ndarray
    factored: bool = False

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Covariance":
        """Represent RᵀR in whichever form is smaller to store."""
        n_rows, n_columns = rows.shape
        if 2 * n_rows < n_columns:
            return cls(rows, factored=True)
        return cls(rows.T @ rows)

    @classmethod
    def unpack(cls, packed: np.ndarray, largest: np.ndarray, n_columns: int) -> "Covariance":
        """Rebuild a covariance from the arrays of `pack`."""
        if packed.ndim == 2:
            return cls(largest * packed.astype(float), factored=True)
        return cls(largest * unpack_triangle(packed, n_columns).astype(float))

    def pack(self) -> dict[str, np.ndarray]:
        """Return the rows, or the matrix's lower triangle, in float32 and divided by the `largest` value."""
        return self.pack_values(self.values if self.factored else pack_triangle(self.values))

    @staticmethod
    def pack_values(values: np.ndarray) -> dict[str, np.ndarray]:
        """Do what `pack` does, given the rows or the triangle."""
        largest = float(np.abs(values).max(initial=0)) or 1.0
        return {"packed": (values / largest).astype(np.float32), "largest": np.array(largest)}

    @property
    def matrix(self) -> np.ndarray:
        """The full matrix, (columns, columns)."""
        return self.values.T @ self.values if self.factored else self.values

    @property
    def diagonal(self) -> np.ndarray:
        """Each column's variance."""
        return np.einsum("ij,ij->j", self.values, self.values) if self.factored else np.diag(self.values).clip(min=0)

    @property
    def trace(self) -> float:
        """The total variance."""
        return float(np.vdot(self.values, self.values) if self.factored else np.trace(self.values))

    def transform(self, linear_map: Callable[[np.ndarray], np.ndarray]) -> "Covariance":
        """Return the covariance after a linear function of row vectors."""
        if self.factored:
            return Covariance(linear_map(self.values), factored=True)
        return Covariance(linear_map(linear_map(self.values).T))

    def compute_variances_along(self, axes: np.ndarray) -> np.ndarray:
        """Compute the variance along each row of `axes` (axes, columns)."""
        projected = axes @ self.values.T
        return np.einsum("ij,ij->i", projected, projected if self.factored else axes)

    def embed(self, columns: np.ndarray, all_columns: np.ndarray) -> "Covariance":
        """Extend this covariance of some sorted `columns` with zeros, to cover `all_columns`."""
        if self.factored:
            return Covariance(scatter_columns(self.values, columns, all_columns), factored=True)
        return Covariance(scatter_block(self.values, (columns, columns), (all_columns, all_columns)))

    def solve(self, rows: np.ndarray, shrinkage: float) -> np.ndarray:
        """Multiply `rows` by the inverse, after adding about `shrinkage` times the mean variance to the diagonal.

        A column with a larger variance gets somewhat more, so that the ridge does not drown those with a small one.
        """
        mean_variance = self.trace / max(rows.shape[1], 1) or 1.0
        ridge = shrinkage * mean_variance * (self.diagonal / mean_variance + 0.05) ** 0.4
        if not self.factored:
            return linalg.solve(self.values + np.diag(ridge), rows.T, assume_a="pos").T
        # By the Woodbury identity, only a matrix of the factor's few rows has to be inverted.
        scaled = self.values / ridge
        inner = linalg.solve(np.eye(len(scaled)) + scaled @ self.values.T, scaled @ rows.T, assume_a="pos")
        return rows / ridge - inner.T @ scaled

    def clip_to_semidefinite(self) -> "Covariance":
        """Clip clearly negative variances, which rounding leaves where a map has removed nearly all the variance."""
        if self.factored or not self.values.size:
            return self
        tolerance = 1e-3 * self.diagonal.mean()
        _, cholesky_status = linalg.lapack.dpotrf(self.values + tolerance * np.eye(len(self.values)))
        if cholesky_status == 0:
            return self
        variances, axes = np.linalg.eigh(self.values)
        return Covariance((axes * variances.clip(min=0)) @ axes.T)

    def sample(self, n_samples: int) -> np.ndarray:
        """Draw (n_samples, columns) from the centred Gaussian. Every call gives the same samples."""
        factor = self.values
        if not self.factored:
            variances, axes = np.linalg.eigh(factor)
            factor = (axes * np.sqrt(variances.clip(min=0))).T
        return np.random.default_rng(0).normal(size=(n_samples, len(factor))) @ factor

    def add(self, other: "Covariance", share: float) -> "Covariance":
        """Return this covariance plus `share` times the other."""
        if self.factored and other.factored:
            return Covariance.from_rows(np.concatenate([self.values, np.sqrt(share) * other.values]))
        return Covariance(self.matrix + share * other.matrix)


def pack_triangle(matrix: np.ndarray) -> np.ndarray:
    """Return the lower triangle of a square matrix, row by row."""
    return matrix[np.tri(len(matrix), dtype=bool)]


def unpack_triangle(triangle: np.ndarray, size: int) -> np.ndarray:
    """Rebuild a symmetric matrix from the output of `pack_triangle`."""
    is_lower = np.tri(size, dtype=bool)
    matrix = np.empty((size, size), triangle.dtype)
    matrix[is_lower] = triangle
    matrix.T[is_lower] = triangle
    return matrix


def scatter_columns(rows: np.ndarray, columns: np.ndarray, all_columns: np.ndarray) -> np.ndarray:
    """Place `rows`, which have some sorted `columns`, in an array that has `all_columns` and is otherwise zero."""
    if len(columns) == len(all_columns):
        return rows
    scattered = np.zeros((len(rows), len(all_columns)))
    scattered[:, all_columns.searchsorted(columns)] = rows
    return scattered


def scatter_block(
    block: np.ndarray, indices: tuple[np.ndarray, np.ndarray], all_indices: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Do what `scatter_columns` does, for both the rows and the columns of a matrix."""
    rows, columns = indices
    all_rows, all_columns = all_indices
    block = scatter_columns(block, columns, all_columns)
    if len(rows) == len(all_rows):
        return block
    scattered = np.zeros((len(all_rows), len(all_columns)))
    scattered[all_rows.searchsorted(rows)] = block
    return scattered
