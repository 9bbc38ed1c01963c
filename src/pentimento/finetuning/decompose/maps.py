"""Maps from the new model's states back onto the old model's, fitted from moments, so that memory is flat.

Errors are measured in the metric of the logits: a direction counts as far as the rows of the old head differ along
it. Language models have a few loud units that the head hardly reads, and a plain Procrustes fit chases those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add

import torch
from torch import Tensor

from pentimento.common.pytorch.device import in_float64

FOLDS = 3
_RIDGES = (1e-7, 1e-4, 1e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0)
"""Multiples of the mean variance of a unit."""


@dataclass(frozen=True)
class AffineMap:
    """x ↦ x `matrix` + `offset`."""

    matrix: Tensor
    offset: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return torch.addmm(self.offset.to(states.device), states.float(), self.matrix.to(states.device))


@dataclass(frozen=True)
class Moments:
    """Sums over examples, of new states x, old states y, and the head's rows w for the right answers."""

    count: int
    sums: Tensor  # (3, units): x, y, w
    products: Tensor  # (3, units, units): xᵀx, xᵀy, wᵀw

    @classmethod
    def of(cls, new: Tensor, old: Tensor, rows: Tensor) -> "Moments":
        x, y, w = (in_float64(each) for each in (new, old, rows))
        return cls(len(x), torch.stack([x.sum(0), y.sum(0), w.sum(0)]), torch.stack([x.T @ x, x.T @ y, w.T @ w]))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.sums + other.sums, self.products + other.products)

    @cached_property
    def means(self) -> Tensor:
        return self.sums / self.count

    @cached_property
    def covariances(self) -> Tensor:
        return self.products / self.count - self.means[[0, 0, 2], :, None] * self.means[:, None, :]

    def through_means(self, matrix: Tensor) -> AffineMap:
        return AffineMap(matrix, self.means[1] - self.means[0] @ matrix)

    def error(self, fitted: AffineMap, metric: Tensor) -> float:
        """The mean squared error of a map on these examples, less a constant."""
        (xx, xy, _), miss = self.covariances, self.means[0] @ fitted.matrix + fitted.offset - self.means[1]
        return float(((xx @ fitted.matrix - 2 * xy) * (fitted.matrix @ metric)).sum() + miss @ metric @ miss)


def fit_maps(folds: Sequence[Moments]) -> tuple[AffineMap, AffineMap]:
    """The rigid map and the affine map. Their settings are chosen on the last fold, and they are then fitted on all.

    The rigid map is the best of: none, a shift, Procrustes, and Procrustes in the metric of the logits. The affine
    map is a ridge regression that is drawn towards the rigid one, and is that map if no ridge does better.
    """
    inner, check, whole = reduce(add, folds[:-1]), folds[-1], reduce(add, folds)
    metric, root, inverse_root = _metric(whole.covariances[2])
    eye = torch.eye(len(metric), dtype=metric.dtype, device=metric.device)
    fits = (
        lambda data: AffineMap(eye, torch.zeros_like(eye[0])),
        lambda data: data.through_means(eye),
        lambda data: data.through_means(_procrustes(*data.covariances[:2])),
        lambda data: data.through_means(root @ _procrustes(*(root @ data.covariances[:2] @ root)) @ inverse_root),
    )
    tried = [fit(inner) for fit in fits]
    errors = [check.error(each, metric) for each in tried]
    best = errors.index(least := min(errors))
    rigid = affine = fits[best](whole)

    regression = _Regression(inner, tried[best].matrix)
    errors = [check.error(regression.at(ridge), metric) for ridge in _RIDGES]
    if min(errors) < least:
        ridge = _RIDGES[errors.index(min(errors))] * inner.count / whole.count
        affine = _Regression(whole, rigid.matrix).at(ridge)
    return AffineMap(rigid.matrix.float(), rigid.offset.float()), AffineMap(
        affine.matrix.float(), affine.offset.float()
    )


def fit_maps_per_fold(folds: Sequence[Moments]) -> list[tuple[AffineMap, AffineMap]]:
    """For each fold, what `fit_maps` gives on all the others."""
    return [fit_maps([*folds[fold + 1 :], *folds[:fold]]) for fold in range(len(folds))]


class CrossFitted:
    """Maps each state by what `fit_maps` gives on every fold but its own."""

    def __init__(self, folds: Sequence[Moments]) -> None:
        self.rigid, self.affine = (partial(_mapped, maps) for maps in zip(*fit_maps_per_fold(folds), strict=True))


def _mapped(maps: Sequence[AffineMap], states: Tensor, folds: Tensor) -> Tensor:
    mapped = torch.empty_like(states, dtype=torch.float32)
    for fold, apply in enumerate(maps):
        mapped[folds == fold] = apply(states[folds == fold])
    return mapped


class _Regression:
    """Least squares, with a penalty on the distance from `prior`."""

    def __init__(self, data: Moments, prior: Tensor) -> None:
        xx, xy, _ = data.covariances
        values, self.vectors = torch.linalg.eigh(xx)
        self.data, self.prior, self.values = data, prior, values.clamp(min=1e-30)
        self.unexplained = self.vectors.T @ (xy - xx @ prior)

    def at(self, ridge: float) -> AffineMap:
        step = (self.vectors / (self.values + ridge * self.values.mean())) @ self.unexplained
        return self.data.through_means(self.prior + step)


def _metric(covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The metric, its root, and the root's inverse. Directions that no row reads get a little weight."""
    values, vectors = torch.linalg.eigh(covariance)
    values = values.clamp(min=0) + 1e-3 * values.mean().abs() + 1e-30
    metric, root, inverse_root = ((vectors * values**power) @ vectors.T for power in (1, 0.5, -0.5))
    return metric, root, inverse_root


def _procrustes(xx: Tensor, xy: Tensor) -> Tensor:
    """The best scale times orthogonal matrix. Directions that the examples leave open stay where they are."""
    nudge = 1e-9 * xx.diagonal().mean() * torch.eye(len(xx), dtype=xx.dtype, device=xx.device)
    left, values, right = torch.linalg.svd(xy + nudge)
    return values.sum() / xx.trace().clamp(min=1e-30) * left @ right
