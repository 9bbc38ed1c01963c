"""Estimate an old task's present features, and how far a head's logits on them are from those at onset."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.common.linear import Readout, regularise_covariance
from pentimento.common.objectives.base import Objective


class ExemplarData(NamedTuple):
    """The exemplars' present features, their targets, and their logits at onset."""

    features: np.ndarray
    targets: np.ndarray
    logits: np.ndarray


class SubspaceHead(NamedTuple):
    """A head in the subspace of a `FeatureEstimate`: `weight` (rows, directions) and `bias` (rows,)."""

    weight: np.ndarray
    bias: np.ndarray


class UnusedRows(NamedTuple):
    """A head's rows for labels that the task lacks. The other fields are as in `FeatureEstimate`, for those rows."""

    head: Readout
    cross_covariance: np.ndarray
    logit_mean: np.ndarray


@dataclass(frozen=True)
class FeatureEstimate:
    """The estimated moments of a task's present features, and their relation to its head's logits at onset.

    Covariances are kept in a subspace. It is that of the units that can vary or, with few examples, their span.

    Attributes:
        objective: How the task is scored.
        old_head: The head at onset, with only the rows for the task's labels.
        means: The mean features of each group, (groups, all units).
        shares: Each group's share of the examples, (groups,).
        units: The indices of the units that can vary.
        basis: Orthonormal columns that span the subspace, (units, directions). None if it is all of `units`.
        covariance: The covariance within groups, (directions, directions).
        cross_covariance: The covariance of the features with the logits at onset, (directions, rows).
        logit_mean: The mean of those logits, (rows,).
        logit_variance: Their variance, summed over the rows.
        exemplars: The stored examples, if there are any.
        unused: The rows that `old_head` leaves out.
        rectified: From 0 to 1, how much the features behave like those after a ReLU. See `measure_rectification`.
        discriminant: The direction that sets each class apart from the others, (classes, directions).
    """

    objective: Objective
    old_head: Readout
    means: np.ndarray
    shares: np.ndarray
    units: np.ndarray
    basis: np.ndarray | None
    covariance: np.ndarray
    cross_covariance: np.ndarray
    logit_mean: np.ndarray
    logit_variance: float
    exemplars: ExemplarData | None
    unused: UnusedRows
    rectified: float
    discriminant: np.ndarray

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean over all groups, (directions,)."""
        return self.shares @ self.to_subspace(self.means)

    @cached_property
    def total_covariance(self) -> np.ndarray:
        """The covariance within and between groups, (directions, directions)."""
        centred_means = self.to_subspace(self.means) - self.mean
        between_groups = centred_means.T @ (self.shares[:, None] * centred_means)
        return self.covariance + between_groups

    def to_subspace(self, rows: np.ndarray) -> np.ndarray:
        """Project (n, all units) to (n, directions)."""
        rows = rows[:, self.units]
        return rows if self.basis is None else rows @ self.basis

    def from_subspace(self, rows: np.ndarray) -> np.ndarray:
        """Embed (n, directions) in (n, all units)."""
        embedded = np.zeros((len(rows), self.means.shape[1]))
        embedded[:, self.units] = rows if self.basis is None else rows @ self.basis.T
        return embedded

    def to_readout(self, head: SubspaceHead) -> Readout:
        """Turn a head in the subspace into one that reads all units."""
        return Readout(self.from_subspace(head.weight), head.bias, self.old_head.classes)

    def regularize(self, covariance: np.ndarray, shrinkage: float) -> np.ndarray:
        """Add `shrinkage` times a unit's mean variance to `covariance`, in every direction."""
        return regularise_covariance(covariance, shrinkage, len(self.units))

    def normalize_logits(self, logits: np.ndarray) -> np.ndarray:
        """Keep the part of `logits` (n, rows) that predictions depend on."""
        return center_logits(logits) if self.objective.exclusive else logits

    def project_weight(self, readout: Readout) -> np.ndarray:
        """Return the part of a readout's weight that predictions depend on, (rows, directions)."""
        return self.to_subspace(self.normalize_logits(readout.weight.T).T)

    def compute_logit_variance(self, weight: np.ndarray) -> float:
        """Sum the variances of the logits that `weight` (rows, directions) gives."""
        return max(float(np.vdot(weight @ self.total_covariance, weight)), 0.0)

    def compute_logit_error(self, readout: Readout) -> float:
        """Compute the mean squared distance of a readout's logits from those at onset, as a share of their variance.

        It is the larger of what the moments predict and what the exemplars show.
        """
        weight = self.project_weight(readout)
        mean_error = self.shares @ self.normalize_logits(readout.logits(self.means)) - self.logit_mean
        covariance = np.vdot(weight.T, self.cross_covariance)
        error = self.compute_logit_variance(weight) - 2 * covariance + self.logit_variance + mean_error @ mean_error
        if self.exemplars is not None:
            residuals = self.normalize_logits(readout.logits(self.exemplars.features)) - self.exemplars.logits
            error = max(error, (residuals**2).sum(1).mean())
        return float(error / self.logit_variance)


def center_logits(logits: np.ndarray) -> np.ndarray:
    """Subtract from `logits` (examples, classes) their mean over classes, which no prediction depends on."""
    return logits - logits.mean(1, keepdims=True)
