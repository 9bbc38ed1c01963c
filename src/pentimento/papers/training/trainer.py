"""Training the network on a task sequence, recording as it goes."""

import hashlib
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from pentimento.common import InputError, Progress, atomic
from pentimento.common.images.imageset import ImageSet
from pentimento.common.images.splits import split_tasks
from pentimento.common.pytorch.device import resolve_device
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.continual.pytorch.reading.examples import Part
from pentimento.continual.pytorch.reading.heads import Head
from pentimento.continual.pytorch.recording.recorder import Recorder
from pentimento.continual.runs.store import Store
from pentimento.papers.training.checkpoint import load_checkpoint, save_checkpoint
from pentimento.papers.training.network import Network
from pentimento.papers.training.settings import DEFAULT_STRENGTH, TrainingSettings
from pentimento.papers.training.strategies import EWC, LwF, Replay, Strategy, SynapticIntelligence

CHECKPOINT = "checkpoint.safetensors"
_PRETRAINING_SETTINGS = ("width", "pretrain_epochs", "batch_size", "lr", "seed", "pretrain_data", "precision")


def train(
    protocol: TrainingSettings,
    images: ImageSet,
    pretraining: ImageSet | None,
    folder: Path,
    *,
    device: str | None = None,
    cache: Path | None = None,
    progress: Progress = lambda done, total: None,
) -> dict[str, float]:
    """Pretrain, then learn tasks cut from `images`, recording the run in `folder`.

    Phase 0 is the end of pretraining, whose task is not recorded. Every epoch is seeded by its place in the
    run and ends in a checkpoint, so calling this again after a kill gives the same result to the bit, on the
    same device and thread count. Runs given the same `cache` folder share their pretraining.

    Returns the `seconds` spent learning the tasks and the `bytes` that the strategy keeps.
    """
    if protocol.pretrain_epochs and pretraining is None:
        raise InputError("There is no data to pretrain on. Give --pretrain-data, or --pretrain-epochs 0.")
    pretraining = pretraining if protocol.pretrain_epochs else None
    settings = protocol.described() | {"data": images.fingerprint()}
    settings["pretrain_data"] = pretraining.fingerprint() if pretraining else None
    _check_same_run(folder, settings)
    tasks = split_tasks(
        images,
        tasks=protocol.tasks,
        seed=protocol.seed,
        classes_per_task=protocol.classes_per_task,
        images_per_class=protocol.images_per_class,
        validation=protocol.validation,
        renumber=not protocol.one_head,
    )
    device = resolve_device(device)
    with preserve_rng_state(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        trainer = _Trainer(protocol, tasks, pretraining, folder / CHECKPOINT, device, progress)
        options: dict[str, Any] = {"layers": "body", "max_examples": None, "shared_head": protocol.one_head or None}
        recorder = Recorder(trainer.network, folder, resume=True, settings=settings, **options)
        pretraining_settings = [settings[name] for name in _PRETRAINING_SETTINGS if name in settings]
        key = hashlib.sha256(json.dumps(pretraining_settings).encode()).hexdigest()
        trainer.pretrain(cache / f"pretrained-{key[:16]}.safetensors" if cache else None)
        names = [f"task {number}" for number in range(1, len(tasks) + 1)]
        data = [
            ((task.train_images, task.train_labels), Part((task.test_images, task.test_labels), task.test_rows))
            for task in tasks
        ]
        for number in range(len(tasks) if protocol.transfer else len(recorder.learned)):
            recorder.watch(names[number], *data[number], head=trainer.head(number))
        for number in range(len(recorder.learned), len(tasks)):
            with recorder.task(names[number], *data[number], head=trainer.head(number)):
                trainer.learn(number + 1)
    shutil.rmtree(folder / "inputs", ignore_errors=True)
    return {"seconds": trainer.seconds, "bytes": sum(tensor.nbytes for tensor in trainer.strategy.state.values())}


class _Trainer:
    """The network, its strategy and their place in the run: `epoch` epochs of `phase` are done."""

    def __init__(
        self,
        protocol: TrainingSettings,
        tasks: Sequence[ImageSet],
        pretraining: ImageSet | None,
        checkpoint: Path,
        device: str,
        progress: Progress,
    ) -> None:
        self.protocol, self.checkpoint, self.device, self.progress = protocol, checkpoint, device, progress
        self.data = [pretraining, *tasks]
        self.epochs = [protocol.pretrain_epochs] + [protocol.epochs] * len(tasks)
        torch.manual_seed(protocol.seed)
        self.classes = [np.unique(task.train_labels) for task in tasks]
        self.network = Network(protocol.width, list(map(len, self.classes)), protocol.one_head).to(device)
        self._seed(0)
        classes = int(pretraining.train_labels.max()) + 1 if pretraining else 1
        self.first_head = nn.Linear(protocol.width, classes).to(device)
        body, heads = self.network.body, self.network.heads
        self.parts: dict[str, nn.Module] = {"body": body, "heads": heads, "first_head": self.first_head}
        self.strategy = _strategy(protocol, self.network)
        self.phase, self.epoch, self.seconds = 0, 0, 0.0
        self.adam: dict[str, torch.Tensor] = {}
        if checkpoint.exists():
            groups, notes = load_checkpoint(checkpoint, device)
            for name, part in self.parts.items():
                part.load_state_dict(groups[name])
            self.strategy.state, self.adam = groups.get("strategy", {}), groups.get("adam", {})
            self.phase, self.epoch, self.seconds = notes["phase"], notes["epoch"], notes["seconds"]

    def head(self, task: int) -> Head:
        """A task's head, for the recorder. A growing one has rows for the tasks that have been begun."""
        if not self.protocol.one_head:
            return self.network.heads[task]
        return lambda: (*self.network.heads.grown(self.phase), np.concatenate(self.classes[: self.phase]))

    def pretrain(self, shared: Path | None) -> None:
        """Finish phase 0, or take it from the file `shared`."""
        if self.phase > 0 or not self.epochs[0]:
            return
        if shared and shared.exists():
            self.network.body.load_state_dict(load_checkpoint(shared, self.device)[0]["body"])
            return
        self.learn(0)
        if shared:
            with atomic(shared) as temporary:
                shutil.copyfile(self.checkpoint, temporary)

    def learn(self, phase: int) -> None:
        """Run the epochs of `phase` that are still to do, with a fresh Adam for each phase."""
        if phase != self.phase:
            self.phase, self.epoch, self.adam = phase, 0, {}
        data, task = self.data[phase], phase - 1
        assert data is not None
        numbered = self.classes[task].searchsorted(data.train_labels) if phase else data.train_labels
        images, labels = (torch.as_tensor(array).to(self.device) for array in (data.train_images, numbered))
        strategy = self.strategy if phase else Strategy(self.network.body, self.network.heads)
        parameters = [*self.network.parameters(), *self.first_head.parameters()]
        optimizer = torch.optim.Adam(parameters, self.protocol.lr, fused=True)
        for key, value in self.adam.items():
            number, name = key.split("/")
            parameter = parameters[int(number)]
            # The fused update needs each moment laid out in memory as its parameter is.
            optimizer.state[parameter][name] = torch.empty_like(parameter).copy_(value) if value.ndim else value
        sizes = (len(each.train_labels) if each else 0 for each in self.data)
        work = [epochs * size for epochs, size in zip(self.epochs, sizes, strict=True)]
        batch_size = (self.protocol.task_batch_size if phase else None) or self.protocol.batch_size
        while self.epoch < self.epochs[phase]:
            clock = time.process_time if self.device == "cpu" else time.perf_counter
            started, done = clock(), sum(work[:phase]) + self.epoch * len(labels)
            self._seed(phase, self.epoch + 1)
            if self.epoch == 0:
                strategy.begin(task, images)
            for rows in torch.randperm(len(labels)).split(batch_size):
                optimizer.zero_grad()
                features = self._features(images[rows])
                loss = self._loss(task, features, labels[rows]) + strategy.loss(task, features, rows)
                loss.backward()
                strategy.step(optimizer)
                done += len(rows)
                self.progress(done, sum(work))
            if not loss.isfinite():
                raise InputError(f"Training diverged in phase {phase}. Lower the learning rate or the strength.")
            self.epoch += 1
            if self.epoch == self.epochs[phase]:
                strategy.end(task, images, labels)
            self.seconds += clock() - started if phase else 0.0
            self._save(optimizer)

    def _features(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.protocol.precision == "bfloat16"):
            return self.network(images).float()

    def _loss(self, task: int, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        heads = self.network.heads
        if task >= 0 and self.protocol.loss_over == "all":
            return F.cross_entropy(heads.logits(task, features), labels + heads.first_column(task))
        return F.cross_entropy((heads[task] if task >= 0 else self.first_head)(features), labels)

    def _seed(self, *place: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence(self.protocol.seed, spawn_key=place).generate_state(1)[0]))

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        moments = optimizer.state_dict()["state"]
        adam = {f"{number}/{name}": value for number, state in moments.items() for name, value in state.items()}
        groups = {name: part.state_dict() for name, part in self.parts.items()}
        notes = {"phase": self.phase, "epoch": self.epoch, "seconds": self.seconds}
        save_checkpoint(self.checkpoint, groups | {"strategy": self.strategy.state, "adam": adam}, notes)


def _strategy(protocol: TrainingSettings, network: Network) -> Strategy:
    strength = DEFAULT_STRENGTH[protocol.strategy] if protocol.strength is None else protocol.strength
    if protocol.strategy == "replay":
        return Replay(network.body, network.heads, strength, protocol.memory)
    kind = {"none": Strategy, "ewc": EWC, "si": SynapticIntelligence, "lwf": LwF}[protocol.strategy]
    return kind(network.body, network.heads, strength)


def _check_same_run(folder: Path, settings: dict[str, object]) -> None:
    stored = Store(folder).manifest.settings if Store.exists(folder) else settings
    stored, settings = ({"scenario": "task", "precision": "float32", **each} for each in (stored, settings))
    for name, value in settings.items():
        if stored.get(name) != value:
            raise InputError(
                f"{folder} holds a run with {name} = {stored.get(name)}, not {value}. "
                "Use the same settings to resume it, or another folder."
            )
