"""Where the cells of a sweep run: in this process, in local processes, or on a Dask cluster."""

import traceback
import warnings
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from joblib import Parallel, cpu_count, delayed, parallel_config
from threadpoolctl import threadpool_limits

from pentimento.common.errors import InputError, MissingExtraError, require

Job = TypeVar("Job")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10  # How long a Dask scheduler has to answer.
_TRIES_ALONE = 2  # A worker can die through no fault of its cell, so the cell gets another try.


@dataclass(frozen=True)
class Failure:
    """The reason why a cell has no result."""

    message: str
    bad_input: bool = False
    traceback: str = ""


_WORKER_DIED = Failure("The process running this cell kept dying, perhaps for lack of memory. Try fewer workers.")

Outcomes = Generator[tuple[int, Result | Failure], None, None]


def run_jobs(
    function: Callable[[Job], Result], jobs: Mapping[int, Job], workers: int | None, scheduler: str | None
) -> Outcomes[Result]:
    """Yield `(index, function(jobs[index]))` as each ends, with a `Failure` in place of any exception."""
    n_workers = min(workers or cpu_count(), len(jobs))
    if jobs and scheduler is not None:
        yield from _run_on_cluster(function, jobs, scheduler)
    elif n_workers > 1:
        yield from _run_in_processes(function, jobs, n_workers)
    else:
        for index, job in jobs.items():
            with threadpool_limits(1):  # Gives the caller's own limits back afterwards.
                outcome = _attempt(function, job)
            yield index, outcome


def _attempt(function: Callable[[Job], Result], job: Job) -> Result | Failure:
    threadpool_limits(1)  # Sums are then taken in one order, wherever the cell runs.
    try:
        return function(job)
    except (InputError, MissingExtraError) as error:
        return Failure(str(error), bad_input=True)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}", traceback=traceback.format_exc())


def _run_in_processes(function: Callable[[Job], Result], jobs: Mapping[int, Job], n_workers: int) -> Outcomes[Result]:
    """Run jobs in local processes.

    A worker's death ends the whole pool. The cells that may have caused it then run alone, and the rest go on.
    """
    remaining = dict(jobs)
    while remaining:
        with suppress(BrokenExecutor):
            for index, outcome in _run_in_pool(function, dict(remaining), n_workers):
                del remaining[index]
                yield index, outcome
        for index in list(remaining)[:n_workers]:
            yield index, _run_alone(function, remaining.pop(index), n_workers)


def _run_alone(function: Callable[[Job], Result], job: Job, n_workers: int) -> Result | Failure:
    for _ in range(_TRIES_ALONE):
        with suppress(BrokenExecutor):
            return dict(_run_in_pool(function, {0: job}, n_workers))[0]
    return _WORKER_DIED


def _run_in_pool(function: Callable[[Job], Result], jobs: Mapping[int, Job], n_workers: int) -> Outcomes[Result]:
    """Run jobs in one pool. Loky's workers do not import `__main__`, so scripts need no guard and notebooks work."""

    def run_indexed(index: int, job: Job) -> tuple[int, Result | Failure]:
        return index, _attempt(function, job)

    with parallel_config("loky", inner_max_num_threads=1):
        pool = Parallel(n_workers, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        return pool(delayed(run_indexed)(index, job) for index, job in jobs.items())


def _run_on_cluster(function: Callable[[Job], Result], jobs: Mapping[int, Job], address: str) -> Outcomes[Result]:
    """Run jobs with Dask, which reruns a dead worker's cells. Results come over the network, so no disk is shared."""
    require("distributed", "dask")
    from distributed import Client, KilledWorker, as_completed

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address!r}: {error}") from error
    with client:
        with warnings.catch_warnings():
            # Scattered data would die with its worker. As a task it stays with the scheduler, sent only once.
            warnings.filterwarnings("ignore", "Sending large graph")
            shared = client.submit(partial, function, pure=False)
        futures = {client.submit(_attempt, shared, job, pure=False): index for index, job in jobs.items()}
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = _WORKER_DIED
            except Exception as error:
                outcome = Failure(f"{type(error).__name__}: {error}")
            yield futures.pop(future), outcome
            future.release()
