"""Recording a model's features and heads around each task of a user's own training loop."""

import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike
from pentimento.deep.examples import check_limit, draw, freeze, thaw
from pentimento.deep.features import OUTPUT, Forward, Pool, Tap
from pentimento.deep.heads import Head, check_classes, head_arrays, resolve
from pentimento.diagnosis.store import MANIFEST, Store


@dataclass
class _Handles:
    """What a task needs that cannot be stored."""

    head: Head | None = None
    classes: Any = None
    forward: Forward | None = None


class Recorder:
    """Records a run for `diagnose` and `realign`, in the folder `path`.

    >>> recorder = Recorder(model, "runs/mine", layers="backbone")
    >>> for name, (train, test) in tasks.items():
    ...     with recorder.task(name, train, test, head=model.heads[name]):
    ...         fit(model, train)

    Each loader is read once and its inputs are kept in `path`, so shuffling and augmentation cannot
    break the pairing of examples across phases. The model's parameters, BatchNorm statistics and
    train/eval flags, and all random states, are left as they were found.

    Args:
        layers: Module names as in `model.named_modules()`. `"name:input"` records a module's input, and
            `"output"` what the model returns. A module that runs twice gives its last value.
        pool: How tokens become one vector: `"mean"`, `"first"` or `"last"` (padding is skipped), under
            which convolutional maps are averaged; `"flatten"`; or a function to (examples, units).
        max_examples: About how many examples to keep of each split of each task; None keeps all.
        shared_head: Whether one head serves tasks with different classes. None infers it.
        resume: Carry on with the run in `path`, if there is one. Skip the tasks in `learned`, and hand
            their heads back with `watch` unless they were given by name.
        settings: Anything JSON can hold, to show in the report.
    """

    def __init__(
        self,
        model: nn.Module,
        path: PathLike,
        *,
        layers: str | Sequence[str] = OUTPUT,
        pool: Pool = "mean",
        max_examples: int | None = 10_000,
        shared_head: bool | None = None,
        resume: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        check_limit(max_examples)
        self.path = Path(path)
        self._tap = Tap(model, layers, pool)
        self._limit = max_examples
        self._open: str | None = None
        found = Store(self.path) if (self.path / MANIFEST).exists() else None
        if found and resume:
            self._store = found
            if list(found.files) != self._tap.layers:
                raise InputError(f"{path} records layers {list(found.files)}, not {self._tap.layers}.")
        elif found and found.notes["phase"]:
            raise InputError(f"{path} already holds a run. Choose another folder, or pass resume=True.")
        else:  # A run that never finished a phase holds nothing worth keeping.
            for folder in (self.path / "inputs", self.path / "arrays"):
                if folder.exists() and not found:
                    raise InputError(f"{folder} is in the way of the recorder's own files. Choose another folder.")
                shutil.rmtree(folder, ignore_errors=True)
            notes = {"phase": 0, "tasks": {}, "shared_head": shared_head, "settings": dict(settings or {})}
            self._store = Store.create(self.path, self._tap.layers, notes)
        self._handles = {name: _Handles(task["head_name"]) for name, task in self._tasks.items()}

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def learned(self) -> tuple[str, ...]:
        """The names of the tasks whose `with` block has ended, in order."""
        onsets = {name: task["onset"] for name, task in self._tasks.items() if task["onset"] is not None}
        return tuple(sorted(onsets, key=onsets.__getitem__))

    def watch(
        self,
        name: object,
        train: Any,
        test: Any,
        *,
        head: Head | None = None,
        classes: Any = None,
        forward: Forward | None = None,
    ) -> None:
        """Record a task from now on without learning it yet, which measures feature transfer.

        The arguments are those of `task`. For a task that the run already has, the stored examples stay.
        """
        name = str(name)
        known = self._handles[name] if name in self._tasks else _Handles()
        self._handles[name] = _Handles(
            known.head if head is None else head,
            known.classes if classes is None else classes,
            forward or known.forward,
        )
        with self._transaction():
            if name not in self._tasks:
                self._add(name, train, test)
            # Names and functions may stand for a head that is not built yet.
            if isinstance(head, nn.Module) and name not in self.learned:
                self._head_layers(name)

    @contextmanager
    def task(
        self,
        name: object,
        train: Any,
        test: Any,
        *,
        head: Head | None = None,
        classes: Any = None,
        forward: Forward | None = None,
    ) -> Iterator[None]:
        """Record this task before the block, and every task so far after it. If the block raises, no phase is added.

        Args:
            train, test: A DataLoader, Dataset, list of batches or `(inputs, labels)` pair. A batch is
                `(inputs, labels, ...)`, or a dictionary with `"labels"`.
            head: The task's `nn.Linear`; or its name in the model; or a function that returns it,
                `(weight, bias)` or `(weight, bias, classes)`. Without one, a probe stands in.
            classes: The label of each of the head's rows, where that is not 0, 1, 2, …
            forward: Called on each batch's inputs in place of the model, as in `lambda x: model(x, task=3)`.
        """
        name = str(name)
        if self._open is not None:
            raise InputError(f"Task '{name}' was started inside the block of task '{self._open}'.")
        if name in self.learned:
            raise InputError(f"Task '{name}' has been learned already. To train on it again, call snapshot() after.")
        self._check_heads_present()
        self.watch(name, train, test, head=head, classes=classes, forward=forward)
        self._open = name
        try:
            yield
        finally:
            self._open = None
        self._next_phase(name)

    def snapshot(self) -> None:
        """Record every task as a new phase, after training that was not a new task."""
        if self._open is not None:
            raise InputError(f"snapshot() was called inside the block of task '{self._open}'; call it between tasks.")
        self._check_heads_present()
        self._next_phase(None)

    @property
    def _tasks(self) -> dict[str, dict[str, Any]]:
        return self._store.notes["tasks"]

    def _add(self, name: str, train: Any, test: Any) -> None:
        self._tasks[name] = {
            "number": len(self._tasks),
            "onset": None,
            "head_name": None,
            "head_layers": [],
        }
        for split, data in (("train", train), ("test", test)):
            batches = draw(data, f"the {split} data of task '{name}'", self._limit)
            labels = freeze(batches, self._inputs(name, split))
            for layer in self._tap.layers:
                self._store.put(layer, f"{name}/labels_{split}", labels)
        self._record(name)

    def _inputs(self, name: str, split: str) -> Path:
        return self.path / "inputs" / f"{self._tasks[name]['number']}-{split}"

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            yield
            self._store.commit()
        finally:
            self._store.rollback()

    def _check_heads_present(self) -> None:
        for name, task in self._tasks.items():
            if task["head_layers"] and self._handles[name].head is None:
                raise InputError(f"The resumed run needs the head of task '{name}': call watch() with head= first.")

    def _next_phase(self, learned: str | None) -> None:
        with self._transaction():
            self._store.notes["phase"] += 1
            if learned is not None:
                head, phase = self._handles[learned].head, self._store.notes["phase"]
                layers = self._head_layers(learned)
                if head is not None and not layers:
                    warnings.warn(
                        f"The head of task '{learned}' reads none of the layers {self._tap.layers}, so a probe "
                        "will stand in for it. To record what it reads, name the layer '<head name>:input'.",
                        stacklevel=4,
                    )
                self._tasks[learned].update(
                    onset=phase, head_layers=layers, head_name=head if isinstance(head, str) else None
                )
                for layer in self._tap.layers:
                    self._store.put(layer, f"{learned}/onset", np.array(phase))
            for name in self._tasks:
                self._record(name)

    def _record(self, name: str) -> None:
        task, handles, phase = self._tasks[name], self._handles[name], self._store.notes["phase"]
        for split in ("train", "test"):
            for layer, features in self._tap.read(thaw(self._inputs(name, split)), handles.forward).items():
                self._store.put(layer, f"{name}/{phase}/{split}", features)
        for layer in task["head_layers"]:
            assert handles.head is not None
            arrays = head_arrays(self._tap.model, handles.head, handles.classes)
            onset_classes = self._store.layer(layer).get(f"{name}/classes")
            if handles.classes is None and task.get("named_classes") and onset_classes is not None:
                arrays["classes"] = np.array(onset_classes)  # A resumed run remembers the classes it was told.
            task["named_classes"] = task.get("named_classes") or handles.classes is not None
            prefix = name if phase == task["onset"] else f"{name}/{phase}"
            for part, array in arrays.items():
                self._store.put(layer, f"{prefix}/{part}", array)

    def _head_layers(self, name: str) -> list[str]:
        """The recorded layers that the task's head reads, once the head is known to fit the task."""
        handles, model = self._handles[name], self._tap.model
        if handles.head is None:
            return []
        arrays = head_arrays(model, handles.head, handles.classes)
        check_classes(name, arrays, self._store.layer(self._tap.layers[0])[f"{name}/labels_train"])
        batch = next(thaw(self._inputs(name, "train")))
        head = resolve(model, handles.head)
        observed = self._tap.read_by(head, batch, handles.forward) if isinstance(head, nn.Module) else None
        if observed is not None:
            return observed
        widths = {layer: values.shape[1] for layer, values in self._tap.read([batch], handles.forward).items()}
        units = arrays["weight"].shape[1]
        if units not in widths.values():
            raise InputError(f"The head of task '{name}' takes {units} features, but the layers have {widths}.")
        return [layer for layer, width in widths.items() if width == units][-1:]
