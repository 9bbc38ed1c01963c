"""The measurements on one task, phase by phase. Only its onset and one other phase are in memory at a time."""

from dataclasses import dataclass, field

import numpy as np

from pentimento.core.notices import Code, Notice, notice
from pentimento.diagnosis.geometry import shared_plane
from pentimento.diagnosis.importance import unit_importance
from pentimento.diagnosis.procrustes import align
from pentimento.diagnosis.settings import Settings
from pentimento.linear.cloud import Cloud
from pentimento.linear.gaussian import class_means
from pentimento.linear.readout import Readout
from pentimento.runs.keys import Key
from pentimento.runs.run import Learned, Run, Task

CURVES = ("live", "continual", "procrustes", "diagnostic")

Cell = tuple[str, int]
"""The name of a curve or another measure, and a phase."""


@dataclass
class Measured:
    """What was found for one task."""

    values: dict[Cell, float] = field(default_factory=dict)
    plane: dict[int, np.ndarray] = field(default_factory=dict)  # phase: (groups, 2)
    importance: np.ndarray | None = None
    notices: list[Notice] = field(default_factory=list)


def measure_task(run: Run, task: Task, settings: Settings, shared: bool) -> tuple[dict[Cell, np.ndarray], Measured]:
    """The tallies of every readout of `task` at every phase, and all else. Test features are only predicted from.

    With a `shared` head, the continual and Procrustes readouts choose among the task's own classes.
    """
    walk = _Walk(run, task, settings, shared)
    for phase in task.phases:
        walk.visit(phase)
    if walk.means:
        walk.found.plane = dict(zip(walk.means, shared_plane(list(walk.means.values())), strict=True))
    return walk.tallies, walk.found


class _Walk:
    """One task's way through its phases, and what has to be carried from its onset."""

    onset: Cloud
    head: Readout  # As at onset.
    live: Readout  # The latest that the run has given.

    def __init__(self, run: Run, task: Task, settings: Settings, shared: bool) -> None:
        self.run, self.task, self.settings, self.shared = run, task, settings, shared
        self.groups = task.objective.groups(task.targets["train"]).numbers
        self.found = Measured()
        self.tallies: dict[Cell, np.ndarray] = {}
        self.means: dict[int, np.ndarray] = {}

    def visit(self, phase: int) -> None:
        task, (train, test) = self.task, self.run.both_splits(self.task, phase)
        cloud = Cloud(train)
        probe = self._probe(phase, cloud, test)
        if not isinstance(task, Learned) or phase < task.onset:
            return
        if phase == task.onset:
            self._begin(task, cloud, test, probe)
        else:
            self._align(phase, cloud, test)
        self._score_heads(task, phase, test)
        self.means[phase] = class_means(train, self.groups)

    def _probe(self, phase: int, cloud: Cloud, test: np.ndarray) -> Readout:
        probe = self.task.objective.fit_probe(cloud, self.task.targets["train"], seed=self.settings.seed)
        self._score("diagnostic", phase, probe, test)
        self.found.values["probe_strength", phase] = probe.strength
        if not probe.converged:
            self.found.notices.append(notice(Code.NOT_CONVERGED, [str(Key(self.task.name, "train", phase))]))
        return probe

    def _begin(self, task: Learned, cloud: Cloud, test: np.ndarray, probe: Readout) -> None:
        self.onset, self.live = cloud, self.run.head(task, task.onset) or probe
        self.head = self.live.only(task.labels) if self.shared else self.live
        self.found.importance = unit_importance(task.objective, self.head, test, task.targets["test"])
        self.found.values |= {("cka", task.onset): 1.0, ("procrustes_distance", task.onset): 0.0}
        self._score("procrustes", task.onset, self.head, test)

    def _align(self, phase: int, cloud: Cloud, test: np.ndarray) -> None:
        alignment = align(cloud, self.onset, scaling=self.settings.scaling)
        self.found.values |= {("cka", phase): alignment.cka, ("procrustes_distance", phase): alignment.distance}
        self._score("procrustes", phase, self.head, alignment(test))
        notices, name = self.found.notices, [self.task.name]
        if self.onset.wide or cloud.wide:
            notices.append(notice(Code.FEW_EXAMPLES, name, examples=cloud.examples))
        if cloud.units != self.onset.units:
            notices.append(notice(Code.WIDTH_CHANGES, name, before=self.onset.units, after=cloud.units))

    def _score_heads(self, task: Learned, phase: int, test: np.ndarray) -> None:
        self.live = self.run.head(task, phase) or self.live
        self._score("live", phase, self.live, test)
        self._score("continual", phase, self.head, test)
        if self.shared:
            seen = np.concatenate([other.labels for other in self.run.learned if other.onset <= phase])
            self._score("live_seen", phase, self.live.only(seen), test)
            self._score("live_within", phase, self.live.only(task.labels), test)

    def _score(self, curve: str, phase: int, readout: Readout, test: np.ndarray) -> None:
        self.tallies[curve, phase] = self.task.objective.tallies(readout, test, self.task.targets["test"])
