"""One class for each example, scored by accuracy."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from pentimento.common.linear import Cloud, Probe, Readout, Softmax, as_cloud, fit_by_descent, fit_roughly, held_out
from pentimento.common.objectives.base import ExampleLoss, Groups, Objective, TargetError
from pentimento.common.terms import ACCURACY

MAX_CLASSES = 10_000
MANY_CLASSES, _SAMPLED_CLASSES = 200, 64
_UNLABELLED = -100  # PyTorch's `ignore_index`.
_OTHERS = "For other targets, set the task's objective"


class Classification(Objective):
    """Targets are (examples,), of integers or text. The probe is multinomial logistic regression."""

    terms, exclusive = ACCURACY, True

    def read(self, values: np.ndarray) -> np.ndarray:
        labels = values[:, 0] if values.shape[1:] == (1,) else values
        if labels.ndim != 1 or not labels.size:
            raise TargetError(f"has shape {labels.shape}, but must hold one label for each example. {_OTHERS}")
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
        if labels.dtype.kind in "SU":
            return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
            raise TargetError("must hold integers or text, with no NaN")
        return labels if (labels != labels // 1).any() else labels.astype(np.int64)

    def check(self, targets: np.ndarray, train: np.ndarray) -> None:
        if targets.dtype.kind == "f":
            raise TargetError(f"must hold integers or text, not fractions. {_OTHERS}")
        if (train == train[0]).all():
            raise TargetError("has only one class, so there is nothing to tell apart")
        classes = len(np.unique(train))
        if classes > MAX_CLASSES or (classes > 2000 and len(train) < 2 * classes):
            raise TargetError(
                f"has {classes:,} different labels among {len(train):,} training examples. The limit is "
                f"{MAX_CLASSES:,} classes, or 2,000 if most have one example. Are they identifiers? {_OTHERS}"
            )
        if unseen := set(targets.tolist()) - set(train.tolist()):
            raise TargetError(f"has the label {min(unseen)!r}, unseen in training")

    def labels(self, targets: np.ndarray) -> np.ndarray:
        return np.unique(targets)

    def groups(self, targets: np.ndarray) -> Groups:
        classes, index = np.unique(targets, return_inverse=True)
        return Groups([str(label) for label in classes.tolist()], index)

    def fit_probe(
        self, features: np.ndarray | Cloud, targets: np.ndarray, *, seed: int = 0, strength: float | None = None
    ) -> Probe:
        cloud, (classes, index) = as_cloud(features), np.unique(targets, return_inverse=True)
        if not cloud.alive.size or len(classes) == 1:
            constant = Probe(np.zeros((len(classes), cloud.units)), np.log(np.bincount(index) / len(index)), classes)
            return self._finished(constant, classes, index)
        probe = fit_by_descent(cloud, Softmax(index, len(classes)), held_out(index, seed), strength)
        return self._finished(probe, classes, index)

    def quick_probe(self, features: np.ndarray | Cloud, targets: np.ndarray, *, seed: int = 0) -> Probe:
        """With many classes, the prior on the weights is the one that suits a sample of them, and the fit is rough."""
        cloud, (classes, index) = as_cloud(features), np.unique(targets, return_inverse=True)
        if len(classes) <= MANY_CLASSES or not cloud.alive.size:
            return self.fit_probe(cloud, targets, seed=seed)
        some = np.random.default_rng(seed).permutation(len(classes))[index] < _SAMPLED_CLASSES
        strength = self.fit_probe(cloud.centred[some], index[some], seed=seed).strength * some.mean()
        return self._finished(fit_roughly(cloud, Softmax(index, len(classes)), strength), classes, index)

    def _finished(self, probe: Probe, classes: np.ndarray, index: np.ndarray) -> Probe:
        """A balanced one has the classes' frequencies taken out of its bias."""
        bias = probe.bias - np.log(np.bincount(index) / len(index)) if self.balanced else probe.bias
        return replace(probe, classes=classes, bias=bias)

    def tallies(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return readout.predict(features) == targets

    def summarise(self, means: np.ndarray) -> np.ndarray:
        return means

    def as_logits(self, outputs: np.ndarray) -> np.ndarray:
        if not 0 <= outputs.min() <= outputs.max() <= 1:
            return outputs
        return logit(outputs.clip(1e-7, 1 - 1e-7)) if outputs.shape[1] == 1 else np.log(outputs.clip(min=1e-37))

    def labelled(self, targets: np.ndarray) -> np.ndarray:
        return targets != (str(_UNLABELLED) if targets.dtype.kind == "U" else _UNLABELLED)

    def carriers(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(targets)), targets

    def loss(self, readout: Readout, targets: np.ndarray) -> ExampleLoss:
        rows = readout.rows_of(targets)

        def cross_entropy(logits: np.ndarray, examples: np.ndarray) -> np.ndarray:
            shifted = logits - logits.max(0)
            return np.log(np.exp(shifted).sum(0)) - shifted[rows[examples], np.arange(len(examples))]

        return cross_entropy
