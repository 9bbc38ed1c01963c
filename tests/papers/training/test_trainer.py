import os
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from recorded import arrays_in
from torch import nn

from pentimento import InputError
from pentimento.common.images.imageset import ImageSet
from pentimento.continual.runs.store import Store
from pentimento.papers.training.network import Network
from pentimento.papers.training.pooled_conv import PooledConv
from pentimento.papers.training.settings import TrainingSettings
from pentimento.papers.training.trainer import train

TINY = TrainingSettings(width=16, epochs=2, pretrain_epochs=1, batch_size=8, tasks=2, memory=4)
LABELS = np.arange(32) % 4
PIXELS = (np.random.default_rng(0).integers(0, 80, (32, 32, 32, 3)) + 170 * np.eye(4, 3)[LABELS][:, None, None]).astype(
    np.uint8
)
IMAGES = ImageSet(PIXELS, LABELS, PIXELS[:8], LABELS[:8])


def assert_same_run(first, second):
    first, second = arrays_in(first, "body"), arrays_in(second, "body")
    assert set(first) == set(second)
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], key)


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (3, 5, 7, 12)])
def test_the_sparse_backward_pass_matches_autograd(shape):
    torch.manual_seed(0)
    layer, images = PooledConv(shape[1], 4), torch.randn(shape, requires_grad=True)
    dense = nn.functional.max_pool2d(nn.functional.conv2d(images, layer.weight, layer.bias), 2)
    upstream = torch.randn_like(dense).relu()
    ours, theirs = (torch.autograd.grad(y, [images, *layer.parameters()], upstream) for y in (layer(images), dense))
    torch.testing.assert_close(ours, theirs)


def test_the_network_has_the_size_of_zenkes():
    assert sum(parameter.numel() for parameter in Network(512, [10]).parameters()) == 1_250_858


@pytest.mark.parametrize("strategy", ["si", "lwf", "replay"])
def test_resuming_after_every_few_steps_gives_the_same_run(tmp_path, strategy):
    protocol = replace(TINY, strategy=strategy)
    train(protocol, IMAGES, IMAGES, tmp_path / "whole")
    for stop in (16, 56, 72, 88):

        def interrupt(done, total, stop=stop):
            if done == stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            train(protocol, IMAGES, IMAGES, tmp_path / "pieces", progress=interrupt)
    for _ in range(2):
        train(protocol, IMAGES, IMAGES, tmp_path / "pieces")
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")


def test_shared_pretraining_changes_nothing_and_other_settings_are_refused(tmp_path):
    for name in "ab":
        train(TINY, IMAGES, IMAGES, tmp_path / name, cache=tmp_path)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    with pytest.raises(InputError, match="epochs = 2, not 3"):
        train(replace(TINY, epochs=3), IMAGES, IMAGES, tmp_path / "a")


def test_bfloat16_learns_nearly_the_same_features_and_shares_nothing_with_float32(tmp_path):
    for precision in ("float32", "bfloat16"):
        train(replace(TINY, precision=precision), IMAGES, IMAGES, tmp_path / precision, cache=tmp_path, device="cpu")
    full, half = (arrays_in(tmp_path / name, "body")["task 1/2/test"] for name in ("float32", "bfloat16"))
    assert 0 < np.linalg.norm(half - full) < 0.3 * np.linalg.norm(full)
    assert len(list(tmp_path.glob("pretrained-*"))) == 2
    with pytest.raises(InputError, match="precision = bfloat16, not float32"):
        train(TINY, IMAGES, IMAGES, tmp_path / "bfloat16")


def margin(arrays, task, phase):
    """The first task's logit difference on a task's images, under its head as it was in `phase`."""
    head = "task 1" if phase == 1 else f"task 1/{phase}"
    return arrays[f"{task}/{phase}/train"] @ np.diff(arrays[f"{head}/weight"], axis=0)[0] + np.diff(
        arrays[f"{head}/bias"]
    )


