"""Fit a phase's drift by weighted ridge regression, on the current data and the exemplars."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import expit

from pentimento.common.linear import (
    PreparedFeatures,
    class_statistics,
    compute_damping_factors,
    fit_lda,
    regularise_covariance,
)
from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.covariance import Covariance
from pentimento.continual.heads.drift_compensation.drift import Drift, expand_features, is_original_column
from pentimento.continual.heads.drift_compensation.weighted import CurrentFeatures, WeightedFeatures
from pentimento.continual.heads.method import CurrentData, FeaturePair

# The gain of the identity, the factors whose product is the rest of the map, and the covariance of its error.
_Solution = tuple[float, list[np.ndarray], Covariance]


class DriftFitter:
    """Fit one phase's drift, with any set of exemplars. The work on the current data is shared by all fits.

    The map is shrunk towards the best multiple of the identity. Generalised cross-validation picks the penalty, by the
    error in the original features. Drift that is exactly affine is therefore followed exactly.
    """

    def __init__(self, current: CurrentData, config: CompensationConfig) -> None:
        self._config = config
        self._groups = current.groups
        self._weights = _weigh_current_examples(current, config.confidence_penalty)
        self._before = self._prepare_current(current.before)
        self._after = self._prepare_current(current.after)

    def fit(self, exemplar_pairs: Sequence[FeaturePair]) -> Drift:
        """Fit the drift. `exemplar_pairs` has an entry for each task with exemplars."""
        weights = self._weigh_exemplars(exemplar_pairs)
        exemplars_before = self._expand_exemplars([pair.before for pair in exemplar_pairs], self._before)
        exemplars_after = self._expand_exemplars([pair.after for pair in exemplar_pairs], self._after)

        source_columns = _find_varying_columns(self._before, exemplars_before)
        # A column that has stopped varying stays a target, so that the map sends it to its constant.
        surviving_columns = source_columns[source_columns < len(self._after.mean)]
        target_columns = np.union1d(_find_varying_columns(self._after, exemplars_after), surviving_columns)

        before = WeightedFeatures(self._before, exemplars_before, weights, source_columns)
        after = WeightedFeatures(self._after, exemplars_after, weights, target_columns)
        drift = self._fit_affine_map(before, after)
        shift = self._compute_median_shift(drift, before.total_weight)
        return replace(drift, after_mean=drift.after_mean + self._config.median_shift * shift)

    def _prepare_current(self, features: np.ndarray) -> CurrentFeatures:
        expanded = expand_features(features, self._config.sqrt_feature_scale)
        return CurrentFeatures(expanded, self._weights, self._groups, self._config.between_class_share)

    def _expand_exemplars(self, by_task: Sequence[np.ndarray], current: CurrentFeatures) -> np.ndarray:
        if not by_task:
            return np.zeros((0, len(current.mean)))
        return expand_features(np.concatenate(by_task), self._config.sqrt_feature_scale)

    def _weigh_exemplars(self, exemplar_pairs: Sequence[FeaturePair]) -> np.ndarray:
        """Give exemplars more weight than current examples, since they are of the very tasks whose drift is wanted."""
        counts = np.array([len(pair.before) for pair in exemplar_pairs], int)
        extra_weights = self._config.exemplar_weight * len(self._weights) / np.sqrt(counts.clip(min=50))
        return np.repeat(1 + extra_weights, counts)

    @cached_property
    def _current_product(self) -> np.ndarray:
        return self._before.values.T @ self._after.values

    def _fit_affine_map(self, before: WeightedFeatures, after: WeightedFeatures) -> Drift:
        if not before.variances.any():  # Nothing varied before the phase, so the map can only be a shift.
            zero_map = np.zeros((len(before.columns), len(after.columns)))
            residual = Covariance.from_rows(after.build_rows())
            return Drift(before.mean, after.mean, 1.0, before.columns, after.columns, [zero_map], residual)

        is_source = np.ones(len(before.columns), bool)
        if len(self._weights) < max(self._config.min_examples_to_expand, 2.5 * len(before.columns)):
            is_source = is_original_column(before.columns)
        source_columns = before.columns[is_source]

        scales = _compute_column_scales(before, after)
        if _has_more_examples_than_sources(before, is_source):
            product = before.multiply(after, self._current_product)
            gain, factors, residual = _fit_from_products(before, after, product, scales, is_source)
        else:
            gain, factors, residual = _fit_from_rows(before, after, scales, is_source)
        target_scales = scales[after.columns]
        total_variance = float(after.variances @ target_scales**2)
        explained = max(1 - residual.trace / (total_variance or np.inf), 0.0)

        # Undo the columns' scales.
        factors[0] *= scales[source_columns, None]
        factors[-1] /= target_scales
        residual = residual.transform(lambda rows: rows / target_scales)
        return Drift(before.mean, after.mean, gain, source_columns, after.columns, factors, residual, explained)

    def _compute_median_shift(self, drift: Drift, total_weight: float) -> np.ndarray:
        """Compute how the error of the median class differs from that of the mean example, on the current data.

        Training raises a few units for each class that it teaches, and for no old class. So the typical class shows the
        old classes' shift better than the mean of all does.
        """
        errors = self._after.group_means - drift(self._before.group_means)  # (groups, columns)
        group_weights = np.bincount(self._groups, self._weights) / total_weight
        return group_weights.sum() * np.median(errors, axis=0) - group_weights @ errors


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


def _find_varying_columns(current: CurrentFeatures, exemplars: np.ndarray) -> np.ndarray:
    """Find the columns that vary over the current data and the exemplars together."""
    return np.union1d(current.columns, np.flatnonzero((exemplars != current.mean).any(0)))


def _has_more_examples_than_sources(before: WeightedFeatures, is_source: np.ndarray) -> bool:
    return bool(before.n_examples > is_source.sum())


def _compute_column_scales(before: WeightedFeatures, after: WeightedFeatures) -> np.ndarray:
    """Scale down the columns that are far larger than the rest, which would otherwise decide the penalty alone."""
    scales = np.ones(max(len(before.mean), len(after.mean)))
    for features in (before, after):
        norms = np.sqrt(features.variances)
        is_original = is_original_column(features.columns)
        for mask in (is_original, ~is_original):
            columns = features.columns[mask]
            scales[columns] = np.minimum(scales[columns], compute_damping_factors(norms[mask]))
    return scales


def _fit_from_products(
    before: WeightedFeatures, after: WeightedFeatures, product: np.ndarray, scales: np.ndarray, is_source: np.ndarray
) -> _Solution:
    """Fit the map between the scaled columns, given the `product` of the rows before with those after."""
    before_scales = scales[before.columns]
    after_scales = scales[after.columns]
    xx = before.compute_gram() * np.outer(before_scales, before_scales)
    xy = product * np.outer(before_scales, after_scales)
    yy = after.compute_gram() * np.outer(after_scales, after_scales)

    # Fit a multiple of the identity, and turn the products with y into those with y − gain · x.
    _, in_before, in_after = np.intersect1d(before.columns, after.columns, return_indices=True)
    gain = float(xy[in_before, in_after].sum() / np.trace(xx))
    yy[in_after] -= gain * xy[in_before]
    xy.T[in_after] -= gain * xx[in_before]
    yy.T[in_after] -= gain * xy[in_before]

    source_gram = xx[is_source].compress(is_source, axis=1)
    scored = is_original_column(after.columns)
    return gain, *_solve_primal_ridge(source_gram, xy[is_source], yy, scored, before.n_examples)


def _fit_from_rows(
    before: WeightedFeatures, after: WeightedFeatures, scales: np.ndarray, is_source: np.ndarray
) -> _Solution:
    """Fit the same map as `_fit_from_products`, in the cheaper way where the examples are fewer than the columns."""
    x = before.build_rows() * scales[before.columns]
    y = after.build_rows() * scales[after.columns]

    _, in_before, in_after = np.intersect1d(before.columns, after.columns, return_indices=True)
    identity_part = np.zeros_like(y)
    identity_part[:, in_after] = x[:, in_before]
    gain = float(np.vdot(identity_part, y) / np.vdot(x, x))
    y -= gain * identity_part
    return gain, *_solve_dual_ridge(x[:, is_source], y, is_original_column(after.columns))


def _solve_primal_ridge(
    xx: np.ndarray, xy: np.ndarray, yy: np.ndarray, scored: np.ndarray, n_examples: int
) -> tuple[list[np.ndarray], Covariance]:
    """Regress y on x, given their products, with the penalty that is best for the columns of y in the mask `scored`.

    Returns:
        The factors whose product is the map, and the covariance of its error on new examples.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(xx)
    eigenvalues = eigenvalues.clip(min=0)
    cross_covariance = eigenvectors.T @ xy
    signal = cross_covariance**2 @ scored
    penalty, residual_freedom = _select_penalty(eigenvalues, signal, np.diag(yy)[scored].sum(), (n_examples, len(xx)))

    solution = cross_covariance / (eigenvalues + penalty)[:, None]
    explained_factor = solution * np.sqrt(eigenvalues + 2 * penalty)[:, None]
    explained = explained_factor.T @ explained_factor
    return [eigenvectors @ solution], Covariance((yy - explained) / residual_freedom**2)


def _solve_dual_ridge(x: np.ndarray, y: np.ndarray, scored: np.ndarray) -> tuple[list[np.ndarray], Covariance]:
    """Regress `y` on `x` as `_solve_primal_ridge` does, but in the span of the examples."""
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
