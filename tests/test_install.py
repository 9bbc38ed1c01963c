"""Installed, it works: outside the checkout, and without PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.heavy
def test_a_wheel_and_a_git_install_each_run_the_demo(tmp_path):
    def run(*command, check=True):
        return subprocess.run(command, cwd=tmp_path, check=check, capture_output=True, text=True)

    run(sys.executable, "-m", "venv", "env")
    pip, pentimento = tmp_path / "env/bin/pip", tmp_path / "env/bin/pentimento"
    run(pip, "wheel", "--no-deps", ROOT)
    for name, source in (("wheel", next(tmp_path.glob("*.whl"))), ("git", f"git+{ROOT.as_uri()}")):
        run(pip, "install", "--no-compile", source)
        assert "Earlier tasks lost" in run(pentimento, "demo", "--out", name).stdout
        assert (tmp_path / name / "report.html").exists()
        assert "'torch' extra" in run(pentimento, "train", check=False).stderr
        run(pip, "uninstall", "--yes", "pentimento")
