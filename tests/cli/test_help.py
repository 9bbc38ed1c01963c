"""The list of commands is readable, and bad arguments are refused before anything heavy is imported."""

import re
import subprocess
import sys

import pytest
import typer.main

from pentimento.cli.main import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_no_summary_is_cut_off(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    (line,) = [line for line in cli("--help").out.splitlines() if line.startswith(f"  {name} ")]
    first_paragraph = " ".join(COMMANDS[name].help.split("\n\n")[0].split())
    summary = line.split(maxsplit=1)[1]
    # It must be a whole sentence, and not end at an abbreviation or in an ellipsis.
    assert summary == re.split(r"(?<=\.) (?=[A-Z])", first_paragraph)[0]


LIST_HEAVY_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*{"numpy", "pandas", "xarray", "numba", "torch"} & set(sys.modules)))
import pentimento.common.checks
from pentimento.cli.main import main
main()
"""


@pytest.mark.parametrize(
    "line", ["demo --seed -1", "demo --out .", "diagnose runs", "diagnose a.npz --blocks 3", "repair a.npz --nothing"]
)
def test_bad_arguments_are_refused_before_heavy_imports(line, tmp_path):
    (tmp_path / "report.html").touch()
    command = [sys.executable, "-c", LIST_HEAVY_IMPORTS, *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout.strip()) == (2, "")
