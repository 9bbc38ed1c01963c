"""Cross-entropy over classes that exclude each other, as a loss for the solver."""

import numpy as np
from scipy.optimize import minimize_scalar

from pentimento.common.linear.solver import Design, Operator

_EXACT_SIZE = 120  # How many weights get their exact Hessian in the preconditioner.
_SAMPLE = 1280  # From how many examples, at most.


class Softmax:
    """The `Loss` of multinomial logistic regression, for `targets` numbered from 0."""

    def __init__(self, targets: np.ndarray, classes: int) -> None:
        self.targets, self.classes, self.curvature = targets, classes, 1 / classes
        self._true = targets * len(targets) + np.arange(len(targets))  # Flat indices into (classes, examples).

    @property
    def wanted(self) -> np.ndarray:
        return (self.targets == np.arange(self.classes)[:, None]).astype(np.float32)

    def on(self, rows: np.ndarray) -> "Softmax":
        return Softmax(self.targets[rows], self.classes)

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        shifted = logits - logits.max(0)
        true = shifted.take(self._true)
        residual = np.exp(np.maximum(shifted, -40, out=shifted), out=shifted)  # The floor avoids slow denormals.
        right = residual.take(self._true)
        residual.put(self._true, 0)
        wrong = residual.sum(0)  # Summed apart from the true class, to stay precise when it is tiny.
        residual.put(self._true, -wrong)
        residual /= right + wrong
        return float(np.mean(np.log1p(right - 1 + wrong) - true, dtype=float)), residual

    def identified(self, gradient: np.ndarray) -> np.ndarray:
        return gradient - gradient.mean(0)  # Adding the same to every class changes nothing; keep rounding out.

    def preconditioner(self, design: Design, residual: np.ndarray, penalty: np.ndarray) -> Operator:
        """Each example adds (diag(p) − ppᵀ) ⊗ xxᵀ to the true Hessian.

        On the last columns, which have the most variance, this is exact. On each of the others it is the mean of
        diag(p) − ppᵀ times that column's variance.
        """
        p = residual.copy()
        p.put(self._true, p.take(self._true) + 1)
        p[p < 1e-7] = 0
        between = (p @ p.T).astype(float) / design.examples
        curvature, axes = np.linalg.eigh(np.diag(between.sum(1)) - between)
        diagonal = 1 / (np.maximum(curvature, 1e-8)[:, None] * design.variance + penalty)
        diagonal[np.abs(axes.sum(0)).argmax()] = 0  # Nothing depends on what all classes have in common.
        exact = min(_EXACT_SIZE // self.classes, len(penalty))
        inverse = _inverse_block(design, p, penalty[-exact:], max(curvature[-1], 1e-8)) if exact else None

        def apply(vector: np.ndarray) -> np.ndarray:
            result = axes @ (diagonal * (axes.T @ vector))
            if inverse is not None:
                result[:, -exact:] = (inverse @ vector[:, -exact:].ravel()).reshape(self.classes, exact)
            return result

        return apply

    def held_out_loss(self, logits: np.ndarray) -> float:
        """The mean cross-entropy at the best temperature.

        Plain cross-entropy would favour weak penalties just for their confidence, at a cost in accuracy.
        """
        shifted = (logits - logits.max(0)).astype(float)
        true = shifted[self.targets, np.arange(len(self.targets))].mean()

        def loss(log_scale: float) -> float:
            scale = np.exp(log_scale)
            return np.log(np.exp(scale * shifted).sum(0)).mean() - scale * true

        return float(minimize_scalar(loss, bounds=(-5, 10), method="bounded", options={"xatol": 0.01}).fun)


def _inverse_block(design: Design, p: np.ndarray, penalty: np.ndarray, curvature: float) -> np.ndarray:
    """The inverse Hessian of the last `len(penalty)` columns' weights, given probabilities `p`."""
    step = 1 + p.shape[1] // _SAMPLE
    p, x = np.ascontiguousarray(p[:, ::step]), np.ascontiguousarray(design.matrix[::step, -len(penalty) :].T)
    (classes, count), exact = p.shape, len(penalty)
    px = (p[:, None] * x).reshape(classes * exact, -1)
    sums = (px @ px.T).astype(float)
    block, own = -sums.reshape(classes, exact, classes, exact) / count, np.arange(classes)
    block[own, :, own] -= block.sum(2)  # p sums to one, so diag(p) is the row sums of ppᵀ.
    # Stiffen the direction common to all classes, which is flat, and damp the rest a little.
    stiffness = np.kron(1 / classes + 1e-4 * np.eye(classes), np.diag(curvature * design.variance[-exact:]))
    return np.linalg.inv(block.reshape(sums.shape) + stiffness + np.diag(np.tile(penalty, classes)))
