"""The package imports quickly, and works without PyTorch."""

import subprocess
import sys

import pentimento


def test_bad_input_can_be_caught_as_a_value_error():
    assert issubclass(pentimento.InputError, ValueError)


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
