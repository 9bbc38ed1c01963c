"""One class for each example, scored by the mean of the classes' accuracies."""

from dataclasses import replace

import numpy as np

from pentimento.common.linear import Readout
from pentimento.common.objectives.classification import Classification
from pentimento.common.terms import ACCURACY


class Balanced(Classification):
    """Classification in which every constant prediction scores 1 / n_classes, however unequal the classes are.

    The probe is that of classification, with the classes' frequencies taken out of its bias.
    """

    terms = replace(ACCURACY, objective="balanced", unit="balanced accuracy")
    balanced = True

    def compute_statistics(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Weight each correct prediction by the inverse frequency of its class."""
        class_indices = self.strata(targets)
        class_sizes = np.bincount(class_indices)
        weights = len(targets) / len(class_sizes) / class_sizes[class_indices]
        return super().compute_statistics(readout, features, targets) * weights

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return np.unique(targets, return_inverse=True)[1]
