"""Repair at the stated limits, in CPU seconds, beside one scikit-learn probe on the same examples.

    python benchmarks/limits.py [--classes 100 1000] [--stimuli 100 400] [--units N] [--no-peer]

The run has one head for all its tasks, and 50 examples a class in rectified units that drift. The recording has two
days of 500 channels, with 10 trials a stimulus. Its repair is given one label for each.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import pentimento

CHANNELS = 500


def run_of(classes, tasks, units):
    rng, run = np.random.default_rng(0), {}
    means, turns = 5.6 / units**0.5 * rng.normal(size=(classes, units)), [np.eye(units, dtype=np.float32)]
    for _ in range(tasks):
        turns.append(turns[-1] + 1.1 / tasks**0.5 * rng.standard_normal((units, units), np.float32) / units**0.5)
    for task, own in enumerate(np.split(np.arange(classes), tasks)):
        seen = own[-1] + 1
        run |= {f"{task}/onset": task + 1, f"{task}/classes": np.arange(seen)}
        run[f"{task}/weight"] = means[:seen] @ turns[task + 1]
        for split, each in (("train", 50), ("test", 10)):
            run[f"{task}/labels_{split}"] = labels = np.tile(own, each)
            examples = (means[labels] + rng.normal(size=(len(labels), units))).astype(np.float32)
            run |= {f"{task}/{at}/{split}": (examples @ turns[at]).clip(0) for at in range(task, tasks + 1)}
    return run


def trials_of(stimuli):
    rng, shown = np.random.default_rng(0), np.tile(np.arange(stimuli), 10)
    tuning, drift = 0.3 * rng.normal(size=(2, stimuli, CHANNELS))
    days = ((tuning + day * drift)[shown] + rng.normal(size=(len(shown), CHANNELS)) for day in (0, 1))
    return pd.concat(pd.DataFrame(x).add_prefix("n").assign(day=at, stimulus=shown) for at, x in enumerate(days))


def timed(job, *arguments, **options):
    start = time.process_time()
    return job(*arguments, **options), time.process_time() - start


def tell(name, seconds, scores, features, labels):
    peer = timed(LogisticRegression().fit, features, labels)[1] if options.peer else np.nan
    print(f"{name}: {seconds:.1f} s, or {seconds / peer:.1f} of scikit-learn's fits; {scores.round(3).to_dict()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--stimuli", type=int, nargs="*", default=[100, 400])
    for name, default in (("tasks", 10), ("units", 128), ("exemplars", 0)):
        parser.add_argument(f"--{name}", type=int, default=default, help="of the run")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for count in options.classes:
        run = run_of(count, tasks := options.tasks, options.units)
        result, seconds = timed(pentimento.realign, run, shared_head=True, exemplars=options.exemplars)
        last = ([run[f"{task}/{key}"] for task in range(tasks)] for key in (f"{tasks}/train", "labels_train"))
        tell(f"{count} classes", seconds, result["all_classes"].to_series(), *map(np.concatenate, last))
    for count in options.stimuli:
        table = trials_of(count)
        result, seconds = timed(
            pentimento.repair_trials, table, phase_column="day", label_column="stimulus", exemplars=1
        )
        scores = result[["continual", "repaired", "diagnostic"]].isel(run=0, session=1).to_array().to_series()
        tell(
            f"{count} stimuli",
            seconds,
            scores,
            table[table.day == 0].iloc[:, :CHANNELS],
            table.stimulus[table.day == 0],
        )
