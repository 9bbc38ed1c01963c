"""Run one function over many settings, keeping each result so that a killed sweep resumes.

Each call of the function is a *cell*. A stored cell is one NetCDF file, named by a hash of all that decides its result.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xarray as xr

from pentimento.common.errors import InputError
from pentimento.common.files import PathLike
from pentimento.common.progress import Progress
from pentimento.common.results import load_result, save_result
from pentimento.common.workers import Failure, run_jobs

CellFunction = TypeVar("CellFunction", bound=Callable[..., xr.Dataset])

FORMAT_VERSION = 1
REVISION = "0.1.0"
"""Part of every cell's key: the last release that changed what a cell computes. Other upgrades keep stored cells.
Where only one function has changed, give `stored_as` a `revision` in place of this."""
_ATTRIBUTE_PREFIX = "cell_"
"""Keeps a result's own attributes apart from those of the file that stores it."""


class SweepError(RuntimeError):
    """A failure of some cells. `results` has the others, in order, with None for each index in `failures`."""

    results: list[xr.Dataset | None]
    failures: dict[int, Failure]


class SweepInputError(SweepError, InputError):
    """A `SweepError` in which every cell that failed did so because of what it was given."""


class _CellIdentity(NamedTuple):
    """The part of a cell's key that says which function computed it."""

    namespace: str
    name: str
    revision: str | None


def stored_as(namespace: str, name: str, *, revision: str | None = None) -> Callable[[CellFunction], CellFunction]:
    """Give a function the permanent identity under which a sweep stores its cells.

    The identity belongs to the stored format. It may read like an import path, but it is never imported, and it must
    stay as it is when the function is moved or renamed. Otherwise users' stored cells are no longer found.

    Args:
        namespace: Tells apart functions that have the same `name`.
        name: The function's name in the store. Its files' names begin with it.
        revision: Stands in for `REVISION`. Change it when this function's results change.
    """

    def decorate(function: CellFunction) -> CellFunction:
        vars(function)["cell_identity"] = _CellIdentity(namespace, name, revision)
        return function

    return decorate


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
        function: A module-level function. Its result must depend on its arguments alone, seeds included. To be used
            with a store, it must be decorated with `stored_as`.
        cells: One dictionary of settings for each call, holding only what JSON can.
        arrays: Data that every cell needs. Its content is part of each key.
        store: A folder that keeps each finished cell as NetCDF, under a key made from the function's `stored_as`
            identity, the settings, the arrays and `REVISION`. Without it nothing is written.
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

    paths: list[Path] = []
    results: list[xr.Dataset | None] = [None] * len(cells)
    if store is not None:
        Path(store).mkdir(parents=True, exist_ok=True)
        paths = compute_cell_paths(store, function, cells, arrays)
        results = [load_cell(path) for path in paths]

    jobs = {index: dict(cells[index]) for index, result in enumerate(results) if result is None}
    n_done = len(cells) - len(jobs)
    if progress:
        progress(n_done, len(cells))

    failures: dict[int, Failure] = {}
    with closing(run_jobs(partial(function, **arrays), jobs, workers, scheduler)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, Failure):
                failures[index] = outcome
            elif store is None:
                results[index] = outcome
            else:
                _save_cell(outcome, cells[index], paths[index])
                # Read it back, so that a first run and a resumed one return the very same thing.
                results[index] = load_cell(paths[index])
            n_done += 1
            if progress:
                progress(n_done, len(cells))
    if failures:
        raise _build_error(cells, results, dict(sorted(failures.items())), store)
    return [result for result in results if result is not None]


def compute_cell_paths(
    store: PathLike,
    function: Callable[..., xr.Dataset],
    cells: Sequence[Mapping[str, Any]],
    arrays: Mapping[str, np.ndarray],
) -> list[Path]:
    """Return the file in which `sweep` keeps each of these cells, whether or not it exists."""
    identity: _CellIdentity | None = getattr(function, "cell_identity", None)
    if identity is None:
        raise TypeError(f"{function!r} needs the decorator `stored_as` before its cells can be stored.")
    array_digests = {
        name: [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        for name, array in arrays.items()
    }
    shared_key = [identity.namespace, identity.name, identity.revision or REVISION, array_digests]

    paths = []
    for settings in cells:
        key = hashlib.sha256(_to_json([*shared_key, dict(settings)]).encode()).hexdigest()
        paths.append(Path(store, f"{identity.name.strip('_')}-{key[:24]}.nc"))
    return paths


def load_cell(path: Path) -> xr.Dataset | None:
    """Return the cell that is kept at `path`, or None if it is absent or damaged."""
    try:
        cell = load_result(path)
    except InputError:
        return None
    cell.attrs = {
        name.removeprefix(_ATTRIBUTE_PREFIX): value
        for name, value in cell.attrs.items()
        if name.startswith(_ATTRIBUTE_PREFIX)
    }
    return cell.drop_encoding()


def _save_cell(result: xr.Dataset, settings: Mapping[str, Any], path: Path) -> None:
    cell = result.copy()
    cell.attrs = {"kind": "cell", "format_version": FORMAT_VERSION, "settings": _to_json(dict(settings))}
    for name, value in result.attrs.items():
        cell.attrs[f"{_ATTRIBUTE_PREFIX}{name}"] = value
    save_result(cell, path)


def _to_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=np.generic.item)


def _build_error(
    cells: Sequence[Mapping[str, Any]],
    results: list[xr.Dataset | None],
    failures: dict[int, Failure],
    store: PathLike | None,
) -> SweepError:
    """Make one error that lists each cause of failure once."""
    first_index_by_message: dict[str, int] = {}
    for index, failure in failures.items():
        first_index_by_message.setdefault(failure.message, index)

    if len(failures) == len(cells):
        lines = list(first_index_by_message)
    else:
        lines = [f"{message} (first with {dict(cells[index])})" for message, index in first_index_by_message.items()]
        store_note = "" if store is None else f" The others are kept in {store}, and will not be run again."
        lines.append(f"{len(failures)} of {len(cells)} cells failed.{store_note}")

    bugs = [failure for failure in failures.values() if not failure.bad_input]
    error_type = SweepError if bugs else SweepInputError
    error = error_type("\n".join(lines))
    error.results = results
    error.failures = failures
    if bugs and bugs[0].traceback:
        error.add_note(bugs[0].traceback)
    return error
