"""Repair a PyTorch model's heads in place, at each task boundary."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from pentimento.common import InputError, PathLike, format_list, notice, warn
from pentimento.common.linear import AFFINE
from pentimento.common.objectives import get_objective
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.method import CurrentData, Exemplars, OnsetData
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.notices import Code
from pentimento.continual.pytorch.reading.examples import Data, check_max_examples
from pentimento.continual.pytorch.reading.features import OUTPUT, FeatureExtractor, Pool
from pentimento.continual.pytorch.reading.forward import Forward, Inputs, get_batch_size
from pentimento.continual.pytorch.reading.head_analysis import analyze_head
from pentimento.continual.pytorch.reading.heads import Classes, Head, get_named_classes, resolve_head
from pentimento.continual.pytorch.reading.input_cache import cache_inputs, load_inputs, load_trial_batch
from pentimento.continual.pytorch.writing.realigner_file import SavedState, sample_parameters, write_state
from pentimento.continual.pytorch.writing.registry import HeadRegistry, TaskInputs
from pentimento.continual.pytorch.writing.writable_head import WritableHead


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
        check_max_examples(max_examples)
        self._extractor = FeatureExtractor(model, [layer], pool)
        self._tracker = Tracker(exemplars)
        self._limit = max_examples
        self._fold_trackers = self._tracker.make_fold_trackers() if self._tracker.exemplars else []
        self._registry = HeadRegistry(model, self._tracker, self._fold_trackers, shared_head)
        self._form = AFFINE  # How all the heads read the layer.
        self._open_task: str | None = None
        # After `load`, a sample of the weights that the model should have.
        self._expected_weights: dict[str, list[float]] = {}
        if not self._tracker.exemplars:
            warn(notice(Code.NO_STORED_EXAMPLES, cause="exemplars=0 stores no examples", tasks="any task"))

    @property
    def learned(self) -> tuple[str, ...]:
        """The names of the tasks that have been finished, in order."""
        return tuple(self._registry.tasks)

    @property
    def repaired(self) -> tuple[str, ...]:
        """The names of the tasks whose head now holds a repair. The others have the head that training left."""
        return tuple(self._registry.list_repaired_tasks())

    @property
    def bytes_kept(self) -> dict[str, int]:
        """For each task, the size of its statistics and stored examples."""
        sizes = {}
        for name, task in self._registry.tasks.items():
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
        name = str(name)
        task_objective = get_objective(objective)
        self._check_resumed()
        with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
            folder = Path(scratch, "inputs")
            targets = cache_inputs(train, f"the data of task '{name}'", self._limit, task_objective, folder).targets
            batch = load_trial_batch(folder)

            def check_head() -> tuple[WritableHead, list[str]]:
                """Test the head as it is now. Return it, and the earlier tasks that it serves too."""
                module = self._resolve_module(name, head)
                writable = WritableHead.from_module(
                    self._extractor,
                    module,
                    objective=task_objective,
                    forward=forward,
                    task=name,
                    batch=batch,
                    targets=targets,
                    named_classes=get_named_classes(module, classes),
                    try_other_pools=not self._registry.tasks,
                )
                self._check_form(name, writable)
                return writable, self._registry.find_served_tasks(name, writable, task_objective.labels(targets))

            # Refuse a bad head before training. Names and functions may stand for one that is not built yet.
            if isinstance(head, nn.Module):
                check_head()
            elif isinstance(head, str):
                self._check_named_head(name, head, task_objective, batch, forward)
            self._registry.resume_training(self._resolve_module_before_training(name, head))
            has_earlier_tasks = any(task != name for task in self._registry.tasks)
            before = self._extract_features(load_inputs(folder), forward) if has_earlier_tasks else None

            self._open_task = name
            try:
                yield
            finally:
                self._open_task = None

            writable, served_tasks = check_head()
            after = self._extract_features(load_inputs(folder), forward)
            current = None if before is None else CurrentData.from_task(task_objective, before, after, targets)
            self._track(name, current, OnsetData(task_objective, after, targets, writable.read(batch), writable.form))
            exemplar_inputs = _select_rows(load_inputs(folder), self._tracker.get_exemplar_rows(name))
            self._registry.add(name, TaskInputs(forward, exemplar_inputs), writable, served_tasks)
            self._registry.repair(batch, Exemplars(after, targets))

    def undo(self) -> None:
        """Put back the heads as training left them. The next task's end repairs them afresh."""
        self._registry.undo()

    def save(self, path: PathLike) -> None:
        """Write the state as one safetensors file, between two tasks. Save the model's weights at the same time."""
        if self._open_task is not None:
            raise InputError(f"save() was called inside the block of task '{self._open_task}'. Call it between tasks.")
        write_state(path, self._settings, self._extractor, self._registry, self._trackers)

    def load(
        self, path: PathLike, *, heads: Mapping[Any, Head] | None = None, forwards: Mapping[Any, Forward] | None = None
    ) -> None:
        """Carry on from a file that `save` wrote, with the same settings and the model's weights of that time.

        A state without stored examples can be loaded under any `exemplars`, which then applies to later tasks.

        Args:
            heads: By task, the heads that cannot be found again by their names in the model.
            forwards: By task, any `forward` that it was given.
        """
        saved = SavedState.read(path)
        for key, value in saved.notes["settings"].items():
            if key == "exemplars" and value == 0:
                continue
            if value != self._settings[key]:
                raise InputError(f"{path} was saved with {key}={value!r}, not {self._settings[key]!r}.")

        heads_by_task = {str(name): head for name, head in (heads or {}).items()}
        forwards_by_task = {str(name): forward for name, forward in (forwards or {}).items()}
        # Both can raise, so nothing is changed until both have been loaded.
        tasks = saved.load_tasks(forwards_by_task)
        registered_heads = saved.load_heads(self._extractor, heads_by_task, forwards_by_task)
        self._registry.tasks = tasks
        self._registry.heads = registered_heads
        for tracker in self._trackers:
            tracker.state = saved.load_tracker_state(tracker.held_out)
        self._extractor.pools = saved.notes["pools"]
        self._expected_weights = saved.notes["sample"]
        self._form = registered_heads[-1].writable.form if registered_heads else AFFINE

        without_exemplars = [name for name, task in tasks.items() if not task.examples]
        if without_exemplars and self._tracker.exemplars:
            cause = f"{path} has no stored examples"
            warn(notice(Code.NO_STORED_EXAMPLES, cause=cause, tasks=format_list(without_exemplars)))

    @property
    def _settings(self) -> dict[str, object]:
        return {
            "layer": self._extractor.layers[0],
            "pool": self._extractor.pool if isinstance(self._extractor.pool, str) else "a function",
            "shared_head": self._registry.shared,
            "exemplars": self._tracker.exemplars,
            "max_examples": None if self._limit is None else int(self._limit),
        }

    @property
    def _trackers(self) -> list[Tracker]:
        return [self._tracker, *self._fold_trackers]

    def _track(self, name: str, current: CurrentData | None, onset: OnsetData) -> None:
        """Take the earlier tasks through the phase that taught task `name`, and begin to follow that one."""
        exemplar_features = self._extract_exemplar_features(name)
        folds = {task: self._tracker.get_exemplar_folds(task) for task in exemplar_features}
        for tracker in self._trackers:
            tracker.forget(name)
            if current is not None:
                visible_features = {
                    task: features[folds[task] != tracker.held_out] for task, features in exemplar_features.items()
                }
                tracker.advance(current, visible_features)
            tracker.learn(name, onset)

    def _check_resumed(self) -> None:
        """Refuse a model that has changed since `save`. Drift that no block saw would be missing from every repair."""
        present_weights = sample_parameters(self._extractor.model, []) if self._expected_weights else {}
        for name, expected in self._expected_weights.items():
            if len(present_weights.get(name, ())) == len(expected) and not np.allclose(
                present_weights[name], expected, rtol=0.01, atol=1e-6
            ):
                raise InputError(
                    f"The model's '{name}' is not as it was when the Realigner was saved. Load the weights from that "
                    "time before you start the next task. Later weights can be loaded inside the task's block."
                )
        self._expected_weights = {}

    def _extract_exemplar_features(self, excluded_task: str) -> dict[str, np.ndarray]:
        tasks = ((name, task) for name, task in self._registry.tasks.items() if name != excluded_task and task.examples)
        return {name: self._extract_features(task.examples, task.forward) for name, task in tasks}

    def _extract_features(self, batches: Iterable[Inputs], forward: Forward | None) -> np.ndarray:
        return self._form.transform_features(self._extractor.extract(batches, forward)[self._extractor.layers[0]])

    def _resolve_module(self, name: str, head: Head) -> nn.Module:
        module = resolve_head(self._extractor.model, head)
        if not isinstance(module, nn.Module):
            raise InputError(f"The head of task '{name}' must be a module, so that repair can write to it.")
        return module

    def _resolve_module_before_training(self, name: str, head: Head) -> nn.Module | None:
        """Return the head before training, if it exists yet and a shared head may have been copied into it."""
        has_shared_head = len(self._registry.heads) < len(self._registry.tasks)
        if has_shared_head:
            with suppress(InputError, LookupError, AttributeError):
                return self._resolve_module(name, head)
        return None

    def _check_named_head(
        self, name: str, head: str, objective: Objective, batch: Inputs, forward: Forward | None
    ) -> None:
        """Refuse now a head that exists and does not give the model's answers. It may still be built or grown."""
        try:
            analysis = analyze_head(
                self._extractor, self._resolve_module(name, head), objective, batch, forward, not self._registry.tasks
            )
        except InputError as problem:
            warn(notice(Code.HEAD_NOT_READY, problem=str(problem)))
        else:
            analysis.raise_if_unverified(name, self._extractor.layers)

    def _check_form(self, name: str, head: WritableHead) -> None:
        if self._registry.tasks and head.form.normalised != self._form.normalised:
            raise InputError(
                f"The head of task '{name}' differs from the earlier heads, because only some of them are cosine "
                "heads, which normalise the features. Repair needs all heads to read the same features."
            )
        self._form = head.form


def _select_rows(batches: Iterator[Inputs], rows: np.ndarray) -> list[Inputs]:
    """Select the examples at the sorted `rows`. They stay in their batches, whose padding may differ."""
    selected = []
    start = 0
    for batch in batches:
        end = start + get_batch_size(batch)
        rows_in_batch = rows[(start <= rows) & (rows < end)] - start
        if rows_in_batch.size:
            selected.append({key: value[rows_in_batch] for key, value in batch.items()})
        start = end
    return selected
