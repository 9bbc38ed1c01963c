"""Logistic regression over hundreds or thousands of classes, as a problem for the solver.

Two things differ from a few classes. The logits of all examples no longer fit the processor's cache, so each pass takes
the examples in batches and keeps none. And each class's curvature comes from the few examples near that class, so the
preconditioner is centred on them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pentimento.common.linear.softmax import SoftmaxLoss
from pentimento.common.linear.solver import Design, Operator, Point, build_penalty

# With more classes than this, `ManyClassProblem` is the faster one.
MANY_CLASSES = 200

# The examples in one batch. A smaller batch fits the cache better, and a larger one makes faster matrix products.
_BATCH_SIZE = 512


@dataclass(frozen=True)
class _PointWithGradient(Point):
    gradient: np.ndarray


class ManyClassProblem:
    """The `Problem` of minimising mean cross-entropy + strength/2 · ‖weights‖², one batch of examples at a time."""

    def __init__(self, design: Design, loss: SoftmaxLoss, strength: float) -> None:
        self.design = design
        self.loss = loss
        self.strength = strength
        self.penalty = build_penalty(design, strength)
        batches = [slice(start, start + _BATCH_SIZE) for start in range(0, design.examples, _BATCH_SIZE)]
        self._batches = [(design.matrix[rows], loss.subset(rows)) for rows in batches]

    def evaluate(self, weights: np.ndarray) -> _PointWithGradient:
        weights_float32 = weights.astype(np.float32)
        total_loss = 0.0
        total_gradient = np.zeros_like(weights)
        for features, loss in self._batches:
            mean_loss, residual = loss.evaluate(weights_float32 @ features.T)
            total_loss += mean_loss * len(features)
            total_gradient += residual @ features
        penalty_gradient = self.penalty * weights
        value = total_loss / self.design.examples + np.vdot(weights, penalty_gradient) / 2
        gradient = self.loss.project_gradient(total_gradient / self.design.examples) + penalty_gradient
        return _PointWithGradient(weights, float(value), gradient)

    def gradient(self, point: _PointWithGradient) -> np.ndarray:
        return point.gradient

    def along(
        self, start: _PointWithGradient, direction: np.ndarray
    ) -> Callable[[float], tuple[_PointWithGradient, float]]:
        def take_step(step: float) -> tuple[_PointWithGradient, float]:
            point = self.evaluate(start.weights + step * direction)
            return point, float(np.vdot(point.gradient, direction))

        return take_step

    def needs_preconditioner(self, iteration: int, from_zero: bool) -> bool:
        # The Hessian changes fastest in the first steps from zero.
        return iteration % 20 == 0 or (from_zero and iteration in (2, 5, 10))

    def preconditioner(self, point: _PointWithGradient) -> Operator:
        """Approximate the inverse of each class's own block of the Hessian, the mean of p(1 − p) · xxᵀ.

        That block is a second moment of the features, weighted towards the examples near the class. Their mean is kept
        exactly, and their covariance is taken to be diagonal.
        """
        first_moments, second_moments = self._compute_weighted_moments(point.weights)
        bias_curvature = first_moments[:, -1] + 1e-12  # (n_classes,). The last column is all ones.
        centres = first_moments[:, :-1] / bias_curvature[:, None]
        spreads = second_moments[:, :-1] - first_moments[:, :-1] * centres
        # The floor is above the rounding error of that difference.
        weight_curvature = np.maximum(spreads, 1e-5 * second_moments[:, :-1]) + self.strength

        def apply(vector: np.ndarray) -> np.ndarray:
            weight = (vector[:, :-1] - vector[:, -1:] * centres) / weight_curvature
            bias = vector[:, -1] / bias_curvature - np.einsum("ij,ij->i", weight, centres)
            return self.loss.project_gradient(np.column_stack([weight, bias]))

        return apply

    def _compute_weighted_moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the means of p(1 − p) · x and of p(1 − p) · x², each of shape (n_classes, n_columns)."""
        if not weights.any():  # All classes are equally likely, so no pass over the logits is needed.
            probability = 1 / self.loss.classes
            curvature = np.full((self.loss.classes, 1), probability * (1 - probability))
            return curvature * self.design.matrix.mean(0, dtype=float), curvature * self.design.variance

        weights_float32 = weights.astype(np.float32)
        first_moments = np.zeros_like(weights)
        second_moments = np.zeros_like(weights)
        for features, loss in self._batches:
            _, residual = loss.evaluate(weights_float32 @ features.T)
            # The residual's size is 1 − p for the true class and p for the others, and both give p(1 − p).
            curvature = np.abs(residual, out=residual)
            curvature *= 1 - curvature
            first_moments += curvature @ features
            second_moments += curvature @ features**2
        return first_moments / self.design.examples, second_moments / self.design.examples
