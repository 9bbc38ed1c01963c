"""Means over targets, with intervals that resample whole documents."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pentimento.common.intervals import t_critical_value

# Enough for a standard error that is itself accurate to about 2%.
_N_RESAMPLES = 1000
# The resamples are used in batches, which bounds the memory of their floating-point copies.
_N_BATCHES = 20


class Estimate(NamedTuple):
    """A value, its standard error, and how many documents are behind it."""

    value: np.ndarray
    error: np.ndarray
    documents: int

    def interval(self) -> np.ndarray:
        """Return the two ends of the 95% interval, along a new last axis."""
        half = t_critical_value(self.documents - 1) * self.error
        return np.stack([self.value - half, self.value + half], -1)


def bootstrap_ratio(sums: np.ndarray, counts: np.ndarray, documents: np.ndarray, seed: int = 0) -> Estimate:
    """Estimate Σ `sums` / Σ `counts`, with a standard error from a bootstrap over documents.

    Args:
        sums: The numerators, of shape (n_quantities, n_examples).
        counts: The denominators, of shape (n_examples,).
        documents: Each example's document, numbered from 0.
        seed: For the resamples.
    """
    document_sums = np.array([np.bincount(documents, quantity) for quantity in sums])
    document_counts = np.bincount(documents, counts)
    n_documents = len(document_counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        batches = _bootstrap_weights(n_documents, seed)
        resampled = [document_sums @ weights.T / (weights @ document_counts) for weights in batches]
        std = np.std(np.concatenate(resampled, 1), axis=1)
        bessel_correction = np.sqrt(n_documents / max(n_documents - 1, 1))
        return Estimate(document_sums.sum(1) / document_counts.sum(), std * bessel_correction, n_documents)


@lru_cache(maxsize=4)  # A search asks for the same resamples many times.
def _bootstrap_weights(n_documents: int, seed: int) -> list[np.ndarray]:
    """Draw how often each document is in each resample, in batches of shape (batch_size, n_documents)."""
    rng = np.random.default_rng(seed)
    weights = np.empty((_N_RESAMPLES, n_documents), np.uint8)
    for resample in range(_N_RESAMPLES):
        weights[resample] = np.bincount(rng.integers(n_documents, size=n_documents), minlength=n_documents)
    return np.split(weights, _N_BATCHES)


def independent_mean(values: np.ndarray) -> Estimate:
    """Estimate the mean of independent values."""
    error = values.std(keepdims=True) / np.sqrt(max(len(values) - 1, 1))
    return Estimate(values.mean(keepdims=True), error, len(values))


def pool_estimates(estimates: list[Estimate]) -> Estimate:
    """Average the estimates of several data sets, with equal weights."""
    value = np.mean([estimate.value for estimate in estimates], axis=0)
    error = np.sqrt(np.sum([estimate.error**2 for estimate in estimates], axis=0)) / len(estimates)
    return Estimate(value, error, min(estimate.documents for estimate in estimates))
