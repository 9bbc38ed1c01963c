"""A task is a blend of paired examples: α (x¹, y¹) + (1 − α) (x², y²), eq. 2 of Lee et al."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pentimento.theory.mixing.network import Examples

_VARIANCE_FLOOR = 1e-5  # As in the code of Lee et al.


class Task(NamedTuple):
    """A task's examples. `validation` is empty without early stopping."""

    train: Examples
    validation: Examples
    test: Examples


def blend(pairs: Mapping[str, np.ndarray], alpha: float, *, n_validation: int, whiten: bool) -> Task:
    """Make the task at `alpha`. The first `n_validation` training pairs are kept for validation."""
    blended = {name: alpha * first + (1 - alpha) * second for name, (first, second) in pairs.items()}
    x_train = blended["x_train"]
    y_train = blended["y_train"]
    x_test = blended["x_test"]
    if whiten:
        whitening = _fit_whitening(x_train[n_validation:])
        x_train = x_train @ whitening
        x_test = x_test @ whitening
    return Task(
        train=Examples(x_train[n_validation:], y_train[n_validation:]),
        validation=Examples(x_train[:n_validation], y_train[:n_validation]),
        test=Examples(x_test, blended["y_test"]),
    )


def _fit_whitening(x: np.ndarray) -> np.ndarray:
    """Find the (d, d) matrix that takes inputs to their principal components, each scaled to unit variance.

    Components are in order of variance. Each has its largest entry positive, since a sign left to LAPACK
    would change how the two tasks are related from one machine to the next.
    """
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(x, rowvar=False, bias=True)))
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(axes))])
    return (axes * signs / np.sqrt(variances.clip(min=0) + _VARIANCE_FLOOR)).astype(np.float32)
