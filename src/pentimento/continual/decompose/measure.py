"""The measurements on one task, phase by phase. Only its onset and one other phase are in memory at a time."""

from dataclasses import dataclass, field

import numpy as np

from pentimento.common import Notice, notice
from pentimento.common.linear import Readout, class_means
from pentimento.continual.decompose.fitted import Examples
from pentimento.continual.decompose.geometry import shared_plane
from pentimento.continual.decompose.importance import unit_importance
from pentimento.continual.decompose.settings import Settings
from pentimento.continual.notices import Code
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.run import Learned, Run, Task

CURVES = ("live", "continual", "procrustes", "diagnostic")

Cell = tuple[str, int]
"""The name of a curve or another measure, and a phase."""


@dataclass
class Measured:
    """What was found for one task."""

    values: dict[Cell, float] = field(default_factory=dict)
    plane: dict[int, np.ndarray] = field(default_factory=dict)  # phase: (groups, 2)
    importance: np.ndarray | None = None
    answers: np.ndarray | None = None  # The model's own, at the last phase, if they are classes.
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


def _is_imbalanced(task: Task) -> bool:
    """Tell whether the commonest class alone scores far above chance."""
    if not task.objective.exclusive or task.objective.balanced:
        return False
    sizes = np.unique(task.targets["test"], return_counts=True)[1]
    return bool(sizes.sum() >= 30 and sizes.max() / sizes.sum() - 1 / len(sizes) >= 0.25)


class _Walk:
    """One task's way through its phases, and what has to be carried from its onset."""

    onset: Examples
    head: Readout  # As at onset.
    live: Readout  # The latest that the run has given.

    def __init__(self, run: Run, task: Task, settings: Settings, shared: bool) -> None:
        self.run, self.task, self.settings, self.shared = run, task, settings, shared
        self.groups = {split: task.objective.groups(targets).numbers for split, targets in task.targets.items()}
        self.found = Measured()
        self.tallies: dict[Cell, np.ndarray] = {}
        self.means: dict[int, np.ndarray] = {}

    def visit(self, phase: int) -> None:
        task, (train, test) = self.task, self.run.both_splits(self.task, phase)
        examples = Examples(task.objective, train, task.targets["train"], self.groups["train"])
        probe = self._probe(phase, examples, test)
        if not isinstance(task, Learned):
            return
        if phase < task.onset:
            self._score_ahead(task, phase, test)
            return
        if phase == task.onset:
            self._begin(task, examples, test, probe)
        else:
            self._align(phase, examples, test)
        self._score_heads(task, phase, test)
        self.means[phase] = class_means(train, examples.groups, examples.calm[0])

    def _probe(self, phase: int, examples: Examples, test: np.ndarray) -> Readout:
        probe = examples.probe(self.settings.seed)
        self._score("diagnostic", phase, probe, test)
        self.found.values["probe_strength", phase] = probe.strength
        if not probe.converged:
            self.found.notices.append(notice(Code.NOT_CONVERGED, [str(Key(self.task.name, "train", phase))]))
        if not examples.calm[0].all():
            self._say(Code.SPIKES)
        return probe

    def _score_ahead(self, task: Learned, phase: int, test: np.ndarray) -> None:
        """The model's own score before it has learned the task, if the run says how it answered."""
        head = self.run.head(task, phase)
        if answered := self.run.output(task, phase) or (head and (head, test)):
            self._score("ahead", phase, *answered)

    def _begin(self, task: Learned, examples: Examples, test: np.ndarray, probe: Readout) -> None:
        self.onset, self.live = examples, self.run.head(task, task.onset) or probe
        self.head = self.live.only(task.labels) if self.shared else self.live
        self.found.importance = unit_importance(task.objective, self.head, test, task.targets["test"])
        self.found.values |= {("cka", task.onset): 1.0, ("procrustes_distance", task.onset): 0.0}
        self._score("procrustes", task.onset, self.head, test)
        self._score("floor", task.onset, task.objective.constant(examples.targets), test)
        if _is_imbalanced(task):
            self._say(Code.IMBALANCED)

    def _align(self, phase: int, examples: Examples, test: np.ndarray) -> None:
        readout, plain = examples.realigned(self.onset, self.head, self.settings.scaling)
        self.found.values |= {("cka", phase): plain.cka, ("procrustes_distance", phase): plain.distance}
        self._score("procrustes", phase, readout, test)
        if self.onset.calm[1].wide or examples.calm[1].wide:
            self._say(Code.FEW_EXAMPLES, examples=len(examples.targets))

    def _score_heads(self, task: Learned, phase: int, test: np.ndarray) -> None:
        self.live = (self.shared and self.run.successor(task, phase)) or self.run.head(task, phase) or self.live
        live, read = self.run.output(task, phase) or (self.live, test)
        if phase == task.onset or not self.run.head_removed:
            self._score("live", phase, live, read)
        self._score("continual", phase, self.head, test)
        if self.shared:
            seen = np.concatenate([other.labels for other in self.run.learned if other.onset <= phase])
            self._score("live_within", phase, live.only(task.labels), read)
            self._score("live_seen", phase, live := live.only(seen), read)
        if task.objective.exclusive and phase == task.phases[-1] > task.onset:
            self.found.answers = live.predict(read)

    def _score(self, curve: str, phase: int, readout: Readout, test: np.ndarray) -> None:
        self.tallies[curve, phase] = self.task.objective.tallies(readout, test, self.task.targets["test"])

    def _say(self, code: Code, **fields: object) -> None:
        self.found.notices.append(notice(code, [self.task.name], **fields))
