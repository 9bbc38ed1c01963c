"""A covariance matrix that costs no more than the examples it came from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg


class Covariance(NamedTuple):
    """`values` is the matrix itself; or, if `factored`, some rows R with the matrix RᵀR."""

    values: np.ndarray
    factored: bool = False

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> "Covariance":
        """RᵀR, in whichever form is smaller to store."""
        return cls(rows, True) if 2 * len(rows) < rows.shape[1] else cls(rows.T @ rows)

    @classmethod
    def unpacked(cls, packed: np.ndarray, largest: np.ndarray, columns: int) -> "Covariance":
        """What `packed` kept."""
        if packed.ndim == 2:
            return cls(largest * packed.astype(float), True)
        lower = np.zeros((columns, columns))
        lower[np.tri(columns, dtype=bool)] = packed
        return cls(largest * (lower + np.tril(lower, -1).T))

    def packed(self) -> dict[str, np.ndarray]:
        """The rows, or half of the matrix, in float32 and in units of the `largest` value."""
        largest = float(np.abs(self.values).max(initial=0)) or 1.0
        kept = self.values if self.factored else self.values[np.tri(len(self.values), dtype=bool)]
        return {"packed": (kept / largest).astype(np.float32), "largest": np.array(largest)}

    @property
    def matrix(self) -> np.ndarray:
        """(columns, columns)."""
        return self.values.T @ self.values if self.factored else self.values

    @property
    def diagonal(self) -> np.ndarray:
        """Each column's variance."""
        return np.einsum("ij,ij->j", self.values, self.values) if self.factored else np.diag(self.values).clip(min=0)

    @property
    def trace(self) -> float:
        """The total variance."""
        return float(np.vdot(self.values, self.values) if self.factored else np.trace(self.values))

    def mapped(self, linear: Callable[[np.ndarray], np.ndarray]) -> "Covariance":
        """The covariance after a linear function of rows."""
        return Covariance(linear(self.values) if self.factored else linear(linear(self.values).T), self.factored)

    def dividing(self, rows: np.ndarray, shrinkage: float) -> np.ndarray:
        """`rows` times the inverse, once about `shrinkage` times the mean variance is added to every column's.

        A column that varies more gets somewhat more, so that quiet ones are not drowned.
        """
        usual = self.trace / max(rows.shape[1], 1) or 1.0
        padding = shrinkage * usual * (self.diagonal / usual + 0.05) ** 0.4
        if not self.factored:
            return linalg.solve(self.values + np.diag(padding), rows.T, assume_a="pos").T
        scaled = self.values / padding
        inner = linalg.solve(np.eye(len(scaled)) + scaled @ self.values.T, scaled @ rows.T, assume_a="pos")
        return rows / padding - inner.T @ scaled

    def semidefinite(self) -> "Covariance":
        """Clip clearly negative variances, which rounding leaves where a map has removed nearly all the variance."""
        if self.factored or not self.values.size:
            return self
        tolerance = 1e-3 * self.diagonal.mean()
        if linalg.lapack.dpotrf(self.values + tolerance * np.eye(len(self.values)))[1] == 0:
            return self
        variances, axes = np.linalg.eigh(self.values)
        return Covariance((axes * variances.clip(min=0)) @ axes.T)

    def drawn(self, count: int) -> np.ndarray:
        """(count, columns) from the centred Gaussian; the same each time."""
        rows = self.values
        if not self.factored:
            variances, axes = np.linalg.eigh(rows)
            rows = (axes * np.sqrt(variances.clip(min=0))).T
        return np.random.default_rng(0).normal(size=(count, len(rows))) @ rows

    def plus(self, other: "Covariance", share: float) -> "Covariance":
        """This and `share` times the other."""
        if self.factored and other.factored:
            return Covariance.of_rows(np.concatenate([self.values, np.sqrt(share) * other.values]))
        return Covariance(self.matrix + share * other.matrix)
