"""Real-valued targets, scored by R²."""

import numpy as np

from pentimento.common.intervals import nanmean
from pentimento.common.linear import PreparedFeatures, Probe, Readout, find_varying_columns, fit_ridge, prepare_features
from pentimento.common.objectives.base import ExampleLoss, Groups
from pentimento.common.objectives.columns import Columns
from pentimento.common.terms import Terms

_QUINTILES = ("lowest fifth", "second fifth", "middle fifth", "fourth fifth", "highest fifth")


class Regression(Columns):
    """R² is 1 − squared error / variance for each output, then their mean, so that no output's unit matters.

    The best constant answer scores 0, and there is no lower bound. The probe is ridge regression.
    """

    terms = Terms(objective="regression", unit="R²", group="quintile", loss="squared error", constant=0.0)

    def groups(self, targets: np.ndarray) -> Groups:
        """Cut the standardised targets into quintiles along their first principal axis. Ties stay together."""
        standard = (targets - targets.mean(0)) * _inverse_std(targets)
        if standard.shape[1] > 1:
            axis = np.linalg.svd(standard, full_matrices=False)[2][0]
            standard = standard @ (axis * np.sign(axis[np.abs(axis).round(9).argmax()]))  # The SVD's sign is arbitrary.
        position = standard.ravel()
        quintile = 5 * np.searchsorted(np.sort(position), position) // len(position)
        present, index = np.unique(quintile, return_inverse=True)
        return Groups([_QUINTILES[number] for number in present], index)

    def fit_probe(
        self,
        features: np.ndarray | PreparedFeatures,
        targets: np.ndarray,
        *,
        seed: int = 0,
        strength: float | None = None,
    ) -> Probe:
        return fit_ridge(prepare_features(features), targets, strength)

    def compute_statistics(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Stack the squared error, the target and its square, all standardised: (examples, 3, outputs)."""
        precision = _inverse_std(targets)
        error = (self.outputs(readout, features, targets) - targets) * precision
        standard = (targets - targets.mean(0)) * precision
        return np.stack([error**2, standard, standard**2], axis=1, dtype=np.float32)

    def summarise(self, means: np.ndarray) -> np.ndarray:
        error, mean, square = means.transpose(1, 0, 2)
        variance = square - mean**2
        return nanmean(1 - error / np.where(variance > 1e-4 * square, variance, np.nan))

    def loss(self, readout: Readout, targets: np.ndarray) -> ExampleLoss:
        rows = readout.find_rows(self.labels(targets))
        inverse_std = _inverse_std(targets)

        def squared_error(outputs: np.ndarray, examples: np.ndarray) -> np.ndarray:
            errors = (outputs[rows].T - targets[examples]) * inverse_std
            return np.mean(errors**2, axis=1)

        return squared_error


def _inverse_std(targets: np.ndarray) -> np.ndarray:
    """Return one over each column's standard deviation, and 0 for a constant column."""
    return 1 / np.where(find_varying_columns(targets), targets.std(0), np.inf)
