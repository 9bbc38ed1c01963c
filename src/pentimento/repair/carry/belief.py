"""What is believed about an old task's features now, and how far a readout is from the task's logits at onset."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.linear.readout import Readout


class Examples(NamedTuple):
    """The stored examples: their features now, their targets, and their logits at onset."""

    features: np.ndarray
    targets: np.ndarray
    logits: np.ndarray


class Rows(NamedTuple):
    """A readout of only the units that vary."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Belief:
    """A task's features now, and how they relate to the logits that its head gave at onset."""

    exclusive: bool
    old_head: Readout
    means: np.ndarray  # (groups, all units)
    shares: np.ndarray  # (groups,)
    units: np.ndarray  # those that can vary
    covariance: np.ndarray  # (units, units), within groups
    cross: np.ndarray  # (units, rows): the covariance of features and logits
    logit_mean: np.ndarray
    logit_variance: float
    stored: Examples | None

    @cached_property
    def centre(self) -> np.ndarray:
        """The mean of the varying units."""
        return self.shares @ self.means[:, self.units]

    @cached_property
    def total(self) -> np.ndarray:
        """Their covariance over all groups."""
        centred = self.means[:, self.units] - self.centre
        return self.covariance + centred.T @ (self.shares[:, None] * centred)

    def variance(self, weight: np.ndarray) -> float:
        """The summed variance of the logits that `weight` (rows, units) gives."""
        return max(float(np.vdot(weight @ self.total, weight)), 0.0)

    def telling(self, logits: np.ndarray) -> np.ndarray:
        """The part of (..., rows) that answers depend on."""
        return contrasts(logits) if self.exclusive else logits

    def telling_weight(self, readout: Readout) -> np.ndarray:
        """The part of a readout's weight that answers depend on: (rows, varying units)."""
        return self.telling(readout.weight.T).T[:, self.units]

    def whole(self, rows: Rows) -> Readout:
        """`rows` as a head for all units."""
        weight = np.zeros(self.old_head.weight.shape)
        weight[:, self.units] = rows.weight
        return Readout(weight, rows.bias, self.old_head.classes)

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
