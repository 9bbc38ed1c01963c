"""What `simulate` measures, how it sweeps, and what it refuses."""

import doctest
import importlib
import re
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from scipy.special import erf

from pentimento.common.errors import InputError
from pentimento.common.report.kinds import figures
from pentimento.common.results import load_result, save_result
from pentimento.theory.engines import ode
from pentimento.theory.experiment import Experiment
from pentimento.theory.initialisation import draw_student
from pentimento.theory.report.simulation_tables import build_run_records, build_summary_table
from pentimento.theory.simulate import simulate

BRISK = Experiment(dim=50, lr=0.5, init_variance=0.3, time=10, points=6)


def test_docstring_example():
    outcome = doctest.testmod(importlib.import_module("pentimento.theory.simulate"))
    assert (outcome.failed, outcome.attempted) == (0, 2)


@pytest.mark.parametrize("engine", ["ode", "sgd", "weights"])
def test_measures_of_a_given_start_against_a_test_set(engine):
    rng, dim = np.random.default_rng(0), 9
    shapes = {"student": (3, dim), "heads": (2, 3), "teachers": (2, 2, dim), "teacher_heads": (2, 2)}
    start = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    found = simulate(Experiment(steps=1), engine=engine, start=start).isel(time=0, similarity=0, seed=0)
    W, (first, second) = start["student"], start["teachers"]
    pairs = (W, W), (W, first), (W, second), (first, first), (second, second), (first, second)
    for name, (left, right) in zip("QRUTSV", pairs, strict=True):
        np.testing.assert_allclose(found[name], left @ right.T / dim, atol=1e-13)

    x = rng.standard_normal((200_000, dim)) / np.sqrt(2 * dim)
    hidden = erf(x @ W.T)
    for task, head in enumerate(start["heads"]):
        y = erf(x @ start["teachers"][task].T) @ start["teacher_heads"][task]
        best = np.linalg.lstsq(hidden, y)[0]
        heads = np.array([head, best, *(head * (1 - np.eye(3)))])
        error, best_error, *masked = 0.5 * np.mean((hidden @ heads.T - y[:, None]) ** 2, axis=0)
        np.testing.assert_allclose(found.error[task], error, rtol=0.01)
        np.testing.assert_allclose(found.best_error[task], best_error, rtol=0.01)
        np.testing.assert_allclose(found.importance[task], masked - error, rtol=0.02, atol=0.003)


def test_a_drawn_student_has_the_overlaps_of_gaussian_weights():
    experiment = Experiment(dim=6, init_variance=2)
    students = np.array([draw_student(experiment, seed, 0, np.eye(2), False) for seed in range(6000)])
    Q = students @ students.mT
    np.testing.assert_allclose(Q.mean(0), 2 * np.eye(2), atol=0.05)
    np.testing.assert_allclose(Q.var(0), 4 / 6 * (1 + np.eye(2)), rtol=0.1)
    np.testing.assert_allclose(students[..., :2].var(0), 2 / 6, rtol=0.07)


def test_an_unequal_start():
    start = simulate(BRISK, sweep={"spare_scale": [1, 0.1]}).isel(time=0).squeeze()
    np.testing.assert_allclose(start.Q[1] / start.Q[0], [[1, 0.1], [0.1, 0.01]])
    np.testing.assert_allclose(start.heads[1] / start.heads[0], [[1, 0.1], [1, 1]])


def test_how_teachers_are_related():
    experiment = replace(BRISK, tasks=3, teacher=3, similarity=0.6, shared_units=1, readout_similarity=-0.4)
    run = simulate(experiment).squeeze()
    np.testing.assert_allclose(run.V, np.diag([1, 0.6, 0.6]), atol=1e-14)
    np.testing.assert_allclose(run.teacher_teacher.sel(task=1, task2=3), np.diag([1, 0.36, 0.36]), atol=1e-14)
    heads = run.teacher_heads.values
    np.testing.assert_allclose(np.sum(heads[1:] * heads[:-1], 1) / np.sum(heads[1:] ** 2, 1), -0.4)
    strays = simulate(Experiment(relation="interpolation", steps=1), seeds=60).V - 0.5
    assert strays.std() == pytest.approx(np.sqrt(1.25 / 1000), rel=0.3)


def test_heads_and_frozen_units():
    def run(**changes):
        return simulate(replace(BRISK, **changes)).squeeze("seed").squeeze("similarity")

    plain = run()
    switch = int(np.searchsorted(plain.step, 500))
    assert (plain.heads[0, switch:] == plain.heads[0, switch]).all()
    assert (plain.heads[1, : switch + 1] == plain.heads[1, 0]).all()
    assert (run(heads="fixed").heads == 1).all()
    np.testing.assert_array_equal(*run(heads="shared").heads)
    np.testing.assert_array_equal(*run(copy_head=True, head_lr=0).heads[:, -1])
    guarded = run(frozen=(0, 1), freeze="important")
    assert abs(guarded.specialised_movement).max() < 1e-12 < abs(guarded.spare_movement[-1])
    assert np.ptp(run(frozen=1).R.values[:, 0]) < 1e-12
    assert run(reinitialise=True, init_variance=1e-4, time=(200, 0.02)).Q[-1].max() < 1e-3


