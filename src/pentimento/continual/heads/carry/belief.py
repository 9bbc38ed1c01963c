"""What is believed about an old task's features now, and how far a readout is from the task's logits at onset."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.common.linear import Readout, padded
from pentimento.common.objectives.base import Objective


class Examples(NamedTuple):
    """The stored examples: their features now, their targets, and their logits at onset."""

    features: np.ndarray
    targets: np.ndarray
    logits: np.ndarray


class Rows(NamedTuple):
    """A readout of only the directions that a `Belief` works in."""

    weight: np.ndarray
    bias: np.ndarray


class Unused(NamedTuple):
    """The head's rows for labels that the task lacks; and, as for the others, their logits' covariance and mean."""

    head: Readout
    cross: np.ndarray
    logit_mean: np.ndarray


@dataclass(frozen=True)
class Belief:
    """A task's features now, and how they relate to the logits that its head gave at onset.

    The work is done in the `units` that can vary, or with few examples in a `basis` of their span.
    """

    objective: Objective
    old_head: Readout
    means: np.ndarray  # (groups, all units)
    shares: np.ndarray  # (groups,)
    units: np.ndarray
    basis: np.ndarray | None  # (units, directions)
    covariance: np.ndarray  # (directions, directions), within groups
    cross: np.ndarray  # (directions, rows): the covariance of features and logits
    logit_mean: np.ndarray
    logit_variance: float
    stored: Examples | None
    unused: Unused
    rectified: float  # See `rectified.rectification`.
    discriminant: np.ndarray  # (classes, directions): what sets each class apart from the others.

    def inside(self, rows: np.ndarray) -> np.ndarray:
        """From (..., all units) to (..., directions)."""
        return rows[:, self.units] if self.basis is None else rows[:, self.units] @ self.basis

    def padded(self, covariance: np.ndarray, share: float) -> np.ndarray:
        """`covariance` with `share` of a unit's mean variance added in every direction."""
        return padded(covariance, share, len(self.units))

    @cached_property
    def centre(self) -> np.ndarray:
        """The features' mean."""
        return self.shares @ self.inside(self.means)

    @cached_property
    def total(self) -> np.ndarray:
        """Their covariance over all groups."""
        centred = self.inside(self.means) - self.centre
        return self.covariance + centred.T @ (self.shares[:, None] * centred)

    def variance(self, weight: np.ndarray) -> float:
        """The summed variance of the logits that `weight` (rows, units) gives."""
        return max(float(np.vdot(weight @ self.total, weight)), 0.0)

    def telling(self, logits: np.ndarray) -> np.ndarray:
        """The part of (..., rows) that answers depend on."""
        return contrasts(logits) if self.objective.exclusive else logits

    def telling_weight(self, readout: Readout) -> np.ndarray:
        """The part of a readout's weight that answers depend on: (rows, directions)."""
        return self.inside(self.telling(readout.weight.T).T)

    def whole(self, rows: Rows) -> Readout:
        """`rows` as a head for all units."""
        return Readout(self.outside(rows.weight), rows.bias, self.old_head.classes)

    def outside(self, rows: np.ndarray) -> np.ndarray:
        """From (..., directions) to (..., all units)."""
        whole = np.zeros((len(rows), self.means.shape[1]))
        whole[:, self.units] = rows if self.basis is None else rows @ self.basis.T
        return whole

    def error(self, readout: Readout) -> float:
        """The mean squared distance of a readout's logits from those at onset, as a share of their variance.

        It is the larger of what the statistics predict and what the stored examples show.
        """
        weight = self.telling_weight(readout)
        shift = self.shares @ self.telling(readout.logits(self.means)) - self.logit_mean
        error = self.variance(weight) - 2 * np.vdot(weight.T, self.cross) + self.logit_variance + shift @ shift
        if self.stored is not None:
            missed = self.telling(readout.logits(self.stored.features)) - self.stored.logits
            error = max(error, (missed**2).sum(1).mean())
        return float(error / self.logit_variance)


def contrasts(logits: np.ndarray) -> np.ndarray:
    """(examples, classes) less their mean over classes, which no prediction depends on."""
    return logits - logits.mean(1, keepdims=True)
