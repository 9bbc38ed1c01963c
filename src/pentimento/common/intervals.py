"""Student's interval for a mean. NaN stands for a missing value, and fewer than two values give NaN."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit  # Importing scipy.stats would add a third of a second to every command.


def nanmean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Average the values that are not NaN along `axis`. If there are none, return NaN without a warning."""
    count = (~np.isnan(values)).sum(axis)
    return np.nansum(values, axis) / np.where(count, count, np.nan)


def standard_error(sample: np.ndarray) -> np.ndarray:
    """Compute the standard error of the mean along the first axis."""
    variance = nanmean((sample - nanmean(sample, 0)) ** 2, 0)
    return np.sqrt(variance / _degrees_of_freedom(sample))


def t_critical_value(freedom: ArrayLike, miss: float = 0.05) -> np.ndarray:
    """Return the two-sided critical value of Student's t, for these degrees of `freedom` at significance `miss`."""
    return stdtrit(freedom, 1 - miss / 2)


def half_width(sample: np.ndarray, miss: float = 0.05) -> np.ndarray:
    """Compute half the width of the confidence interval for the mean along the first axis."""
    return t_critical_value(_degrees_of_freedom(sample), miss) * standard_error(sample)


def interval(values: ArrayLike) -> tuple[float, float, float]:
    """Return the mean of all `values`, and the two ends of its 95% interval. One NaN makes all three NaN."""
    sample = np.asarray(values, float).ravel()
    mean = float(sample.mean())
    margin = float(half_width(sample))
    return mean, mean - margin, mean + margin


def _degrees_of_freedom(sample: np.ndarray) -> np.ndarray:
    count = (~np.isnan(sample)).sum(0)
    return np.where(count > 1, count - 1, np.nan)
