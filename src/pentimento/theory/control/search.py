"""Looking for the best plan: first among simple ones, and then down the gradient from the best of those."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import LinearConstraint, NonlinearConstraint, minimize

from pentimento.theory.control.problem import Problem

FLOOR = 1e-12
"""Smaller errors are at the limit of what the solver resolves, and are not worth a search."""
_EVALUATIONS, _RATES = 50, 5
_REVISIONS = (0.25, 0.5, 1.0)  # Shares of the examples that are replayed, in plans that save their budget for the end.


class Budget(NamedTuple):
    """The most that replay may be of the examples; or of the `learning`, in which each counts by its rate."""

    share: float
    learning: bool = False

    def spent(self, problem: Problem, plan: np.ndarray) -> float:
        weights = problem.lengths / problem.lengths.sum()
        if self.learning:
            weights = weights * plan[:, 0] / (weights @ plan[:, 0] or 1)
        return float(weights @ plan[:, 1:].sum(1))


def constant(problem: Problem, lr: float, share: float | np.ndarray) -> np.ndarray:
    """The plan with one rate, in which the earlier tasks divide a `share` of each piece's examples."""
    shares = problem.earlier / problem.earlier.sum(1, keepdims=True) * np.reshape(share, (-1, 1))
    return np.column_stack([np.full(len(shares), lr), shares])


def best_period(problem: Problem, lr: float, budget: float) -> int | None:
    """The replay period within the budget that ends with the least error; None if no replay does better."""
    if not budget:
        return None

    @cache
    def error(period: int | None) -> float:
        return problem.error(constant(problem, lr, 0 if period is None else 1 / (period + 1)))

    shortest = max(1, int(np.ceil(1 / budget - 1 - 1e-9)))
    periods = np.unique(np.geomspace(shortest, 1000 * shortest, 21).round()).astype(int).tolist()
    best, stride = min(periods, key=error), 0.2
    while True:  # Close in, until the neighbouring whole numbers are worse.
        step = max(1, round(stride * best))
        nearby = min((best, max(best - step, shortest), min(best + step, 1000 * shortest)), key=error)
        if nearby == best and step == 1:
            return min((None, best), key=error)
        best, stride = nearby, stride / (1 + (nearby == best))


def best_constant(problem: Problem, lr: float, max_lr: float, budget: float, fixed: np.ndarray) -> np.ndarray:
    """The best plan on a grid of one rate and one share, or else `fixed`."""
    shares = np.unique(np.minimum([0, 0.01, 0.03, 0.1, 0.25, 0.5], budget))
    return min([fixed, *(constant(problem, r, s) for r in _rates(lr, max_lr) for s in shares)], key=problem.error)


def best_plan(problem: Problem, lr: float, max_lr: float, budget: Budget, simple: np.ndarray) -> np.ndarray:
    """The best plan that is met while descending from `simple`, and from the best that puts off its replay."""
    late = min(_late_plans(problem, lr, max_lr, budget.share), key=problem.error)
    return min((_descend(problem, start, max_lr, budget) for start in (simple, late)), key=lambda each: each[0])[1]


def _rates(lr: float, max_lr: float) -> np.ndarray:
    return np.unique(np.geomspace(lr, max_lr, _RATES))


def _late_plans(problem: Problem, lr: float, max_lr: float, budget: float) -> Iterator[np.ndarray]:
    weights = problem.lengths / problem.lengths.sum()
    to_come = np.cumsum(weights[::-1])[::-1] - weights
    for rate in _rates(lr, max_lr)[::2]:
        for share in _REVISIONS:
            for spent in (budget, budget / 2):
                yield constant(problem, rate, np.clip((spent - share * to_come) / weights, 0, share))


def _descend(problem: Problem, start: np.ndarray, max_lr: float, budget: Budget) -> tuple[float, np.ndarray]:
    """Sequential quadratic programming on the logarithm of the error, with every control between 0 and 1."""
    free = np.column_stack([np.ones(len(start), bool), problem.earlier])
    scale, replayed = np.r_[max_lr, np.ones(start.shape[1] - 1)], free & (np.arange(start.shape[1]) > 0)
    weights, met = problem.lengths / problem.lengths.sum(), [(problem.error(start), start)]

    def as_plan(x: np.ndarray) -> np.ndarray:
        plan = np.zeros_like(start)
        plan[free] = x
        return plan

    def overspent(x: np.ndarray) -> float:
        """Of the learning. It is multiplied out, so that it stays smooth where all rates are near 0."""
        plan = as_plan(x)
        return float(weights @ (plan[:, 0] * (plan[:, 1:].sum(1) - budget.share)))

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        if len(met) > _EVALUATIONS or min(error for error, _ in met) < FLOOR:
            raise StopIteration
        plan = as_plan(x.clip(0, 1))
        plan[:, 1:] /= np.maximum(plan[:, 1:].sum(1, keepdims=True), 1)  # The solver may stray by a rounding error.
        plan[:, 1:] *= min(1, budget.share / (budget.spent(problem, plan) or 1))
        error, gradient = problem.gradient(plan := plan * scale)
        met.append((error, plan))
        return float(np.log(min(error, 1e6) + FLOOR)), np.nan_to_num(gradient * scale / (error + FLOOR))[free]

    in_piece = (np.eye(len(start))[:, :, None] * replayed)[:, free]
    most = np.r_[1 if budget.learning else budget.share, np.ones(len(start))]
    limits = [LinearConstraint(np.vstack([weights @ in_piece, in_piece]), ub=most)]
    limits += [NonlinearConstraint(overspent, -np.inf, 0)] * budget.learning
    with suppress(StopIteration), warnings.catch_warnings(action="ignore"):  # About steps clipped to the bounds.
        bounds, options = [(0, 1)] * free.sum(), {"maxiter": _EVALUATIONS, "ftol": 1e-4}
        first = (start / scale)[free]
        minimize(objective, first, jac=True, method="SLSQP", bounds=bounds, constraints=limits, options=options)
    return min(met, key=lambda each: each[0])
