"""From what is believed about an old task's features now, to its new head."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from pentimento.diagnosis.readout import Readout
from pentimento.repair.drift import resized
from pentimento.repair.exemplars import Stored, contrasts, refine
from pentimento.repair.gaussian import discriminant, padded

# Chosen on one CIFAR run; the manual reports on others.
SHRINKAGE = 0.25
SPREAD = 0.7  # Chained maps overstate how far apart the classes are.
OLD_HEAD_SHARE = 0.15
TEMPERATURE = 0.6
METRIC_PADDING = 5.0
TRUSTED, DISTRUSTED = 0.005, 0.05  # Errors in the old logits, as shares of their variance.


@dataclass(frozen=True)
class Belief:
    """A task's features now, and how they relate to the logits that its head gave at onset."""

    means: np.ndarray  # (classes, all units)
    shares: np.ndarray  # (classes,): each class's share of the examples
    units: np.ndarray  # those that can vary
    covariance: np.ndarray  # (units, units), within classes
    cross: np.ndarray  # (units, classes): the covariance of features and logits
    logit_mean: np.ndarray
    logit_variance: float

    @cached_property
    def centre(self) -> np.ndarray:
        """The mean of the varying units."""
        return self.shares @ self.means[:, self.units]

    @cached_property
    def total(self) -> np.ndarray:
        """Their covariance over all classes."""
        centred = self.means[:, self.units] - self.centre
        return self.covariance + centred.T @ (self.shares[:, None] * centred)

    def variance(self, weight: np.ndarray) -> float:
        """The summed variance of the logits that `weight` (classes, units) gives."""
        return max(float(np.vdot(weight @ self.total, weight)), 0.0)


def new_head(head: Readout, belief: Belief, stored: Stored | None) -> Readout:
    """While the old logits can still be read from the features, the old head, or else that head carried through
    the drift. As that fails, it gives way to one rebuilt from the class statistics.
    """

    def whole(weight: np.ndarray, bias: np.ndarray) -> Readout:
        full = np.zeros(belief.means.shape)
        full[:, belief.units] = weight
        return Readout(full, bias, head.classes)

    kept = Readout(resized(head.weight, belief.means.shape[1]), head.bias, head.classes)
    if not belief.units.size or not belief.logit_variance or _error(kept, belief, stored) <= TRUSTED:
        return kept
    weight = linalg.solve(padded(belief.total, 1e-5), belief.cross, assume_a="sym").T
    bias = belief.logit_mean - weight @ belief.centre
    doubt = np.clip((_error(whole(weight, bias), belief, stored) - TRUSTED) / (DISTRUSTED - TRUSTED), 0, 1)
    if doubt > 0:
        new_weight, new_bias = _rebuilt(kept, belief, stored)
        # With logits of the old size, `doubt` is the rebuilt head's true share.
        share = doubt * np.sqrt(belief.logit_variance / (belief.variance(new_weight) or 1.0))
        weight, bias = (1 - doubt) * weight + share * new_weight, (1 - doubt) * bias + share * new_bias
    return whole(weight, bias)


def _rebuilt(kept: Readout, belief: Belief, stored: Stored | None) -> tuple[np.ndarray, np.ndarray]:
    """Discriminant analysis, plus a little of the old head as far as it is still right; then the stored examples."""
    means = belief.centre + SPREAD * (belief.means[:, belief.units] - belief.centre)
    weight, bias = discriminant(means, padded(belief.covariance, SHRINKAGE))
    old, bias = contrasts(kept.weight.T).T[:, belief.units], bias + np.log(belief.shares)
    if old_variance := belief.variance(old):
        agreement = max(np.vdot(old.T, belief.cross) / np.sqrt(old_variance * belief.logit_variance), 0)
        share = OLD_HEAD_SHARE * agreement * np.sqrt(belief.variance(weight) / old_variance)
        weight, bias = weight + share * old, bias + share * (belief.logit_mean - old @ belief.centre)
    if stored is None:
        return weight, bias
    varying = stored._replace(features=stored.features[:, belief.units].astype(float))
    return refine(TEMPERATURE * weight, TEMPERATURE * bias, varying, padded(belief.covariance, METRIC_PADDING))


def _error(readout: Readout, belief: Belief, stored: Stored | None) -> float:
    """The mean squared distance of a readout's logits from those at onset, as a share of their variance.

    It is the larger of what the statistics predict and what the stored examples show.
    """
    weight = contrasts(readout.weight.T).T[:, belief.units]
    shift = belief.shares @ contrasts(readout.logits(belief.means)) - belief.logit_mean
    error = belief.variance(weight) - 2 * np.vdot(weight.T, belief.cross) + belief.logit_variance + shift @ shift
    if stored is not None:
        error = max(error, ((contrasts(readout.logits(stored.features)) - stored.logits) ** 2).sum(1).mean())
    return float(error / belief.logit_variance)
