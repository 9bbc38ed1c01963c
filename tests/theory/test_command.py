"""`pentimento simulate`, as people and scripts call it."""

import shlex

import numpy as np
import pandas as pd
import pytest
from numba import njit

from pentimento.common.results import get_settings, load_result
from pentimento.theory import moments
from pentimento.theory.experiment import Experiment
from pentimento.theory.simulate import simulate

CONFIG = """\
engine = "sgd"
dim = 1e2
time = [5, 10]
seeds = 2
activation = "relu"  # η is left alone

[sweep]
similarity = [0, 1]
ewc = [0, 2.5]
"""


def test_defaults_show_the_hump(cli):
    runs = cli("simulate", "--json").json["runs"]
    assert [run["similarity"] for run in runs] == [tenths / 10 for tenths in range(11)]
    assert set(runs[0]) == {"similarity", "seed", "step", "error", "best_error"}
    steps = runs[0]["step"]
    assert {0, 1_500_000, 3_000_000} <= set(steps)
    assert steps == sorted(set(steps))
    assert np.shape(runs[0]["best_error"]) == (2, len(steps))
    final = [run["error"][0][-1] for run in runs]
    assert max(final) > 3 * max(final[0], final[-1])


def test_flags_reach_the_experiment(cli):
    flags = "--engine weights --dim 30 --student 3 --teacher 2 --similarity -0.5 --steps 40 --lr 0.7 --seed 5"
    flags += " --ewc 9 --fisher empirical --replay-period 3 --set noise=[0.1,0] --set copy_head=true"
    (run,) = cli("simulate", *flags.split(), "--json").json["runs"]
    sizes = {"dim": 30, "student": 3, "teacher": 2, "similarity": -0.5, "steps": 40, "lr": 0.7}
    experiment = Experiment(**sizes, ewc=9, fisher="empirical", replay_period=3, noise=(0.1, 0), copy_head=True)
    assert run["error"] == simulate(experiment, engine="weights", seeds=[5]).error.squeeze().values.tolist()


def test_a_file_however_it_is_saved_and_flags_that_override_it(cli, tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(CONFIG, encoding="utf-8")
    runs = cli("simulate", path, "--json").json["runs"]
    assert [(run["ewc"], run["similarity"], run["seed"]) for run in runs][:3] == [
        (0, 0, 0),
        (0, 0, 1),
        (0, 1, 0),
    ]
    assert runs[0]["step"][-1] == 1500
    path.write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert cli("simulate", path, "--json").json["runs"] == runs
    (run,) = cli("simulate", path, "--steps", 7, "--seed", 3, "--ewc", 1, "--similarity", 0.2, "--json").json["runs"]
    assert (run["step"][-1], run["seed"], run["similarity"]) == (14, 3, 0.2)


def test_outputs(cli, tmp_path):
    outcome = cli("simulate", "--similarity", "0,0.5,1", "--seeds", 2, "--time", 300, "--out", tmp_path)
    assert "misalignment" in outcome.out
    result, table = load_result(tmp_path / "result.nc"), pd.read_csv(tmp_path / "result.csv")
    assert get_settings(result)["sweep"] == {"similarity": [0, 0.5, 1]}
    np.testing.assert_allclose(table.error, result.error.values.ravel())
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 4


def test_a_start_file(cli, tmp_path):
    teachers = 3 * np.array([[[1, 0, 0, 0, 0, 0, 0, 0, 0]], [[0.6, 0.8, 0, 0, 0, 0, 0, 0, 0]]])
    path = tmp_path / "start.npz"
    np.savez(path, teachers=teachers, teacher_heads=[[1], [1]], student=teachers[:, 0], heads=np.eye(2))
    (run,) = cli("simulate", "--start", path, "--time", 2, "--json").json["runs"]
    assert (run["similarity"], run["step"][-1]) == (0.6, 36)
    assert np.max(run["error"]) < 1e-14
    assert "fixes dim at 9" in cli("simulate", "--start", path, "--dim", 1000).err
    assert "fixes similarity at 0.6" in cli("simulate", "--start", path, "--similarity", 0.5).err


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        (["--similarity", "0,1.5"], "", "not 1.5"),
        (["--similarity", "0;1"], "", "must be a number, not '0;1'"),
        (["--dim", "3"], "", "smaller than the 4 units"),
        (["--time", "1", "--steps", "1"], "", "not both"),
        (["--set", "nois=1"], "", "Did you mean 'noise'"),
        (["--set", "noise"], "", "NAME=VALUE"),
        (["--start", __file__], "", "not a readable .npz"),
        ([], "replay_perod = 2", "Did you mean 'replay_period'"),
        ([], "[sweep]\nlearning_rate = [1]", "Did you mean 'lr'"),
        ([], "[sweep]\nlr = [1]\nseeds = 3", "Move it above [sweep]"),
        ([], "lr = 0,1", "line 1"),
        ([], "lr = 1\n[sweep]\nlr = [1]", "both set and swept"),
        ([], "# lr = 1", "holds no settings"),
        ([], "format_version = 2", "format_version 2"),
    ],
)
def test_bad_input_exits_with_one_message(cli, tmp_path, arguments, text, message):
    (tmp_path / "run.toml").write_text(text or "points = 3")
    outcome = cli("simulate", tmp_path / "run.toml", *arguments, "--json")
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_only_a_call_that_compiles_says_so(monkeypatch, caplog):
    simulate(Experiment(steps=5))
    monkeypatch.setattr(
        moments, "compute_output_moments", njit(moments.compute_output_moments.py_func)
    )  # As if never cached.
    for notices in (1, 0):
        caplog.clear()
        simulate(Experiment(steps=5))
        assert caplog.text.count("Compiling") == notices


def test_each_suggested_command_keeps_the_users_settings_and_runs(cli, tmp_path):
    path = tmp_path / "my run.toml"
    path.write_text("time = 2\npoints = 4")
    outcome = cli("simulate", path, "--set", "tasks=1", "--set", "noise=0.1", "--similarity", 0.3, "--mark-diverged")
    for added in (
        "--set tasks=2",
        "--replay-period none,1,10,100",
        "--replay-period none --ewc 0,0.1,1",
        "--engine sgd",
    ):
        line = outcome.out.splitlines()[-1]
        assert line.startswith(f"pentimento simulate {shlex.quote(str(path))} --similarity 0.3 ")
        assert line.endswith(added)
        assert "--set noise=0.1" in line
        assert "--mark-diverged" in line
        outcome = cli(*shlex.split(line)[1:])
        assert outcome.code == 0, outcome.err


def test_a_sweep_names_the_setting_with_the_least_error_on_all_tasks(cli):
    line = "simulate --lr 0.5 --time 100 --similarity 0.5 --ewc 0,0.3,1000 --workers 1"
    runs = cli(*line.split(), "--json").json["runs"]
    best = min(runs, key=lambda run: run["error"][0][-1] + run["error"][1][-1])
    assert best["ewc"] != min(runs, key=lambda run: run["error"][0][-1])["ewc"]
    assert cli(*line.split()).out.startswith(f"The best setting is ewc {best['ewc']:g}.")


@pytest.mark.parametrize(("length", "is_learned"), [("--steps 600", False), ("--time 600", True)])
def test_a_task_that_was_not_learned_is_named_first(length, is_learned, cli):
    outcome = cli("simulate", "--similarity", 0.5, "--workers", 1, *length.split())
    assert outcome.out.startswith("The student hardly learned") != is_learned
