"""Look for the best plan: first among simple ones, and then down the gradient from the best of those."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.optimize import LinearConstraint, NonlinearConstraint, minimize

from pentimento.theory.control.problem import ControlProblem

_ERROR_FLOOR = 1e-12
"""Smaller errors are at the limit of what the solver resolves, and are not worth a search."""
_ERROR_CEILING = 1e6
"""Stands in for the error of a run that diverges, since the optimiser needs a finite number."""
_MAX_EVALUATIONS = 50
"""How many gradients one descent may compute."""
_N_GRID_LRS = 5
"""How many learning rates are tried, from the experiment's to the highest allowed."""
_GRID_REPLAY_SHARES = (0, 0.01, 0.03, 0.1, 0.25, 0.5)
"""The shares of replay that are tried in constant plans."""
_LATE_REPLAY_SHARES = (0.25, 0.5, 1.0)
"""Shares of the examples that are replayed, in plans that save their budget for the end."""


class ReplayBudget(NamedTuple):
    """The most that replay may be of the examples; or of the learning, in which each example counts by its rate."""

    share: float
    of_learning: bool = False

    def compute_spent(self, problem: ControlProblem, plan: np.ndarray) -> float:
        """Compute the share that a plan replays, in this budget's terms."""
        weights = problem.length_shares
        if self.of_learning:
            lrs = plan[:, 0]
            mean_lr = weights @ lrs
            weights = weights * lrs / (mean_lr or 1)
        return float(weights @ plan[:, 1:].sum(1))


class _ScoredPlan(NamedTuple):
    error: float
    plan: np.ndarray


def make_plan(problem: ControlProblem, lr: float, replay_share: float | np.ndarray) -> np.ndarray:
    """Make the plan with one rate, in which the earlier tasks have equal parts of each piece's `replay_share`."""
    equal_split = problem.is_replayable / problem.is_replayable.sum(1, keepdims=True)
    shares = equal_split * np.reshape(replay_share, (-1, 1))
    return np.column_stack([np.full(len(shares), lr), shares])


def make_periodic_plan(problem: ControlProblem, lr: float, period: int | None) -> np.ndarray:
    """Make the plan that replays one example after every `period` new ones, or none."""
    return make_plan(problem, lr, 0 if period is None else 1 / (period + 1))


def find_best_period(problem: ControlProblem, lr: float, max_share: float) -> int | None:
    """Find the replay period within the budget that ends with the least error; None if no replay does better."""
    if not max_share:
        return None

    @cache
    def compute_error(period: int | None) -> float:
        return problem.compute_error(make_periodic_plan(problem, lr, period))

    shortest = max(1, int(np.ceil(1 / max_share - 1 - 1e-9)))
    longest = 1000 * shortest
    grid = np.unique(np.geomspace(shortest, longest, 21).round()).astype(int).tolist()
    best = min(grid, key=compute_error)

    # Close in, until the neighbouring whole numbers are worse.
    relative_step = 0.2
    while True:
        step = max(1, round(relative_step * best))
        best_nearby = min((best, max(best - step, shortest), min(best + step, longest)), key=compute_error)
        if best_nearby != best:
            best = best_nearby
        elif step > 1:
            relative_step /= 2
        else:
            return min((None, best), key=compute_error)


def find_best_constant_plan(
    problem: ControlProblem, lr: float, max_lr: float, max_share: float, baseline: np.ndarray
) -> np.ndarray:
    """Find the best plan on a grid of one rate and one share, or else return `baseline`."""
    shares = np.unique(np.minimum(_GRID_REPLAY_SHARES, max_share))
    candidates = [make_plan(problem, rate, share) for rate, share in product(_list_grid_lrs(lr, max_lr), shares)]
    return min([baseline, *candidates], key=problem.compute_error)


def find_best_plan(
    problem: ControlProblem, lr: float, max_lr: float, budget: ReplayBudget, baseline: np.ndarray
) -> np.ndarray:
    """Find the best plan that is met while descending from `baseline`, and from the best that puts off its replay."""
    best_late_plan = min(_iterate_late_plans(problem, lr, max_lr, budget.share), key=problem.compute_error)
    outcomes = [_Descent(problem, start, max_lr, budget).run() for start in (baseline, best_late_plan)]
    return min(outcomes, key=attrgetter("error")).plan


def _list_grid_lrs(lr: float, max_lr: float) -> np.ndarray:
    return np.unique(np.geomspace(lr, max_lr, _N_GRID_LRS))


