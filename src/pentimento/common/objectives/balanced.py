"""One class for each example, scored by the mean of the classes' accuracies."""

from dataclasses import replace

import numpy as np

from pentimento.common.linear import Readout
from pentimento.common.objectives.classification import Classification
from pentimento.common.terms import ACCURACY


class Balanced(Classification):
    """Every constant answer scores one over the number of classes, however unequal they are.

    The probe is that of classification, with the classes' frequencies taken out of its bias.
    """

    terms, balanced = replace(ACCURACY, objective="balanced", unit="balanced accuracy"), True

    def tallies(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """A right answer counts for more, the rarer its class."""
        sizes = np.bincount(index := self.strata(targets))
        return super().tallies(readout, features, targets) * (len(targets) / len(sizes) / sizes[index])

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return np.unique(targets, return_inverse=True)[1]
