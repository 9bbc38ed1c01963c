"""Measure one task, phase by phase. Only its onset and one other phase are in memory at a time."""

from dataclasses import dataclass, field

import numpy as np

from pentimento.common import Notice, notice
from pentimento.common.linear import Readout, class_means
from pentimento.continual.decompose.geometry import project_to_shared_plane
from pentimento.continual.decompose.importance import compute_unit_importance
from pentimento.continual.decompose.pairs import Onset, compute_contributions
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.decompose.training_set import TrainingSet
from pentimento.continual.notices import Code
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.run import LearnedTask, Run, Task

CURVES = ("live", "continual", "procrustes", "diagnostic")

Cell = tuple[str, int]
"""The name of a curve or another measure, and a phase."""


@dataclass
class TaskMeasurements:
    """The measurements of one task."""

    values: dict[Cell, float] = field(default_factory=dict)
    plane: dict[int, np.ndarray] = field(default_factory=dict)  # phase: (groups, 2)
    importance: np.ndarray | None = None
    onset: Onset | None = None
    predictions: np.ndarray | None = None  # The model's own, at the last phase, if they are classes.
    notices: list[Notice] = field(default_factory=list)


def measure_task(
    run: Run, task: Task, config: DiagnosisConfig, shared: bool
) -> tuple[dict[Cell, np.ndarray], TaskMeasurements]:
    """Score every readout of `task` on each test example in every phase, and take the other measurements.

    Nothing is fitted to the test features.

    With a `shared` head, the continual and Procrustes readouts choose among the task's own classes.
    """
    evaluator = _TaskEvaluator(run, task, config, shared)
    for phase in task.phases:
        evaluator.evaluate_phase(phase)
    if evaluator.means:
        evaluator.measurements.plane = dict(
            zip(evaluator.means, project_to_shared_plane(list(evaluator.means.values())), strict=True)
        )
    return evaluator.tallies, evaluator.measurements


def _is_imbalanced(task: Task) -> bool:
    """Tell whether the commonest class alone scores far above chance."""
    if not task.objective.exclusive or task.objective.balanced:
        return False
    sizes = np.unique(task.targets["test"], return_counts=True)[1]
    return bool(sizes.sum() >= 30 and sizes.max() / sizes.sum() - 1 / len(sizes) >= 0.25)


class _TaskEvaluator:
    """An evaluator of one task's phases in order, which keeps what later phases need from the onset."""

    onset: TrainingSet
    head: Readout  # As at onset.
    live: Readout  # The latest that the run has given.

    def __init__(self, run: Run, task: Task, config: DiagnosisConfig, shared: bool) -> None:
        self.run = run
        self.task = task
        self.config = config
        self.shared = shared
        self.groups = {split: task.objective.groups(targets).numbers for split, targets in task.targets.items()}
        self.measurements = TaskMeasurements()
        self.tallies: dict[Cell, np.ndarray] = {}
        self.means: dict[int, np.ndarray] = {}

    def evaluate_phase(self, phase: int) -> None:
        task = self.task
        train, test = self.run.load_splits(self.task, phase)
        examples = TrainingSet(task.objective, train, task.targets["train"], self.groups["train"])
        probe = self._fit_probe(phase, examples, test)
        if not isinstance(task, LearnedTask):
            return
        if phase < task.onset:
            self._score_before_onset(task, phase, test)
            return
        if phase == task.onset:
            self._evaluate_onset(task, examples, test, probe)
        else:
            self._align(phase, examples, test)
        self._score_heads(task, phase, test)
        self.means[phase] = class_means(train, examples.groups, examples.inlier_mask)

    def _fit_probe(self, phase: int, examples: TrainingSet, test: np.ndarray) -> Readout:
        probe = examples.fit_probe(self.config.seed)
        self._score("diagnostic", phase, probe, test)
        self.measurements.values["probe_strength", phase] = probe.strength
        if not probe.converged:
            self.measurements.notices.append(notice(Code.NOT_CONVERGED, [str(Key(self.task.name, "train", phase))]))
        if not examples.inlier_mask.all():
            self._add_notice(Code.SPIKES)
        return probe

    def _score_before_onset(self, task: LearnedTask, phase: int, test: np.ndarray) -> None:
        """Score the model before it has learned the task, if the run has its output or its head."""
        head = self.run.head(task, phase)
        output = self.run.output(task, phase)
        if output is not None:
            self._score("ahead", phase, *output)
        elif head is not None:
            self._score("ahead", phase, head, test)

    def _evaluate_onset(self, task: LearnedTask, examples: TrainingSet, test: np.ndarray, probe: Readout) -> None:
        self.onset = examples
        self.live = self.run.head(task, task.onset) or probe
        self.head = self.live.keep_classes(task.labels) if self.shared else self.live
        self.measurements.importance = compute_unit_importance(task.objective, self.head, test, task.targets["test"])
        contributions = compute_contributions(self.head, test, exclusive=task.objective.exclusive)
        self.measurements.onset = Onset(self.head, contributions)
        self.measurements.values |= {("cka", task.onset): 1.0, ("procrustes_distance", task.onset): 0.0}
        self._score("procrustes", task.onset, self.head, test)
        self._score("floor", task.onset, task.objective.fit_constant_baseline(examples.targets), test)
        if _is_imbalanced(task):
            self._add_notice(Code.IMBALANCED)

    def _align(self, phase: int, examples: TrainingSet, test: np.ndarray) -> None:
        readout, alignment = examples.realign_head(self.onset, self.head, self.config.scaling)
        self.measurements.values |= {("cka", phase): alignment.cka, ("procrustes_distance", phase): alignment.distance}
        self._score("procrustes", phase, readout, test)
        if self.onset.is_underdetermined or examples.is_underdetermined:
            self._add_notice(Code.FEW_EXAMPLES, examples=len(examples.targets))

    def _score_heads(self, task: LearnedTask, phase: int, test: np.ndarray) -> None:
        """Score the model as it is, by its own output where the run has that, and the head from the onset."""
        successor = self.run.find_successor_head(task, phase) if self.shared else None
        self.live = successor or self.run.head(task, phase) or self.live
        live_readout, live_inputs = self.run.output(task, phase) or (self.live, test)
        if phase == task.onset or not self.run.head_removed:
            self._score("live", phase, live_readout, live_inputs)
        self._score("continual", phase, self.head, test)
        if self.shared:
            self._score("live_within", phase, live_readout.keep_classes(task.labels), live_inputs)
            seen_labels = np.concatenate([other.labels for other in self.run.learned if other.onset <= phase])
            live_readout = live_readout.keep_classes(seen_labels)
            self._score("live_seen", phase, live_readout, live_inputs)
        if task.objective.exclusive and phase == task.phases[-1] and phase > task.onset:
            self.measurements.predictions = live_readout.predict(live_inputs)

    def _score(self, curve: str, phase: int, readout: Readout, test: np.ndarray) -> None:
        self.tallies[curve, phase] = self.task.objective.compute_statistics(readout, test, self.task.targets["test"])

    def _add_notice(self, code: Code, **fields: object) -> None:
        self.measurements.notices.append(notice(code, [self.task.name], **fields))
