"""Every constant of our repair of heads earns its place: some problem is repaired worse without it."""

from dataclasses import fields, replace

import numpy as np
import pytest
from drifting_layer import drifting_layer
from planted import sequence

from pentimento.continual.heads.class_incremental import ClassIncrementalProblem
from pentimento.continual.heads.drift_compensation import DriftCompensation
from pentimento.continual.heads.drift_compensation.config import CompensationConfig, SharedHeadConfig
from pentimento.continual.heads.herding import select_exemplars
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.score import score_at_last_phase
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.classes import merge_task_classes
from pentimento.continual.runs.sources import open_runs

RELU, LONG, TEN = {"threshold": 0.0}, {"tasks": 4}, {"classes": 10}
FEW = {"train": 60, "turn": 1.5, "amplify": 2.0, "unseen": 0.7, "noise": 0.6}
UNSEEN = LONG | TEN | FEW | {"units": 12, "train": 2000, "apart": 5.0, "own_place": 1.0}
FAR = {"apart": 8.0, "spectrum": 1.0, "own_place": 8.0, "turn": 0.1, "noise": 0.1}
TURNED = TEN | RELU | {"tasks": 3, "apart": 8.0, "turn": 1.5, "noise": 0.1}

# The value that switches a constant off, the stored examples, the problem, and the least that the constant must add.
# That is at most half of the smallest gain in two or more sets of six seeds.
NEEDS = {
    "sqrt_feature_scale": (
        0,
        0,
        LONG | RELU | {"train": 2000, "own_place": 1.0, "turn": 1.5, "noise": 0.1, "amplify": 2.0},
        0.02,
    ),
    "min_examples_to_expand": (0, 0, FAR | {"units": 12, "train": 200, "amplify": 2.0}, 0.05),
    "confidence_penalty": (
        0,
        0,
        LONG | TEN | RELU | {"units": 12, "train": 200, "spectrum": 1.0, "amplify": 2.0},
        0.02,
    ),
    "exemplar_weight": (0, 1, TEN | FEW | {"train": 400, "apart": 5.0, "amplify": 5.0}, 0.004),
    "residual_share": (
        0,
        0,
        TEN | {"units": 60, "apart": 5.0, "spectrum": 1.0, "turn": 1.5, "noise": 0.1, "unseen": 0.7},
        0.14,
    ),
    "output_residual_share": (0, 0, {"units": 60, "spectrum": 1.0, "noise": 0.1, "objective": "regression"}, 0.1),
    "full_rebuild_error": (1e9, 20, UNSEEN, 0.08),
    "shrinkage": (1e-9, 1, FEW | RELU | {"units": 60, "apart": 5.0}, 0.1),
    "full_shrinkage_distance": (
        1 + 1e-9,
        0,
        {"units": 60, "train": 2000, "spectrum": 1.0, "noise": 0.05, "apart": 4.0},
        0.01,
    ),
    "between_class_share": (1, 0, TURNED | {"own_place": 1.0, "amplify": 2.0}, 0.012),
    "median_shift": (0, 0, TURNED | {"train": 200, "amplify": 5.0}, 0.0025),
    "logit_covariance_weight": (0, 0, TURNED | {"units": 12, "apart": 5.0, "own_place": 1.0, "threshold": 1.0}, 0.008),
    "row_equalization": (
        0,
        0,
        TURNED | FAR | {"units": 12, "own_place": 1.0, "threshold": 0.5, "noise": 0.6, "amplify": 5.0},
        0.005,
    ),
    "mean_distance_scale": (1, 0, TURNED | {"train": 200, "amplify": 5.0}, 0.004),
    "old_head_share": (
        0,
        1,
        TEN | RELU | {"tasks": 3, "train": 2000, "apart": 2.0, "spectrum": 1.0, "turn": 0.1},
        0.003,
    ),
    "temperature": (
        1,
        5,
        FEW
        | TEN
        | {"tasks": 3, "units": 60, "apart": 5.0, "own_place": 1.0, "threshold": 1.0, "noise": 0.1, "turn": 0.5},
        0.01,
    ),
    "prior_variance": (1e-9, 20, UNSEEN, 0.08),
    "prior_shrinkage": (
        1e-9,
        20,
        LONG | {"units": 60, "turn": 1.5, "threshold": 1.0, "amplify": 5.0, "unseen": 0.3},
        0.015,
    ),
    "logit_weight": (0, 20, LONG | TEN | RELU | {"train": 2000, "spectrum": 1.0, "unseen": 0.3}, 0.006),
    "output_shrinkage": (
        1e-5,
        0,
        FEW | {"units": 12, "apart": 5.0, "spectrum": 1.0, "noise": 0.0, "unseen": 0.3, "objective": "regression"},
        0.015,
    ),
}
UNLIKE = {"threshold": 0.5, "apart": 6.0, "train": 60}
JUDGEMENT = {
    "blend_distance": (1e9, 0, UNLIKE | {"own_place": 0.5, "turn": 0.1, "amplify": 5.0, "train": 200}, 0.003),
    "max_distance": (1e9, 0, UNLIKE | {"own_place": 4.0, "turn": 0.1, "amplify": 2.0, "spectrum": 1.0}, 0.006),
    "min_trust": (0, 0, UNLIKE | RELU | {"own_place": 1.0, "turn": 1.5}, 0.035),
    "half_trust_exemplars": (
        1e-9,
        1,
        {"threshold": 0.5, "own_place": 2.0, "turn": 1.5, "train": 200, "objective": "regression"},
        0.4,
    ),
}
NEEDS |= JUDGEMENT


