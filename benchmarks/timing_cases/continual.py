"""Recorded runs: diagnosis, repair, recording from PyTorch, and the calls on results."""

import copy
import io
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import pentimento
from timing_cases import SEED, Workload, case, new_folder

Run = dict[str, Any]
# The peer's search for a penalty starts at this index, 10⁻⁴, and fits to this tolerance.
FIRST_STRENGTH = 8
TOLERANCE = 1e-5
PROBES = "scikit-learn probes with the same search, and SciPy's Procrustes"


def make_run(large: bool, folder: Path) -> tuple[Run, Path, str]:
    """Return a run with a head for each task, its `.npz` file, and its description."""
    from diagnosis import synthetic

    tasks, examples, units = (6, 3000, 256) if large else (3, 300, 32)
    run = synthetic(tasks, examples, units)
    path = folder / "run.npz"
    np.savez(path, **run)
    return run, path, f"{tasks} tasks, {examples:,} examples each, {units} features"


def count_tasks(run: Run) -> int:
    return sum(key.endswith("/onset") for key in run)


def diagnose_with_peers(run: Run) -> None:
    """Fit a probe for every task and phase, and align each later phase with the task's onset."""
    from diagnosis import peer_probe, peer_procrustes

    n_tasks = count_tasks(run)
    for task in range(n_tasks):
        for phase in range(task, n_tasks + 1):
            train = run[f"{task}/{phase}/train"]
            peer_probe(train, run[f"{task}/labels_train"], FIRST_STRENGTH, TOLERANCE, "float32")
            if phase > task + 1:
                peer_procrustes(train, run[f"{task}/{task + 1}/train"], run[f"{task}/{phase}/test"])


@case
def diagnose(large: bool, folder: Path) -> Workload:
    run, path, description = make_run(large, folder)
    command = ["diagnose", path, "--no-repair", "--out", folder / "out"]
    call = partial(pentimento.diagnose, run, repair=False)
    return Workload(description, PROBES, partial(diagnose_with_peers, run), call, command)


@case
def diagnose_with_repair(large: bool, folder: Path) -> Workload:
    run, _, description = make_run(large, folder)
    diagnose_alone = partial(pentimento.diagnose, run, repair=False)
    return Workload(description, "the diagnosis alone", diagnose_alone, partial(pentimento.diagnose, run))


@case
def realign(large: bool, folder: Path) -> Workload:
    from diagnosis import peer_probe

    run, path, description = make_run(large, folder)
    n_tasks = count_tasks(run)

    def refit_heads() -> None:
        for task in range(n_tasks):
            peer_probe(
                run[f"{task}/{n_tasks}/train"], run[f"{task}/labels_train"], FIRST_STRENGTH, TOLERANCE, "float32"
            )

    baseline = "a tuned scikit-learn probe for each task, on all its data"
    call = partial(pentimento.realign, run, exemplars=5)
    command = ["repair", path, "--exemplars", 5, "--out", folder / "out"]
    return Workload(description, baseline, refit_heads, call, command, statuses=(0, 4))


@case
def realign_shared_head(large: bool, folder: Path) -> Workload:
    from limits import run_of
    from sklearn.linear_model import LogisticRegression

    classes, tasks, units = (400, 100, 96) if large else (20, 5, 32)
    run = run_of(classes, tasks, units, SEED)
    features = np.concatenate([run[f"{task}/{tasks}/train"] for task in range(tasks)])
    labels = np.concatenate([run[f"{task}/labels_train"] for task in range(tasks)])
    return Workload(
        f"{classes} classes in {tasks} tasks, {units} features",
        "one scikit-learn fit on all the data",
        partial(LogisticRegression().fit, features, labels),
        partial(pentimento.realign, run, shared_head=True),
    )


@case
def compare(large: bool, folder: Path) -> Workload:
    first, first_path, description = make_run(large, folder)
    # The second method has the same examples, with its features clipped.
    second = {key: array.clip(max=1) if key.endswith(("/train", "/test")) else array for key, array in first.items()}
    second_path = folder / "second.npz"
    np.savez(second_path, **second)
    return Workload(
        f"two runs of {description}",
        PROBES,
        lambda: [diagnose_with_peers(run) for run in (first, second)],
        partial(pentimento.compare, {"first": first_path, "second": second_path}),
        ["compare", first_path, second_path, "--out", folder / "out"],
    )