def test_forgetting_and_transfer_at_horizons():
    run = simulate(replace(BRISK, horizons=(7, 123), tasks=3)).squeeze()
    error = run.error.swap_dims(time="step")
    for task, end in ((1, 500), (2, 1000)):
        for horizon in (7, 123):
            change = error.sel(step=end + horizon) - error.sel(step=end)
            assert run.horizon_forgetting.sel(task=task, horizon=horizon) == change.sel(task=task)
            assert run.horizon_transfer.sel(task=task + 1, horizon=horizon) == -change.sel(task=task + 1)
    assert not run.horizon_forgetting.sel(task=3).any()


def test_moving_a_linear_student_within_its_span_is_pure_misalignment():
    teacher = np.sqrt(4) * np.eye(4)[:1]
    start = {"teachers": np.stack([teacher, -teacher]), "student": np.vstack([teacher, 0 * teacher])}
    experiment = Experiment(activation="linear", lr=1e-4, head_lr=0, time=3000)
    end = simulate(experiment, start=start | {"heads": np.eye(2)[[0, 0]]}).sel(task=1).isel(time=-1).squeeze()
    assert end.forgetting == pytest.approx(0.5 * (2 - 2 * np.exp(-0.3)) ** 2, rel=0.01)
    assert 0 <= end.true_loss < 0.01 * end.misalignment


@pytest.mark.parametrize("activation", ["erf", "relu", "linear"])
def test_the_cost_of_reuse_for_a_perfect_specialist(activation):
    V = np.array([0, 0.5, 1])
    experiment = Experiment(student=1, activation=activation, lr=0.5, time=(5000, 1), heads="separate")
    result = simulate(replace(experiment, head_variance=1), sweep={"similarity": V}, seeds=[0, 1, 2, 3])
    learned = result.error.sel(task=1).swap_dims(time="step").sel(step=5_000_000).max("similarity") < 1e-9
    cost = result.reuse_cost.sel(seed=learned.seed[learned.values])
    expected = {
        "erf": 1 / 3 - 2 / np.pi * np.arcsin(V / 2),
        "relu": 0.5 - (np.sqrt(1 - V**2) + V * (np.pi - np.arccos(V))) / (2 * np.pi),
        "linear": 1 - V,
    }[activation]
    assert cost.size
    np.testing.assert_allclose(cost - expected[:, None], 0, atol=1e-4)


@pytest.mark.parametrize("engine", ["ode", "sgd", "weights"])
def test_a_threshold_ends_a_task_when_it_is_first_met(engine):
    experiment = replace(BRISK, time=100, threshold=(0.01, 0), points=4)
    result = simulate(experiment, engine=engine, seeds=2).squeeze("similarity")
    for seed in (0, 1):
        switch, end = result.end_step.sel(seed=seed).values
        dense = simulate(replace(experiment, threshold=None, points=2000), engine=engine, seeds=[seed])
        checks = dense.error.sel(task=1).squeeze().swap_dims(time="step").sel(step=np.arange(5, 5000, 5))
        assert (switch, end) == (checks.step[checks <= 0.01][0], switch + 5000)


def test_a_shared_first_phase_is_solved_once(monkeypatch):
    solved, train = [], ode.train
    monkeypatch.setattr(ode, "train", lambda phases: solved.append(len(phases)) or train(phases))
    result = simulate(BRISK, sweep={"ewc": [0, 1], "similarity": [0, 0.5, 1]})
    assert solved == [1, 6]
    xr.testing.assert_equal(result.error.sel(ewc=1, similarity=[0.5], drop=True), simulate(replace(BRISK, ewc=1)).error)


def test_results_do_not_depend_on_workers_or_on_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr("pentimento.theory.cells._CELL_SECONDS", 0)
    options = {"engine": "sgd", "seeds": 22, "sweep": {"similarity": [0, 0.5, 1]}}
    one = simulate(BRISK, workers=1, **options)
    xr.testing.assert_identical(one, simulate(BRISK, workers=2, store=tmp_path, **options))
    assert len(list(tmp_path.iterdir())) == 3
    xr.testing.assert_identical(one, simulate(BRISK, workers=1, store=tmp_path, **options))


@pytest.mark.parametrize(
    "sweep",
    [
        {"student": [1, 3], "teacher": [1, 2]},
        {"tasks": [1, 3], "points": [2, 5]},
        {"time": [1, 2], "heads": ["shared", "fixed"]},
        {"replay_period": [None, 2], "noise": [0, (0.1, 0.2)]},
        {"reinitialise": [False, True], "teacher_activation": [None, "erf"]},
    ],
    ids=str,
)
def test_any_setting_can_be_swept_and_saved(sweep, tmp_path):
    result = simulate(BRISK, sweep=sweep)
    assert all(np.isfinite(values).all() for values in result.data_vars.values())
    for corner in (0, -1):
        alone = simulate(replace(BRISK, **{name: values[corner] for name, values in sweep.items()})).error
        np.testing.assert_array_equal(result.error[corner, corner, ..., : alone.sizes["task"], -1], alone[..., -1])
    save_result(result, tmp_path / "result.nc")
    xr.testing.assert_equal(load_result(tmp_path / "result.nc"), result)
    assert len(build_summary_table(result)) == len(build_run_records(result)) == 4


