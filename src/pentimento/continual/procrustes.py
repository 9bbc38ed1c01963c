"""Fit the rigid map from a task's later features back to those at its onset: `pentimento.procrustes_map`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pentimento.common import InputError, format_list, notice, warn
from pentimento.common.linear import normalise_rows
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.decompose.training_set import TrainingSet
from pentimento.continual.notices import Code
from pentimento.continual.runs.options import Onsets, ReadOptions
from pentimento.continual.runs.screening import screen_run
from pentimento.continual.runs.selection import get_layer
from pentimento.continual.runs.sources import Source, open_runs


@dataclass(frozen=True)
class RigidMap:
    """x ↦ `scale` · x `rotation` + `shift`, for rows x. If `normalised`, they are first brought to length one."""

    rotation: np.ndarray
    scale: float
    shift: np.ndarray
    normalised: bool

    def __call__(self, points: ArrayLike) -> np.ndarray:
        array = np.asarray(points, float)
        if array.shape[-1:] != self.rotation.shape[:1]:
            raise InputError(
                f"The map takes points of {len(self.rotation)} units, but the array has the shape {array.shape}."
            )
        rows = normalise_rows(array.reshape(-1, array.shape[-1])).reshape(array.shape) if self.normalised else array
        return self.scale * rows @ self.rotation + self.shift


def procrustes_map(
    run: Source,
    task: object,
    *,
    phase: int | None = None,
    layer: str | None = None,
    scaling: str = "least-squares",
    onsets: Onsets = None,
    ignore_keys: str | Sequence[str] = (),
    check_order: bool = True,
) -> RigidMap:
    """Fit the least-squares rigid map from a task's features in some phase back to those at its onset.

    It is the map of `diagnose`, except where a few loud directions make the diagnosis prefer another.

    Args:
        run, scaling, onsets, ignore_keys, check_order: As for `diagnose`.
        phase: By default the task's last.
        layer: By default the one that the heads read.

    Returns:
        A function of new points (..., units). It computes `scale * points @ rotation + shift`, and has those three
        as attributes. For a cosine head it is `normalised`, and first brings each point to length one.
    """
    scaling = DiagnosisConfig(scaling=scaling).scaling
    # The map uses neither test examples nor, at another width, the old head.
    options = ReadOptions(
        onsets=onsets, ignore_keys=ignore_keys, check_order=check_order, allow_overlap=True, resize_heads=True
    )
    (layers,) = open_runs([run], options)
    (layer_run,) = screen_run([get_layer(layers, layer)], options)
    tasks_by_name = {learned.name: learned for learned in layer_run.learned}
    if str(task) not in tasks_by_name:
        raise InputError(f"{layer_run.name} has no learned task '{task}'. It has {format_list(tasks_by_name)}.")
    learned_task = tasks_by_name[str(task)]
    if phase is None:
        phase = learned_task.phases[-1]
    if phase not in learned_task.phases:
        raise InputError(f"Task '{task}' has no phase {phase!r}. Its phases are {list(learned_task.phases)}.")

    objective = learned_task.objective
    targets = learned_task.targets["train"]
    groups = objective.groups(targets).numbers
    later = TrainingSet(objective, layer_run.features(learned_task, phase, "train"), targets, groups)
    onset = TrainingSet(objective, layer_run.features(learned_task, learned_task.onset, "train"), targets, groups)
    head = layer_run.head(learned_task, learned_task.onset) or onset.fit_probe(seed=0)
    alignment = later.realign_head(onset, head, scaling).alignment
    if later.is_underdetermined or onset.is_underdetermined:
        warn(notice(Code.FEW_EXAMPLES, [learned_task.name], examples=len(targets)))

    origin = np.zeros((1, len(alignment.source_mean)))
    return RigidMap(alignment.matrix, alignment.scale, alignment(origin)[0], learned_task.form.normalised)
