"""Present a recorded run phase by phase, with only the data that a continual learner would have had.

Realignment methods never get the run. They get what this file hands out: a task's training features at its own
onset, the current task's training features before and after each phase, and the exemplars.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pentimento.common import InputError, Progress, stepper
from pentimento.common.linear import Readout
from pentimento.continual.heads.method import CurrentData, OnsetData
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.run import LearnedTask, Run


class OnlineRun:
    """A recorded run, as a learner that cannot go back to old data would have met it.

    `current` gives the new data outright, for a run of two phases.
    """

    def __init__(self, run: Run, seed: int = 0, current: CurrentData | None = None) -> None:
        self.run = run
        self._seed = seed
        self._given_current = current
        self._phases = [phase for phase in run.phases if phase >= run.learned[0].onset]
        # For each phase, the phase before it and the task whose features show the drift between the two.
        self._steps: dict[int, tuple[int, LearnedTask]] = {}
        if current is None:
            for before, after in pairwise(self._phases):
                self._steps[after] = (before, self._find_current_task(before, after))
        self._n_units_by_phase: dict[int, int] = {}
        self._stand_in_probes: dict[str, Readout] = {}
        self._fold_trackers: dict[int, list[Tracker]] = {}  # by the number of exemplars

        self._form = max((task.form for task in run.learned), key=lambda form: form.normalised)
        for task in run.old_tasks:
            self._require_phase(task, self._phases[-1], "to be scored at the last phase")
            if task.form.normalised != self._form.normalised:
                raise InputError(
                    f"{run.name}: some heads are cosine heads, which normalise the features, but the head of task "
                    f"'{task.name}' is not. Repair needs all heads to read the same features."
                )

    def follow(self, tracker: Tracker, progress: Progress | None = None, since: int | None = None) -> Tracker:
        """Take a tracker through every phase, and return it. It must be new, or up to date at the phase `since`."""
        self.follow_together([tracker], progress, since)
        return tracker

    def follow_together(
        self, trackers: Sequence[Tracker], progress: Progress | None = None, since: int | None = None
    ) -> None:
        """Do what `follow` does for several trackers at once, so that they share the work on each phase's data."""
        phases = [phase for phase in self._phases if since is None or phase > since]
        report_progress = stepper(progress, len(phases))
        for phase in phases:
            self._advance(trackers, phase)
            self._learn(trackers, [task for task in self.run.old_tasks if task.onset == phase])
            report_progress()

    def add_last_tasks(self, tracker: Tracker) -> Tracker:
        """Add the tasks of the last phase to a tracker that is up to date. A head over all classes needs them."""
        self._learn([tracker], self._last_tasks)
        return tracker

    def follow_folds(self, tracker: Tracker) -> list[Tracker]:
        """Follow all tasks as `tracker` did, once without each fold of the exemplars."""
        if tracker.exemplars not in self._fold_trackers:
            fold_trackers = tracker.make_fold_trackers()
            self.follow_together(fold_trackers)
            self._learn(fold_trackers, self._last_tasks)
            self._fold_trackers[tracker.exemplars] = fold_trackers
        return self._fold_trackers[tracker.exemplars]

    def get_live_head(self, task: LearnedTask, shared: bool = False, phase: int | None = None) -> Readout:
        """Return the task's head in a phase, by default the last; or else the probe that stands in for it."""
        if phase is None:
            phase = self.run.phases[-1]
        successor = self.run.find_successor_head(task, phase) if shared else None
        return successor or self.run.live_head(task, phase) or self.get_onset_head(task)

    def get_live_readout(self, task: LearnedTask, shared: bool, phase: int) -> tuple[Readout, np.ndarray]:
        """Return the model's readout and its test inputs in a phase: its own output, where the run has that."""
        output = self.run.output(task, phase)
        return output or (self.get_live_head(task, shared, phase), self.run.features(task, phase, "test"))

    def get_onset_head(self, task: LearnedTask) -> Readout:
        """Return the task's head at onset, or else the probe that stands in for it."""
        head = self.run.head(task, task.onset)
        if head is not None:
            return head
        if task.name not in self._stand_in_probes:
            features = self._load_features(task, task.onset)
            self._stand_in_probes[task.name] = task.objective.probe(features, task.targets["train"], self._seed)
        return self._stand_in_probes[task.name]

    @property
    def _last_tasks(self) -> Sequence[LearnedTask]:
        return self.run.learned[len(self.run.old_tasks) :]

    def _advance(self, trackers: Sequence[Tracker], phase: int) -> None:
        earlier_tasks = [task for task in self.run.old_tasks if task.onset < phase]
        if not earlier_tasks:
            return
        exemplar_features: list[dict[str, np.ndarray | None]] = [{} for _ in trackers]
        for task in earlier_tasks:
            for tracker, features in zip(trackers, exemplar_features, strict=True):
                features[task.name] = self._load_exemplar_features(task, phase, tracker.get_exemplar_rows(task.name))
        current = self._load_current_data(phase)
        for tracker, features in zip(trackers, exemplar_features, strict=True):
            tracker.advance(current, features)

    def _learn(self, trackers: Sequence[Tracker], tasks: Sequence[LearnedTask]) -> None:
        for task in tasks:
            onset = self._load_onset_data(task)
            for tracker in trackers:
                tracker.learn(task.name, onset)

    def _load_onset_data(self, task: LearnedTask) -> OnsetData:
        features = self._load_features(task, task.onset)
        head = self.get_onset_head(task)
        self.run.check_head(task, task.onset, features.shape[1])
        return OnsetData(task.objective, features, task.targets["train"], head, task.form)

    def _load_current_data(self, phase: int) -> CurrentData:
        current = self._given_current
        if current is not None:
            return CurrentData(
                self._form.transform_features(current.before),
                self._form.transform_features(current.after),
                current.classes,
            )
        previous_phase, task = self._steps[phase]
        before = self._load_features(task, previous_phase)
        after = self._load_features(task, phase)
        return CurrentData.from_task(task.objective, before, after, task.targets["train"])

    def _load_exemplar_features(self, task: LearnedTask, phase: int, rows: np.ndarray) -> np.ndarray | None:
        return self._load_features(task, phase, rows) if len(rows) and phase in task.phases else None

    def _load_features(self, task: LearnedTask, phase: int, rows: np.ndarray | None = None) -> np.ndarray:
        features = self._form.transform_features(self.run.features(task, phase, "train", rows))
        n_units = self._n_units_by_phase.setdefault(phase, features.shape[1])
        if features.shape[1] != n_units:
            raise InputError(
                f"{self.run.name}: '{Key(task.name, 'train', phase)}' has {features.shape[1]} units, and another task "
                f"has {n_units} in that phase. Repair needs all tasks to come from one layer."
            )
        return features

    def _find_current_task(self, before: int, after: int) -> LearnedTask:
        """Find the task that was learned in this step; else the next, if its recording has begun; else the latest."""
        earlier_tasks = [task for task in self.run.learned if task.onset <= before]
        next_task = next((task for task in self.run.learned if task.onset >= after), None)
        if next_task is not None and (next_task.onset == after or before in next_task.phases):
            task = next_task
        else:
            task = earlier_tasks[-1]
        for phase in (before, after):
            self._require_phase(task, phase, "before and after each phase of learning it")
        return task

    def _require_phase(self, task: LearnedTask, phase: int, reason: str) -> None:
        if phase not in task.phases:
            key = Key(task.name, "train", phase)
            raise self.run.arrays.error(key, f"is missing. Repair needs a task's features {reason}")
