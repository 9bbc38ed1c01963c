"""Check the measures of task similarity and re-use of units on runs in which the truth is known.

    python -m benchmarks.reuse

It needs Fashion-MNIST, as `pentimento mix` does. The seeds and the images' classes are not those on which the measures
were chosen. A measure passes if its rank correlation with the true similarity, over single runs, is at least 0.7.
"""

from functools import partial

import pandas as pd
from scipy.stats import spearmanr
from torch import nn

import pentimento
from benchmarks.reuse_runs import draw_teacher_tasks, make_student, mix_image_tasks, record_run
from pentimento.continual.decompose.pairs import MAX_WEAKER_HALF
from pentimento.continual.report.pairs import UNCLEAR, judge_measure

SIMILARITIES = (0.0, 0.25, 0.5, 0.75, 1.0)
SEEDS = range(100, 110)
CONTROL_SEEDS = range(200, 220)


def run_student(n_units, weight_std, head_std, similarity, seed, **options):
    tasks = draw_teacher_tasks(similarity, seed)
    return record_run(partial(make_student, n_units, weight_std), tasks, seed, head_std=head_std, **options)


def run_on_images(make_body, alpha, seed, **options):
    """Learn pullovers against coats, and then a mixture of those with sandals against sneakers."""
    return record_run(make_body, mix_image_tasks(alpha, (2, 4), (5, 7)), seed, learning_rate=0.05, **options)


NETWORKS = {
    "student, 8 units, small start": partial(run_student, 8, 1e-4, 1e-3),
    "student, 8 units, larger start": partial(run_student, 8, 0.01, None),
    "images, 8 sigmoids": partial(run_on_images, lambda: nn.Sequential(nn.Linear(784, 8), nn.Sigmoid())),
    "images, 64 ReLUs": partial(run_on_images, lambda: nn.Sequential(nn.Linear(784, 64), nn.ReLU())),
}


def measure(run):
    layer = pentimento.diagnose(run, repair=False, resamples=100).isel(layer=0)
    pair = layer.sel(task="first", later_task="second")
    first, second = layer["importance"].values[0]
    return {
        "similarity": pair["similarity"].item(),
        "reused": pair["reused"].item() - pair["reused_null"].item(),
        "I¹·I²": first @ second,
        "cosine": first @ second / ((first @ first) * (second @ second)) ** 0.5,
        "specialised": pair["weaker_half"].item() <= MAX_WEAKER_HALF,
        "similarity verdict": judge_measure(pair, "similarity").item() != UNCLEAR,
        "reused verdict": judge_measure(pair, "reused").item() != UNCLEAR,
    }


if __name__ == "__main__":
    for name, make_run in NETWORKS.items():
        rows = [measure(make_run(truth, seed)) | {"truth": truth} for truth in SIMILARITIES for seed in SEEDS]
        runs = pd.DataFrame(rows)
        controls = pd.DataFrame([measure(make_run(0.5, seed, restart=True)) for seed in CONTROL_SEEDS])
        measures = ["similarity", "reused", "I¹·I²", "cosine"]
        print(f"\n{name}\n{runs.groupby('truth').mean().round(2).to_string()}")
        print("rank correlations:", {key: round(float(spearmanr(runs["truth"], runs[key])[0]), 2) for key in measures})
        print(f"verdicts on re-use by a new network: {controls['reused verdict'].sum()} of {len(controls)}", flush=True)
