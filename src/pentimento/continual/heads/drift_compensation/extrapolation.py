"""Measure how far a drift map has to extrapolate to reach an old task, and so how far to trust it."""

from functools import cached_property

import numpy as np

from pentimento.common.linear import PreparedFeatures, compute_damping_factors, fit_ridge
from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.covariance import Covariance, scatter_columns
from pentimento.continual.heads.method import CurrentData

# The share of the current data's mean variance that is added in every direction, to keep distances finite.
_SHRINKAGE = 0.01
# How much worse a map may do on the far side of the data than within it, if the drift is to count as affine.
_MAX_AFFINE_ERROR_RATIO = 1.25


class FitRegion:
    """The region in which a drift map was fitted: where the current data lay before the phase."""

    def __init__(self, current: CurrentData, config: CompensationConfig) -> None:
        self._current = current
        self._blend_distance = config.blend_distance
        self._unit_scales = compute_damping_factors(current.before.std(0))
        self._cloud = PreparedFeatures(current.before * self._unit_scales)

    def compute_distance(self, means: np.ndarray, shares: np.ndarray, units: np.ndarray, within: Covariance) -> float:
        """Compute a task's mean squared Mahalanobis distance from the region, relative to that of the current data.

        An affine map holds far beyond its data. So for affine drift, little counts but the directions that the current
        data lacks.

        Args:
            means: The mean features of the task's groups, (groups, all units).
            shares: Each group's share of its examples.
            units: The indices of its units that can vary.
            within: Their covariance within groups.
        """
        cloud = self._cloud
        if not cloud.varying_columns.size:
            return 1.0  # The map is then a shift.
        variances = cloud.spectrum[0] / cloud.n_examples
        axes = self._principal_axes

        # The task's second moments about the region's mean: along each axis, and outside the axes' span.
        offsets = np.sqrt(shares)[:, None] * (means * self._unit_scales - cloud.mean)
        within = within.transform(lambda rows: rows * self._unit_scales[units])
        within_along_axes = within.compute_variances_along(axes.take(units, axis=1))
        along_axes = within_along_axes + ((offsets @ axes.T) ** 2).sum(0)
        outside_span = max(within.trace + np.vdot(offsets, offsets) - along_axes.sum(), 0)

        def compute_ratio(shrinkage: float) -> float:
            ridge = shrinkage * variances.sum() / cloud.n_features
            task_distance = (along_axes / (variances + ridge)).sum() + outside_span / ridge
            current_distance = (variances / (variances + ridge)).sum()
            return float(task_distance / current_distance)

        distance = compute_ratio(_SHRINKAGE)
        if distance > self._blend_distance and self._is_affine:
            return min(distance, 1 + compute_ratio(1e-6) / 1000)
        return distance

    @cached_property
    def _principal_axes(self) -> np.ndarray:
        """The region's principal axes, (axes, all units). Every old task is measured along them."""
        return scatter_columns(
            self._cloud.principal_axes().T, self._cloud.varying_columns, np.arange(self._cloud.n_features)
        )

    @cached_property
    def _is_affine(self) -> bool:
        """Whether a map that is fitted to one side of the current data does about as well on the other side."""
        before = self._cloud.coordinates()
        after = PreparedFeatures(self._current.after).coordinates()
        rounding_error = 1e-8 * after.var(0).sum()
        n_examples, n_directions = before.shape
        if n_examples < 4 * n_directions:  # Half of these would not determine a map, so only exact drift passes.
            return _compute_held_out_error(before, after, np.arange(n_examples) % 10 > 0) <= rounding_error

        position = before[:, -1]
        rank = np.argsort(np.argsort(position))
        interpolation_error = _compute_held_out_error(before, after, rank % 2 == 0)
        offset = position - np.median(position)
        extrapolation_error = max(
            _compute_held_out_error(before, after, offset > 0), _compute_held_out_error(before, after, offset < 0)
        )
        return extrapolation_error <= _MAX_AFFINE_ERROR_RATIO * interpolation_error + rounding_error


def _compute_held_out_error(before: np.ndarray, after: np.ndarray, is_train: np.ndarray) -> float:
    """Fit an affine map to the examples in the mask `is_train`, and return its mean squared error on the others."""
    if not after.size:
        return 0.0
    if not is_train.any() or is_train.all():
        return np.inf
    affine_map = fit_ridge(PreparedFeatures(before[is_train]), after[is_train], 1e-10)
    residuals = affine_map.logits(before[~is_train]) - after[~is_train]
    return float(np.vdot(residuals, residuals) / len(residuals))


def compute_trust(distance: float, n_exemplars: int, is_classifier: bool, config: CompensationConfig) -> float:
    """Compute the new head's share in the repair, from 0 to 1. The old head has the rest."""
    if distance > config.max_distance:
        trust = 0.0
    else:
        trust = max(min(1.0, config.blend_distance / distance) ** 2, config.min_trust)

    # Exemplars show the drift where the task is, so they restore what the distance took.
    if is_classifier:
        restored = float(n_exemplars > 0)
    else:
        restored = n_exemplars**2 / (n_exemplars**2 + config.half_trust_exemplars**2)
    return trust + (1 - trust) * restored
