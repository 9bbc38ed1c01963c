"""Discriminant analysis assumes that all classes vary alike. After a rectifier, a unit varies more where it is high."""

import numpy as np

from pentimento.common.linear import class_means

_FULLY = 0.5  # Layers after a ReLU have a slope of about this or more.


def rectification(features: np.ndarray, groups: np.ndarray) -> float:
    """From 0 to 1: how steeply the units' standard deviations rise with their means, from group to group."""
    means = class_means(features, groups)
    variances = class_means((features - means[groups]) ** 2, groups)
    usual = np.sqrt(variances.mean(0))
    rise, widening = ((each - each.mean(0))[:, usual > 0] / usual[usual > 0] for each in (means, np.sqrt(variances)))
    return float(np.clip(np.vdot(rise, widening) / (np.vdot(rise, rise) or 1.0) / _FULLY, 0, 1))


def rooted(means: np.ndarray, variances: np.ndarray, share: float) -> np.ndarray:
    """(classes, units) moved `share` of the way to their roots, so that a difference counts less where it is noisy.

    Near zero the root is rounded off, since a carried mean may be a little wrong there, or even negative.
    """
    size = 0.7 * np.sqrt(variances)
    levels = np.logaddexp(0, 4 * np.divide(means, size, out=np.zeros_like(means), where=size > 0)) / 4
    return (1 - share) * means + share * size * (levels + 0.25) ** 0.6 / 0.6


def evened(sizes: np.ndarray, share: float) -> np.ndarray:
    """A factor for each row of a head, which takes `share` of the differences in their `sizes` away."""
    return np.power(sizes / (sizes.mean() or 1.0), -share, out=np.ones(len(sizes)), where=sizes > 0)
