"""Run an experiment, or a sweep of them, and gather one labelled result."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from numba.core import event

from pentimento.common import InputError, PathLike, Progress
from pentimento.common.results import add_metadata
from pentimento.common.sweep import compute_cell_paths, load_cell, stored_as
from pentimento.common.sweep import sweep as run_cells
from pentimento.theory.capabilities import check_engine, estimate_seconds
from pentimento.theory.cells import Cell, name_sampler, plan_cells
from pentimento.theory.dataset import assemble_result, stack_runs
from pentimento.theory.engines.sgd import LANES_BY_MIN_RUNS
from pentimento.theory.experiment import Experiment, check_names, to_cell_settings
from pentimento.theory.measures import measure
from pentimento.theory.run import Run
from pentimento.theory.training import load_engine, train_runs
from pentimento.theory.user_start import compute_similarity, read_start
from pentimento.theory.validation import Range, list_items

_MAX_RUNS = 10**6  # A larger sweep is refused before its settings are even listed.
_MAX_RECORDED_NUMBERS = 5 * 10**8  # This is 4 GB.
_MIN_SECONDS_FOR_WORKERS = 4.0  # With less work, starting workers costs more than it saves.
_TEACHER_SETTINGS = ("similarity", "similarities", "relation", "shared_units")  # What a start's `teachers` decide.
_TEACHER_HEAD_SETTINGS = ("teacher_head", "readout_similarity")  # What its `teacher_heads` decide.


def simulate(
    experiment: Experiment | None = None,
    *,
    engine: str = "ode",
    sweep: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    start: PathLike | Mapping[str, Any] | None = None,
    mark_diverged: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    store: PathLike | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Train a student on a sequence of teachers, and measure what it forgets.

    >>> result = simulate(sweep={"similarity": [0, 0.5, 1]})
    >>> float(result.forgetting.sel(task=1, seed=0).isel(time=-1).idxmax())
    0.5

    Args:
        experiment: What to run; by default the set-up of Fig. 3 of Lee et al. (2022).
        engine: "ode" solves the limit D → ∞. "sgd" is exact at finite D, at a cost that does not depend
            on D. "weights" trains real weights, and runs what the others cannot.
        sweep: Values for any settings of the experiment. Every combination is run.
        seeds: How many seeds, counted from 0, or a list of them. A seed gives the same starting overlaps in
            every engine. No run depends on the others in its sweep, or on the number of workers.
        start: An `.npz` file or a mapping with any of `teachers` (tasks, M, D), `teacher_heads` (tasks, M), `student`
            (K, D) and `heads` (tasks, K). In place of `student` it may have `Q` with `R`, with `R` and `U`, or with
            `student_teacher`. It sets those sizes; what it lacks is drawn.
        mark_diverged: Let the sweep go on if a run diverges. That run is true in `diverged`, and NaN from the start
            of the task in which it did.
        workers: The number of processes; by default one per core, unless the work is too small to gain.
        scheduler: The address of a Dask scheduler to use in place of local processes.
        store: A folder that keeps finished runs, so that a killed sweep resumes.
        progress: Called with `(done, total)` as groups of runs finish.

    Returns:
        A dataset whose variables have an axis for each swept setting, `similarity` and `seed`, then their
        own: `error` has (task, time), and `Q` has (time, unit, unit2). Only a diverged run has NaN.

    Raises:
        InputError: For a setting that is out of range or beyond the engine, and if a run diverges unmarked.
    """
    experiment, swept, start_arrays = resolve_arguments(experiment, sweep, start)
    seeds = list_seeds(seeds)
    grid, axes = _build_grid(experiment, swept, len(seeds))
    for variant in grid:
        check_engine(engine, variant)
    _check_memory(grid, len(seeds))

    # Seeds vary slowest, so that runs with the same first phase land in the same cell.
    runs = list(product(seeds, [to_cell_settings(variant) for variant in grid]))
    total_seconds = len(seeds) * sum(estimate_seconds(engine, variant) for variant in grid)
    find_stored = partial(_find_stored_cells, store, start_arrays)
    cells = plan_cells(runs, engine, mark_diverged, len(axes["similarity"]), total_seconds, find_stored)

    if workers is None and total_seconds < _MIN_SECONDS_FOR_WORKERS:
        workers = 1
    with event.install_listener("numba:compile", _CompileNotice()):
        if len(cells) > 1 and workers != 1 and scheduler is None:
            _compile_engine(engine)
        stacks = run_cells(
            _run_cell, cells, arrays=start_arrays, store=store, workers=workers, scheduler=scheduler, progress=progress
        )
    result = assemble_result(stacks, axes, seeds, experiment.horizons)

    settings = {name: value for name, value in asdict(experiment).items() if name not in swept}
    settings |= {"engine": engine, "seeds": seeds, "start": "given" if start_arrays else "drawn", "sweep": axes}
    if engine == "sgd":
        settings["sampler"] = name_sampler(cells)
    return add_metadata(result, "simulation", settings)


