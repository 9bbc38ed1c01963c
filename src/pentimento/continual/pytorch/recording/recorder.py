"""Record a model's features and heads around each task of a user's own training loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import cast

from torch import nn

from pentimento.common import InputError, PathLike, check_writable, notice, warn
from pentimento.common.objectives import CLASSIFICATION, get_objective
from pentimento.continual.notices import Code
from pentimento.continual.pytorch.reading.examples import Data, check_max_examples
from pentimento.continual.pytorch.reading.features import OUTPUT, FeatureExtractor, Pool
from pentimento.continual.pytorch.reading.forward import Context, Forward
from pentimento.continual.pytorch.reading.heads import Classes, Head
from pentimento.continual.pytorch.recording.folder import FolderLock, open_store
from pentimento.continual.pytorch.recording.phases import PhaseWriter, TaskHandles
from pentimento.continual.runs.manifest import Manifest, TaskEntry
from pentimento.continual.runs.store import Store

# What the manifest says in place of a pool that is a function, which cannot be stored.
_CUSTOM_POOL = "a function"


class Recorder:
    """Records a run for `diagnose` and `realign`, in the folder `path`.

    >>> recorder = Recorder(model, "runs/mine", layers="backbone")
    >>> for name, (train, test) in tasks.items():
    ...     with recorder.task(name, train, test, head=model.heads[name]):
    ...         fit(model, train)

    Each loader is read once and its inputs are kept in `path`, so shuffling and augmentation cannot
    break the pairing of examples across phases. The model's parameters, BatchNorm statistics and
    train/eval flags, and all random states, are left as they were found.

    Args:
        layers: Module names as in `model.named_modules()`. `"name:input"` records a module's input, and
            `"output"` what the model returns. A module that runs twice gives its last value.
        pool: How tokens become one vector: `"mean"`, `"first"` or `"last"` (padding is skipped), under
            which convolutional maps are averaged; `"flatten"`; or a function to (examples, units).
        max_examples: About how many examples to keep of each split of each task, with every class; None keeps all.
        shared_head: Whether one head serves tasks with different classes. None infers it.
        resume: Carry on with the run in `path`, if there is one. Skip the tasks in `learned`, and hand
            their heads back with `watch` unless they were given by name, and any `forward` too. A batch is
            compared with the stored features before the next task begins. Tokens are pooled as they were.
        settings: Anything JSON can hold, to show in the report. Runs are averaged as repetitions only if these
            are the same, apart from seeds.
        allow_overlap: Accept a task whose test examples are mostly its training examples, and score on them.
    """

    def __init__(
        self,
        model: nn.Module,
        path: PathLike,
        *,
        layers: str | Sequence[str] = OUTPUT,
        pool: Pool = "mean",
        max_examples: int | None = 10_000,
        shared_head: bool | None = None,
        resume: bool = False,
        settings: Mapping[str, object] | None = None,
        allow_overlap: bool = False,
    ) -> None:
        check_max_examples(max_examples)
        self.path = Path(path)
        check_writable(self.path)
        extractor = FeatureExtractor(model, layers, pool)
        pool_name = _CUSTOM_POOL if callable(pool) else pool
        new_manifest = Manifest(
            files={layer: {} for layer in extractor.layers},
            shared_head=shared_head,
            settings=dict(settings or {}),
            pool=pool_name,
        )
        self._folder_lock = FolderLock(self.path, resume)
        with self._folder_lock.hold():
            self._store = open_store(self.path, new_manifest, resume)

        stored_pool = self._store.manifest.pool
        if stored_pool not in (None, pool_name):  # A resumed run goes on pooling as it did.
            if _CUSTOM_POOL in (stored_pool, pool_name):
                raise InputError(
                    f"{self.path} was pooled by {stored_pool}, and not by {pool_name}. Pass the same pool= as before."
                )
            extractor.pool = cast(Pool, stored_pool)
        if allow_overlap:
            with self._writing():
                self._store.manifest.allow_overlap = True

        self._writer = PhaseWriter(self._store, extractor, max_examples)
        self._open_task: str | None = None
        self._must_check_model = bool(self._tasks)  # Whether the model has yet to be compared with what is stored.
        self._has_warned = False

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def learned(self) -> tuple[str, ...]:
        """The names of the tasks that have been finished, in order."""
        return self._store.manifest.learned

    @contextmanager
    def task(
        self,
        name: object,
        train: Data | None,
        test: Data | None,
        *,
        head: Head | None = None,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str | None = None,
    ) -> Iterator[None]:
        """Record this task before the block, and every task so far after it. If the block raises, no phase is added.

        Args:
            train, test: A DataLoader, Dataset, list of batches or `(inputs, labels)` pair. A batch is
                `(inputs, labels, ...)`, or a dictionary with `"labels"`. None for a task that is being watched.
            head: The task's linear or cosine module; or its name in the model; or a function that returns it,
                `(weight, bias)` or `(weight, bias, classes)`. Without one, a probe stands in.
            classes: The label of each of the head's rows, where that is not 0, 1, 2, … If the labels are a
                table, it is the number of the column that each row answers. Without a head, it describes the
                columns of the model's output, from which `live` is then computed.
            forward: Called on each batch's inputs in place of the model, as in `lambda x: model(x, task=3)`.
            objective: `"classification"`, `"balanced"`, `"regression"` or `"multilabel"`. By default it is the
                first, or the one that the task is being watched with.
        """
        name = str(name)
        self._refuse_inside_a_task(f"Task '{name}' was started")
        if name in self.learned:
            raise InputError(
                f"Task '{name}' has been learned already. To record more training on it, train and then call "
                "snapshot()."
            )
        self.begin(name, train, test, head=head, classes=classes, forward=forward, objective=objective)
        self._folder_lock.exclusive = True
        try:
            yield
            self.finish(name)
        finally:
            self._open_task = None
            self._folder_lock.release()

    def begin(
        self,
        name: object,
        train: Data | None,
        test: Data | None,
        *,
        head: Head | None = None,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str | None = None,
    ) -> None:
        """The start of `task`, for training that is driven by callbacks. Call `finish` when it ends.

        If it never does, no phase is added, and the same task may be begun again.
        """
        name = str(name)
        if name != self._open_task:
            self._refuse_inside_a_task(f"Task '{name}' was started")
        self._check_heads_present()
        with self._writing():
            if name in self._tasks:
                self._update_handles(name, TaskHandles(head, classes, forward))
            self._check_resumed(strictly=not self._store.manifest.training)
            self._watch(name, train, test, TaskHandles(head, classes, forward), objective)
            if isinstance(self._writer.handles[name].head, str | nn.Module) and name not in self.learned:
                self._check_head_before_training(name)
            self._store.manifest.training = True
        self._folder_lock.acquire()
        self._open_task = name

    def finish(self, name: object, *others: object) -> None:
        """The end of `task`: record every task so far as a new phase, which is this task's onset unless it has one.

        An earlier recorder of the same folder may have begun the task. Only a head's name outlives that one, so
        give anything else again with `watch` first.

        For joint training, `watch` every task, train, and then finish all at once.
        """
        task_names = list(dict.fromkeys(str(task) for task in (name, *others)))
        for task_name in task_names:
            if task_name not in self._tasks:
                raise InputError(f"Task '{task_name}' cannot be finished, since it was never begun.")
        if self._open_task not in task_names:
            self._refuse_inside_a_task(f"Task '{name}' was finished")
        self._next_phase([task_name for task_name in task_names if task_name not in self.learned])
        self._open_task = None
        self._folder_lock.release()

    def watch(
        self,
        name: object,
        train: Data | None,
        test: Data | None,
        *,
        head: Head | None = None,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str | None = None,
    ) -> None:
        """Record a task from now on without learning it yet, which measures feature transfer.

        Tasks that are watched with their `head` from the start also give forward transfer.
        The arguments are those of `task`. For a task that the run already has, the stored examples stay.
        """
        name = str(name)
        with self._writing():
            is_new = name not in self._tasks
            self._watch(name, train, test, TaskHandles(head, classes, forward), objective)
            if is_new:
                self._writer.record_unlearned_heads([name])

    def snapshot(self) -> None:
        """Record every task as a new phase, after training that was not a new task.

        A stream without tasks needs only `watch` and this. `diagnose` is then told in which phase each watched set
        had just been learned, by `onsets=`.
        """
        self._refuse_inside_a_task("snapshot() was called")
        self._next_phase([])

    @property
    def _tasks(self) -> dict[str, TaskEntry]:
        return self._store.manifest.tasks

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._folder_lock.hold(), self._store.transaction():
            yield

    def _watch(
        self, name: str, train: Data | None, test: Data | None, handles: TaskHandles, objective: str | None
    ) -> None:
        requested = None if objective is None else get_objective(objective)
        is_new = name not in self._tasks
        if is_new:
            self._writer.handles[name] = handles
            self._writer.add_task(name, train, test, requested or CLASSIFICATION)
        else:
            recorded = self._writer.get_objective(name)
            if requested not in (None, recorded):
                raise InputError(f"Task '{name}' is being recorded as {recorded.name}, not {objective}.")
        self._update_handles(name, handles)
        if handles.head is not None and name not in self.learned:
            self._tasks[name].head_name = handles.head if isinstance(handles.head, str) else None
            if isinstance(handles.head, nn.Module):  # Names and functions may stand for a head that is not built yet.
                analysis, _ = self._writer.analyze_head(name)
                if is_new:  # A known task may have been trained already; `begin` checks it otherwise.
                    analysis.raise_if_unverified(name, self._writer.extractor.layers)

    def _update_handles(self, name: str, handles: TaskHandles) -> None:
        """Replace those of the task's handles that are given, and keep the others."""
        for field_name, value in vars(handles).items():
            if value is not None:
                setattr(self._writer.handles[name], field_name, value)
        if handles.forward is not None:
            self._tasks[name].own_forward = True

    def _check_head_before_training(self, name: str) -> None:
        problem = self._writer.check_head_ahead(name)
        if problem is not None and not self._has_warned:
            warn(notice(Code.HEAD_NOT_READY, problem=str(problem)))
            self._has_warned = True

    def _refuse_inside_a_task(self, action: str) -> None:
        if self._open_task is not None:
            raise InputError(f"{action} inside the block of task '{self._open_task}'. Do that between tasks.")

    def _check_heads_present(self) -> None:
        for name, task in self._tasks.items():
            if task.head_layers and self._writer.handles[name].head is None:
                raise InputError(f"The resumed run needs the head of task '{name}'. Call watch() with head= first.")

    def _check_resumed(self, strictly: bool) -> None:
        self._writer.check_resumed(strictly and self._must_check_model)
        self._must_check_model = False

    def _next_phase(self, learned: Sequence[str]) -> None:
        self._check_heads_present()
        with self._writing():
            self._check_resumed(strictly=False)
            self._writer.advance(learned)


def adapt_to_trainer(recorder: Recorder, *, continues_run: bool, context: Context = nullcontext) -> Recorder:
    """Prepare a recorder for an integration, which makes a new one for each step of a run.

    Args:
        recorder: It is changed in place, and returned.
        continues_run: Whether the same training is going on. The model may then rightly have changed since the last
            recorder, and is not compared with the stored features.
        context: Entered around each call of the model, as for the trainer's mixed precision.
    """
    if continues_run:
        recorder._must_check_model = False
    recorder._writer.extractor.context = context
    return recorder


def read_learned_tasks(path: PathLike) -> tuple[str, ...] | None:
    """Read which tasks the run in `path` has finished, in order. Return None if there is no run there."""
    return Store(path).manifest.learned if Store.exists(path) else None
