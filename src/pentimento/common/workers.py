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

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Failure:
    """Why a cell has no result."""

    message: str
    bad_input: bool = False
    traceback: str = ""


_DIED = Failure("The process running this cell kept dying, perhaps for lack of memory. Try fewer workers.")

Outcomes = Generator[tuple[int, Result | Failure], None, None]


def run_jobs(
    function: Callable[[Job], Result], jobs: Mapping[int, Job], workers: int | None, scheduler: str | None
) -> Outcomes[Result]:
    """Yield `(index, function(jobs[index]))` as each ends, with a `Failure` in place of any exception."""
    count = min(workers or cpu_count(), len(jobs))
    if jobs and scheduler is not None:
        yield from _on_cluster(function, jobs, scheduler)
    elif count > 1:
        yield from _in_processes(function, jobs, count)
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


def _in_processes(function: Callable[[Job], Result], jobs: Mapping[int, Job], count: int) -> Outcomes[Result]:
    """A worker's death ends the whole pool. The cells that may have caused it then run alone, and the rest go on."""
    left = dict(jobs)
    while left:
        with suppress(BrokenExecutor):
            for index, outcome in _in_pool(function, dict(left), count):
                del left[index]
                yield index, outcome
        for index in list(left)[:count]:
            yield index, _alone(function, left.pop(index), count)


def _alone(function: Callable[[Job], Result], job: Job, count: int) -> Result | Failure:
    for _ in range(2):
        with suppress(BrokenExecutor):
            return dict(_in_pool(function, {0: job}, count))[0]
    return _DIED


def _in_pool(function: Callable[[Job], Result], jobs: Mapping[int, Job], count: int) -> Outcomes[Result]:
    """Loky starts workers without importing `__main__`, so scripts need no guard and notebooks work."""

    def numbered(index: int, job: Job) -> tuple[int, Result | Failure]:
        return index, _attempt(function, job)

    with parallel_config("loky", inner_max_num_threads=1):
        pool = Parallel(count, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        return pool(delayed(numbered)(index, job) for index, job in jobs.items())


def _on_cluster(function: Callable[[Job], Result], jobs: Mapping[int, Job], address: str) -> Outcomes[Result]:
    """Results come back over the network, so workers need no shared disk. Dask reruns a dead one's cells."""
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
                outcome = _DIED
            except Exception as error:
                outcome = Failure(f"{type(error).__name__}: {error}")
            yield futures.pop(future), outcome
            future.release()
