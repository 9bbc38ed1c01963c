"""Run the 20 runs of Anthes et al.'s full protocol, and keep each run's accuracies in a CSV file.

    python benchmarks/anthes_paper.py DATA docs/results STORE

A run whose file is in the results folder is skipped, so the study goes on from those files on any machine.
An unfinished run goes on from its last epoch in STORE. One run takes about 45 minutes of a core with bfloat16.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from pentimento.cli.allocator import keep_freed_memory
from pentimento.common.results import save_csv
from pentimento.papers.anthes2023 import REPETITIONS, anthes_run
from pentimento.papers.image_runs import ImageRuns
from pentimento.papers.training.settings import PRESETS, TrainingSettings

MAIN_WIDTH = 512
FIRST_WIDTHS = (32, 512, 2048)


def planned_runs() -> list[TrainingSettings]:
    """List the runs, with the main width and the two extremes first."""
    has_bfloat16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    preset = replace(PRESETS["paper"], precision="bfloat16" if has_bfloat16 else "float32")
    runs = [
        replace(preset, width=width, seed=seed, transfer=width == MAIN_WIDTH)
        for width, seeds in REPETITIONS["paper"].items()
        for seed in range(seeds)
    ]
    return sorted(runs, key=lambda run: (run.width not in FIRST_WIDTHS, run.seed, run.width))


def finish(run: TrainingSettings, data: Path, store: Path, file: Path) -> None:
    """Train and diagnose one run, write its accuracies to `file`, and delete its recorded features."""
    (result,) = ImageRuns(data, store, workers=1).measure(anthes_run, [run])
    if run.width == MAIN_WIDTH and run.seed == 0:  # Figure 1B shows the class means of this run.
        class_means = result["mds"].to_series().dropna().round(4).reset_index()
        save_csv(class_means, file.with_stem(f"{file.stem}-class-means"))
    accuracies = result["accuracy"].to_series().unstack("curve").dropna(how="all").round(4).reset_index()
    accuracies["task"] += 1
    save_csv(accuracies.assign(precision=run.precision), file)
    shutil.rmtree(store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "results", "store"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    keep_freed_memory()
    arguments.store.mkdir(parents=True, exist_ok=True)
    for run in planned_runs():
        name = f"anthes2023-paper-width{run.width}-seed{run.seed}"
        file = arguments.results / f"{name}.csv"
        try:
            with FileLock(arguments.store / f"{name}.lock", timeout=0):  # Several processes can share the study.
                if not file.exists():
                    finish(run, arguments.data, arguments.store / name, file)
                    print(f"Wrote {file}", flush=True)
        except Timeout:
            continue


if __name__ == "__main__":
    main()
