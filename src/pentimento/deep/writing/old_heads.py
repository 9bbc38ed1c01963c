"""The heads that a `Realigner` looks after: which tasks each one serves, and whether a new one is written."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from pentimento.core import InputError, notice, warn
from pentimento.deep.reading.calling import Forward, Inputs
from pentimento.deep.writing.overwritten import Overwritten
from pentimento.deep.writing.writable import Writable
from pentimento.linear import Readout
from pentimento.repair.export import with_idle_rows
from pentimento.repair.method import Stored
from pentimento.repair.tracker import Tracker
from pentimento.repair.verdicts import shared_verdict, task_verdict
from pentimento.runs.notices import Code

_ENOUGH = 5  # Stored examples of each group, for a check on them to count.


@dataclass(eq=False)
class OldHead:
    """A head, the `tasks` that it serves in the order that they were learned, and what repair last replaced in it."""

    writable: Writable
    tasks: list[str]
    overwritten: Overwritten = field(default_factory=Overwritten)


@dataclass
class OldTask:
    """What the tracker cannot hold of a task: the way to run the model on it, and its stored examples' inputs."""

    forward: Forward | None
    examples: list[Inputs]


class OldHeads:
    """`shared` is as the `Realigner` was told: whether one head serves all tasks, or None to find out."""

    def __init__(self, model: nn.Module, tracker: Tracker, shared: bool | None) -> None:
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
        kept = (OldHead(old.writable, [each for each in old.tasks if each not in gone]) for old in self.heads)
        self.heads = [*(old for old in kept if old.tasks), OldHead(head, [*served, name])]
        self.tasks.pop(name, None)
        self.tasks[name] = task

    def repair(self, batch: Inputs, latest: Stored) -> None:
        """Write every head that serves an earlier task, if it passes. `batch` and `latest` are of the last task."""
        said: dict[Code, list[str]] = defaultdict(list)
        for old in self.heads:
            if old is self.heads[-1] and len(old.tasks) == 1:
                continue
            examples = self.tasks[old.tasks[-1]].examples
            trial = examples[0] if examples else batch
            live = old.writable.readout(trial)
            new, objection = self._candidate(old, live, {self.heads[-1].tasks[-1]: latest})
            if objection:
                said[objection] += old.tasks
            elif not _same(new.ordered(live.classes), live):
                with old.overwritten.noting(old.writable.module, old.writable.module):
                    old.writable.write(new, trial)
                unchecked = Code.SHARED_UNCHECKED if len(old.tasks) > 1 else Code.REPAIR_UNCHECKED
                said[unchecked] += old.tasks * (self._tracker.exemplars < _ENOUGH)
        for code, names in said.items():
            if names:
                warn(notice(code, names))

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

    def _candidate(self, old: OldHead, live: Readout, known: Mapping[str, Stored]) -> tuple[Readout, Code | None]:
        tracker, objective = self._tracker, old.writable.objective
        if len(old.tasks) == 1:
            new = tracker.readout(old.tasks[0])
            return new, task_verdict(objective, live, new, tracker.stored(old.tasks[0]))
        new = tracker.shared_readout({name: tracker.state[name]["labels"] for name in old.tasks})
        centre = next(iter(known.values())).features.mean(0)
        whole = with_idle_rows(new, live.classes, old.writable.form, centre)
        return whole, shared_verdict(objective, live, whole, tracker, old.tasks, known)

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


def _same(one: Readout, other: Readout) -> bool:
    pairs = (one.weight, other.weight), (one.bias, other.bias)
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=1e-9) for a, b in pairs)
