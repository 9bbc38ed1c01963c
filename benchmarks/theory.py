"""Time the teacher-student engines against a PyTorch loop and an Euler solver, on one core.

Run `python benchmarks/theory.py`. It needs PyTorch, and takes about three minutes. Times are process CPU time, and
each engine's includes all of `simulate`.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
import xarray as xr
from scipy.integrate import solve_ivp
from threadpoolctl import threadpool_limits

from pentimento.theory.engines.sgd import MAX_LANES
from pentimento.theory.engines.simd import copy_aligned
from pentimento.theory.engines.simd_random import fill_draws
from pentimento.theory.experiment import Experiment
from pentimento.theory.simulate import simulate

# The defaults of `Experiment`.
D = 1000
RATE = 0.1
TAU = 1500


def measure_seconds(function: Callable[[], Any], repeats: int = 3) -> float:
    """The least CPU time of several calls."""
    times = []
    for _ in range(repeats):
        begin = time.process_time()
        function()
        times.append(time.process_time() - begin)
    return min(times)


def autograd_loop(steps: int) -> None:
    """One example a step through autograd, with no modules, optimiser object, logging or testing."""
    weights = (0.03 * torch.randn(2, D)).requires_grad_()
    head = (0.03 * torch.randn(2)).requires_grad_()
    teacher = torch.randn(D)
    scale = 1 / math.sqrt(2 * D)
    for _ in range(steps):
        x = scale * torch.randn(D)
        loss = 0.5 * (head @ torch.erf(weights @ x) - torch.erf(teacher @ x)) ** 2
        of_weights, of_head = torch.autograd.grad(loss, (weights, head))
        with torch.no_grad():
            weights.sub_(of_weights, alpha=RATE)
            head.sub_(of_head, alpha=RATE / D)


def field(C: np.ndarray, h: np.ndarray, task: int) -> tuple[np.ndarray, np.ndarray]:
    """dC/dτ and dh/dτ by the paper's integrals, vectorised, for C over two student and two teacher units."""
    c = np.array([h[0], h[1], task - 1.0, -task])
    d = 1 + C.diagonal()
    pair = d[:, None] * d - C * C
    I2 = 2 / np.pi * np.arcsin(C / np.sqrt(d[:, None] * d))
    S = C[:2]
    I3 = 2 / np.pi * (C - S[:, :, None] * S[:, None] / d[:2, None, None]) / np.sqrt(pair[:2, None])
    ia = S[:, None, :, None]
    ka = S[None, :, :, None]
    ib = ia.swapaxes(2, 3)
    kb = ka.swapaxes(2, 3)
    L4 = pair[:2, :2, None, None]
    ik = C[:2, :2, None, None]
    L0 = L4 * C - ka * kb * d[:2, None, None, None] - ia * ib * d[:2, None, None] + ik * (ia * kb + ib * ka)
    L1 = L0.diagonal(axis1=2, axis2=3) + L4[..., 0]
    I4 = 4 / np.pi**2 / np.sqrt(L4) * np.arcsin(L0 / np.sqrt(L1[..., None] * L1[..., None, :]))
    G = np.zeros((4, 4))
    G[:2] = -RATE * h[:, None] * (I3 @ c)
    dC = G + G.T
    dC[:2, :2] += RATE**2 * h[:, None] * h * (I4 @ c @ c)
    return dC, -RATE * I2[:2] @ c


def euler(C: np.ndarray, h: np.ndarray, task: int) -> tuple[np.ndarray, np.ndarray]:
    """One task in fixed steps of 0.01."""
    for _ in range(100 * TAU):
        dC, dh = field(C, h, task)
        C = C + 0.01 * dC
        h = h + 0.01 * dh
    return C, h


def reference(C: np.ndarray, h: np.ndarray, task: int) -> tuple[np.ndarray, np.ndarray]:
    """One task by an eighth-order method at a tolerance of 1e-12."""

    def flat(_: float, y: np.ndarray) -> np.ndarray:
        return np.concatenate(field(y[:16].reshape(4, 4), y[16:], task), axis=None)

    end = solve_ivp(flat, (0, TAU), np.r_[C.ravel(), h], "DOP853", rtol=1e-12, atol=1e-15).y[:, -1]
    return end[:16].reshape(4, 4), end[16:]