def _iterate_late_plans(problem: ControlProblem, lr: float, max_lr: float, max_share: float) -> Iterator[np.ndarray]:
    """Yield plans that replay nothing at first, and then spend all or half of the budget in their last pieces."""
    weights = problem.length_shares
    weight_of_later_pieces = np.cumsum(weights[::-1])[::-1] - weights
    lrs = _list_grid_lrs(lr, max_lr)[::2]
    for rate, late_share, total_share in product(lrs, _LATE_REPLAY_SHARES, (max_share, max_share / 2)):
        unspent = total_share - late_share * weight_of_later_pieces
        yield make_plan(problem, rate, np.clip(unspent / weights, 0, late_share))


class _Descent:
    """Sequential quadratic programming on the logarithm of the error, from one starting plan.

    The optimiser's vector `x` holds the entries of a plan that are free to change, each scaled to lie from 0 to 1.
    """

    def __init__(self, problem: ControlProblem, start: np.ndarray, max_lr: float, budget: ReplayBudget) -> None:
        self.problem = problem
        self.start = start
        self.budget = budget
        self.is_free = np.column_stack([np.ones(len(start), bool), problem.is_replayable])
        self.scale = np.r_[max_lr, np.ones(start.shape[1] - 1)]
        self.visited = [_ScoredPlan(problem.compute_error(start), start)]

    def run(self) -> _ScoredPlan:
        """Descend, and return the best plan that was met on the way."""
        constraints = self._build_constraints()
        # The warnings are about steps clipped to the bounds.
        with suppress(StopIteration), warnings.catch_warnings(action="ignore"):
            minimize(
                self._evaluate,
                (self.start / self.scale)[self.is_free],
                jac=True,
                method="SLSQP",
                bounds=[(0, 1)] * self.is_free.sum(),
                constraints=constraints,
                options={"maxiter": _MAX_EVALUATIONS, "ftol": 1e-4},
            )
        return min(self.visited, key=attrgetter("error"))

    def _build_constraints(self) -> list[LinearConstraint | NonlinearConstraint]:
        """Hold all replay to the budget, and each piece's replay to all of its examples."""
        n_pieces, n_columns = self.start.shape
        is_replay_share = self.is_free & (np.arange(n_columns) > 0)
        sum_by_piece = (np.eye(n_pieces)[:, :, None] * is_replay_share)[:, self.is_free]  # (pieces, len(x))
        overall_share = self.problem.length_shares @ sum_by_piece
        max_overall_share = 1 if self.budget.of_learning else self.budget.share
        upper_bounds = np.r_[max_overall_share, np.ones(n_pieces)]
        constraints = [LinearConstraint(np.vstack([overall_share, sum_by_piece]), ub=upper_bounds)]
        if self.budget.of_learning:
            constraints.append(NonlinearConstraint(self._compute_overspent_learning, -np.inf, 0))
        return constraints

    def _unflatten(self, x: np.ndarray) -> np.ndarray:
        plan = np.zeros_like(self.start)
        plan[self.is_free] = x
        return plan

    def _compute_overspent_learning(self, x: np.ndarray) -> float:
        """Compute how far replay is over budget. It is multiplied out, to stay smooth where all rates are near 0."""
        plan = self._unflatten(x)
        excess_shares = plan[:, 1:].sum(1) - self.budget.share
        return float(self.problem.length_shares @ (plan[:, 0] * excess_shares))

    def _evaluate(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute the objective and its gradient, or end the search by raising `StopIteration`."""
        if len(self.visited) > _MAX_EVALUATIONS or min(scored.error for scored in self.visited) < _ERROR_FLOOR:
            raise StopIteration
        # The solver may stray from its constraints by a rounding error.
        plan = self._unflatten(x.clip(0, 1))
        plan[:, 1:] /= np.maximum(plan[:, 1:].sum(1, keepdims=True), 1)
        spent = self.budget.compute_spent(self.problem, plan)
        plan[:, 1:] *= min(1, self.budget.share / (spent or 1))
        plan = plan * self.scale

        error, gradient = self.problem.compute_gradient(plan)
        self.visited.append(_ScoredPlan(error, plan))
        log_error = float(np.log(min(error, _ERROR_CEILING) + _ERROR_FLOOR))
        log_gradient = np.nan_to_num(gradient * self.scale / (error + _ERROR_FLOOR))
        return log_error, log_gradient[self.is_free]
