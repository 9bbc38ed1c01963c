import gc
import json
import sys
from dataclasses import dataclass

import pytest

from pentimento.cli.main import main


def pytest_runtest_logstart():
    """Hide from the garbage collector whatever has outlived the earlier tests, such as the modules that they imported.

    Each model that is released costs a collection, which would otherwise go through all of that.
    """
    gc.collect()
    gc.freeze()


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process: `cli("diagnose", path, "--json").json`."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pentimento", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
