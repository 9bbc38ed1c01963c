"""The heads that a `Realigner` looks after: which tasks each one serves, and whether a new one is written."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import nn

from pentimento.common import InputError
from pentimento.common.linear import Readout
from pentimento.common.saved_heads import with_idle_rows
from pentimento.continual.heads.check import CheckSet, NewHead, Tallies, clearly_better
from pentimento.continual.heads.method import Stored
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.pytorch.reading.calling import Forward, Inputs
from pentimento.continual.pytorch.writing.overwritten import Overwritten
from pentimento.continual.pytorch.writing.writable import Writable, restore, saved


@dataclass(eq=False)
class OldHead:
    """A head, the `tasks` that it serves in the order that they were learned, and what repair has replaced in it."""

    writable: Writable
    tasks: list[str]
    overwritten: Overwritten = field(default_factory=Overwritten)


@dataclass
class OldTask:
    """What the tracker cannot hold of a task: the way to run the model on it, and its stored examples' inputs."""

    forward: Forward | None
    examples: list[Inputs]


class OldHeads:
    """`shared` is as the `Realigner` was told: whether one head serves all tasks, or None to find out.

    `folds` are the trackers that follow the same tasks as `tracker`, without one fold of the stored examples each.
    """

    def __init__(self, model: nn.Module, tracker: Tracker, folds: list[Tracker], shared: bool | None) -> None:
        self._folds = folds
        self._model, self._tracker, self.shared = model, tracker, shared
        self.heads: list[OldHead] = []
        self.tasks: dict[str, OldTask] = {}

    def served_by(self, name: str, head: Writable, labels: np.ndarray) -> list[str]:
        """The other tasks that the head of task `name` answers, or an error if it should but cannot."""
        served = []
        for old in self.heads:
            others = [each for each in old.tasks if each != name]
            if not others or not self._succeeds(head, old, labels):
                continue
            pair = f"Tasks '{others[-1]}' and '{name}'"
            if self.shared is False:
                raise InputError(f"{pair} share a head. With shared_head=False repair needs one for each task.")
            if not (head.objective.exclusive and old.writable.objective.exclusive):
                raise InputError(f"{pair} share a head, which repair can rebuild only for tasks with classes.")
            if self._in_model(old) and not _matrices(old.writable.module) & _matrices(head.module):
                raise InputError(
                    f"{pair} have separate heads. For shared_head=True give one module that returns all their logits, "
                    "or make one head from a recorded run with realign(shared_head=True)."
                )
            if strays := self._labels(others) - set(head.classes.tolist()):
                raise InputError(
                    f"{pair} share a head, but it has no row for the earlier label {min(strays)!r}. "
                    "Pass classes= with the label of each row."
                )
            served += others
        return served

    def add(self, name: str, task: OldTask, head: Writable, served: list[str]) -> None:
        """Count a task that has just been learned. Its head takes over the `served` ones."""
        gone = (name, *served)
        kept = (replace(old, tasks=[task for task in old.tasks if task not in gone]) for old in self.heads)
        self.heads = [*(old for old in kept if old.tasks), OldHead(head, [*served, name])]
        self.tasks.pop(name, None)
        self.tasks[name] = task

    def repair(self, batch: Inputs, latest: Stored) -> None:
        """Check and repair every head that serves an earlier task. `batch` and `latest` are of the last task."""
        for old in self.heads:
            if old is self.heads[-1] and len(old.tasks) == 1:
                continue
            check_sets = self._check_sets(old, latest)
            if check_sets is not None:
                examples = self.tasks[old.tasks[-1]].examples
                self._repair_head(old, check_sets, examples[0] if examples else batch, latest.features.mean(0))

    def repaired(self) -> list[str]:
        """List the tasks whose head now holds a repair."""
        return [name for old in self.heads if old.overwritten.is_in(old.writable.module) for name in old.tasks]

    def undo(self) -> None:
        """Put back all that `repair` replaced."""
        for old in self.heads:
            old.overwritten.put_back(old.writable.module)

    def resume_training(self, head: nn.Module | None) -> None:
        """Gradients pass through a shared head. So it gets its trained weights back, as does a `head` grown from it."""
        for old in self.heads:
            for module in (old.writable.module, head):
                if module is not None and len(old.tasks) > 1:
                    old.overwritten.put_back(module)

    def _check_sets(self, old: OldHead, latest: Stored) -> list[CheckSet] | None:
        """Gather the examples of each task that the head serves, or return None if some task has none."""
        objective = old.writable.objective
        check_sets = []
        for name in old.tasks:
            stored = self._tracker.stored(name)
            if stored is None:
                return None
            if name == self.heads[-1].tasks[-1]:
                check_sets.append(CheckSet.unseen(objective, *latest))
            else:
                check_sets.append(CheckSet(objective, *stored, self._tracker.folds(name)))
        return check_sets

    def _repair_head(self, old: OldHead, check_sets: list[CheckSet], batch: Inputs, centre: np.ndarray) -> None:
        """Leave in the module the head that training left, unless a repair is clearly better.

        The module may hold an earlier repair. That is checked again like the new one, since the features have moved.
        """
        module = old.writable.module

        def tallies(head: Readout) -> list[Tallies]:
            return [Tallies.of(head, examples) for examples in check_sets]

        as_found = saved(module)
        found = tallies(old.writable.readout(batch))
        old.overwritten.put_back(module)
        trained = old.writable.readout(batch)
        new = NewHead(partial(self._new_head, old, trained.classes, centre), self._tracker, lambda: self._folds)

        new_passes = clearly_better([new.tallies(examples) for examples in check_sets], tallies(trained))
        # An earlier repair was fitted to the stored examples, so the new head meets it on the same terms.
        if new_passes and not clearly_better(found, tallies(new.head)):
            old.overwritten = Overwritten()
            with old.overwritten.noting(module, module):
                old.writable.write(new.head, batch)
        elif clearly_better(found, tallies(trained)):
            restore(module, as_found)

    def _new_head(self, old: OldHead, classes: np.ndarray, centre: np.ndarray, tracker: Tracker) -> Readout:
        if len(old.tasks) == 1:
            return tracker.readout(old.tasks[0])
        head = tracker.shared_readout({name: tracker.state[name]["labels"] for name in old.tasks})
        return with_idle_rows(head, classes, old.writable.form, centre)

    def _succeeds(self, head: Writable, old: OldHead, labels: np.ndarray) -> bool:
        """Whether `head` is the `old` one, or has taken its place with more rows, for classes that are all new."""
        if self.shared or _matrices(old.writable.module) & _matrices(head.module):
            return True
        earlier, rows = self._labels(old.tasks), set(head.classes.tolist())
        has_new_classes = len(old.tasks) > 1 or earlier.isdisjoint(labels.tolist())
        grown = rows > set(old.writable.classes.tolist()) and has_new_classes
        return self.shared is None and head.objective.exclusive and grown and not self._in_model(old)

    def _labels(self, tasks: list[str]) -> set[int | str]:
        return {label for name in tasks for label in self._tracker.state[name]["labels"].tolist()}

    def _in_model(self, old: OldHead) -> bool:
        return bool(_matrices(old.writable.module) & _matrices(self._model))


def _matrices(module: nn.Module) -> set[int]:
    return {id(each) for each in module.parameters() if each.ndim > 1}
