"""Repairing a PyTorch model's heads in place, at each task boundary."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from pentimento.common import InputError, PathLike, listed, notice, warn
from pentimento.common.linear import AFFINE
from pentimento.common.objectives import objective_named
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.method import Current, Onset, Stored
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.notices import Code
from pentimento.continual.pytorch.reading.calling import Forward, Inputs, count_of
from pentimento.continual.pytorch.reading.examples import Data, check_limit
from pentimento.continual.pytorch.reading.features import OUTPUT, Pool, Tap
from pentimento.continual.pytorch.reading.frozen import first_batch, freeze, thaw
from pentimento.continual.pytorch.reading.head_check import read_head
from pentimento.continual.pytorch.reading.heads import Classes, Head, named_classes, resolve
from pentimento.continual.pytorch.writing.old_heads import OldHeads, OldTask
from pentimento.continual.pytorch.writing.realigner_file import SavedState, sample_of, write_state
from pentimento.continual.pytorch.writing.writable import Writable


class Realigner:
    """Keeps the heads of old tasks aligned with a backbone that goes on learning.

    >>> realigner = Realigner(model, layer="backbone")
    >>> for name, train in tasks.items():
    ...     with realigner.task(name, train, head=model.heads[name]):
    ...         fit(model, train)

    When a block ends, every head that serves an earlier task is rebuilt, and cross-validated on the stored examples.
    It is written only if it is clearly better there than the head that training left. A head that several tasks share
    is rebuilt over all their classes, and gets its trained weights back when the next block begins. Nothing else in
    the model changes, nor any random state, so the backbone learns exactly as it would have.

    Args:
        layer: The module whose output the heads read; names and `pool` are as for `Recorder`.
        exemplars: How many examples to store of each class, label, or quintile of a regression's targets.
            With 0, no head can be checked, and so none is written.
        max_examples: About how many of the current task's examples to use; None uses all.
        shared_head: Whether each task's head takes over from the one before. None assumes so if it is the same
            module, or has replaced it with more rows, for new classes.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        layer: str = OUTPUT,
        exemplars: int = 10,
        pool: Pool = "mean",
        max_examples: int | None = 10_000,
        shared_head: bool | None = None,
    ) -> None:
        check_limit(max_examples)
        self._tap = Tap(model, [layer], pool)
        self._tracker, self._limit = Tracker(exemplars), max_examples
        self._folds = self._tracker.fold_trackers() if self._tracker.exemplars else []
        self._old = OldHeads(model, self._tracker, self._folds, shared_head)
        self._form = AFFINE  # How all the heads read the layer.
        self._open: str | None = None
        self._expected: dict[str, list[float]] = {}  # After `load`, a sample of the weights that the model should have.
        if not self._tracker.exemplars:
            warn(notice(Code.NO_STORED_EXAMPLES, cause="exemplars=0 stores no examples", tasks="any task"))

    @property
    def learned(self) -> tuple[str, ...]:
        """The names of the tasks that have been finished, in order."""
        return tuple(self._old.tasks)

    @property
    def repaired(self) -> tuple[str, ...]:
        """The names of the tasks whose head now holds a repair. The others have the head that training left."""
        return tuple(self._old.repaired())

    @property
    def bytes_kept(self) -> dict[str, int]:
        """For each task, the size of its statistics and stored examples."""
        sizes = {}
        for name, task in self._old.tasks.items():
            statistics = sum(tracker.nbytes(name) for tracker in self._trackers)
            sizes[name] = statistics + sum(value.nbytes for batch in task.examples for value in batch.values())
        return sizes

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

        Give a head that grows inside the block by its name. A task may come round again under the same name.
        If the block raises, no head is repaired.
        """
        name, kind = str(name), objective_named(objective)
        self._check_resumed()
        with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
            folder = Path(scratch, "inputs")
            frozen = freeze(train, f"the data of task '{name}'", self._limit, kind, folder)
            batch, targets = first_batch(folder), frozen.targets

            def checked() -> tuple[Writable, list[str]]:
                module = self._module(name, head)
                named, first = named_classes(module, classes), not self._old.tasks
                found = Writable.tested(self._tap, module, kind, forward, name, batch, targets, named, repool=first)
                self._check_form(name, found)
                return found, self._old.served_by(name, found, kind.labels(targets))

            if isinstance(head, nn.Module):  # Names and functions may stand for a head that is not built yet.
                checked()
            elif isinstance(head, str):
                self._check_named_head(name, head, kind, batch, forward)
            self._old.resume_training(self._module_so_far(name, head))
            before = self._read(thaw(folder), forward) if self._old.tasks.keys() - {name} else None
            self._open = name
            try:
                yield
            finally:
                self._open = None
            writable, served = checked()
            after = self._read(thaw(folder), forward)
            current = None if before is None else Current.of(kind, before, after, targets)
            self._track(name, current, Onset(kind, after, targets, writable.readout(batch), writable.form))
            self._old.add(name, OldTask(forward, _pick(thaw(folder), self._tracker.rows(name))), writable, served)
            self._old.repair(batch, Stored(after, targets))

    def undo(self) -> None:
        """Put back the heads as training left them. The next task's end repairs them afresh."""
        self._old.undo()

    def save(self, path: PathLike) -> None:
        """Write the state as one safetensors file, between two tasks. Save the model's weights at the same time."""
        if self._open is not None:
            raise InputError(f"save() was called inside the block of task '{self._open}'; do that between tasks.")
        write_state(path, self._settings, self._tap, self._old, self._trackers)

    def load(
        self, path: PathLike, *, heads: Mapping[Any, Head] | None = None, forwards: Mapping[Any, Forward] | None = None
    ) -> None:
        """Carry on from a file that `save` wrote, with the same settings and the model's weights of that time.

        A state without stored examples can be loaded under any `exemplars`, which then applies to later tasks.

        Args:
            heads: By task, the heads that cannot be found again by their names in the model.
            forwards: By task, any `forward` that it was given.
        """
        saved, given = SavedState.read(path), {str(name): each for name, each in (heads or {}).items()}
        for key, value in saved.notes["settings"].items():
            if value != self._settings[key] and (key, value) != ("exemplars", 0):
                raise InputError(f"{path} was saved with {key}={value!r}, not {self._settings[key]!r}.")
        functions = {str(name): each for name, each in (forwards or {}).items()}
        self._old.tasks, self._old.heads = saved.tasks(functions), saved.heads(self._tap, given, functions)
        for tracker in self._trackers:
            tracker.state = saved.states(tracker.held_out)
        self._tap.pools, self._expected = saved.notes["pools"], saved.notes["sample"]
        self._form = self._old.heads[-1].writable.form if self._old.heads else AFFINE
        unchecked = [name for name, task in self._old.tasks.items() if not task.examples]
        if unchecked and self._tracker.exemplars:
            warn(notice(Code.NO_STORED_EXAMPLES, cause=f"{path} has no stored examples", tasks=listed(unchecked)))

    @property
    def _settings(self) -> dict[str, object]:
        pool = self._tap.pool if isinstance(self._tap.pool, str) else "a function"
        sizes = {"exemplars": self._tracker.exemplars, "max_examples": self._limit and int(self._limit)}
        return {"layer": self._tap.layers[0], "pool": pool, "shared_head": self._old.shared, **sizes}

    @property
    def _trackers(self) -> list[Tracker]:
        return [self._tracker, *self._folds]

    def _track(self, name: str, current: Current | None, onset: Onset) -> None:
        """Carry the earlier tasks through the phase that taught task `name`, and begin to follow that one."""
        stored = self._stored_features(name)
        folds = {task: self._tracker.folds(task) for task in stored}
        for tracker in self._trackers:
            tracker.forget(name)
            if current is not None:
                own = {task: features[folds[task] != tracker.held_out] for task, features in stored.items()}
                tracker.advance(current, own)
            tracker.learn(name, onset)

    def _check_resumed(self) -> None:
        """Drift that no block saw would be missing from every later repair."""
        now = sample_of(self._tap.model, []) if self._expected else {}
        for name, then in self._expected.items():
            if len(now.get(name, ())) == len(then) and not np.allclose(now[name], then, rtol=0.01, atol=1e-6):
                raise InputError(
                    f"The model's '{name}' is not as it was when the Realigner was saved. Load the weights of that "
                    "time before the next block; later ones can be loaded inside it."
                )
        self._expected = {}

    def _stored_features(self, but: str) -> dict[str, np.ndarray]:
        tasks = ((name, task) for name, task in self._old.tasks.items() if name != but and task.examples)
        return {name: self._read(task.examples, task.forward) for name, task in tasks}

    def _read(self, batches: Iterable[Inputs], forward: Forward | None) -> np.ndarray:
        return self._form.reads(self._tap.read(batches, forward)[self._tap.layers[0]])

    def _module(self, name: str, head: Head) -> nn.Module:
        if not isinstance(module := resolve(self._tap.model, head), nn.Module):
            raise InputError(f"The head of task '{name}' must be a module, for repair to write to.")
        return module

    def _module_so_far(self, name: str, head: Head) -> nn.Module | None:
        """The head before training, if a shared one may have been copied into it and it exists yet."""
        with suppress(InputError, LookupError, AttributeError):
            return self._module(name, head) if len(self._old.heads) < len(self._old.tasks) else None
        return None

    def _check_named_head(
        self, name: str, head: str, objective: Objective, batch: Inputs, forward: Forward | None
    ) -> None:
        """Refuse now a head that exists and does not give the model's answers. It may still be built or grown."""
        try:
            reading = read_head(self._tap, self._module(name, head), objective, batch, forward, not self._old.tasks)
        except InputError as problem:
            warn(notice(Code.HEAD_NOT_READY, problem=str(problem)))
        else:
            reading.refuse_doubt(name, self._tap.layers)

    def _check_form(self, name: str, head: Writable) -> None:
        if self._old.tasks and head.form.normalised != self._form.normalised:
            raise InputError(
                f"Only some heads scale the features to length one, and that of task '{name}' differs from the "
                "earlier ones. Repair needs all heads to read the same features."
            )
        self._form = head.form


def _pick(batches: Iterator[Inputs], rows: np.ndarray) -> list[Inputs]:
    """The examples at the sorted `rows`, still in their batches, whose padding may differ."""
    picked, start = [], 0
    for batch in batches:
        count = count_of(batch)
        if (inside := rows[(start <= rows) & (rows < start + count)] - start).size:
            picked.append({key: value[inside] for key, value in batch.items()})
        start += count
    return picked
