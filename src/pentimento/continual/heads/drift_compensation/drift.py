"""Fit how the features moved in one phase: an affine map, and the covariance of what it leaves unexplained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pentimento.common.linear import (
    PreparedFeatures,
    class_means,
    class_statistics,
    compute_damping_factors,
    find_varying_columns,
    fit_lda,
    regularise_covariance,
    resize_columns,
)
from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.covariance import Covariance
from pentimento.continual.heads.method import CurrentData, FeaturePair, stack_feature_pairs

# Wider layers get no square-root features, which would double the side of every covariance.
MAX_EXPANDED_UNITS = 1024


@dataclass(frozen=True)
class Drift:
    """An affine map of expanded features: after ≈ (before − before_mean) · A + after_mean.

    Its error has the covariance `residual`.

    A is `gain` × the identity, plus the product of `factors` from the columns `sources` to the columns `targets`.
    The other columns never varied, so nothing more is known of them.
    """

    before_mean: np.ndarray
    after_mean: np.ndarray
    gain: float
    sources: np.ndarray
    targets: np.ndarray
    factors: list[np.ndarray]
    residual: Covariance
    explained: float = 1.0  # The share of the variance after the phase that is not in the residual.

    def get_output_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return the columns that may vary after the phase, if only `columns` varied before it."""
        surviving = columns[columns < len(self.after_mean)]
        return np.union1d(surviving, self.targets)

    def apply_linear_part(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Compute `rows` · A. The rows have the given `columns`, and the result has those of `get_output_columns`."""
        if np.array_equal(columns, self.sources) and np.array_equal(columns, self.targets):
            return self.gain * rows + reduce(np.matmul, self.factors, rows)
        output_columns = self.get_output_columns(columns)

        _, in_rows, in_sources = np.intersect1d(columns, self.sources, return_indices=True)
        change = rows.take(in_rows, axis=1) @ self.factors[0][in_sources]
        change = reduce(np.matmul, self.factors[1:], change)

        survives = columns < len(self.after_mean)  # The layer may have lost units at its end.
        identity_part = scatter_columns(self.gain * rows.compress(survives, axis=1), columns[survives], output_columns)
        return identity_part + scatter_columns(change, self.targets, output_columns)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Predict where `features` (examples, columns) are after the phase."""
        centred = features - self.before_mean
        moved = self.gain * resize_columns(centred, len(self.after_mean)) + self.after_mean
        moved[:, self.targets] += reduce(np.matmul, self.factors, centred[:, self.sources])
        return moved


def scatter_columns(rows: np.ndarray, columns: np.ndarray, all_columns: np.ndarray) -> np.ndarray:
    """Place `rows`, which have some sorted `columns`, in an array that has `all_columns` and is otherwise zero."""
    if len(columns) == len(all_columns):
        return rows
    scattered = np.zeros((len(rows), len(all_columns)))
    scattered[:, all_columns.searchsorted(columns)] = rows
    return scattered


def expand_features(features: np.ndarray, scale: float) -> np.ndarray:
    """Follow each unit by its square root, scaled to grow in proportion with the example: (examples, 2 × units).

    With the square roots, an affine map can follow some of what a ReLU does. Wide layers get zeros in their place,
    which cost nothing.
    """
    expanded = np.zeros((len(features), 2 * features.shape[1]), np.result_type(features, np.float32))
    expanded[:, ::2] = features
    if features.shape[1] <= MAX_EXPANDED_UNITS:
        rms = np.sqrt(np.mean(np.square(features, dtype=float), axis=1, keepdims=True))
        expanded[:, 1::2] = scale * np.sqrt(features.clip(min=0) * rms)
    return expanded


def is_original_column(columns: np.ndarray) -> np.ndarray:
    """Tell which columns of expanded features are the units themselves, and not their square roots."""
    return columns % 2 == 0


def fit_drift(current: CurrentData, exemplar_pairs: Sequence[FeaturePair], config: CompensationConfig) -> Drift:
    """Fit a phase's drift by weighted ridge regression, on the current data and the exemplars.

    The map is shrunk towards the best multiple of the identity. Generalised cross-validation picks the penalty, by the
    error in the original features. Drift that is exactly affine is therefore followed exactly.
    """
    weights = _compute_example_weights(current, exemplar_pairs, config)
    pair = stack_feature_pairs(current, exemplar_pairs)
    before = expand_features(pair.before, config.sqrt_feature_scale)
    after = expand_features(pair.after, config.sqrt_feature_scale)
    n_current = len(current.before)
    groups = current.groups

    source_columns = np.flatnonzero(find_varying_columns(before))
    # A column that has stopped varying stays a target, so that the map sends it to its constant.
    surviving_columns = source_columns[source_columns < after.shape[1]]
    target_columns = np.union1d(np.flatnonzero(find_varying_columns(after)), surviving_columns)
    drift = _fit_affine_map(
        _weight_features(before, source_columns, weights, groups, config.between_class_share),
        _weight_features(after, target_columns, weights, groups, config.between_class_share),
        n_current,
        config,
    )

    shift = _compute_median_shift(drift, before[:n_current], after[:n_current], weights[:n_current], groups)
    return replace(drift, after_mean=drift.after_mean + config.median_shift * shift)


def _compute_example_weights(
    current: CurrentData, exemplar_pairs: Sequence[FeaturePair], config: CompensationConfig
) -> np.ndarray:
    """Weigh the current examples and then the exemplars. The weights sum to one."""
    parts = [_weigh_current_examples(current, config.confidence_penalty)]
    for pair in exemplar_pairs:
        # An exemplar is of the very task whose drift is wanted, so it counts for more than a current example.
        n_exemplars = len(pair.before)
        extra_weight = config.exemplar_weight * len(current.before) / np.sqrt(max(n_exemplars, 50))
        parts.append(np.full(n_exemplars, 1 + extra_weight))
    weights = np.concatenate(parts)
    return weights / weights.sum()


def _weigh_current_examples(current: CurrentData, confidence_penalty: float) -> np.ndarray:
    """Give less weight to the examples that show their own class most strongly. The mean weight is about one.

    Training amplifies exactly those, and a map that followed them would exaggerate what happens to old classes.
    """
    groups = current.groups
    if not groups.any():
        return np.ones(len(groups))
    cloud = PreparedFeatures(current.after)
    if not cloud.varying_columns.size:
        return np.ones(len(groups))

    features = cloud.coordinates() if cloud.is_wide else cloud.centred
    means, covariance = class_statistics(features, groups)
    class_directions = fit_lda(means, regularise_covariance(covariance, 1.0, len(cloud.varying_columns)))[0]
    evidence = (features * class_directions[groups]).sum(1)
    return 2 * expit(-confidence_penalty * (evidence - evidence.mean()) / (evidence.std() or 1.0))


class _WeightedFeatures(NamedTuple):
    """Expanded features, prepared for weighted least squares."""

    mean: np.ndarray  # (all columns,): the weighted mean
    columns: np.ndarray  # the columns that take part in the regression
    values: np.ndarray  # (examples, columns): centred, and multiplied by the square root of each example's weight


def _weight_features(
    features: np.ndarray, columns: np.ndarray, weights: np.ndarray, groups: np.ndarray, between_class_share: float
) -> _WeightedFeatures:
    """Centre and weigh some `columns`, and keep only a share of the variance between the current classes.

    The current examples come first in `features`, and `groups` has their classes.
    """
    mean = weights @ features
    values = features.take(columns, axis=1) - mean[columns]

    n_current = len(groups)
    current_weights = weights[:n_current]
    group_means = class_means(current_weights[:, None] * values[:n_current], groups)
    group_means = group_means / class_means(current_weights[:, None], groups)
    group_means -= np.bincount(groups, current_weights) @ group_means / current_weights.sum()
    values[:n_current] -= (1 - np.sqrt(between_class_share)) * group_means[groups]
    return _WeightedFeatures(mean, columns, np.sqrt(weights)[:, None] * values)


def _fit_affine_map(
    before: _WeightedFeatures, after: _WeightedFeatures, n_current: int, config: CompensationConfig
) -> Drift:
    if not before.values.any():  # Nothing varied before the phase, so the map can only be a shift.
        zero_map = np.zeros((len(before.columns), len(after.columns)))
        residual = Covariance.from_rows(after.values)
        return Drift(before.mean, after.mean, 1.0, before.columns, after.columns, [zero_map], residual)

    scales = _compute_column_scales(before, after)
    before = before._replace(values=before.values * scales[before.columns])
    after = after._replace(values=after.values * scales[after.columns])
    gain, y = _subtract_scaled_identity(before, after)

    x = before.values
    source_columns = before.columns
    if n_current < max(config.min_examples_to_expand, 2.5 * len(source_columns)):
        is_original = is_original_column(source_columns)
        x = x[:, is_original]
        source_columns = source_columns[is_original]
    solve_ridge = _solve_primal_ridge if len(x) > len(source_columns) else _solve_dual_ridge
    factors, residual = solve_ridge(x, y, is_original_column(after.columns))
    total_variance = float(np.vdot(after.values, after.values))
    explained = max(1 - residual.trace / (total_variance or np.inf), 0.0)

    # Undo the columns' scales.
    factors[0] *= scales[source_columns, None]
    factors[-1] /= scales[after.columns]
    residual = residual.transform(lambda rows: rows / scales[after.columns])
    return Drift(before.mean, after.mean, gain, source_columns, after.columns, factors, residual, explained)


def _compute_median_shift(
    drift: Drift, before: np.ndarray, after: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Compute how the error of the median class differs from that of the mean example, on the current data.

    Training raises a few units for each class that it teaches, and for no old class. So the typical class shows the old
    classes' shift better than the mean of all does.
    """
    weights_in_group = weights[:, None] / class_means(weights[:, None], groups)[groups]
    means_before = class_means(weights_in_group * before, groups)
    means_after = class_means(weights_in_group * after, groups)
    errors = means_after - drift(means_before)  # (groups, columns)
    return weights.sum() * np.median(errors, axis=0) - np.bincount(groups, weights) @ errors


def _compute_column_scales(before: _WeightedFeatures, after: _WeightedFeatures) -> np.ndarray:
    """Scale down the columns that are far larger than the rest, which would otherwise decide the penalty alone."""
    scales = np.ones(max(len(before.mean), len(after.mean)))
    for features in (before, after):
        norms = np.sqrt(np.einsum("ij,ij->j", features.values, features.values))
        is_original = is_original_column(features.columns)
        for mask in (is_original, ~is_original):
            columns = features.columns[mask]
            scales[columns] = np.minimum(scales[columns], compute_damping_factors(norms[mask]))
    return scales


def _subtract_scaled_identity(before: _WeightedFeatures, after: _WeightedFeatures) -> tuple[float, np.ndarray]:
    """Fit a multiple of the identity. Return that multiple, and what it leaves unexplained of the values after."""
    _, in_before, in_after = np.intersect1d(before.columns, after.columns, return_indices=True)
    remainder = np.zeros_like(after.values)
    remainder[:, in_after] = before.values[:, in_before]
    gain = float(np.vdot(remainder, after.values) / np.vdot(before.values, before.values))
    # In place, because the array can be large.
    remainder *= -gain
    remainder += after.values
    return gain, remainder


def _solve_primal_ridge(x: np.ndarray, y: np.ndarray, scored: np.ndarray) -> tuple[list[np.ndarray], Covariance]:
    """Regress `y` on `x`, with the penalty that is best for the columns of `y` in the mask `scored`.

    Returns:
        The factors whose product is the map, and the covariance of its error on new examples.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x)
    eigenvalues = eigenvalues.clip(min=0)
    cross_covariance = eigenvectors.T @ (x.T @ y)
    total = y.T @ y
    signal = (cross_covariance[:, scored] ** 2).sum(1)
    penalty, residual_freedom = _select_penalty(eigenvalues, signal, np.diag(total)[scored].sum(), x.shape)

    solution = cross_covariance / (eigenvalues + penalty)[:, None]
    explained = solution.T @ (solution * (eigenvalues + 2 * penalty)[:, None])
    return [eigenvectors @ solution], Covariance((total - explained) / residual_freedom**2)


def _solve_dual_ridge(x: np.ndarray, y: np.ndarray, scored: np.ndarray) -> tuple[list[np.ndarray], Covariance]:
    """Solve the problem of `_solve_primal_ridge` in the span of the examples, where they are fewer than the columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(x @ x.T)
    eigenvalues = eigenvalues.clip(min=0)
    projected_y = eigenvectors.T @ y
    squares = (projected_y[:, scored] ** 2).sum(1)
    penalty, residual_freedom = _select_penalty(eigenvalues, eigenvalues * squares, squares.sum(), x.shape)

    solution = projected_y / (eigenvalues + penalty)[:, None]
    return [x.T @ eigenvectors, solution], Covariance.from_rows(penalty / residual_freedom * solution)


def _select_penalty(
    eigenvalues: np.ndarray, signal: np.ndarray, total: float, shape: tuple[int, ...]
) -> tuple[float, float]:
    """Select a ridge penalty by generalised cross-validation.

    Args:
        eigenvalues: The variance along each principal axis of the inputs.
        signal: Each axis's squared covariance with the targets.
        total: The targets' total variance.
        shape: That of the inputs, (examples, columns).

    Returns:
        The penalty, and the share of the examples' degrees of freedom that its fit leaves. Dividing by the square of
        that share turns training error into test error.
    """
    n_examples, n_columns = shape
    penalties = eigenvalues.sum() / n_columns * np.logspace(-7, 2, 37)[:, None]
    explained = (signal * (eigenvalues + 2 * penalties) / (eigenvalues + penalties) ** 2).sum(1)
    n_parameters = (eigenvalues / (eigenvalues + penalties)).sum(1) + 1
    residual_freedom = (1 - n_parameters / n_examples).clip(min=1e-3)
    errors = (total - explained) / residual_freedom**2
    # The estimate misleads where the fit nearly interpolates.
    is_reliable = residual_freedom >= min(0.25, residual_freedom[-1])
    best = np.argmin(np.where(is_reliable, errors, np.inf))
    return float(penalties[best, 0]), float(residual_freedom[best])
