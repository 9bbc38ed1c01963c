"""What a release promises to keep, as `promised.toml` lists it."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import reference
import typer.main

import pentimento
from pentimento.cli.main import app

PROMISED = tomllib.loads(Path(__file__).with_name("promised.toml").read_text())
CALLS = {name: reference.arguments(each) or [] for name, each in reference.public().items()}
COMMANDS = typer.main.get_command(app).commands


def test_nothing_is_public_without_being_promised():
    assert set(CALLS) == {*PROMISED["calls"], "InputError"}
    assert set(COMMANDS) == set(PROMISED["commands"])
    assert "__version__" in pentimento.__all__
    assert issubclass(pentimento.InputError, ValueError)


def placed_and_named(arguments):
    star = arguments.index("*") if "*" in arguments else len(arguments)
    return arguments[:star], set(arguments[star + 1 :])


@pytest.mark.parametrize("name", PROMISED["calls"])
def test_arguments_keep_their_names_places_and_defaults(name):
    assert placed_and_named(CALLS[name]) == placed_and_named(PROMISED["calls"][name])


@pytest.mark.parametrize("name", PROMISED["commands"])
def test_options_keep_their_spellings_and_defaults(name):
    options = {
        "/".join(each.opts + each.secondary_opts) + ("" if each.required else f"={each.default}")
        for each in COMMANDS[name].params
    }
    assert options == set(PROMISED["commands"][name])


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)


def test_importing_and_help_load_nothing_heavy():
    found = python("import sys, pentimento.cli.main; print(*{'numpy', 'pandas', 'numba', 'torch'} & set(sys.modules))")
    assert (found.returncode, found.stdout.strip()) == (0, "")


WITHOUT_TORCH = """
import importlib.machinery as machinery
find = machinery.PathFinder.find_spec
machinery.PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
from pentimento.cli.main import main
main()
"""


def test_without_pytorch_the_demo_runs_and_training_names_the_extra(tmp_path):
    demo = python(WITHOUT_TORCH, "demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    html = (tmp_path / "out/demo/report.html").read_text()
    assert all(f"<h2>{part}:" in html for part in ("Explain", "Diagnose", "Repair"))
    assert pentimento.load_result(tmp_path / "out/demo/result.nc")["final_split"].sel(part="lost") > 0.1
    train = python(WITHOUT_TORCH, "train")
    assert train.returncode == 2
    assert "'torch' extra" in train.stderr
