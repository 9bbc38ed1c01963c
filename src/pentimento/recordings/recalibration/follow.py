"""Follow the drift: estimate where each stimulus's mean response has gone.

Responses are Gaussian around their stimulus's mean, with one covariance. Each mean's drift is Gaussian too, and
stimuli that were alike on the reference day drift alike, so one labelled trial also informs its neighbours. The
unlabelled trials join in by expectation-maximisation, and the decoder is the discriminant of the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist
from scipy.special import xlogy
from sklearn.covariance import ledoit_wolf_shrinkage

from pentimento.common.linear import Readout, class_means
from pentimento.common.objectives.classification import MANY_CLASSES
from pentimento.recordings.recalibration.problem import Problem

_SIZES = (1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)  # Of the drift, as a share of the responses' variance.
_ROUNDS, _REFIT_EVERY = 10, 3
_FIRST_SOFTNESS, _SOFTNESS = 3.0, 1.5  # What log-likelihoods are divided by, since no recording is quite Gaussian.
_BLEND = 0.3  # The pull of a variance towards the others', of the drift's covariance towards its diagonal, and of
# the noise's towards the later day's.
_FLOOR = 0.02


class Kernel(NamedTuple):
    """Over stimuli: `size` · (likeness + `own` · I) + `offset`.

    That is drift which like stimuli share, drift of each alone, and an offset of all, which may be far larger.
    """

    size: float
    own: float
    offset: float


_KERNELS = [Kernel(size, own, offset) for size in _SIZES for own in (0.1, 1) for offset in (size, 1)]


class Fit(NamedTuple):
    """A bound on the log-evidence, each trial's share in each stimulus, the means and the log-frequencies."""

    evidence: float
    shares: np.ndarray
    means: np.ndarray
    log_prior: np.ndarray


@dataclass(frozen=True)
class Drift:
    """The model, along axes in which the noise is white and the drift's variances are `spectrum` times a kernel."""

    trials: np.ndarray  # The later day's, (trials, axes).
    known: np.ndarray  # One-hot, for the first of them.
    means: np.ndarray  # The reference day's, (stimuli, axes).
    frequencies: np.ndarray
    spectrum: np.ndarray
    likeness: np.ndarray  # (stimuli, stimuli)

    def posterior(self, shares: np.ndarray, kernels: Sequence[Kernel]) -> tuple[float, np.ndarray, Kernel]:
        """For the likeliest of `kernels`: the evidence that it gains over no drift, the new means, and itself.

        All sizes share one eigendecomposition, and the offset is an update of rank one (Sherman and Morrison).
        """
        root = np.sqrt(shares.sum(0) + 1e-9)[:, None]
        seen = (shares.T @ self.trials - root**2 * self.means) / root  # The drift plus noise of variance 1.

        @cache
        def turned(own: float) -> tuple[np.ndarray, ...]:
            values, turn = np.linalg.eigh((self.likeness + own * np.eye(len(root), dtype=root.dtype)) * root * root.T)
            return np.outer(values.clip(0), self.spectrum), turn, turn.T @ seen, (turn.T @ root)[:, 0]

        def fitted(kernel: Kernel) -> tuple[float, Kernel, np.ndarray]:
            signal, _, along, common = turned(kernel.own)
            variance, offset = 1 + kernel.size * signal, kernel.offset * self.spectrum
            noise, lent = along / variance, common[:, None] / variance
            wider = 1 + offset * (common @ lent)
            kept = along - noise + lent * (offset * (common @ noise) / wider)
            return float(np.vdot(along, kept) - np.log(variance).sum() - np.log(wider).sum()) / 2, kernel, kept

        gain, kernel, kept = max(map(fitted, kernels), key=lambda fit: fit[0])
        return gain, self.means + turned(kernel.own)[1] @ kept / root, kernel

    def shares(self, means: np.ndarray, log_prior: np.ndarray, softness: float) -> np.ndarray:
        """How likely each trial is to be of each stimulus."""
        logits = self._logits(means) / softness + log_prior
        logits -= logits.max(1, keepdims=True)
        shares = np.exp(logits.clip(min=-50, out=logits), out=logits)  # Denormal numbers are slow.
        shares /= shares.sum(1, keepdims=True)
        shares[: len(self.known)] = self.known
        return shares

    def fit(self, start: np.ndarray, rounds: int = _ROUNDS) -> Fit:
        """Expectation-maximisation from these means."""
        shares, kernel = self.shares(start, np.log(self.frequencies), _FIRST_SOFTNESS), _KERNELS[0]
        for turn in range(rounds):
            _, means, kernel = self.posterior(shares, [kernel] if turn % _REFIT_EVERY else _KERNELS)
            log_prior = np.log((shares.mean(0) + self.frequencies) / 2)
            shares = self.shares(means, log_prior, _SOFTNESS)
        gain, means, _ = self.posterior(shares, [kernel])
        without_drift = np.sum(shares * (self._logits(self.means) + log_prior) - xlogy(shares, shares), dtype=float)
        return Fit(gain + float(without_drift), shares, means, log_prior)

    def best(self, offset: np.ndarray) -> Fit:
        """From no drift, an offset, and what the labelled trials say if the drift is as likely or as large as can be.

        With many stimuli it works in single precision, and goes on only from the start that leads after one round.
        """
        starts = [self.means, self.means + offset]
        if len(self.known):
            shares = np.pad(self.known, [(0, len(self.trials) - len(self.known)), (0, 0)])
            starts += [self.posterior(shares, kernels)[1] for kernels in (_KERNELS, _KERNELS[-1:])]
        if len(self.means) <= MANY_CLASSES:
            return max(map(self.fit, starts), key=lambda fit: fit.evidence)
        single = Drift(*(each.astype(np.float32) for each in vars(self).values()))
        leading = max((single.fit(each.astype(np.float32), 1) for each in starts), key=lambda fit: fit.evidence)
        return single.fit(leading.means, _ROUNDS - 1)

    def _logits(self, means: np.ndarray) -> np.ndarray:
        return self.trials @ means.T - (means**2).sum(1) / 2


