"""A callback that records successive Lightning `fit` calls."""

# ruff: noqa: E402

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pentimento.common import InputError, require

require("lightning", "lightning")

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage

from pentimento.common import PathLike, notice, warn
from pentimento.common.errors import check_version
from pentimento.common.pytorch.state import observing
from pentimento.continual.notices import Code
from pentimento.continual.pytorch.reading.calling import Forward
from pentimento.continual.pytorch.reading.examples import Data, Prepared
from pentimento.continual.pytorch.reading.features import OUTPUT, Pool
from pentimento.continual.pytorch.reading.heads import Classes, Head
from pentimento.continual.pytorch.recorded_repair import RecordedRepair
from pentimento.continual.pytorch.recording.recorder import Recorder, for_trainer, learned_in

FORMAT_VERSION = 1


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
        self._repair = RecordedRepair.if_asked(repair, self.path, exemplars)
        self._options: dict[str, Any] = {"layers": layers, "pool": pool, "max_examples": max_examples}
        self._options |= {"shared_head": shared_head, "allow_overlap": allow_overlap}
        self._resume = resume or learned_in(path) is None
        self._tasks: dict[str, dict[str, Any]] = {}
        self._name: str | None = None
        self._learned: tuple[str, ...] = ()  # When this fit began.
        self._restored: dict[str, Any] | None = None  # The state in this fit's checkpoint.
        self._trained = False
        self._begun: Recorder | None = None  # It keeps other writers out of the folder during a fit.
        self._has_recorded = False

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
            raise InputError(f"repair=True needs the head= of task '{name}'.")
        self._name = str(name)
        handles = {"head": head, "classes": classes, "forward": forward, "objective": objective}
        self._tasks[self._name] = {"train": train, "test": test, **handles}

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "task": self._name, "learned": list(self._learned)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("This checkpoint's recorder", state_dict["format_version"], FORMAT_VERSION)
        self._restored, self._resume = state_dict, True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Tuners save and restore a checkpoint before `on_fit_start`, so the state must be right by now.
        self._restored, self._trained, self._learned = None, False, learned_in(self.path) or ()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._name is None:
            raise InputError("Call set_task() on the RecorderCallback before fit().")
        if self._repair:
            self._repair.put_back(pl_module)
        if not trainer.is_global_zero:
            return
        recorder = self._recorder(trainer, pl_module)
        self._learned = recorder.learned
        if self._restored and (lacking := set(self._restored["learned"]) - set(self._learned)):
            raise InputError(
                f"The checkpoint follows task '{min(lacking)}', which {self.path} has not recorded. "
                "Give the callback the folder of the run that made the checkpoint."
            )
        self._hand_over(trainer, pl_module, recorder)
        # A script that is run again passes through fits that are over, before it has given every head.
        start = recorder.watch if self._name in self._learned or self._after_checkpoint() else recorder.begin
        start(self._name, **self._arguments(trainer, pl_module, self._name))
        self._begun, self._has_recorded = recorder, True

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._begun = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        if not self._trained and (later := self._after_checkpoint()):
            raise InputError(
                f"{self.path} has recorded task '{later[0]}', which came after this checkpoint. "
                "Resume from a later one, or record in a copy of the run made at that time."
            )
        self._trained = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """This comes after `on_train_end`, where other callbacks may still change the weights."""
        self._begun = None
        resumed = self._restored is not None and self._restored["task"] == self._name
        over = self._name in self._learned and not self._trained
        if not trainer.is_global_zero or (over and not (self._repair and self._name == self._learned[-1])):
            return
        if not (self._trained or resumed or over):
            warn(notice(Code.NO_STEPS, task=self._name))
            return
        device = pl_module.device  # Lightning has moved it to the CPU by now.
        try:
            recorder = self._recorder(trainer, pl_module.to(trainer.strategy.root_device))
            self._hand_over(trainer, pl_module, recorder, self._name)
            if not over:
                recorder.finish(self._name)
            if self._repair and (resumed or not over):
                self._repair.repair(recorder)
        finally:
            pl_module.to(device)

    def _after_checkpoint(self) -> list[str]:
        """The recorded tasks that this fit's checkpoint, if it has one, knows nothing of."""
        known = {*self._restored["learned"], self._restored["task"]} if self._restored else set(self._learned)
        return [name for name in self._learned if name not in known]

    def _recorder(self, trainer: Trainer, model: LightningModule) -> Recorder:
        """A new one each time, since each `fit` may be given another model object."""
        recorder = Recorder(model, self.path, resume=self._resume, **self._options)
        carried_on = self._has_recorded or self._restored is not None
        return for_trainer(recorder, carried_on=carried_on, context=trainer.precision_plugin.forward_context)

    def _hand_over(self, trainer: Trainer, model: LightningModule, recorder: Recorder, *also: str | None) -> None:
        """Give a new recorder the earlier tasks' heads and forward functions."""
        for name in self._tasks:
            if name in (*recorder.learned, *also):
                recorder.watch(name, **self._arguments(trainer, model, name))

    def _arguments(self, trainer: Trainer, model: LightningModule, name: str) -> dict[str, Any]:
        """The task, with the batch hooks that the trainer would apply in validation."""
        task = self._tasks[name].copy()

        def prepare(batch: object) -> object:
            stage, trainer.state.stage = trainer.state.stage, RunningStage.VALIDATING  # Hooks augment only in training.
            try:
                with observing(model):
                    batch = model._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
                    return model._apply_batch_transfer_handler(batch, trainer.strategy.root_device)
            finally:
                trainer.state.stage = stage

        task["train"], task["test"] = Prepared(task["train"], prepare), Prepared(task["test"], prepare)
        return task
