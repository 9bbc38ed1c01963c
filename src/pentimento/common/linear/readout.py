"""A linear readout: the common form of heads, probes and repairs."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Readout:
    """`weight` (rows, units), `bias` (rows,), and what each row stands for: a class, or a column of the targets."""

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray

    @classmethod
    def from_head(cls, weight: np.ndarray, bias: np.ndarray, classes: np.ndarray) -> "Readout":
        """A head's arrays. A single logit for two classes, positive for the second, becomes two rows."""
        weight, bias = np.asarray(weight, float), np.asarray(bias, float)
        if len(weight) == 1 and len(classes) == 2:
            weight, bias = np.vstack([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
        return cls(weight, bias, np.asarray(classes))

    @classmethod
    def of_outputs(cls, rows: int, classes: np.ndarray) -> "Readout":
        """The readout whose features are a model's own logits."""
        return cls.from_head(np.eye(rows), np.zeros(rows), classes)

    def logits(self, features: np.ndarray) -> np.ndarray:
        """(examples, rows). If the widths differ, units are taken to be added or removed at the end."""
        units = min(features.shape[1], self.weight.shape[1])
        return features[:, :units] @ self.weight[:, :units].T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The class with the largest logit, for each example."""
        return self.classes[self.logits(features).argmax(1)]

    def only(self, labels: np.ndarray) -> "Readout":
        """The readout with just the rows for `labels`, in the order that it has them."""
        return self._rows(np.isin(self.classes, labels))

    def ordered(self, labels: np.ndarray) -> "Readout":
        """The readout with one row for each of `labels`, in their order."""
        return self._rows(self.rows_of(labels))

    def merged(self) -> "Readout":
        """One row for each different label, sorted: the mean of those that it has."""
        classes, index, counts = np.unique(self.classes, return_inverse=True, return_counts=True)
        weight = np.zeros((len(classes), self.weight.shape[1]))
        np.add.at(weight, index, self.weight)
        return Readout(weight / counts[:, None], np.bincount(index, self.bias) / counts, classes)

    def rows_of(self, labels: np.ndarray) -> np.ndarray:
        """The row of each label."""
        order = np.argsort(self.classes)
        return order[np.searchsorted(self.classes, labels, sorter=order)]

    def _rows(self, rows: np.ndarray) -> "Readout":
        return replace(self, weight=self.weight[rows], bias=self.bias[rows], classes=self.classes[rows])


@dataclass(frozen=True)
class Probe(Readout):
    """A fitted readout, its penalty (NaN if there was nothing to fit), and whether its solver converged."""

    strength: float = np.nan
    converged: bool = True


def resized(array: np.ndarray, units: int) -> np.ndarray:
    """`array` with its last columns dropped, or zeros added, to make `units` of them."""
    return np.pad(array[:, :units], [(0, 0), (0, max(units - array.shape[1], 0))])
