"""The diagnostic probe: logistic regression with its strength chosen on held-out training examples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from pentimento.diagnosis.cloud import Cloud, as_cloud
from pentimento.diagnosis.logistic import Logistic
from pentimento.diagnosis.readout import Readout

STRENGTHS = np.logspace(0, -10, 21)
"""Candidate penalties, for features scaled to a total variance of one."""

SEARCH_TOLERANCE, FINAL_TOLERANCE = 1e-5, 1e-8


@dataclass(frozen=True)
class Probe(Readout):
    """A fitted readout, its penalty, and whether its solver converged."""

    strength: float
    converged: bool


def fit_probe(
    features: np.ndarray | Cloud, labels: np.ndarray, *, seed: int = 0, strength: float | None = None
) -> Probe:
    """Fit multinomial logistic regression to `features` (examples, units) and `labels` (examples,).

    It minimises mean cross-entropy + strength/2 · ‖W‖² on features that are centred and divided by one
    number, so rotating, shifting or rescaling them as a whole changes no prediction. Unless `strength` is
    given, it is the one with the least `calibrated_loss` on a fifth of each class held out from the fit, and
    the probe is then refitted on all examples.
    """
    cloud = as_cloud(features)
    classes, targets = np.unique(labels, return_inverse=True)
    weight = np.zeros((len(classes), cloud.units))
    if not cloud.alive.size or len(classes) == 1:
        return Probe(weight, np.log(np.bincount(targets) / len(targets)), classes, np.nan, True)
    design, basis = principal_design(cloud)
    start = None
    if strength is None:
        strength, start = _tune(design, targets, len(classes), seed)
    solution, converged = Logistic(design, targets, len(classes)).solve(strength, start, FINAL_TOLERANCE)
    weight[:, cloud.alive] = solution[:, :-1] @ basis.T
    return Probe(weight, solution[:, -1] - weight @ cloud.mean, classes, strength, converged)


def principal_design(cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
    """The scaled features along their principal axes with a column of ones, and the map `basis` that gives them."""
    values, vectors = np.linalg.eigh(cloud.gram)
    kept = values > 1e-13 * values[-1]
    basis = cloud.centred.T @ (vectors[:, kept] / np.sqrt(values[kept])) if cloud.wide else vectors[:, kept]
    scale, turn = np.sqrt(cloud.examples) / cloud.norm, basis.T.astype(np.float32)
    design = np.ones((len(turn) + 1, cloud.examples), np.float32)
    for at in range(0, cloud.examples, 1024):
        design[:-1, at : at + 1024] = turn @ (scale * cloud.centred[at : at + 1024]).astype(np.float32).T
    return design.T, scale * basis


def held_out(targets: np.ndarray, seed: int) -> np.ndarray:
    """A mask of a random fifth of each class. A class of one or two examples stays whole in the fit."""
    order = np.random.default_rng(seed).permutation(len(targets))
    order = order[np.argsort(targets[order], kind="stable")]
    counts = np.bincount(targets)
    rank = np.arange(len(targets)) - np.repeat(np.cumsum(counts) - counts, counts)
    mask = np.zeros(len(targets), bool)
    mask[order] = rank % 5 == 2
    return mask


def first_guess(design: np.ndarray, targets: np.ndarray, classes: int) -> int:
    """The index in `STRENGTHS` at which to start looking.

    Ridge regression on one-hot labels has a closed-form cross-validation error (GCV) for every strength. Its
    best one finds signal even in directions of tiny variance, which a search from the top would stop short of.
    """
    count, columns = len(design), design[:, :-1]
    one_hot = (targets == np.arange(classes)[:, None]).astype(np.float32)
    variance = np.einsum("ij,ij->j", columns, columns, dtype=float) / count
    explained = (((one_hot @ columns).astype(float) / count) ** 2).sum(0) / variance
    total = one_hot.var(1, dtype=float).sum()
    share = variance / (variance + classes * STRENGTHS[:, None])  # The logistic curvature is about 1/classes.
    error = np.maximum(total - (explained * share * (2 - share)).sum(1), 1e-4 * total)
    score = error / np.maximum(1 - (share.sum(1) + 1) / count, 0.05) ** 2
    return int(np.argmax(score <= 1.01 * score.min()))


def calibrated_loss(logits: np.ndarray, targets: np.ndarray) -> float:
    """The mean cross-entropy of (classes, examples) logits at their best temperature.

    Plain cross-entropy would favour weak penalties just for their confidence, at a cost in accuracy.
    """
    shifted = (logits - logits.max(0)).astype(float)
    true = shifted[targets, np.arange(len(targets))].mean()

    def loss(log_scale: float) -> float:
        scale = np.exp(log_scale)
        return np.log(np.exp(scale * shifted).sum(0)).mean() - scale * true

    return float(minimize_scalar(loss, bounds=(-5, 10), method="bounded", options={"xatol": 0.01}).fun)


def descend(loss: Callable[[int], float], start: int) -> int:
    """Walk along `STRENGTHS` from `start` for as long as the held-out `loss` falls by more than 0.001."""
    best, least = start, loss(start)
    for step in (1, -1):
        while 0 <= best + step < len(STRENGTHS) and (value := loss(best + step)) < least - 1e-3:
            best, least = best + step, value
        if best != start:
            break
    return best


def _tune(design: np.ndarray, targets: np.ndarray, classes: int, seed: int) -> tuple[float, np.ndarray | None]:
    """The best strength, and the weights that it gave without the held-out examples."""
    guess, held = first_guess(design, targets, classes), held_out(targets, seed)
    if not held.any():
        return float(STRENGTHS[guess]), None
    fit, check = (Logistic(design.T.compress(rows, axis=1).T, targets[rows], classes) for rows in (~held, held))
    solved: dict[int, np.ndarray] = {}

    def loss(index: int) -> float:
        nearest = solved.get(index - 1, solved.get(index + 1))
        solved[index] = fit.solve(STRENGTHS[index], nearest, SEARCH_TOLERANCE)[0]
        return calibrated_loss(check.logits(solved[index]), targets[held])

    best = descend(loss, guess)
    return float(STRENGTHS[best]), solved[best]
