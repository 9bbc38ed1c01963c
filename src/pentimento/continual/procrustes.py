"""`pentimento.procrustes_map`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pentimento.common import InputError, listed, notice, warn
from pentimento.common.linear import unit_rows
from pentimento.continual.decompose.fitted import Examples
from pentimento.continual.decompose.settings import Settings
from pentimento.continual.notices import Code
from pentimento.continual.runs.options import Onsets, ReadOptions
from pentimento.continual.runs.screening import screened
from pentimento.continual.runs.selection import named_layer
from pentimento.continual.runs.sources import Source, open_runs


@dataclass(frozen=True)
class RigidMap:
    """x ↦ `scale` · x `rotation` + `shift`, for rows x. If `normalised`, they are first brought to length one."""

    rotation: np.ndarray
    scale: float
    shift: np.ndarray
    normalised: bool

    def __call__(self, points: ArrayLike) -> np.ndarray:
        given = np.asarray(points, float)
        if given.shape[-1:] != self.rotation.shape[:1]:
            raise InputError(f"The map takes points of {len(self.rotation)} units, not the shape {given.shape}.")
        rows = unit_rows(given.reshape(-1, given.shape[-1])).reshape(given.shape) if self.normalised else given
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
    scaling = Settings(scaling=scaling).scaling
    # The map uses neither test examples nor, at another width, the old head.
    options = ReadOptions(
        onsets=onsets, ignore_keys=ignore_keys, check_order=check_order, allow_overlap=True, resize_heads=True
    )
    (whole,) = screened([named_layer(open_runs([run], options)[0], layer)], options)
    if (found := next((each for each in whole.learned if each.name == str(task)), None)) is None:
        raise InputError(f"{whole.name} has no learned task '{task}'. It has {listed(t.name for t in whole.learned)}.")
    if (phase := found.phases[-1] if phase is None else phase) not in found.phases:
        raise InputError(f"Task '{task}' has no phase {phase!r}. Its phases are {list(found.phases)}.")
    objective, targets = found.objective, found.targets["train"]
    groups = objective.groups(targets).numbers
    now, onset = (
        Examples(objective, whole.features(found, at, "train"), targets, groups) for at in (phase, found.onset)
    )
    fitted = now.realigned(onset, whole.head(found, found.onset) or onset.probe(0), scaling).plain
    if now.calm[1].wide or onset.calm[1].wide:
        warn(notice(Code.FEW_EXAMPLES, [found.name], examples=len(targets)))
    shift = fitted(np.zeros((1, len(fitted.source_mean))))[0]
    return RigidMap(fitted.matrix, fitted.scale, shift, found.form.normalised)
