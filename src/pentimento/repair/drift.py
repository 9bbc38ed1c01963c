"""How features moved in one phase: an affine map, and the covariance of what it leaves unexplained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pentimento.diagnosis.cloud import Cloud
from pentimento.repair.gaussian import class_statistics, discriminant, padded

# Chosen on one CIFAR run; the manual reports on others.
DOUBT = 1.5
STORED_WEIGHT = 0.017
LIFT = 2.0
RIDGE = 3.0
MAX_LIFTED_UNITS = 1024
MIN_LIFTED_EXAMPLES = 2000  # From fewer, a map that reads the concave copies extrapolates wildly.


class Current(NamedTuple):
    """The data being learned: its features (examples, units) before and after the phase, and its labels."""

    before: np.ndarray
    after: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Drift:
    """For lifted features, after ≈ (before − before_mean) · A + after_mean, with an error of covariance `residual`.

    A is `gain` × the identity, plus `matrix` from the columns `sources` to the columns `targets`. Others
    never varied, so nothing more is known of them.
    """

    before_mean: np.ndarray
    after_mean: np.ndarray
    gain: float
    sources: np.ndarray
    targets: np.ndarray
    matrix: np.ndarray
    residual: np.ndarray

    def restricted(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For features that vary only in `units`: where they may vary next, A between the two, and the residual."""
        reached = np.union1d(units[units < len(self.after_mean)], self.targets)
        matrix, residual = self.gain * (units[:, None] == reached), np.zeros((len(reached), len(reached)))
        _, rows, known = np.intersect1d(units, self.sources, return_indices=True)
        columns = reached.searchsorted(self.targets)
        matrix[np.ix_(rows, columns)] += self.matrix[known]
        residual[np.ix_(columns, columns)] = self.residual
        return reached, matrix, residual

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Where (examples, units) are expected to be after the phase."""
        centred = features - self.before_mean
        moved = self.gain * resized(centred, len(self.after_mean)) + self.after_mean
        moved[:, self.targets] += centred[:, self.sources] @ self.matrix
        return moved


def lift(features: np.ndarray) -> np.ndarray:
    """(examples, 2 × units): each unit, followed by a concave copy that grows in proportion with the example.

    With the copies an affine map can follow some of what a ReLU does. Wide layers get zeros in their place,
    which cost nothing.
    """
    lifted = np.zeros((len(features), 2 * features.shape[1]), np.result_type(features, np.float32))
    lifted[:, ::2] = features
    if features.shape[1] <= MAX_LIFTED_UNITS:
        size = np.sqrt(np.mean(np.square(features, dtype=float), axis=1, keepdims=True))
        lifted[:, 1::2] = LIFT * np.sqrt(features.clip(min=0) * size)
    return lifted


def fit_drift(current: Current, stored: Sequence[tuple[np.ndarray, np.ndarray]] = ()) -> Drift:
    """Weighted ridge regression on the current data and on the `stored` examples' (before, after) features.

    It shrinks towards the best multiple of the identity, by `RIDGE` times the penalty that generalised
    cross-validation picks for the features themselves. Drift that is exactly affine is therefore followed exactly.
    """
    weight = np.concatenate([_weights(current), *(_stored_weights(len(x), len(current.labels)) for x, _ in stored)])
    weight /= weight.sum()
    before, after = (lift(np.concatenate(part)) for part in zip(current[:2], *stored, strict=True))
    sources, targets = (np.flatnonzero((each != each[0]).any(0)) for each in (before, after))
    targets = np.union1d(targets, sources[sources < after.shape[1]])
    before_mean, after_mean, root = weight @ before, weight @ after, np.sqrt(weight)[:, None]
    x = root * (before.take(sources, axis=1) - before_mean[sources])
    y = root * (after.take(targets, axis=1) - after_mean[targets])
    if not x.any():
        return Drift(before_mean, after_mean, 1.0, sources, targets, np.zeros((len(sources), len(targets))), y.T @ y)
    unmoved, same = np.zeros_like(y), np.nonzero(sources[:, None] == targets)
    unmoved[:, same[1]] = x[:, same[0]]
    gain = float(np.vdot(unmoved, y) / np.vdot(x, x))
    y -= gain * unmoved
    if len(current.labels) < max(MIN_LIFTED_EXAMPLES, 2.5 * len(sources)):
        x, sources = x[:, sources % 2 == 0], sources[sources % 2 == 0]

    variance, axes = np.linalg.eigh(x.T @ x)
    variance, cross, yy, plain = variance.clip(min=0), axes.T @ (x.T @ y), y.T @ y, targets % 2 == 0
    penalties = variance.mean() * np.logspace(-7, 2, 37)[:, None]
    explained = ((cross[:, plain] ** 2).sum(1) * (variance + 2 * penalties) / (variance + penalties) ** 2).sum(1)
    # The share of the examples' freedom that the fit leaves. Its square turns training error into test error.
    freedom = (1 - ((variance / (variance + penalties)).sum(1) + 1) / len(x)).clip(min=1e-3)
    error = (np.diag(yy)[plain].sum() - explained) / freedom**2
    best = np.argmin(np.where(freedom >= min(0.25, freedom[-1]), error, np.inf))  # Near interpolation it misleads.
    penalty = RIDGE * penalties[best]
    solution = cross / (variance + penalty)[:, None]
    residual = (yy - solution.T @ (solution * (variance + 2 * penalty)[:, None])) / freedom[best] ** 2
    return Drift(before_mean, after_mean, gain, sources, targets, axes @ solution, residual)


def resized(array: np.ndarray, units: int) -> np.ndarray:
    """`array` with its last columns dropped, or zeros added, to make `units` of them."""
    return np.pad(array[:, :units], [(0, 0), (0, max(units - array.shape[1], 0))])


def _weights(current: Current) -> np.ndarray:
    """Less weight on the examples that now show their own class most strongly; the mean weight is about one.

    Training amplifies exactly those, and a map that followed them would exaggerate what happens to old classes.
    """
    classes, targets = np.unique(current.labels, return_inverse=True)
    features = Cloud(current.after).centred
    if len(classes) < 2 or not features.size:
        return np.ones(len(targets))
    means, covariance = class_statistics(features, targets)
    evidence = (features * discriminant(means, padded(covariance, 1.0))[0][targets]).sum(1)
    return 2 * expit(-DOUBT * (evidence - evidence.mean()) / (evidence.std() or 1.0))


def _stored_weights(count: int, current: int) -> np.ndarray:
    """A stored example is of the very classes to be followed, so it counts for more than a current one."""
    return np.full(count, 1 + STORED_WEIGHT * current / np.sqrt(max(count, 50)))
