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

_SUBSETS, _SHARE = 24, 0.3
_PENALTY, _LABELLED_WEIGHT = 0.003, 0.1
_ROUNDS, _SOFTNESS, _SURENESS = 15, 0.3, 4
_INTERCEPT = 10.0  # A constant feature so large that the penalty leaves it alone.


def ignore(problem: Problem, seed: int) -> Readout:
    """The decoder after the last round."""
    centre, units = problem.reference.mean(0), np.sqrt((problem.reference.var(0) + problem.later.var(0)) / 2)
    reference, later = (
        np.column_stack([(day - centre) / units, np.full(len(day), _INTERCEPT)])
        for day in (problem.reference, problem.later)
    )
    stimuli, given, rng = problem.targets.max() + 1, len(problem.given), np.random.default_rng(seed)
    subsets = [np.flatnonzero(np.append(rng.random(len(units)) < _SHARE, True)) for _ in range(_SUBSETS)]

    def moments(trials: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """XᵀX beside XᵀY, with every stimulus counting alike."""
        weights = weights / np.maximum(np.bincount(labels, weights, stimuli), 1)[labels] / stimuli
        return trials.T * weights @ np.hstack([trials, np.eye(stimuli)[labels]])

    fixed = moments(reference, problem.targets, np.ones(len(reference)))
    fixed += _LABELLED_WEIGHT * moments(later[:given], problem.given, np.ones(given))
    weight = _averaged_fit(fixed, subsets)
    for turn in range(1, _ROUNDS + 1):
        shares = softmax(later @ weight / _SOFTNESS, axis=1)
        shares[:given] = np.eye(stimuli)[problem.given]
        guessed = moments(later, shares.argmax(1), shares.max(1) ** _SURENESS)
        weight = _averaged_fit(fixed + turn / _ROUNDS * guessed, subsets)
    slopes = weight[:-1].T / units
    return Readout(slopes, _INTERCEPT * weight[-1] - slopes @ centre, np.arange(stimuli))


def _averaged_fit(moments: np.ndarray, subsets: list[np.ndarray]) -> np.ndarray:
    gram, cross = np.split(moments, [len(moments)], axis=1)
    weight = np.zeros_like(cross)
    for subset in subsets:
        penalised = gram[np.ix_(subset, subset)] + _PENALTY * np.eye(len(subset))
        weight[subset] += linalg.cho_solve(linalg.cho_factor(penalised), cross[subset])
    return weight / len(subsets)
