"""Compare recalibration with z-scoring, CORAL and a probe trained on both days, using the same folds.

    python benchmarks/recordings.py DATA

DATA must contain recordings/emg.parquet, and may contain recordings/gas.parquet. docs/recordings/results.md explains
how to make them. Each baseline is tried on raw, standardised and logarithmic channels, and is credited with the best
of the three on the test trials.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.linalg import fractional_matrix_power

import pentimento
from pentimento.common.linear.readout import Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.recordings.layout import Layout
from pentimento.recordings.recalibration.folds import make_folds
from pentimento.recordings.recalibration.problem import Decoder, Problem, fit_on_log_scale
from pentimento.recordings.recalibration.selection import recalibrate, select_method
from pentimento.recordings.recording import read_recordings
from pentimento.recordings.training import DecoderTrainer, compute_channel_std

UNSCALED = DecoderTrainer(CLASSIFICATION, scale_channels=False, seed=0)
SCALED = DecoderTrainer(CLASSIFICATION, scale_channels=True, seed=0)


def fit_with_linear_map(problem, trainer, matrix):
    """Fit the reference's decoder, and apply it after the later day is centred and multiplied by `matrix`."""
    old = trainer.fit(problem.reference, problem.reference_targets)
    weight = old.weight @ matrix.T
    bias = old.bias + old.weight @ problem.reference.mean(0) - weight @ problem.later.mean(0)
    return Readout(weight, bias, old.classes)


def fit_z_scoring(problem, trainer):
    gains = compute_channel_std(problem.reference) / compute_channel_std(problem.later)
    return fit_with_linear_map(problem, trainer, np.diag(gains))


def fit_coral(problem, trainer):
    """Whiten the later day and colour it as the reference, with the identity added to both correlation matrices."""
    later_std = compute_channel_std(problem.later)
    reference_std = compute_channel_std(problem.reference)
    identity = np.eye(len(later_std))
    later = np.cov((problem.later / later_std).T) + identity
    reference = np.cov((problem.reference / reference_std).T) + identity
    matrix = (fractional_matrix_power(later, -0.5) @ fractional_matrix_power(reference, 0.5)).real
    return fit_with_linear_map(problem, trainer, matrix / later_std[:, None] * reference_std)


def fit_pooled(problem, trainer):
    responses = np.vstack([problem.reference, problem.labelled])
    return trainer.fit(responses, np.append(problem.reference_targets, problem.later_targets))


BASELINES = {"z-scoring": fit_z_scoring, "CORAL": fit_coral, "pooled": fit_pooled}


def score_baseline(folds, fit_baseline, channels):
    """Score a baseline on "raw", "standardised" or "logarithmic" channels."""

    def fit(test_block):
        problem = folds.problem(test_block)
        if channels == "logarithmic":
            return fit_on_log_scale(partial(fit_baseline, trainer=UNSCALED), problem)
        return Decoder.linear(fit_baseline(problem, SCALED if channels == "standardised" else UNSCALED))

    return folds.score(fit, UNSCALED)


def score_baselines(table, keys, exemplars):
    """Average each baseline's scores over the later days, with the preparation of the channels that suits it best."""
    layout = Layout.from_options(objective="classification", **keys)
    (recording,) = read_recordings(table, layout)[0].values()
    scores = defaultdict(list)
    for day in recording.days[1:]:
        folds = make_folds(recording.days[0], day, layout, exemplars, max_blocks=5)
        for name, fit_baseline in BASELINES.items():
            for channels in ("raw", "standardised", "logarithmic"):
                scores[name, channels].append(score_baseline(folds, fit_baseline, channels))
        scores["all labels", "raw"].append(score_with_all_labels(folds))
    means = pd.Series({key: np.mean(values) for key, values in scores.items()})
    return means.groupby(level=0, sort=False).max()


def score_with_all_labels(folds):
    """Score our own method, given the label of every trial outside the test block: a harder goal than the probe."""
    reference = folds.reference
    method = select_method(reference, 1, UNSCALED)
    old = UNSCALED.fit(reference.responses, reference.targets)

    def fit(test_block):
        train = folds.blocks != test_block
        problem = Problem(reference.responses, reference.targets, folds.responses[train], folds.targets[train])
        return recalibrate(method, problem, old, UNSCALED)

    return folds.score(fit, UNSCALED)


def with_only_exemplars(table, keys, exemplars):
    """Score the decoders that are saved when the later days have no labels but the calibration's."""
    day = keys["phase_column"]
    label = keys["label_column"]
    hidden = (table[day] > table[day].min()) & (table.groupby([day, label]).cumcount() >= exemplars)
    result = pentimento.repair_trials(table.assign(**{label: table[label].mask(hidden)}), exemplars=exemplars, **keys)
    test = table[hidden]

    def accuracy_by_day(**options):
        predictions = pentimento.decode_trials(result, test, **options).prediction.astype(int)
        return (test[label] == predictions.to_numpy()).groupby(test[day]).mean()

    saved = accuracy_by_day()
    change = saved - accuracy_by_day(day=table[day].min())
    return {"saved, few labels": saved.mean(), "replaced": int((change != 0).sum()), "worst saved": change.min()}


def row(name, table, keys, exemplars):
    result = pentimento.repair_trials(table, exemplars=exemplars, **keys)
    scores = {name: float(result[name].mean()) for name in ("continual", "diagnostic", "repaired", "saved")}
    change = (result.repaired - result.continual).values.ravel()
    harm = {"days": int(np.isfinite(change).sum()), "harmed": int((change < -0.05).sum()), "worst": np.nanmin(change)}
    harm |= {"kept": int((result.way == "old").sum()), **with_only_exemplars(table, keys, exemplars)}
    return {"data": name, "labels": exemplars, **scores, **score_baselines(table, keys, exemplars), **harm}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data / "recordings"
    emg = pd.read_parquet(folder / "emg.parquet").drop(columns=["placement", "trial"], errors="ignore")
    armband = {"phase_column": "day", "label_column": "motion", "ignore_columns": ["subject"]}
    tables = {name: (table, armband) for name, table in emg.groupby("subject")}
    if (folder / "gas.parquet").exists():
        tables["gas"] = pd.read_parquet(folder / "gas.parquet"), {"phase_column": "batch", "label_column": "gas"}
    jobs = (delayed(row)(name, *tables[name], exemplars) for exemplars in (1, 0) for name in tables)
    rows = pd.DataFrame(Parallel(-1)(jobs))

    groups = {"sub1": "armband 1, 2", "sub2": "armband 1, 2", "gas": "gas"}
    how = dict.fromkeys(rows.columns[2:], "mean") | {"days": "sum", "harmed": "sum", "worst": "min"}
    how |= {"kept": "sum", "replaced": "sum", "worst saved": "min"}
    means = rows.groupby(["labels", rows.data.map(groups).fillna("armband 3, 4, 5")]).agg(how)
    methods = ["repaired", "z-scoring", "CORAL", "pooled"]
    shares = means[methods].sub(means.continual, axis=0).div(means.diagnostic - means.continual, axis=0)
    shares["repaired, of all labels"] = (means.repaired - means.continual) / (means["all labels"] - means.continual)
    print(rows.round(3).to_string(index=False), means.round(3).to_string(), sep="\n\n")
    print("\nPercent of the gap closed", (100 * shares).round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