def test_each_strategy_holds_the_old_task_steadier_than_plain_training(tmp_path):
    def drift(strategy, strength=None):
        train(
            replace(TINY, epochs=4, pretrain_epochs=0, strategy=strategy, strength=strength),
            IMAGES,
            None,
            tmp_path / strategy,
            device="cpu",
        )
        arrays = arrays_in(tmp_path / strategy, "body")
        margins = [margin(arrays, "task 1", phase) for phase in (1, 2)]
        signs = 1 - 2 * arrays["task 1/labels_train"]
        on_new_images = np.abs(margin(arrays, "task 2", 2) - margin(arrays, "task 2", 1)).mean()
        return (
            np.abs(margins[1] - margins[0]).mean(),
            on_new_images,
            np.logaddexp(0, signs * margins[1]).mean(),
        )

    plain = drift("none")
    for strategy, strength, measure in (("ewc", 1e6, 0), ("si", 1e3, 0), ("lwf", 100, 1), ("replay", 1, 2)):
        assert drift(strategy, strength)[measure] < 0.7 * plain[measure], strategy


KILLED_IN_A_WRITE = """
import itertools, os, signal, sys, numpy
from pentimento.cli.main import main
from pentimento.continual.runs.store import Store
save, calls = numpy.save, itertools.count()
def dying(path, array, **options):
    save(path, array, **options)
    if Store(sys.argv[-1]).manifest.phase == 1 and next(calls) == 6:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
numpy.save = dying
main()
"""


def tiny_command(folder):
    """A whole command but for the folder after `--out`."""
    records = np.column_stack([LABELS, LABELS, PIXELS.transpose(0, 3, 1, 2).reshape(32, -1)]).astype(np.uint8)
    records.tofile(folder / "train.bin")
    records[:, 2:] += 1  # Test images are not training images.
    records.tofile(folder / "test.bin")
    return f"train --data {folder} --tasks 2 --epochs 1 --pretrain-epochs 0 --width 8 --json --out".split()


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_the_command_survives_a_kill_in_the_middle_of_a_write(cli, tmp_path):
    command = tiny_command(tmp_path)
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, *command, tmp_path / "killed"])
    assert killed.returncode == -signal.SIGKILL
    assert Store(tmp_path / "killed").manifest.phase == 1
    assert cli(*command, tmp_path / "killed").json["final"] == cli(*command, tmp_path / "whole").json["final"]
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert (tmp_path / "killed/report.html").exists()


@pytest.mark.parametrize("option", ["--width 0", "--strategy ewx", "--preset fast", "--lr nan", "--strength 3"])
def test_bad_settings_are_refused_at_once(cli, option):
    outcome = cli("train", *option.split())
    assert outcome.code == 2
    assert option.split()[0][2:] in outcome.err


def test_only_the_command_tunes_the_allocator(cli, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(mallopt=lambda *given: calls.append(given)))
    monkeypatch.setattr(os, "environ", {name: text for name, text in os.environ.items() if "MALLOC" not in name})
    train(TINY, IMAGES, IMAGES, tmp_path / "library")
    assert not calls
    assert cli(*tiny_command(tmp_path), tmp_path / "command").code == 0
    assert len(calls) == 2


def test_a_growing_head_has_the_datas_own_labels_and_resumes_to_the_bit(tmp_path):
    protocol = replace(TINY, scenario="class", strategy="lwf")
    train(protocol, IMAGES, IMAGES, tmp_path / "whole")

    def interrupt(done, total):
        if done == 88:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(protocol, IMAGES, IMAGES, tmp_path / "pieces", progress=interrupt)
    train(protocol, IMAGES, IMAGES, tmp_path / "pieces")
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    arrays = arrays_in(tmp_path / "whole", "body")
    assert arrays["task 1/weight"].shape == (2, 16)
    assert sorted(arrays["task 1/2/classes"]) == [0, 1, 2, 3]
    with pytest.raises(InputError, match="scenario = class, not task"):
        train(replace(protocol, scenario="task"), IMAGES, IMAGES, tmp_path / "whole")


@pytest.mark.parametrize(("loss_over", "same"), [("current", True), ("all", False)])
def test_a_loss_over_the_current_classes_learns_as_separate_heads_do(tmp_path, loss_over, same):
    train(TINY, IMAGES, IMAGES, tmp_path / "separate")
    train(replace(TINY, scenario="class", loss_over=loss_over), IMAGES, IMAGES, tmp_path / "one")
    separate, one = (arrays_in(tmp_path / name, "body") for name in ("separate", "one"))
    assert np.array_equal(separate["task 1/2/test"], one["task 1/2/test"]) == same
    assert np.array_equal(separate["task 1/weight"], one["task 1/2/weight"][:2]) == same
