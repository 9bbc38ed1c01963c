"""Student's interval for a mean. NaN stands for a missing value, and fewer than two values give NaN."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def mean_of(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean of the defined values along `axis`; NaN if there are none."""
    count = (~np.isnan(values)).sum(axis)
    return np.nansum(values, axis) / np.where(count, count, np.nan)


def standard_error(sample: np.ndarray) -> np.ndarray:
    """The standard error of the mean along the first axis."""
    return np.sqrt(mean_of((sample - mean_of(sample, 0)) ** 2, 0) / _freedom(sample))


def student_factor(freedom: ArrayLike, miss: float = 0.05) -> np.ndarray:
    """How many standard errors either side of an estimate miss the truth with probability `miss`."""
    return stats.t.ppf(1 - miss / 2, freedom)


def half_width(sample: np.ndarray, miss: float = 0.05) -> np.ndarray:
    """Half the width of the interval for the mean along the first axis."""
    return student_factor(_freedom(sample), miss) * standard_error(sample)


def interval(values: ArrayLike) -> tuple[float, float, float]:
    """The mean of all `values`, and the two ends of its 95% interval. One undefined value leaves all undefined."""
    sample = np.asarray(values, float).ravel()
    mean, half = float(sample.mean()), float(half_width(sample))
    return mean, mean - half, mean + half


def _freedom(sample: np.ndarray) -> np.ndarray:
    count = (~np.isnan(sample)).sum(0)
    return np.where(count > 1, count - 1, np.nan)
