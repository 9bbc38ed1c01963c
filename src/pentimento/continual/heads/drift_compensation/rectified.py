"""Adapt discriminant analysis to features that come after a ReLU.

It assumes that all classes vary alike. But after a rectifier, a unit varies more in the classes where it is high.
"""

import numpy as np

from pentimento.common.linear import class_means

# After a ReLU, a unit's standard deviation rises with its mean by about this slope or more.
_RELU_SLOPE = 0.5


def measure_rectification(features: np.ndarray, groups: np.ndarray) -> float:
    """Measure, from 0 to 1, how steeply the units' standard deviations rise with their means from group to group."""
    means = class_means(features, groups)
    variances = class_means((features - means[groups]) ** 2, groups)
    stds = np.sqrt(variances)
    typical_std = np.sqrt(variances.mean(0))
    varies = typical_std > 0
    mean_deviations = (means - means.mean(0))[:, varies] / typical_std[varies]
    std_deviations = (stds - stds.mean(0))[:, varies] / typical_std[varies]
    slope = np.vdot(mean_deviations, std_deviations) / (np.vdot(mean_deviations, mean_deviations) or 1.0)
    return float(np.clip(slope / _RELU_SLOPE, 0, 1))


def stabilize_variance(means: np.ndarray, variances: np.ndarray, share: float) -> np.ndarray:
    """Move `means` (classes, units) `share` of the way to a root, so that a difference counts less where it is noisy.

    A softplus rounds the root off near zero, since an estimated mean may be a little wrong there, or even negative.
    """
    scale = 0.7 * np.sqrt(variances)
    standardized = np.divide(means, scale, out=np.zeros_like(means), where=scale > 0)
    softplus = np.logaddexp(0, 4 * standardized) / 4
    return (1 - share) * means + share * scale * (softplus + 0.25) ** 0.6 / 0.6


def compute_equalizing_factors(sizes: np.ndarray, share: float) -> np.ndarray:
    """Compute a factor for each row of a head, which removes `share` of the differences in their `sizes`."""
    return np.power(sizes / (sizes.mean() or 1.0), -share, out=np.ones(len(sizes)), where=sizes > 0)
