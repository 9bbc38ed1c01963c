"""The weighted examples that a drift map is fitted to: the current data, and then the exemplars.

Trackers that store different exemplars see the same current data, which is most of the rows. So its products are
computed once, and each fit adds only those of its own exemplars.
"""

from functools import cached_property

import numpy as np

from pentimento.common.linear import class_means, find_varying_columns
from pentimento.continual.heads.drift_compensation.covariance import scatter_block, scatter_columns


class CurrentFeatures:
    """The current data's expanded features, before or after the phase, prepared for weighted least squares.

    Attributes:
        weights: Each example's weight, (examples,).
        mean: The weighted mean, (all columns,).
        group_means: The weighted mean of each current class, (groups, all columns).
        columns: The columns that vary.
        values: Those columns, centred and multiplied by the square root of each example's weight. Only
            `between_class_share` of the variance between the classes is left in them.
    """

    def __init__(
        self, features: np.ndarray, weights: np.ndarray, groups: np.ndarray, between_class_share: float
    ) -> None:
        self.weights = weights
        self.columns = np.flatnonzero(find_varying_columns(features))
        values = features.take(self.columns, axis=1).astype(float)

        self.mean = features[0].astype(float)  # Any example gives the constant columns.
        self.mean[self.columns] = weights @ values / weights.sum()
        values -= self.mean[self.columns]

        offsets = class_means(weights[:, None] * values, groups) / class_means(weights[:, None], groups)
        self.group_means = self.mean + scatter_columns(offsets, self.columns, np.arange(len(self.mean)))
        values -= ((1 - np.sqrt(between_class_share)) * offsets)[groups]
        values *= np.sqrt(weights)[:, None]
        self.values = values

    @cached_property
    def sums_of_squares(self) -> np.ndarray:
        """The sum of the squares of each column of `values`."""
        return np.einsum("ij,ij->j", self.values, self.values)

    @cached_property
    def gram(self) -> np.ndarray:
        """XᵀX, where X is `values`."""
        return self.values.T @ self.values


class WeightedFeatures:
    """Some `columns` of the current data and the exemplars together, as centred and weighted rows X.

    The weights are scaled to sum to one. X itself is built only on request, because most fits need just its products.
    """

    def __init__(
        self, current: CurrentFeatures, exemplars: np.ndarray, exemplar_weights: np.ndarray, columns: np.ndarray
    ) -> None:
        self.columns = columns
        self.n_examples = len(current.values) + len(exemplars)
        self.total_weight = float(current.weights.sum() + exemplar_weights.sum())
        self.mean = current.mean + exemplar_weights @ (exemplars - current.mean) / self.total_weight
        self._current = current
        self._current_offset = (current.mean - self.mean)[columns]

        # The current rows are centred on their own mean. The first row here makes up for that in every product.
        exemplar_rows = np.sqrt(exemplar_weights)[:, None] * (exemplars.take(columns, axis=1) - self.mean[columns])
        self._added_rows = np.vstack([np.sqrt(current.weights.sum()) * self._current_offset, exemplar_rows])

    @cached_property
    def variances(self) -> np.ndarray:
        """The diagonal of XᵀX."""
        current = scatter_columns(self._current.sums_of_squares[None], self._current.columns, self.columns)[0]
        return (current + np.einsum("ij,ij->j", self._added_rows, self._added_rows)) / self.total_weight

    def build_rows(self) -> np.ndarray:
        """Build X, (examples, columns)."""
        current_rows = scatter_columns(self._current.values, self._current.columns, self.columns)
        current_rows = current_rows + np.outer(np.sqrt(self._current.weights), self._current_offset)
        return np.vstack([current_rows, self._added_rows[1:]]) / np.sqrt(self.total_weight)

    def compute_gram(self) -> np.ndarray:
        """Compute XᵀX."""
        return self.multiply(self, self._current.gram)

    def multiply(self, other: "WeightedFeatures", current_product: np.ndarray) -> np.ndarray:
        """Compute XᵀY, where Y is `other`, given the same product of their `CurrentFeatures.values`."""
        current_columns = (self._current.columns, other._current.columns)
        product = self._added_rows.T @ other._added_rows
        product += scatter_block(current_product, current_columns, (self.columns, other.columns))
        product /= self.total_weight
        return product
