import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from recorded import arrays_in
from torch import nn
from torch.utils.data import DataLoader, Dataset
from toy_models import Net, accuracy, examples, fit, loader

import pentimento
from pentimento import InputError, Recorder
from pentimento.continual.pytorch.reading.features import FeatureExtractor
from pentimento.continual.runs.store import Store


class Augmented(Dataset):
    def __len__(self):
        return 90

    def __getitem__(self, at):
        return torch.randn(1, 4, 4) + random.random() + np.random.rand(), at % 3


def test_live_accuracy_is_the_models_own_and_only_the_heads_layer_has_a_head(tmp_path):
    model, scores = Net(), []
    recorder = Recorder(model, tmp_path, layers=["body", "conv"])
    for task in range(3):
        with recorder.task(task, loader(task), examples(task, split=1), head=model.heads[task]):
            fit(model, loader(task), task)
        scores.append(accuracy(model, 0))
    result = pentimento.diagnose(tmp_path).isel(run=0)
    assert result.readout_layer == "body"
    assert result["live"].sel(layer="body", task="0", phase=[1, 2, 3]).values.tolist() == scores
    assert result["stand_in"].sel(task="0").values.tolist() == [0, 1]
    assert "repaired" in result
    assert isinstance(arrays_in(tmp_path, "conv")["0/1/train"].base, np.memmap)


@pytest.mark.parametrize("own_generator", [False, True])
def test_recording_does_not_change_training(tmp_path, own_generator):
    def run(recording):
        model = Net()
        random.seed(0), np.random.seed(0)
        model.body[3].eval()
        recorder = Recorder(model, tmp_path, layers="body", allow_overlap=True) if recording else None
        for task in range(2):
            batches = DataLoader(Augmented(), 32, shuffle=True, generator=torch.Generator() if own_generator else None)
            with recorder.task(task, batches, batches, head=model.heads[task]) if recorder else nullcontext():
                fit(model, batches, task, epochs=1)
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        draws = [random.random(), np.random.rand(), torch.rand(1).item()]
        return model.state_dict(), [module.training for module in model.modules()], draws

    recorded, plain = run(True), run(False)
    torch.testing.assert_close(recorded[0], plain[0], rtol=0, atol=0)
    assert recorded[1:] == plain[1:]


def test_shuffled_and_augmented_examples_stay_paired(tmp_path):
    recorder = Recorder(Net(), tmp_path, layers="body", allow_overlap=True)
    batches = DataLoader(Augmented(), 32, shuffle=True)
    with recorder.task("a", batches, batches):
        pass
    recorder.snapshot()
    arrays = arrays_in(tmp_path, "body")
    np.testing.assert_array_equal(arrays["a/0/train"], arrays["a/2/train"])


def test_a_limit_samples_every_class_of_a_sorted_loader(tmp_path):
    data = torch.randn(3000, 2), torch.arange(3000) // 1000
    Recorder(nn.Linear(2, 2), tmp_path, max_examples=300).watch("a", data, (-data[0], data[1]))
    assert np.bincount(arrays_in(tmp_path, "output")["a/labels_train"]) == pytest.approx([100] * 3, abs=35)


def test_pooling():
    model, images = Net(), examples(0)[0]
    expected = model.conv(images).mean((2, 3)).detach()
    np.testing.assert_allclose(FeatureExtractor(model, "conv").extract([{"0": images}])["conv"], expected, atol=1e-6)
    signal = nn.Sequential(nn.Conv1d(2, 5, 3), nn.ReLU())
    assert FeatureExtractor(signal, "1").extract([{"0": torch.ones(4, 2, 9)}])["1"].shape == (4, 5)

    class Tokens(nn.Module):
        def forward(self, input_ids, attention_mask):
            return {"states": input_ids[..., None].float()}

    batch = {
        "input_ids": torch.tensor([[1, 3, 9], [9, 4, 6]]),
        "attention_mask": torch.tensor([[1, 1, 0], [0, 1, 1]]),
    }
    pooled = [
        FeatureExtractor(Tokens(), "output", pool).extract([batch])["output"].ravel().tolist()
        for pool in ("mean", "first", "last")
    ]
    assert pooled == [[2, 5], [1, 4], [3, 6]]


def test_an_interrupted_write_leaves_the_last_phase_and_resumes(tmp_path, monkeypatch):
    model = Net()
    recorder = Recorder(model, tmp_path, layers="body")
    for task in range(2):
        with recorder.task(task, loader(task), examples(task, split=1), head=model.heads[task]):
            pass
    recorder.watch(2, loader(2), examples(2, split=1))
    whole, save, calls = dict(Store(tmp_path).manifest.files["body"]), np.save, iter(range(99))

    def dying(path, array, **options):
        save(path, array, **options)
        if next(calls) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(np, "save", dying)
        with pytest.raises(KeyboardInterrupt), recorder.task(2, None, None):
            pass
    assert Store(tmp_path).manifest.files["body"] == whole
    with pytest.raises(InputError, match="resume=True"):
        Recorder(model, tmp_path, layers="body")
    resumed = Recorder(model, tmp_path, layers="body", resume=True)
    assert resumed.learned == ("0", "1")
    with pytest.raises(InputError, match="needs the head of task '0'"):
        resumed.snapshot()
    for task in range(2):
        resumed.watch(task, None, None, head=model.heads[task])
    with resumed.task(2, None, None, head="heads.2"):
        pass
    assert pentimento.diagnose(tmp_path, repair=False)["onset"].values.tolist() == [[1, 2, 3]]


