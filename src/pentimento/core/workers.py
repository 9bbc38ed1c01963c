"""Where the cells of a sweep run: in this process, in local processes, or on a Dask cluster."""

import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from pentimento.core.errors import InputError, MissingExtraError, require

Outcomes = Generator[tuple[int, Any], None, None]

_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 20  # After this long without work a worker exits, so a killed sweep leaves none behind.


@dataclass(frozen=True)
class Failure:
    """Why a cell has no result."""

    message: str
    bad_input: bool = False
    traceback: str = ""


_DIED = Failure("The process running this cell kept dying, perhaps for lack of memory. Try fewer workers.")


def run_jobs(
    function: Callable[[Any], Any], jobs: Mapping[int, Any], workers: int | None, scheduler: str | None
) -> Outcomes:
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


def _attempt(function: Callable[[Any], Any], job: Any) -> Any:
    threadpool_limits(1)  # Sums are then taken in one order, wherever the cell runs.
    try:
        return function(job)
    except (InputError, MissingExtraError) as error:
        return Failure(str(error), bad_input=True)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}", traceback=traceback.format_exc())


def _in_processes(function: Callable[[Any], Any], jobs: Mapping[int, Any], count: int) -> Outcomes:
    """Each worker is a pool of its own, so its death touches only its own cell, which gets a second try.

    Loky starts workers without importing `__main__`, so scripts need no guard and notebooks work.
    """
    start = partial(ProcessPoolExecutor, max_workers=1, timeout=_IDLE_SECONDS, env=_ONE_THREAD)
    waiting, retried = deque(jobs), set()
    idle = [start() for _ in range(count)]
    running: dict[Future[Any], tuple[int, Any]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                index, pool = waiting.popleft(), idle.pop()
                try:
                    future = pool.submit(_attempt, function, jobs[index])
                except BrokenExecutor:  # It died between two cells.
                    pool = start()
                    future = pool.submit(_attempt, function, jobs[index])
                running[future] = index, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, pool = running.pop(future)
                idle.append(pool)
                error = future.exception()
                if error is None:
                    yield index, future.result()
                elif not isinstance(error, BrokenExecutor):
                    yield index, Failure(f"{type(error).__name__}: {error}")
                elif index in retried:
                    yield index, _DIED
                else:
                    retried.add(index)
                    waiting.appendleft(index)
    finally:
        for _, pool in running.values():
            pool.shutdown(kill_workers=True)
        for pool in idle:
            pool.shutdown()


def _on_cluster(function: Callable[[Any], Any], jobs: Mapping[int, Any], address: str) -> Outcomes:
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