def resolve_arguments(
    experiment: Experiment | None, sweep: Mapping[str, Iterable[Any]] | None, start: PathLike | Mapping[str, Any] | None
) -> tuple[Experiment, dict[str, list[Any]], dict[str, np.ndarray]]:
    """Check the arguments that `simulate` and `optimise` share against one another.

    Returns:
        The experiment with the sizes of the start, the sweep with `similarity` last, and the start's arrays.
    """
    if experiment is None:
        experiment = Experiment()
    if not isinstance(experiment, Experiment):
        raise InputError(f"The first argument must be an Experiment, not {type(experiment).__name__}.")
    swept = {name: _list_swept_values(name, values) for name, values in (sweep or {}).items()}
    check_names(swept, "The sweep")

    start_arrays: dict[str, np.ndarray] = {}
    if start is not None:
        start_arrays, sizes = read_start(start)
        experiment = _adapt_to_start(experiment, swept, start_arrays, sizes)

    if experiment.similarities is not None or "similarities" in swept:
        if "similarity" in swept or experiment.similarity != Experiment.similarity:
            raise InputError("Give similarity or similarities, not both.")
        if experiment.similarities is not None and "similarities" not in swept:
            # The result's `similarity` axis is labelled with that of the first two teachers.
            second_teacher = min(1, experiment.tasks - 1)
            experiment = replace(experiment, similarity=experiment.similarities[0][second_teacher])
    swept["similarity"] = swept.pop("similarity", [experiment.similarity])
    return experiment, swept, start_arrays


