"""Ridge regression, with each output's penalty chosen by exact leave-one-out error."""

import numpy as np

from pentimento.common.linear.features import PreparedFeatures
from pentimento.common.linear.readout import Probe
from pentimento.common.linear.search import STRENGTHS

RIDGE_STRENGTHS = np.concatenate([[1e4, 1e2, 1e1], STRENGTHS])
"""They reach further up than a classifier's, since fitting noise costs a regression even where nothing can be won."""


def fit_ridge(prepared: PreparedFeatures, targets: np.ndarray, strength: float | None = None) -> Probe:
    """Minimise mean squared error + strength · ‖w‖² for each column of `targets` (n_examples, n_outputs).

    The features are scaled to a total variance of one, and the bias is not penalised. The probe's `strength` is the
    median over outputs.
    """
    n_outputs = targets.shape[1]
    outputs = np.arange(n_outputs)
    target_mean = targets.mean(0)
    if not prepared.varying_columns.size:
        return Probe(np.zeros((n_outputs, prepared.n_features)), target_mean, outputs)

    # In the basis of the features' SVD, ridge regression shrinks each component on its own.
    axes = prepared.scale * prepared.principal_axes()
    left_vectors = prepared.centred @ axes  # (n_examples, n_components)
    singular_values = np.sqrt(np.einsum("ij,ij->j", left_vectors, left_vectors))
    left_vectors /= singular_values
    variances = singular_values**2 / prepared.n_examples
    centred_targets = targets - target_mean
    if strength is None:
        strengths = _select_strengths(left_vectors, variances, centred_targets)
    else:
        strengths = np.full(n_outputs, strength)

    least_squares = (centred_targets.T @ left_vectors) / singular_values  # (n_outputs, n_components)
    solution = least_squares * variances / (variances + strengths[:, None])
    weight, bias = prepared.to_original_features(solution @ axes.T, target_mean)
    return Probe(weight, bias, outputs, float(np.median(strengths)))


def _select_strengths(left_vectors: np.ndarray, variances: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Select each output's penalty by leave-one-out error, which is the residual over one minus the leverage.

    Both are computed as their value without a penalty plus what the penalty adds, which stays precise where the fit
    nearly interpolates.
    """
    n_examples, n_components = left_vectors.shape
    projections = left_vectors.T @ targets  # (n_components, n_outputs)
    leverages = left_vectors**2  # (n_examples, n_components)
    unpenalised_residuals = targets - left_vectors @ projections
    unpenalised_denominators = (1 - 1 / n_examples - leverages.sum(1)).clip(min=0)
    if n_components >= n_examples - 1:  # The features span all examples, so these two are only rounding error.
        unpenalised_residuals[:] = 0
        unpenalised_denominators[:] = 0

    errors = []
    for strength in RIDGE_STRENGTHS:
        shrinkage = strength / (variances + strength)
        residuals = unpenalised_residuals + left_vectors @ (shrinkage[:, None] * projections)
        denominators = unpenalised_denominators + leverages @ shrinkage
        errors.append(np.mean((residuals / denominators[:, None]) ** 2, axis=0))
    return RIDGE_STRENGTHS[np.argmin(errors, axis=0)]
