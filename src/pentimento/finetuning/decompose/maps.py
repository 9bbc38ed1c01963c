"""Fit maps from the fine-tuned model's hidden states back to the base model's.

The maps are fitted from sums over examples, so memory does not grow with the data.

Errors are measured in the metric of the logits: a direction counts as much as the rows of the base model's head vary
along it. Language models have a few very large hidden dimensions that the head hardly reads, and a plain Procrustes
fit would spend itself on those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from pentimento.common.pytorch.device import to_float64

N_FOLDS = 3
"""The number of folds. Three is the fewest that gives a map a training fold, a validation fold and a test fold."""

_RIGID_METHODS = ("identity", "shift", "procrustes", "procrustes_in_metric")
"""The candidates for the rigid map. The simplest comes first, and wins a tie."""

_RIDGE_PENALTIES = (1e-7, 1e-4, 1e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0)
"""The candidates for the affine map's penalty, as multiples of the mean variance of a hidden dimension."""

_METRIC_FLOOR = 1e-3
"""The weight of a direction that no row of the head reads, relative to the mean. It keeps the metric invertible."""

_IDENTITY_PRIOR = 1e-9
"""How strongly Procrustes prefers the identity, relative to the mean variance. It only breaks ties."""

_TINY = 1e-30
"""Guards against division by zero where the hidden states are constant."""


@dataclass(frozen=True)
class AffineMap:
    """The map `x @ matrix + offset`."""

    matrix: Tensor  # (hidden_size, hidden_size)
    offset: Tensor  # (hidden_size,)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        device = hidden_states.device
        return torch.addmm(self.offset.to(device), hidden_states.float(), self.matrix.to(device))

    def to_float32(self) -> "AffineMap":
        return AffineMap(self.matrix.float(), self.offset.float())


class FittedMaps(NamedTuple):
    """The two maps that the decomposition needs."""

    rigid: AffineMap
    affine: AffineMap


@dataclass(frozen=True)
class Moments:
    """Sums over examples, which are all that a map is fitted from.

    Below, x is the fine-tuned model's hidden state, y is the base model's, and w is the head's row for the label.
    """

    count: int
    sums: Tensor  # (3, hidden_size): x, y, w
    products: Tensor  # (3, hidden_size, hidden_size): xᵀx, xᵀy, wᵀw

    @classmethod
    def from_hidden_states(cls, finetuned_states: Tensor, base_states: Tensor, head_rows: Tensor) -> "Moments":
        """Compute the moments of some examples, in float64. Each argument has the shape (n_examples, hidden_size)."""
        x = to_float64(finetuned_states)
        y = to_float64(base_states)
        w = to_float64(head_rows)
        sums = torch.stack([x.sum(0), y.sum(0), w.sum(0)])
        products = torch.stack([x.T @ x, x.T @ y, w.T @ w])
        return cls(len(x), sums, products)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.sums + other.sums, self.products + other.products)

    @cached_property
    def means(self) -> Tensor:
        """The means of x, y and w."""
        return self.sums / self.count

    @cached_property
    def covariances(self) -> Tensor:
        """The covariances of x with x, of x with y, and of w with w."""
        left_means = self.means[[0, 0, 2], :, None]  # x, x, w
        right_means = self.means[:, None, :]  # x, y, w
        return self.products / self.count - left_means * right_means

    def fit_offset(self, matrix: Tensor) -> AffineMap:
        """Complete `matrix` with the offset that takes the mean of x to the mean of y."""
        mean_x, mean_y, _ = self.means
        return AffineMap(matrix, mean_y - mean_x @ matrix)

    def compute_error(self, affine_map: AffineMap, metric: Tensor) -> float:
        """Compute a map's mean squared error on these examples, up to a constant that is the same for all maps."""
        mean_x, mean_y, _ = self.means
        cov_xx, cov_xy, _ = self.covariances
        matrix = affine_map.matrix
        variance = ((cov_xx @ matrix - 2 * cov_xy) * (matrix @ metric)).sum()
        bias = mean_x @ matrix + affine_map.offset - mean_y
        return float(variance + bias @ metric @ bias)


def sum_moments(moments: Sequence[Moments]) -> Moments:
    """Pool the moments of several sets of examples."""
    return reduce(add, moments)


def fit_maps(folds: Sequence[Moments]) -> FittedMaps:
    """Fit the rigid map and the affine map.

    The rigid map is the best of `_RIGID_METHODS`. The affine map is a ridge regression that shrinks towards the rigid
    map, or is the rigid map itself if no penalty does better. The method and the penalty are selected with the last
    fold as the validation set, and both maps are then refitted on all folds.
    """
    train = sum_moments(folds[:-1])
    validation = folds[-1]
    all_data = sum_moments(folds)
    metric = _compute_logit_metric(all_data)

    rigid_candidates = [_fit_rigid_map(method, train, metric) for method in _RIGID_METHODS]
    rigid_errors = [validation.compute_error(candidate, metric.matrix) for candidate in rigid_candidates]
    best_rigid = rigid_errors.index(min(rigid_errors))
    rigid = _fit_rigid_map(_RIGID_METHODS[best_rigid], all_data, metric)

    regression = _RidgeRegression(train, prior=rigid_candidates[best_rigid].matrix)
    ridge_errors = [validation.compute_error(regression.solve(penalty), metric.matrix) for penalty in _RIDGE_PENALTIES]
    best_ridge = ridge_errors.index(min(ridge_errors))
    if ridge_errors[best_ridge] < rigid_errors[best_rigid]:
        # The penalty is relative to a mean over examples, so the same prior is a smaller penalty on more of them.
        penalty = _RIDGE_PENALTIES[best_ridge] * train.count / all_data.count
        affine = _RidgeRegression(all_data, prior=rigid.matrix).solve(penalty)
    else:
        affine = rigid
    return FittedMaps(rigid.to_float32(), affine.to_float32())


