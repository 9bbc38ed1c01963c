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

from pentimento.common import InputError, Progress, atomic_write
from pentimento.common.images.imageset import ImageSet
from pentimento.common.images.splits import TaskImages, split_tasks
from pentimento.common.pytorch.device import resolve_device
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.continual.pytorch.reading.examples import DataSubset
from pentimento.continual.pytorch.reading.heads import Head
from pentimento.continual.pytorch.recording.recorder import Recorder
from pentimento.continual.runs.store import Store
from pentimento.papers.training.checkpoint import load_checkpoint, save_checkpoint
from pentimento.papers.training.network import Network
from pentimento.papers.training.settings import DEFAULT_STRENGTH, TrainingSettings
from pentimento.papers.training.strategies import EWC, LwF, Replay, Strategy, SynapticIntelligence

CHECKPOINT = "checkpoint.safetensors"
_PRETRAINING_SETTINGS = ("width", "pretrain_epochs", "batch_size", "lr", "seed", "pretrain_data", "precision")
"""Runs that agree on these can share their pretraining. Their values, in this order, name the stored file."""
_IMPLICIT_SETTINGS = {"scenario": "task", "precision": "float32"}
"""What a run's settings mean where they leave these out."""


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
    settings = protocol.to_stored_settings() | {"data": images.fingerprint()}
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
        recorder = Recorder(
            trainer.network,
            folder,
            resume=True,
            settings=settings,
            layers="body",
            max_examples=None,
            shared_head=True if protocol.one_head else None,
        )
        trainer.pretrain(cache / _name_pretrained_file(settings) if cache else None)
        _learn_and_record(trainer, recorder, tasks)
    shutil.rmtree(folder / "inputs", ignore_errors=True)
    return {"seconds": trainer.seconds, "bytes": sum(tensor.nbytes for tensor in trainer.strategy.state.values())}


def _name_pretrained_file(settings: dict[str, Any]) -> str:
    values = [settings[name] for name in _PRETRAINING_SETTINGS if name in settings]
    digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()
    return f"pretrained-{digest[:16]}.safetensors"


def _learn_and_record(trainer: "_Trainer", recorder: Recorder, tasks: Sequence[TaskImages]) -> None:
    """Learn the tasks that the recorder does not have yet."""

    def get_recorder_arguments(index: int) -> tuple[str, Any, DataSubset]:
        task = tasks[index]
        test_data = DataSubset((task.test_images, task.test_labels), task.test_rows)
        return f"task {index + 1}", (task.train_images, task.train_labels), test_data

    # A resumed recorder must be shown the finished tasks again. For feature transfer it watches the later ones too.
    n_learned = len(recorder.learned)
    for index in range(len(tasks) if trainer.protocol.transfer else n_learned):
        recorder.watch(*get_recorder_arguments(index), head=trainer.get_head(index))
    for index in range(n_learned, len(tasks)):
        with recorder.task(*get_recorder_arguments(index), head=trainer.get_head(index)):
            trainer.learn(index + 1)


