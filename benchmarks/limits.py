"""Time repair with many classes, in CPU seconds, beside one scikit-learn probe on the same examples.

    python benchmarks/limits.py [--classes 100 1000] [--stimuli 100 400] [--tasks N] [--units N] [--no-peer]

The run has one head for all its tasks, and 50 examples per class in rectified features that drift. The recording has
two days of 500 channels, with 10 trials per stimulus. Its repair is given one labelled trial of each stimulus.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import pentimento

CHANNELS = 500


def run_of(classes: int, tasks: int, units: int, seed: int = 0) -> dict[str, object]:
    """Make a class-incremental run whose features drift linearly, under the keys of the `.npz` format."""
    rng = np.random.default_rng(seed)
    means = 5.6 / units**0.5 * rng.normal(size=(classes, units))
    drifts = [np.eye(units, dtype=np.float32)]
    for _ in range(tasks):
        drifts.append(drifts[-1] + 1.1 / tasks**0.5 * rng.standard_normal((units, units), np.float32) / units**0.5)

    run: dict[str, object] = {}
    for task, task_classes in enumerate(np.split(np.arange(classes), tasks)):
        n_seen = task_classes[-1] + 1
        run[f"{task}/onset"] = task + 1
        run[f"{task}/classes"] = np.arange(n_seen)
        run[f"{task}/weight"] = means[:n_seen] @ drifts[task + 1]
        for split, n_per_class in (("train", 50), ("test", 10)):
            labels = np.tile(task_classes, n_per_class)
            examples = (means[labels] + rng.normal(size=(len(labels), units))).astype(np.float32)
            run[f"{task}/labels_{split}"] = labels
            for phase in range(task, tasks + 1):
                run[f"{task}/{phase}/{split}"] = (examples @ drifts[phase]).clip(0)
    return run


def trials_of(stimuli: int, channels: int = CHANNELS, seed: int = 0) -> pd.DataFrame:
    """Make a table of two days of trials, between which the tuning of every channel drifts."""
    rng = np.random.default_rng(seed)
    shown = np.tile(np.arange(stimuli), 10)
    tuning, drift = 0.3 * rng.normal(size=(2, stimuli, channels))
    days = []
    for day in (0, 1):
        responses = (tuning + day * drift)[shown] + rng.normal(size=(len(shown), channels))
        days.append(pd.DataFrame(responses).add_prefix("n").assign(day=day, stimulus=shown))
    return pd.concat(days)


def time_shared_head(classes: int, options: argparse.Namespace) -> None:
    run = run_of(classes, options.tasks, options.units)
    start = time.process_time()
    result = pentimento.realign(run, shared_head=True, exemplars=options.exemplars)
    seconds = time.process_time() - start
    features = np.concatenate([run[f"{task}/{options.tasks}/train"] for task in range(options.tasks)])
    labels = np.concatenate([run[f"{task}/labels_train"] for task in range(options.tasks)])
    peer_seconds = time_peer(features, labels) if options.peer else np.nan
    print_row(f"{classes} classes", seconds, peer_seconds, result["all_classes"].to_series())


def time_recalibration(stimuli: int, options: argparse.Namespace) -> None:
    table = trials_of(stimuli)
    start = time.process_time()
    result = pentimento.repair_trials(table, phase_column="day", label_column="stimulus", exemplars=1)
    seconds = time.process_time() - start
    first_day = table[table.day == 0]
    peer_seconds = time_peer(first_day.iloc[:, :CHANNELS], first_day.stimulus) if options.peer else np.nan
    scores = result[["continual", "repaired", "diagnostic"]].isel(run=0, session=1).to_array().to_series()
    print_row(f"{stimuli} stimuli", seconds, peer_seconds, scores)


def time_peer(features: np.ndarray, labels: np.ndarray) -> float:
    start = time.process_time()
    LogisticRegression().fit(features, labels)
    return time.process_time() - start


def print_row(name: str, seconds: float, peer_seconds: float, scores: pd.Series) -> None:
    ratio = seconds / peer_seconds
    print(f"{name}: {seconds:.1f} s, or {ratio:.1f} of scikit-learn's fits; {scores.round(3).to_dict()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--stimuli", type=int, nargs="*", default=[100, 400])
    for name, default in (("tasks", 10), ("units", 128), ("exemplars", 0)):
        parser.add_argument(f"--{name}", type=int, default=default, help="of the run")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for classes in options.classes:
        time_shared_head(classes, options)
    for stimuli in options.stimuli:
        time_recalibration(stimuli, options)


if __name__ == "__main__":
    main()
