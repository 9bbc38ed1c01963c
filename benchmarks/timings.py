"""Time every command and public call on a small and a large input, beside its nearest peer or a stated baseline.

    python benchmarks/timings.py                           every case but `reproduce`
    python benchmarks/timings.py realign simulate_ode      only these cases; --list names them all
    python benchmarks/timings.py --size small --csv timings.csv
    PYTHONPATH=OTHER/src python benchmarks/timings.py --label before --csv timings.csv

Times are CPU seconds on one thread. A Python call is timed after a warm-up, so its time has no imports or compiling.
A command runs in a new process, and its time includes starting Python, imports and writing the report. Its baseline
is therefore also charged for starting Python and importing its own libraries.
"""

import os

# These must be set before NumPy and PyTorch are imported. The commands inherit them.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import argparse
import contextlib
import csv
import fnmatch
import io
import math
import resource
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from timing_cases import CASES, SLOW_CASES, Workload, continual, finetuning, recordings, refusals, theory  # noqa: F401

import pentimento

# A quick call is repeated until it has taken this long in all, and its least time counts.
MIN_SECONDS = 1.0
MAX_REPEATS = 20


@dataclass(frozen=True)
class Row:
    """One timing. `interface` is "call" or "command"."""

    case: str
    interface: str
    size: str
    input: str
    seconds: float
    baseline: str
    baseline_seconds: float


def time_call(function: Callable[[], object]) -> float:
    """Return the least CPU time of a function, which is called again if it is quick."""
    times: list[float] = []
    while sum(times) < MIN_SECONDS and len(times) < MAX_REPEATS:
        with contextlib.redirect_stdout(io.StringIO()):  # Trainers print their logs.
            start = time.process_time()
            function()
            times.append(time.process_time() - start)
    return min(times)


def time_python(arguments: Sequence[object], statuses: Sequence[int] = (0,)) -> float:
    """Return the CPU time of a new Python process, which must end with one of `statuses`."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode not in statuses:
        raise RuntimeError(f"{arguments} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@cache
def time_start_up(code: str) -> float:
    """Return the CPU time to start Python and run some imports."""
    return time_python(["-c", code])


def measure(name: str, size: str, workload: Workload, interfaces: Sequence[str]) -> Iterator[Row]:
    """Time a workload's call and its command, and its baseline once for both."""
    has_call = workload.call is not None and "call" in interfaces
    has_command = bool(workload.command) and "command" in interfaces
    if not has_call and not has_command:
        return
    baseline_seconds = workload.baseline_factor * time_call(workload.run_baseline)
    if has_call:
        yield Row(name, "call", size, workload.input, time_call(workload.call), workload.baseline, baseline_seconds)
    if has_command:
        seconds = time_python(["-m", "pentimento", *workload.command], workload.statuses)
        baseline_seconds += time_start_up(workload.baseline_imports)
        yield Row(name, "command", size, workload.input, seconds, workload.baseline, baseline_seconds)


def run_case(name: str, sizes: Sequence[str], interfaces: Sequence[str], scratch: Path) -> Iterator[Row]:
    """Warm a case up on its small input, and then time it at each size."""
    small = CASES[name](False, Path(tempfile.mkdtemp(dir=scratch)))
    with contextlib.redirect_stdout(io.StringIO()):
        small.run_baseline()
        if small.call is not None:
            small.call()
    if "small" in sizes:
        yield from measure(name, "small", small, interfaces)
    if "large" in sizes and small.has_sizes:
        yield from measure(name, "large", CASES[name](True, Path(tempfile.mkdtemp(dir=scratch))), interfaces)


def format_number(number: float) -> str:
    """Round to two significant figures, or to a whole number, without an exponent."""
    decimals = max(1 - math.floor(math.log10(number)), 0)
    return f"{number:,.{decimals}f}"


def print_row(row: Row) -> None:
    cells = [f"`{row.case}`", row.interface, row.input, format_number(row.seconds), row.baseline]
    cells += [format_number(row.baseline_seconds), format_number(row.seconds / row.baseline_seconds)]
    print(f"| {' | '.join(cells)} |", flush=True)


def append_row(path: Path, label: str, row: Row) -> None:
    record = {"label": label, **asdict(row)}
    for column in ("seconds", "baseline_seconds"):
        record[column] = f"{record[column]:.4g}"
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(record), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(record)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="names of cases, or their beginnings followed by *")
    parser.add_argument("--list", action="store_true", help="print the names of the cases, and stop")
    parser.add_argument("--size", choices=["small", "large"], help="time only this size")
    parser.add_argument("--interface", choices=["call", "command"], help="time only the Python calls, or the commands")
    parser.add_argument("--csv", type=Path, help="a file to which each timing is appended")
    parser.add_argument("--label", default=pentimento.__version__, help="the first column of the CSV file")
    options = parser.parse_args()

    names = []
    for pattern in options.cases:
        matches = fnmatch.filter(CASES, pattern)
        if not matches:
            parser.error(f"There is no case {pattern!r}. The cases are {', '.join(CASES)}.")
        names += matches
    options.cases = names or [name for name in CASES if name not in SLOW_CASES]
    return options


def main() -> None:
    options = parse_arguments()
    if options.list:
        print(*CASES, sep="\n")
        return
    warnings.simplefilter("ignore")
    sizes = [options.size] if options.size else ["small", "large"]
    interfaces = [options.interface] if options.interface else ["call", "command"]
    print(f"Timing the source in {Path(pentimento.__file__).parent}", file=sys.stderr)
    print("| case | interface | input | CPU seconds | baseline | its CPU seconds | ratio |\n" + "|---" * 7 + "|")

    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases:
            try:
                for row in run_case(name, sizes, interfaces, Path(scratch)):
                    print_row(row)
                    if options.csv:
                        append_row(options.csv, options.label, row)
            except Exception:  # One broken case should not cost the others their timings.
                traceback.print_exc()
                failed.append(name)
    if failed:
        raise SystemExit(f"These cases failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
