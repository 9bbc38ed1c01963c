"""The best schedule: its gradients, its promises, and how it does in SGD."""

from dataclasses import replace

import numpy as np
import pytest

from pentimento import Experiment, InputError, figures, load_result, optimise, simulate
from pentimento.theory.control.problem import ControlProblem
from pentimento.theory.control.search import make_plan
from pentimento.theory.run import Run

SHORT = Experiment(lr=1.0, time=(100, 40), noise=0.1, init_variance=0.01, dim=20_000, points=1)


def final(experiment, **options):
    return simulate(experiment, **options).error.isel(time=-1).mean("task").squeeze()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tasks": 3, "time": 20, "head_lr": 0.3, "weight_decay": 0.01},
        {"activation": "relu", "lr": 0.3, "ewc": 0.1, "frozen": (0, 1), "batch_size": 2},
        {"heads": "fixed", "input_similarity": 0.3},
    ],
    ids=str,
)
def test_gradients_against_finite_differences_of_the_engine(changes):
    experiment = replace(SHORT, **changes)
    problem = ControlProblem(Run(experiment, 0, {}, full_weights=False), n_pieces=3)
    plan = make_plan(problem, experiment.lr, 0.3)
    plan *= np.random.default_rng(0).uniform(0.5, 1.5, plan.shape)
    error, gradient = problem.compute_gradient(plan)

    def engine(plan):
        return float(final(replace(experiment, schedule=problem.to_schedule(plan))))

    expected = np.zeros_like(plan)
    for place in zip(*np.nonzero(plan), strict=True):
        nudge = np.zeros_like(plan)
        nudge[place] = 1e-3
        expected[place] = (engine(plan + nudge) - engine(plan - nudge)) / 2e-3
    assert error == pytest.approx(engine(plan), rel=1e-4)
    assert (np.abs(gradient - expected).max(0) < 0.02 * np.abs(expected).max(0)).all()


@pytest.fixture(scope="module")
def result():
    return optimise(SHORT, budget=0.2, max_lr=2, pieces=6, sweep={"similarity": [0, 0.6, 1]}, workers=1)


@pytest.mark.parametrize("of", ["examples", "learning"])
def test_the_budget_is_of_the_examples_or_of_the_learning(of):
    found = optimise(Experiment(similarity=0.5), budget=0.05, budget_of=of, max_lr=0.1)
    run = found.squeeze().sel(plan="optimised")
    shares = {"examples": run.mix[:, 0].mean().item(), "learning": np.average(run.mix[:, 0], weights=run.lr)}
    assert [run.replayed.item(), run.replayed_learning.item()] == pytest.approx([*shares.values()], abs=1e-6)
    assert 0.049 < shares[of] <= 0.05 + 1e-9
    assert (shares["learning"] > 0.1) == (of == "examples")


def test_it_keeps_its_limits_and_beats_every_fixed_period(result):
    assert (result.mix.sel(task=1).weighted(result.end - result.start).mean("piece") <= 0.2 + 1e-9).all()
    assert 0 <= result.lr.min() <= result.lr.max() <= 2
    periods = {"replay_period": [None, *range(4, 30), 100, 1000], "similarity": result.similarity.values}
    fixed = final(SHORT, sweep=periods, workers=1).min("replay_period")
    errors = result.final_error.sel(engine="ode").mean("task").squeeze()
    assert (errors.sel(plan="best period") <= fixed * (1 + 1e-5)).all()
    assert (errors.sel(plan="optimised") < 0.8 * errors.sel(plan="best constant")).all()
    assert (errors.sel(plan="best constant") <= errors.sel(plan="best period") * (1 + 1e-5)).all()


def test_the_schedule_does_in_sgd_what_the_ode_promised(result):
    run = result.sel(similarity=0.6, seed=0)
    schedule = zip(run.start.values, run.lr.values, run.mix.values, strict=True)
    found = final(replace(SHORT, similarity=0.6, schedule=schedule), engine="sgd")
    promised = run.final_error.sel(plan="optimised").mean("task")
    assert found == pytest.approx(promised.sel(engine="sgd").item())
    assert found == pytest.approx(promised.sel(engine="ode").item(), rel=0.1)


def test_the_rate_for_a_noisy_linear_unit_falls_as_it_should():
    """With dP/dτ = −(2η − η²) P + η²σ², the best rate at each moment is P/(P + σ²)."""
    experiment = Experiment(student=1, activation="linear", heads="fixed", similarity=1, noise=1, time=(0.001, 20))
    run = optimise(experiment, budget=0, max_lr=1, pieces=20).squeeze()
    P, best = 1.0, []
    for _ in range(20_000):
        best.append(P / (P + 1))
        P -= 1e-3 * P**2 / (P + 1)
    assert run.final_error.sel(plan="optimised", engine="ode").mean() == pytest.approx(P / 2, rel=0.01)
    np.testing.assert_allclose(run.lr, np.reshape(best, (20, -1)).mean(1), rtol=0.15)
    assert not run.mix.sel(task=1).any()


def test_the_command(cli, tmp_path):
    common = ["simulate", "--lr", 1, "--time", 20, "--set", "tasks=3", "--similarity", 0.5]
    (run,) = cli(*common, "--optimise", "--pieces", 2, "--budget", 0.3, "--out", tmp_path, "--json").json["runs"]
    assert run["replayed"]["optimised"] <= 0.3 + 1e-9
    assert set(figures(load_result(tmp_path / "result.nc"))) == {"errors", "schedules"}
    pieces = "".join(f"[[schedule]]\nstart = {p['start']}\nlr = {p['lr']}\nmix = {p['mix']}\n" for p in run["schedule"])
    (tmp_path / "run.toml").write_text(pieces)
    errors = np.array(cli(*common, tmp_path / "run.toml", "--json").json["runs"][0]["error"])
    assert errors[:, -1].mean() == pytest.approx(run["final_error"]["ode"]["optimised"], rel=1e-4)
    printed = cli(*common, "--optimise", "--pieces", 1).out
    assert "compared with the best fixed replay period" in printed
    assert printed.endswith("--optimise --pieces 1 --budget 0.25\n")
    assert "--budget cannot be used without --optimise" in cli(*common, "--budget", 0.1).err


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"tasks": 1}, {}, "a single task"),
        ({"replay_period": 3}, {}, "a replay_period"),
        ({"tasks": 3, "ewc": 1}, {}, "three or more tasks together with a penalty"),
        ({"student": 20}, {}, "more than 200 equations"),
        ({}, {"budget": 5000}, "a share"),
        ({}, {"max_lr": 0.01}, "max_lr must lie in"),
        ({}, {"sweep": {"lr": [1, 2]}}, "Only similarity"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(InputError, match=message):
        optimise(Experiment(**changes), **options)
