"""Repairing a PyTorch model's old heads in place, at each task boundary."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pentimento.core.errors import InputError
from pentimento.core.notices import Code, notice, warn
from pentimento.deep.examples import Data, Inputs, check_limit, freeze, thaw
from pentimento.deep.features import OUTPUT, Forward, Pool, Tap
from pentimento.deep.heads import Classes, Head, check_rows, head_arrays, resolve
from pentimento.linear.readout import Readout
from pentimento.objectives import objective_named
from pentimento.objectives.base import Objective
from pentimento.repair.export import like_head
from pentimento.repair.method import Current, Onset
from pentimento.repair.tracker import Tracker

_ENOUGH = 5  # Stored examples for each group. With fewer, benchmarks/objectives.py finds great harm.


@dataclass
class _OldTask:
    """What the tracker cannot hold: the way to a task's head, and its stored examples' inputs."""

    linear: nn.Linear
    classes: np.ndarray
    objective: Objective
    examples: list[Inputs]
    forward: Forward | None


class Realigner:
    """Keeps the heads of old tasks aligned with a backbone that goes on learning.

    >>> realigner = Realigner(model, layer="backbone", exemplars=5)
    >>> for name, train in tasks.items():
    ...     with realigner.task(name, train, head=model.heads[name]):
    ...         fit(model, train)

    When a block ends, the weight and bias of every earlier head are overwritten. Nothing else in the model
    changes, nor any random state, so the backbone learns exactly as it would have. Each task needs its own head.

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
        self._warned = False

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
            targets = freeze(train, f"the data of task '{name}'", self._limit, kind, folder)

            def checked() -> _OldTask:
                linear = self._writable(name, head)
                arrays = head_arrays(self._tap.model, linear, classes, kind)
                check_rows(name, arrays, kind, targets)
                self._check_reads_layer(name, linear, next(thaw(folder)), forward)
                return _OldTask(linear, arrays.classes, kind, [], forward)

            if not kind.exclusive and self._tracker.exemplars < _ENOUGH and not self._warned:
                warn(notice(Code.REPAIR_UNCHECKED, enough=_ENOUGH, group=kind.terms.group, objective=kind.name), 3)
                self._warned = True
            if isinstance(head, nn.Module):  # Names and functions may stand for a head that is not built yet.
                checked()
            before = self._read(thaw(folder), forward) if self._old.keys() - {name} else None
            yield
            task, after = checked(), self._read(thaw(folder), forward)
            self._tracker.forget(name)
            self._old.pop(name, None)
            if before is not None:
                self._realign(Current.of(kind, before, after, targets))
            self._tracker.learn(name, Onset(kind, after, targets, self._head_of(task)))
            task.examples = _pick(thaw(folder), self._tracker.rows(name))
            self._old[name] = task

    def _realign(self, current: Current) -> None:
        stored = {name: self._read(task.examples, task.forward) for name, task in self._old.items() if task.examples}
        self._tracker.advance(current, stored)
        for name, readout in self._tracker.readouts().items():
            task = self._old[name]
            single_logit = task.linear.out_features == 1
            _overwrite(task.linear, like_head(readout, self._head_of(task), task.objective, single_logit=single_logit))

    def _read(self, batches: Iterable[Inputs], forward: Forward | None) -> np.ndarray:
        return self._tap.read(batches, forward)[self._tap.layers[0]]

    def _head_of(self, task: _OldTask) -> Readout:
        return Readout.from_head(**head_arrays(self._tap.model, task.linear, task.classes, task.objective).by_part())

    def _writable(self, name: str, head: Head) -> nn.Linear:
        linear = resolve(self._tap.model, head)
        if not isinstance(linear, nn.Linear) or linear.bias is None:
            raise InputError(f"The head of task '{name}' must be an nn.Linear with a bias, for repair to write to.")
        for other, task in self._old.items():
            if other != name and task.linear.weight is linear.weight:
                raise InputError(f"Tasks '{other}' and '{name}' share a head. Repair needs one for each task.")
        return linear

    def _check_reads_layer(self, name: str, linear: nn.Linear, batch: Inputs, forward: Forward | None) -> None:
        units = self._read([batch], forward).shape[1]
        if units != linear.in_features or self._tap.read_by(linear, batch, forward) == []:
            raise InputError(
                f"The head of task '{name}' does not read layer '{self._tap.layers[0]}' ({units} features). "
                "Name the module that feeds it, or '<head name>:input'."
            )


def _overwrite(linear: nn.Linear, new: Readout) -> None:
    if new.weight.shape != linear.weight.shape:
        raise InputError(
            f"An old head takes {linear.in_features} features, but the layer now has {new.weight.shape[1]}."
        )
    with torch.no_grad():
        linear.weight.copy_(torch.from_numpy(new.weight))
        linear.bias.copy_(torch.from_numpy(new.bias))


def _pick(batches: Iterator[Inputs], rows: np.ndarray) -> list[Inputs]:
    """The examples at the sorted `rows`, still in their batches, whose padding may differ."""
    picked, start = [], 0
    for batch in batches:
        count = len(next(iter(batch.values())))
        if (inside := rows[(start <= rows) & (rows < start + count)] - start).size:
            picked.append({key: value[inside] for key, value in batch.items()})
        start += count
    return picked
