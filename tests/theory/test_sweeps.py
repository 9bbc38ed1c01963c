"""What sweeps need: diverged runs, partial starts, and orders of tasks."""

import itertools
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pentimento import Experiment, InputError, load_result, simulate, tables
from pentimento.common.results import get_settings
from pentimento.theory.engines import ode

BRISK = Experiment(lr=0.5, init_variance=0.3, time=4, points=2, dim=60)
ENGINES = ["ode", "sgd", "weights"]
MATRIX = [[1, 0.9, 0.1], [0.9, 1, 0.3], [0.1, 0.3, 1]]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_diverged_run_is_marked_and_spoils_no_other(engine):
    stable = replace(BRISK, activation="linear", heads="fixed", lr=0.2, tasks=3, ewc=0.1, horizons=(5,))
    result = simulate(stable, engine=engine, sweep={"schedule": [None, [(5, 30)]]}, seeds=3, mark_diverged=True)
    assert result.diverged.values.ravel().tolist() == [False] * 3 + [True] * 3
    np.testing.assert_array_equal(result.error[0], simulate(stable, engine=engine, seeds=3).error)
    first = (result.step <= result.end_step[0]).values
    np.testing.assert_array_equal(result.error[1][..., first], result.error[0][..., first])
    assert result.error[1][..., ~first].isnull().all()
    assert result.horizon_forgetting[1].isnull().all()


def test_a_phase_diagram_from_the_command(cli, tmp_path):
    options = ["--set", "activation=linear", "--set", "heads=fixed", "--time", 30, "--lr", "0.1,30"]
    assert "--mark-diverged" in cli("simulate", *options).err
    runs = cli("simulate", *options, "--similarity", "0,1", "--mark-diverged", "--out", tmp_path, "--json").json["runs"]
    assert [(run["diverged"], run["error"][0][-1] is None) for run in runs] == [(False, False)] * 2 + [(True, True)] * 2
    assert load_result(tmp_path / "result.nc").diverged.sum() == 2
    assert "2 diverged" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("lr", [30, 1e3, 1e6])
@pytest.mark.parametrize("changes", [{}, {"heads": "fixed"}, {"activation": "relu"}], ids=str)
def test_an_absurd_rate_takes_few_steps_of_the_solver(lr, changes, monkeypatch):
    calls, derivative = itertools.count(), ode.compute_derivative
    monkeypatch.setattr(ode, "compute_derivative", lambda *arguments: (next(calls), derivative(*arguments))[1])
    simulate(Experiment(lr=lr, **changes), mark_diverged=True)
    assert next(calls) < 100_000


@pytest.mark.parametrize("engine", ENGINES)
def test_a_start_from_order_parameters(engine):
    start = {"Q": [[1, 0.2], [0.2, 0.5]], "R": [[0.8], [-0.1]], "heads": [[1, 2], [3, 4]]}
    first = simulate(BRISK, engine=engine, start=start, sweep={"similarity": [0, 0.5, 1]}).isel(time=0, seed=0)
    for name, given in start.items():
        np.testing.assert_allclose(first[name], [given] * 3, atol=1e-12)
    np.testing.assert_allclose(first.U, first.R * first.similarity, atol=1e-12)
    both = simulate(BRISK, engine=engine, start=start | {"U": [[0.3], [0.2]]})
    np.testing.assert_allclose(both.U.isel(time=0).squeeze(), [0.3, 0.2])
    with pytest.raises(InputError, match="No student can have the start's overlaps"):
        simulate(replace(BRISK, similarity=1), engine=engine, start=start | {"U": [[0.3], [0.2]]})


def test_order_parameters_continue_a_run():
    one = replace(BRISK, tasks=1, student=3, teacher=2)
    end = simulate(one).isel(time=-1, seed=0, similarity=0)
    resumed = simulate(one, start={name: end[name].values for name in ("Q", "student_teacher", "heads")})
    np.testing.assert_allclose(resumed.Q[..., -1, :, :], simulate(replace(one, time=8)).Q[..., -1, :, :], atol=1e-6)


def test_a_student_alone_while_similarity_is_swept(cli, tmp_path):
    student = np.random.default_rng(0).normal(size=(3, 40))
    runs = [
        simulate(Experiment(time=1), engine=name, start={"student": student}, sweep={"similarity": [0, 0.7]})
        for name in ENGINES
    ]
    for run in runs:
        np.testing.assert_allclose(run.Q[:, 0, 0], [student @ student.T / 40] * 2)
        np.testing.assert_allclose(run.V.values.ravel(), [0, 0.7], atol=1e-12)
        xr.testing.assert_allclose(run.student_teacher.isel(time=0), runs[0].student_teacher.isel(time=0), atol=1e-12)
    np.savez(tmp_path / "start.npz", student=student)
    assert len(cli("simulate", "--time", 1, "--start", tmp_path / "start.npz", "--json").json["runs"]) == 11


@pytest.mark.parametrize("matrix", [MATRIX, np.ones((3, 3))])
def test_teachers_have_the_similarities_in_the_order_asked(matrix):
    result = simulate(replace(BRISK, tasks=3, teacher=2, similarities=matrix, order=(3, 1, 2)))
    expected = np.multiply.outer(np.array(matrix)[np.ix_([2, 0, 1], [2, 0, 1])], np.eye(2))
    np.testing.assert_allclose(result.teacher_teacher.squeeze(), expected, atol=1e-7)


