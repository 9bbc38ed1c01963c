"""Repairing a PyTorch model's old heads in place, at each task boundary."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pentimento.core.errors import InputError
from pentimento.deep.examples import Inputs, check_limit, draw, freeze, thaw
from pentimento.deep.features import OUTPUT, Forward, Pool, Tap
from pentimento.deep.heads import Head, check_classes, head_arrays, resolve
from pentimento.diagnosis.readout import Readout
from pentimento.repair.drift import Current
from pentimento.repair.export import as_head
from pentimento.repair.memory import Memory, advance, check_budget


@dataclass
class _OldTask:
    memory: Memory
    head: nn.Linear
    classes: np.ndarray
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
        exemplars: How many examples of each class to store. With 0, only statistics are kept.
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
        check_budget(exemplars)
        check_limit(max_examples)
        self._tap = Tap(model, [layer], pool)
        self._exemplars, self._limit = exemplars, max_examples
        self._old: dict[str, _OldTask] = {}

    @property
    def bytes_kept(self) -> dict[str, int]:
        """For each task, the size of its statistics and stored examples."""
        return {
            name: task.memory.nbytes + sum(value.nbytes for batch in task.examples for value in batch.values())
            for name, task in self._old.items()
        }

    @contextmanager
    def task(
        self, name: object, train: Any, *, head: Head, classes: Any = None, forward: Forward | None = None
    ) -> Iterator[None]:
        """Wrap the training of one task. The arguments are those of `Recorder.task`, without test data.

        A task may come round again under the same name. If the block raises, no head is touched.
        """
        name = str(name)
        with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
            folder = Path(scratch, "inputs")
            labels = freeze(draw(train, f"the data of task '{name}'", self._limit), folder)
            if isinstance(head, nn.Module):
                self._checked(name, head, classes, labels, next(thaw(folder)), forward)
            others = [task for other, task in self._old.items() if other != name]
            before = self._read(thaw(folder), forward) if others else None
            yield
            linear, arrays = self._checked(name, head, classes, labels, next(thaw(folder)), forward)
            after = self._read(thaw(folder), forward)
            if before is not None:
                stored = [self._read(task.examples, task.forward) if task.examples else None for task in others]
                advance([task.memory for task in others], Current(before, after, labels), stored)
                for task in others:
                    _overwrite(task)
            memory = Memory(after, labels, Readout.from_head(**arrays), self._exemplars)
            self._old[name] = _OldTask(memory, linear, arrays["classes"], _pick(thaw(folder), memory.rows), forward)

    def _read(self, batches: Any, forward: Forward | None) -> np.ndarray:
        return self._tap.read(batches, forward)[self._tap.layers[0]]

    def _checked(
        self, name: str, head: Head, classes: Any, labels: np.ndarray, batch: Inputs, forward: Forward | None
    ) -> tuple[nn.Linear, dict[str, np.ndarray]]:
        """The task's head and a copy of its arrays, once it is known that repair can write to it."""
        linear, layer = resolve(self._tap.model, head), self._tap.layers[0]
        if not isinstance(linear, nn.Linear) or linear.bias is None:
            raise InputError(f"The head of task '{name}' must be an nn.Linear with a bias, for repair to write to.")
        for other, task in self._old.items():
            if other != name and task.head.weight is linear.weight:
                raise InputError(f"Tasks '{other}' and '{name}' share a head. Repair needs one for each task.")
        arrays = head_arrays(self._tap.model, linear, classes)
        check_classes(name, arrays, labels)
        units = self._read([batch], forward).shape[1]
        if units != linear.in_features or self._tap.read_by(linear, batch, forward) == []:
            raise InputError(
                f"The head of task '{name}' does not read layer '{layer}' ({units} features). "
                "Name the module that feeds it, or '<head name>:input'."
            )
        return linear, arrays


def _overwrite(task: _OldTask) -> None:
    weight, bias = as_head(task.memory.readout(), task.classes, task.head.out_features)
    if weight.shape != task.head.weight.shape:
        raise InputError(
            f"An old head takes {task.head.in_features} features, but the layer now has {weight.shape[1]}."
        )
    with torch.no_grad():
        task.head.weight.copy_(torch.from_numpy(weight))
        task.head.bias.copy_(torch.from_numpy(bias))


def _pick(batches: Iterator[Inputs], rows: np.ndarray) -> list[Inputs]:
    """The examples at the sorted `rows`, still in their batches, whose padding may differ."""
    picked, start = [], 0
    for batch in batches:
        count = len(next(iter(batch.values())))
        if (inside := rows[(start <= rows) & (rows < start + count)] - start).size:
            picked.append({key: value[inside] for key, value in batch.items()})
        start += count
    return picked
