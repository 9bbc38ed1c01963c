"""Fitting a probe under any loss, with the strength of its penalty chosen on held-out training examples."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pentimento.common.linear.features import PreparedFeatures
from pentimento.common.linear.many_classes import MANY_CLASSES, ManyClassProblem
from pentimento.common.linear.readout import Probe
from pentimento.common.linear.softmax import SoftmaxLoss
from pentimento.common.linear.solver import Design, InMemoryProblem, Loss, Problem, minimise

# Candidate L2 penalties, for features scaled to a total variance of one.
STRENGTHS = np.logspace(0, -10, 21)
# The validation loss must fall by this much for the search to go on.
MIN_IMPROVEMENT = 1e-3

# The solver's tolerances. Comparing two penalties takes less precision than the probe that is returned.
_COARSE_TOLERANCE = 1e-3
_SEARCH_TOLERANCE = 1e-5
_FINAL_TOLERANCE = 1e-7
# With more feature values than this, penalties are first compared at the coarse tolerance.
_LARGE_DESIGN = 200_000
# Validation losses that are closer than this are compared again at the finer tolerance.
_CLOSE_CALL = 4e-3

# Rows that are converted to float32 at a time, so that no second copy of the features is made.
_BATCH_SIZE = 1024


def fit_with_lbfgs(
    prepared: PreparedFeatures, loss: Loss, validation: np.ndarray, strength: float | None = None
) -> Probe:
    """Minimise mean loss + strength/2 · ‖W‖², on features that are centred and divided by one number.

    Rotating, shifting or rescaling the features as a whole therefore changes no output. Unless `strength` is
    given, it is the one that does best on the mask `validation` when those examples are left out of the fit, and the
    probe is then refitted on all. Its rows are numbered from 0.
    """
    design, basis = build_principal_design(prepared)
    start = np.zeros((loss.n_outputs, design.columns))
    if strength is None:
        strength, start = _select_strength(design, loss, validation, start)
    solution, converged = minimise(_build_problem(design, loss, strength), start, _FINAL_TOLERANCE)
    weight, bias = prepared.to_original_features(solution[:, :-1] @ basis.T, solution[:, -1])
    return Probe(weight, bias, np.arange(len(bias)), strength, converged)


def _build_problem(design: Design, loss: Loss, strength: float) -> Problem[Any]:
    if isinstance(loss, SoftmaxLoss) and loss.classes > MANY_CLASSES:
        return ManyClassProblem(design, loss, strength)
    return InMemoryProblem(design, loss, strength)


def build_principal_design(prepared: PreparedFeatures) -> tuple[Design, np.ndarray]:
    """Project the scaled features onto their principal axes, and append a column of ones.

    Returns:
        That design matrix, and the projection, of shape (n_varying, n_components).
    """
    axes = prepared.principal_axes()
    scale = prepared.scale
    axes_float32 = axes.astype(np.float32)
    matrix = np.ones((prepared.n_examples, axes.shape[1] + 1), np.float32)
    for start in range(0, prepared.n_examples, _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        batch = (scale * prepared.centred[rows]).astype(np.float32, copy=False)
        np.matmul(batch, axes_float32, out=matrix[rows, :-1])
    return Design(matrix), scale * axes


def draw_validation_mask(groups: np.ndarray, seed: int) -> np.ndarray:
    """Return a mask of a random fifth of each group. A group of one or two examples is all left for training."""
    return draw_ranks_in_groups(groups, np.random.default_rng(seed)) % 5 == 2


def draw_ranks_in_groups(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each example's position, from 0, in a random order of its own group."""
    shuffled = rng.permutation(len(groups))
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    group_sizes = np.bincount(groups)
    group_starts = np.cumsum(group_sizes) - group_sizes
    ranks = np.zeros(len(groups), int)
    ranks[by_group] = np.arange(len(groups)) - np.repeat(group_starts, group_sizes)
    return ranks


def guess_strength_index(design: Design, loss: Loss) -> int:
    """Return the index in `STRENGTHS` at which to start the search.

    Ridge regression on the targets has a closed-form cross-validation error (GCV) for every strength. Its
    best one finds signal even in directions of tiny variance, which a search from the top would stop short of.
    """
    targets = loss.wanted
    variances = design.variance[:-1].astype(float)
    explained = (design.gradient(targets)[:, :-1] ** 2).sum(0) / variances  # By each component.
    total_variance = targets.var(1, dtype=float).sum()
    retained = variances / (variances + STRENGTHS[:, None] / loss.curvature)  # (n_strengths, n_components)
    train_error = total_variance - (explained * retained * (2 - retained)).sum(1)
    train_error = np.maximum(train_error, 1e-4 * total_variance)
    degrees_of_freedom = retained.sum(1) + 1
    gcv = train_error / np.maximum(1 - degrees_of_freedom / design.examples, 0.05) ** 2
    # A fit that interpolates the examples has a meaningless GCV, and would start the search on a plateau.
    gcv[degrees_of_freedom > 0.95 * design.examples] = np.inf
    return int(np.argmax(gcv <= 1.01 * gcv.min()))  # The strongest penalty that is within 1% of the best.


def search_strengths(is_better: Callable[[int, int], bool], start: int) -> int:
    """Walk along the indices of `STRENGTHS` from `start`, for as long as `is_better(next, current)` holds."""
    best = start
    for step in (1, -1):
        while 0 <= best + step < len(STRENGTHS) and is_better(best + step, best):
            best += step
        if best != start:
            break
    return best


def _select_strength(design: Design, loss: Loss, validation: np.ndarray, start: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the best strength, and the weights that it gave without the validation examples."""
    guess = guess_strength_index(design, loss)
    if not validation.any():
        return float(STRENGTHS[guess]), start
    train_design = design.subset(~validation)
    train_loss = loss.subset(~validation)
    validation_design = design.subset(validation)
    validation_loss = loss.subset(validation)
    solutions: dict[int, np.ndarray] = {}

    @cache
    def evaluate(index: int, tolerance: float) -> float:
        solved_nearby = [solutions[other] for other in (index, index - 1, index + 1) if other in solutions]
        warm_start = solved_nearby[0] if solved_nearby else start
        problem = _build_problem(train_design, train_loss, STRENGTHS[index])
        solutions[index], _ = minimise(problem, warm_start, tolerance)
        return validation_loss.held_out_loss(validation_design.logits(solutions[index]))

    tolerances = [_SEARCH_TOLERANCE]
    if design.matrix.size > _LARGE_DESIGN:
        tolerances.insert(0, _COARSE_TOLERANCE)

    def is_better(candidate: int, current: int) -> bool:
        for tolerance in tolerances:
            current_loss = evaluate(current, tolerance)
            margin = current_loss - evaluate(candidate, tolerance) - MIN_IMPROVEMENT
            if abs(margin) > _CLOSE_CALL * max(current_loss, 1):
                break
        return margin > 0

    best = search_strengths(is_better, guess)
    return float(STRENGTHS[best]), solutions[best]
