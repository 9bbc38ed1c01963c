"""Measure, in simulation, how often the 95% interval of each part of the decomposition covers the true value.

    python benchmarks/intervals.py

The true value is the part's mean over fresh samples of the same number of training and test examples. The width is
relative to that of the central 95% of those samples, if they were normally distributed.
"""

from itertools import product

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from pentimento.common.decomposition import PARTS
from pentimento.continual.decompose.layer import diagnose_layer
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.runs.sources import open_runs

DRAWS, OUTPUTS = 200, 3
SIZES = [(30, 30, 8), (30, 1000, 8), (60, 300, 48), (200, 20, 24), (1500, 1500, 24)]  # training, test, units


def run(objective: str, train: int, test: int, units: int, seed: int) -> dict[str, object]:
    """The features turn, are sheared and get noise, so that no part is zero."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    change = np.linalg.qr(fixed.normal(size=(units, units)))[0] * fixed.uniform(0.5, 1.5, units)
    arrays = {"a/onset": 0, "a/objective": objective, "a/weight": np.eye(OUTPUTS, units)}
    for split, count in (("train", train), ("test", test)):
        targets, features = np.arange(count) % OUTPUTS, rng.normal(size=(count, units))
        if objective == "classification":
            features += 2 * np.eye(OUTPUTS, units)[targets]
        else:
            targets = features[:, :OUTPUTS] + 0.5 * rng.normal(size=(count, OUTPUTS))
        arrays[f"a/labels_{split}"] = targets > 0 if objective == "multilabel" else targets
        arrays |= {f"a/0/{split}": features, f"a/1/{split}": features @ change + 0.4 * rng.normal(size=features.shape)}
    return arrays


def coverage(objective: str, sizes: tuple[int, int, int]) -> dict[str, float]:
    layers = (open_runs(run(objective, *sizes, seed))[0][0] for seed in range(DRAWS))
    found = [diagnose_layer(layer, DiagnosisConfig(), False, True, lambda: None).summaries for layer in layers]
    low, value, high = (np.array([each[f"final_split{end}"] for each in found]) for end in ("_low", "", "_high"))
    covered, width = (low <= value.mean(0)) & (value.mean(0) <= high), (high - low).mean(0) / (3.92 * value.std(0))
    return dict(zip(PARTS, covered.mean(0), strict=True)) | {"greatest width": width.max()}


if __name__ == "__main__":
    with threadpool_limits(1):
        cases = product(("classification", "regression", "multilabel"), SIZES)
        table = pd.DataFrame({(objective, *sizes): coverage(objective, sizes) for objective, sizes in cases})
    print(table.T.rename_axis(["objective", "training", "test", "units"]).round(2).to_string())
