"""How features moved in one phase: an affine map, and the covariance of what it leaves unexplained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pentimento.common.linear import (
    Cloud,
    class_means,
    class_statistics,
    discriminant,
    padded,
    quietened,
    resized,
    varying,
)
from pentimento.continual.heads.carry.covariance import Covariance
from pentimento.continual.heads.carry.tuning import Tuning
from pentimento.continual.heads.method import Current, Moved, pooled

MAX_LIFTED_UNITS = 1024


@dataclass(frozen=True)
class Drift:
    """For lifted features, after ≈ (before − before_mean) · A + after_mean, with an error of covariance `residual`.

    A is `gain` × the identity, plus the product of `factors` from the columns `sources` to the columns `targets`.
    Others never varied, so nothing more is known of them.
    """

    before_mean: np.ndarray
    after_mean: np.ndarray
    gain: float
    sources: np.ndarray
    targets: np.ndarray
    factors: list[np.ndarray]
    residual: Covariance
    explained: float = 1.0  # The share of the variance after the phase that is not in the residual.

    def reached(self, units: np.ndarray) -> np.ndarray:
        """Where features that vary only in `units` may vary next."""
        return np.union1d(units[units < len(self.after_mean)], self.targets)

    def turned(self, rows: np.ndarray, units: np.ndarray) -> np.ndarray:
        """`rows` · A, from the columns `units` to those that are reached."""
        if np.array_equal(units, self.sources) and np.array_equal(units, self.targets):
            return self.gain * rows + reduce(np.matmul, self.factors, rows)
        reached, staying = self.reached(units), units < len(self.after_mean)
        _, own, known = np.intersect1d(units, self.sources, return_indices=True)
        change = reduce(np.matmul, self.factors[1:], rows.take(own, axis=1) @ self.factors[0][known])
        unmoved = widened(self.gain * rows.compress(staying, axis=1), units[staying], reached)
        return unmoved + widened(change, self.targets, reached)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Where (examples, units) are expected to be after the phase."""
        centred = features - self.before_mean
        moved = self.gain * resized(centred, len(self.after_mean)) + self.after_mean
        moved[:, self.targets] += reduce(np.matmul, self.factors, centred[:, self.sources])
        return moved


def widened(rows: np.ndarray, columns: np.ndarray, wider: np.ndarray) -> np.ndarray:
    """Values for some sorted `columns`, with zeros for the others among `wider`."""
    if len(columns) == len(wider):
        return rows
    whole = np.zeros((len(rows), len(wider)))
    whole[:, wider.searchsorted(columns)] = rows
    return whole


def lift(features: np.ndarray, size: float) -> np.ndarray:
    """(examples, 2 × units): each unit, followed by a concave copy that grows in proportion with the example.

    With the copies an affine map can follow some of what a ReLU does. Wide layers get zeros in their place,
    which cost nothing.
    """
    lifted = np.zeros((len(features), 2 * features.shape[1]), np.result_type(features, np.float32))
    lifted[:, ::2] = features
    if features.shape[1] <= MAX_LIFTED_UNITS:
        rms = np.sqrt(np.mean(np.square(features, dtype=float), axis=1, keepdims=True))
        lifted[:, 1::2] = size * np.sqrt(features.clip(min=0) * rms)
    return lifted


def is_plain(columns: np.ndarray) -> np.ndarray:
    """Which of these columns of lifted features are units themselves, and not their copies."""
    return columns % 2 == 0


