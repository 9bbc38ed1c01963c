"""What the recorder refuses or mends before training: samples, resumed runs and second writers."""

import gc
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from odd_models import Net, accuracy, blobs, trained
from planted import codes
from recorded import arrays_in
from torch import nn
from torch.utils.data import IterableDataset

import pentimento
from pentimento import InputError, Recorder
from pentimento.continual.pytorch.reading import input_cache

DATA, TEST = blobs(0), blobs(1)


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ((torch.tensor([at, 0.0]), min(at // 1000, 4)) for at in self.numbers())


def kept(folder, data, **options):
    objective = options.pop("objective", None)
    Recorder(nn.Identity(), folder, allow_overlap=True, **options).watch("a", data, data, objective=objective)
    arrays = arrays_in(folder, "output")
    return np.array(arrays["a/0/train"][:, 0]), np.array(arrays["a/labels_train"])


def test_sampling_keeps_every_class_and_label_with_its_own_input(tmp_path):
    labels = torch.cat([torch.arange(5000) % 2, 2 + torch.arange(40) // 2])
    inputs = torch.arange(5040.0)[:, None]
    rows, found = kept(tmp_path / "classes", (inputs, labels), max_examples=200)
    assert np.bincount(found)[2:].tolist() == [2] * 20
    assert 150 < (found < 2).sum() < 250
    np.testing.assert_array_equal(labels[rows.astype(int)], found)
    table = nn.functional.one_hot(labels)
    assert kept(tmp_path / "labels", (inputs, table), max_examples=200, objective="multilabel")[1].any(0).all()


def test_a_stream_is_sampled_evenly_and_an_endless_one_is_refused(tmp_path, monkeypatch):
    rows, labels = kept(tmp_path / "long", Stream(lambda: range(5000)), max_examples=200)
    assert (len(rows), np.bincount(labels).tolist()) == (200, pytest.approx([40] * 5, abs=18))
    np.testing.assert_array_equal(rows // 1000, labels)
    monkeypatch.setattr(input_cache, "MAX_STREAM", 5000)
    with pytest.raises(InputError, match="has not ended after 5,120 examples"):
        kept(tmp_path / "endless", Stream(count), max_examples=200)


def test_unlabelled_examples_are_left_out(tmp_path):
    rows, _ = kept(tmp_path, (torch.arange(9.0)[:, None], torch.tensor([0, 1, -100] * 3)))
    assert rows.tolist() == [0, 1, 3, 4, 6, 7]


@pytest.mark.parametrize(
    ("options", "name", "data", "message"),
    [
        ({}, "b", (torch.zeros(60_000, 1), torch.arange(60_000)), "60,000 different labels"),
        ({}, "b", (torch.zeros(4, 40_000), torch.arange(4) % 2), "the limit"),
        ({}, "a/1", DATA, "mistaken for a phase of task 'a'"),
        ({"shared_head": True, "max_examples": None}, "b", (DATA[0], np.array(["x", "y"] * 150)), "all integers"),
    ],
)
def test_what_diagnose_would_refuse_is_refused_before_training(tmp_path, options, name, data, message):
    recorder = Recorder(nn.Identity(), tmp_path, **options)
    recorder.watch("a", DATA, TEST)
    with pytest.raises(InputError, match=message), recorder.task(name, data, data):
        pytest.fail("Training began.")


def test_a_mistyped_head_is_warned_of_before_training_and_can_be_put_right(tmp_path):
    recorder = Recorder(Net(), tmp_path, layers="body")
    with pytest.warns(UserWarning, match="no module 'head.0'"):
        recorder.begin("a", DATA, TEST, head="head.0")
    recorder.watch("a", None, None, head="heads.0")
    recorder.finish("a")
    assert recorder.learned == ("a",)


def test_a_head_that_is_still_wrong_when_training_ends_costs_no_recording(tmp_path):
    model = Net()
    recorder = Recorder(model, tmp_path, layers="body")
    with pytest.warns(UserWarning, match="no module 'head.0'"), recorder.task("a", DATA, TEST, head="head.0"):
        trained(model, DATA)
    scores = [accuracy(model, TEST), accuracy(model.turn(), TEST)]
    recorder.snapshot()
    result = pentimento.diagnose(tmp_path, repair=False, resamples=20)
    assert result["live"].sel(phase=[1, 2]).values.ravel().tolist() == scores
    assert codes(result) == {"head_not_recorded", "probe_stands_in"}


def test_test_examples_that_are_the_training_examples_are_refused_before_training(tmp_path):
    with pytest.raises(InputError, match=r"100% of the test examples.*allow_overlap=True"):
        Recorder(Net(), tmp_path, layers="body").begin("a", DATA, DATA)
    recorder = Recorder(Net(), tmp_path, layers="body", allow_overlap=True)
    with recorder.task("a", DATA, DATA):
        pass
    recorder.snapshot()
    assert pentimento.diagnose(tmp_path, repair=False, resamples=20)["class_count"].sum() == 300


def after_one_task(folder, **options):
    with Recorder(Net(), folder, layers="body").task("a", DATA, TEST, head="heads.0", **options):
        pass


def test_a_resumed_model_is_compared_with_the_stored_features(tmp_path):
    after_one_task(tmp_path)
    nudged = Net()
    nudged.body.weight.data *= 1.3
    for model in (Net().turn(), nudged):
        with pytest.raises(InputError, match=r"Load the weights that it had then.*call snapshot\(\) first"):
            Recorder(model, tmp_path, layers="body", resume=True).begin("b", DATA, TEST)
    assert Recorder(Net(), tmp_path, layers="body", resume=True).learned == ("a",)


@pytest.mark.filterwarnings("error")
def test_a_model_may_move_inside_a_task_or_before_a_snapshot(tmp_path):
    after_one_task(tmp_path)
    Recorder(Net(), tmp_path, layers="body", resume=True).begin("b", DATA, TEST)
    with Recorder(Net().turn(), tmp_path, layers="body", resume=True).task("b", None, None):
        pass
    last = Recorder(Net(), tmp_path, layers="body", resume=True)
    last.snapshot()
    with last.task("c", DATA, TEST):
        pass
    assert last.learned == ("a", "b", "c")


def test_a_forward_that_matters_must_be_given_again(tmp_path):
    model = Net()
    recorder = Recorder(model, tmp_path, layers="body")
    for name, forward in (("same", lambda x: model(x)), ("other", lambda x: model(-x))):
        with recorder.task(name, DATA, TEST, forward=forward):
            pass
    resumed = Recorder(model, tmp_path, layers="body", resume=True)
    with pytest.raises(InputError, match="needs forward= for task 'other'"):
        resumed.snapshot()
    resumed.watch("other", None, None, forward=forward)
    resumed.snapshot()
    assert pentimento.diagnose(tmp_path, repair=False)["final_split"].max() == 0


def test_one_folder_has_one_writer(tmp_path):
    first = Recorder(Net(), tmp_path, layers="body")
    script = f"import pentimento, torch; pentimento.Recorder(torch.nn.Identity(), {str(tmp_path)!r})"
    with first.task("a", DATA, TEST):
        for resume in (False, True):
            with pytest.raises(InputError, match="Another recorder is writing to"):
                Recorder(Net(), tmp_path, layers="body", resume=resume)
        assert b"Another recorder" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
    Recorder(Net(), tmp_path, layers="body", resume=True).snapshot()
    with pytest.raises(InputError, match="changed by another recorder"), first.task("b", DATA, TEST):
        pytest.fail("Training began.")
    assert pentimento.diagnose(tmp_path, repair=False).sizes["phase"] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_no_file_is_mapped_when_its_folder_is_deleted(tmp_path, monkeypatch):
    import shutil

    rmtree, mapped = shutil.rmtree, []

    def checked(folder, *arguments, **options):
        mapped.append(str(folder) in Path("/proc/self/maps").read_text())
        rmtree(folder, *arguments, **options)

    monkeypatch.setattr(shutil, "rmtree", checked)
    gc.disable()
    try:
        model, names = Net(), np.array(["x", "y", "z"])
        data = DATA[0], names[DATA[1]]
        recorder, realigner = Recorder(model, tmp_path, layers="body"), pentimento.Realigner(model, layer="body")
        for name, head in enumerate(model.heads):
            given = {"head": head, "classes": names}
            with recorder.task(name, data, (TEST[0], data[1]), **given), realigner.task(name, data, **given):
                pass
        results = [pentimento.diagnose(recorder), pentimento.realign(recorder, exemplars=2)]
        results.append(pentimento.diagnose_finetuning(model, Net(), DATA, TEST, head="heads.0"))
        shutil.rmtree(tmp_path)
    finally:
        gc.enable()
    assert len(mapped) > 4
    assert not any(mapped)


def test_a_resumed_run_pools_as_it_did(tmp_path):
    model = nn.Sequential(nn.Unflatten(1, (4, 2)), nn.Linear(2, 16), nn.Tanh())
    with Recorder(model, tmp_path, pool="last").task("a", DATA, TEST):
        pass
    Recorder(model, tmp_path, resume=True).snapshot()
    assert pentimento.diagnose(tmp_path, repair=False)["cka"].min() == pytest.approx(1)
    with pytest.raises(InputError, match="pooled by last"):
        Recorder(model, tmp_path, resume=True, pool=lambda tokens: tokens[:, 0])