@case
def procrustes_map(large: bool, folder: Path) -> Workload:
    from diagnosis import peer_procrustes

    run, _, description = make_run(large, folder)
    last = count_tasks(run)
    peer = partial(peer_procrustes, run[f"0/{last}/train"], run["0/1/train"], run[f"0/{last}/test"])
    return Workload(description, "SciPy's Procrustes", peer, partial(pentimento.procrustes_map, run, "0"))


class TorchTasks:
    """Three classification tasks, and a two-layer network with a head for each."""

    epochs = 5
    batch_size = 64

    def __init__(self, large: bool) -> None:
        import torch
        from torch import nn

        examples, self.units = (5000, 512) if large else (500, 32)
        self.description = f"3 tasks, {examples:,} examples each, {self.units} features, {self.epochs} epochs"
        torch.manual_seed(SEED)
        self.initial = nn.Sequential(nn.Linear(64, self.units), nn.ReLU(), nn.Linear(self.units, self.units), nn.ReLU())
        self.data = {}
        for name in "abc":
            labels = torch.arange(2 * examples) % 5
            inputs = 0.4 * torch.randn(5, 64)[labels] + torch.randn(2 * examples, 64)
            self.data[name] = (inputs[:examples], labels[:examples]), (inputs[examples:], labels[examples:])

    def fit(self, body: Any, head: Any, train: Any) -> None:
        import torch

        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()])
        batches = list(zip(train[0].split(self.batch_size), train[1].split(self.batch_size), strict=True))
        for inputs, labels in batches * self.epochs:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(body(inputs)), labels).backward()
            optimizer.step()

    def train(self, watch: Callable[[Any], Callable[..., Any]] | None = None) -> None:
        """Train a copy of the network on all tasks. `watch(body)` gives a context manager for each task."""
        from torch import nn

        body = copy.deepcopy(self.initial)
        enter_task = watch(body) if watch else lambda *_, **__: nullcontext()
        for name, (train, test) in self.data.items():
            head = nn.Linear(self.units, 5)
            with enter_task(name, train, test, head=head):
                self.fit(body, head, train)


@case
def recorder(large: bool, folder: Path) -> Workload:
    tasks = TorchTasks(large)
    call = partial(tasks.train, lambda body: pentimento.Recorder(body, new_folder(folder)).task)
    return Workload(tasks.description, "the same training without it", tasks.train, call)


@case
def realigner(large: bool, folder: Path) -> Workload:
    def watch(body: Any) -> Callable[..., Any]:
        realigner = pentimento.Realigner(body)
        return lambda name, train, _, head: realigner.task(name, train, head=head)

    tasks = TorchTasks(large)
    return Workload(tasks.description, "the same training without it", tasks.train, partial(tasks.train, watch))


@case
def lightning_callback(large: bool, folder: Path) -> Workload:
    import lightning
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from pentimento.integrations.lightning import RecorderCallback

    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    tasks = TorchTasks(large)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)

    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.body = copy.deepcopy(tasks.initial)
            self.heads = torch.nn.ModuleDict({name: torch.nn.Linear(tasks.units, 5) for name in tasks.data})
            self.task = "a"

        def forward(self, inputs: Any) -> Any:
            return self.heads[self.task](self.body(inputs))

        def training_step(self, batch: Any, _: int) -> Any:
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    def fit(record: bool) -> None:
        model = Model()
        callbacks = [RecorderCallback(new_folder(folder), layers="body")] if record else []
        for name, (train, test) in tasks.data.items():
            model.task = name
            for callback in callbacks:
                callback.set_task(name, train, test, head=f"heads.{name}")
            trainer = lightning.Trainer(max_epochs=tasks.epochs, callbacks=list(callbacks), **quiet)
            trainer.fit(model, DataLoader(TensorDataset(*train), tasks.batch_size))

    return Workload(tasks.description, "the same training without it", partial(fit, False), partial(fit, True))