def fit_drift(current: Current, moved: Sequence[Moved], tuning: Tuning) -> Drift:
    """Weighted ridge regression on the current data and the stored examples.

    It shrinks towards the best multiple of the identity, by the penalty that generalised
    cross-validation picks for the features themselves. Drift that is exactly affine is therefore followed exactly.
    """
    weight = _weights(current, moved, tuning)
    before, after = (lift(features, tuning.lift) for features in pooled(current, moved))
    count, groups = len(current.before), current.groups
    drift = _regression(*_both_sides(before, after, weight, groups, tuning.between), count, tuning)
    # Training raises a few units for each class that it teaches, and for no old class. So the typical class shows
    # the old ones' shift better than the mean of all does.
    own = weight[:count, None] / class_means(weight[:count, None], groups)[groups]
    missed = class_means(own * after[:count], groups) - drift(class_means(own * before[:count], groups))
    shift = weight[:count].sum() * np.median(missed, axis=0) - np.bincount(groups, weight[:count]) @ missed
    return replace(drift, after_mean=drift.after_mean + tuning.median_shift * shift)


def _regression(before: "_Side", after: "_Side", current: int, tuning: Tuning) -> Drift:
    sources, x = before.columns, before.values
    if not x.any():
        nothing = [np.zeros((len(sources), len(after.columns)))]
        return Drift(before.mean, after.mean, 1.0, sources, after.columns, nothing, Covariance.of_rows(after.values))
    volume = _volume(before, after)
    before, after = (side._replace(values=side.values * volume[side.columns]) for side in (before, after))
    x, (gain, y) = before.values, _beyond_identity(before, after)
    if current < max(tuning.min_lifted_examples, 2.5 * len(sources)):
        sources, x = sources[is_plain(sources)], x[:, is_plain(sources)]
    factors, residual = (_ridge if len(x) > len(sources) else _wide_ridge)(x, y, is_plain(after.columns))
    factors[0] *= volume[sources, None]
    factors[-1] /= volume[after.columns]
    explained = max(1 - residual.trace / (float(np.vdot(after.values, after.values)) or np.inf), 0.0)
    residual = residual.mapped(lambda rows: rows / volume[after.columns])
    return Drift(before.mean, after.mean, gain, sources, after.columns, factors, residual, explained)


class _Side(NamedTuple):
    """Lifted features: their weighted `mean`, and the `values` of some `columns`, centred and times √weight."""

    mean: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(
        cls, lifted: np.ndarray, columns: np.ndarray, weight: np.ndarray, groups: np.ndarray, between: float
    ) -> "_Side":
        """The first examples are the current ones, whose `groups` keep only the share `between` of their variance."""
        mean, own = weight @ lifted, weight[: len(groups)]
        values = lifted.take(columns, axis=1) - mean[columns]
        means = class_means(own[:, None] * values[: len(groups)], groups) / class_means(own[:, None], groups)
        means -= np.bincount(groups, own) @ means / own.sum()
        values[: len(groups)] -= (1 - np.sqrt(between)) * means[groups]
        return cls(mean, columns, np.sqrt(weight)[:, None] * values)


def _weights(current: Current, moved: Sequence[Moved], tuning: Tuning) -> np.ndarray:
    stored = (_stored_weights(len(each.before), len(current.before), tuning.stored_weight) for each in moved)
    weight = np.concatenate([_current_weights(current, tuning.doubt), *stored])
    return weight / weight.sum()


def _both_sides(
    before: np.ndarray, after: np.ndarray, weight: np.ndarray, groups: np.ndarray, between: float
) -> tuple[_Side, _Side]:
    """A column that has stopped varying stays a target, to be sent to its constant."""
    sources = np.flatnonzero(varying(before))
    targets = np.union1d(np.flatnonzero(varying(after)), sources[sources < after.shape[1]])
    return _Side.of(before, sources, weight, groups, between), _Side.of(after, targets, weight, groups, between)


def _volume(*sides: _Side) -> np.ndarray:
    """A factor for each column, which turns down those far louder than the rest. They would set the penalty alone."""
    volume = np.ones(max(len(side.mean) for side in sides))
    for side in sides:
        sizes = np.sqrt(np.einsum("ij,ij->j", side.values, side.values))
        for kind in (is_plain(side.columns), ~is_plain(side.columns)):
            volume[side.columns[kind]] = np.minimum(volume[side.columns[kind]], quietened(sizes[kind]))
    return volume