def test_a_report_of_runs_with_different_shapes():
    result = simulate(BRISK, sweep={"tasks": [1, 3], "similarity": [1, 0]})
    assert [len(run["error"]) for run in build_run_records(result)] == [1, 1, 3, 3]
    assert {"hump", "errors-2", "overlaps-2", "units-2"} <= set(figures(result))


def test_random_experiments_keep_their_invariants():
    rng = np.random.default_rng(0)
    choices = {
        "activation": ["erf", "relu", "linear"],
        "student": [1, 2, 4],
        "teacher": [1, 2],
        "tasks": [1, 2, 3],
        "similarity": [-1, 0, 0.9, 1],
        "init_variance": [0, 1e-6, 1],
        "heads": ["separate", "shared", "fixed"],
        "ewc": [0, 1e6],
        "replay_period": [None, 1],
        "reinitialise": [False, True],
    }
    for engine in ["ode", "sgd", "weights"] * 15:
        changes = {name: values[rng.integers(len(values))] for name, values in choices.items()}
        result = simulate(replace(BRISK, lr=0.1, dim=20, **changes), engine=engine)
        assert all(np.isfinite(values).all() for values in result.data_vars.values()), changes
        assert ((result.best_error >= 0) & (result.best_error <= result.error)).all(), changes
        assert np.linalg.eigvalsh(result.Q - result.R.values @ result.R.values.mT).min() > -1e-7, changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"similarity": 1.2}, "similarity must lie in [-1, 1], not 1.2"),
        ({"similarity": [0, 1]}, "put them in the sweep"),
        ({"lr": float("nan")}, "lr must lie in"),
        ({"lr": "0.1"}, "lr must be a number"),
        ({"student": 2.5}, "whole number"),
        ({"dim": 3}, "dim is 3, smaller than the 4 units"),
        ({"dim": 5, "ewc": 1}, "as many anchors"),
        ({"activation": "tanh"}, "erf, relu, linear"),
        ({"copy_head": "no"}, "true, false"),
        ({"time": 1, "steps": 1}, "not both"),
        ({"time": 1e-9}, "Each task needs at least 1 step"),
        ({"noise": (1, 2, 3)}, "3 values for 2 tasks"),
        ({"frozen": 3}, "the student has 2"),
        ({"readout_similarity": 0.5}, "1 or -1"),
        ({"steps": 10, "horizons": [11]}, "beyond a task"),
        ({"replay_duration": 2}, "needs a replay_period"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Experiment(**changes)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"si": 1}, {}, "ode engine cannot run synaptic intelligence.*weights engine can"),
        ({"input_noise": (0, 1)}, {"engine": "sgd"}, "weights engine can"),
        ({"labels": "sign"}, {"engine": "sgd"}, "weights engine can"),
        ({"teacher_activation": "relu"}, {}, "sgd engine can"),
        ({"student": 200}, {}, "sgd engine can"),
        ({"dim": 10**9}, {"engine": "weights"}, "sgd engine can"),
        ({"labels": "sign", "ewc": 1, "fisher": "empirical"}, {"engine": "weights"}, "set fisher_samples"),
        ({"points": 10**6}, {"seeds": 1000}, "Lower points"),
        ({}, {"engine": "euler"}, "ode, sgd, weights"),
        ({}, {"sweep": {"similarty": [0]}}, "Did you mean 'similarity'"),
        ({}, {"sweep": {"lr": 0.1}}, "needs a list"),
        ({}, {"sweep": {"lr": [1, 1.0]}}, "twice"),
        ({}, {"seeds": [-1]}, "A seed must lie"),
        ({}, {"start": {"format_version": 1}}, "is empty"),
        ({}, {"start": {"teachers": np.ones((2, 9))}}, r"needs \(tasks, teacher, dim\)"),
        ({}, {"start": {"teachers": np.full((2, 1, 9), np.nan)}}, "finite"),
        ({}, {"start": {"teachers": np.ones((2, 1, 9)), "student": np.ones((2, 8))}}, "dim = 9.*8"),
        ({}, {"start": {"teachers": np.ones((2, 1, 9)), "format_version": 2}}, "format_version 2"),
        ({"similarity": 0.2}, {"start": {"teachers": np.ones((2, 1, 9))}}, "fixes similarity at 1"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(InputError, match=message):
        simulate(Experiment(**changes), **options)


@pytest.mark.parametrize("engine", ["ode", "sgd", "weights"])
@pytest.mark.parametrize("changes", [{"activation": "linear"}, {"activation": "relu", "heads": "fixed"}])
def test_divergence_is_a_message(engine, changes):
    with pytest.raises(InputError, match=r"diverged in task 1 .*lr 30"):
        simulate(replace(BRISK, lr=30, head_lr=0, head_variance=1, **changes), engine=engine)
