"""The only door between a recorded run and a repair.

Repair methods never get the run. They get what this file hands out: a task's training features at its own
onset, the current task's training features before and after each phase, and the stored examples.
"""

from itertools import pairwise

import numpy as np

from pentimento.common import InputError, Progress, stepper
from pentimento.common.linear import Readout
from pentimento.continual.heads.method import Current, Onset
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.run import Learned, Run


class Budget:
    """A run, as a learner that cannot go back would have met it.

    `current` gives the new data outright, for a run of two phases.
    """

    def __init__(self, run: Run, seed: int = 0, current: Current | None = None) -> None:
        self.run, self._seed, self._given = run, seed, current
        self._phases = [phase for phase in run.phases if phase >= run.learned[0].onset]
        steps = pairwise(self._phases) if current is None else ()
        self._steps = {after: (before, self._current_task(before, after)) for before, after in steps}
        self._widths: dict[int, int] = {}
        self._stand_ins: dict[str, Readout] = {}
        self._folds: dict[int, list[Tracker]] = {}
        self._form = max((task.form for task in run.learned), key=lambda form: form.normalised)
        for task in run.old_tasks:
            self._need(task, self._phases[-1], "to be scored at the last phase")
            if task.form.normalised != self._form.normalised:
                raise InputError(
                    f"{run.name}: some heads scale the features to length one, and that of task '{task.name}' does "
                    "not. Repair needs all heads to read the same features."
                )

    def follow(self, tracker: Tracker, progress: Progress | None = None, since: int | None = None) -> Tracker:
        """Take a new `tracker` through every phase, and return it. Or one that is up to date at the phase `since`."""
        phases = [phase for phase in self._phases if since is None or phase > since]
        advance = stepper(progress, len(phases))
        for phase in phases:
            if tracked := [task for task in self.run.old_tasks if task.onset < phase]:
                stored = {task.name: self._stored(task, phase, tracker.rows(task.name)) for task in tracked}
                tracker.advance(self._current(phase), stored)
            for task in self.run.old_tasks:
                if task.onset == phase:
                    tracker.learn(task.name, self._onset(task))
            advance()
        return tracker

    def with_latest(self, tracker: Tracker) -> Tracker:
        """Add to a tracker that is up to date the tasks that were learned last, as a head over all classes needs."""
        for task in self.run.learned[len(self.run.old_tasks) :]:
            tracker.learn(task.name, self._onset(task))
        return tracker

    def follow_folds(self, tracker: Tracker) -> list[Tracker]:
        """Follow all tasks as `tracker` did, once without each fold of the stored examples."""
        if tracker.exemplars not in self._folds:
            self._folds[tracker.exemplars] = [self.with_latest(self.follow(fold)) for fold in tracker.fold_trackers()]
        return self._folds[tracker.exemplars]

    def live_head(self, task: Learned, shared: bool = False) -> Readout:
        """The task's head at the last phase, or else the probe that stands in for it."""
        last = self.run.phases[-1]
        return (shared and self.run.successor(task, last)) or self.run.live_head(task, last) or self.old_head(task)

    def old_head(self, task: Learned) -> Readout:
        """The task's head at onset, or else the probe that stands in for it."""
        if head := self.run.head(task, task.onset):
            return head
        if task.name not in self._stand_ins:
            features = self._features(task, task.onset)
            self._stand_ins[task.name] = task.objective.probe(features, task.targets["train"], self._seed)
        return self._stand_ins[task.name]

    def _onset(self, task: Learned) -> Onset:
        features, head = self._features(task, task.onset), self.old_head(task)
        self.run.check_head(task, task.onset, features.shape[1])
        return Onset(task.objective, features, task.targets["train"], head, task.form)

    def _current(self, phase: int) -> Current:
        if self._given is not None:
            given = self._given
            return Current(self._form.reads(given.before), self._form.reads(given.after), given.classes)
        before, task = self._steps[phase]
        then, now = self._features(task, before), self._features(task, phase)
        return Current.of(task.objective, then, now, task.targets["train"])

    def _stored(self, task: Learned, phase: int, rows: np.ndarray) -> np.ndarray | None:
        return self._features(task, phase, rows) if len(rows) and phase in task.phases else None

    def _features(self, task: Learned, phase: int, rows: np.ndarray | None = None) -> np.ndarray:
        features = self._form.reads(self.run.features(task, phase, "train", rows))
        if (width := self._widths.setdefault(phase, features.shape[1])) != features.shape[1]:
            raise InputError(
                f"{self.run.name}: '{Key(task.name, 'train', phase)}' has {features.shape[1]} units, and another task "
                f"has {width} in that phase. Repair needs all tasks to come from one layer."
            )
        return features

    def _current_task(self, before: int, after: int) -> Learned:
        """The task learned in this step; else the next, if its recording has begun; else the latest."""
        coming = [task for task in self.run.learned if task.onset >= after][:1]
        latest = [task for task in self.run.learned if task.onset <= before][-1]
        task = coming[0] if coming and (coming[0].onset == after or before in coming[0].phases) else latest
        for phase in (before, after):
            self._need(task, phase, "before and after each phase of learning it")
        return task

    def _need(self, task: Learned, phase: int, why: str) -> None:
        if phase not in task.phases:
            key = Key(task.name, "train", phase)
            raise self.run.arrays.error(key, f"is missing. Repair needs a task's features {why}")
