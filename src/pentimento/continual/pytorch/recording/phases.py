"""What goes into a run's folder: each task's examples, and at each phase its features, its head and its answers."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from pentimento.common import InputError, notice, warn
from pentimento.common.linear import AFFINE, Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.objectives.base import Objective
from pentimento.continual.notices import Code
from pentimento.continual.pytorch.reading.answers import Answers
from pentimento.continual.pytorch.reading.calling import Forward, Inputs
from pentimento.continual.pytorch.reading.examples import Data, check_targets
from pentimento.continual.pytorch.reading.features import Tap
from pentimento.continual.pytorch.reading.frozen import digest, first_batch, freeze, thaw
from pentimento.continual.pytorch.reading.head_check import Reading, answers_the_task, own_answers, read_head
from pentimento.continual.pytorch.reading.head_module import head_arrays
from pentimento.continual.pytorch.reading.heads import Classes, Head, Parts, named_classes, resolve
from pentimento.continual.pytorch.writing.writable import Writable
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.checks import objective_of
from pentimento.continual.runs.head_module import HeadModule
from pentimento.continual.runs.keys import MODULE_PARTS, SPLITS, Key, Split, check_task_names
from pentimento.continual.runs.manifest import TaskEntry
from pentimento.continual.runs.overlap import leaked_rows
from pentimento.continual.runs.run import MAX_UNITS
from pentimento.continual.runs.store import Store

_MOVED = 0.1  # A distance from the stored features, as a share of how these vary between examples.


@dataclass
class Handles:
    """What a task needs that cannot be stored."""

    head: Head | None = None
    classes: Classes | None = None
    forward: Forward | None = None


class Phases:
    """Writes into `store`, inside its caller's transactions."""

    def __init__(self, store: Store, tap: Tap, limit: int | None) -> None:
        self.store, self.tap, self._limit = store, tap, limit
        self.handles = {name: Handles(task.head_name) for name, task in self.tasks.items()}
        tap.pools = dict(store.manifest.pools)

    @property
    def tasks(self) -> dict[str, TaskEntry]:
        """As the manifest has them."""
        return self.store.manifest.tasks

    def objective(self, name: str) -> Objective:
        """That of a task that has been added."""
        return objective_of(self._arrays, name)

    def add(self, name: str, train: Data | None, test: Data | None, objective: Objective) -> None:
        """Keep a new task's examples, and record it in the latest phase."""
        check_task_names([*self.tasks, name])
        self.tasks[name] = TaskEntry(number=len(self.tasks))
        frozen = [
            freeze(data, f"the {split} data of task '{name}'", self._limit, objective, self._inputs(name, split))
            for split, data in zip(SPLITS, (train, test), strict=True)
        ]
        check_targets(objective, frozen[0].targets, frozen[1].targets, f"task '{name}'")
        for split, each in zip(SPLITS, frozen, strict=True):
            self._put(Key.targets(name, split), each.targets)
        self._put(Key(name, "index_test"), frozen[1].places)
        self.tasks[name].test_digest = digest(self._inputs(name, "test"))
        if objective is not CLASSIFICATION:
            self._put(Key(name, "objective"), objective.name)
        self._check_shared(name, objective)
        if len(self.tasks) == 1 and isinstance(self.handles[name].head, str | nn.Module):
            self._adopt_pool(name)
        self._record(name)
        self._check_overlap(name)

    def note_heads(self, names: Iterable[str]) -> None:
        """Record the heads of those not yet learned, for forward transfer; and for a stream, how well each does."""
        for name in names:
            if self.handles[name].head is not None and self.tasks[name].onset is None:
                with suppress(Exception):  # Until its task comes, a head function may fail in any way.
                    self._note_head(name)

    def advance(self, learned: Iterable[str]) -> None:
        """Record every task in a new phase, which is the onset of those just `learned`."""
        manifest = self.store.manifest
        manifest.phase, manifest.training = manifest.phase + 1, False
        for name in learned:
            self._mark_onset(name)
        for name in self.tasks:
            self._record(name)
        self.note_heads(self.tasks)

    def checked_head(self, name: str, repool: bool = False) -> tuple[Reading, np.ndarray]:
        """The task's head as the model uses it now, and what its rows stand for."""
        handles, objective = self.handles[name], self.objective(name)
        assert handles.head is not None
        head = resolve(self.tap.model, handles.head)
        reading = read_head(self.tap, head, objective, self._first_batch(name), handles.forward, repool)
        named = self._named(name, head)
        return reading, reading.classes(name, named, objective, self._arrays[Key.targets(name, "train")])

    def check_head_ahead(self, name: str) -> InputError | None:
        """Refuse, before training, a head that exists and does not give the model's answers from a recorded layer.

        Return the problem of a head that cannot be read yet, since it may still be built or grown.
        """
        try:
            reading, _ = self.checked_head(name)
        except InputError as problem:
            return problem
        reading.refuse_doubt(name, self.tap.layers)
        return None

    def module(self, name: str) -> nn.Module:
        """The task's head, for repair to write to."""
        head = self.handles[name].head
        if head is None or not isinstance(module := resolve(self.tap.model, head), nn.Module):
            raise InputError(f"Repair needs the head of task '{name}' as a module, or the name of one.")
        return module

    def writable(self, name: str, layer: str, module: nn.Module) -> tuple[Writable, Inputs]:
        """The `module` that holds the task's head, which reads `layer`; and a batch to try it on."""
        tap, handles, batch = Tap(self.tap.model, layer, self.tap.pool), self.handles[name], self._first_batch(name)
        tap.pools, tap.context = self.tap.pools, self.tap.context
        targets, named = self._arrays[Key.targets(name, "train")], self._named(name, module)
        return Writable.tested(tap, module, self.objective(name), handles.forward, name, batch, targets, named), batch

    def check_resumed(self, strictly: bool) -> None:
        """Compare a batch of each task with its latest features.

        A task that has lost its `forward` is always checked. The others are if the model should not have moved.
        """
        for name, task in self.tasks.items():
            lost = task.own_forward and self.handles[name].forward is None
            if not (lost or strictly) or self._distance_from_stored(name) < _MOVED:
                task.own_forward &= not lost
            elif lost:
                raise InputError(f"The resumed run needs forward= for task '{name}' again: give it with watch().")
            else:
                raise InputError(
                    f"The model does not give the features that {self.store.path} has for task '{name}' in its last "
                    "phase. Load the weights that it had then, and use the same pool= and forward=. If it was changed "
                    "on purpose, call snapshot() first."
                )

    @property
    def _arrays(self) -> Arrays:
        """The first layer's, for what all layers have alike."""
        return self.store.layer(self.tap.layers[0])

    def _named(self, name: str, head: nn.Module | Parts) -> np.ndarray | None:
        """What the user said that the head's rows stand for. A resumed run remembers that."""
        task, named = self.tasks[name], named_classes(head, self.handles[name].classes)
        if named is None and task.named_classes and task.head_layers:
            return np.array(self.store.layer(task.head_layers[0])[Key(name, "classes")])
        return named

    def _inputs(self, name: str, split: Split) -> Path:
        return self.store.path / "inputs" / f"{self.tasks[name].number}-{split}"

    def _first_batch(self, name: str) -> Inputs:
        return first_batch(self._inputs(name, "train"))

    def _put(self, key: Key, array: ArrayLike, layers: list[str] | None = None) -> None:
        for layer in self.tap.layers if layers is None else layers:
            self.store.put(layer, key, array)

    def _check_overlap(self, name: str) -> None:
        """Refuse now a task that a diagnosis would refuse, because its test examples are its training examples."""
        if not self.store.manifest.allow_overlap:
            arrays = self.store.layer(self.tap.layers[-1])
            train, test = (arrays[Key(name, split, self.store.manifest.phase)] for split in SPLITS)
            leaked_rows(train, test, f"Task '{name}'")

    def _check_shared(self, name: str, objective: Objective) -> None:
        kinds = {self._arrays[Key.targets(each, "train")].dtype.kind for each in self.tasks}
        if self.store.manifest.shared_head and (not objective.exclusive or len(kinds) > 1):
            raise InputError(f"Task '{name}' cannot share a head: that needs classes, all integers or all text.")

    def _adopt_pool(self, name: str) -> None:
        """Until something has been recorded, layers can still be pooled as the head has them."""
        with suppress(InputError):  # The head may not be built yet, and is checked again.
            if (reading := self.checked_head(name, repool=True)[0]).pool:
                self.tap.pools = self.store.manifest.pools = dict.fromkeys(reading.layers, reading.pool)

    def _mark_onset(self, name: str) -> None:
        task, handles = self.tasks[name], self.handles[name]
        task.onset, task.named_classes = self.store.manifest.phase, handles.classes is not None
        self._put(Key(name, "onset"), task.onset)
        if handles.head is None:
            return
        try:
            reading, classes = self.checked_head(name)
            reading.refuse_doubt(name, self.tap.layers)
        except InputError as problem:  # Training is over, and an error would cost the user its result.
            said = notice(Code.HEAD_NOT_RECORDED, [name], problem=str(problem))
            self.store.manifest.notice_records.append(said.record())
            warn(said)
            return
        task.head_layers = reading.layers
        for earlier in (each for each in self.store.manifest.learned if self.tasks[each].onset != task.onset):
            if self._is_replaced(earlier, name, classes):
                self.handles[earlier] = replace(self.handles[earlier], head=handles.head, classes=handles.classes)
        if reading.linear.form != AFFINE or task.merits:
            self._put(Key(name, "form"), reading.linear.form.name, reading.layers)

    def _is_replaced(self, earlier: str, name: str, classes: np.ndarray) -> bool:
        """Whether an earlier task's module has left the model, and a head with these `classes` has taken over."""
        head, shared = self.handles[earlier].head, self.store.manifest.shared_head
        if not isinstance(head, nn.Module) or head in self.tap.model.modules() or head is self.handles[name].head:
            return False
        if shared is False or not all(self.objective(each).exclusive for each in (earlier, name)):
            return False
        old, new = (set(self._arrays[Key.targets(each, "train")].tolist()) for each in (earlier, name))
        grown = bool(self.tasks[earlier].head_layers) and len(classes) > len(self.checked_head(earlier)[1])
        return old <= set(classes.tolist()) and bool(shared or (grown and old.isdisjoint(new)))

    def _record(self, name: str) -> None:
        task, phase, forward = self.tasks[name], self.store.manifest.phase, self.handles[name].forward
        answers = self._record_head(name) if task.onset is not None else None
        for split in SPLITS:
            features, table = self.tap.see(thaw(self._inputs(name, split)), forward, answers)
            for layer, values in features.items():
                if (units := values.shape[1]) > MAX_UNITS:
                    raise InputError(f"Layer '{layer}' has {units} units, and the limit is {MAX_UNITS}. Pool it.")
                self.store.put(layer, Key(name, split, phase), values)
            if answers is None or table is None:
                continue
            if split == "train" and phase == task.onset and not (task.head_layers or task.own_output):
                targets = self._arrays[Key.targets(name, "train")]
                task.own_output = answers_the_task(answers.logits(table), answers.objective, np.array(targets))
            if split == "test" and (task.head_layers or task.own_output):
                self._put(Key(name, "output", phase), answers.logits(table), task.head_layers or self.tap.layers[-1:])

    def _record_head(self, name: str) -> Answers | None:
        """Store the head as it is now, and say where the model's own answers are."""
        task, phase, objective = self.tasks[name], self.store.manifest.phase, self.objective(name)
        if task.head_layers:
            reading, classes = self.checked_head(name)
            self._put_head(name, reading, classes, task.head_layers)
            return reading.answers
        if phase != task.onset and not task.own_output:
            return None
        handles = self.handles[name]
        labels = objective.labels(self._arrays[Key.targets(name, "train")])
        columns = named_classes(None, handles.classes) if handles.head is None else None
        if columns is None or not np.isin(labels, columns).all():
            return own_answers(self.tap, objective, self._first_batch(name), handles.forward, labels)
        # The user says what the output's columns stand for, so it need not show that it answers the task.
        answers = own_answers(self.tap, objective, self._first_batch(name), handles.forward, np.arange(len(columns)))
        if answers is not None:
            task.own_output = True
            self._put(Key(name, "classes", phase), columns, self.tap.layers[-1:])
        return answers

    def _put_head(self, name: str, reading: Reading, classes: np.ndarray, layers: list[str]) -> None:
        phase = self.store.manifest.phase
        head = self.handles[name].head
        assert head is not None
        # While the model answers another task, it does not show what it does to this head's logits.
        arrays = self.store.layer(layers[-1])
        earlier = HeadModule.stored(arrays, name, phase - 1) if reading.answers is None else None
        if earlier is not None and earlier.weight.shape == reading.own.weight.shape:
            key = Key(name, "classes", phase - 1)
            classes = np.array(arrays[key if key in arrays else Key(name, "classes")])
        else:
            earlier = None
        for part, array in head_arrays(resolve(self.tap.model, head), reading, classes, earlier).items():
            of_task = phase == self.tasks[name].onset and part not in MODULE_PARTS
            self._put(Key(name, part, None if of_task else phase), array, layers)

    def _note_head(self, name: str) -> None:
        (reading, classes), phase = self.checked_head(name), self.store.manifest.phase
        if not reading.layers or Key(name, "train", phase) not in self._arrays:
            return
        linear, features = reading.linear, self.store.layer(reading.layers[-1])[Key(name, "train", phase)]
        self._put_head(name, reading, classes, reading.layers)
        self._put(Key(name, "form"), linear.form.name, reading.layers)
        head, targets = Readout.from_head(linear.weight, linear.bias, classes), self._arrays[Key.targets(name, "train")]
        self.tasks[name].merits[str(phase)] = self.objective(name).merit(head, linear.form.reads(features), targets)

    def _distance_from_stored(self, name: str) -> float:
        now = self.tap.read(islice(thaw(self._inputs(name, "train")), 1), self.handles[name].forward)
        distances = []
        for layer, values in now.items():
            latest = self.store.layer(layer)[Key(name, "train", self.store.manifest.phase)]
            stored = np.array(latest[: max(len(values), 1000)], float)
            if stored.shape[1] != values.shape[1]:
                return np.inf
            spread = stored.var(0).sum() + 1e-3 * (stored**2).mean(0).sum()
            distances.append(np.sqrt(((values - stored[: len(values)]) ** 2).sum(1).mean() / (spread or 1.0)))
        return float(max(distances))