class _Trainer:
    """The network, its strategy and their place in the run: `epoch` epochs of `phase` are done.

    Phase 0 is pretraining, and phase p learns the task with the index p − 1.
    """

    def __init__(
        self,
        protocol: TrainingSettings,
        tasks: Sequence[ImageSet],
        pretraining: ImageSet | None,
        checkpoint: Path,
        device: str,
        progress: Progress,
    ) -> None:
        self.protocol = protocol
        self.checkpoint = checkpoint
        self.device = device
        self.progress = progress
        self.data_by_phase = [pretraining, *tasks]
        self.epochs_by_phase = [protocol.pretrain_epochs] + [protocol.epochs] * len(tasks)
        self.examples_by_phase = [
            n_epochs * len(data.train_labels) if data else 0
            for n_epochs, data in zip(self.epochs_by_phase, self.data_by_phase, strict=True)
        ]
        self.classes = [np.unique(task.train_labels) for task in tasks]

        torch.manual_seed(protocol.seed)
        self.network = Network(protocol.width, list(map(len, self.classes)), protocol.one_head).to(device)
        self._seed(0)  # So that pretraining does not depend on how many heads were drawn.
        n_pretraining_classes = int(pretraining.train_labels.max()) + 1 if pretraining else 1
        self.pretraining_head = nn.Linear(protocol.width, n_pretraining_classes).to(device)
        # These keys name the groups of a stored checkpoint.
        self.modules: dict[str, nn.Module] = {
            "body": self.network.body,
            "heads": self.network.heads,
            "first_head": self.pretraining_head,
        }
        self.strategy = _build_strategy(protocol, self.network)

        self.phase = 0
        self.epoch = 0
        self.seconds = 0.0
        self.stored_adam_state: dict[str, torch.Tensor] = {}
        if checkpoint.exists():
            self._load()

    def get_head(self, task: int) -> Head:
        """Return a task's head, for the recorder. A growing one has rows for the tasks that have been begun."""
        if not self.protocol.one_head:
            return self.network.heads[task]
        return lambda: (*self.network.heads.join_layers(self.phase), np.concatenate(self.classes[: self.phase]))

    def pretrain(self, shared: Path | None) -> None:
        """Finish phase 0, or take it from the file `shared`."""
        if self.phase > 0 or not self.epochs_by_phase[0]:
            return
        if shared and shared.exists():
            groups, _ = load_checkpoint(shared, self.device)
            self.network.body.load_state_dict(groups["body"])
            return
        self.learn(0)
        if shared:
            with atomic_write(shared) as temporary:
                shutil.copyfile(self.checkpoint, temporary)

    def learn(self, phase: int) -> None:
        """Run the epochs of `phase` that are still to do, with a fresh Adam for each phase."""
        if phase != self.phase:
            self.phase = phase
            self.epoch = 0
            self.stored_adam_state = {}
        is_pretraining = phase == 0
        task = phase - 1
        images, labels = self._load_phase_data()
        strategy = Strategy(self.network.body, self.network.heads) if is_pretraining else self.strategy
        optimizer = self._build_optimizer()
        clock = time.process_time if self.device == "cpu" else time.perf_counter

        while self.epoch < self.epochs_by_phase[phase]:
            started = clock()
            self._seed(phase, self.epoch + 1)
            if self.epoch == 0:
                strategy.begin(task, images)
            self._train_epoch(images, labels, strategy, optimizer)
            self.epoch += 1
            if self.epoch == self.epochs_by_phase[phase]:
                strategy.end(task, images, labels)
            if not is_pretraining:
                self.seconds += clock() - started
            self._save(optimizer)

    def _load_phase_data(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Put the phase's training images on the device, with their labels numbered from 0."""
        data = self.data_by_phase[self.phase]
        assert data is not None
        labels = data.train_labels
        if self.phase > 0:
            labels = self.classes[self.phase - 1].searchsorted(labels)
        return torch.as_tensor(data.train_images).to(self.device), torch.as_tensor(labels).to(self.device)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        parameters = [*self.network.parameters(), *self.pretraining_head.parameters()]
        optimizer = torch.optim.Adam(parameters, self.protocol.lr, fused=True)
        for key, value in self.stored_adam_state.items():
            index, name = key.split("/")
            parameter = parameters[int(index)]
            # The fused update needs each moment laid out in memory as its parameter is.
            optimizer.state[parameter][name] = torch.empty_like(parameter).copy_(value) if value.ndim else value
        return optimizer

    def _train_epoch(
        self, images: torch.Tensor, labels: torch.Tensor, strategy: Strategy, optimizer: torch.optim.Optimizer
    ) -> None:
        task = self.phase - 1
        batch_size = self.protocol.batch_size
        if self.phase > 0 and self.protocol.task_batch_size:
            batch_size = self.protocol.task_batch_size
        n_done = sum(self.examples_by_phase[: self.phase]) + self.epoch * len(labels)

        for rows in torch.randperm(len(labels)).split(batch_size):
            optimizer.zero_grad()
            features = self._compute_features(images[rows])
            loss = self._compute_loss(features, labels[rows]) + strategy.loss(task, features, rows)
            loss.backward()
            strategy.step(optimizer)
            n_done += len(rows)
            self.progress(n_done, sum(self.examples_by_phase))
        if not loss.isfinite():
            raise InputError(f"Training diverged in phase {self.phase}. Lower the learning rate or the strength.")

    def _compute_features(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.protocol.precision == "bfloat16"):
            return self.network(images).float()

    def _compute_loss(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.phase == 0:
            return F.cross_entropy(self.pretraining_head(features), labels)
        heads = self.network.heads
        task = self.phase - 1
        if self.protocol.loss_over == "current":
            return F.cross_entropy(heads[task](features), labels)
        return F.cross_entropy(heads.logits(task, features), labels + heads.count_earlier_classes(task))

    def _seed(self, *position: int) -> None:
        """Seed PyTorch by the run's seed and a position in the run, so that a resumed run draws the same numbers."""
        sequence = np.random.SeedSequence(self.protocol.seed, spawn_key=position)
        torch.manual_seed(int(sequence.generate_state(1)[0]))

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        adam_state = {}
        for index, moments in optimizer.state_dict()["state"].items():
            for name, value in moments.items():
                adam_state[f"{index}/{name}"] = value
        groups = {name: module.state_dict() for name, module in self.modules.items()}
        groups |= {"strategy": self.strategy.state, "adam": adam_state}
        save_checkpoint(self.checkpoint, groups, {"phase": self.phase, "epoch": self.epoch, "seconds": self.seconds})

    def _load(self) -> None:
        groups, notes = load_checkpoint(self.checkpoint, self.device)
        for name, module in self.modules.items():
            module.load_state_dict(groups[name])
        self.strategy.state = groups.get("strategy", {})
        self.stored_adam_state = groups.get("adam", {})
        self.phase = notes["phase"]
        self.epoch = notes["epoch"]
        self.seconds = notes["seconds"]


def _build_strategy(protocol: TrainingSettings, network: Network) -> Strategy:
    strength = DEFAULT_STRENGTH[protocol.strategy] if protocol.strength is None else protocol.strength
    if protocol.strategy == "replay":
        return Replay(network.body, network.heads, strength, protocol.memory)
    strategy_class = {"none": Strategy, "ewc": EWC, "si": SynapticIntelligence, "lwf": LwF}[protocol.strategy]
    return strategy_class(network.body, network.heads, strength)


def _check_same_run(folder: Path, settings: dict[str, object]) -> None:
    if not Store.exists(folder):
        return
    stored = _IMPLICIT_SETTINGS | Store(folder).manifest.settings
    for name, value in (_IMPLICIT_SETTINGS | settings).items():
        if stored.get(name) != value:
            raise InputError(
                f"{folder} holds a run with {name} = {stored.get(name)}, not {value}. "
                "Use the same settings to resume it, or another folder."
            )
