"""What repair keeps of an old task, and how that follows the drift."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from pentimento.core.errors import InputError
from pentimento.diagnosis.readout import Readout
from pentimento.repair.drift import Current, Drift, fit_drift, lift
from pentimento.repair.exemplars import Stored, contrasts, herd
from pentimento.repair.gaussian import class_statistics
from pentimento.repair.rebuild import Belief, new_head

RESIDUAL_SHARE = 0.5
"""How much of each map's residual covariance is added to the classes'. Chosen on one CIFAR run."""

MAX_UNITS = 8192


def check_budget(exemplars: int, seed: int = 0) -> None:
    """Refuse a number of stored examples, or a seed, that is not a whole number from 0 up."""
    for name, value in (("exemplars", exemplars), ("seed", seed)):
        if not isinstance(value, Integral) or value < 0:
            raise InputError(f"{name} is {value!r}; it must be a whole number, 0 or more.")


class Memory:
    """One task's class means, their shared covariance, its head, and the covariance of features with its logits.

    The statistics are of lifted features, and covariances are kept only for the `columns` that can vary.
    `rows` are the examples to store, and `stored` their latest features.
    """

    def __init__(self, features: np.ndarray, labels: np.ndarray, head: Readout, exemplars: int) -> None:
        if features.shape[1] > MAX_UNITS:
            raise InputError(f"The layer has {features.shape[1]} units, and repair's limit is {MAX_UNITS}. Pool it.")
        classes, targets = np.unique(labels, return_inverse=True)
        order, lifted = head.rows_of(classes), lift(features)
        self.head = Readout(head.weight[order], head.bias[order], classes)
        self.shares = np.bincount(targets) / len(targets)
        self.columns = np.flatnonzero((lifted != lifted[0]).any(0))
        varying = lifted.take(self.columns, axis=1).astype(float)
        self.means = np.tile(lifted[0].astype(float), (len(classes), 1))
        self.means[:, self.columns], self.covariance = class_statistics(varying, targets)
        logits = contrasts(self.head.logits(features))
        self.logit_mean, self.logit_variance = logits.mean(0), float(logits.var(0).sum())
        self.cross = varying.T @ (logits - self.logit_mean) / len(logits)  # (columns, classes)
        self.rows = herd(features, targets, exemplars)
        self.stored: np.ndarray | None = np.array(features[self.rows]) if exemplars else None
        self.stored_targets, self.stored_logits = targets[self.rows], logits[self.rows]

    @property
    def covariance(self) -> np.ndarray:
        """(columns, columns), held as one triangle in float32 and in units of its largest entry."""
        full = np.zeros((len(self.columns), len(self.columns)))
        full[np.tri(len(full), dtype=bool)] = self._triangle
        return self._largest * (full + np.tril(full, -1).T)

    @covariance.setter
    def covariance(self, full: np.ndarray) -> None:
        self._largest = float(full.max(initial=0)) or 1.0
        self._triangle = (full[np.tri(len(full), dtype=bool)] / self._largest).astype(np.float32)

    @property
    def nbytes(self) -> int:
        """The size of everything kept, apart from the stored examples' inputs."""
        arrays = (*vars(self).values(), *vars(self.head).values())
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))

    def follow(self, drift: Drift, stored: np.ndarray | None) -> None:
        """Carry the statistics through one phase. `stored` is the stored examples' features after it."""
        columns, matrix, residual = drift.restricted(self.columns)
        covariance = matrix.T @ self.covariance @ matrix + RESIDUAL_SHARE * residual
        self.columns, self.means, self.cross, self.stored = (
            columns,
            drift(self.means),
            matrix.T @ self.cross,
            stored,
        )
        self.covariance = covariance

    def readout(self) -> Readout:
        """A head for the features as they are now."""
        plain = self.columns % 2 == 0
        belief = Belief(
            means=self.means[:, ::2],
            shares=self.shares,
            units=self.columns[plain] // 2,
            covariance=self.covariance[np.ix_(plain, plain)],
            cross=self.cross[plain],
            logit_mean=self.logit_mean,
            logit_variance=self.logit_variance,
        )
        stored = None if self.stored is None else Stored(self.stored, self.stored_targets, self.stored_logits)
        return new_head(self.head, belief, stored)


def advance(memories: Sequence[Memory], current: Current, stored: Sequence[np.ndarray | None]) -> None:
    """Carry every old task through one phase, given the new features of each one's stored examples."""
    pairs = [(memory.stored, now) for memory, now in zip(memories, stored, strict=True)]
    drift = fit_drift(current, [(then, now) for then, now in pairs if then is not None and now is not None])
    for memory, now in zip(memories, stored, strict=True):
        memory.follow(drift, now)
