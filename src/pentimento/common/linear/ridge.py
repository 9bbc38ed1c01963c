"""Ridge regression, with each output's penalty chosen by exact leave-one-out error."""

import numpy as np

from pentimento.common.linear.cloud import Cloud
from pentimento.common.linear.readout import Probe
from pentimento.common.linear.search import STRENGTHS

RIDGE_STRENGTHS = np.concatenate([[1e4, 1e2, 1e1], STRENGTHS])
"""They reach further up than a classifier's, since fitting noise costs a regression even where nothing can be won."""


def fit_ridge(cloud: Cloud, targets: np.ndarray, strength: float | None = None) -> Probe:
    """Minimise mean squared error + strength · ‖w‖² for each column of `targets` (examples, outputs).

    The features are scaled to a total variance of one, and the bias is free. The probe's `strength` is the
    median over outputs.
    """
    mean, rows = targets.mean(0), np.arange(targets.shape[1])
    if not cloud.alive.size:
        return Probe(np.zeros((len(rows), cloud.units)), mean, rows)
    axes = cloud.scale * cloud.principal_axes()
    left = cloud.centred @ axes  # (examples, axes)
    lengths = np.sqrt(np.einsum("ij,ij->j", left, left))
    left /= lengths
    variance, centred = lengths**2 / cloud.examples, targets - mean
    strengths = _best_strengths(left, variance, centred) if strength is None else np.full(len(rows), strength)
    solution = (centred.T @ left) / lengths * variance / (variance + strengths[:, None])
    return Probe(*cloud.in_units(solution @ axes.T, mean), rows, float(np.median(strengths)))


def _best_strengths(left: np.ndarray, variance: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """An example's error when it is left out is its residual over one minus its leverage.

    Both are summed from what each penalty gives up, which stays precise where the fit nearly interpolates.
    """
    along, squares = left.T @ targets, left**2
    outside, slack = targets - left @ along, (1 - 1 / len(left) - squares.sum(1)).clip(min=0)
    if left.shape[1] >= len(left) - 1:  # The features span all examples, so these two are only rounding.
        outside[:], slack[:] = 0, 0
    errors = []
    for strength in RIDGE_STRENGTHS:
        given_up = strength / (variance + strength)
        residual = outside + left @ (given_up[:, None] * along)
        errors.append(np.mean((residual / (slack + squares @ given_up)[:, None]) ** 2, axis=0))
    return RIDGE_STRENGTHS[np.argmin(errors, axis=0)]
