"""L2-regularised multinomial logistic regression by preconditioned L-BFGS."""

from collections import deque

import numpy as np

_MEMORY = 12
_MAX_ITERATIONS = 2000


class Logistic:
    """Minimises mean cross-entropy + strength/2 · ‖weights‖², leaving the bias free.

    `design` is (examples, columns) in float32: nearly uncorrelated columns, and last a column of ones.
    The Hessian is then close to curvature · variance + strength in each column, and starting L-BFGS from
    the inverse of that removes the features' conditioning from the problem.
    """

    def __init__(self, design: np.ndarray, targets: np.ndarray, classes: int) -> None:
        self.design, self.classes = design, classes
        self._true = targets * len(targets) + np.arange(
            len(targets)
        )  # Flat indices into (classes, examples).
        self._variance = np.einsum("ij,ij->j", design, design) / len(design)

    def loss(self, weights: np.ndarray) -> float:
        """The mean cross-entropy under `weights` of shape (classes, columns)."""
        return self._softmax(self._logits(weights))[0]

    def solve(self, strength: float, start: np.ndarray | None, tolerance: float) -> tuple[np.ndarray, bool]:
        """The minimiser, and whether the estimated gap to the minimum fell below `tolerance` × the objective."""
        penalty = np.append(np.full(self.design.shape[1] - 1, strength), 0.0)
        weights = np.zeros((self.classes, len(penalty))) if start is None else start.copy()
        logits = self._logits(weights)
        loss, residual = self._softmax(logits)
        objective = loss + np.vdot(weights, penalty * weights) / 2
        gradient = self._gradient(residual) + penalty * weights
        history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
        for _ in range(_MAX_ITERATIONS):
            diagonal = 1 / (self._curvature(residual) * self._variance + penalty)
            direction = -_inverse_hessian_times(gradient, history, diagonal)
            slope = np.vdot(gradient, direction)
            if max(-slope, np.vdot(gradient, diagonal * gradient)) <= 2 * tolerance * objective:
                return weights, True
            # Logits are linear in the weights, so the line search needs no further pass over the features.
            change = self._logits(direction)
            step, short, long = 1.0, 0.0, np.inf
            for _ in range(40):
                new_weights, new_logits = weights + step * direction, logits + np.float32(step) * change
                loss, residual = self._softmax(new_logits)
                new_objective = loss + np.vdot(new_weights, penalty * new_weights) / 2
                new_slope = np.vdot(residual, change) / len(self.design) + np.vdot(
                    penalty * new_weights, direction
                )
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

    def _logits(self, weights: np.ndarray) -> np.ndarray:
        return weights.astype(np.float32) @ self.design.T

    def _gradient(self, residual: np.ndarray) -> np.ndarray:
        gradient = (residual @ self.design).astype(float) / len(self.design)
        return gradient - gradient.mean(
            0
        )  # Adding the same to every class changes nothing; keep rounding out.

    def _softmax(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean cross-entropy, and probabilities minus one-hot targets, (classes, examples)."""
        shifted = logits - logits.max(0)
        true = shifted.take(self._true)
        residual = np.exp(
            np.maximum(shifted, -40, out=shifted), out=shifted
        )  # The floor avoids slow denormals.
        right = residual.take(self._true)
        residual.put(self._true, 0)
        wrong = residual.sum(0)  # Summed apart from the true class, to stay precise when it is tiny.
        residual.put(self._true, -wrong)
        residual /= right + wrong
        return float(np.mean(np.log1p(right - 1 + wrong) - true, dtype=float)), residual

    def _curvature(self, residual: np.ndarray) -> float:
        """The mean non-zero eigenvalue of diag(p) − ppᵀ. Its trace 1 − Σp² equals −2 r_true − Σr²."""
        trace = (-2 * residual.take(self._true).sum() - np.vdot(residual, residual)) / len(self.design)
        return max(float(trace), 1e-8) / max(self.classes - 1, 1)


def _inverse_hessian_times(
    vector: np.ndarray, history: deque[tuple[np.ndarray, np.ndarray, float]], diagonal: np.ndarray
) -> np.ndarray:
    """The two-loop recursion of L-BFGS, starting from `diagonal` scaled to fit the latest step."""
    result, factors = vector.copy(), []
    for moved, turned, inverse in reversed(history):
        factors.append(inverse * np.vdot(moved, result))
        result -= factors[-1] * turned
    result *= diagonal
    if history:
        _, turned, inverse = history[-1]
        result /= inverse * np.vdot(turned, diagonal * turned)
    for (moved, turned, inverse), factor in zip(history, reversed(factors), strict=True):
        result += (factor - inverse * np.vdot(turned, result)) * moved
    return result
