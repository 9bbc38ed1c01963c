"""The public call: the best schedule for each similarity and seed, beside the simple ones that it must beat."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common import InputError, PathLike, Progress
from pentimento.common.results import stamp
from pentimento.common.sweep import stored_as
from pentimento.common.sweep import sweep as run_cells
from pentimento.theory.capabilities import check_engine, equations
from pentimento.theory.control.problem import Problem
from pentimento.theory.control.search import Budget, best_constant, best_period, best_plan, constant
from pentimento.theory.course import Course
from pentimento.theory.experiment import Experiment, settings_in
from pentimento.theory.running import run_courses
from pentimento.theory.simulate import prepared, seeds_of
from pentimento.theory.values import Range

PLANS = ("no replay", "best period", "best constant", "optimised")
_MOST_EQUATIONS, _MOST_CHECKED_STEPS = 200, 10**8


def optimise(
    experiment: Experiment | None = None,
    *,
    budget: float = 0.5,
    budget_of: str = "examples",
    max_lr: float | None = None,
    pieces: int = 15,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    start: PathLike | Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    store: PathLike | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Find the schedule of replay and learning rate that ends with the least mean error over the tasks.

    The first task is learned as the experiment says. The search follows gradients through the ODE, so it finds a local
    optimum. That is never worse in the ODE than no replay, or than the best `replay_period` within the budget.

    Args:
        experiment: What to run; by default the set-up of Fig. 3 of Lee et al. (2022).
        budget: The most that may be replayed, as a share of all after the first task.
        budget_of: Whether that is a share of the `"examples"`, or of the `"learning"`, in which each example counts by
            its rate. Under the first a schedule can idle at a rate of 0, and so replay more of what it learns from.
        max_lr: The highest rate that the schedule may use; by default ten times the experiment's.
        pieces: How many pieces of one rate and mix each later task is cut into.
        sweep: Values of `similarity`. Each gets its own schedule, as does each seed.
        seeds, start, workers, scheduler, store, progress: As for `simulate`.

    Returns:
        A dataset whose variables have the axes `similarity` and `seed`, and then their own.
        `start` (piece), `lr` (piece), `mix` (piece, task): the schedule. Zipped, they are an experiment's `schedule`.
        `final_error` (plan, engine, task): under "no replay", the "best period", the "best constant" rate and share
        of replay, and the "optimised" schedule; by "ode", and by "sgd" from the same start. It is NaN if a run
        diverges, and for "sgd" if that cannot run the experiment or would take over 10⁸ steps.
        `replayed` (plan): the share of examples that were replayed, and `replayed_learning` that of the learning.
        `period`: the best one, or 0 for no replay.
    """
    experiment, swept, given = prepared(experiment, sweep, start)
    if others := set(swept) - {"similarity"}:
        raise InputError(f"Only similarity can be swept while optimising, not {min(others)}.")
    _check(experiment)
    options: dict[str, Any] = {
        "budget": Range(float, 0, 1).check("budget, a share,", budget),
        "max_lr": Range(float, experiment.lr, 1e7).check("max_lr", 10 * experiment.lr if max_lr is None else max_lr),
        "pieces": Range(int, 1, 200).check("pieces", pieces),
    }
    if budget_of not in ("examples", "learning"):
        raise InputError(f"budget_of is {budget_of!r}; choose examples or learning.")
    if budget_of == "learning" and experiment.head_lr is not None:
        raise InputError("With a head_lr of its own, the heads learn whatever the rate, so give a budget of examples.")
    options |= {"budget_of": budget_of} if budget_of == "learning" else {}  # Stored cells are found by these.
    grid, seeds = [replace(experiment, similarity=each) for each in swept["similarity"]], seeds_of(seeds)
    if len(set(grid)) < len(grid):
        raise InputError(f"The sweep lists a value of similarity twice: {swept['similarity']}.")
    cells = [{"experiment": settings_in(each), "seed": seed, **options} for each, seed in product(grid, seeds)]
    parts = run_cells(_cell, cells, arrays=given, store=store, workers=workers, scheduler=scheduler, progress=progress)
    rows = [parts[first : first + len(seeds)] for first in range(0, len(parts), len(seeds))]
    result = xr.combine_nested(rows, ["similarity", "seed"], data_vars="all", coords="minimal", compat="override")
    result = result.assign_coords(similarity=[each.similarity for each in grid], seed=seeds)
    result["replayed_learning"] = result.replayed.where(result.plan != PLANS[-1], _replayed_learning(result))
    settings = {name: value for name, value in asdict(experiment).items() if name != "similarity"}
    return stamp(result.transpose("similarity", "seed", ...), "schedule", settings | options | {"seeds": seeds})


