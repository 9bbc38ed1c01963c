"""The public call: the best schedule for each similarity and seed, beside the simple ones that it must beat."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common import InputError, PathLike, Progress
from pentimento.common.results import add_metadata
from pentimento.common.sweep import stored_as
from pentimento.common.sweep import sweep as run_cells
from pentimento.theory.capabilities import check_engine, check_optimisable, check_search_options
from pentimento.theory.control.problem import ControlProblem
from pentimento.theory.control.search import (
    ReplayBudget,
    find_best_constant_plan,
    find_best_period,
    find_best_plan,
    make_periodic_plan,
)
from pentimento.theory.experiment import Experiment, to_cell_settings
from pentimento.theory.run import Run
from pentimento.theory.simulate import list_seeds, resolve_arguments
from pentimento.theory.training import load_engine, train_runs

PLANS = ("no replay", "best period", "best constant", "optimised")
_ENGINES = ("ode", "sgd")  # The first finds the plans, and the second checks them at finite D.
_MAX_SGD_STEPS = 10**8  # A longer run is not checked by SGD.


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
    experiment, swept, start_arrays = resolve_arguments(experiment, sweep, start)
    other_swept = set(swept) - {"similarity"}
    if other_swept:
        raise InputError(f"Only similarity can be swept while optimising, not {min(other_swept)}.")
    check_optimisable(experiment)
    options = check_search_options(experiment, budget, budget_of, max_lr, pieces)
    grid = [replace(experiment, similarity=similarity) for similarity in swept["similarity"]]
    seeds = list_seeds(seeds)
    if len(set(grid)) < len(grid):
        raise InputError(f"The sweep lists a value of similarity twice: {swept['similarity']}.")

    cells = [
        {"experiment": to_cell_settings(variant), "seed": seed, **options} for variant, seed in product(grid, seeds)
    ]
    cell_results = run_cells(
        _optimise_cell, cells, arrays=start_arrays, store=store, workers=workers, scheduler=scheduler, progress=progress
    )

    rows = [cell_results[first : first + len(seeds)] for first in range(0, len(cells), len(seeds))]
    result = xr.combine_nested(rows, ["similarity", "seed"], data_vars="all", coords="minimal", compat="override")
    result = result.assign_coords(similarity=[variant.similarity for variant in grid], seed=seeds)
    # The other plans have one rate, so their shares of the examples and of the learning are the same.
    result["replayed_learning"] = result.replayed.where(result.plan != "optimised", _compute_replayed_learning(result))
    settings = {name: value for name, value in asdict(experiment).items() if name != "similarity"}
    return add_metadata(result.transpose("similarity", "seed", ...), "schedule", settings | options | {"seeds": seeds})


def _compute_replayed_learning(result: xr.Dataset) -> xr.DataArray:
    """Compute replay's share of the optimised schedule's learning, in which each example counts by its rate."""
    learning = result.lr * (result.end - result.start)
    replay_shares = result.mix.where(result.task != result.current).sum("task")
    return (learning * replay_shares).sum("piece") / learning.sum("piece").clip(1e-300)


@stored_as("pentimento.theory.control.optimise", "_cell")
def _optimise_cell(cell: Mapping[str, Any], **start_arrays: np.ndarray) -> xr.Dataset:
    """Find and score each of `PLANS`, for one similarity and seed."""
    experiment = Experiment(**cell["experiment"])
    seed = cell["seed"]
    lr = experiment.lr
    budget = ReplayBudget(cell["budget"], of_learning=cell.get("budget_of") == "learning")
    problem = ControlProblem(Run(experiment, seed, start_arrays, full_weights=False), cell["pieces"])

    # Each search has the plan before it as its baseline.
    period = find_best_period(problem, lr, budget.share)
    periodic_plan = make_periodic_plan(problem, lr, period)
    constant_plan = find_best_constant_plan(problem, lr, cell["max_lr"], budget.share, periodic_plan)
    optimised_plan = find_best_plan(problem, lr, cell["max_lr"], budget, constant_plan)
    plans = [make_periodic_plan(problem, lr, None), periodic_plan, constant_plan, optimised_plan]

    variants = [
        experiment,
        replace(experiment, replay_period=period),
        replace(experiment, schedule=problem.to_schedule(constant_plan)),
        replace(experiment, schedule=problem.to_schedule(optimised_plan)),
    ]
    errors_by_engine = [_compute_final_errors(engine, variants, seed, start_arrays) for engine in _ENGINES]
    errors = np.array(errors_by_engine).swapaxes(0, 1)  # (plan, engine, task)

    # The ODE engine has the last word, and a tie goes to the later plan.
    ode_errors = np.nan_to_num(errors[:, 0].mean(-1), nan=np.inf)
    best_index = len(plans) - 1 - ode_errors[::-1].argmin()
    plans[-1] = plans[best_index]
    errors[-1] = errors[best_index]
    return _build_cell_result(problem, plans, errors, period)


def _build_cell_result(
    problem: ControlProblem, plans: list[np.ndarray], errors: np.ndarray, period: int | None
) -> xr.Dataset:
    schedule = problem.to_schedule(plans[-1])
    variables = {
        "lr": ("piece", [piece.lr for piece in schedule]),
        "mix": (("piece", "task"), [piece.mix for piece in schedule]),
        "final_error": (("plan", "engine", "task"), errors),
        "replayed": ("plan", [np.average(plan[:, 1:].sum(1), weights=problem.lengths) for plan in plans]),
        "period": period or 0,
    }
    coordinates = {
        "start": ("piece", [piece.start for piece in schedule]),
        "end": ("piece", [segment.end / problem.dim for segment in problem.segments]),
        "current": ("piece", [segment.task + 1 for segment in problem.segments]),
        "task": np.arange(1, problem.run.experiment.tasks + 1),
        "plan": list(PLANS),
        "engine": list(_ENGINES),
    }
    return xr.Dataset(variables, coordinates)


def _compute_final_errors(
    engine: str, variants: list[Experiment], seed: int, start_arrays: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Compute the final errors (variants, tasks). They are NaN where a run diverges, or is beyond the engine."""
    experiment = variants[0]
    errors = np.full((len(variants), experiment.tasks), np.nan)
    try:
        check_engine(engine, experiment)
    except InputError:
        return errors
    if engine == "sgd" and experiment.total_steps > _MAX_SGD_STEPS:
        return errors

    runs = [
        Run(replace(variant, points=1, horizons=()), seed, start_arrays, full_weights=False) for variant in variants
    ]
    train_runs(runs, load_engine(engine), mark_diverged=True)
    for index, run in enumerate(runs):
        if run.diverged_phase is None:
            errors[index] = run.compute_errors(run.trajectories[-1])[-1]
    return errors
