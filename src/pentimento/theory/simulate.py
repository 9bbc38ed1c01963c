"""Run an experiment, or a sweep of them, and gather one labelled result."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from numba.core import event

from pentimento.common import InputError, PathLike, Progress
from pentimento.common.results import stamp
from pentimento.common.sweep import compute_cell_paths, load_cell, stored_as
from pentimento.common.sweep import sweep as run_cells
from pentimento.theory.capabilities import check_engine, seconds
from pentimento.theory.cells import name_sampler, plan_cells
from pentimento.theory.course import Course
from pentimento.theory.engines.sgd import LANES
from pentimento.theory.experiment import Experiment, check_names, settings_in
from pentimento.theory.gather import gather, stack
from pentimento.theory.given import read_start, similarity_of
from pentimento.theory.measures import measure
from pentimento.theory.running import run_courses
from pentimento.theory.values import Range

_MAX_RUNS, _MAX_NUMBERS = 10**6, 5 * 10**8
_WORTH_A_PROCESS = 4.0  # Seconds of work below which starting workers costs more than it saves.
_TEACHER_SETTINGS = ("similarity", "similarities", "relation", "shared_units")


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
    experiment, swept, given = prepared(experiment, sweep, start)
    seeds = seeds_of(seeds)
    if (count := len(seeds) * math.prod(map(len, swept.values()))) > _MAX_RUNS:
        raise InputError(f"The sweep has {count:,} runs, and the limit is {_MAX_RUNS:,}.")
    grid = [vary(experiment, dict(zip(swept, values, strict=True))) for values in product(*swept.values())]
    axes = {name: list(dict.fromkeys(getattr(each, name) for each in grid)) for name in swept}
    for name, values in swept.items():
        if len(axes[name]) < len(values):
            raise InputError(f"The sweep lists a value of {name} twice: {values}.")
    for each in grid:
        check_engine(engine, each)
    _check_memory(grid, len(seeds))

    # Seeds vary slowest, so that runs with the same first phase land in the same cell.
    runs = list(product(seeds, [settings_in(each) for each in grid]))
    work = len(seeds) * sum(seconds(engine, each) for each in grid)
    cells = plan_cells(runs, engine, mark_diverged, len(axes["similarity"]), work, partial(_is_stored, store, given))
    workers = 1 if workers is None and work < _WORTH_A_PROCESS else workers
    with event.install_listener("numba:compile", _CompileNotice()):
        if len(cells) > 1 and workers != 1 and scheduler is None:
            _compile(engine)
        parts = run_cells(
            _run_cell, cells, arrays=given, store=store, workers=workers, scheduler=scheduler, progress=progress
        )
    result = gather(parts, axes, seeds, experiment.horizons)
    settings = asdict(experiment) | {"engine": engine, "seeds": seeds, "start": "given" if given else "drawn"}
    settings = {name: value for name, value in settings.items() if name not in swept}
    return stamp(
        result, "simulation", settings | {"sweep": axes} | ({"sampler": name_sampler(cells)} if engine == "sgd" else {})
    )


def prepared(
    experiment: Experiment | None, sweep: Mapping[str, Iterable[Any]] | None, start: PathLike | Mapping[str, Any] | None
) -> tuple[Experiment, dict[str, list[Any]], dict[str, np.ndarray]]:
    """The experiment with the sizes of the start, the sweep with `similarity` last, and the start's arrays."""
    experiment = Experiment() if experiment is None else experiment
    if not isinstance(experiment, Experiment):
        raise InputError(f"This takes an Experiment, not {type(experiment).__name__}.")
    swept = {name: _values(name, values) for name, values in (sweep or {}).items()}
    check_names(swept, "The sweep")
    given: dict[str, np.ndarray] = {}
    if start is not None:
        given, sizes = read_start(start)
        experiment = _fit_to_start(experiment, swept, given, sizes)
    if experiment.similarities is not None or "similarities" in swept:
        if "similarity" in swept or experiment.similarity != Experiment.similarity:
            raise InputError("Give similarity or similarities, not both.")
        if experiment.similarities is not None and "similarities" not in swept:
            experiment = replace(experiment, similarity=experiment.similarities[0][:2][-1])
    swept["similarity"] = swept.pop("similarity", [experiment.similarity])
    return experiment, swept, given


