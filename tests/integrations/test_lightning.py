import runpy
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from manual import run_fragment
from recorded import arrays_in
from sklearn.metrics import r2_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pentimento
from pentimento.continual.runs.store import Store
from pentimento.integrations.lightning import RecorderCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
NAMES = ("a", "b", "c")


class Model(lightning.LightningModule):
    def __init__(self, dropout=0.0, crash=None):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(dropout))
        self.heads = nn.ModuleDict({name: nn.Linear(12, 3) for name in NAMES})
        self.task, self.crash = "a", crash

    def forward(self, x):
        return self.heads[self.task](self.body(x))

    def training_step(self, batch, index):
        if (self.task, self.current_epoch) == self.crash:
            raise MemoryError
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)


def data(name, shuffle=False):
    generator = torch.Generator().manual_seed(ord(name))
    labels = torch.arange(240) % 3
    inputs = torch.randn(3, 8, generator=generator)[labels] + 1.5 * torch.randn(240, 8, generator=generator)
    return DataLoader(TensorDataset(inputs[:120], labels[:120]), 20, shuffle), (inputs[120:], labels[120:])


def trainer(callbacks, folder=None, **options):
    saving = [ModelCheckpoint(folder, save_last=True)] if folder else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        callbacks=callbacks + saving,
        enable_checkpointing=bool(folder),
        **quiet | options,
    )


def fit(model, callback, name, folder=None, checkpoint=None, shuffle=False):
    train, test = data(name, shuffle)
    model.task = name
    if callback:
        callback.set_task(name, train, test, head=model.heads[name])
    trainer([callback] if callback else [], folder).fit(model, train, ckpt_path=checkpoint)


def script(folder, crash=None):
    """A whole run that can be started again after a kill."""
    model, callback = Model(crash=crash), RecorderCallback(folder / "run", layers="body", resume=True)
    for name in NAMES:
        last = folder / name / "last.ckpt"
        fit(model, callback, name, folder / name, last if last.exists() else None)


def test_live_accuracies_are_the_models_own_and_training_is_untouched(tmp_path):
    weights = []
    for callback in (None, RecorderCallback(tmp_path, layers="body")):
        model = Model(dropout=0.3)
        for name in NAMES:
            fit(model, callback, name, shuffle=True)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    result = pentimento.diagnose(tmp_path, repair=False)
    assert result.onset.values.ravel().tolist() == [1, 2, 3]
    for name in NAMES:
        inputs, labels = data(name)[1]
        expected = (model.heads[name](model.eval().body(inputs)).argmax(1) == labels).double().mean()
        assert result.live.sel(task=name, phase=3).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("crash", [("b", 0), ("b", 2), ("c", 1), None])
def test_a_killed_run_resumes_to_the_same_record(crash, tmp_path):
    script(tmp_path / "whole")
    if crash:
        with pytest.raises(MemoryError):
            script(tmp_path / "killed", crash)
    else:
        script(tmp_path / "killed")
    script(tmp_path / "killed")
    whole, killed = (arrays_in(tmp_path / name / "run", "body") for name in ("whole", "killed"))
    assert set(whole) == set(killed)
    for key in whole:
        np.testing.assert_array_equal(whole[key], killed[key])


def test_a_kill_after_the_last_checkpoint_still_ends_the_task(tmp_path):
    class Kill(lightning.Callback):
        def on_train_end(self, *_):
            raise MemoryError

    model, callback = Model(), RecorderCallback(tmp_path / "run", layers="body")
    callback.set_task("a", *data("a"), head="heads.a")
    with pytest.raises(MemoryError):
        trainer([callback, Kill()], tmp_path).fit(model, data("a")[0])
    assert "a/onset" not in arrays_in(tmp_path / "run", "body")
    fit(Model(), RecorderCallback(tmp_path / "run", layers="body"), "a", checkpoint=tmp_path / "last.ckpt")
    expected = model.eval().body(data("a")[1][0]).detach()
    np.testing.assert_allclose(arrays_in(tmp_path / "run", "body")["a/1/test"], expected, atol=1e-6)


