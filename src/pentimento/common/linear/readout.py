"""A linear readout: the common form of heads, probes and repairs."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Readout:
    """A linear layer, (n_rows, n_features), with the class or the column of the targets that each row stands for."""

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray

    @classmethod
    def from_head(cls, weight: np.ndarray, bias: np.ndarray, classes: np.ndarray) -> "Readout":
        """Wrap a head's arrays. A single logit for two classes, positive for the second, becomes two rows."""
        weight = np.asarray(weight, float)
        bias = np.asarray(bias, float)
        if len(weight) == 1 and len(classes) == 2:
            weight = np.vstack([-weight, weight]) / 2
            bias = np.concatenate([-bias, bias]) / 2
        return cls(weight, bias, np.asarray(classes))

    @classmethod
    def identity(cls, rows: int, classes: np.ndarray) -> "Readout":
        """Make the identity readout, whose features are a model's own logits."""
        return cls.from_head(np.eye(rows), np.zeros(rows), classes)

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Compute (n_examples, n_rows) logits. If the widths differ, features were added or removed at the end."""
        n_features = min(features.shape[1], self.weight.shape[1])
        return features[:, :n_features] @ self.weight[:, :n_features].T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return each example's class of largest logit."""
        return self.classes[self.logits(features).argmax(1)]

    def keep_classes(self, labels: np.ndarray) -> "Readout":
        """Keep just the rows for `labels`, in their present order."""
        return self._select_rows(np.isin(self.classes, labels))

    def reorder_classes(self, labels: np.ndarray) -> "Readout":
        """Return the readout with one row for each of `labels`, in their order."""
        return self._select_rows(self.find_rows(labels))

    def merge_duplicate_classes(self) -> "Readout":
        """Average the rows that have the same label, and sort them by label."""
        classes, index, counts = np.unique(self.classes, return_inverse=True, return_counts=True)
        weight = np.zeros((len(classes), self.weight.shape[1]))
        np.add.at(weight, index, self.weight)
        return Readout(weight / counts[:, None], np.bincount(index, self.bias) / counts, classes)

    def find_rows(self, labels: np.ndarray) -> np.ndarray:
        """Find the row of each label."""
        order = np.argsort(self.classes)
        return order[np.searchsorted(self.classes, labels, sorter=order)]

    def _select_rows(self, rows: np.ndarray) -> "Readout":
        return replace(self, weight=self.weight[rows], bias=self.bias[rows], classes=self.classes[rows])


@dataclass(frozen=True)
class Probe(Readout):
    """A fitted readout, its penalty (NaN if there was nothing to fit), and whether its solver converged."""

    strength: float = np.nan
    converged: bool = True


def resize_columns(array: np.ndarray, n_columns: int) -> np.ndarray:
    """Copy `array` with its last columns dropped, or zeros appended, so that it has `n_columns`."""
    n_missing = max(n_columns - array.shape[1], 0)
    return np.pad(array[:, :n_columns], [(0, 0), (0, n_missing)])
