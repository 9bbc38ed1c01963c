"""L2-regularised multinomial logistic regression by preconditioned L-BFGS."""

from collections import deque
from collections.abc import Callable

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]

_EXACT_SIZE = 120  # How many weights get their exact Hessian in the preconditioner.
_MEMORY = 12
_MAX_ITERATIONS = 2000


class Logistic:
    """Minimises mean cross-entropy + strength/2 · ‖weights‖², leaving the bias free.

    `design` is (examples, columns) in float32, best in Fortran order: nearly uncorrelated columns of rising
    variance, and last a column of ones. The Hessian then has a cheap approximation, and starting L-BFGS from
    that takes the features' conditioning out of the problem.
    """

    def __init__(self, design: np.ndarray, targets: np.ndarray, classes: int) -> None:
        self.design, self.classes = design, classes
        self._true = targets * len(targets) + np.arange(len(targets))  # Flat indices into (classes, examples).
        self._variance = np.einsum("ij,ij->j", design, design) / len(design)

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """(classes, examples) under `weights` of shape (classes, columns)."""
        return weights.astype(np.float32) @ self.design.T

    def solve(self, strength: float, start: np.ndarray | None, tolerance: float) -> tuple[np.ndarray, bool]:
        """The minimiser, and whether the estimated gap to the minimum fell below `tolerance` × the objective."""
        penalty = np.append(np.full(self.design.shape[1] - 1, strength), 0.0)
        weights = np.zeros((self.classes, len(penalty))) if start is None else start.copy()
        logits = self.logits(weights)
        loss, residual = self._softmax(logits)
        objective = loss + np.vdot(weights, penalty * weights) / 2
        gradient = self._gradient(residual) + penalty * weights
        history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
        for iteration in range(_MAX_ITERATIONS):
            if iteration in (0, 3) or iteration % 20 == 10:
                precondition = self._preconditioner(residual, penalty)
            direction = -_inverse_hessian_times(gradient, history, precondition)
            slope = np.vdot(gradient, direction)
            if -slope <= 2 * tolerance * objective:
                return weights, True
            # Logits are linear in the weights, so the line search needs no further pass over the features.
            change = self.logits(direction)
            step, short, long = 1.0, 0.0, np.inf
            for _ in range(40):
                new_weights, new_logits = weights + step * direction, logits + np.float32(step) * change
                loss, residual = self._softmax(new_logits)
                new_objective = loss + np.vdot(new_weights, penalty * new_weights) / 2
                new_slope = np.vdot(residual, change) / len(self.design) + np.vdot(penalty * new_weights, direction)
                if new_slope < 0.7 * slope:
                    short = step
                elif new_slope > -0.7 * slope or new_objective > objective * (1 + 1e-5):
                    long = step
                else:
                    break
                step = 3 * step if long == np.inf else (short + long) / 2
            else:  # float32 cannot resolve the slope any more: this is the minimum, to working precision.
                return weights, -slope <= 1e-4 * objective
            new_gradient = self._gradient(residual) + penalty * new_weights
            moved, turned = step * direction, new_gradient - gradient
            if (curvature := float(np.vdot(moved, turned))) > 0:
                history.append((moved, turned, 1 / curvature))
            weights, logits, gradient, objective = new_weights, new_logits, new_gradient, new_objective
        return weights, False

    def _gradient(self, residual: np.ndarray) -> np.ndarray:
        gradient = (self.design.T @ residual.T).T.astype(float, order="C") / len(self.design)
        return gradient - gradient.mean(0)  # Adding the same to every class changes nothing; keep rounding out.

    def _softmax(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean cross-entropy, and probabilities minus one-hot targets, (classes, examples)."""
        shifted = logits - logits.max(0)
        true = shifted.take(self._true)
        residual = np.exp(np.maximum(shifted, -40, out=shifted), out=shifted)  # The floor avoids slow denormals.
        right = residual.take(self._true)
        residual.put(self._true, 0)
        wrong = residual.sum(0)  # Summed apart from the true class, to stay precise when it is tiny.
        residual.put(self._true, -wrong)
        residual /= right + wrong
        return float(np.mean(np.log1p(right - 1 + wrong) - true, dtype=float)), residual

    def _preconditioner(self, residual: np.ndarray, penalty: np.ndarray) -> Operator:
        """An approximate inverse Hessian. Each example adds (diag(p) − ppᵀ) ⊗ xxᵀ to the true one.

        On the last columns, which have the most variance, it is exact. On each of the others it is the mean of
        diag(p) − ppᵀ times that column's variance.
        """
        classes, count = residual.shape
        p = residual.copy()
        p.put(self._true, p.take(self._true) + 1)
        p[p < 1e-7] = 0
        between = (p @ p.T).astype(float) / count
        curvature, axes = np.linalg.eigh(np.diag(between.sum(1)) - between)
        diagonal = 1 / (np.maximum(curvature, 1e-8)[:, None] * self._variance + penalty)
        diagonal[np.abs(axes.sum(0)).argmax()] = 0  # Nothing depends on what all classes have in common.
        exact = min(_EXACT_SIZE // classes, len(penalty))
        inverse = self._inverse_block(p, penalty[-exact:], max(curvature[-1], 1e-8)) if exact else None

        def apply(vector: np.ndarray) -> np.ndarray:
            result = axes @ (diagonal * (axes.T @ vector))
            if inverse is not None:
                result[:, -exact:] = (inverse @ vector[:, -exact:].ravel()).reshape(classes, exact)
            return result

        return apply

    def _inverse_block(self, p: np.ndarray, penalty: np.ndarray, curvature: float) -> np.ndarray:
        """The inverse Hessian of the last `len(penalty)` columns' weights, given probabilities `p`."""
        (classes, count), exact = p.shape, len(penalty)
        x = self.design[:, -exact:].T
        sums = np.zeros((classes * exact, classes * exact))
        for at in range(0, count, 8192):
            px = (p[:, None, at : at + 8192] * x[:, at : at + 8192]).reshape(len(sums), -1)
            sums += px @ px.T
        block, own = -sums.reshape(classes, exact, classes, exact) / count, np.arange(classes)
        block[own, :, own] -= block.sum(2)  # p sums to one, so diag(p) is the row sums of ppᵀ.
        # Stiffen the direction common to all classes, which is flat, and damp the rest a little.
        stiffness = np.kron(1 / classes + 1e-4 * np.eye(classes), np.diag(curvature * self._variance[-exact:]))
        return np.linalg.inv(block.reshape(sums.shape) + stiffness + np.diag(np.tile(penalty, classes)))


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
