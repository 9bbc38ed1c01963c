"""A linear readout: the common form of heads, probes and repairs."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Readout:
    """`weight` (classes, units), `bias` (classes,) and the label of each row, `classes`."""

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray

    @classmethod
    def from_head(cls, weight: np.ndarray, bias: np.ndarray, classes: np.ndarray) -> "Readout":
        """A head's arrays. A single logit, positive for the second class, becomes two rows."""
        weight, bias = np.asarray(weight, float), np.asarray(bias, float)
        if len(weight) == 1 and len(classes) == 2:
            weight, bias = np.vstack([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
        return cls(weight, bias, np.asarray(classes))

    def logits(self, features: np.ndarray) -> np.ndarray:
        """(examples, classes). If the widths differ, units are taken to be added or removed at the end."""
        units = min(features.shape[1], self.weight.shape[1])
        return features[:, :units] @ self.weight[:, :units].T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The label with the largest logit, for each example."""
        return self.classes[self.logits(features).argmax(1)]

    def only(self, labels: np.ndarray) -> "Readout":
        """The readout with just the rows for `labels`."""
        rows = np.isin(self.classes, labels)
        return replace(self, weight=self.weight[rows], bias=self.bias[rows], classes=self.classes[rows])

    def rows_of(self, labels: np.ndarray) -> np.ndarray:
        """The row of each label."""
        order = np.argsort(self.classes)
        return order[np.searchsorted(self.classes, labels, sorter=order)]
