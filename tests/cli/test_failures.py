"""A machine that will not do what is asked gets one clear message, before the work where that is possible."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from planted import sequence
from simulated_trials import cloud, trials

from pentimento import InputError
from pentimento.common import kernels
from pentimento.common.images.imageset import decode_image


@pytest.mark.parametrize(
    "command", ["demo", "diagnose x.npz", "repair x.npz", "train", "simulate", "mix", "reproduce lee2022"]
)
def test_an_unwritable_folder_is_found_first(command, cli, tmp_path):
    (tmp_path / "file").touch()
    outcome = cli(*command.split(), "--out", tmp_path / "file" / "out")
    assert outcome.code == 2
    assert "Nothing can be written in" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --width 1000000000", "widest layer"),
        ("reproduce lee2022 --device cuda", "CPU alone"),
        ("reproduce anthes2023 --data . --device abacus", "Device 'abacus' cannot be used"),
    ],
)
def test_impossible_settings_are_refused_at_once(arguments, message, cli, tmp_path):
    outcome = cli(*arguments.split(), "--out", tmp_path)
    assert (outcome.code, message in outcome.err) == (2, True)


@pytest.mark.skipif(sys.platform == "win32", reason="It limits the size of files as Unix does.")
def test_a_full_disk_gives_one_message_and_keeps_the_earlier_result(cli, tmp_path):
    import resource

    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    np.savez(tmp_path / "run.npz", **sequence())
    assert cli("diagnose", tmp_path / "run.npz", "--out", tmp_path).code == 0
    files = sorted(os.listdir(tmp_path))
    earlier = (tmp_path / "result.nc").read_bytes()
    command = [sys.executable, "-B", "-m", "pentimento", "diagnose", tmp_path / "run.npz", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=fill)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "result.nc could not be written" in done.stderr
    assert sorted(os.listdir(tmp_path)) == files
    assert (tmp_path / "result.nc").read_bytes() == earlier


def test_what_the_output_cannot_encode_is_escaped(tmp_path):
    table = trials([cloud(3, 4, 5)] * 2, days=["β", "α"])
    table.to_csv(path := tmp_path / "trials.csv", index=False)
    options = ["--label-column", "stimulus", "--phase-column", "day"]
    command = [sys.executable, "-B", "-m", "pentimento", "diagnose", path, *options]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, rb"day \u03b1" in done.stdout) == (0, True)


def test_all_outputs_have_the_same_permissions(cli, tmp_path):
    np.savez(tmp_path / "run.npz", **sequence())
    assert cli("repair", tmp_path / "run.npz", "--out", tmp_path).code == 0
    assert len(files := list(tmp_path.iterdir())) == 6
    assert len({file.stat().st_mode for file in files}) == 1


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])

    def double(x):
        return 2 * x

    double.__module__ = "pentimento.theory.simulate"
    import pentimento.theory  # noqa: F401

    assert kernels.kernel()(double)(4) == 8


@pytest.mark.parametrize(
    ("suffix", "scale"), [("png", np.uint16(257)), ("tif", np.uint16(257)), ("tif", np.float32(1 / 255))]
)
def test_deep_images_are_scaled(suffix, scale, tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    Image.fromarray(grey * scale).save(file := tmp_path / f"image.{suffix}")
    np.testing.assert_array_equal(decode_image(file, "it")[..., 0], grey)


def test_an_image_of_unknown_range_is_refused(tmp_path):
    Image.fromarray(np.float32([[-3, 9]])).save(tmp_path / "image.tif")
    with pytest.raises(InputError, match="pixels from -3 to 9"):
        decode_image(tmp_path / "image.tif", "it")
