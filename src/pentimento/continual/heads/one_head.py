"""Repair with no task at test time: one head for a recorded run, its check on old examples, and its scores."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from pentimento.common.linear import Readout, resized
from pentimento.common.objectives.base import Objective
from pentimento.common.saved_heads import with_idle_rows
from pentimento.continual.heads.budget import Budget
from pentimento.continual.heads.check import CheckSet, NewHead, Tallies
from pentimento.continual.heads.choice import Choice, choose_head
from pentimento.continual.heads.loadable import as_loaded, parameters_for, why_not_saved
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.classes import AllClasses
from pentimento.continual.runs.run import Learned

MAX_PROBE_EXAMPLES = 60_000
SCORES = ("live", "continual", "repaired", "saved", "diagnostic")


class OneHead:
    """A run at its last phase, as a choice among all the `classes` that it has seen."""

    def __init__(self, budget: Budget, classes: AllClasses) -> None:
        self.budget, self.run, self.classes = budget, budget.run, classes
        self.tasks, self.last = budget.run.learned, budget.run.phases[-1]

    def live(self) -> Readout:
        """The model's own head, or its heads side by side. A class that several of those have gets their mean."""
        if head := self._own_head():
            return head.only(self.classes.seen)
        heads = [self.budget.live_head(task).ordered(task.labels) for task in self.tasks]
        units = heads[-1].weight.shape[1]
        weight = np.concatenate([resized(head.weight, units) for head in heads])
        bias, labels = np.concatenate([head.bias for head in heads]), np.concatenate([*self.classes.labels.values()])
        return Readout(weight, bias, labels).merged()

    def repaired(self, tracker: Tracker) -> Readout:
        """The head of a tracker that has followed all tasks, with its rows in the order of the model's."""
        return tracker.shared_readout(self.classes.labels).ordered(self.live().classes)

    def choose(self, tracker: Tracker) -> Choice:
        """Choose between the model's own head and the new one, in the shape of the model's own."""
        folds = partial(self.budget.follow_folds, tracker)
        candidates = {"new": NewHead(lambda fitted: self._as_loaded(self.repaired(fitted)), tracker, folds)}
        live = self._as_loaded(self.live())
        return choose_head(self.run, self.tasks, tracker, live, self._live_tallies(), candidates, self.classes.targets)

    def parameters(self, head: Readout | None) -> Readout:
        """Return what to save of a chosen head."""
        if head is not None and self._own_head() is None:
            return head  # It is made from separate heads, and has no module to go into.
        return parameters_for(self.run, self.tasks[-1], head)

    def probe(self, seed: int) -> Readout:
        """The mark to reach: one probe on all tasks' training examples, up to `MAX_PROBE_EXAMPLES`."""
        count = sum(len(task.targets["train"]) for task in self.tasks)
        each = count if count <= MAX_PROBE_EXAMPLES else MAX_PROBE_EXAMPLES // sum(len(t.labels) for t in self.tasks)
        rows = {task: task.sample(max(each, 10), seed) for task in self.tasks}
        features = np.concatenate([self.run.features(task, self.last, "train", rows[task]) for task in rows])
        targets = np.concatenate([self.classes.targets(task, task.targets["train"][rows[task]]) for task in rows])
        return self.tasks[0].objective.probe(features, targets, seed, quick=True)

    def scores(self, head: Readout) -> np.ndarray:
        """Each task's test score."""
        return np.array([self._tallies(task, head).score for task in self.tasks])

    def live_scores(self) -> np.ndarray:
        """The same for the model as it is: by its own output, where that answers all classes."""
        return np.array([tallies.score for tallies in self._live_tallies()])

    def _live_tallies(self) -> list[Tallies]:
        live = self.live()
        tallies = []
        for task in self.tasks:
            output = self.run.output(task, self.last) if self.classes.one_head else None
            if output is not None and np.isin(self.classes.seen, output[0].classes).all():
                tallies.append(self._tallies(task, output[0].only(self.classes.seen), output[1]))
            else:
                tallies.append(self._tallies(task, live))
        return tallies

    def _as_loaded(self, head: Readout) -> Readout:
        """Put `head` in the place of the model's own, which may have rows for classes that are yet to come."""
        own = self._own_head()
        if own is None:
            return head
        task = self.tasks[-1]
        centre = self.run.features(task, self.last, "train").mean(0)
        return as_loaded(self.run, task, with_idle_rows(head, own.classes, task.form, centre))

    def _own_head(self) -> Readout | None:
        head = self.budget.live_head(self.tasks[-1])
        return head if self.classes.one_head and np.isin(self.classes.seen, head.classes).all() else None

    def _tallies(self, task: Learned, head: Readout, inputs: np.ndarray | None = None) -> Tallies:
        inputs = self.run.features(task, self.last, "test") if inputs is None else inputs
        targets = self.classes.targets(task, task.targets["test"])
        return Tallies.of(head, CheckSet.unseen(task.objective, inputs, targets))


def repair_all_classes(problem: OneHead, tracker: Tracker, objective: Objective, seed: int) -> xr.Dataset:
    """Choose the head to save, and score every task under each candidate. `tracker` has followed all tasks."""
    names = [task.name for task in problem.tasks]
    new = problem.repaired(tracker)
    choice = problem.choose(tracker)
    saved = problem.parameters(choice.head)
    live = problem.live_scores()
    saved_scores = live if choice.head is None else problem.scores(choice.head)
    scores = live, live, problem.scores(new), saved_scores, problem.scores(problem.probe(seed))
    columns: dict[str, Sequence[object] | np.ndarray] = {
        **dict(zip(SCORES, scores, strict=True)),
        "saved_head": [choice.name] * len(names),
        "bytes_kept": [tracker.nbytes(name) for name in names],
        "examples_kept": [len(tracker.rows(name)) for name in names],
        "trust": [getattr(new, "trust", 1.0)] * len(names),
    }
    result = xr.Dataset({name: ("task", values) for name, values in columns.items()}, {"task": names})
    result["all_classes"] = xr.DataArray(np.mean(scores, axis=1), {"score": list(SCORES)})
    result["shared_weight"], result["shared_bias"] = (("shared_row", "unit"), saved.weight), ("shared_row", saved.bias)
    origins = [[task.name, label] for task in problem.tasks for label in task.labels.tolist()]
    classes = origins if problem.classes.renumbered else saved.classes.tolist()
    result.attrs = {
        **objective.terms.attributes(),
        "exemplars": tracker.exemplars,
        "shared_classes": json.dumps(classes),
        "classes_seen": len(new.classes),
    }
    if np.isnan(saved.bias).any():
        result.attrs["not_saved"] = why_not_saved(problem.run, problem.tasks[-1:])
    return result
