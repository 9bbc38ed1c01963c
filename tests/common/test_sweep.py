import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sweep_cells
import xarray as xr
from sweep_cells import calls, cell

from pentimento.common.errors import InputError
from pentimento.common.sweep import SweepError, stored_as, sweep


def cells_in(log, count=4):
    return [{"seed": seed, "log": str(log)} for seed in range(count)]


def assert_right(results, seeds, scale=1.0):
    for result, seed in zip(results, seeds, strict=True):
        xr.testing.assert_identical(result, cell({"seed": seed}, scale).assign(threads=1))


def test_a_stopped_sweep_resumes(tmp_path):
    def stop(done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(cell, cells_in(tmp_path), store=tmp_path / "store", workers=1, progress=stop)
    seen = []
    results = sweep(
        cell, cells_in(tmp_path), store=tmp_path / "store", workers=1, progress=lambda *now: seen.append(now)
    )
    assert_right(results, range(4))
    assert calls(tmp_path) == 4
    assert seen == [(2, 4), (3, 4), (4, 4)]


def test_nothing_stale_is_reused(tmp_path, monkeypatch):
    def runs(settings, function=cell, **options):
        before = calls(tmp_path)
        sweep(function, [settings | {"log": str(tmp_path)}], store=tmp_path / "store", **options)
        return calls(tmp_path) > before

    @stored_as("tests", "other")
    def other(settings):
        return cell(settings)

    assert runs({"seed": 0, "nested": {"a": 1, "b": [2]}})
    assert not runs({"nested": {"b": (2,), "a": 1}, "seed": np.int64(0)})
    assert runs({"seed": 0, "nested": {"a": 1, "b": [3]}})
    assert runs({"seed": 0})
    assert runs({"seed": 0}, other)
    assert runs({"seed": 0}, arrays={"scale": np.ones(2)})
    assert not runs({"seed": 0}, arrays={"scale": np.ones(2)})
    assert runs({"seed": 0}, arrays={"scale": np.array([1.0, 2.0])})
    for path in (tmp_path / "store").iterdir():
        path.write_bytes(path.read_bytes()[:500])
    assert runs({"seed": 0})
    monkeypatch.setattr("pentimento.common.sweep.REVISION", "99")
    assert runs({"seed": 0})


def test_a_moved_or_renamed_function_finds_its_cells_until_its_revision_changes(tmp_path):
    @stored_as("tests", "cell")
    def moved(settings):
        return cell(settings)

    @stored_as("tests", "cell", revision="2")
    def revised(settings):
        return cell(settings)

    counts = []
    for function in (cell, moved, revised):
        sweep(function, cells_in(tmp_path, 1), store=tmp_path / "store")
        counts.append(calls(tmp_path))
    assert counts == [1, 1, 2]


def test_a_function_without_an_identity_cannot_be_stored(tmp_path):
    with pytest.raises(TypeError, match="stored_as"):
        sweep(lambda settings: cell(settings), [{"seed": 0}], store=tmp_path)


def test_without_a_store_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_right(sweep(cell, [{"seed": 3}]), [3])
    assert sweep(cell, []) == []
    assert not list(tmp_path.iterdir())


def test_bad_input_keeps_its_message(tmp_path):
    with pytest.raises(InputError, match=r"^The rate must be positive\.$"):
        sweep(cell, [{"seed": seed, "fault": "input"} for seed in range(3)], workers=1)
    with pytest.raises(InputError, match=r"(?s)must be positive.*'seed': 1.*1 of 2 cells failed"):
        sweep(cell, [{"seed": 0}, {"seed": 1, "fault": "input"}], workers=1, store=tmp_path)
    with pytest.raises(InputError, match="at least 1, not 0"):
        sweep(cell, [{"seed": 0}], workers=0)


def test_local_failures_and_deaths_lose_no_other_cell(tmp_path):
    cells = cells_in(tmp_path, 6)
    for index, fault in {1: "die", 2: "die once", 3: "bug", 4: "input"}.items():
        cells[index]["fault"] = fault
    with pytest.raises(SweepError, match="3 of 6 cells failed") as caught:
        sweep(cell, cells, workers=2, store=tmp_path / "store")
    error = caught.value
    assert not isinstance(error, InputError)
    assert "dying" in error.failures[1].message
    assert 'raise ZeroDivisionError("no luck")' in error.failures[3].traceback
    assert error.failures[4].message == "The rate must be positive."
    assert_right([error.results[index] for index in (0, 2, 5)], (0, 2, 5))
    assert len(list((tmp_path / "store").iterdir())) == 3


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, xarray as xr\n"
        "from pentimento.common.sweep import sweep\n"
        "def square(settings):\n"
        "    return xr.Dataset({'y': settings['x'] ** 2, 'pid': os.getpid()})\n"
        "results = sweep(square, [{'x': 2}, {'x': 3}], workers=2)\n"
        "print([int(r.y) for r in results], os.getpid() in [r.pid for r in results])\n"
    )
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("[4, 9] False\n", "")


def test_a_cluster_that_loses_a_worker_gives_the_same_numbers(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("PYTHONPATH", str(Path(sweep_cells.__file__).parent), prepend=os.pathsep)
    cells = cells_in(tmp_path, 8)
    cells[4]["fault"] = "die once"
    scale = np.array([2.0, 3.0])
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path / "dask",
    ) as cluster:
        results = sweep(
            cell, cells, arrays={"scale": scale}, scheduler=cluster.scheduler_address, store=tmp_path / "kept"
        )
    assert calls(tmp_path, 4) >= 2
    assert_right(results, range(8), scale)


def test_an_absent_scheduler_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("pentimento.common.workers._CONNECT_SECONDS", 0.2)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        with pytest.raises(InputError, match=f"No Dask scheduler answers at '{address}'"):
            sweep(cell, [{"seed": 0}], scheduler=address)