def test_a_shared_head_is_recognised(tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4))
    recorder = Recorder(model, tmp_path, layers="1:input")
    for task in range(2):
        data = torch.randn(40, 4), 2 * task + torch.arange(40) % 2
        with recorder.task(task, data, (-data[0], data[1]), head="1"):
            pass
    assert "shared_split" in pentimento.diagnose(tmp_path, repair=False)


@pytest.mark.parametrize(
    ("layers", "data", "head", "message"),
    [
        ("bodi", examples(0), None, "no module 'bodi'.*'body'"),
        ("heads.1", examples(0), None, "did not run"),
        ("body", iter([examples(0)]), None, "iterated more than once"),
        ("body", (examples(0)[0], torch.arange(150) % 4), nn.Linear(10, 3), "label 3.*classes="),
        ("body", (examples(0)[0] * np.nan, examples(0)[1]), None, "NaN"),
        ("body", examples(0), nn.Linear(7, 3), "takes 7 features"),
        ("body", examples(0), nn.Sequential(nn.Linear(10, 3), nn.ReLU()), "not one linear layer"),
        ("body.4", examples(0), "heads.0", r"does not read any of the layers \['body.4'\]"),
    ],
)
def test_mistakes_are_caught_before_training(tmp_path, layers, data, head, message):
    with (
        pytest.raises(InputError, match=message),
        Recorder(Net(), tmp_path, layers=layers).task("a", data, examples(0, split=1), head=head),
    ):
        pytest.fail("Training began.")


def test_a_layer_that_the_head_does_not_read_is_not_passed_off_as_its_input(tmp_path):
    model = Net()
    with pytest.raises(InputError, match="'<head name>:input'"):
        Recorder(model, tmp_path, layers="body.4").watch(0, loader(0), examples(0, split=1), head=model.heads[0])
    recorder = Recorder(model, tmp_path, layers="body.4")
    with (
        pytest.warns(UserWarning, match="recorded without its head") as warned,
        recorder.task(0, loader(0), examples(0, split=1), head=lambda: model.heads[0]),
    ):
        pass
    assert warned[0].filename == __file__
    assert "0/weight" not in arrays_in(tmp_path, "body.4")


def test_a_false_start_can_be_repeated_and_a_users_own_folders_are_safe(tmp_path):
    model, (inputs, labels) = Net(), examples(0)
    recorder = Recorder(model, tmp_path / "run", layers="conv")
    with pytest.raises(InputError, match="label 3"):
        recorder.watch("a", (inputs, labels + 1), (-inputs, labels + 1), head=model.heads[0])
    recorder.watch("a", (inputs, labels), (-inputs, labels))
    assert arrays_in(recorder, "conv")["a/labels_train"].max() == 2
    assert Store(Recorder(model, tmp_path / "run", layers="body")).layers == ["body"]
    (tmp_path / "inputs").mkdir()
    with pytest.raises(InputError, match="needs that name"):
        Recorder(model, tmp_path)


def test_begin_and_finish_record_what_the_block_does(tmp_path):
    model = Net()
    block, apart = (Recorder(model, tmp_path / name, layers="body") for name in ("block", "apart"))
    for task in range(2):
        apart.begin(task, examples(task), examples(task, split=1), head=f"heads.{task}")
        with block.task(task, examples(task), examples(task, split=1), head=f"heads.{task}"):
            fit(model, loader(task), task, epochs=1)
        apart = Recorder(model, apart.path, layers="body", resume=True)
        apart.finish(task)
    block.snapshot()
    apart.begin(0, None, None), apart.begin(0, None, None), apart.finish(0)
    np.testing.assert_equal(arrays_in(block, "body"), arrays_in(apart, "body"))
    assert (apart.learned, Store(apart).manifest.phase) == (("0", "1"), 3)


def test_tasks_cannot_overlap_or_end_unbegun(tmp_path):
    recorder, data = Recorder(Net(), tmp_path, layers="body"), (examples(0), examples(0, split=1))
    with pytest.raises(InputError, match="never begun"):
        recorder.finish("a")
    recorder.watch("b", *data), recorder.begin("a", *data)
    for step in (recorder.snapshot, lambda: recorder.begin("b", None, None), lambda: recorder.finish("b")):
        with pytest.raises(InputError, match="inside the block of task 'a'"):
            step()
