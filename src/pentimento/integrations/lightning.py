"""A callback that records successive Lightning `fit` calls."""

# ruff: noqa: E402

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pentimento.common import InputError, require

require("lightning", "lightning")

from functools import partial

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage

from pentimento.common import PathLike, notice, warn
from pentimento.common.errors import check_version
from pentimento.common.pytorch.state import inspection_mode
from pentimento.continual.notices import Code
from pentimento.continual.pytorch.reading.examples import Data, PreparedData
from pentimento.continual.pytorch.reading.features import OUTPUT, Pool
from pentimento.continual.pytorch.reading.forward import Forward
from pentimento.continual.pytorch.reading.heads import Classes, Head
from pentimento.continual.pytorch.recorded_repair import RecordedRepair
from pentimento.continual.pytorch.recording.recorder import Recorder, adapt_to_trainer, read_learned_tasks

# The version of the state that the callback puts in Lightning's checkpoints.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class _TaskArguments:
    """What `RecorderCallback.set_task` was given for one task."""

    train: Data
    test: Data
    head: Head | None
    classes: Classes | None
    forward: Forward | None
    objective: str | None


class RecorderCallback(Callback):
    """Records each `fit` as a task, for `diagnose` and `realign`.

    >>> callback = RecorderCallback("runs/mine", layers="backbone")
    >>> for name, (train, test) in tasks.items():
    ...     callback.set_task(name, train, test, head=f"heads.{name}")
    ...     Trainer(max_epochs=5, callbacks=[callback]).fit(model, train)

    Training goes exactly as it would without the callback. A `fit` that is interrupted adds no phase, and
    `fit(ckpt_path=...)` carries on with the run in `path`. The other arguments are those of `Recorder`.

    Args:
        repair: When a `fit` returns, leave in the model the heads that `realign` would save, given `exemplars`.
            The trained ones come back when the next begins.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        layers: str | Sequence[str] = OUTPUT,
        pool: Pool = "mean",
        max_examples: int | None = 10_000,
        shared_head: bool | None = None,
        resume: bool = False,
        repair: bool = False,
        exemplars: int = 0,
        allow_overlap: bool = False,
    ) -> None:
        self.path = Path(path)
        self._repair = RecordedRepair.from_arguments(repair, self.path, exemplars)
        self._recorder_options: dict[str, Any] = {
            "layers": layers,
            "pool": pool,
            "max_examples": max_examples,
            "shared_head": shared_head,
            "allow_overlap": allow_overlap,
        }
        # Each fit makes new recorders, which must all continue the run that the first one starts.
        self._resume = resume or read_learned_tasks(path) is None
        self._tasks: dict[str, _TaskArguments] = {}
        self._current_task: str | None = None
        self._has_recorded = False

        # The state of the current fit.
        self._learned_before_fit: tuple[str, ...] = ()
        self._checkpoint_state: dict[str, Any] | None = None
        self._has_trained = False
        # The recorder that began the task holds the folder's lock, which keeps other writers out during the fit.
        self._active_recorder: Recorder | None = None

    def set_task(
        self,
        name: object,
        train: Data,
        test: Data,
        *,
        head: Head | None = None,
        classes: Classes | None = None,
        forward: Forward | None = None,
        objective: str | None = None,
    ) -> None:
        """Say which task the next `fit` learns. The arguments are those of `Recorder.task`."""
        if self._repair and head is None:
            raise InputError(f"repair=True needs the head of task '{name}'. Pass head= to set_task().")
        self._current_task = str(name)
        self._tasks[self._current_task] = _TaskArguments(train, test, head, classes, forward, objective)

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "task": self._current_task, "learned": list(self._learned_before_fit)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("This checkpoint's recorder", state_dict["format_version"], FORMAT_VERSION)
        self._checkpoint_state = state_dict
        self._resume = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Tuners save and restore a checkpoint before `on_fit_start`, so the state must be right by now.
        self._checkpoint_state = None
        self._has_trained = False
        self._learned_before_fit = read_learned_tasks(self.path) or ()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Undo the last repair, and record the task's features before training."""
        task = self._current_task
        if task is None:
            raise InputError("Call set_task() on the RecorderCallback before fit().")
        if self._repair:
            self._repair.put_back(pl_module)
        if not trainer.is_global_zero:
            return

        recorder = self._make_recorder(trainer, pl_module)
        self._learned_before_fit = recorder.learned
        self._check_checkpoint_belongs_to_run()
        self._watch_tasks(trainer, pl_module, recorder, recorder.learned)
        arguments = self._get_task_arguments(trainer, pl_module, task)
        if task in self._learned_before_fit or self._list_tasks_after_checkpoint():
            # A script that is run again passes through fits that are over, before it has given every head.
            recorder.watch(task, **arguments)
        else:
            recorder.begin(task, **arguments)
        self._active_recorder = recorder
        self._has_recorded = True

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Release the folder. The interrupted fit adds no phase."""
        self._active_recorder = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        """Refuse to train from a checkpoint that is older than the recording."""
        if self._has_trained:
            return
        later_tasks = self._list_tasks_after_checkpoint()
        if later_tasks:
            raise InputError(
                f"{self.path} has recorded task '{later_tasks[0]}', which came after this checkpoint. "
                "Resume from a later one, or record in a copy of the run made at that time."
            )
        self._has_trained = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record all tasks as a new phase, and repair the heads if that was asked for.

        This hook comes after `on_train_end`, in which other callbacks may still change the weights.
        """
        self._active_recorder = None
        if not trainer.is_global_zero:
            return
        task = self._current_task
        is_resumed = self._checkpoint_state is not None and self._checkpoint_state["task"] == task
        is_already_recorded = task in self._learned_before_fit and not self._has_trained
        if is_already_recorded:
            # Nothing is left to record. But the last task's repair may still be missing from the model.
            if not self._repair or task != self._learned_before_fit[-1]:
                return
        elif not self._has_trained and not is_resumed:
            warn(notice(Code.NO_STEPS, task=task))
            return

        original_device = pl_module.device  # Lightning has moved the model to the CPU by now.
        try:
            pl_module.to(trainer.strategy.root_device)
            recorder = self._make_recorder(trainer, pl_module)
            self._watch_tasks(trainer, pl_module, recorder, [*recorder.learned, task])
            if not is_already_recorded:
                recorder.finish(task)
            if self._repair and (is_resumed or not is_already_recorded):
                self._repair.repair(recorder)
        finally:
            pl_module.to(original_device)

    def _check_checkpoint_belongs_to_run(self) -> None:
        if not self._checkpoint_state:
            return
        missing_tasks = set(self._checkpoint_state["learned"]) - set(self._learned_before_fit)
        if missing_tasks:
            raise InputError(
                f"The checkpoint follows task '{min(missing_tasks)}', which {self.path} has not recorded. "
                "Give the callback the folder of the run that made the checkpoint."
            )

    def _list_tasks_after_checkpoint(self) -> list[str]:
        """List the recorded tasks that this fit's checkpoint knows nothing of. There are none without a checkpoint."""
        if not self._checkpoint_state:
            return []
        known_tasks = {*self._checkpoint_state["learned"], self._checkpoint_state["task"]}
        return [name for name in self._learned_before_fit if name not in known_tasks]

    def _make_recorder(self, trainer: Trainer, model: LightningModule) -> Recorder:
        """Make a new recorder. None is reused, because each `fit` may be given another model object."""
        recorder = Recorder(model, self.path, resume=self._resume, **self._recorder_options)
        continues_run = self._has_recorded or self._checkpoint_state is not None
        return adapt_to_trainer(recorder, continues_run=continues_run, context=trainer.precision_plugin.forward_context)

    def _watch_tasks(
        self, trainer: Trainer, model: LightningModule, recorder: Recorder, names: Sequence[str | None]
    ) -> None:
        """Give a new recorder the heads and forward functions of those of `names` that `set_task` has been given."""
        for name in self._tasks:
            if name in names:
                recorder.watch(name, **self._get_task_arguments(trainer, model, name))

    def _get_task_arguments(self, trainer: Trainer, model: LightningModule, name: str) -> dict[str, Any]:
        """Return a task's keywords for the recorder, with data that goes through Lightning's batch hooks."""
        task = self._tasks[name]
        prepare_batch = partial(_prepare_batch, trainer, model)
        return {
            "train": PreparedData(task.train, prepare_batch),
            "test": PreparedData(task.test, prepare_batch),
            "head": task.head,
            "classes": task.classes,
            "forward": task.forward,
            "objective": task.objective,
        }


def _prepare_batch(trainer: Trainer, model: LightningModule, batch: object) -> object:
    """Apply the precision plugin and the batch hooks, as the trainer would in validation."""
    original_stage = trainer.state.stage
    trainer.state.stage = RunningStage.VALIDATING  # The hooks augment a batch only in training.
    try:
        with inspection_mode(model):
            batch = trainer.precision_plugin.convert_input(batch)
            batch = model._on_before_batch_transfer(batch)
            return model._apply_batch_transfer_handler(batch, trainer.strategy.root_device)
    finally:
        trainer.state.stage = original_stage
