"""Ignore the drift: read only what both days agree on.

A code with many more channels than it needs has directions that drift hardly touches. Least squares on both days
finds them. It then takes in the later day's unlabelled trials, the surest first and gradually. Each fit is the mean of
many on random subsets of the channels, so that none relies on a channel that may fail.
"""

import numpy as np
from scipy import linalg
from scipy.special import softmax

from pentimento.common.linear import Readout
from pentimento.recordings.recalibration.problem import Problem

# Each fit is the mean of this many, on subsets that have this fraction of the channels.
_N_SUBSETS = 24
_SUBSET_FRACTION = 0.3
# The ridge penalty, for standardised channels.
_PENALTY = 0.003
# The few labelled trials of the later day count this much, against the whole reference day.
_LABELLED_WEIGHT = 0.1
# The weight of the pseudo-labels rises to 1 over this many rounds.
_N_ROUNDS = 15
# Least-squares outputs lie near 0 and 1, so they need a low temperature to act as logits.
_TEMPERATURE = 0.3
# A pseudo-label is weighted by its probability to this power, so that the surest trials lead.
_CONFIDENCE_POWER = 4
# A constant feature so large that the penalty leaves it alone.
_INTERCEPT = 10.0


def fit_by_self_training(problem: Problem, seed: int) -> Readout:
    """Fit ridge regression to one-hot labels on both days, with pseudo-labels. Stimuli are numbered from 0."""
    centre = problem.reference.mean(0)
    scales = np.sqrt((problem.reference.var(0) + problem.later.var(0)) / 2)

    def standardise(responses: np.ndarray) -> np.ndarray:
        return np.column_stack([(responses - centre) / scales, np.full(len(responses), _INTERCEPT)])

    reference = standardise(problem.reference)
    later = standardise(problem.later)
    n_stimuli = problem.reference_targets.max() + 1
    n_labelled = len(problem.later_targets)

    rng = np.random.default_rng(seed)
    subsets = []
    for _ in range(_N_SUBSETS):
        is_drawn = rng.random(len(scales)) < _SUBSET_FRACTION
        subsets.append(np.flatnonzero(np.append(is_drawn, True)))  # The intercept is in every subset.

    def compute_moments(features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute XᵀX beside XᵀY, with every stimulus counting alike."""
        stimulus_weights = np.maximum(np.bincount(labels, weights, minlength=n_stimuli), 1)
        weights = weights / stimulus_weights[labels] / n_stimuli
        return features.T * weights @ np.hstack([features, np.eye(n_stimuli)[labels]])

    supervised = compute_moments(reference, problem.reference_targets, np.ones(len(reference)))
    supervised += _LABELLED_WEIGHT * compute_moments(later[:n_labelled], problem.later_targets, np.ones(n_labelled))
    weight = _fit_ridge_ensemble(supervised, subsets)
    for round_number in range(1, _N_ROUNDS + 1):
        probabilities = softmax(later @ weight / _TEMPERATURE, axis=1)
        probabilities[:n_labelled] = np.eye(n_stimuli)[problem.later_targets]
        pseudo_labelled = compute_moments(later, probabilities.argmax(1), probabilities.max(1) ** _CONFIDENCE_POWER)
        weight = _fit_ridge_ensemble(supervised + round_number / _N_ROUNDS * pseudo_labelled, subsets)

    channel_weight = weight[:-1].T / scales
    bias = _INTERCEPT * weight[-1] - channel_weight @ centre
    return Readout(channel_weight, bias, np.arange(n_stimuli))


def _fit_ridge_ensemble(moments: np.ndarray, subsets: list[np.ndarray]) -> np.ndarray:
    """Average the ridge regressions on each subset of features. The result is (n_features, n_stimuli)."""
    gram, cross = np.split(moments, [len(moments)], axis=1)
    weight = np.zeros_like(cross)
    for subset in subsets:
        penalised = gram[np.ix_(subset, subset)] + _PENALTY * np.eye(len(subset))
        weight[subset] += linalg.cho_solve(linalg.cho_factor(penalised), cross[subset])
    return weight / len(subsets)