def _replayed_learning(result: xr.Dataset) -> xr.DataArray:
    """Of the optimised schedule. The other plans have one rate, so their two shares are the same."""
    learning = result.lr * (result.end - result.start)
    shares = result.mix.where(result.task != result.current).sum("task")
    return (learning * shares).sum("piece") / learning.sum("piece").clip(1e-300)


def _check(e: Experiment) -> None:
    check_engine("ode", e)
    at_switches = e.consolidates or e.reinitialise or e.copy_head or e.freeze == "important"
    refused = {
        "a single task, since there is nothing to replay": e.tasks == 1,
        "a replay_period or a schedule, since those are what is looked for": e.replay_period or e.schedule,
        "a threshold, or several cycles": e.threshold is not None or e.cycles > 1,
        "an lr of 0": not e.lr,
        "three or more tasks and a penalty, or another change to the student at each switch": e.tasks > 2
        and at_switches,
        f"over {_MOST_EQUATIONS} equations; this has {equations(e):,}": equations(e) > _MOST_EQUATIONS,
    }
    for setting, used in refused.items():
        if used:
            raise InputError(f"A schedule cannot be optimised with {setting}.")


@stored_as("pentimento.theory.control.optimise", "_cell")
def _cell(cell: Mapping[str, Any], **given: np.ndarray) -> xr.Dataset:
    e, seed, budget = Experiment(**cell["experiment"]), cell["seed"], cell["budget"]
    problem, limits = Problem(Course(e, seed, given, full=False), cell["pieces"]), (e.lr, cell["max_lr"], budget)
    period = best_period(problem, e.lr, budget)
    plans = [constant(problem, e.lr, share) for share in (0, 1 / (period + 1) if period else 0)]
    plans.append(best_constant(problem, *limits, plans[-1]))
    plans.append(best_plan(problem, e.lr, cell["max_lr"], Budget(budget, "budget_of" in cell), plans[-1]))

    runs = [e, replace(e, replay_period=period), *(replace(e, schedule=problem.schedule(plan)) for plan in plans[2:])]
    errors = np.array([_final_errors(engine, runs, seed, given) for engine in ("ode", "sgd")]).swapaxes(0, 1)
    # The engine has the last word, and a tie goes to the later plan.
    best = len(plans) - 1 - np.nan_to_num(errors[::-1, 0].mean(-1), nan=np.inf).argmin()
    plans[-1], errors[-1] = plans[best], errors[best]
    starts, rates, mixes = zip(*problem.schedule(plans[-1]), strict=True)
    return xr.Dataset(
        {
            "lr": ("piece", list(rates)),
            "mix": (("piece", "task"), list(mixes)),
            "final_error": (("plan", "engine", "task"), errors),
            "replayed": ("plan", [np.average(plan[:, 1:].sum(1), weights=problem.lengths) for plan in plans]),
            "period": period or 0,
        },
        {
            "start": ("piece", list(starts)),
            "end": ("piece", [each.end / e.dim for each in problem.stretches]),
            "current": ("piece", [each.task + 1 for each in problem.stretches]),
            "task": np.arange(1, e.tasks + 1),
            "plan": list(PLANS),
            "engine": ["ode", "sgd"],
        },
    )


def _final_errors(engine: str, runs: list[Experiment], seed: int, given: Mapping[str, np.ndarray]) -> np.ndarray:
    """(runs, tasks)."""
    e, errors = runs[0], np.full((len(runs), runs[0].tasks), np.nan)
    try:
        check_engine(engine, e)
    except InputError:
        return errors
    if engine == "sgd" and sum(map(e.length, range(e.tasks))) > _MOST_CHECKED_STEPS:
        return errors
    courses = [Course(replace(each, points=1, horizons=()), seed, given, full=False) for each in runs]
    run_courses(courses, import_module(f"pentimento.theory.engines.{engine}").train, mark_diverged=True)
    for row, course in zip(errors, courses, strict=True):
        if course.diverged_in is None:
            row[:] = course.moments(course.traces[-1]).error(course.heads_of(course.traces[-1]))[-1]
    return errors
