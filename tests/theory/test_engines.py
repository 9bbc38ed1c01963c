"""The engines against autograd, against exact solutions, and against each other."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from numba import njit
from scipy import special, stats

from pentimento.theory.engines.phase import select_task
from pentimento.theory.engines.scalar_random import draw_bits
from pentimento.theory.engines.simd_random import fill_draws
from pentimento.theory.engines.weights import sgd_step
from pentimento.theory.experiment import Experiment
from pentimento.theory.integrals import ACTIVATIONS
from pentimento.theory.simulate import simulate

BRISK = Experiment(lr=0.5, init_variance=0.3, time=4, points=2)


def state(result):
    """Every order parameter and head at the end, as (seed, number)."""
    end = result.isel(time=-1, similarity=0)
    parts = [end[name].values.reshape(end.sizes["seed"], -1) for name in ("Q", "student_teacher", "heads")]
    return np.hstack(parts)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("batch", [1, 3])
def test_one_weights_step_against_autograd(activation, batch):
    torch = pytest.importorskip("torch")
    rng, dim, rate, head_rate = np.random.default_rng(0), 7, np.array([0.3, 0.0, 0.3]), 0.8
    weights, anchor, head = rng.normal(size=(3, dim)), rng.normal(size=(3, dim)), rng.normal(size=3)
    inputs, labels, fisher = rng.normal(size=(batch, dim)), rng.normal(size=batch), rng.random((3, dim))

    W, h = torch.tensor(weights, requires_grad=True), torch.tensor(head, requires_grad=True)
    g = {"erf": lambda z: torch.erf(z / 2**0.5), "relu": torch.relu, "linear": lambda z: z}[activation]
    (0.5 * (g(torch.tensor(inputs) @ W.T / dim**0.5) @ h - torch.tensor(labels)) ** 2).mean().backward()

    student, new_head, path = weights / dim**0.5, head.copy(), np.zeros((3, dim))
    kept, kind = 1 / (1 + rate[:, None] * fisher), ACTIVATIONS.index(activation)
    sgd_step(student, new_head, inputs, labels, kind, rate, head_rate, anchor / dim**0.5, kept, path)
    moved = student * dim**0.5
    # A proximal step takes the penalty's gradient at the new point.
    np.testing.assert_allclose(moved, weights - rate[:, None] * (W.grad.numpy() + fisher * (moved - anchor)))
    np.testing.assert_allclose(new_head, head - head_rate / dim * h.grad.numpy())
    np.testing.assert_allclose(path, -W.grad.numpy() * (moved - weights), atol=1e-14)


def smallest_p(first, second):
    varying = np.ptp(first, axis=0) > 1e-9
    return stats.ks_2samp(first[:, varying], second[:, varying], method="asymp").pvalue.min()


def small_runs(engine, seeds, **changes):
    """Many runs from one start at small D, so that only the examples differ."""
    dim, rng = changes.pop("dim"), np.random.default_rng(0)
    start = {"teachers": rng.normal(size=(2, 1, dim)), "student": rng.normal(size=(2, dim))}
    experiment = Experiment(**{"lr": 1.0, "steps": 12, "points": 1} | changes)
    start["heads"] = np.array([[0.8, -0.5], [0.6, 0.9]])
    return state(simulate(experiment, engine=engine, seeds=seeds, start=start, workers=1))


@pytest.mark.parametrize(
    "changes",
    [
        {"dim": 4},
        {"dim": 8, "ewc": 2.0, "noise": 0.3, "replay_period": 2, "teacher_activation": ("relu", "linear")},
        {"dim": 7, "activation": "relu", "lr": 0.4, "l2": 1.0, "cycles": 2},
    ],
    ids=["no dimension to spare", "ewc, noise and replay", "relu with merged anchors"],
)
def test_sgd_and_weights_have_one_distribution_at_small_dim(changes):
    weights = small_runs("weights", range(300), **changes)
    assert smallest_p(small_runs("sgd", range(300, 600), **changes), weights) > 1e-3


def test_that_comparison_can_tell_a_small_difference():
    assert smallest_p(small_runs("sgd", 200, dim=4), small_runs("sgd", 200, dim=4, lr=1.5)) < 1e-3


def gap_to_ode(engine, experiment, seeds):
    runs = [state(simulate(experiment, engine=name, seeds=seeds, workers=1)) for name in (engine, "ode")]
    return np.sqrt(np.mean((runs[0] - runs[1]) ** 2))


@pytest.mark.parametrize(("engine", "dims"), [("sgd", [100, 1000, 10_000]), ("weights", [32, 128, 512])])
@pytest.mark.parametrize(
    "changes",
    [{}, {"ewc": 3.0}, {"replay_period": 2}],
    ids=["plain", "ewc", "replay"],
)
def test_simulations_converge_on_the_ode_as_root_dim(engine, dims, changes):
    gaps = [gap_to_ode(engine, replace(BRISK, dim=dim, **changes), 24) for dim in dims]
    assert np.polyfit(np.log(dims), np.log(gaps), 1)[0] == pytest.approx(-0.5, abs=0.12)


SETTINGS = [
    {"activation": "relu", "student": 3, "teacher": 2, "noise": 0.5},
    {"activation": "relu", "similarity": 1, "ewc": 5.0, "fisher": "empirical"},
    {"activation": "linear", "lr": 0.2, "noise": (0.5, 0), "head_lr": 0.05},
    {"student": 4, "teacher": 2, "relation": "interpolation", "readout_similarity": 0.3, "shared_units": 1},
    {"tasks": 3, "replay_period": 3, "replay_duration": 2, "time": (2, 3, 4)},
    {"tasks": 3, "l2": 0.5, "node": 1.0, "cycles": 2, "time": 2},
    {"ewc": 30.0, "fisher": "empirical"},
    {"heads": "shared", "replay_period": 1},
    {"heads": "fixed", "frozen": (0, 1), "freeze": "important", "teacher_head": "signs"},
    {"copy_head": True, "similarity": -0.7},
    {"reinitialise": True, "ewc": 1.0},
    {"weight_decay": 0.3, "l2": 1.0},
    {"tasks": 3, "similarities": [[1, 0.8, -0.2], [0.8, 1, 0.1], [-0.2, 0.1, 1]], "order": (3, 1, 2), "time": 2},
    {"schedule": [(1, 1.0, (2, 1)), (3, 0.1, None), (5.5, None, (0.7, 0.3))], "ewc": 0.5},
]


@pytest.mark.parametrize("changes", SETTINGS, ids=str)
def test_every_setting_agrees_across_engines(changes):
    assert gap_to_ode("sgd", replace(BRISK, dim=100_000, **changes), 1) < 0.004
    assert gap_to_ode("weights", replace(BRISK, dim=1500, **changes), 1) < 0.03


@pytest.mark.parametrize(
    "changes",
    [
        {"batch_size": 3, "noise": 2.0},
        {"weight_decay": 0.3},
        {"input_similarity": 0.1, "replay_period": 2},
        {"input_similarity": 0, "reinitialise": True, "l2": 0.5},
        {"input_variances": [[3, 1, 0], [0.2, 0.2, 2]], "ewc": 9.0, "fisher": "empirical", "noise": 0.3},
        {"input_variances": [[0.3], [2]], "activation": "relu", "weight_decay": 0.1},
    ],
    ids=str,
)
def test_the_ode_follows_weights_and_the_setting_matters(changes):
    experiment = replace(BRISK, dim=1500, **changes)
    without = replace(experiment, **{(name := next(iter(changes))): getattr(Experiment, name)})
    runs = [
        simulate(each, engine=name, seeds=3, workers=1) for each, name in ((experiment, "weights"), (experiment, "ode"))
    ]
    gap = np.abs((state(runs[0]) - state(runs[1])).mean(0)).max()
    assert gap < 0.03
    assert gap < np.abs((state(runs[0]) - state(simulate(without, seeds=3))).mean(0)).max() / 2
    np.testing.assert_allclose(runs[0].error.mean("seed"), runs[1].error.mean("seed"), rtol=0.1, atol=0.003)


def test_errors_under_other_input_variances_against_a_test_set():
    rng, variances = np.random.default_rng(0), np.array([[3, 0.5], [0.1, 1]])
    start = {
        "teachers": rng.normal(size=(2, 1, 10)),
        "student": rng.normal(size=(2, 10)),
        "heads": rng.normal(size=(2, 2)),
    }
    errors = simulate(Experiment(input_variances=variances, steps=1), start=start).error.isel(time=0).values.ravel()
    for task, error in enumerate(errors):
        x = rng.normal(size=(200_000, 10)) * np.sqrt(variances[task].repeat(5) / 20)
        delta = special.erf(x @ start["student"].T) @ start["heads"][task] - special.erf(x @ start["teachers"][task, 0])
        assert error == pytest.approx(np.mean(delta**2) / 2, rel=0.01)


@pytest.mark.parametrize("engine", ["ode", "weights"])
def test_tasks_that_share_no_inputs_do_not_interfere(engine):
    result = simulate(replace(BRISK, dim=100, time=20), engine=engine, sweep={"input_similarity": [0, 1]})
    apart, together = abs(result.forgetting.sel(task=1).isel(time=-1)).values.ravel()
    assert apart < 1e-9 < 1e-3 < together
    np.testing.assert_allclose(result.V, 0.5)


def test_a_mix_is_dealt_out_evenly():
    with np.errstate(over="ignore"):
        tasks = np.array([select_task(now, 3, 1, 1, np.array([0.7, 0, 0.3])) for now in range(5000)])
    assert not (tasks == 1).any()
    assert np.abs(np.cumsum(tasks == 2) - 0.3 * np.arange(1, 5001)).max() < 5


@pytest.mark.parametrize("engine", ["ode", "sgd", "weights"])
def test_a_schedule_that_restates_the_settings_changes_nothing(engine):
    plain = replace(BRISK, dim=50, student=1, points=6)
    restated = replace(plain, lr=9, schedule=[{"start": 0, "lr": 0.5}, (1.3, 0.5, (1, 0)), (4, 0.5), (6, 0.5, (0, 2))])
    np.testing.assert_allclose(*(simulate(each, engine=engine).error for each in (plain, restated)), rtol=1e-6)


def test_a_constant_mix_is_a_replay_period():
    period, mix = replace(BRISK, replay_period=3), replace(BRISK, schedule=[(4, None, (1, 3))])
    np.testing.assert_allclose(state(simulate(period)), state(simulate(mix)), atol=1e-7)


@njit
def fill(draws, streams, dim, width):
    fill_draws(draws, len(draws), streams, dim, True, width)


def drawn(steps, dim, width, size=3):
    streams, draws = (
        np.arange(width, dtype=np.uint64)[None] * np.uint64(2**58 + 12345),
        np.empty((steps, size + 4, width)),
    )
    fill(draws, streams, dim, (0,) * width)
    return draws


def test_the_lanes_normals_are_box_and_mullers():
    words, stream = [], np.uint64(0)
    with np.errstate(over="ignore"):
        for _ in range(1000):
            word, stream = draw_bits(stream)
            words.append(word)
    lower, upper = np.array(words).view(np.uint32).reshape(-1, 2).T
    radius = np.sqrt(-2 * np.log(((upper >> 1) + 0.5) / 2**31)) * np.where(upper & 1, -1, 1)
    expected = radius * np.exp(1j * np.pi * lower.view(np.int32) / 2**32)
    np.testing.assert_allclose(drawn(1, 10**6, 1, size=2000)[0, :2000, 0], expected.view(float), rtol=0, atol=2e-6)


@pytest.mark.parametrize("dim", [3, 4, 5, 9, 1000, 10**9])
def test_the_lanes_draws_have_their_distributions_alone_or_together(dim):
    draws = drawn(10_000, dim, 16)
    np.testing.assert_array_equal(draws[:, :5, 0], drawn(10_000, dim, 1)[:, :5, 0])
    values = draws[:, :5].swapaxes(1, 2).reshape(-1, 5)
    normals, squares = values[:, [0, 1, 2, 4]], values[:, 3]
    assert stats.kstest(normals.ravel(), "norm").pvalue > 1e-3
    if dim == 3:
        assert not squares.any()
    else:
        assert stats.kstest(squares, stats.chi2(dim - 3).cdf).pvalue > 1e-3
        assert np.abs(np.corrcoef(np.c_[normals, normals**2, squares].T) - np.eye(9)).max() < 0.012


def test_long_bursts_of_replay_are_followed_one_by_one():
    bursts = replace(BRISK, dim=100_000, tasks=3, replay_period=150_000, replay_duration=100_000)
    assert gap_to_ode("sgd", bursts, 1) < 0.004
    blended = replace(bursts, replay_period=3, replay_duration=2)
    assert np.abs(state(simulate(bursts)) - state(simulate(blended))).max() > 0.02


def test_replay_schedule():
    assert [select_task(now, 3, 3, 2, ()) for now in range(12)] == [0, 0, 0, 1, 1, 0, 0, 0, 2, 2, 0, 0]


def test_ode_against_the_exact_solution_for_a_linear_unit():
    lr, noise = 0.4, 0.3
    experiment = Experiment(student=1, tasks=1, activation="linear", heads="fixed", lr=lr, noise=noise, time=20)
    error = simulate(experiment).error.squeeze()
    floor = lr * noise**2 / (2 * (2 - lr))
    np.testing.assert_allclose(error, floor + (error[0].item() - floor) * np.exp(-lr * (2 - lr) * error.tau), 1e-6)


@pytest.mark.parametrize("engine", ["ode", "sgd", "weights"])
def test_a_huge_penalty_is_stable_and_equals_freezing(engine):
    held = simulate(replace(BRISK, dim=50, l2=1e12), engine=engine)
    frozen = simulate(replace(BRISK, dim=50, frozen=(0, 2)), engine=engine)
    np.testing.assert_allclose(held.Q, frozen.Q, atol=1e-8)
    assert abs(held.forgetting).max() < 1e-8


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_ode_runs_to_convergence_where_the_overlaps_are_singular(activation):
    experiment = Experiment(activation=activation, lr=0.5, time=3000, student=3, points=4)
    result = simulate(experiment, sweep={"similarity": [0.5, 1]}, workers=1)
    assert result.error.sel(task=2).isel(time=-1).max() < 1e-6


def test_one_seed_gives_the_same_start_in_every_engine():
    experiment = replace(BRISK, dim=30, student=3, teacher=2, relation="interpolation", teacher_head="normal")
    first, *others = (simulate(experiment, engine=name, seeds=2).isel(time=0) for name in ("ode", "sgd", "weights"))
    for other in others:
        for name in ("Q", "student_teacher", "teacher_teacher", "heads", "teacher_heads"):
            xr.testing.assert_allclose(first[name], other[name], atol=1e-13)


def test_a_run_is_the_same_alone_or_in_lanes_and_however_often_it_is_recorded():
    experiment = replace(BRISK, dim=40, ewc=1.0, noise=0.1)
    together = simulate(experiment, engine="sgd", seeds=19, sweep={"similarity": [0.2, 0.5], "lr": [0.5, 1]})
    alone = simulate(replace(experiment, points=9), engine="sgd", seeds=[6])
    np.testing.assert_array_equal(state(together.sel(seed=[6], similarity=[0.5], lr=0.5)), state(alone))


@pytest.mark.parametrize("fisher", ["model", "empirical"])
def test_a_sampled_fisher_tends_to_the_exact_one(fisher):
    experiment = replace(BRISK, dim=300, ewc={"model": 2, "empirical": 20}[fisher], fisher=fisher, noise=0.2)
    exact, sampled, plain = (
        state(simulate(replace(experiment, **changes), engine="weights"))
        for changes in ({}, {"fisher_samples": 10_000}, {"ewc": 0})
    )
    assert np.abs(sampled - exact).max() < 0.05 * np.abs(plain - exact).max()


def test_input_noise_shrinks_a_linear_unit_as_ridge_regression_does():
    experiment = Experiment(dim=200, student=1, tasks=1, activation="linear", heads="fixed", lr=0.05, time=100)
    result = simulate(replace(experiment, input_noise=0.8), engine="weights")
    assert result.R.squeeze()[-20:].mean() == pytest.approx(1 / (1 + 0.8**2), abs=0.015)


def test_sign_labels_teach_a_linear_unit_the_best_linear_fit():
    experiment = Experiment(dim=200, student=1, tasks=1, activation="linear", heads="fixed", lr=0.05, time=150)
    end = simulate(replace(experiment, labels="sign", points=2), engine="weights").isel(time=-1).squeeze()
    assert end.R.item() == pytest.approx(np.sqrt(2 / np.pi), abs=0.03)
    assert end.error.item() == pytest.approx(0.5 * (1 + end.Q - 2 * np.sqrt(2 / np.pi) * end.R).item(), abs=0.005)


@pytest.mark.parametrize("engine", ["sgd", "weights"])
def test_a_linear_unit_learns_the_mean_slope_of_each_kind_of_teacher(engine):
    experiment = Experiment(dim=200, student=1, activation="linear", heads="fixed", lr=0.05, time=150, points=1)
    run = simulate(replace(experiment, teacher_activation=("relu", "erf")), engine=engine).squeeze()
    np.testing.assert_allclose([run.R[1], run.U[2]], [1 / 2, np.pi**-0.5], atol=0.02)
    np.testing.assert_allclose([run.error[0, 1], run.error[1, 2]], [1 / 8, (1 / 3 - 1 / np.pi) / 2], rtol=0.06)


def test_a_finite_training_set_teaches_only_its_span():
    experiment = Experiment(dim=200, student=1, tasks=1, activation="linear", heads="fixed", lr=0.5, time=40)
    end = simulate(replace(experiment, examples=50, init_variance=0), engine="weights", seeds=8).isel(time=-1)
    np.testing.assert_allclose(end.Q.squeeze(), end.R.squeeze(), atol=1e-6)  # The teacher's projection.
    assert end.R.mean() == pytest.approx(50 / 200, abs=0.04)


def test_a_batch_divides_the_noise_floor():
    experiment = Experiment(dim=100, student=1, tasks=1, activation="linear", heads="fixed", noise=1.0, time=400)
    error = simulate(replace(experiment, batch_size=4), engine="weights").error.squeeze()
    assert error[-30:].mean() == pytest.approx(0.1 / 4 / (2 * (2 - 0.1 / 4)), rel=0.1)


def test_synaptic_intelligence_protects_the_first_task():
    result = simulate(replace(BRISK, dim=100, time=60), engine="weights", sweep={"si": [0, 0.01, 100]})
    plain, weak, strong = result.forgetting.sel(task=1).isel(time=-1).values.ravel()
    assert plain > weak > abs(strong)
    assert abs(strong) < 0.05 * plain
