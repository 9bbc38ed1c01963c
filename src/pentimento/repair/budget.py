"""The only door between a recorded run and a repair.

Repair methods never get the run. They get what this file hands out: a task's training features at its own
onset, the current task's training features before and after each phase, and the stored examples.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pentimento.core.errors import InputError
from pentimento.diagnosis.probe import fit_probe
from pentimento.diagnosis.readout import Readout
from pentimento.diagnosis.run import Run, Task
from pentimento.repair.drift import Current


@dataclass(frozen=True)
class Onset:
    """A task that has just been learned, while its training data is still at hand."""

    name: str
    features: np.ndarray
    labels: np.ndarray
    head: Readout


class Budget:
    """A run, as a learner that cannot go back would have met it.

    `current` gives the new data outright, for a run of two phases.
    """

    def __init__(self, run: Run, seed: int = 0, current: Current | None = None) -> None:
        self._run, self._seed, self._given = run, seed, current
        self.old_tasks = [task for task in run.learned if task.onset != run.phases[-1]]
        self.phases = [phase for phase in run.phases if phase >= run.learned[0].onset]  # type: ignore[operator]
        steps = pairwise(self.phases) if current is None else ()
        self._current = {after: (before, self._current_task(before, after)) for before, after in steps}
        self._widths: dict[int, int] = {}
        for task in self.old_tasks:
            self._need(task, self.phases[-1], "to be scored at the last phase")

    def onsets(self, phase: int) -> Iterator[Onset]:
        """The tasks, other than the last, that were learned in `phase`."""
        for task in self.old_tasks:
            if task.onset == phase:
                features, labels = self._features(task, phase), task.labels["train"]
                head = self._run.head(task, phase) or fit_probe(features, labels, seed=self._seed)
                if head.weight.shape[1] != features.shape[1]:
                    self._run.both_splits(task, phase)
                yield Onset(task.name, features, labels, head)

    def current(self, phase: int) -> Current:
        """The features of the data being learned in `phase`, before and after."""
        if self._given is not None:
            return self._given
        before, task = self._current[phase]
        features = [self._features(task, each) for each in (before, phase)]
        return Current(features[0], features[1], task.labels["train"])

    def exemplars(self, name: str, rows: np.ndarray, phase: int) -> np.ndarray | None:
        """The features of a task's stored examples, or None if `phase` was not recorded for it."""
        task = next(task for task in self.old_tasks if task.name == name)
        return self._features(task, phase, rows) if len(rows) and phase in task.phases else None

    def _features(self, task: Task, phase: int, rows: np.ndarray | None = None) -> np.ndarray:
        features = self._run.features(task, phase, "train", rows)
        if (width := self._widths.setdefault(phase, features.shape[1])) != features.shape[1]:
            raise InputError(
                f"{self._run.name}: '{task.name}/{phase}/train' has {features.shape[1]} units, and another task has "
                f"{width} in that phase. Repair needs all tasks to come from one layer."
            )
        return features

    def _current_task(self, before: int, after: int) -> Task:
        """The task learned in this step; else the next, if its recording has begun; else the latest."""
        onsets = [(task, task.onset) for task in self._run.learned if task.onset is not None]
        coming = [task for task, onset in onsets if onset >= after][:1]
        latest = [task for task, onset in onsets if onset <= before][-1]
        task = coming[0] if coming and (coming[0].onset == after or before in coming[0].phases) else latest
        for phase in (before, after):
            self._need(task, phase, "before and after each phase of learning it")
        return task

    def _need(self, task: Task, phase: int, why: str) -> None:
        if phase not in task.phases:
            raise InputError(
                f"{self._run.name}: '{task.name}/{phase}/train' is missing. Repair needs a task's features {why}."
            )
