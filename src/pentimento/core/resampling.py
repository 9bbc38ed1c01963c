"""Means over targets, with intervals that resample whole documents."""

from typing import NamedTuple

import numpy as np

from pentimento.core.intervals import student_factor

_RESAMPLES = 1000


class Estimate(NamedTuple):
    """A value, its standard error, and how many documents are behind it."""

    value: np.ndarray
    error: np.ndarray
    documents: int

    def interval(self) -> np.ndarray:
        """(..., 2): the ends of the 95% interval."""
        half = student_factor(self.documents - 1) * self.error
        return np.stack([self.value - half, self.value + half], -1)


def ratio(sums: np.ndarray, counts: np.ndarray, documents: np.ndarray, seed: int = 0) -> Estimate:
    """Σ `sums` / Σ `counts`, for `sums` of (quantities, examples). `documents` numbers each example's from 0."""
    top, bottom = np.array([np.bincount(documents, each) for each in sums]), np.bincount(documents, counts)
    count, random = len(bottom), np.random.default_rng(seed)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.std([top @ times / (bottom @ times) for times in draws], axis=0)
        return Estimate(top.sum(1) / bottom.sum(), spread * np.sqrt(count / max(count - 1, 1)), count)


def mean_of(values: np.ndarray) -> Estimate:
    """Of independent values."""
    return Estimate(
        values.mean(keepdims=True), values.std(keepdims=True) / np.sqrt(max(len(values) - 1, 1)), len(values)
    )


def pooled(estimates: list[Estimate]) -> Estimate:
    """The mean over data sets, which count alike."""
    error = np.sqrt(np.sum([each.error**2 for each in estimates], axis=0)) / len(estimates)
    return Estimate(np.mean([each.value for each in estimates], axis=0), error, min(e.documents for e in estimates))
