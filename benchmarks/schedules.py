"""Measure what an optimised schedule gains over fixed replay, and how long it takes to find.

Run `python benchmarks/schedules.py`. It takes a few minutes.
"""

import time

import numpy as np

from pentimento import Experiment, optimise
from pentimento.theory.report.schedule import Schedule

SIMILARITIES = [0, 0.2, 0.4, 0.6, 0.8, 1]
SHORT = Experiment(lr=1.0, time=(300, 50), noise=0.1, init_variance=0.01)
CASES = {
    "defaults": (Experiment(), {}),
    "the rate may not rise": (Experiment(), {"max_lr": 0.1}),
    "the same, with a budget of 5%": (Experiment(), {"max_lr": 0.1, "budget": 0.05}),
    "a short, noisy second task": (SHORT, {"max_lr": 2}),
}


def main() -> None:
    optimise(SHORT, pieces=1)  # Compiling is not timed.
    for name, (experiment, options) in CASES.items():
        clock = []
        result = optimise(
            experiment,
            sweep={"similarity": SIMILARITIES},
            seeds=[1, 2, 3],
            workers=1,
            progress=lambda *_, clock=clock: clock.append(time.process_time()),
            **options,
        )
        print(f"\n## {name}: {np.median(np.diff(clock)):.1f} s per similarity, and at most {np.diff(clock).max():.1f}")
        report = Schedule(result)
        print(*report.answer(), report.terminal_tables()[0].to_string(index=False), sep="\n", flush=True)
        errors = result.final_error.sel(engine="sgd").mean("task")
        print(
            "Worse than the best period in SGD:",
            int((errors.sel(plan="optimised") > errors.sel(plan="best period")).sum()),
        )
        print(
            "Mean share of replay in each piece:",
            result.mix.sel(task=1).mean(["similarity", "seed"]).values.round(2),
        )


if __name__ == "__main__":
    main()
