"""Repair with no task at test time: one head for a recorded run, its check on old examples, and its scores."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from pentimento.core import Notice, notice
from pentimento.core.terms import LITTLE
from pentimento.linear import Readout, resized
from pentimento.objectives.base import Objective
from pentimento.repair.budget import Budget
from pentimento.repair.check import unseen_rows
from pentimento.repair.export import as_saved, with_idle_rows
from pentimento.repair.tracker import Tracker
from pentimento.runs.classes import AllClasses
from pentimento.runs.notices import Code
from pentimento.runs.run import Learned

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

    def checked(self, tracker: Tracker, new: Readout) -> tuple[str, Readout]:
        """`new`, or the model's own head if that does as well on all tasks' training examples; and which it is."""
        candidates, merits = {"live": self.live(), "new": new}, np.zeros(2)
        for task in self.tasks:
            rows = unseen_rows(task, tracker.rows(task.name))
            features = self.run.features(task, self.last, "train")[rows]
            targets = self.classes.targets(task, task.targets["train"][rows])
            merits += [task.objective.merit(each, features, targets) for each in candidates.values()]
        return list(candidates.items())[merits.argmax()]

    def to_load(self, head: Readout) -> Readout:
        """`head` in the shape of the model's own, which may have rows for classes that are yet to come."""
        if not (own := self._own_head()):
            return head
        task = self.tasks[-1]
        whole = with_idle_rows(head, own.classes, task.form, self.run.features(task, self.last, "train").mean(0))
        return as_saved(whole, whole.weight.shape[1], single_logit=self.run.head_rows(task) == 1)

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
        return np.array([self._score(task, head, self.run.features(task, self.last, "test")) for task in self.tasks])

    def live_scores(self) -> np.ndarray:
        """The same for the model as it is: by its own output, where that answers all classes."""
        scores = self.scores(self.live())
        for at, task in enumerate(self.tasks if self.classes.one_head else ()):
            if (output := self.run.output(task, self.last)) and np.isin(self.classes.seen, output[0].classes).all():
                scores[at] = self._score(task, output[0].only(self.classes.seen), output[1])
        return scores

    def _own_head(self) -> Readout | None:
        head = self.budget.live_head(self.tasks[-1])
        return head if self.classes.one_head and np.isin(self.classes.seen, head.classes).all() else None

    def _score(self, task: Learned, head: Readout, features: np.ndarray) -> float:
        return task.objective.score(head, features, self.classes.targets(task, task.targets["test"]))


def repair_all_classes(
    problem: OneHead, tracker: Tracker, objective: Objective, seed: int
) -> tuple[xr.Dataset, list[Notice]]:
    """The head to save, and every task's last score under each candidate. `tracker` has followed all tasks."""
    new, live = problem.repaired(tracker), problem.live_scores()
    choice, chosen = problem.checked(tracker, new)
    saved = problem.to_load(chosen)
    repaired, names = problem.scores(new), [task.name for task in problem.tasks]
    scores = live, live, repaired, repaired if choice == "new" else live, problem.scores(problem.probe(seed))
    columns: dict[str, Sequence[object] | np.ndarray] = {
        **dict(zip(SCORES, scores, strict=True)),
        "saved_head": [choice] * len(names),
        "bytes_kept": [tracker.nbytes(name) for name in names],
        "examples_kept": [len(tracker.rows(name)) for name in names],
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
    return result, list(_notices(result, getattr(new, "trust", 1.0)))


def _notices(result: xr.Dataset, trust: float) -> Iterator[Notice]:
    """What to say if the new head is in doubt, or no better than the model's own."""
    scores = result["all_classes"].to_series()
    if trust < 1 and result["saved_head"][0] == "new":
        yield notice(Code.SHARED_HEDGED)
    if result["saved_head"][0] != "new":
        yield notice(Code.SHARED_REJECTED)
    elif scores["live"] - scores["saved"] > LITTLE:
        yield notice(Code.REPAIR_HARMS, ["all classes"])
