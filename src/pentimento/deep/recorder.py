"""Recording a model's features and heads around each task of a user's own training loop."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike
from pentimento.core.notices import Code, notice, warn
from pentimento.deep.examples import Data, check_limit, check_targets, freeze, thaw
from pentimento.deep.features import OUTPUT, Forward, Pool, Tap
from pentimento.deep.heads import Classes, Head, HeadArrays, check_rows, head_arrays, resolve
from pentimento.objectives import CLASSIFICATION, objective_named
from pentimento.objectives.base import Objective
from pentimento.runs.arrays import Arrays
from pentimento.runs.checks import objective_of
from pentimento.runs.keys import SPLITS, Key, Split
from pentimento.runs.manifest import Manifest, TaskEntry
from pentimento.runs.store import Store


@dataclass
class _Handles:
    """What a task needs that cannot be stored."""

    head: Head | None = None
    classes: Classes | None = None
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
        settings: Mapping[str, object] | None = None,
    ) -> None:
        check_limit(max_examples)
        self.path = Path(path)
        self._tap = Tap(model, layers, pool)
        self._limit = max_examples
        self._open: str | None = None
        self._store = _open_store(self.path, self._tap.layers, resume, shared_head, settings or {})
        self._handles = {name: _Handles(task.head_name) for name, task in self._tasks.items()}

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def learned(self) -> tuple[str, ...]:
        """The names of the tasks that have been finished, in order."""
        onsets = {name: task.onset for name, task in self._tasks.items() if task.onset is not None}
        return tuple(sorted(onsets, key=onsets.__getitem__))

    @contextmanager
    def task(
        self,
        name: object,
        train: Data | None,
        test: Data | None,
        *,
        head: Head | None = None,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str | None = None,
    ) -> Iterator[None]:
        """Record this task before the block, and every task so far after it. If the block raises, no phase is added.

        Args:
            train, test: A DataLoader, Dataset, list of batches or `(inputs, labels)` pair. A batch is
                `(inputs, labels, ...)`, or a dictionary with `"labels"`. None for a task that is being watched.
            head: The task's `nn.Linear`; or its name in the model; or a function that returns it,
                `(weight, bias)` or `(weight, bias, classes)`. Without one, a probe stands in.
            classes: The label of each of the head's rows, where that is not 0, 1, 2, … If the labels are a
                table, it is the number of the column that each row answers.
            forward: Called on each batch's inputs in place of the model, as in `lambda x: model(x, task=3)`.
            objective: `"classification"`, `"regression"` or `"multilabel"`. By default it is the first, or the
                one that the task is being watched with.
        """
        name = str(name)
        self._refuse_inside_a_task(f"Task '{name}' was started")
        if name in self.learned:
            raise InputError(f"Task '{name}' has been learned already. To train on it again, call snapshot() after.")
        self.begin(name, train, test, head=head, classes=classes, forward=forward, objective=objective)
        try:
            yield
        finally:
            self._open = None
        self.finish(name)

    def begin(
        self,
        name: object,
        train: Data | None,
        test: Data | None,
        *,
        head: Head | None = None,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str | None = None,
    ) -> None:
        """The start of `task`, for training that is driven by callbacks. Call `finish` when it ends.

        If it never does, no phase is added, and the same task may be begun again.
        """
        name = str(name)
        if name != self._open:
            self._refuse_inside_a_task(f"Task '{name}' was started")
        self._check_heads_present()
        self.watch(name, train, test, head=head, classes=classes, forward=forward, objective=objective)
        self._open = name

    def finish(self, name: object) -> None:
        """The end of `task`: record every task so far as a new phase, which is this task's onset unless it has one.

        An earlier recorder of the same folder may have begun the task. Only a head's name outlives that one, so
        give anything else again with `watch` first.
        """
        name = str(name)
        if name not in self._tasks:
            raise InputError(f"Task '{name}' cannot be finished, since it was never begun.")
        if name != self._open:
            self._refuse_inside_a_task(f"Task '{name}' was finished")
        self._next_phase(None if name in self.learned else name)
        self._open = None

    def watch(
        self,
        name: object,
        train: Data | None,
        test: Data | None,
        *,
        head: Head | None = None,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str | None = None,
    ) -> None:
        """Record a task from now on without learning it yet, which measures feature transfer.

        The arguments are those of `task`. For a task that the run already has, the stored examples stay.
        """
        name, asked = str(name), None if objective is None else objective_named(objective)
        if name in self._tasks and asked not in (None, self._objective(name)):
            raise InputError(f"Task '{name}' is being recorded as {self._objective(name).name}, not {objective}.")
        known = self._handles[name] if name in self._tasks else _Handles()
        self._handles[name] = _Handles(
            known.head if head is None else head,
            known.classes if classes is None else classes,
            forward or known.forward,
        )
        with self._store.transaction():
            if name not in self._tasks:
                self._add(name, train, test, asked or CLASSIFICATION)
            if head is not None and name not in self.learned:
                self._tasks[name].head_name = head if isinstance(head, str) else None
            # Names and functions may stand for a head that is not built yet.
            if isinstance(head, nn.Module) and name not in self.learned:
                self._head_layers(name)

    def snapshot(self) -> None:
        """Record every task as a new phase, after training that was not a new task."""
        self._refuse_inside_a_task("snapshot() was called")
        self._next_phase(None)

    @property
    def _tasks(self) -> dict[str, TaskEntry]:
        return self._store.manifest.tasks

    @property
    def _arrays(self) -> Arrays:
        """The first layer's, for what all layers have alike."""
        return self._store.layer(self._tap.layers[0])

    def _objective(self, name: str) -> Objective:
        return objective_of(self._arrays, name)

    def _inputs(self, name: str, split: Split) -> Path:
        return self.path / "inputs" / f"{self._tasks[name].number}-{split}"

    def _refuse_inside_a_task(self, what: str) -> None:
        if self._open is not None:
            raise InputError(f"{what} inside the block of task '{self._open}'; do that between tasks.")

    def _check_heads_present(self) -> None:
        for name, task in self._tasks.items():
            if task.head_layers and self._handles[name].head is None:
                raise InputError(f"The resumed run needs the head of task '{name}': call watch() with head= first.")

    def _put_in_every_layer(self, key: Key, array: ArrayLike) -> None:
        for layer in self._tap.layers:
            self._store.put(layer, key, array)

    def _add(self, name: str, train: Data | None, test: Data | None, objective: Objective) -> None:
        self._tasks[name] = TaskEntry(number=len(self._tasks))
        targets = [
            freeze(data, f"the {split} data of task '{name}'", self._limit, objective, self._inputs(name, split))
            for split, data in zip(SPLITS, (train, test), strict=True)
        ]
        check_targets(objective, targets[0], targets[1], f"task '{name}'")
        for split, values in zip(SPLITS, targets, strict=True):
            self._put_in_every_layer(Key.targets(name, split), values)
        if objective is not CLASSIFICATION:
            self._put_in_every_layer(Key(name, "objective"), objective.name)
        self._record(name)

    def _next_phase(self, learned: str | None) -> None:
        self._check_heads_present()
        with self._store.transaction():
            self._store.manifest.phase += 1
            if learned is not None:
                self._mark_onset(learned)
            for name in self._tasks:
                self._record(name)

    def _mark_onset(self, name: str) -> None:
        task, head = self._tasks[name], self._handles[name].head
        task.onset, task.head_layers = self._store.manifest.phase, self._head_layers(name)
        if head is not None and not task.head_layers:
            warn(notice(Code.HEAD_READS_NO_LAYER, task=name, layers=self._tap.layers), stacklevel=6)
        self._put_in_every_layer(Key(name, "onset"), task.onset)

    def _record(self, name: str) -> None:
        task, phase = self._tasks[name], self._store.manifest.phase
        for split in SPLITS:
            for layer, features in self._tap.read(thaw(self._inputs(name, split)), self._handles[name].forward).items():
                self._store.put(layer, Key(name, split, phase), features)
        for layer in task.head_layers:
            for part, array in self._head_now(name, layer).by_part().items():
                self._store.put(layer, Key(name, part, None if phase == task.onset else phase), array)

    def _head_now(self, name: str, layer: str) -> HeadArrays:
        """A resumed run remembers the classes that it was told."""
        task, handles = self._tasks[name], self._handles[name]
        assert handles.head is not None
        head = head_arrays(self._tap.model, handles.head, handles.classes, self._objective(name))
        if handles.classes is None and task.named_classes:
            head = head._replace(classes=np.array(self._store.layer(layer)[Key(name, "classes")]))
        task.named_classes |= handles.classes is not None
        return head

    def _head_layers(self, name: str) -> list[str]:
        """The recorded layers that the task's head reads, once the head is known to fit the task."""
        handles, model, objective = self._handles[name], self._tap.model, self._objective(name)
        if handles.head is None:
            return []
        arrays = head_arrays(model, handles.head, handles.classes, objective)
        check_rows(name, arrays, objective, self._arrays[Key.targets(name, "train")])
        batch = next(thaw(self._inputs(name, "train")))
        head = resolve(model, handles.head)
        observed = self._tap.read_by(head, batch, handles.forward) if isinstance(head, nn.Module) else None
        if observed is not None:
            return observed
        widths = {layer: values.shape[1] for layer, values in self._tap.read([batch], handles.forward).items()}
        units = arrays.weight.shape[1]
        if units not in widths.values():
            raise InputError(f"The head of task '{name}' takes {units} features, but the layers have {widths}.")
        return [layer for layer, width in widths.items() if width == units][-1:]


def has_run(path: PathLike) -> bool:
    """Whether a recorder has started a run in `path`."""
    return Store.exists(path)


def _open_store(
    path: Path, layers: list[str], resume: bool, shared_head: bool | None, settings: Mapping[str, object]
) -> Store:
    """The run in `path` to carry on with, or a new one. A run that never finished a phase is not worth keeping."""
    found = Store(path) if Store.exists(path) else None
    if found and resume:
        if found.layers != layers:
            raise InputError(f"{path} records layers {found.layers}, not {layers}.")
        return found
    if found and found.manifest.phase:
        raise InputError(f"{path} already holds a run. Choose another folder, or pass resume=True.")
    for folder in (path / "inputs", path / "arrays"):
        if folder.exists() and not found:
            raise InputError(f"{folder} is in the way of the recorder's own files. Choose another folder.")
        shutil.rmtree(folder, ignore_errors=True)
    return Store.create(
        path, Manifest({layer: {} for layer in layers}, shared_head=shared_head, settings=dict(settings))
    )
