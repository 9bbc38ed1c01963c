"""Follow the drift: estimate where each stimulus's mean response has gone.

Responses are Gaussian around their stimulus's mean, with one covariance. Each mean's drift is Gaussian too, and
stimuli that were alike on the reference day drift alike, so one labelled trial also informs its neighbours. The
unlabelled trials join in by expectation-maximisation, and the decoder is the discriminant of the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist
from scipy.special import xlogy
from sklearn.covariance import ledoit_wolf_shrinkage

from pentimento.common.linear import Readout, class_means
from pentimento.common.objectives.classification import MANY_CLASSES
from pentimento.recordings.recalibration.problem import Problem

# Candidate variances of the drift, as fractions of the responses' variance.
_DRIFT_SIZES = (1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
# Iterations of expectation-maximisation.
_N_ITERATIONS = 10
# Trying every kernel is the costly step, so it is done only in every third iteration.
_SELECT_KERNEL_EVERY = 3
# Log-likelihoods are divided by a temperature, since no recording is quite Gaussian. The first means are least sure.
_INITIAL_TEMPERATURE = 3.0
_TEMPERATURE = 1.5
# The shrinkage of a channel's variance towards the others', of the drift's covariance towards its diagonal, and of
# the noise's covariance towards the later day's.
_SHRINKAGE = 0.3
# This is added to the diagonal of a noise covariance, to keep it invertible.
_VARIANCE_FLOOR = 0.02


class Kernel(NamedTuple):
    """The covariance of drift between stimuli: `size` · (similarity + `independent` · I) + `offset`.

    That is drift which similar stimuli share, drift of each alone, and an offset of all, which may be far larger.
    """

    size: float
    independent: float
    offset: float


_KERNELS = [
    Kernel(size, independent, offset) for size in _DRIFT_SIZES for independent in (0.1, 1) for offset in (size, 1)
]


class Fit(NamedTuple):
    """The outcome of expectation-maximisation."""

    evidence: float  # A lower bound on the log-evidence.
    responsibilities: np.ndarray  # (n_trials, n_stimuli)
    means: np.ndarray  # (n_stimuli, n_axes)
    log_prior: np.ndarray  # (n_stimuli,)


class _Eigenbasis(NamedTuple):
    """The eigendecomposition of a kernel of size one without its offset, weighted by the counts of trials."""

    vectors: np.ndarray  # (n_stimuli, n_stimuli)
    drift_variances: np.ndarray  # (n_stimuli, n_axes)
    observed_drift: np.ndarray  # In this basis, (n_stimuli, n_axes).
    offset_direction: np.ndarray  # In this basis, (n_stimuli,).


class _Denoised(NamedTuple):
    """What a kernel without its offset makes of the observed drift, in its eigenbasis, where it is diagonal."""

    precisions: np.ndarray  # Of drift plus noise, (n_stimuli, n_axes).
    twice_gain: float  # Twice the log-evidence that it gains over no drift.
    offset_precision: np.ndarray  # How precisely the data would show an offset, (n_axes,).
    offset_evidence: np.ndarray  # The offset that they show, times that precision, (n_axes,).


def _denoise(basis: _Eigenbasis, size: float) -> _Denoised:
    """Compute the terms that all kernels of this eigenbasis and size share."""
    precisions = size * basis.drift_variances
    precisions += 1
    np.reciprocal(precisions, out=precisions)
    noise = basis.observed_drift * precisions
    twice_gain = np.vdot(basis.observed_drift, basis.observed_drift - noise) + np.log(precisions).sum()
    return _Denoised(
        precisions=precisions,
        twice_gain=float(twice_gain),
        offset_precision=basis.offset_direction**2 @ precisions,
        offset_evidence=basis.offset_direction @ noise,
    )


@dataclass(frozen=True)
class DriftModel:
    """The model, along axes in which the noise is white and the drift's variances are `spectrum` times a kernel."""

    trials: np.ndarray  # The later day's, (n_trials, n_axes).
    labels: np.ndarray  # One-hot, for the first of those trials.
    means: np.ndarray  # The reference day's, (n_stimuli, n_axes).
    frequencies: np.ndarray  # Of the stimuli on the reference day.
    spectrum: np.ndarray  # (n_axes,)
    similarity: np.ndarray  # (n_stimuli, n_stimuli)

    def infer_means(self, responsibilities: np.ndarray, kernels: Sequence[Kernel]) -> tuple[float, np.ndarray, Kernel]:
        """Compute the posterior means of the stimuli, under the likeliest of `kernels`. This is the M-step.

        Returns:
            The log-evidence that this kernel gains over no drift, the means, and the kernel.
        """
        sqrt_counts = np.sqrt(responsibilities.sum(0) + 1e-9)[:, None]
        # Scaled so, each stimulus's mean residual is its drift plus noise of variance 1.
        observed_drift = (responsibilities.T @ self.trials - sqrt_counts**2 * self.means) / sqrt_counts

        @cache  # Kernels that differ only in size or offset share one eigendecomposition.
        def decompose(independent: float) -> _Eigenbasis:
            covariance = self.similarity + independent * np.eye(len(sqrt_counts), dtype=sqrt_counts.dtype)
            values, vectors = np.linalg.eigh(covariance * sqrt_counts * sqrt_counts.T)
            return _Eigenbasis(
                vectors=vectors,
                drift_variances=np.outer(values.clip(0), self.spectrum),
                observed_drift=vectors.T @ observed_drift,
                offset_direction=(vectors.T @ sqrt_counts)[:, 0],
            )

        @lru_cache(maxsize=1)  # Kernels that differ only in their offset come one after another.
        def denoise(independent: float, size: float) -> _Denoised:
            return _denoise(decompose(independent), size)

        fits = []
        for kernel in kernels:
            gain, offsets = self._add_offset(denoise(kernel.independent, kernel.size), kernel.offset)
            fits.append((gain, offsets, kernel))
        gain, offsets, kernel = max(fits, key=lambda fit: fit[0])

        basis = decompose(kernel.independent)
        precisions = denoise(kernel.independent, kernel.size).precisions
        noise = (basis.observed_drift - np.outer(basis.offset_direction, offsets)) * precisions
        means = self.means + basis.vectors @ (basis.observed_drift - noise) / sqrt_counts
        return gain, means, kernel

    def _add_offset(self, denoised: _Denoised, offset: float) -> tuple[float, np.ndarray]:
        """Return the log-evidence that a whole kernel gains over no drift, and the posterior offset along each axis.

        The offset is an update of rank one to the covariance (Sherman–Morrison).
        """
        offset_variances = offset * self.spectrum
        denominators = 1 + offset_variances * denoised.offset_precision
        offsets = offset_variances * denoised.offset_evidence / denominators
        twice_gain = denoised.twice_gain + offsets @ denoised.offset_evidence - np.log(denominators).sum()
        return float(twice_gain) / 2, offsets

    def infer_responsibilities(self, means: np.ndarray, log_prior: np.ndarray, temperature: float) -> np.ndarray:
        """Compute how likely each trial is to be of each stimulus. This is the E-step."""
        logits = self._compute_logits(means) / temperature + log_prior
        logits -= logits.max(1, keepdims=True)
        logits.clip(min=-50, out=logits)  # Denormal numbers are slow.
        responsibilities = np.exp(logits, out=logits)
        responsibilities /= responsibilities.sum(1, keepdims=True)
        responsibilities[: len(self.labels)] = self.labels
        return responsibilities

    def run_em(self, initial_means: np.ndarray, n_iterations: int = _N_ITERATIONS) -> Fit:
        """Run expectation-maximisation from these means."""
        responsibilities = self.infer_responsibilities(initial_means, np.log(self.frequencies), _INITIAL_TEMPERATURE)
        kernel = _KERNELS[0]
        for iteration in range(n_iterations):
            candidates = _KERNELS if iteration % _SELECT_KERNEL_EVERY == 0 else [kernel]
            _, means, kernel = self.infer_means(responsibilities, candidates)
            log_prior = np.log((responsibilities.mean(0) + self.frequencies) / 2)
            responsibilities = self.infer_responsibilities(means, log_prior, _TEMPERATURE)

        gain, means, _ = self.infer_means(responsibilities, [kernel])
        log_joint = self._compute_logits(self.means) + log_prior
        bound_terms = responsibilities * log_joint - xlogy(responsibilities, responsibilities)
        evidence_without_drift = float(np.sum(bound_terms, dtype=float))
        return Fit(gain + evidence_without_drift, responsibilities, means, log_prior)

    def fit(self, offset: np.ndarray) -> Fit:
        """Run expectation-maximisation from several starts, and return the fit of the highest evidence.

        The starts are no drift; one `offset` of all means; and what the labelled trials say, if the drift is as
        likely or as large as can be.
        """
        starts = [self.means, self.means + offset]
        if len(self.labels):
            n_unlabelled = len(self.trials) - len(self.labels)
            labels_only = np.pad(self.labels, [(0, n_unlabelled), (0, 0)])
            for kernels in (_KERNELS, _KERNELS[-1:]):
                _, means, _ = self.infer_means(labels_only, kernels)
                starts.append(means)
        if len(self.means) <= MANY_CLASSES:
            return max(map(self.run_em, starts), key=lambda fit: fit.evidence)

        # With many stimuli, work in single precision, and go on only from the start that leads after one iteration.
        model = DriftModel(**{name: array.astype(np.float32) for name, array in vars(self).items()})
        first_fits = (model.run_em(start.astype(np.float32), n_iterations=1) for start in starts)
        leading = max(first_fits, key=lambda fit: fit.evidence)
        return model.run_em(leading.means, _N_ITERATIONS - 1)

    def _compute_logits(self, means: np.ndarray) -> np.ndarray:
        return self.trials @ means.T - (means**2).sum(1) / 2