def fit_maps_per_fold(folds: Sequence[Moments]) -> list[FittedMaps]:
    """Fit one pair of maps for each fold, on all the other folds."""
    maps = []
    for test_fold in range(len(folds)):
        # The folds are rotated, so that each is the validation set once.
        other_folds = [*folds[test_fold + 1 :], *folds[:test_fold]]
        maps.append(fit_maps(other_folds))
    return maps


class CrossFittedMaps:
    """Maps that are applied to each hidden state as they were fitted without that state's fold.

    Both methods take hidden states of shape (n_states, hidden_size), and the fold of each, of shape (n_states,).
    """

    def __init__(self, folds: Sequence[Moments]) -> None:
        self._maps = fit_maps_per_fold(folds)

    def apply_rigid(self, hidden_states: Tensor, fold_ids: Tensor) -> Tensor:
        return _apply_by_fold([maps.rigid for maps in self._maps], hidden_states, fold_ids)

    def apply_affine(self, hidden_states: Tensor, fold_ids: Tensor) -> Tensor:
        return _apply_by_fold([maps.affine for maps in self._maps], hidden_states, fold_ids)


def _apply_by_fold(maps: Sequence[AffineMap], hidden_states: Tensor, fold_ids: Tensor) -> Tensor:
    mapped = torch.empty_like(hidden_states, dtype=torch.float32)
    for fold, affine_map in enumerate(maps):
        in_fold = fold_ids == fold
        mapped[in_fold] = affine_map(hidden_states[in_fold])
    return mapped


class _LogitMetric(NamedTuple):
    """The metric in which errors are measured, with its square root and the inverse of that."""

    matrix: Tensor
    sqrt: Tensor
    inverse_sqrt: Tensor


def _compute_logit_metric(moments: Moments) -> _LogitMetric:
    """Compute the metric from the covariance of the head's rows."""
    _, _, cov_ww = moments.covariances
    eigenvalues, eigenvectors = torch.linalg.eigh(cov_ww)
    eigenvalues = eigenvalues.clamp(min=0) + _METRIC_FLOOR * eigenvalues.mean().abs() + _TINY

    def raise_to(power: float) -> Tensor:
        return (eigenvectors * eigenvalues**power) @ eigenvectors.T

    return _LogitMetric(matrix=raise_to(1), sqrt=raise_to(0.5), inverse_sqrt=raise_to(-0.5))


def _fit_rigid_map(method: str, moments: Moments, metric: _LogitMetric) -> AffineMap:
    """Fit a map by one of `_RIGID_METHODS`."""
    if method == "identity":
        identity = _identity_like(metric.matrix)
        return AffineMap(identity, torch.zeros_like(identity[0]))
    if method == "shift":
        return moments.fit_offset(_identity_like(metric.matrix))
    if method == "procrustes":
        cov_xx, cov_xy, _ = moments.covariances
        return moments.fit_offset(_solve_procrustes(cov_xx, cov_xy))

    # Go to the coordinates in which the metric is Euclidean, rotate there, and come back.
    cov_xx, cov_xy = metric.sqrt @ moments.covariances[:2] @ metric.sqrt
    return moments.fit_offset(metric.sqrt @ _solve_procrustes(cov_xx, cov_xy) @ metric.inverse_sqrt)


def _solve_procrustes(cov_xx: Tensor, cov_xy: Tensor) -> Tensor:
    """Find the best multiple of an orthogonal matrix. Directions that the examples leave open stay where they are."""
    prior = _IDENTITY_PRIOR * cov_xx.diagonal().mean() * _identity_like(cov_xx)
    u, singular_values, vh = torch.linalg.svd(cov_xy + prior)
    scale = singular_values.sum() / cov_xx.trace().clamp(min=_TINY)
    return (scale * u) @ vh


def _identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)


class _RidgeRegression:
    """Least squares with a penalty on the distance from `prior`. One eigendecomposition serves every penalty."""

    def __init__(self, moments: Moments, prior: Tensor) -> None:
        cov_xx, cov_xy, _ = moments.covariances
        eigenvalues, eigenvectors = torch.linalg.eigh(cov_xx)
        self.moments = moments
        self.prior = prior
        self.eigenvalues = eigenvalues.clamp(min=_TINY)
        self.eigenvectors = eigenvectors
        self.residual = eigenvectors.T @ (cov_xy - cov_xx @ prior)  # What the prior leaves unexplained.

    def solve(self, penalty: float) -> AffineMap:
        """Solve for a penalty that is given as a multiple of the mean variance."""
        regularised = self.eigenvalues + penalty * self.eigenvalues.mean()
        correction = (self.eigenvectors / regularised) @ self.residual
        return self.moments.fit_offset(self.prior + correction)
