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


def blend(pairs: Mapping[str, np.ndarray], alpha: float, *, held_out: int, whiten: bool) -> Task:
    """The task at `alpha`. The first `held_out` training pairs are kept for validation."""
    x, y, x_test, y_test = (
        alpha * pairs[name][0] + (1 - alpha) * pairs[name][1] for name in ("x_train", "y_train", "x_test", "y_test")
    )
    if whiten:
        matrix = whitening(x[held_out:])
        x, x_test = x @ matrix, x_test @ matrix
    return Task(Examples(x[held_out:], y[held_out:]), Examples(x[:held_out], y[:held_out]), Examples(x_test, y_test))


def whitening(x: np.ndarray) -> np.ndarray:
    """The (d, d) matrix that takes inputs to their principal components, each scaled to unit variance.

    Components are in order of variance. Each has its largest entry positive, since a sign left to LAPACK
    would change how the two tasks are related from one machine to the next.
    """
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(x, rowvar=False, bias=True)))
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(axes))])
    return (axes * signs / np.sqrt(variances.clip(min=0) + _VARIANCE_FLOOR)).astype(np.float32)
