"""One class for each example, scored by accuracy."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from pentimento.common.linear import (
    MANY_CLASSES,
    PreparedFeatures,
    Probe,
    Readout,
    SoftmaxLoss,
    draw_validation_mask,
    fit_with_lbfgs,
    prepare_features,
)
from pentimento.common.objectives.base import ExampleLoss, Groups, Objective, TargetError
from pentimento.common.terms import ACCURACY

# More labels than this are more likely identifiers than classes.
MAX_CLASSES = 10_000
# With over `MANY_CLASSES` classes, `fit_approximate_probe` tunes its penalty on this many of them.
_SAMPLED_CLASSES = 64
# PyTorch's mark for an example without a label.
_IGNORE_INDEX = -100
_OBJECTIVE_HINT = "For other targets, set the task's objective"


class Classification(Objective):
    """Targets are (examples,), of integers or text. The probe is multinomial logistic regression."""

    terms = ACCURACY
    exclusive = True

    def read(self, values: np.ndarray) -> np.ndarray:
        labels = values[:, 0] if values.shape[1:] == (1,) else values
        if labels.ndim != 1 or not labels.size:
            raise TargetError(f"has shape {labels.shape}, but must hold one label for each example. {_OBJECTIVE_HINT}")
        if labels.dtype == object:
            labels = np.array(labels.tolist())
        if labels.dtype.kind == "S":
            return np.char.decode(labels, "utf-8", "replace")
        if labels.dtype.kind == "U":
            return labels
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
            raise TargetError("must hold integers or text, with no NaN")
        has_fractions = (labels != labels // 1).any()  # `check` refuses them.
        return labels if has_fractions else labels.astype(np.int64)

    def check(self, targets: np.ndarray, train: np.ndarray) -> None:
        if targets.dtype.kind == "f":
            raise TargetError(f"must hold integers or text, not fractions. {_OBJECTIVE_HINT}")
        if (train == train[0]).all():
            raise TargetError("has only one class, so there is nothing to classify")
        classes = len(np.unique(train))
        if classes > MAX_CLASSES or (classes > 2000 and len(train) < 2 * classes):
            raise TargetError(
                f"has {classes:,} different labels among {len(train):,} training examples. The limit is "
                f"{MAX_CLASSES:,} classes, or 2,000 if most have one example. Are they identifiers? {_OBJECTIVE_HINT}"
            )
        unseen = set(targets.tolist()) - set(train.tolist())
        if unseen:
            raise TargetError(f"has the label {min(unseen)!r}, unseen in training")

    def labels(self, targets: np.ndarray) -> np.ndarray:
        return np.unique(targets)

    def groups(self, targets: np.ndarray) -> Groups:
        classes, index = np.unique(targets, return_inverse=True)
        return Groups([str(label) for label in classes.tolist()], index)

    def fit_probe(
        self,
        features: np.ndarray | PreparedFeatures,
        targets: np.ndarray,
        *,
        seed: int = 0,
        strength: float | None = None,
    ) -> Probe:
        prepared = prepare_features(features)
        classes, class_indices = np.unique(targets, return_inverse=True)
        if not prepared.varying_columns.size or len(classes) == 1:
            probe = Probe(np.zeros((len(classes), prepared.n_features)), _log_frequencies(class_indices), classes)
        else:
            loss = SoftmaxLoss(class_indices, len(classes))
            probe = fit_with_lbfgs(prepared, loss, draw_validation_mask(class_indices, seed), strength)
        return self._with_classes(probe, classes, class_indices)

    def fit_approximate_probe(
        self, features: np.ndarray | PreparedFeatures, targets: np.ndarray, *, seed: int = 0
    ) -> Probe:
        """Fit a probe to convergence. With many classes, tune its penalty on a sample of them."""
        prepared = prepare_features(features)
        classes, class_indices = np.unique(targets, return_inverse=True)
        if len(classes) <= MANY_CLASSES or not prepared.varying_columns.size:
            return self.fit_probe(prepared, targets, seed=seed)
        sample = np.random.default_rng(seed).permutation(len(classes))[class_indices] < _SAMPLED_CLASSES
        sample_probe = self.fit_probe(prepared.centred[sample], class_indices[sample], seed=seed)
        # The loss is a mean, so the same prior on the weights is a weaker penalty when there are more examples.
        strength = sample_probe.strength * sample.mean()
        if np.isnan(strength):  # No feature varies within the sample.
            return self.fit_probe(prepared, targets, seed=seed)
        return self.fit_probe(prepared, targets, seed=seed, strength=strength)

    def _with_classes(self, probe: Probe, classes: np.ndarray, class_indices: np.ndarray) -> Probe:
        """Label the probe's rows. For a balanced objective, also take the classes' frequencies out of its bias."""
        bias = probe.bias - _log_frequencies(class_indices) if self.balanced else probe.bias
        return replace(probe, classes=classes, bias=bias)

    def compute_statistics(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return readout.predict(features) == targets

    def summarise(self, means: np.ndarray) -> np.ndarray:
        return means

    def as_logits(self, outputs: np.ndarray) -> np.ndarray:
        if not 0 <= outputs.min() <= outputs.max() <= 1:
            return outputs
        return logit(outputs.clip(1e-7, 1 - 1e-7)) if outputs.shape[1] == 1 else np.log(outputs.clip(min=1e-37))

    def labelled(self, targets: np.ndarray) -> np.ndarray:
        return targets != (str(_IGNORE_INDEX) if targets.dtype.kind == "U" else _IGNORE_INDEX)

    def list_example_labels(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(targets)), targets

    def loss(self, readout: Readout, targets: np.ndarray) -> ExampleLoss:
        rows = readout.find_rows(targets)

        def cross_entropy(logits: np.ndarray, examples: np.ndarray) -> np.ndarray:
            shifted = logits - logits.max(0)
            return np.log(np.exp(shifted).sum(0)) - shifted[rows[examples], np.arange(len(examples))]

        return cross_entropy


def _log_frequencies(class_indices: np.ndarray) -> np.ndarray:
    return np.log(np.bincount(class_indices) / len(class_indices))
