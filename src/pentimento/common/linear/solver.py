"""One solver for any smooth convex loss on a linear readout: preconditioned L-BFGS."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]

# The steps that L-BFGS remembers.
_HISTORY_SIZE = 12
# BLAS does not copy its operands for a product of about this many multiplications.
_SMALL_PRODUCT = 750_000
# Blocks of fewer examples are not worth splitting a product into.
_MIN_BLOCK_SIZE = 64
# Bounds on the work, for a problem that does not converge.
_MAX_ITERATIONS = 2000
_MAX_LINE_SEARCH_STEPS = 40
# The curvature condition of the line search: the slope must shrink to this share of its size.
_WOLFE_CURVATURE = 0.7


class Loss(Protocol):
    """A loss that is bound to its examples' targets. Logits are (outputs, examples), in float32."""

    @property
    def n_outputs(self) -> int:
        """The number of logits of an example."""

    @property
    def wanted(self) -> np.ndarray:
        """The targets as numbers, (outputs, examples) in float32."""

    @property
    def curvature(self) -> float:
        """About how large the second derivative in a logit is, before any fitting."""

    def subset(self, rows: np.ndarray) -> "Loss":
        """Return the same loss on the examples that a mask selects."""

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean loss, and the residual: each example's derivative in its logits."""

    def project_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Remove from a gradient (outputs, columns) any part that the loss cannot depend on."""

    def preconditioner(self, design: "Design", residual: np.ndarray, penalty: np.ndarray) -> Operator:
        """Approximate the inverse of the Hessian in the weights, at the point that gave `residual`."""

    def held_out_loss(self, logits: np.ndarray) -> float:
        """Compute the validation loss by which the strength of the penalty is chosen."""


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

    def subset(self, rows: np.ndarray) -> "Design":
        """Return the examples that a mask selects."""
        return Design(self.matrix.compress(rows, axis=0))

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """Compute (outputs, examples) logits under `weights` of shape (outputs, columns)."""
        n_outputs = len(weights)
        transposed = weights.T.astype(np.float32, order="C")
        blocks, remainder = self._split_into_blocks(n_outputs)
        logits = np.concatenate([(blocks @ transposed).reshape(-1, n_outputs), remainder @ transposed])
        return np.ascontiguousarray(logits.T)

    def gradient(self, residual: np.ndarray) -> np.ndarray:
        """Compute the derivative of the mean loss in the weights, from a `residual` of shape (outputs, examples)."""
        n_outputs = len(residual)
        blocks, remainder = self._split_into_blocks(n_outputs)
        n_blocks, block_size, _ = blocks.shape
        n_in_blocks = n_blocks * block_size
        residual_blocks = residual[:, :n_in_blocks].reshape(n_outputs, n_blocks, block_size).swapaxes(0, 1)
        total = (residual_blocks @ blocks).sum(0, dtype=float) + residual[:, n_in_blocks:] @ remainder
        return total / self.examples

    def _split_into_blocks(self, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """Split the examples into (n_blocks, block_size, columns), and those left over.

        With few outputs, BLAS spends most of a large product on copying the features, which it skips for small ones.
        """
        block_size = _SMALL_PRODUCT // (n_outputs * self.columns)
        if block_size < _MIN_BLOCK_SIZE:
            block_size = self.examples + 1  # All examples are left over.
        n_blocks = self.examples // block_size
        n_in_blocks = n_blocks * block_size
        return self.matrix[:n_in_blocks].reshape(n_blocks, block_size, self.columns), self.matrix[n_in_blocks:]


@dataclass(frozen=True)
class Point:
    """Some weights, of shape (outputs, columns), and the penalised loss there."""

    weights: np.ndarray
    value: float


PointT = TypeVar("PointT", bound=Point)


class Problem(Protocol[PointT]):
    """A penalised loss as a function of the weights. Its points carry whatever it needs to keep between calls."""

    def evaluate(self, weights: np.ndarray) -> PointT:
        """Compute the loss at `weights`."""

    def gradient(self, point: PointT) -> np.ndarray:
        """Return the derivative of the loss in the weights."""

    def along(self, start: PointT, direction: np.ndarray) -> Callable[[float], tuple[PointT, float]]:
        """Return a function from a step along `direction` to the point that it reaches and the slope there."""

    def needs_preconditioner(self, iteration: int, from_zero: bool) -> bool:
        """Tell whether to compute the preconditioner again before this iteration. It must be true for the first."""

    def preconditioner(self, point: PointT) -> Operator:
        """Approximate the inverse of the Hessian at `point`."""


class _Update(NamedTuple):
    """One remembered step of L-BFGS. In Nocedal and Wright, these are s, y and ρ."""

    weight_change: np.ndarray
    gradient_change: np.ndarray
    inverse_curvature: float


def minimise(problem: Problem[PointT], start: np.ndarray, tolerance: float) -> tuple[np.ndarray, bool]:
    """Minimise a problem's loss, starting from the weights `start`.

    Returns:
        The weights, of shape (outputs, columns); and whether the estimated gap to the minimum fell below `tolerance`
        times the value.
    """
    point = problem.evaluate(start)
    gradient = problem.gradient(point)
    from_zero = not start.any()
    history: deque[_Update] = deque(maxlen=_HISTORY_SIZE)
    for iteration in range(_MAX_ITERATIONS):
        if problem.needs_preconditioner(iteration, from_zero):
            precondition = problem.preconditioner(point)
        direction = -_apply_inverse_hessian(gradient, history, precondition)
        slope = float(np.vdot(gradient, direction))
        if -slope <= 2 * tolerance * point.value:
            return point.weights, True

        accepted = _search_line(problem, point, direction, slope)
        if accepted is None:
            # float32 cannot resolve the slope any more: this is the minimum, to working precision.
            return point.weights, -slope <= 1e-4 * point.value
        step, point = accepted

        previous_gradient = gradient
        gradient = problem.gradient(point)
        weight_change = step * direction
        gradient_change = gradient - previous_gradient
        curvature = float(np.vdot(weight_change, gradient_change))
        if curvature > 0:
            history.append(_Update(weight_change, gradient_change, 1 / curvature))
    return point.weights, False


def build_penalty(design: Design, strength: float) -> np.ndarray:
    """Return the strength of the L2 penalty on each column's weights. The last column is the bias, which has none."""
    return np.append(np.full(design.columns - 1, strength), 0.0)


