"""One solver for any smooth convex loss on a linear readout: preconditioned L-BFGS."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]

_MEMORY = 12
_SMALL_PRODUCT = 750_000  # Multiplications.
_MAX_ITERATIONS = 2000


class Loss(Protocol):
    """A loss that is bound to its examples' targets. Logits are (outputs, examples), in float32."""

    @property
    def wanted(self) -> np.ndarray:
        """The targets as numbers, (outputs, examples) in float32."""

    @property
    def curvature(self) -> float:
        """About how large the second derivative in a logit is, before any fitting."""

    def on(self, rows: np.ndarray) -> "Loss":
        """The same loss on the examples that a mask selects."""

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss, and the residual: each example's derivative in its logits."""

    def identified(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient (outputs, columns), less any part that the loss cannot depend on."""

    def preconditioner(self, design: "Design", residual: np.ndarray, penalty: np.ndarray) -> Operator:
        """An approximate inverse of the Hessian in the weights, at the point that gave `residual`."""

    def held_out_loss(self, logits: np.ndarray) -> float:
        """What the strength of the penalty is chosen by."""


class Design:
    """Features as the solver wants them: `matrix` is (examples, columns) in float32.

    Its columns are nearly uncorrelated and of rising `variance`, and the last is all ones. The Hessian then has
    a cheap approximation, and starting L-BFGS from that takes the features' conditioning out of the problem.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self.examples, self.columns = matrix.shape

    @cached_property
    def variance(self) -> np.ndarray:
        """Each column's mean square."""
        return np.einsum("ij,ij->j", self.matrix, self.matrix) / self.examples

    def on(self, rows: np.ndarray) -> "Design":
        """The examples that a mask selects."""
        return Design(self.matrix.compress(rows, axis=0))

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """(outputs, examples) under `weights` of shape (outputs, columns)."""
        turned, (blocks, rest) = weights.T.astype(np.float32, order="C"), self._blocks(len(weights))
        return np.ascontiguousarray(np.concatenate([(blocks @ turned).reshape(-1, len(weights)), rest @ turned]).T)

    def gradient(self, residual: np.ndarray) -> np.ndarray:
        """The derivative of the mean loss in the weights."""
        blocks, rest = self._blocks(len(residual))
        whole = self.examples - len(rest)
        parts = residual[:, :whole].reshape(len(residual), *blocks.shape[:2]).swapaxes(0, 1) @ blocks
        return (parts.sum(0, dtype=float) + residual[:, whole:] @ rest) / self.examples

    def _blocks(self, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """The examples in blocks, and those left over. With few outputs, BLAS spends most of a large product on
        copying the features, which it skips for small ones.
        """
        size = _SMALL_PRODUCT // (outputs * self.columns)
        size = size if size >= 64 else self.examples + 1
        count = self.examples // size
        return self.matrix[: count * size].reshape(count, size, self.columns), self.matrix[count * size :]


class _Point(NamedTuple):
    weights: np.ndarray
    logits: np.ndarray
    residual: np.ndarray
    value: float


def minimise(
    design: Design, loss: Loss, strength: float, start: np.ndarray, tolerance: float, steps: int = _MAX_ITERATIONS
) -> tuple[np.ndarray, bool]:
    """The weights that minimise mean loss + strength/2 · ‖weights‖², leaving the bias free.

    With them comes whether the estimated gap to the minimum fell below `tolerance` × the value.
    """
    problem = _Problem(design, loss, strength)
    point = problem.at(start, design.logits(start))
    gradient = problem.gradient(point)
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
    for iteration in range(steps):
        if iteration == 0 or (iteration == 3 and not start.any()) or iteration % 20 == 19:
            precondition = loss.preconditioner(design, point.residual, problem.penalty)
        direction = -_inverse_hessian_times(gradient, history, precondition)
        slope = float(np.vdot(gradient, direction))
        if -slope <= 2 * tolerance * point.value:
            return point.weights, True
        if (found := problem.search_line(point, direction, slope)) is None:
            # float32 cannot resolve the slope any more: this is the minimum, to working precision.
            return point.weights, -slope <= 1e-4 * point.value
        step, point = found
        previous, gradient = gradient, problem.gradient(point)
        moved, turned = step * direction, gradient - previous
        if (curvature := float(np.vdot(moved, turned))) > 0:
            history.append((moved, turned, 1 / curvature))
    return point.weights, False


class _Problem:
    def __init__(self, design: Design, loss: Loss, strength: float) -> None:
        self.design, self.loss = design, loss
        self.penalty = np.append(np.full(design.columns - 1, strength), 0.0)

    def at(self, weights: np.ndarray, logits: np.ndarray) -> _Point:
        value, residual = self.loss.evaluate(logits)
        return _Point(weights, logits, residual, float(value + np.vdot(weights, self.penalty * weights) / 2))

    def gradient(self, point: _Point) -> np.ndarray:
        return self.loss.identified(self.design.gradient(point.residual)) + self.penalty * point.weights

    def search_line(self, start: _Point, direction: np.ndarray, slope: float) -> tuple[float, _Point] | None:
        """A step that meets the strong Wolfe conditions, and where it leads.

        Logits are linear in the weights, so the search needs only one pass over the features.
        """
        change = self.design.logits(direction)
        step, short, long = 1.0, 0.0, np.inf
        for _ in range(40):
            point = self.at(start.weights + step * direction, start.logits + np.float32(step) * change)
            of_penalty = np.vdot(self.penalty * point.weights, direction)
            new_slope = np.vdot(point.residual, change) / self.design.examples + of_penalty
            if new_slope < 0.7 * slope:
                short = step
            elif new_slope > -0.7 * slope or point.value > start.value * (1 + 1e-5):
                long = step
            else:
                return step, point
            step = 3 * step if long == np.inf else (short + long) / 2
        return None


def _inverse_hessian_times(
    vector: np.ndarray, history: deque[tuple[np.ndarray, np.ndarray, float]], precondition: Operator
) -> np.ndarray:
    """The two-loop recursion of L-BFGS, starting from `precondition` scaled to fit the latest step."""
    result, factors = vector.copy(), []
    for moved, turned, inverse in reversed(history):
        factors.append(inverse * np.vdot(moved, result))
        result -= factors[-1] * turned
    result = precondition(result)
    if history:
        _, turned, inverse = history[-1]
        result /= inverse * np.vdot(turned, precondition(turned))
    for (moved, turned, inverse), factor in zip(history, reversed(factors), strict=True):
        result += (factor - inverse * np.vdot(turned, result)) * moved
    return result