def _current_weights(current: Current, doubt: float) -> np.ndarray:
    """Less weight on the examples that now show their own class most strongly; the mean weight is about one.

    Training amplifies exactly those, and a map that followed them would exaggerate what happens to old classes.
    """
    even = np.ones(len(current.after))
    if not (index := current.groups).any() or not (cloud := Cloud(current.after)).alive.size:
        return even
    features = cloud.coordinates() if cloud.wide else cloud.centred
    means, covariance = class_statistics(features, index)
    evidence = (features * discriminant(means, padded(covariance, 1.0, len(cloud.alive)))[0][index]).sum(1)
    return 2 * expit(-doubt * (evidence - evidence.mean()) / (evidence.std() or 1.0))


def _stored_weights(count: int, current: int, extra: float) -> np.ndarray:
    """A stored example is of the very task to be followed, so it counts for more than a current one."""
    return np.full(count, 1 + extra * current / np.sqrt(max(count, 50)))


def _beyond_identity(before: _Side, after: _Side) -> tuple[float, np.ndarray]:
    """The multiple of the identity that fits best, and what it leaves of the values after."""
    _, sources, targets = np.intersect1d(before.columns, after.columns, return_indices=True)
    unmoved = np.zeros_like(after.values)
    unmoved[:, targets] = before.values[:, sources]
    gain = float(np.vdot(unmoved, after.values) / np.vdot(before.values, before.values))
    unmoved *= -gain
    return gain, np.add(unmoved, after.values, out=unmoved)


def _ridge(x: np.ndarray, y: np.ndarray, judged: np.ndarray) -> tuple[list[np.ndarray], Covariance]:
    """The map from `x` to `y`, and the covariance of its error on new examples.

    The penalty is the best one for the columns of `y` that the mask `judged` selects.
    """
    variance, axes = np.linalg.eigh(x.T @ x)
    variance, cross, total = variance.clip(min=0), axes.T @ (x.T @ y), y.T @ y
    penalty, freedom = _best_penalty(variance, (cross[:, judged] ** 2).sum(1), np.diag(total)[judged].sum(), x.shape)
    solution = cross / (variance + penalty)[:, None]
    explained = solution.T @ (solution * (variance + 2 * penalty)[:, None])
    return [axes @ solution], Covariance((total - explained) / freedom**2)


def _wide_ridge(x: np.ndarray, y: np.ndarray, judged: np.ndarray) -> tuple[list[np.ndarray], Covariance]:
    """The same in the span of the examples, for when there are fewer of them than columns."""
    variance, axes = np.linalg.eigh(x @ x.T)
    variance, along = variance.clip(min=0), axes.T @ y
    squares = (along[:, judged] ** 2).sum(1)
    penalty, freedom = _best_penalty(variance, variance * squares, squares.sum(), x.shape)
    solution = along / (variance + penalty)[:, None]
    return [x.T @ axes, solution], Covariance.of_rows(penalty / freedom * solution)


def _best_penalty(
    variance: np.ndarray, signal: np.ndarray, total: float, shape: tuple[int, ...]
) -> tuple[float, float]:
    """Generalised cross-validation, from each principal axis's `variance` and squared covariance with the targets.

    With the penalty comes the share of the examples' freedom that its fit leaves. Dividing by the square of that
    turns training error into test error.
    """
    examples, columns = shape
    penalties = variance.sum() / columns * np.logspace(-7, 2, 37)[:, None]
    explained = (signal * (variance + 2 * penalties) / (variance + penalties) ** 2).sum(1)
    freedom = (1 - ((variance / (variance + penalties)).sum(1) + 1) / examples).clip(min=1e-3)
    error = (total - explained) / freedom**2
    best = np.argmin(np.where(freedom >= min(0.25, freedom[-1]), error, np.inf))  # Near interpolation it misleads.
    return float(penalties[best, 0]), float(freedom[best])
