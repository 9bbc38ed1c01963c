"""Means over targets, with intervals that resample whole documents."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pentimento.common.intervals import student_factor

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
    count = len(bottom)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.std(np.concatenate([top @ times.T / (times @ bottom) for times in _draws(count, seed)], 1), axis=1)
        return Estimate(top.sum(1) / bottom.sum(), spread * np.sqrt(count / max(count - 1, 1)), count)


@lru_cache(maxsize=4)
def _draws(count: int, seed: int) -> list[np.ndarray]:
    """How often each document is in each resample, in blocks. A search asks for the same ones many times."""
    random = np.random.default_rng(seed)
    times = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.split(np.array([each.astype(np.uint8) for each in times]), 20)


def independent_mean(values: np.ndarray) -> Estimate:
    """Of independent values."""
    return Estimate(
        values.mean(keepdims=True), values.std(keepdims=True) / np.sqrt(max(len(values) - 1, 1)), len(values)
    )


def pooled(estimates: list[Estimate]) -> Estimate:
    """The mean over data sets, which count alike."""
    error = np.sqrt(np.sum([each.error**2 for each in estimates], axis=0)) / len(estimates)
    return Estimate(np.mean([each.value for each in estimates], axis=0), error, min(e.documents for e in estimates))