def test_fitting_a_task_again_adds_a_phase_and_fitting_nothing_does_not(tmp_path):
    model, callback = Model(), RecorderCallback(tmp_path, layers="body")
    fit(model, callback, "a")
    reused = trainer([callback])
    reused.fit(model, data("a")[0])
    callback.set_task("b", *data("b"))
    with pytest.warns(UserWarning, match="took no steps"):
        reused.fit(model, data("b")[0])
    arrays = arrays_in(tmp_path, "body")
    assert (Store(tmp_path).manifest.phase, arrays["a/onset"]) == (2, 1)
    assert "b/onset" not in arrays


def test_runs_are_never_mixed_up(tmp_path):
    script(tmp_path)
    with pytest.raises(pentimento.InputError, match="Call set_task"):
        trainer([RecorderCallback(tmp_path / "new")]).fit(Model(), data("a")[0])
    with pytest.raises(pentimento.InputError, match="already holds a run"):
        fit(Model(), RecorderCallback(tmp_path / "run", layers="body"), "a")
    with pytest.raises(pentimento.InputError, match="follows task 'a'"):
        fit(
            Model(),
            RecorderCallback(tmp_path / "new", layers="body"),
            "b",
            checkpoint=tmp_path / "b/last.ckpt",
        )
    callback = RecorderCallback(tmp_path / "run", layers="body")
    callback.set_task("a", *data("a"))
    longer = trainer([callback])
    longer.fit_loop.max_epochs = 5
    with pytest.raises(pentimento.InputError, match="task 'b', which came after this checkpoint"):
        longer.fit(Model(), data("a")[0], ckpt_path=tmp_path / "a/last.ckpt")


def test_the_example_can_be_run_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = str(Path(__file__).parents[2] / "examples/lightning_callback.py")
    first, second = (runpy.run_path(example)["result"] for _ in range(2))
    assert first.live.sel(task="high", phase=3) > 0.9
    assert first.live.equals(second.live)


def test_a_regression_task_is_scored_as_the_model_scores_it(tmp_path):
    class Regressor(Model):
        def training_step(self, batch, index):
            return nn.functional.mse_loss(self(batch[0]), batch[1]) / 4

    model, callback, inputs = (
        Regressor(),
        RecorderCallback(tmp_path, layers="body", allow_overlap=True),
        torch.randn(200, 8),
    )
    for name, targets in (("a", inputs[:, :3]), ("b", inputs[:, 3:6])):
        train, model.task = DataLoader(TensorDataset(inputs, targets), 20), name
        callback.set_task(name, train, (inputs, targets), head=f"heads.{name}", objective="regression")
        trainer([callback]).fit(model, train)
    expected = r2_score(inputs[:, :3].numpy(), model.heads["a"](model.eval().body(inputs)).detach().numpy())
    assert pentimento.diagnose(tmp_path).live.sel(task="a", phase=2).item() == pytest.approx(expected, abs=1e-5)


def test_the_manuals_fragment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks, quiet = {name: data(name) for name in NAMES}, partial(lightning.Trainer, enable_progress_bar=False)
    run_fragment("docs/continual/integrations.md", "RecorderCallback", model=Model(), tasks=tasks, Trainer=quiet)
    result = pentimento.diagnose("runs/mine", repair=False)
    assert result.onset.values.ravel().tolist() == [1, 2, 3]
    assert result.live.sel(task="a", phase=1) > 0.6


