"""Recording a run of two phases from a model before and after fine-tuning."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.method import Current
from pentimento.continual.pytorch.reading.answers import Answers
from pentimento.continual.pytorch.reading.calling import Forward, Inputs
from pentimento.continual.pytorch.reading.examples import Data, check_limit, check_targets
from pentimento.continual.pytorch.reading.features import OUTPUT, Known, Pool, Tap
from pentimento.continual.pytorch.reading.frozen import first_batch, freeze, thaw
from pentimento.continual.pytorch.reading.head_check import Reading, answers_the_task, own_answers, read_head
from pentimento.continual.pytorch.reading.head_module import head_arrays
from pentimento.continual.pytorch.reading.heads import Classes, Head, Parts, named_classes, resolve
from pentimento.continual.pytorch.reading.layers import default_layers
from pentimento.continual.pytorch.reading.weights import Weights, as_model, check_distinct, has_head
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.checks import checked_run
from pentimento.continual.runs.keys import SPLITS, Key
from pentimento.continual.runs.run import Run

TASK = "old task"


@dataclass(frozen=True)
class Side:
    """The model before or after fine-tuning, how to run it, and its head for the old task if it has one."""

    model: nn.Module
    forward: Forward | None
    head: nn.Module | Parts | None


def load_sides(
    before: Weights, after: Weights, model: nn.Module | None, head: Head | None, forward: Forward | None
) -> tuple[Side, Side]:
    """Load what is given as weights into copies of `model`. A head that is part of either is looked up in both."""
    owners = [each for each in (model, before, after) if isinstance(each, nn.Module)]
    first = as_model(before, next(iter(owners), None), "before")
    old = None if head is None else resolve(first, head)
    name = head if isinstance(head, str) else next(filter(None, (_name_in(each, old) for each in owners)), None)
    if name is not None and not isinstance(head, str) and name not in dict(first.named_modules()):
        name = None
    second = as_model(after, next(iter(owners), None), "after", name)
    check_distinct(before, after, (first, second), next(iter(owners), None))
    if name is None:
        new = old
    elif has_head(after, first, name):
        old, new = resolve(first, name), resolve(second, name)
    else:
        old, new = resolve(first, name), None
    runs = [forward and partial(forward, each) for each in (first, second)]
    return Side(first, runs[0], old), Side(second, runs[1], new)


class Finetuning:
    """What the two models make of the old task's examples."""

    def __init__(self, sides: Sequence[Side], objective: Objective, pool: Pool) -> None:
        self._sides = sides
        self._objective = objective
        self._pool = pool
        self._pools: dict[str, str] = {}
        self._known: Known = {}  # Both models have the same layers.

    def record(
        self, data: Mapping[str, Data], layers: str | Sequence[str] | None, classes: Classes | None, limit: int | None
    ) -> tuple[list[Run], Current | None]:
        """A run for each layer, the head's last; and that layer's features of `data["new"]`, before and after.

        `data` has "train" and "test" for the old task, and optionally "new".
        """
        check_limit(limit)
        with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
            folder, targets, places = Path(scratch), {}, {}
            for split, examples in data.items():
                kind = None if split == "new" else self._objective
                targets[split], places[split] = freeze(examples, f"the {split} data", limit, kind, folder / split)
            check_targets(self._objective, targets["train"], targets["test"], "the old task")
            batch = first_batch(folder / "train")
            names = self._layers(layers, batch)
            shared = {Key(TASK, "onset"): np.array(0), Key(TASK, "objective"): np.array(self._objective.name)}
            shared[Key(TASK, "index_test")] = places["test"]
            arrays = {name: shared | {Key.targets(TASK, split): targets[split] for split in SPLITS} for name in names}
            answers = self._heads(arrays[names[-1]], names[-1], batch, classes, targets["train"])
            self._features(arrays, answers, folder, targets["train"])
            current = self._current(names[-1], folder / "new", targets["new"]) if "new" in data else None
        held = {name: Arrays("fine-tuning", each, each.__getitem__) for name, each in arrays.items()}
        removed = self._sides[0].head is not None and self._sides[1].head is None
        return [replace(checked_run(layer, name), head_removed=removed) for name, layer in held.items()], current

    def _tap(self, side: Side, layers: str | Sequence[str]) -> Tap:
        tap = Tap(side.model, layers, self._pool)
        tap.pools, tap.known = self._pools, self._known
        return tap

    def _reading(self, side: Side, layers: Sequence[str], batch: Inputs, repool: bool = False) -> Reading:
        assert side.head is not None
        return read_head(self._tap(side, layers), side.head, self._objective, batch, side.forward, repool)

    def _layers(self, asked: str | Sequence[str] | None, batch: Inputs) -> list[str]:
        """The layers to look at, ending in the one that the head reads; which may have to be its own input."""
        side = self._sides[0]
        if asked is None:
            names = default_layers(side.model, batch, self._pool, side.forward)
        else:
            names = Tap(side.model, asked).layers
        if side.head is None:
            return names
        own = _name_in(side.model, side.head)
        reading = self._reading(side, [*names, OUTPUT] if asked is None else names, batch)
        if not reading.layers and own is not None:
            reading = self._reading(side, [f"{own}:input"], batch, repool=True)
            self._pools = dict.fromkeys(reading.layers, reading.pool) if reading.pool else {}
        reading.refuse_doubt(TASK, names)
        read = ([layer for layer in reading.layers if layer in names] or reading.layers)[-1]
        return [*(name for name in names if name != read), read]

    def _heads(
        self, arrays: dict[Key, np.ndarray], layer: str, batch: Inputs, classes: Classes | None, targets: np.ndarray
    ) -> list[Answers | None]:
        """Add both models' heads to the last layer's `arrays`, and say where each model's own answers are."""
        answers: list[Answers | None] = []
        for phase, side in enumerate(self._sides):
            if side.head is not None:
                reading = self._reading(side, [layer], batch)
                reading.refuse_doubt(TASK, [layer])
                rows = reading.classes(TASK, named_classes(side.head, classes), self._objective, targets)
                parts = head_arrays(side.head, reading, rows)
                arrays |= {Key(TASK, part, phase): array for part, array in parts.items()}
                arrays.setdefault(Key(TASK, "form"), np.array(reading.linear.form.name))
                answers.append(reading.answers)
            elif Key(TASK, "weight", 0) in arrays:
                answers.append(None)
            else:
                labels = self._objective.labels(targets)
                answers.append(own_answers(self._tap(side, layer), self._objective, batch, side.forward, labels))
        return answers

    def _features(
        self, arrays: dict[str, dict[Key, np.ndarray]], answers: list[Answers | None], folder: Path, targets: np.ndarray
    ) -> None:
        last = list(arrays.values())[-1]
        believed = Key(TASK, "weight", 0) in last  # Without a head, the output has to show that it answers the task.
        for phase, (side, pick) in enumerate(zip(self._sides, answers, strict=True)):
            tap = self._tap(side, list(arrays))
            for split in SPLITS:
                features, table = tap.see(thaw(folder / split), side.forward, pick)
                for name, values in features.items():
                    arrays[name][Key(TASK, split, phase)] = values
                if pick is None or table is None:
                    continue
                if (phase, split) == (0, "train"):
                    believed = believed or answers_the_task(pick.logits(table), self._objective, targets)
                if split == "test" and believed:
                    last[Key(TASK, "output", phase)] = pick.logits(table)

    def _current(self, layer: str, folder: Path, classes: np.ndarray) -> Current:
        before, after = (self._tap(side, layer).read(thaw(folder), side.forward)[layer] for side in self._sides)
        return Current(before, after, classes)


def _name_in(model: nn.Module, head: object) -> str | None:
    return next((name for name, module in model.named_modules() if module is head and name), None)
