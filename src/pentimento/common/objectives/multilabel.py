"""Any number of yes-or-no labels for each example, scored by Matthews correlation."""

import numpy as np
from scipy.special import expit, logit

from pentimento.common.intervals import nanmean
from pentimento.common.linear import (
    Design,
    Operator,
    PreparedFeatures,
    Probe,
    Readout,
    draw_validation_mask,
    find_varying_columns,
    fit_with_lbfgs,
    prepare_features,
)
from pentimento.common.objectives.base import ExampleLoss, Groups, TargetError
from pentimento.common.objectives.columns import Columns
from pentimento.common.terms import Terms


class Multilabel(Columns):
    """A label is predicted where its logit is positive. The score is the mean over labels of the correlation
    between prediction and truth, from −1 to 1.

    Every constant answer scores 0, however rare the labels are; accuracy would reward "never", and F1 "always".
    Unlike a ranking measure, it also sees logits that have all shifted. The probe is a logistic regression for
    each label, with one penalty for all.
    """

    terms = Terms(
        objective="multilabel", unit="Matthews correlation", group="label", loss="cross-entropy", constant=0.0
    )

    def read(self, values: np.ndarray) -> np.ndarray:
        table = super().read(values)
        invalid = table[(table != 0) & (table != 1)]
        if invalid.size:
            raise TargetError(f"holds {invalid[0]:g}, but must have 0 or 1 for each example and label")
        return table == 1

    def groups(self, targets: np.ndarray) -> Groups:
        """Group the examples by their rarest label. Those without a label form a group too."""
        no_label = targets.shape[1]
        rarest = np.where(targets, targets.sum(0), np.inf).argmin(1)
        labels, numbers = np.unique(np.where(targets.any(1), rarest, no_label), return_inverse=True)
        return Groups(["no label" if label == no_label else f"label {label}" for label in labels], numbers)

    def fit_probe(
        self,
        features: np.ndarray | PreparedFeatures,
        targets: np.ndarray,
        *,
        seed: int = 0,
        strength: float | None = None,
    ) -> Probe:
        prepared = prepare_features(features)
        labels = self.labels(targets)
        # A label that never varies keeps this constant prediction, its smoothed frequency.
        weight = np.zeros((len(labels), prepared.n_features))
        bias = logit((targets.sum(0) + 0.5) / (len(targets) + 1))
        varies = find_varying_columns(targets)
        if not prepared.varying_columns.size or not varies.any():
            return Probe(weight, bias, labels)

        validation = draw_validation_mask(self.groups(targets).numbers, seed)
        probe = fit_with_lbfgs(prepared, Sigmoids(targets[:, varies].T), validation, strength)
        weight[varies] = probe.weight
        bias[varies] = probe.bias
        return Probe(weight, bias, labels, probe.strength, probe.converged)

    def compute_statistics(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Mark the true positives, the predicted positives and the actual positives: (examples, 3, labels)."""
        predicted = self.outputs(readout, features, targets) > 0
        return np.stack([predicted & targets, predicted, targets], axis=1)

    def summarise(self, means: np.ndarray) -> np.ndarray:
        true_positive, predicted, actual = means.transpose(1, 0, 2)
        std_product = np.sqrt(predicted * (1 - predicted) * actual * (1 - actual))
        correlation = (true_positive - predicted * actual) / np.where(std_product > 0, std_product, np.inf)
        return nanmean(np.where((actual > 0) & (actual < 1), correlation, np.nan))

    def as_logits(self, outputs: np.ndarray) -> np.ndarray:
        return logit(outputs.clip(1e-7, 1 - 1e-7)) if 0 <= outputs.min() <= outputs.max() <= 1 else outputs

    def list_example_labels(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        examples, labels = np.nonzero(targets)
        return examples, labels

    def loss(self, readout: Readout, targets: np.ndarray) -> ExampleLoss:
        rows = readout.find_rows(self.labels(targets))
        signs = 1.0 - 2.0 * targets.T  # −1 where a label applies.

        def binary_cross_entropy(logits: np.ndarray, examples: np.ndarray) -> np.ndarray:
            return np.logaddexp(0, signs[:, examples] * logits[rows]).mean(0)

        return binary_cross_entropy


class Sigmoids:
    """The solver's `Loss` for yes-or-no targets (labels, examples): their cross-entropies, summed over labels."""

    def __init__(self, targets: np.ndarray) -> None:
        self.wanted = np.ascontiguousarray(targets, np.float32)
        self.n_outputs = len(targets)
        self.curvature = float(self.wanted.var(1).mean())
        self._signs = 1 - 2 * self.wanted

    def subset(self, rows: np.ndarray) -> "Sigmoids":
        return Sigmoids(self.wanted[:, rows])

    def evaluate(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        against = np.maximum(self._signs * logits, -40)  # The floor avoids slow denormals.
        losses = np.maximum(against, 0) + np.log1p(np.exp(-np.minimum(np.abs(against), 40)))
        return float(losses.sum(dtype=float)) / logits.shape[1], self._signs * expit(against)

    def project_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return gradient

    def preconditioner(self, design: Design, residual: np.ndarray, penalty: np.ndarray) -> Operator:
        """Invert each label's Hessian diagonal, taken about the mean of the examples near its boundary.

        A rare label's boundary lies far from the overall mean, which ties its bias to its weights.
        """
        curvature = np.abs(residual) * (1 - np.abs(residual))  # p (1 − p)
        total = curvature.mean(1, dtype=float, keepdims=True).clip(min=1e-8)
        centre = design.gradient(curvature)[:, :-1] / total
        diagonal = total * design.variance + penalty

        def apply(vector: np.ndarray) -> np.ndarray:
            weights = (vector[:, :-1] - vector[:, -1:] * centre) / diagonal[:, :-1]
            return np.column_stack([weights, vector[:, -1] / diagonal[:, -1] - (weights * centre).sum(1)])

        return apply

    def held_out_loss(self, logits: np.ndarray) -> float:
        """Compute plain cross-entropy. A prediction depends on a logit's sign, so logits must be calibrated."""
        return self.evaluate(logits)[0]