def vary(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """`experiment` with some settings changed. A new length replaces the old, in whichever unit."""
    length: dict[str, Any] = {"time": None, "steps": None} if changes.keys() & {"time", "steps"} else {}
    return replace(experiment, **(length | dict(changes)))


@stored_as("pentimento.theory.simulate", "_run_cell")
def _run_cell(cell: Mapping[str, Any], **given: np.ndarray) -> xr.Dataset:
    engine = cell["engine"]
    courses = [Course(Experiment(**settings), seed, given, engine == "weights") for seed, settings in cell["runs"]]
    marking = cell.get("mark_diverged", False)
    train = import_module(f"pentimento.theory.engines.{engine}").train
    run_courses(courses, train, mark_diverged=marking)
    marks = [{"diverged": np.array(course.diverged_in is not None)} if marking else {} for course in courses]
    return stack([measure(course) | mark for course, mark in zip(courses, marks, strict=True)])


def _is_stored(
    store: PathLike | None, given: Mapping[str, np.ndarray], cells: Sequence[Mapping[str, Any]]
) -> list[bool]:
    if store is None:
        return [False] * len(cells)
    return [
        path.exists() and load_cell(path) is not None for path in compute_cell_paths(store, _run_cell, cells, given)
    ]


def _compile(engine: str) -> None:
    """Fill the cache of compiled code here, so that workers do not each compile the same thing."""
    for count in (LANES + 1, 3):  # Every width of lanes.
        runs = [(seed, asdict(Experiment(steps=1, tasks=1, points=1))) for seed in range(count)]
        _run_cell({"engine": engine, "runs": runs})


class _CompileNotice(event.Listener):
    """Numba tells its listeners only about code that it did not find in its cache."""

    said = False

    def on_start(self, _: event.Event) -> None:
        if not self.said:
            self.said = True
            logging.getLogger("pentimento").warning("Compiling the engine. It takes some seconds, and is cached.")

    def on_end(self, _: event.Event) -> None:
        """Nothing more needs saying."""


def _values(name: str, values: Any) -> list[Any]:
    if name == "horizons":
        raise InputError("horizons is a list already, so set it in the experiment rather than sweep it.")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise InputError(f"The sweep needs a list of values for {name}, not {values!r}.")
    return listed


def seeds_of(seeds: Any) -> list[int]:
    """From a count or a list."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return list(range(Range(int, 1, _MAX_RUNS).check("seeds", seeds)))
    listed = [Range(int, 0, 2**63 - 1).check("A seed", seed) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise InputError(f"seeds must list at least one seed, and none twice; not {listed}.")
    return listed


def _fit_to_start(
    experiment: Experiment, swept: Mapping[str, Any], given: Mapping[str, np.ndarray], sizes: Mapping[str, int]
) -> Experiment:
    """Take the sizes and the similarity from a start that was given, unless a setting says otherwise."""
    similarity = {"similarity": similarity_of(given["teachers"])} if "teachers" in given else {}
    fixed: dict[str, Any] = {**sizes, **similarity}
    heads = ("teacher_head", "readout_similarity") if "teacher_heads" in given else ()
    for name in (*sizes, *_TEACHER_SETTINGS * ("teachers" in given), *heads):
        asked = swept.get(name, [getattr(experiment, name)])
        if asked != [fixed.get(name)] and (name in swept or asked != [getattr(Experiment, name)]):
            found = f" at {fixed[name]:g}" if name in fixed else ""
            raise InputError(f"The start fixes {name}{found}, so it cannot also be {', '.join(map(str, asked))}.")
    return replace(experiment, **fixed)


def _check_memory(grid: Sequence[Experiment], seeds: int) -> None:
    def numbers(e: Experiment) -> int:
        return e.cycles * e.tasks * (e.points + len(e.horizons)) * (e.student + e.tasks * e.teacher + 3) ** 2

    if (total := len(grid) * seeds * max(map(numbers, grid))) > _MAX_NUMBERS:
        raise InputError(
            f"This would record about {total:.1e} numbers, and the limit is {_MAX_NUMBERS:.0e}. "
            "Lower points, or split the sweep."
        )