def fit_drift_model(problem: Problem) -> Readout:
    """Estimate the later day's mean responses, and return their linear discriminant. Stimuli are numbered from 0."""
    # Centre the channels, and scale each by its noise.
    labels = problem.reference_targets
    raw_means = class_means(problem.reference, labels)
    n_stimuli = len(raw_means)
    centre = raw_means.mean(0)
    scales = _estimate_noise_std(problem, raw_means)
    residuals = (problem.reference - raw_means[labels]) / scales
    means = (raw_means - centre) / scales
    later = (problem.later - centre) / scales

    # Find the axes along which the noise is white, and the drift, taken to vary as the responses do, is uncorrelated.
    within_covariance = residuals.T @ residuals / max(len(residuals) - n_stimuli, 1)
    noise_shrinkage = ledoit_wolf_shrinkage(residuals, assume_centered=True)
    noise_covariance = (1 - noise_shrinkage) * within_covariance
    np.fill_diagonal(noise_covariance, np.maximum(within_covariance.diagonal(), 1) + _VARIANCE_FLOOR)
    total_covariance = _shrink_to_diagonal(within_covariance + means.T @ means / n_stimuli, _SHRINKAGE)
    spectrum, axes = linalg.eigh(total_covariance, noise_covariance)

    model = DriftModel(
        trials=later @ axes,
        labels=np.eye(n_stimuli)[problem.later_targets],
        means=means @ axes,
        frequencies=np.bincount(labels) / len(labels),
        spectrum=spectrum,
        similarity=_compute_similarity(means / np.sqrt(total_covariance.diagonal())),
    )
    offset = (problem.later.mean(0) - problem.reference.mean(0)) / scales @ axes
    fit = model.fit(offset)

    # Back in the space of the channels, the discriminant uses the noise of both days.
    later_means = fit.means @ axes.T @ noise_covariance
    later_covariance = _compute_covariance(later, fit.responsibilities, later_means)
    later_covariance = _shrink_to_diagonal(later_covariance, noise_shrinkage) + _VARIANCE_FLOOR * np.eye(len(scales))
    covariance = (1 - _SHRINKAGE) * noise_covariance + _SHRINKAGE * later_covariance
    weight = linalg.solve(covariance, later_means.T, assume_a="pos").T
    bias = fit.log_prior - (weight * later_means).sum(1) / 2
    return Readout(weight / scales, bias - weight @ (centre / scales), np.arange(n_stimuli))


