"""Repairing a PyTorch model's old heads in place, at each task boundary."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import nn

from pentimento.core.errors import InputError
from pentimento.core.notices import Code, notice, warn
from pentimento.deep.calling import Forward, Inputs, count_of
from pentimento.deep.examples import Data, check_limit
from pentimento.deep.features import OUTPUT, Pool, Tap
from pentimento.deep.frozen import first_batch, freeze, thaw
from pentimento.deep.heads import Classes, Head, named_classes, resolve
from pentimento.deep.writing import Saved, Writable, restore, saved
from pentimento.linear.forms import AFFINE
from pentimento.linear.readout import Readout
from pentimento.objectives import objective_named
from pentimento.repair.method import Current, Onset
from pentimento.repair.tracker import Tracker

_ENOUGH = 5  # Stored examples of each group, for a check on them to count.


@dataclass
class _OldTask:
    """What the tracker cannot hold: the way to a task's head, and its stored examples' inputs."""

    head: Writable
    examples: list[Inputs] = field(default_factory=list)


class Realigner:
    """Keeps the heads of old tasks aligned with a backbone that goes on learning.

    >>> realigner = Realigner(model, layer="backbone", exemplars=5)
    >>> for name, train in tasks.items():
    ...     with realigner.task(name, train, head=model.heads[name]):
    ...         fit(model, train)

    When a block ends, every earlier head is overwritten and read back, unless repair cannot follow its task or
    the new head does worse on the stored examples. With fewer than five of each kind, a warning says that it went
    unchecked. Nothing else in the model changes, nor any random state, so the backbone learns exactly as it would
    have. Each task needs its own head.

    Args:
        layer: The module whose output the heads read; names and `pool` are as for `Recorder`.
        exemplars: How many examples to store of each class, label, or quintile of a regression's targets.
            With 0, only statistics are kept.
        max_examples: About how many of the current task's examples to use; None uses all.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        layer: str = OUTPUT,
        exemplars: int = 0,
        pool: Pool = "mean",
        max_examples: int | None = 10_000,
    ) -> None:
        check_limit(max_examples)
        self._tap = Tap(model, [layer], pool)
        self._tracker, self._limit = Tracker(exemplars), max_examples
        self._old: dict[str, _OldTask] = {}
        self._form = AFFINE  # How all the heads read the layer.
        self._replaced: list[tuple[nn.Module, Saved]] = []

    @property
    def bytes_kept(self) -> dict[str, int]:
        """For each task, the size of its statistics and stored examples."""
        return {
            name: self._tracker.nbytes(name) + sum(value.nbytes for batch in task.examples for value in batch.values())
            for name, task in self._old.items()
        }

    @contextmanager
    def task(
        self,
        name: object,
        train: Data,
        *,
        head: Head,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str = "classification",
    ) -> Iterator[None]:
        """Wrap the training of one task. The arguments are those of `Recorder.task`, without test data.

        A task may come round again under the same name. If the block raises, no head is touched.
        """
        name, kind = str(name), objective_named(objective)
        with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
            folder = Path(scratch, "inputs")
            targets, notices = freeze(train, f"the data of task '{name}'", self._limit, kind, folder)
            for each in notices:
                warn(each)
            batch = first_batch(folder)

            def checked() -> Writable:
                module = self._own_module(name, head)
                found = Writable(self._tap, module, kind, forward, name, batch, repool=not self._old)
                found.name_rows(named_classes(module, classes), targets)
                self._check_form(name, found)
                return found

            if isinstance(head, nn.Module):  # Names and functions may stand for a head that is not built yet.
                checked()
            before = self._read(thaw(folder), forward) if self._old.keys() - {name} else None
            yield
            task = _OldTask(checked())
            after = self._read(thaw(folder), forward)
            self._tracker.forget(name)
            self._old.pop(name, None)
            self._replaced = []
            if before is not None:
                self._realign(Current.of(kind, before, after, targets), batch)
            self._tracker.learn(name, Onset(kind, after, targets, task.head.readout(batch), task.head.form))
            task.examples = _pick(thaw(folder), self._tracker.rows(name))
            self._old[name] = task

    def undo(self) -> None:
        """Put back the heads that the last task's end overwrote. The next task's end repairs them afresh."""
        for module, copies in self._replaced:
            restore(module, copies)
        self._replaced = []

    def _realign(self, current: Current, batch: Inputs) -> None:
        stored = {
            name: self._read(task.examples, task.head.forward) for name, task in self._old.items() if task.examples
        }
        self._tracker.advance(current, stored)
        said: dict[Code, list[str]] = defaultdict(list)
        for name, new in self._tracker.readouts().items():
            task = self._old[name]
            trial = task.examples[0] if task.examples else batch
            live = task.head.readout(trial)
            if not getattr(new, "trust", 1):
                said[Code.REPAIR_DECLINED].append(name)
            elif name in stored and self._merit(name, new, stored[name]) < self._merit(name, live, stored[name]):
                said[Code.REPAIR_NOT_WRITTEN].append(name)
            elif not _same(new.ordered(live.classes), live):
                self._replaced.append((task.head.module, saved(task.head.module)))
                task.head.write(new, trial)
                said[Code.REPAIR_UNCHECKED] += [name] * (self._tracker.exemplars < _ENOUGH)
        for code, names in said.items():
            if names:
                warn(notice(code, names))

    def _merit(self, name: str, readout: Readout, features: np.ndarray) -> float:
        return self._old[name].head.objective.merit(readout, features, self._tracker.state[name]["stored_targets"])

    def _read(self, batches: Iterable[Inputs], forward: Forward | None) -> np.ndarray:
        return self._form.reads(self._tap.read(batches, forward)[self._tap.layers[0]])

    def _own_module(self, name: str, head: Head) -> nn.Module:
        if not isinstance(module := resolve(self._tap.model, head), nn.Module):
            raise InputError(f"The head of task '{name}' must be a module, for repair to write to.")
        for other, task in self._old.items():
            if other != name and _matrices(task.head.module) & _matrices(module):
                raise InputError(f"Tasks '{other}' and '{name}' share a head. Repair needs one for each task.")
        return module

    def _check_form(self, name: str, head: Writable) -> None:
        if self._old and head.form.normalised != self._form.normalised:
            raise InputError(
                f"Only some heads scale the features to length one, and that of task '{name}' differs from the "
                "earlier ones. Repair needs all heads to read the same features."
            )
        self._form = head.form


def _matrices(module: nn.Module) -> set[int]:
    return {id(each) for each in module.parameters() if each.ndim > 1}


def _same(one: Readout, other: Readout) -> bool:
    pairs = (one.weight, other.weight), (one.bias, other.bias)
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=1e-9) for a, b in pairs)


def _pick(batches: Iterator[Inputs], rows: np.ndarray) -> list[Inputs]:
    """The examples at the sorted `rows`, still in their batches, whose padding may differ."""
    picked, start = [], 0
    for batch in batches:
        count = count_of(batch)
        if (inside := rows[(start <= rows) & (rows < start + count)] - start).size:
            picked.append({key: value[inside] for key, value in batch.items()})
        start += count
    return picked
