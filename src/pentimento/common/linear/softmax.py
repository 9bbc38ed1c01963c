"""Cross-entropy over classes that exclude each other, as a loss for the solver."""

import numpy as np
from scipy.optimize import minimize_scalar

from pentimento.common.linear.solver import Design, Operator

# This many weights get their exact Hessian in the preconditioner, where inverting it is still cheap.
_MAX_EXACT_WEIGHTS = 120
# That Hessian is estimated from at most this many examples.
_MAX_HESSIAN_EXAMPLES = 1280


class SoftmaxLoss:
    """The `Loss` of multinomial logistic regression, for `targets` numbered from 0."""

    def __init__(self, targets: np.ndarray, classes: int) -> None:
        self.targets = targets
        self.classes = classes
        self.n_outputs = classes
        self.curvature = 1 / classes
        # Where each example's true class is in a flattened (n_classes, n_examples) array.
        self._label_indices = targets * len(targets) + np.arange(len(targets))

    @property
    def wanted(self) -> np.ndarray:
        return (self.targets == np.arange(self.classes)[:, None]).astype(np.float32)

    def subset(self, rows: np.ndarray | slice) -> "SoftmaxLoss":
        return SoftmaxLoss(self.targets[rows], self.classes)

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        shifted = logits - logits.max(0)
        label_logits = shifted.take(self._label_indices)
        # One buffer holds the shifted logits, then their exponentials, and at last the residual, p − one-hot.
        np.maximum(shifted, -40, out=shifted)  # The floor avoids slow denormals.
        residual = np.exp(shifted, out=shifted)
        label_mass = residual.take(self._label_indices)
        residual.put(self._label_indices, 0)
        other_mass = residual.sum(0)  # Summed apart from the true class, to stay precise when it is tiny.
        residual.put(self._label_indices, -other_mass)
        residual /= label_mass + other_mass
        losses = np.log1p(label_mass - 1 + other_mass) - label_logits
        return float(np.mean(losses, dtype=float)), residual

    def project_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return gradient - gradient.mean(0)  # Adding the same to every class changes nothing; keep rounding out.

    def preconditioner(self, design: Design, residual: np.ndarray, penalty: np.ndarray) -> Operator:
        """Approximate the inverse of the Hessian, to which each example adds (diag(p) − ppᵀ) ⊗ xxᵀ.

        On the last columns, which have the most variance, this is exact. On each of the others it is the mean of
        diag(p) − ppᵀ times that column's variance.
        """
        probabilities = residual.copy()
        probabilities.put(self._label_indices, probabilities.take(self._label_indices) + 1)
        probabilities[probabilities < 1e-7] = 0
        mean_outer = (probabilities @ probabilities.T).astype(float) / design.examples
        curvatures, axes = np.linalg.eigh(np.diag(mean_outer.sum(1)) - mean_outer)
        inverse_diagonal = 1 / (np.maximum(curvatures, 1e-8)[:, None] * design.variance + penalty)
        common_axis = np.abs(axes.sum(0)).argmax()
        inverse_diagonal[common_axis] = 0  # Nothing depends on what all classes have in common.

        n_exact = min(_MAX_EXACT_WEIGHTS // self.classes, len(penalty))
        inverse_block = None
        if n_exact:
            inverse_block = _invert_hessian_block(design, probabilities, penalty[-n_exact:], max(curvatures[-1], 1e-8))

        def apply(vector: np.ndarray) -> np.ndarray:
            result = axes @ (inverse_diagonal * (axes.T @ vector))
            if inverse_block is not None:
                result[:, -n_exact:] = (inverse_block @ vector[:, -n_exact:].ravel()).reshape(self.classes, n_exact)
            return result

        return apply

    def held_out_loss(self, logits: np.ndarray) -> float:
        """Compute the mean cross-entropy at the best temperature.

        Plain cross-entropy would favour weak penalties just for their confidence, at a cost in accuracy.
        """
        shifted = (logits - logits.max(0)).astype(float)
        mean_label_logit = shifted[self.targets, np.arange(len(self.targets))].mean()

        def loss(log_scale: float) -> float:
            scale = np.exp(log_scale)
            return np.log(np.exp(scale * shifted).sum(0)).mean() - scale * mean_label_logit

        return float(minimize_scalar(loss, bounds=(-5, 10), method="bounded", options={"xatol": 0.01}).fun)


def _invert_hessian_block(
    design: Design, probabilities: np.ndarray, penalty: np.ndarray, curvature: float
) -> np.ndarray:
    """Invert the Hessian of the last `len(penalty)` columns' weights. `probabilities` is (n_classes, n_examples)."""
    n_columns = len(penalty)
    stride = 1 + probabilities.shape[1] // _MAX_HESSIAN_EXAMPLES
    probabilities = np.ascontiguousarray(probabilities[:, ::stride])
    features = np.ascontiguousarray(design.matrix[::stride, -n_columns:].T)  # (n_columns, n_examples)
    n_classes, n_examples = probabilities.shape

    weighted = (probabilities[:, None] * features).reshape(n_classes * n_columns, -1)
    outer = (weighted @ weighted.T).astype(float)  # The sum of ppᵀ ⊗ xxᵀ.
    hessian = -outer.reshape(n_classes, n_columns, n_classes, n_columns) / n_examples
    classes = np.arange(n_classes)
    hessian[classes, :, classes] -= hessian.sum(2)  # p sums to one, so diag(p) is the row sums of ppᵀ.

    # Stiffen the direction common to all classes, which is flat, and damp the rest a little.
    damping = np.kron(1 / n_classes + 1e-4 * np.eye(n_classes), np.diag(curvature * design.variance[-n_columns:]))
    return np.linalg.inv(hessian.reshape(outer.shape) + damping + np.diag(np.tile(penalty, n_classes)))
