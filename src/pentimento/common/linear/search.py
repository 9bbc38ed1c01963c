"""Fitting a probe under any loss, with the strength of its penalty chosen on held-out training examples."""

from collections.abc import Callable
from functools import cache

import numpy as np

from pentimento.common.linear.cloud import Cloud
from pentimento.common.linear.gaussian import class_statistics, discriminant, padded
from pentimento.common.linear.readout import Probe
from pentimento.common.linear.softmax import Softmax
from pentimento.common.linear.solver import Design, Loss, minimise

STRENGTHS = np.logspace(0, -10, 21)
"""Candidate penalties, for features scaled to a total variance of one."""

WORTHWHILE = 1e-3
"""By how much the held-out loss must fall, for the search to go on."""

ROUGH_TOLERANCE, SEARCH_TOLERANCE, FINAL_TOLERANCE = 1e-3, 1e-5, 1e-7
_LARGE, _CLOSE = 200_000, 4e-3
_SHRINKAGE, _TEMPERED, _FEW_STEPS, _LOGITS = 0.1, 1000, 6, 3 * 10**8


def fit_by_descent(cloud: Cloud, loss: Loss, held: np.ndarray, strength: float | None = None) -> Probe:
    """Minimise mean loss + strength/2 · ‖W‖², on features that are centred and divided by one number.

    Rotating, shifting or rescaling the features as a whole therefore changes no output. Unless `strength` is
    given, it is the one that does best on the `held` examples when they are left out of the fit, and the probe is
    then refitted on all. Its rows are numbered from 0.
    """
    design, basis = principal_design(cloud)
    start = np.zeros((len(loss.wanted), design.columns))
    if strength is None:
        strength, start = _tune(design, loss, held, start)
    solution, converged = minimise(design, loss, strength, start, FINAL_TOLERANCE)
    weight, bias = cloud.in_units(solution[:, :-1] @ basis.T, solution[:, -1])
    return Probe(weight, bias, np.arange(len(bias)), strength, converged)


def fit_roughly(cloud: Cloud, loss: Softmax, strength: float) -> Probe:
    """Towards the same minimum, from the linear discriminant, for as many steps as compute `_LOGITS` logits."""
    design, basis = principal_design(cloud)
    means, covariance = class_statistics(design.matrix[:, :-1], loss.targets)
    weight, bias = discriminant(means, padded(covariance, _SHRINKAGE, len(covariance)))
    start = loss.identified(np.column_stack([weight, bias + np.log(np.bincount(loss.targets))]))
    some = np.random.default_rng(0).permutation(design.examples) < _TEMPERED
    logits, sample, cost = design.on(some).logits(start), loss.on(some), strength * np.sum(start[:, :-1] ** 2) / 2
    # The penalty wants far less confidence than the discriminant has, and the solver would be misled on its way there.
    start *= min(np.geomspace(0.003, 1, 25).tolist(), key=lambda at: sample.evaluate(at * logits)[0] + at**2 * cost)
    steps = max(_LOGITS // (design.examples * loss.classes), _FEW_STEPS)
    solution, _ = minimise(design, loss, strength, start, ROUGH_TOLERANCE, steps)
    weight, bias = cloud.in_units(solution[:, :-1] @ basis.T, solution[:, -1])
    return Probe(weight, bias, np.arange(len(bias)), strength)


def principal_design(cloud: Cloud) -> tuple[Design, np.ndarray]:
    """The scaled features along their principal axes with a column of ones, and the map `basis` that gives them."""
    axes = cloud.principal_axes()
    scale, turn = cloud.scale, axes.astype(np.float32)
    matrix = np.ones((cloud.examples, turn.shape[1] + 1), np.float32)
    for at in range(0, cloud.examples, 1024):
        rows = (scale * cloud.centred[at : at + 1024]).astype(np.float32, copy=False)
        np.matmul(rows, turn, matrix[at : at + 1024, :-1])
    return Design(matrix), scale * axes


def held_out(groups: np.ndarray, seed: int) -> np.ndarray:
    """A mask of a random fifth of each group. A group of one or two examples stays whole in the fit."""
    return ranks_in_groups(groups, np.random.default_rng(seed)) % 5 == 2


def ranks_in_groups(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each example's place, from 0, in a random order of its own group."""
    order = rng.permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    counts, rank = np.bincount(groups), np.zeros(len(groups), int)
    rank[order] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank


def first_guess(design: Design, loss: Loss) -> int:
    """The index in `STRENGTHS` at which to start looking.

    Ridge regression on the targets has a closed-form cross-validation error (GCV) for every strength. Its
    best one finds signal even in directions of tiny variance, which a search from the top would stop short of.
    """
    count, wanted = design.examples, loss.wanted
    variance = design.variance[:-1].astype(float)
    explained = (design.gradient(wanted)[:, :-1] ** 2).sum(0) / variance
    total = wanted.var(1, dtype=float).sum()
    share = variance / (variance + STRENGTHS[:, None] / loss.curvature)
    error = np.maximum(total - (explained * share * (2 - share)).sum(1), 1e-4 * total)
    score = error / np.maximum(1 - (share.sum(1) + 1) / count, 0.05) ** 2
    return int(np.argmax(score <= 1.01 * score.min()))


def descend(better: Callable[[int, int], bool], start: int) -> int:
    """Walk along `STRENGTHS` from `start` for as long as the next is `better` than the last."""
    best = start
    for step in (1, -1):
        while 0 <= best + step < len(STRENGTHS) and better(best + step, best):
            best += step
        if best != start:
            break
    return best


def _tune(design: Design, loss: Loss, held: np.ndarray, start: np.ndarray) -> tuple[float, np.ndarray]:
    """The best strength, and the weights that it gave without the held-out examples."""
    guess = first_guess(design, loss)
    if not held.any():
        return float(STRENGTHS[guess]), start
    fitting, checking = (design.on(~held), loss.on(~held)), (design.on(held), loss.on(held))
    solved: dict[int, np.ndarray] = {}

    @cache
    def held_out_loss(index: int, tolerance: float) -> float:
        nearest = next((solved[at] for at in (index, index - 1, index + 1) if at in solved), start)
        solved[index] = minimise(*fitting, STRENGTHS[index], nearest, tolerance)[0]
        return checking[1].held_out_loss(checking[0].logits(solved[index]))

    def better(new: int, old: int) -> bool:
        """In a large problem, rough fits decide all but the close calls."""
        for tolerance in [ROUGH_TOLERANCE] * (design.matrix.size > _LARGE) + [SEARCH_TOLERANCE]:
            margin = held_out_loss(old, tolerance) - held_out_loss(new, tolerance) - WORTHWHILE
            if abs(margin) > _CLOSE * max(held_out_loss(old, tolerance), 1):
                break
        return margin > 0

    best = descend(better, guess)
    return float(STRENGTHS[best]), solved[best]