@dataclass(frozen=True)
class _PointWithLogits(Point):
    logits: np.ndarray
    residual: np.ndarray


class InMemoryProblem:
    """The `Problem` of minimising mean loss + strength/2 · ‖weights‖², which keeps all examples' logits."""

    def __init__(self, design: Design, loss: Loss, strength: float) -> None:
        self.design = design
        self.loss = loss
        self.penalty = build_penalty(design, strength)

    def evaluate(self, weights: np.ndarray) -> _PointWithLogits:
        return self._evaluate_logits(weights, self.design.logits(weights))

    def gradient(self, point: _PointWithLogits) -> np.ndarray:
        return self.loss.project_gradient(self.design.gradient(point.residual)) + self.penalty * point.weights

    def along(
        self, start: _PointWithLogits, direction: np.ndarray
    ) -> Callable[[float], tuple[_PointWithLogits, float]]:
        # Logits are linear in the weights, so a whole line search needs only one pass over the features.
        logit_change = self.design.logits(direction)

        def take_step(step: float) -> tuple[_PointWithLogits, float]:
            weights = start.weights + step * direction
            point = self._evaluate_logits(weights, start.logits + np.float32(step) * logit_change)
            penalty_slope = np.vdot(self.penalty * weights, direction)
            return point, np.vdot(point.residual, logit_change) / self.design.examples + penalty_slope

        return take_step

    def needs_preconditioner(self, iteration: int, from_zero: bool) -> bool:
        # The Hessian changes fastest in the first steps from zero.
        return iteration == 0 or (iteration == 3 and from_zero) or iteration % 20 == 19

    def preconditioner(self, point: _PointWithLogits) -> Operator:
        return self.loss.preconditioner(self.design, point.residual, self.penalty)

    def _evaluate_logits(self, weights: np.ndarray, logits: np.ndarray) -> _PointWithLogits:
        value, residual = self.loss.evaluate(logits)
        penalty = np.vdot(weights, self.penalty * weights) / 2
        return _PointWithLogits(weights, float(value + penalty), logits, residual)


def _search_line(
    problem: Problem[PointT], start: PointT, direction: np.ndarray, slope: float
) -> tuple[float, PointT] | None:
    """Find a step that meets the strong Wolfe conditions, and return it with the point that it leads to."""
    take_step = problem.along(start, direction)
    step = 1.0
    too_short = 0.0
    too_long = np.inf
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        point, new_slope = take_step(step)
        if new_slope < _WOLFE_CURVATURE * slope:
            too_short = step
        elif new_slope > -_WOLFE_CURVATURE * slope or point.value > start.value * (1 + 1e-5):
            too_long = step
        else:
            return step, point
        step = 3 * step if too_long == np.inf else (too_short + too_long) / 2
    return None


def _apply_inverse_hessian(vector: np.ndarray, history: deque[_Update], precondition: Operator) -> np.ndarray:
    """Run the two-loop recursion of L-BFGS, starting from `precondition` scaled to fit the latest step."""
    result = vector.copy()
    alphas = []
    for update in reversed(history):
        alpha = update.inverse_curvature * np.vdot(update.weight_change, result)
        result -= alpha * update.gradient_change
        alphas.append(alpha)

    result = precondition(result)
    if history:
        latest = history[-1]
        result /= latest.inverse_curvature * np.vdot(latest.gradient_change, precondition(latest.gradient_change))

    for update, alpha in zip(history, reversed(alphas), strict=True):
        beta = update.inverse_curvature * np.vdot(update.gradient_change, result)
        result += (alpha - beta) * update.weight_change
    return result