def _estimate_noise_std(problem: Problem, means: np.ndarray) -> np.ndarray:
    """Estimate each channel's standard deviation within a stimulus. One whose variance has grown counts as noisier."""
    residuals = problem.reference - means[problem.reference_targets]
    degrees_of_freedom = max(len(residuals) - len(means), 1)
    variance = (residuals**2).sum(0) / degrees_of_freedom + 1e-6 * problem.reference.var(0)
    variance *= np.maximum(problem.later.var(0) / problem.reference.var(0), 1)
    return np.sqrt((1 - _SHRINKAGE) * variance + _SHRINKAGE * np.median(variance))


def _compute_similarity(means: np.ndarray) -> np.ndarray:
    """Compute a linear plus an RBF kernel over stimuli, for drift that is a function of their old means."""
    typical_norm = np.sqrt((means**2).sum(1).mean())
    means = means / (typical_norm or 1)
    return means @ means.T + np.exp(-cdist(means, means, "sqeuclidean") / 2)


def _compute_covariance(trials: np.ndarray, responsibilities: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Compute the covariance of trials about their stimuli's means, weighted by the responsibilities."""
    cross = (responsibilities.T @ trials).T @ means
    return (trials.T @ trials - cross - cross.T + means.T * responsibilities.sum(0) @ means) / len(trials)


def _shrink_to_diagonal(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    return (1 - shrinkage) * covariance + np.diag(shrinkage * covariance.diagonal())
