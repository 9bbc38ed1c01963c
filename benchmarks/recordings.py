"""Recalibration against z-scoring, CORAL and a probe on both days pooled, on the same folds.

    python benchmarks/recordings.py DATA

DATA holds recordings/emg.parquet and recordings/gas.parquet. Each rival is tried on raw, standardised and
logarithmic channels, and gets whichever does best on the test trials of a row.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.linalg import fractional_matrix_power

import pentimento
from pentimento.common.linear.readout import Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.recordings.decode import Decoding, spread
from pentimento.recordings.layout import Layout
from pentimento.recordings.recalibration.choice import choose_method, recalibrated
from pentimento.recordings.recalibration.folds import folds_of
from pentimento.recordings.recalibration.problem import Decoder, Problem, on_a_log_scale
from pentimento.recordings.trials import read_recordings

PLAIN, SCALED = (Decoding(CLASSIFICATION, scale, seed=0) for scale in (False, True))


def mapped(problem, decoding, matrix):
    """The reference's decoder, after the later day is centred and multiplied by `matrix`."""
    old = decoding.fit(problem.reference, problem.targets)
    weight = old.weight @ matrix.T
    bias = old.bias + old.weight @ problem.reference.mean(0) - weight @ problem.later.mean(0)
    return Readout(weight, bias, old.classes)


def z_scoring(problem, decoding):
    return mapped(problem, decoding, np.diag(spread(problem.reference) / spread(problem.later)))


def coral(problem, decoding):
    """Whiten the later day and colour it as the reference, with the identity added to both correlation matrices."""
    units = [spread(day) for day in (problem.later, problem.reference)]
    later, reference = (
        np.cov((day / unit).T) + np.eye(len(unit))
        for day, unit in zip((problem.later, problem.reference), units, strict=True)
    )
    matrix = (fractional_matrix_power(later, -0.5) @ fractional_matrix_power(reference, 0.5)).real
    return mapped(problem, decoding, matrix / units[0][:, None] * units[1])


def pooled(problem, decoding):
    return decoding.fit(np.vstack([problem.reference, problem.labelled]), np.append(problem.targets, problem.given))


def rivals(table, keys, exemplars):
    """Mean scores over the later days, by method and by how the channels are prepared."""
    layout = Layout.of(objective="classification", **keys)
    (recording,) = read_recordings(table, layout)[0].values()
    scores = defaultdict(list)
    for day in recording.days[1:]:
        folds = folds_of(recording.days[0], day, layout, exemplars, blocks=5)
        for name, rival in {"z-scoring": z_scoring, "CORAL": coral, "pooled": pooled}.items():
            forms = (
                lambda problem, rival=rival: Decoder.linear(rival(problem, PLAIN)),
                lambda problem, rival=rival: Decoder.linear(rival(problem, SCALED)),
                lambda problem, rival=rival: on_a_log_scale(lambda each: rival(each, PLAIN), problem),
            )
            for number, form in enumerate(forms):
                scores[name, number].append(folds.score(lambda block, f=form, on=folds: f(on.problem(block)), PLAIN))
        scores["all labels", 0].append(with_all_labels(folds))
    return pd.Series({key: np.mean(values) for key, values in scores.items()}).groupby(level=0, sort=False).max()


def with_all_labels(folds):
    """Our own method, given the label of every trial outside the scored block: a harder goal than the probe."""
    first = folds.reference
    method, old = choose_method(first, 1, PLAIN), PLAIN.fit(first.responses, first.targets)

    def fit(block):
        rows = folds.blocks != block
        problem = Problem(first.responses, first.targets, folds.responses[rows], folds.targets[rows])
        return recalibrated(method, problem, old, PLAIN)

    return folds.score(fit, PLAIN)


def with_only_exemplars(table, keys, exemplars):
    """Score the decoders that are saved when the later days have no labels but the calibration's."""
    day, label = keys["phase_column"], keys["label_column"]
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
    return {"data": name, "labels": exemplars, **scores, **rivals(table, keys, exemplars), **harm}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data / "recordings"
    armband = {"phase_column": "day", "label_column": "motion", "ignore_columns": ["subject", "placement", "trial"]}
    tables = {name: (table, armband) for name, table in pd.read_parquet(folder / "emg.parquet").groupby("subject")}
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
