"""Merge the classes of all tasks: find which are the same, and whether the model has one head for them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pentimento.common import InputError
from pentimento.continual.runs.run import LearnedTask, Run, Task
from pentimento.continual.runs.selection import is_shared, looks_shared


@dataclass(frozen=True)
class AllClasses:
    """The classes of one head over all tasks. `labels` has, for each task, what its sorted classes are called there.

    They are the task's own, or else `renumbered` from 0 through the tasks in order.
    """

    labels: dict[str, np.ndarray]
    renumbered: bool
    one_head: bool

    @property
    def seen(self) -> np.ndarray:
        """Every label, sorted."""
        return np.unique(np.concatenate(list(self.labels.values())))

    def relabel(self, task: Task, targets: np.ndarray) -> np.ndarray:
        """Translate a task's `targets` to the labels of the head over all tasks."""
        return self.labels[task.name][task.labels.searchsorted(targets)]


def merge_task_classes(run: Run, same: bool | None) -> AllClasses:
    """Number the classes of all tasks. Equal labels are the `same` class if that is said, or if one head has them."""
    if not all(task.objective.exclusive for task in run.learned):
        raise InputError(f"{run.name}: a shared head needs every task to be a classification task.")
    labels_by_task = {task.name: task.labels for task in run.learned}
    all_labels = [label for task in run.learned for label in task.labels.tolist()]
    has_repeated_labels = len(set(all_labels)) < len(all_labels)
    one_head = has_one_head(run, presumed=same is True)
    if same is None and has_repeated_labels and not one_head:
        raise InputError(
            f"{run.name}: several tasks have the same labels, and do not share a head. If equal labels are one class, "
            "give --same-classes (same_classes=True). If each task numbers its own classes, give --no-same-classes "
            "(same_classes=False)."
        )

    if same is None or same:
        if len({labels.dtype.kind for labels in labels_by_task.values()}) > 1:
            raise InputError(f"{run.name}: with a shared head, all tasks' labels must be integers or all must be text.")
        return AllClasses(labels_by_task, renumbered=False, one_head=one_head)

    new_labels = {}
    start = 0
    for name, labels in labels_by_task.items():
        new_labels[name] = np.arange(start, start + len(labels))
        start += len(labels)
    return AllClasses(new_labels, renumbered=True, one_head=False)


def has_one_head(run: Run, presumed: bool = False) -> bool:
    """Tell whether each task was learned by the head of the one before it, grown or not.

    A run may give a task's head only at its onset, and so not show this. The answer is then `presumed`.
    """
    if len(run.learned) < 2 or run.headless or not all(task.objective.exclusive for task in run.learned):
        return False
    if run.manifest and run.manifest.shared_head is not None:
        return is_shared(run, None)
    return looks_shared(run) or all(_continues_head(run, *pair, presumed) for pair in pairwise(run.learned))


def _continues_head(run: Run, earlier: LearnedTask, later: LearnedTask, presumed: bool) -> bool:
    """Tell whether the later task's head at onset is the earlier task's head, perhaps with more rows."""
    old = run.live_head(earlier, later.onset)
    new = run.head(later, later.onset)
    if old is None or new is None:
        return False
    if old.weight.shape[1] != new.weight.shape[1] or not set(old.classes.tolist()) <= set(new.classes.tolist()):
        return False
    if later.onset not in earlier.heads:
        return presumed
    new = new.reorder_classes(old.classes)
    return np.allclose(old.weight - old.weight.mean(0), new.weight - new.weight.mean(0))
