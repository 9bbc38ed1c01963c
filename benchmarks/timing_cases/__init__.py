"""The cases of `benchmarks/timings.py`, one module for each area. They use only Pentimento's public interface.

Heavy libraries are imported inside the cases, so that timing one case does not pay for the others.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

# No setting was tuned on data of this seed.
SEED = 7919
SCIKIT_LEARN = "import pandas, sklearn.linear_model"


@dataclass(frozen=True)
class Workload:
    """One job on one input, as a Python call, a command or both, with the baseline that it is compared with.

    Attributes:
        input: The input, in a few words.
        baseline: The baseline, in a few words.
        run_baseline: Runs the baseline.
        call: Runs the Python call.
        command: The arguments of `pentimento`.
        baseline_imports: What a script that runs the baseline would have to import.
        baseline_factor: What the baseline's time is multiplied by, where it runs only a part of its steps.
        statuses: The exit statuses that the command may end with.
        has_sizes: Whether the case has a large input too.
    """

    input: str
    baseline: str
    run_baseline: Callable[[], object]
    call: Callable[[], object] | None = None
    command: Sequence[object] = ()
    baseline_imports: str = SCIKIT_LEARN
    baseline_factor: float = 1.0
    statuses: Sequence[int] = (0,)
    has_sizes: bool = True


Case = Callable[[bool, Path], Workload]
"""Makes a workload from whether it is to be large, and an empty folder for its files."""

CASES: dict[str, Case] = {}
SLOW_CASES = {"reproduce"}
"""These take minutes, so they run only when they are named."""


def case(function: Case) -> Case:
    """Register a case under its function's name."""
    CASES[function.__name__] = function
    return function


def new_folder(parent: Path) -> Path:
    """Make an empty folder, so that a repeated call finds nothing to resume."""
    return Path(tempfile.mkdtemp(dir=parent))
