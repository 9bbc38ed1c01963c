"""All tasks' classes together: which of them are the same, and whether the model has one head for them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pentimento.common import InputError
from pentimento.continual.runs.run import Learned, Run, Task
from pentimento.continual.runs.selection import is_shared, looks_shared


@dataclass(frozen=True)
class AllClasses:
    """For each learned task, the `labels` that its sorted classes have in one head over all.

    They are the task's own, or else `renumbered` from 0 through the tasks in order.
    """

    labels: dict[str, np.ndarray]
    renumbered: bool
    one_head: bool

    @property
    def seen(self) -> np.ndarray:
        """Every label, sorted."""
        return np.unique(np.concatenate(list(self.labels.values())))

    def targets(self, task: Task, own: np.ndarray) -> np.ndarray:
        """Some of a task's `own` labels, under their names among all."""
        return self.labels[task.name][task.labels.searchsorted(own)]


def all_classes(run: Run, same: bool | None) -> AllClasses:
    """Number the classes of all tasks. Equal labels are the `same` class if that is said, or if one head has them."""
    tasks = run.learned
    if not all(task.objective.exclusive for task in tasks):
        raise InputError(f"{run.name}: one head over all tasks needs every task to have classes.")
    own = {task.name: task.labels for task in tasks}
    repeated = len({label for each in own.values() for label in each.tolist()}) < sum(map(len, own.values()))
    one_head = has_one_head(run, presumed=same is True)
    if same is None and repeated and not one_head:
        raise InputError(
            f"{run.name}: several tasks have the same labels, and do not share a head. If equal labels are one class, "
            "give --same-classes (same_classes=True). If each task numbers its own classes, give --no-same-classes "
            "(same_classes=False)."
        )
    if same is None:
        same = True
    if same and len({each.dtype.kind for each in own.values()}) > 1:
        raise InputError(f"{run.name}: with a shared head, all tasks' labels must be integers or all must be text.")
    if same:
        return AllClasses(own, False, one_head)
    numbers = np.split(np.arange(sum(map(len, own.values()))), np.cumsum(list(map(len, own.values())))[:-1])
    return AllClasses(dict(zip(own, numbers, strict=True)), True, False)


def has_one_head(run: Run, presumed: bool = False) -> bool:
    """Tell whether each task was learned by the head of the one before it, grown or not.

    A run may give a task's head only at its onset, and so not show this. The answer is then `presumed`.
    """
    if len(run.learned) < 2 or run.headless or not all(task.objective.exclusive for task in run.learned):
        return False
    if run.manifest and run.manifest.shared_head is not None:
        return is_shared(run, None)
    return looks_shared(run) or all(_follows(run, *pair, presumed) for pair in pairwise(run.learned))


def _follows(run: Run, earlier: Learned, later: Learned, presumed: bool) -> bool:
    old, new = run.live_head(earlier, later.onset), run.head(later, later.onset)
    if old is None or new is None:
        return False
    if old.weight.shape[1] != new.weight.shape[1] or not set(old.classes.tolist()) <= set(new.classes.tolist()):
        return False
    if later.onset not in earlier.heads:
        return presumed
    new = new.ordered(old.classes)
    return np.allclose(old.weight - old.weight.mean(0), new.weight - new.weight.mean(0))
