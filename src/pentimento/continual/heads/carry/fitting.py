"""Making a new head fit the place of the old one: its other rows, and its form."""

import numpy as np
from scipy import linalg, optimize
from scipy.special import log_softmax, softmax

from pentimento.common.linear import Form, Readout, unit_rows, with_equal_rows, without_bias
from pentimento.continual.heads.carry.belief import Belief, contrasts
from pentimento.continual.heads.carry.covariance import Covariance

_IMAGINED = 3000
_SHARPNESS = 3.0  # The standard deviation of the logits that are imitated.


def with_unused_rows(new: Readout, belief: Belief, trust: float) -> Readout:
    """Add the rows for labels that the task lacks, each corrected by a regression of what it now gets wrong."""
    unused, old = belief.unused, belief.old_head
    if not len(unused.head.bias):
        return new
    weight, bias = unused.head.weight, unused.head.bias
    if belief.objective.exclusive:  # A class competes with the task's own, so all are measured from their mean.
        weight, bias = weight - old.weight.mean(0), bias - old.bias.mean()
        new = Readout(new.weight - new.weight.mean(0), new.bias - new.bias.mean(), new.classes)
    missed = unused.cross - belief.total @ belief.inside(weight).T
    change = belief.outside(linalg.solve(belief.padded(belief.total, 1e-4), missed, assume_a="sym").T)
    shift = unused.logit_mean - bias - (weight + change) @ (belief.shares @ belief.means)
    parts = (new.weight, weight + trust * change), (new.bias, bias + trust * shift), (new.classes, unused.head.classes)
    return Readout(*map(np.concatenate, parts))


def in_form(head: Readout, old: Readout, form: Form, belief: Belief) -> Readout:
    """The nearest head that has no bias, or rows as long as the `old` ones, if its form asks for that."""
    free = head
    if not form.biased:
        head = without_bias(head, _direction_of_one(belief))
    if not form.equal_rows:
        return head
    length = float(np.linalg.norm(old.weight, axis=1).mean())
    weight = with_equal_rows(head.weight, length) if belief.objective.exclusive else form.weight(head.weight)
    if belief.objective.exclusive and len(weight) > len(belief.units):  # No such rows rank the classes exactly alike.
        weight = length * _imitating(free, unit_rows(head.weight - head.weight.mean(0)), _imagined(belief))
    return Readout(weight, head.bias, head.classes)


def _imagined(belief: Belief) -> np.ndarray:
    """Examples of each group in turn, drawn from their Gaussians."""
    groups = np.arange(max(_IMAGINED, 10 * len(belief.means))) % len(belief.means)
    return belief.means[groups] + belief.outside(Covariance(belief.covariance).drawn(len(groups)))


def _imitating(head: Readout, start: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The rows of length one whose answers on `features`, at the best temperature, are nearest those of `head`."""
    logits = contrasts(head.logits(features))
    wanted = softmax(_SHARPNESS * logits / (logits.std() or 1.0), axis=1)
    features = features * _SHARPNESS / (contrasts(features @ start.T).std() or 1.0)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        rows, gain = flat[:-1].reshape(start.shape), np.exp(flat[-1])
        unit = unit_rows(rows)
        log_p = log_softmax(gain * features @ unit.T, axis=1)
        gradient = gain * (np.exp(log_p) - wanted).T @ features / len(features)
        along = (gradient * unit).sum(1, keepdims=True)
        across = (gradient - along * unit) / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
        return -np.vdot(wanted, log_p) / len(features), np.append(across, along.sum())

    flat = np.append(start, 0)
    found = optimize.minimize(loss_and_gradient, flat, jac=True, method="L-BFGS-B", options={"maxiter": 200})
    return unit_rows(found.x[:-1].reshape(start.shape))


def _direction_of_one(belief: Belief) -> np.ndarray:
    """The ridge regression of the number 1 on the features. Units that never vary serve best."""
    mean, padding = belief.shares @ belief.means, 0.01 * np.trace(belief.total) / len(belief.units) or 1.0
    varying = linalg.solve(belief.total + padding * np.eye(len(belief.total)), belief.centre, assume_a="sym")
    one = belief.outside((varying - belief.centre / padding)[None])[0] + mean / padding
    return one / (1 + one @ mean)