def gram(run: xr.Dataset) -> np.ndarray:
    """The Gram matrix of a run at one time."""
    Q, R, U, T, S, V = (run[name].values for name in "QRUTSV")
    return np.block([[Q, R, U], [R.T, T, V], [U.T, V.T, S]])


def both_tasks(solver: Callable[..., Any], start: xr.Dataset) -> np.ndarray:
    """The Gram matrix after two tasks."""
    C = gram(start)
    for task in range(2):
        C, _ = solver(C, start.heads.values[task], task)
    return C


def first_call(engine: str) -> float:
    """CPU seconds of the whole command with nothing compiled."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "pentimento", "simulate", "--engine", engine, "--steps", "1000"]
        before = sum(os.times()[2:4])
        subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True, capture_output=True)
    return sum(os.times()[2:4]) - before


def peak_memory(steps: int) -> int:
    """The most bytes allocated at once during an `sgd` run."""
    tracemalloc.start()
    simulate(Experiment(steps=steps), engine="sgd")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def show(name: str, measured: str, value: float) -> None:
    print(f"{name:34}{measured:34}{value:10.5g}")


@numba.njit
def draws_alone(draws: np.ndarray, rng_states: np.ndarray, blocks: int, width: Any) -> None:
    for _ in range(blocks):
        fill_draws(draws, len(draws), rng_states, D, False, width)


def compare_speeds() -> None:
    """Steps a second. All are timed in turns, and a ratio is the median of those within a round."""

    def engine(seeds: int, steps: int = 1_500_000, dim: int = D, **options: Any) -> Callable[[], float]:
        experiment = Experiment(dim=dim, steps=steps)
        options = {"engine": "sgd", "workers": 1} | options
        return lambda: 2 * steps * seeds / measure_seconds(lambda: simulate(experiment, seeds=seeds, **options), 1)

    draws = copy_aligned(np.zeros((16, 8, MAX_LANES)))
    rng_states = copy_aligned(np.arange(MAX_LANES, dtype=np.uint64)[None])
    speeds = {
        "PyTorch autograd loop": lambda: 5000 / measure_seconds(lambda: autograd_loop(5000), 1),
        "weights": engine(1, 100_000, engine="weights"),
        "sgd, one run": engine(1),
        "sgd, 16 seeds": engine(16),
        "sgd, 32 seeds": engine(32),
        "sgd, 32 seeds, D = 1e6": engine(32, dim=10**6),
        "their random numbers alone": lambda: (
            96e6 / measure_seconds(lambda: draws_alone(draws, rng_states, 187_500, (0,) * MAX_LANES), 1)
        ),
    }
    rounds = np.array([[speed() for speed in speeds.values()] for _ in range(8)])[1:]  # The first one compiles.
    for name, own in zip(speeds, rounds.T, strict=True):
        low, middle, high = np.quantile(own / rounds[:, 0], [0, 0.5, 1])
        print(f"{name:36}{np.median(own):14,.0f} steps/s {middle:8,.0f} times the loop ({low:,.0f} to {high:,.0f})")


def main() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    compare_speeds()

    sweep = {"similarity": np.linspace(0, 1, 11)}
    ode_seconds = measure_seconds(lambda: simulate(sweep=sweep))
    run = simulate(sweep=sweep).sel(similarity=0.5, seed=0)
    euler_ends = []
    euler_seconds = measure_seconds(lambda: euler_ends.append(both_tasks(euler, run.isel(time=0))), repeats=1)
    show("ode, 11 values of V; Euler, one", f"{ode_seconds:.3f} s; {euler_seconds:.1f} s", euler_seconds / ode_seconds)

    truth = both_tasks(reference, run.isel(time=0))
    ode_error = np.abs(gram(run.isel(time=-1)) - truth).max()
    euler_error = np.abs(euler_ends[0] - truth).max()
    show("worst overlap's error: ode; Euler", f"{ode_error:.1e}; {euler_error:.1e}", euler_error / ode_error)

    short = peak_memory(10**4)
    long = peak_memory(10**7)
    show("memory, 1e7 steps; 1e4 steps", f"{long / 1e3:.0f} kB; {short / 1e3:.0f} kB", long / short)
    for engine in ("ode", "sgd", "weights"):
        show(f"first call, {engine}", "seconds", first_call(engine))


if __name__ == "__main__":
    main()