@case
def diagnose_finetuning(large: bool, folder: Path) -> Workload:
    import torch
    from diagnosis import peer_probe, peer_procrustes

    tasks = TorchTasks(large)
    train, test = tasks.data["a"]
    before = copy.deepcopy(tasks.initial)
    head = torch.nn.Linear(tasks.units, 5)
    tasks.fit(before, head, train)
    after = copy.deepcopy(before)
    tasks.fit(after, torch.nn.Linear(tasks.units, 5), tasks.data["b"][0])

    @torch.no_grad()
    def run_peers() -> None:
        features = [model(train[0]).numpy() for model in (before, after)]
        for model_features in features:
            peer_probe(model_features, train[1].numpy(), FIRST_STRENGTH, TOLERANCE, "float32")
        peer_procrustes(features[1], features[0], after(test[0]).numpy())

    models = [torch.nn.Sequential(body, copy.deepcopy(head)) for body in (before, after)]
    call = partial(pentimento.diagnose_finetuning, *models, train, test, head="1")
    return Workload(f"{len(train[0]):,} examples, {tasks.units} features", PROBES, run_peers, call)


@cache
def make_diagnosis(large: bool) -> tuple[Any, str]:
    from diagnosis import synthetic

    tasks = 30 if large else 3
    return pentimento.diagnose(synthetic(tasks, 100, 16)), f"a diagnosis of {tasks} tasks"


def draw_plain_figures(count: int, render: bool) -> None:
    from matplotlib.figure import Figure

    for _ in range(count):
        figure = Figure()
        figure.subplots().plot(np.arange(30))
        if render:
            figure.savefig(io.BytesIO(), format="png", dpi=144)


def to_pandas(result: Any) -> list[Any]:
    return [variable.to_series() for variable in result.data_vars.values() if variable.ndim]


@case
def save_result(large: bool, folder: Path) -> Workload:
    result, description = make_diagnosis(large)
    peer = partial(result.to_netcdf, folder / "plain.nc", engine="h5netcdf")
    return Workload(description, "xarray's `to_netcdf`", peer, partial(pentimento.save_result, result, folder / "a.nc"))


@case
def load_result(large: bool, folder: Path) -> Workload:
    import xarray as xr

    result, description = make_diagnosis(large)
    path = folder / "result.nc"
    pentimento.save_result(result, path)
    peer = partial(xr.load_dataset, path, engine="h5netcdf")
    return Workload(description, "xarray's `load_dataset`", peer, partial(pentimento.load_result, path))


@case
def summary(large: bool, folder: Path) -> Workload:
    result, description = make_diagnosis(large)
    baseline = "converting each variable to pandas"
    return Workload(description, baseline, partial(to_pandas, result), partial(pentimento.summary, result))


@case
def tables(large: bool, folder: Path) -> Workload:
    result, description = make_diagnosis(large)
    baseline = "converting each variable to pandas"
    return Workload(description, baseline, partial(to_pandas, result), partial(pentimento.tables, result))


@case
def figures(large: bool, folder: Path) -> Workload:
    result, description = make_diagnosis(large)
    baseline = partial(draw_plain_figures, len(pentimento.figures(result)), render=False)
    return Workload(description, "as many one-line Matplotlib figures", baseline, partial(pentimento.figures, result))


@case
def write_report(large: bool, folder: Path) -> Workload:
    result, description = make_diagnosis(large)
    baseline = partial(draw_plain_figures, len(pentimento.figures(result)), render=True)
    call = partial(pentimento.write_report, result, folder / "report.html")
    return Workload(description, "as many one-line Matplotlib figures, as PNG", baseline, call)


@case
def save_heads(large: bool, folder: Path) -> Workload:
    from limits import run_of
    from safetensors.numpy import save_file

    classes, units = (100, 256) if large else (20, 32)
    result = pentimento.realign(run_of(classes, 5, units, SEED), shared_head=True)
    arrays = {name: result[name].values.astype(np.float32, order="C") for name in ("shared_weight", "shared_bias")}
    return Workload(
        f"{classes} classes, {units} features",
        "safetensors' `save_file`",
        partial(save_file, arrays, folder / "plain.safetensors"),
        partial(pentimento.save_heads, result, folder / "heads.safetensors"),
    )


@case
def demo(large: bool, folder: Path) -> Workload:
    pentimento.simulate(workers=1)  # This compiles the simulation, and caches it for the command.
    command = ["demo", "--out", folder / "out"]
    imports = "import matplotlib.figure, numba, sklearn.datasets, xarray"
    baseline = "importing its libraries"
    return Workload("the bundled digits", baseline, lambda: None, None, command, imports, has_sizes=False)