class Hooked(Model):
    """Inputs come raw, and are normalised on the device. Noise is added only in training."""

    def on_before_batch_transfer(self, batch, index):
        return batch[0] - 100, batch[1]

    def on_after_batch_transfer(self, batch, index):
        return batch[0] / 10 + self.trainer.training * torch.randn_like(batch[0]) / 10, batch[1]


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true"])
def test_live_is_what_the_trainer_would_predict(precision, tmp_path):
    class Predicting(Hooked):
        def predict_step(self, batch, index):
            return self(batch[0]).argmax(1) == batch[1]

    model, callback = Predicting(), RecorderCallback(tmp_path, layers="body", allow_overlap=True)
    train, test = (DataLoader(TensorDataset(10 * data(name)[1][0] + 100, data(name)[1][1]), 20) for name in "aa")
    for name in "ab":
        model.task = name
        callback.set_task(
            name, train, test, head=model.heads[name], forward=lambda x, at=name: model.heads[at](model.body(x))
        )
        (fitting := trainer([callback], precision=precision)).fit(model, train)
    model.task = "a"
    right = torch.cat(fitting.predict(model, test)).double().mean().item()
    result = pentimento.diagnose(tmp_path, repair=False).sel(task="a", phase=2)
    assert (result["live"].item(), result["stand_in"].item()) == (right, 0)
    assert result["continual"].item() == pytest.approx(right, abs=0.03)


@pytest.mark.parametrize("how", ["callback", "tuner"])
def test_the_rate_finder_is_no_part_of_the_record(how, tmp_path):
    model, callback = Model(), RecorderCallback(tmp_path / "run", layers="body")
    model.lr, short = 0.1, {"max_lr": 0.1, "early_stop_threshold": None}
    for name in "ab":
        model.task, (train, test) = name, data(name)
        callback.set_task(name, train, test, head=model.heads[name])
        finder = [LearningRateFinder(num_training_steps=5, **short)] * (how == "callback")
        fitting = trainer([callback, *finder], default_root_dir=tmp_path)
        if how == "tuner":
            Tuner(fitting).lr_find(model, train, num_training=5, **short)
        fitting.fit(model, train)
    assert pentimento.diagnose(callback.path, repair=False)["onset"].values.tolist() == [[1, 2]]
    np.testing.assert_allclose(
        arrays_in(callback.path, "body")["b/2/test"], model.eval().body(test[0]).detach(), atol=1e-5
    )


class Shared(Model):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict(dict.fromkeys(NAMES, nn.Linear(12, 9)))


@pytest.mark.parametrize("kind", [Model, Shared])
def test_repair_after_each_fit_leaves_learning_alone_also_with_a_new_callback(kind, tmp_path):
    def task(name):
        (train, test), first = data(name), 3 * NAMES.index(name) * (kind is Shared)
        inputs, labels = train.dataset.tensors
        return DataLoader(TensorDataset(inputs, labels + first), 20), (test[0], test[1] + first)

    def run(folder, **options):
        model = kind()
        for model.task in NAMES:
            callback = RecorderCallback(folder, layers="body", resume=True, **options)
            callback.set_task(model.task, *task(model.task), head=f"heads.{model.task}")
            trainer([callback]).fit(model.train(), task(model.task)[0])
        return model.eval()

    plain, model = run(tmp_path / "plain"), run(tmp_path / "repaired", repair=True, exemplars=5)
    assert all(map(torch.equal, plain.body.parameters(), model.body.parameters()))
    offline = pentimento.realign(tmp_path / "plain", exemplars=5, shared_head=kind is Shared)
    assert offline["saved"].mean() > offline["live"].mean()
    for model.task in offline["task"].values:
        inputs, labels = task(model.task)[1]
        assert (model(inputs).argmax(1) == labels).double().mean() == pytest.approx(
            offline["saved"].sel(task=model.task)
        )


def test_a_script_that_repairs_can_be_run_again_from_its_checkpoints(tmp_path):
    def script():
        model, callback = Model(), RecorderCallback(tmp_path / "run", layers="body", resume=True, repair=True)
        for name in NAMES:
            last = tmp_path / name / "last.ckpt"
            fit(model, callback, name, last.parent, last if last.exists() else None)
        return model

    first, again = script(), script()
    plain = Model()
    for name in NAMES:
        fit(plain, None, name)
    assert not torch.equal(first.heads["a"].weight, plain.heads["a"].weight)
    assert all(map(torch.equal, first.parameters(), again.parameters()))
