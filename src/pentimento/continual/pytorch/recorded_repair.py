"""Repairing a model's heads from its own recording, as the integrations do after each task.

Avalanche's checkpoints pickle a `RecordedRepair`, so it cannot move to another module.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import distributed, nn

from pentimento.common import InputError, write_whole
from pentimento.common.errors import check_version
from pentimento.common.linear import Readout
from pentimento.common.saved_heads import with_idle_rows
from pentimento.continual.heads.budget import Budget
from pentimento.continual.heads.choice import choose_task_head
from pentimento.continual.heads.one_head import OneHead
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.pytorch.recording.recorder import Recorder
from pentimento.continual.pytorch.writing.overwritten import Overwritten
from pentimento.continual.runs.checks import checked_run
from pentimento.continual.runs.classes import all_classes, has_one_head
from pentimento.continual.runs.selection import readout_layer

FORMAT_VERSION = 1
_FILE = "overwritten.safetensors"


class RecordedRepair:
    """Writes the heads that `realign` would save, each checked on the recorded training examples.

    What they replaced stays in the run's folder until `put_back`, so training and its recording go on as if there
    had been no repair, also in another process. The tracker is only a cache.
    """

    def __init__(self, folder: Path, exemplars: int) -> None:
        self._file, self._tracker = folder / _FILE, Tracker(exemplars)
        self._followed: tuple[int, str] | None = None  # The phase that the tracker has reached, and its fingerprint.

    @classmethod
    def if_asked(cls, repair: bool, folder: Path, exemplars: int) -> "RecordedRepair | None":
        """From an integration's arguments."""
        if exemplars and not repair:
            raise InputError("exemplars= is for repair. Add repair=True.")
        return cls(folder, exemplars) if repair else None

    def repair(self, recorder: Recorder, modules: Mapping[str, nn.Module] | None = None) -> None:
        """`modules` has the head of each learned task, if the recorder was given only its weights."""
        phases = recorder._phases
        store, model, overwritten = phases.store, phases.tap.model, Overwritten()
        if len(store.manifest.learned) < 2:
            return
        run = readout_layer([checked_run(store.layer(each), each, store.manifest) for each in store.layers])
        if run.headless:
            raise InputError(f"Repair needs a linear or cosine head, and task '{run.headless[0].name}' has none.")
        modules, budget = modules or {name: phases.module(name) for name in recorder.learned}, Budget(run)
        known = self._followed and self._followed[1] == store.manifest.fingerprint(self._followed[0])
        since, self._followed = self._followed[0] if self._followed and known else None, None
        self._tracker.state = self._tracker.state if known else {}
        budget.with_latest(budget.follow(self._tracker, since=since))
        self._followed = run.phases[-1], store.manifest.fingerprint(run.phases[-1])
        try:
            for name, new in list(self._better_heads(budget, modules)):
                head, batch = phases.writable(name, run.layer, modules[name])
                centre = run.features(run.learned[-1], run.phases[-1], "train").mean(0)
                with overwritten.noting(model, head.module):
                    head.write(with_idle_rows(new, head.classes, head.form, centre), batch)
        finally:
            write_whole(self._file, save(overwritten.tensors(), {"format_version": str(FORMAT_VERSION)}))

    def put_back(self, model: nn.Module) -> None:
        """Before training: undo the last repair, in every parameter that still holds it."""
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            raise InputError("repair=True is for training in one process. Record the run, and repair it afterwards.")
        if not self._file.exists():
            return
        try:
            with safe_open(self._file, "pt") as file:
                check_version(self._file, int(file.metadata()["format_version"]), FORMAT_VERSION)
                Overwritten.from_tensors({key: file.get_tensor(key) for key in list(file.keys())}).put_back(model)
        except SafetensorError as error:
            raise InputError(f"{self._file} is damaged: {error}") from error

    def _better_heads(self, budget: Budget, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Readout]]:
        """For each head that can be bettered, a task of it and its new weights."""
        run, tracker = budget.run, self._tracker
        distinct = len({id(modules[task.name]) for task in run.learned})
        if distinct == len(run.learned) and not has_one_head(run):
            for task in run.old_tasks:
                choice = choose_task_head(budget, task, tracker, shared=False)
                if choice.name != "live" and choice.head is not None:
                    yield task.name, choice.head
        elif distinct == 1 or has_one_head(run):
            choice = OneHead(budget, all_classes(run, True)).choose(tracker)
            if choice.name != "live" and choice.head is not None:
                yield run.learned[-1].name, choice.head
        else:
            raise InputError("Some tasks share a head and others do not. Only a Realigner can repair such a model.")