def test_orders_are_ranked(cli):
    options = ["--set", f"similarities={MATRIX}", "--lr", 1, "--time", 30]
    ranked = cli("simulate", *options, "--json").json["orders"]
    errors = {}
    for order in itertools.permutations(range(3)):
        alone = Experiment(tasks=3, lr=1, time=30, similarities=np.array(MATRIX)[np.ix_(order, order)])
        errors[str([task + 1 for task in order])] = simulate(alone).error.isel(time=-1).mean().item()
    np.testing.assert_allclose([row["error"] for row in ranked], sorted(errors.values()), rtol=0.05)
    assert f"The best order is {min(errors, key=errors.get)}" in cli("simulate", *options).out
    every = {"order": itertools.permutations((1, 2, 3))}
    in_python = tables(simulate(Experiment(tasks=3, lr=1, time=30, similarities=MATRIX), sweep=every))
    assert in_python["orders"].to_dict("records") == ranked


def test_a_single_task_has_no_forgetting_columns(cli, tmp_path):
    printed = cli("simulate", "--set", "tasks=1", "--time", 5, "--out", tmp_path).out
    shown = (
        printed
        + " ".join(pd.read_csv(tmp_path / "result.csv"))
        + (tmp_path / "report.html").read_text(encoding="utf-8")
    )
    assert "error" in printed
    assert not any(word in shown.lower() for word in ("forgetting", "forgotten", "misalignment"))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"similarities": MATRIX}, {}, "must be 2 by 2"),
        ({"similarities": [[1, 0.2], [0.3, 1]]}, {}, "symmetric"),
        ({"tasks": 3, "similarities": [[1, 1, 0], [1, 1, 1], [0, 1, 1]]}, {}, "No teachers can have"),
        ({"tasks": 3, "similarities": MATRIX}, {"sweep": {"similarity": [0, 1]}}, "not both"),
        ({"order": (1, 1)}, {}, "each of the numbers 1 to 2 once"),
        ({"tasks": 3, "input_similarity": 0.5}, {}, "a multiple of 3"),
        ({"input_variances": [[1, 2], [1]]}, {}, "2 rows of equal length"),
        ({"input_similarity": 0.5}, {"engine": "sgd"}, "The ode and weights engines can"),
        ({"schedule": [(2, 1), (1, 1)]}, {}, "must increase"),
        ({"schedule": [{"begin": 0}]}, {}, "must have a start"),
        ({"schedule": [(0, 1, (1,))]}, {}, "each of the 2 tasks"),
        ({"schedule": [(0, 1, (0, 0))]}, {}, "some task a share"),
        ({"schedule": [(1.5e6, 1)]}, {}, "the run ends at 3000"),
        ({"schedule": [(0, 1)], "threshold": 0.1}, {}, "has fixed start times"),
        ({}, {"start": {"Q": np.eye(2)}}, "'Q' together with one of: 'R'"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(InputError, match=message):
        simulate(Experiment(**changes), **options)


def test_cells_that_the_ziggurat_drew_are_kept_and_the_missing_ones_are_made(tmp_path, monkeypatch):
    """The release 6ce9a07 stored this sweep with `sampler="ziggurat"`, in cells of eight runs and of two."""
    with tarfile.open(Path(__file__).parents[1] / "stored/cells-ziggurat-6ce9a07.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr("pentimento.theory.cells._CELL_SECONDS", 0)

    def run(store):
        return simulate(Experiment(dim=100, steps=3000, points=4), engine="sgd", seeds=10, workers=1, store=store)

    stored = run(tmp_path)
    assert stored.Q[0, [0, 9], -1, 0, 0].values.tolist() == [0.029727481160807687, 0.0024296302063809604]
    assert get_settings(stored)["sampler"] == "ziggurat"

    (tmp_path / "run_cell-183a003713c88aadb1e9035d.nc").write_bytes(b"damaged")
    resumed = run(tmp_path)
    xr.testing.assert_equal(resumed.isel(seed=slice(8)), stored.isel(seed=slice(8)))
    xr.testing.assert_equal(resumed.isel(seed=[8, 9]), run(None).isel(seed=[8, 9]))
    assert get_settings(resumed)["sampler"] == "box-muller and ziggurat"
    xr.testing.assert_identical(run(tmp_path), resumed)


@pytest.mark.parametrize("sampler", ["box-muller", "ziggurat"])
def test_a_file_that_names_a_sampler_opens(cli, tmp_path, caplog, sampler):
    options = ["--engine", "sgd", "--steps", 10, "--similarity", 0.5, "--json"]
    (tmp_path / "run.toml").write_text(f'sampler = "{sampler}"')
    assert cli("simulate", tmp_path / "run.toml", *options).json == cli("simulate", *options).json
    assert ("sampler is ignored" in caplog.text) == (sampler == "ziggurat")
    assert "there is no setting 'sampler'" in cli("simulate", "--set", f"sampler={sampler}").err