def list_seeds(seeds: Any) -> list[int]:
    """List the seeds, from a count or a list."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return list(range(Range(int, 1, _MAX_RUNS).check("seeds", seeds)))
    listed = [Range(int, 0, 2**63 - 1).check("A seed", seed) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise InputError(f"seeds must list at least one seed, without repeats, but it is {listed}.")
    return listed


def _build_grid(
    experiment: Experiment, swept: Mapping[str, list[Any]], n_seeds: int
) -> tuple[list[Experiment], dict[str, list[Any]]]:
    """Return an experiment for each combination of the swept values, and those values as the experiments hold them."""
    n_runs = n_seeds * math.prod(map(len, swept.values()))
    if n_runs > _MAX_RUNS:
        raise InputError(f"The sweep has {n_runs:,} runs, and the limit is {_MAX_RUNS:,}.")

    # A swept length replaces the experiment's own, in whichever unit that is.
    cleared: dict[str, Any] = {"time": None, "steps": None} if swept.keys() & {"time", "steps"} else {}
    grid = []
    for combination in product(*swept.values()):
        changes = cleared | dict(zip(swept, combination, strict=True))
        grid.append(replace(experiment, **changes))

    axes = {}
    for name, values in swept.items():
        axes[name] = list(dict.fromkeys(getattr(variant, name) for variant in grid))
        if len(axes[name]) < len(values):
            raise InputError(f"The sweep lists a value of {name} twice: {values}.")
    return grid, axes


@stored_as("pentimento.theory.simulate", "_run_cell")
def _run_cell(cell: Mapping[str, Any], **start_arrays: np.ndarray) -> xr.Dataset:
    """Train and measure the runs of one cell."""
    full_weights = cell["engine"] == "weights"
    mark_diverged = cell.get("mark_diverged", False)
    runs = [Run(Experiment(**settings), seed, start_arrays, full_weights) for seed, settings in cell["runs"]]
    train_runs(runs, load_engine(cell["engine"]), mark_diverged=mark_diverged)

    measured = []
    for run in runs:
        variables = measure(run)
        if mark_diverged:
            variables["diverged"] = np.array(run.diverged_phase is not None)
        measured.append(variables)
    return stack_runs(measured)


def _find_stored_cells(
    store: PathLike | None, start_arrays: Mapping[str, np.ndarray], cells: Sequence[Cell]
) -> list[bool]:
    """Tell, for each cell, whether the store holds it undamaged."""
    if store is None:
        return [False] * len(cells)
    paths = compute_cell_paths(store, _run_cell, cells, start_arrays)
    return [path.exists() and load_cell(path) is not None for path in paths]


def _compile_engine(engine: str) -> None:
    """Fill the cache of compiled code here, so that workers do not each compile the same thing."""
    settings = asdict(Experiment(steps=1, tasks=1, points=1))
    for n_runs in LANES_BY_MIN_RUNS:
        _run_cell({"engine": engine, "runs": [(seed, settings) for seed in range(n_runs)]})


class _CompileNotice(event.Listener):
    """A listener that says once that Numba is compiling. Numba tells it only about code that is not in the cache."""

    has_warned = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_warned:
            self.has_warned = True
            logging.getLogger("pentimento").warning(
                "Compiling the engine. This takes a few seconds, and later runs use the cached code."
            )

    def on_end(self, _: event.Event) -> None:
        """Do nothing, since nothing more needs saying."""


def _list_swept_values(name: str, values: Any) -> list[Any]:
    if name == "horizons":
        raise InputError("horizons already takes a list, so set it in the experiment instead of sweeping it.")
    listed = list_items(values)
    if not listed:
        raise InputError(f"The sweep needs a list of values for {name}, not {values!r}.")
    return listed


def _adapt_to_start(
    experiment: Experiment, swept: Mapping[str, Any], start_arrays: Mapping[str, np.ndarray], sizes: Mapping[str, int]
) -> Experiment:
    """Take the sizes and the similarity from a start that was given, and refuse a setting that says otherwise."""
    fixed_values: dict[str, Any] = dict(sizes)
    fixed_names = list(sizes)
    if "teachers" in start_arrays:
        fixed_values["similarity"] = compute_similarity(start_arrays["teachers"])
        fixed_names += _TEACHER_SETTINGS
    if "teacher_heads" in start_arrays:
        fixed_names += _TEACHER_HEAD_SETTINGS

    for name in fixed_names:
        requested = swept.get(name, [getattr(experiment, name)])
        was_set = name in swept or requested != [getattr(Experiment, name)]
        if was_set and requested != [fixed_values.get(name)]:
            at_value = f" at {fixed_values[name]:g}" if name in fixed_values else ""
            raise InputError(
                f"The start fixes {name}{at_value}, so it cannot also be {', '.join(map(str, requested))}."
            )
    return replace(experiment, **fixed_values)


def _check_memory(grid: Sequence[Experiment], n_seeds: int) -> None:
    def estimate_numbers(experiment: Experiment) -> int:
        n_records = experiment.cycles * experiment.tasks * (experiment.points + len(experiment.horizons))
        n_units = experiment.student + experiment.tasks * experiment.teacher
        return n_records * (n_units + 3) ** 2

    # Every run is padded to the size of the largest.
    total = len(grid) * n_seeds * max(map(estimate_numbers, grid))
    if total > _MAX_RECORDED_NUMBERS:
        raise InputError(
            f"This would record about {total:.1e} numbers, and the limit is {_MAX_RECORDED_NUMBERS:.0e}. "
            "Lower points, or split the sweep."
        )
