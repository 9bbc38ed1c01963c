"""Run one function over many settings, keeping each result so that a killed sweep resumes."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common.errors import InputError
from pentimento.common.files import PathLike
from pentimento.common.progress import Progress
from pentimento.common.results import load_result, save_result
from pentimento.common.workers import Failure, run_jobs

FORMAT_VERSION = 1
REVISION = "0.1.0"
"""Part of every cell's key: the last release that changed what a cell computes. Other upgrades keep stored cells.
Where only one function has changed, it gets an attribute `revision` in place of this."""


class SweepError(RuntimeError):
    """Some cells failed. `results` has the others, in order, with None for each index in `failures`."""

    results: list[xr.Dataset | None]
    failures: dict[int, Failure]


class SweepInputError(SweepError, InputError):
    """Every cell that failed did so because of what it was given."""


def sweep(
    function: Callable[..., xr.Dataset],
    cells: Sequence[Mapping[str, Any]],
    *,
    arrays: Mapping[str, np.ndarray] | None = None,
    store: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> list[xr.Dataset]:
    """Return `[function(settings, **arrays) for settings in cells]`, in parallel and resumably.

    Args:
        function: A module-level function. Its result must depend on its arguments alone, seeds included.
        cells: One dictionary of settings for each call, holding only what JSON can.
        arrays: Data that every cell needs. Its content is part of each key.
        store: A folder that keeps each finished cell as NetCDF, under a key made from the function's name,
            the settings, the arrays and `REVISION`. Without it nothing is written.
        workers: How many local processes to use; by default one per core. Each has one BLAS thread.
            One worker, or one cell to compute, runs in this process.
        scheduler: The address of a Dask scheduler to use in place of local processes.
        progress: Called with `(done, total)` at the start and after each cell.

    Raises:
        SweepError: After every other cell has finished, if any failed. It is also an `InputError` where
            bad input was the only cause.
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}.")
    arrays = dict(arrays or {})
    paths = [] if store is None else _paths(Path(store), function, cells, arrays)
    results = [_stored(path) for path in paths] or [None] * len(cells)
    jobs = {index: dict(cells[index]) for index, result in enumerate(results) if result is None}
    failures: dict[int, Failure] = {}
    report = progress or (lambda done, total: None)

    kept = len(cells) - len(jobs)
    report(kept, len(cells))
    with closing(run_jobs(partial(function, **arrays), jobs, workers, scheduler)) as outcomes:
        for done, (index, outcome) in enumerate(outcomes, start=kept + 1):
            if isinstance(outcome, Failure):
                failures[index] = outcome
            else:
                results[index] = _keep(outcome, cells[index], paths[index]) if paths else outcome
            report(done, len(cells))
    if failures:
        raise _error(cells, results, dict(sorted(failures.items())), store)
    return [result for result in results if result is not None]


def has_any(
    store: PathLike | None,
    function: Callable[..., xr.Dataset],
    cells: Sequence[Mapping[str, Any]],
    arrays: Mapping[str, np.ndarray],
) -> bool:
    """Whether `sweep` would find any of these cells in the store."""
    return store is not None and any(path.exists() for path in _paths(Path(store), function, cells, arrays))


def _paths(
    store: Path,
    function: Callable[..., xr.Dataset],
    cells: Sequence[Mapping[str, Any]],
    arrays: Mapping[str, np.ndarray],
) -> list[Path]:
    store.mkdir(parents=True, exist_ok=True)
    digests = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()}
    contents = {name: [array.dtype.str, array.shape, digests[name]] for name, array in arrays.items()}
    common = [function.__module__, function.__qualname__, getattr(function, "revision", REVISION), contents]
    keys = (hashlib.sha256(_json([*common, dict(settings)]).encode()).hexdigest() for settings in cells)
    return [store / f"{function.__name__.strip('_<>')}-{key[:24]}.nc" for key in keys]


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=np.generic.item)


def _stored(path: Path) -> xr.Dataset | None:
    """The cell kept at `path`, or None if it is absent or damaged."""
    with suppress(InputError):
        cell = load_result(path)
        cell.attrs = {name[5:]: value for name, value in cell.attrs.items() if name.startswith("cell_")}
        return cell.drop_encoding()
    return None


def _keep(result: xr.Dataset, settings: Mapping[str, Any], path: Path) -> xr.Dataset | None:
    """Store a cell and read it back, so that a first run and a resumed one return the very same thing."""
    cell = result.copy()
    cell.attrs = {"kind": "cell", "format_version": FORMAT_VERSION, "settings": _json(dict(settings))}
    save_result(cell.assign_attrs({f"cell_{name}": value for name, value in result.attrs.items()}), path)
    return _stored(path)


def _error(
    cells: Sequence[Mapping[str, Any]],
    results: list[xr.Dataset | None],
    failures: dict[int, Failure],
    store: PathLike | None,
) -> SweepError:
    causes: dict[str, int] = {}
    for index, failure in failures.items():
        causes.setdefault(failure.message, index)
    lines = list(causes)
    if len(failures) < len(cells):
        lines = [f"{message} (first with {dict(cells[index])})" for message, index in causes.items()]
        kept = "" if store is None else f" The others are kept in {store}, and will not be run again."
        lines.append(f"{len(failures)} of {len(cells)} cells failed.{kept}")
    bugs = [failure for failure in failures.values() if not failure.bad_input]
    error = (SweepError if bugs else SweepInputError)("\n".join(lines))
    error.results, error.failures = results, failures
    if bugs and bugs[0].traceback:
        error.add_note(bugs[0].traceback)
    return error
