"""Adjust the reference day's decoder, and guess no labels. It is the cautious method, and a regression's."""

from itertools import product

import numpy as np
from scipy import linalg
from scipy.special import softmax

from pentimento.common.linear import Probe, Readout, varying
from pentimento.recordings.decode import Decoding
from pentimento.recordings.recalibration.problem import Problem

_LARGE_SHIFT, _LARGE_GAIN = 0.5, 1.5  # In the decoder's outputs, against their spread on the reference day.
_OWN = 1.0  # The scale of the features that only the later day has. A larger one frees their weights.
_SIZES, _NOISES = (0.0, 0.03, 0.3, 3.0), (0.05, 0.15, 0.4, 1.0)  # As shares of a target's variance.


def adjust(problem: Problem, probe: Probe, decoding: Decoding) -> Readout:
    """Undo a large offset or gain of the channels, and then let the labelled trials correct what is left."""
    old: Readout = probe
    gain, offset = _undoing(problem, old, decoding.objective.exclusive)
    if len(problem.given):
        labelled = problem.labelled * gain + offset
        if decoding.objective.exclusive:
            old = _refitted(problem, labelled, probe.strength, decoding)
        else:
            old = _corrected(old, problem, problem.later * gain + offset, decoding)
    return Readout(old.weight * gain, old.bias + old.weight @ offset, old.classes)


def _undoing(problem: Problem, old: Readout, competing: bool) -> tuple[np.ndarray, np.ndarray]:
    """A gain and an offset for each channel.

    A small change in the outputs is left alone, since a day with other stimuli or behaviour would cause it too.
    """
    weight = old.weight - old.weight.mean(0) if competing else old.weight / problem.targets.std(0)[:, None]

    def spread(responses: np.ndarray) -> float:
        return float(np.sqrt((responses @ weight.T).var(0).sum())) or np.finfo(float).tiny

    before, after, gain = problem.reference, problem.later, np.ones(weight.shape[1])
    matched = np.divide(before.std(0), after.std(0), gain.copy(), where=varying(after))
    change, left = (abs(np.log(spread(after * each)) - np.log(spread(before))) for each in (gain, matched))
    if change > np.log(_LARGE_GAIN) and left < change / 2:
        return matched, before.mean(0) - matched * after.mean(0)
    offset = before.mean(0) - after.mean(0)
    return gain, offset * (np.linalg.norm(weight @ offset) > _LARGE_SHIFT * spread(before))


def _refitted(problem: Problem, labelled: np.ndarray, strength: float, decoding: Decoding) -> Readout:
    """A probe on both days, with weights that they share and more that only the later day has.

    It keeps the old penalty, so that it stays near the old decoder where the labelled trials agree with that.
    """
    both, centre = np.vstack([problem.reference, labelled]), problem.reference.mean(0)
    units = decoding.units(both)
    shared = (both - centre) / units
    own = _OWN * shared * (np.arange(len(both)) >= len(problem.reference))[:, None]
    targets = np.append(problem.targets, problem.given)
    probe = decoding.objective.fit_probe(np.hstack([shared, own]), targets, strength=strength)
    weight = (probe.weight[:, : len(units)] + _OWN * probe.weight[:, len(units) :]) / units
    return Readout(weight, probe.bias - weight @ centre, probe.classes)


def _corrected(old: Readout, problem: Problem, later: np.ndarray, decoding: Decoding) -> Readout:
    """Bayesian regression of the labelled trials' errors, averaged over how far the decoder may have gone wrong.

    It may have a new bias, a new scale, or new weights. That nothing changed is as likely as all the rest together.
    """
    centre, units, rows = later.mean(0), decoding.units(later), len(problem.given)
    units = units * (np.sqrt(((later - centre) / units).var(0).sum()) or 1)
    trials, weight, bias = (later[:rows] - centre) / units, old.weight.copy(), old.bias.copy()
    errors, gram = problem.given - old.logits(later[:rows]), trials @ trials.T
    for output, spread in enumerate(problem.targets.std(0)):
        direction = old.weight[output] * units / spread
        answers, evidence, steps = trials @ direction, [], []
        for shift, scale, free, noise in product(_SIZES, _SIZES[:3], (*_SIZES, 30.0), _NOISES):
            kernel = shift + scale * np.outer(answers, answers) + free * gram + noise * np.eye(rows)
            factor = linalg.cho_factor(kernel)
            dual = linalg.cho_solve(factor, errors[:, output] / spread)
            prior = 0 if shift or scale or free else np.log(len(_SIZES) * 3 * (len(_SIZES) + 1))
            evidence.append(prior - dual @ errors[:, output] / spread / 2 - np.log(factor[0].diagonal()).sum())
            steps.append(np.append(free * dual @ trials + scale * (dual @ answers) * direction, shift * dual.sum()))
        step = spread * softmax(evidence) @ np.array(steps)
        weight[output] += step[:-1] / units
        bias[output] += step[-1] - step[:-1] @ (centre / units)
    return Readout(weight, bias, old.classes)