def repaired(run, exemplars, config):
    budget = OnlineRun(open_runs(run)[0][0])
    return budget.run, budget.follow(Tracker(exemplars, DriftCompensation(config))).readouts()


def score(run, exemplars, config):
    run, readouts = repaired(run, exemplars, config)
    return np.mean([score_at_last_phase(run, task, readouts[task.name]) for task in run.old_tasks])


def test_every_constant_has_a_test():
    assert {each.name for each in fields(CompensationConfig)} == {*NEEDS, "max_reuse_error", "shared"}
    assert {each.name for each in fields(SharedHeadConfig)} == {*SHARED_NEEDS, *ONLY_ON_REAL_FEATURES}


@pytest.mark.parametrize("name", NEEDS)
def test_repair_is_worse_without(name):
    off, exemplars, problem, least = NEEDS[name]
    runs = [drifting_layer(seed, **problem) for seed in range(6)]
    config = CompensationConfig()
    if name not in JUDGEMENT:  # The others shape the new head itself.
        config = replace(config, blend_distance=1e9, max_distance=1e9)
    gains = [score(run, exemplars, config) - score(run, exemplars, replace(config, **{name: off})) for run in runs]
    assert np.mean(gains) > least


SHARED = {"tasks": 4, "classes": 10, "train": 200, "apart": 8.0}
BLURRED = SHARED | {"turn": 1.5, "amplify": 5.0, "unseen": 0.3}
NOISY = SHARED | RELU | {"own_place": 1.0, "turn": 0.1, "noise": 0.6, "amplify": 2.0}
WIDE = SHARED | {"units": 60, "own_place": 1.0, "threshold": 1.0, "amplify": 2.0}
SHARED_NEEDS = {
    "shrinkage": (1e-3, 0, WIDE | {"train": 60, "unseen": 0.3}, 0.04),
    "mean_distance_scale": (1, 0, NOISY, 0.02),
    "own_covariance": (0, 0, BLURRED, 0.04),
    "drift_weight_scale": (0, 0, BLURRED, 0.03),
    "drift_bias_penalty": (
        0,
        0,
        WIDE | {"tasks": 3, "classes": 4, "train": 400, "own_place": 0.0, "turn": 0.1, "noise": 0.1},
        0.03,
    ),
    "prior_variance": (1, 20, WIDE | {"turn": 1.5, "noise": 0.1}, 0.02),
}
# `benchmarks/tuning.py` measures these.
ONLY_ON_REAL_FEATURES = {"logit_covariance_weight", "old_head_share", "row_equalization"}


@pytest.mark.parametrize("name", SHARED_NEEDS)
def test_a_shared_head_is_worse_without(name):
    off, exemplars, problem, least = SHARED_NEEDS[name]
    gains = []
    for seed in range(6):
        budget = OnlineRun(open_runs(drifting_layer(seed, **problem))[0][0])
        head = ClassIncrementalProblem(budget, merge_task_classes(budget.run, False))
        tracker = budget.add_last_tasks(budget.follow(Tracker(exemplars)))
        without = replace(tracker, method=DriftCompensation(CompensationConfig(shared=SharedHeadConfig(**{name: off}))))
        gains.append(
            head.score_tasks(head.build_repaired_head(tracker)).mean()
            - head.score_tasks(head.build_repaired_head(without)).mean()
        )
    assert np.mean(gains) > least


def test_only_trust_leaves_a_head_alone_that_still_works():
    run = sequence(lambda x, phase: x + 0.01 * phase * np.roll(x, 1, axis=1))
    trusting, wary = (
        repaired(run, 0, config)[1]["t0"].weight
        for config in (CompensationConfig(), CompensationConfig(max_reuse_error=0))
    )
    np.testing.assert_array_equal(trusting, run["t0/weight"])
    assert np.abs(wary - run["t0/weight"]).max() > 0.01


def test_only_a_sharp_kernel_always_stores_an_example_of_every_cluster():
    """The mean direction of opposite clusters is matched as well by taking the same two again and again."""
    rng, clusters = np.random.default_rng(0), np.arange(400) % 8
    draws = np.vstack([np.eye(4), -np.eye(4)])[clusters] + 0.05 * rng.normal(size=(4, 400, 4))
    sharp, flat = (
        min(len(set(clusters[select_exemplars(features, 0 * clusters, 8, **option)])) for features in draws)
        for option in ({}, {"sharpness": 1e-3})
    )
    assert flat < sharp == 8
