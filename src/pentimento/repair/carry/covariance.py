"""A covariance matrix that costs no more than the examples it came from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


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
    def trace(self) -> float:
        """The total variance."""
        return float(np.vdot(self.values, self.values) if self.factored else np.trace(self.values))

    def mapped(self, linear: Callable[[np.ndarray], np.ndarray]) -> "Covariance":
        """The covariance after a linear function of rows."""
        return Covariance(linear(self.values) if self.factored else linear(linear(self.values).T), self.factored)

    def plus(self, other: "Covariance", share: float) -> "Covariance":
        """This and `share` times the other."""
        if self.factored and other.factored:
            return Covariance.of_rows(np.concatenate([self.values, np.sqrt(share) * other.values]))
        return Covariance(self.matrix + share * other.matrix)
