"""Recording a run of two phases from a model before and after fine-tuning."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from pentimento.deep.examples import Data, Inputs, check_limit, check_targets, freeze, thaw
from pentimento.deep.features import OUTPUT, Forward, Pool, Tap
from pentimento.deep.heads import Classes, Head, check_rows, head_arrays, resolve
from pentimento.deep.layers import default_layers
from pentimento.deep.weights import Weights, as_model
from pentimento.objectives.base import Objective
from pentimento.repair.method import Current
from pentimento.runs.arrays import Arrays
from pentimento.runs.checks import checked_run
from pentimento.runs.keys import SPLITS, Key
from pentimento.runs.run import Run

TASK = "old task"


@dataclass(frozen=True)
class Finetuning:
    """A model before and after fine-tuning, the old task's head in the first, and how to run both."""

    before: nn.Module
    after: nn.Module
    head: Head | None
    pool: Pool
    forward: Forward | None

    @classmethod
    def load(
        cls,
        before: Weights,
        after: Weights,
        model: nn.Module | None,
        head: Head | None,
        pool: Pool,
        forward: Forward | None,
    ) -> "Finetuning":
        """Load what is given as weights into copies of `model`. Fine-tuning may have replaced the head."""
        template = next((each for each in (model, before, after) if isinstance(each, nn.Module)), None)
        head_name = _name_of(head, [before, model, after])
        if isinstance(head, nn.Module) and head_name and not isinstance(before, nn.Module):
            head = head_name  # The head's weights are then those in the state dict.
        models = as_model(before, template, "before"), as_model(after, template, "after", keep=head_name)
        return cls(*models, head, pool, forward)

    def record(
        self,
        data: Mapping[str, Data],
        objective: Objective,
        layers: str | Sequence[str] | None,
        classes: Classes | None,
        max_examples: int | None,
    ) -> tuple[list[Run], Current | None]:
        """A run for each layer, the head's last; and that layer's features of `data["new"]`, before and after.

        `data` has "train" and "test" for the old task, and optionally "new".
        """
        check_limit(max_examples)
        with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
            folder, targets = Path(scratch), {}
            for split, examples in data.items():
                kind = None if split == "new" else objective
                targets[split] = freeze(examples, f"the {split} data", max_examples, kind, folder / split)
            check_targets(objective, targets["train"], targets["test"], "the old task")
            head = self._head_arrays(classes, objective, targets["train"])
            names = self._layers(layers, next(thaw(folder / "train")))
            shared = {Key(TASK, "onset"): np.array(0), Key(TASK, "objective"): np.array(objective.name)}
            arrays = {name: shared | {Key.targets(TASK, split): targets[split] for split in SPLITS} for name in names}
            arrays[names[-1]] |= head
            for split in SPLITS:
                for phase, features in enumerate(self._read(names, folder / split)):
                    for name in names:
                        arrays[name][Key(TASK, split, phase)] = features[name]
            current = self._current(names[-1], folder / "new", targets["new"]) if "new" in data else None
        runs = [checked_run(Arrays("fine-tuning", each, each.__getitem__), name) for name, each in arrays.items()]
        return runs, current

    def _head_arrays(self, classes: Classes | None, objective: Objective, targets: np.ndarray) -> dict[Key, np.ndarray]:
        if self.head is None:
            return {}
        head = head_arrays(self.before, self.head, classes, objective)
        check_rows(TASK, head, objective, targets)
        return {Key(TASK, part): array for part, array in head.by_part().items()}

    def _layers(self, asked: str | Sequence[str] | None, batch: Inputs) -> list[str]:
        """The layers to look at, ending in the one that the head reads."""
        forward = self._forward_of(self.before)
        names = (
            default_layers(self.before, batch, self.pool, forward) if asked is None else Tap(self.before, asked).layers
        )
        if self.head is None:
            return names
        read = _layer_read_by(Tap(self.before, names, self.pool), self.head, batch, forward)
        read = read or (OUTPUT if asked is None else names[-1])
        return [*(name for name in names if name != read), read]

    def _read(self, layers: Sequence[str], folder: Path) -> list[dict[str, np.ndarray]]:
        """Each layer's features, before and after."""
        models = self.before, self.after
        return [Tap(model, layers, self.pool).read(thaw(folder), self._forward_of(model)) for model in models]

    def _current(self, layer: str, folder: Path, classes: np.ndarray) -> Current:
        before, after = self._read([layer], folder)
        return Current(before[layer], after[layer], classes)

    def _forward_of(self, model: nn.Module) -> Forward | None:
        return None if self.forward is None else partial(self.forward, model)


def _name_of(head: Head | None, owners: Iterable[Weights | None]) -> str | None:
    modules = (pair for owner in owners if isinstance(owner, nn.Module) for pair in owner.named_modules())
    return head if isinstance(head, str) else next((name for name, module in modules if module is head), None)


def _layer_read_by(tap: Tap, head: Head, batch: Inputs, forward: Forward | None) -> str | None:
    """The layer that the head reads, which may have to be its own input; None if the model never calls it."""
    linear = resolve(tap.model, head)
    if not isinstance(linear, nn.Linear) or (matches := tap.read_by(linear, batch, forward)) is None:
        return None
    return matches[-1] if matches else f"{_name_of(linear, [tap.model])}:input"
