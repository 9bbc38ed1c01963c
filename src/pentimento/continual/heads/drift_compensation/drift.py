"""How the features moved in one phase: an affine map, and the covariance of what it leaves unexplained."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from pentimento.common.linear import resize_columns
from pentimento.continual.heads.drift_compensation.covariance import (
    Covariance,
    pack_triangle,
    scatter_columns,
    unpack_triangle,
)

# Wider layers get no square-root features, which would double the side of every covariance.
MAX_EXPANDED_UNITS = 1024


@dataclass(frozen=True)
class Drift:
    """An affine map of expanded features: after ≈ (before − before_mean) · A + after_mean.

    Its error has the covariance `residual`.

    A is `gain` × the identity, plus the product of `factors` from the columns `sources` to the columns `targets`.
    The other columns never varied, so nothing more is known of them.
    """

    before_mean: np.ndarray
    after_mean: np.ndarray
    gain: float
    sources: np.ndarray
    targets: np.ndarray
    factors: list[np.ndarray]
    residual: Covariance
    explained: float = 1.0  # The share of the variance after the phase that is not in the residual.

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Predict where `features` (examples, columns) are after the phase."""
        centred = features - self.before_mean
        moved = self.gain * resize_columns(centred, len(self.after_mean)) + self.after_mean
        moved[:, self.targets] += reduce(np.matmul, self.factors, centred[:, self.sources])
        return moved


class RestrictedDrift:
    """A drift, for the tasks in which only some `columns` vary. Such tasks share the matrices that are cached here."""

    def __init__(self, drift: Drift, columns: np.ndarray) -> None:
        self.drift = drift
        self.columns = columns
        self._survives = columns < len(drift.after_mean)  # The layer may have lost units at its end.
        self.output_columns = np.union1d(columns[self._survives], drift.targets)
        _, self._in_columns, in_sources = np.intersect1d(columns, drift.sources, return_indices=True)
        self._factors = [drift.factors[0][in_sources], *drift.factors[1:]]

    def apply_linear_part(self, rows: np.ndarray) -> np.ndarray:
        """Compute `rows` · A. The rows have the `columns`, and the result has the `output_columns`."""
        change = reduce(np.matmul, self._factors, rows.take(self._in_columns, axis=1))
        identity_part = self.drift.gain * self._to_output_columns(rows)
        return identity_part + scatter_columns(change, self.drift.targets, self.output_columns)

    def move_covariance(self, packed: np.ndarray, largest: np.ndarray, residual_share: float) -> dict[str, np.ndarray]:
        """Compute AᵀSA plus a share of the residual. S and the result are as `Covariance.pack` returns them."""
        is_low_rank = packed.ndim == 2 or len(self._factors) > 1
        if is_low_rank:
            covariance = Covariance.unpack(packed, largest, len(self.columns))
            return covariance.transform(self.apply_linear_part).add(self._residual, residual_share).pack()

        # With A = gain · I + F, AᵀSA = gain² · S + M + Mᵀ, where M = Fᵀ (gain · S + SF / 2). F has rows only for the
        # sources, so only those rows of S are multiplied.
        gain = self.drift.gain
        source_rows = unpack_triangle(packed, len(self.columns))[self._in_columns].astype(float)
        inner = source_rows.take(self._in_columns, axis=1) @ self._output_factor
        inner /= 2
        inner += gain * self._to_output_columns(source_rows)
        product = self._output_factor.T @ inner

        triangle = pack_triangle(product) + pack_triangle(product.T)
        triangle += gain**2 * self._to_output_triangle(packed).astype(float)
        triangle *= largest
        triangle += residual_share * self._residual_triangle
        return Covariance.pack_values(triangle)

    def _to_output_columns(self, rows: np.ndarray) -> np.ndarray:
        """Drop the columns that the layer has lost, and add zeros for those that begin to vary."""
        if not self._survives.all():
            rows = rows.compress(self._survives, axis=1)
        return scatter_columns(rows, self.columns[self._survives], self.output_columns)

    def _to_output_triangle(self, triangle: np.ndarray) -> np.ndarray:
        if np.array_equal(self.columns, self.output_columns):
            return triangle
        matrix = unpack_triangle(triangle, len(self.columns))
        return pack_triangle(self._to_output_columns(self._to_output_columns(matrix).T))

    @cached_property
    def _output_factor(self) -> np.ndarray:
        """F, (sources, output columns)."""
        return scatter_columns(self._factors[0], self.drift.targets, self.output_columns)

    @cached_property
    def _residual(self) -> Covariance:
        return self.drift.residual.embed(self.drift.targets, self.output_columns)

    @cached_property
    def _residual_triangle(self) -> np.ndarray:
        return pack_triangle(self._residual.matrix)


def expand_features(features: np.ndarray, scale: float) -> np.ndarray:
    """Follow each unit by its square root, scaled to grow in proportion with the example: (examples, 2 × units).

    With the square roots, an affine map can follow some of what a ReLU does. Wide layers get zeros in their place,
    which cost nothing.
    """
    expanded = np.zeros((len(features), 2 * features.shape[1]), np.result_type(features, np.float32))
    expanded[:, ::2] = features
    if features.shape[1] <= MAX_EXPANDED_UNITS:
        rms = np.sqrt(np.mean(np.square(features, dtype=float), axis=1, keepdims=True))
        expanded[:, 1::2] = scale * np.sqrt(features.clip(min=0) * rms)
    return expanded


def is_original_column(columns: np.ndarray) -> np.ndarray:
    """Tell which columns of expanded features are the units themselves, and not their square roots."""
    return columns % 2 == 0