def follow(problem: Problem) -> Readout:
    """The decoder of the likeliest fit."""
    means = class_means(problem.reference, problem.targets)
    centre, units = means.mean(0), _noise_levels(problem, means)
    residuals = (problem.reference - means[problem.targets]) / units
    means, later, stimuli = (means - centre) / units, (problem.later - centre) / units, len(means)

    within = residuals.T @ residuals / max(len(residuals) - stimuli, 1)
    shrinkage = ledoit_wolf_shrinkage(residuals, assume_centered=True)
    noise = (1 - shrinkage) * within
    np.fill_diagonal(noise, np.maximum(within.diagonal(), 1) + _FLOOR)
    total = _towards_diagonal(within + means.T @ means / stimuli, _BLEND)
    spectrum, axes = linalg.eigh(total, noise)

    known, frequencies = np.eye(stimuli)[problem.given], np.bincount(problem.targets) / len(problem.targets)
    likeness = _likeness(means / np.sqrt(total.diagonal()))
    model = Drift(later @ axes, known, means @ axes, frequencies, spectrum, likeness)
    offset = (problem.later.mean(0) - problem.reference.mean(0)) / units @ axes
    best = model.best(offset)

    moved = best.means @ axes.T @ noise
    own = _towards_diagonal(_scatter(later, best.shares, moved), shrinkage) + _FLOOR * np.eye(len(noise))
    weight = linalg.solve((1 - _BLEND) * noise + _BLEND * own, moved.T, assume_a="pos").T
    bias = best.log_prior - (weight * moved).sum(1) / 2
    return Readout(weight / units, bias - weight @ (centre / units), np.arange(stimuli))


def _noise_levels(problem: Problem, means: np.ndarray) -> np.ndarray:
    """Each channel's standard deviation within a stimulus. One that has grown louder is taken to be noisier."""
    residuals = problem.reference - means[problem.targets]
    variance = (residuals**2).sum(0) / max(len(residuals) - len(means), 1) + 1e-6 * problem.reference.var(0)
    variance *= np.maximum(problem.later.var(0) / problem.reference.var(0), 1)
    return np.sqrt((1 - _BLEND) * variance + _BLEND * np.median(variance))


def _likeness(means: np.ndarray) -> np.ndarray:
    """A kernel over stimuli, for drift that is a linear function of their old means plus a smooth one."""
    means = means / (np.sqrt((means**2).sum(1).mean()) or 1)
    return means @ means.T + np.exp(-cdist(means, means, "sqeuclidean") / 2)


def _scatter(trials: np.ndarray, shares: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The covariance of trials about the means that they have shares in."""
    cross = (shares.T @ trials).T @ means
    return (trials.T @ trials - cross - cross.T + means.T * shares.sum(0) @ means) / len(trials)


def _towards_diagonal(covariance: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * covariance + np.diag(share * covariance.diagonal())
