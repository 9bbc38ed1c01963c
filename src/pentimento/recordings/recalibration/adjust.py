"""Adjust the reference day's decoder, and guess no labels. It is the cautious method, and a regression's."""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy import linalg
from scipy.special import softmax

from pentimento.common.linear import Probe, Readout, find_varying_columns
from pentimento.recordings.recalibration.problem import Problem
from pentimento.recordings.training import DecoderTrainer

# A shift or a gain of the decoder's outputs is undone only beyond these multiples of their spread on the reference day.
_LARGE_SHIFT = 0.5
_LARGE_GAIN = 1.5

# The grid of priors for a regression's correction. Each value is a variance, as a fraction of the target's.
_BIAS_VARIANCES = (0.0, 0.03, 0.3, 3.0)
_SCALE_VARIANCES = (0.0, 0.03, 0.3)
_WEIGHT_VARIANCES = (0.0, 0.03, 0.3, 3.0, 30.0)
_NOISE_VARIANCES = (0.05, 0.15, 0.4, 1.0)
# That nothing changed is as likely beforehand as all the rest of the grid together.
_NO_CHANGE_LOG_PRIOR = np.log(len(_BIAS_VARIANCES) * len(_SCALE_VARIANCES) * len(_WEIGHT_VARIANCES))


def adjust_decoder(problem: Problem, old: Probe, trainer: DecoderTrainer) -> Readout:
    """Undo a large offset or gain of the channels, and then let the labelled trials correct what is left."""
    gain, offset = _estimate_gain_and_offset(problem, old, trainer.objective.exclusive)
    normalised = replace(problem, later=problem.later * gain + offset)
    readout: Readout
    if not len(problem.later_targets):
        readout = old
    elif trainer.objective.exclusive:
        readout = _refit_classifier(normalised, old.strength, trainer)
    else:
        readout = _correct_regression(normalised, old, trainer)
    return Readout(readout.weight * gain, readout.bias + readout.weight @ offset, readout.classes)


def _estimate_gain_and_offset(problem: Problem, old: Readout, is_classifier: bool) -> tuple[np.ndarray, np.ndarray]:
    """Estimate a gain and an offset for each channel, which take the later day back to the reference.

    A small change in the outputs is left alone, since a day with other stimuli or behaviour would cause it too.
    """
    if is_classifier:
        weight = old.weight - old.weight.mean(0)  # Only differences between logits matter.
    else:
        weight = old.weight / problem.reference_targets.std(0)[:, None]

    def compute_output_spread(responses: np.ndarray) -> float:
        total_variance = (responses @ weight.T).var(0).sum()
        return float(np.sqrt(total_variance)) or np.finfo(float).tiny

    reference = problem.reference
    later = problem.later
    n_channels = weight.shape[1]
    reference_spread = compute_output_spread(reference)

    gain = np.divide(reference.std(0), later.std(0), out=np.ones(n_channels), where=find_varying_columns(later))
    change_without_gain = abs(np.log(compute_output_spread(later)) - np.log(reference_spread))
    change_with_gain = abs(np.log(compute_output_spread(later * gain)) - np.log(reference_spread))
    if change_without_gain > np.log(_LARGE_GAIN) and change_with_gain < change_without_gain / 2:
        return gain, reference.mean(0) - gain * later.mean(0)

    offset = reference.mean(0) - later.mean(0)
    if np.linalg.norm(weight @ offset) > _LARGE_SHIFT * reference_spread:
        return np.ones(n_channels), offset
    return np.ones(n_channels), np.zeros(n_channels)


def _refit_classifier(problem: Problem, strength: float, trainer: DecoderTrainer) -> Readout:
    """Fit a probe on both days, with weights that they share and more that only the later day has.

    It keeps the old penalty, so that it stays near the old decoder where the labelled trials agree with that.
    """
    responses = np.vstack([problem.reference, problem.labelled])
    targets = np.append(problem.reference_targets, problem.later_targets)
    centre = problem.reference.mean(0)
    scales = trainer.compute_scales(responses)
    shared_features = (responses - centre) / scales
    is_later = np.arange(len(responses)) >= len(problem.reference)
    later_features = shared_features * is_later[:, None]

    probe = trainer.objective.fit_probe(np.hstack([shared_features, later_features]), targets, strength=strength)
    shared_weight, later_weight = np.hsplit(probe.weight, 2)
    weight = (shared_weight + later_weight) / scales
    return Readout(weight, probe.bias - weight @ centre, probe.classes)


def _correct_regression(problem: Problem, old: Readout, trainer: DecoderTrainer) -> Readout:
    """Correct each output by a Bayesian regression of the old decoder's errors on the labelled trials."""
    centre = problem.later.mean(0)
    scales = trainer.compute_scales(problem.later)
    total_std = np.sqrt(((problem.later - centre) / scales).var(0).sum())
    scales = scales * (total_std or 1)
    features = (problem.labelled - centre) / scales  # Of total variance one.
    errors = problem.later_targets - old.logits(problem.labelled)

    weight = old.weight.copy()
    bias = old.bias.copy()
    for output, target_std in enumerate(problem.reference_targets.std(0)):
        old_weight = old.weight[output] * scales / target_std
        correction = _average_corrections(features, errors[:, output], old_weight, target_std)
        weight[output] += correction[:-1] / scales
        bias[output] += correction[-1] - correction[:-1] @ (centre / scales)
    return Readout(weight, bias, old.classes)


def _average_corrections(
    features: np.ndarray, errors: np.ndarray, old_weight: np.ndarray, target_std: float
) -> np.ndarray:
    """Average the posterior mean correction over priors on how the decoder went wrong, weighted by their evidence.

    The decoder may need a new bias, a new scale, or new weights.

    Args:
        features: The labelled trials, of shape (n_trials, n_channels).
        errors: The old decoder's errors on them, for one output.
        old_weight: Its weights for that output, on these features and in standard deviations of the target.
        target_std: That standard deviation.

    Returns:
        The change of each weight, followed by that of the bias.
    """
    gram = features @ features.T
    old_outputs = features @ old_weight
    log_evidences = []
    corrections = []
    priors = product(_BIAS_VARIANCES, _SCALE_VARIANCES, _WEIGHT_VARIANCES, _NOISE_VARIANCES)
    for bias_variance, scale_variance, weight_variance, noise_variance in priors:
        kernel = (
            bias_variance
            + scale_variance * np.outer(old_outputs, old_outputs)
            + weight_variance * gram
            + noise_variance * np.eye(len(features))
        )
        cholesky = linalg.cho_factor(kernel)
        dual = linalg.cho_solve(cholesky, errors / target_std)
        log_prior = 0 if bias_variance or scale_variance or weight_variance else _NO_CHANGE_LOG_PRIOR
        half_log_determinant = np.log(cholesky[0].diagonal()).sum()
        log_evidences.append(log_prior - dual @ errors / target_std / 2 - half_log_determinant)

        weight_change = weight_variance * dual @ features + scale_variance * (dual @ old_outputs) * old_weight
        corrections.append(np.append(weight_change, bias_variance * dual.sum()))
    return target_std * softmax(log_evidences) @ np.array(corrections)
