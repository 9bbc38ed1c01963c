"""The modes of `diagnose` and `repair`: named or inferred from the inputs, each with its own help."""

import re
import shutil
from pathlib import Path

import pytest
import typer
from simulated_trials import ring, trials

from pentimento.cli.main import app

TESTS = Path(__file__).parents[1]
RUN = TESTS / "stored/features-v1.npz"
OWN = {"checkpoints": "--old-data", "runs": "--shared-head", "recordings": "--phase-column"}


def flags(text):
    return set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))


@pytest.mark.parametrize("command", ["diagnose", "repair"])
def test_each_mode_lists_its_own_options_and_together_they_list_all(cli, command):
    overview, listed = cli(command, "--help").out, {mode: flags(cli(command, mode, "--help").out) for mode in OWN}
    assert all(f"  {mode} " in overview for mode in OWN)
    assert not flags(overview)
    for mode, found in listed.items():
        assert found & set(OWN.values()) == {OWN[mode]}
    parameters = typer.main.get_command(app).commands[command].params
    parsed = {parameter.opts[0] for parameter in parameters if parameter.param_type_name == "option"}
    assert set.union(*listed.values()) == {"--help", *parsed}


@pytest.mark.parametrize(
    ("line", "mode"),
    [
        ("a b --old-data c", "checkpoints"),
        ("a.npz --seed 1", "runs"),
        ("a.csv", "recordings"),
        ("a --window 0 1", "recordings"),
    ],
)
def test_help_after_a_line_is_that_of_its_mode(cli, line, mode):
    assert cli("diagnose", *line.split(), "--help").out == cli("diagnose", mode, "--help").out


def test_a_named_mode_gives_what_the_plain_form_gives(cli, tmp_path):
    trials([ring(4, 6)] * 2, repeats=6).to_csv(tmp_path / "a.csv", index=False)
    table = [tmp_path / "a.csv", "--phase-column", "day", "--label-column", "stimulus", "--json"]
    for command in ("diagnose", "repair"):
        assert cli(command, "runs", RUN, "--json").json == cli(command, RUN, "--json").json
        assert cli(command, "recordings", *table).json == cli(command, *table).json


@pytest.mark.parametrize("name", OWN)
def test_a_run_that_is_called_as_a_mode_is_still_a_run(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TESTS / "stored/run-v1", name)
    assert cli("diagnose", name, "--json").json["final"]["lost"] == 1


def test_a_folder_of_runs_does_not_hide_the_mode(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TESTS / "stored/run-v1", "runs/mine")
    assert cli("diagnose", "runs", "runs/mine", "--json").json["final"]["lost"] == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diagnose checkpoints", "The inputs BEFORE AFTER are missing"),
        ("diagnose runs a.npz --old-data b", "--old-data cannot be used with runs"),
        ("diagnose runs a.npz --blocks 3", "--blocks cannot be used with runs"),
        ("diagnose recordings a.csv --scaling variance", "--scaling cannot be used with recordings"),
        ("diagnose recordings a.csv --shared-head", "--shared-head/--no-shared-head cannot be used with recordings"),
        ("diagnose recordings a.csv --no-repair", "--repair/--no-repair cannot be used with recordings"),
        ("diagnose org/base org/tuned --new-data b", "There is no file b"),
        ("repair recordings a.csv --keep 0.9", "--keep cannot be used with recordings"),
        ("diagnose org/base ./tuned", "There is no file or folder ./tuned"),
        ("repair runs a.npz b.npz", "one run"),
        ("repair org/base org/tuned", "need --new-data"),
    ],
)
def test_what_does_not_suit_a_mode_is_refused(cli, line, message):
    outcome = cli(*line.split())
    assert (outcome.code, message in outcome.err) == (2, True)


def test_out_changes_no_number(cli, tmp_path):
    assert cli("diagnose", RUN).out == cli("diagnose", RUN, "--out", tmp_path).out
