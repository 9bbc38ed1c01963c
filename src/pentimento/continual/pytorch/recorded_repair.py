"""Repair a model's heads from its own recording, as the integrations do after each task.

Avalanche's checkpoints pickle a `RecordedRepair`, so every path under which it was released must stay loadable.
"""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import distributed, nn

from pentimento.common import InputError, write_bytes_atomically
from pentimento.common.errors import check_version
from pentimento.common.linear import Readout
from pentimento.common.saved_heads import add_missing_classes
from pentimento.continual.heads.class_incremental import ClassIncrementalProblem
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.selection import select_task_head
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.pytorch.recording.recorder import Recorder
from pentimento.continual.pytorch.writing.backup import ParameterBackup
from pentimento.continual.runs.build import build_run
from pentimento.continual.runs.classes import has_one_head, merge_task_classes
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.selection import get_readout_layer

FORMAT_VERSION = 1
_FILE = "overwritten.safetensors"


class RecordedRepair:
    """A writer of the heads that `realign` would save, each checked on the recorded training examples.

    What they replaced stays in the run's folder until `put_back`, so training and its recording go on as if there
    had been no repair, also in another process. The tracker is only a cache.
    """

    def __init__(self, folder: Path, exemplars: int) -> None:
        self._file = folder / _FILE
        self._tracker = Tracker(exemplars)
        self._followed: tuple[int, str] | None = None  # The phase that the tracker has reached, and its fingerprint.

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the arguments, and not the tracker, so that a checkpoint names no other class of ours."""
        return {"folder": self._file.parent, "exemplars": self._tracker.exemplars}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tracker" in state:  # Release 0.1 pickled all attributes.
            state = {"folder": state["_file"].parent, "exemplars": state["_tracker"].exemplars}
        RecordedRepair.__init__(self, **state)

    @classmethod
    def from_arguments(cls, repair: bool, folder: Path, exemplars: int) -> "RecordedRepair | None":
        """Make one from an integration's arguments, or return None if they ask for no repair."""
        if exemplars and not repair:
            raise InputError("exemplars= only applies to repair. Add repair=True.")
        return cls(folder, exemplars) if repair else None

    def repair(self, recorder: Recorder, modules: Mapping[str, nn.Module] | None = None) -> None:
        """Write the better heads. `modules` has each task's head, if the recorder was given only its weights."""
        writer = recorder._writer
        store = writer.store
        if len(store.manifest.learned) < 2:
            return
        run = get_readout_layer([build_run(store.layer(layer), layer, store.manifest) for layer in store.layers])
        if run.headless:
            raise InputError(f"Repair needs a linear or cosine head, and task '{run.headless[0].name}' has none.")
        modules = modules or {name: writer.get_head_module(name) for name in recorder.learned}
        online_run = OnlineRun(run)
        self._update_tracker(online_run, store.manifest)

        backup = ParameterBackup()
        try:
            for name, new_head in list(self._select_better_heads(online_run, modules)):
                head, batch = writer.get_writable_head(name, run.layer, modules[name])
                feature_mean = run.features(run.learned[-1], run.phases[-1], "train").mean(0)
                with backup.track(writer.extractor.model, head.module):
                    head.write(add_missing_classes(new_head, head.classes, head.form, feature_mean), batch)
        finally:  # Even after an error, what has been replaced must be there to put back.
            write_bytes_atomically(self._file, save(backup.to_tensors(), {"format_version": str(FORMAT_VERSION)}))

    def put_back(self, model: nn.Module) -> None:
        """Undo the last repair in every parameter that still holds it. Call this before training."""
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            raise InputError(
                "repair=True only supports training in one process. Record the run, and repair it afterwards."
            )
        if not self._file.exists():
            return
        try:
            with safe_open(self._file, "pt") as file:
                check_version(self._file, int(file.metadata()["format_version"]), FORMAT_VERSION)
                ParameterBackup.from_tensors({key: file.get_tensor(key) for key in list(file.keys())}).restore(model)
        except SafetensorError as error:
            raise InputError(f"{self._file} is damaged: {error}") from error

    def _update_tracker(self, online_run: OnlineRun, manifest: Manifest) -> None:
        """Bring the tracker to the last phase. It starts again if the phase that it had reached was recorded anew."""
        reached_phase = None
        if self._followed is not None:
            phase, fingerprint = self._followed
            if fingerprint == manifest.fingerprint(phase):
                reached_phase = phase
        if reached_phase is None:
            self._tracker.state = {}

        self._followed = None  # If the update is interrupted, the tracker is of no use.
        online_run.follow(self._tracker, since=reached_phase)
        online_run.add_last_tasks(self._tracker)
        last_phase = online_run.run.phases[-1]
        self._followed = (last_phase, manifest.fingerprint(last_phase))

    def _select_better_heads(
        self, online_run: OnlineRun, modules: Mapping[str, nn.Module]
    ) -> Iterator[tuple[str, Readout]]:
        """Yield, for each head that can be improved, one of its tasks and its new weights."""
        run = online_run.run
        tracker = self._tracker
        n_modules = len({id(modules[task.name]) for task in run.learned})
        if n_modules == len(run.learned) and not has_one_head(run):
            for task in run.old_tasks:
                selected = select_task_head(online_run, task, tracker, shared=False)
                if selected.name != "live" and selected.head is not None:
                    yield task.name, selected.head
        elif n_modules == 1 or has_one_head(run):
            selected = ClassIncrementalProblem(online_run, merge_task_classes(run, True)).select_head(tracker)
            if selected.name != "live" and selected.head is not None:
                yield run.learned[-1].name, selected.head
        else:
            raise InputError("Some tasks share a head and others do not. Only a Realigner can repair such a model.")


class _PickledAttributes:
    """A stand-in for the tracker and its parts in a checkpoint of release 0.1. Only their attributes are read."""


# The classes that those checkpoints name. Unpickling a strategy imports the plugin first, and so this module.
_PICKLED_BY_RELEASE_0_1: dict[str, dict[str, type]] = {
    "pentimento.deep.recorded_repair": {"RecordedRepair": RecordedRepair},
    "pentimento.repair.tracker": {"Tracker": _PickledAttributes},
    "pentimento.repair.carry": {"Carry": _PickledAttributes},
    "pentimento.repair.carry.tuning": {"Tuning": _PickledAttributes, "SharedTuning": _PickledAttributes},
}
for _module_name, _classes in _PICKLED_BY_RELEASE_0_1.items():
    vars(sys.modules.setdefault(_module_name, ModuleType(_module_name))).update(_classes)
