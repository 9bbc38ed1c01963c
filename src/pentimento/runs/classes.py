"""All tasks' classes together: which of them are the same, and whether the model has one head for them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pentimento.core import InputError, Notice, notice
from pentimento.runs.notices import Code
from pentimento.runs.run import Learned, Run, Task
from pentimento.runs.selection import is_shared, looks_shared

_TRAINED_ON = 0.5  # The least cosine between a head and the same head one task later. Fresh heads are near 0.


@dataclass(frozen=True)
class AllClasses:
    """For each learned task, the `labels` that its sorted classes have in one head over all.

    They are the task's own, or else `renumbered` from 0 through the tasks in order.
    """

    labels: dict[str, np.ndarray]
    renumbered: bool
    one_head: bool
    notices: list[Notice]

    @property
    def seen(self) -> np.ndarray:
        """Every label, sorted."""
        return np.unique(np.concatenate(list(self.labels.values())))

    def targets(self, task: Task, own: np.ndarray) -> np.ndarray:
        """Some of a task's `own` labels, under their names among all."""
        return self.labels[task.name][task.labels.searchsorted(own)]


def all_classes(run: Run, same: bool | None) -> AllClasses:
    """Equal labels are the `same` class, unless separate heads each number their classes from 0."""
    tasks = run.learned
    if not all(task.objective.exclusive for task in tasks):
        raise InputError(f"{run.name}: one head over all tasks needs every task to have classes.")
    own = {task.name: task.labels for task in tasks}
    repeated = len({label for each in own.values() for label in each.tolist()}) < sum(map(len, own.values()))
    one_head, notices = has_one_head(run), []
    if same is None:
        from_zero = all(each.tolist() == list(range(len(each))) for each in own.values())
        same = one_head or not from_zero or run.headless == tasks
        notices += [notice(Code.SAME_CLASSES if same else Code.DISTINCT_CLASSES)] * repeated
    if same and len({each.dtype.kind for each in own.values()}) > 1:
        raise InputError(f"{run.name}: with a shared head, all tasks' labels must be integers or all must be text.")
    if same:
        return AllClasses(own, False, one_head, notices)
    numbers = np.split(np.arange(sum(map(len, own.values()))), np.cumsum(list(map(len, own.values())))[:-1])
    return AllClasses(dict(zip(own, numbers, strict=True)), True, False, notices)


def has_one_head(run: Run) -> bool:
    """Whether each task was learned by the head of the one before it, grown or not."""
    if len(run.learned) < 2 or run.headless or not all(task.objective.exclusive for task in run.learned):
        return False
    if run.manifest and run.manifest.shared_head is not None:
        return is_shared(run, None)
    return looks_shared(run) or all(_follows(run, *pair) for pair in pairwise(run.learned))


def _follows(run: Run, earlier: Learned, later: Learned) -> bool:
    old, new = run.live_head(earlier, later.onset), run.head(later, later.onset)
    if old is None or new is None:
        return False
    if old.weight.shape[1] != new.weight.shape[1] or not set(old.classes.tolist()) <= set(new.classes.tolist()):
        return False
    one, other = (each.weight - each.weight.mean(0) for each in (old, new.ordered(old.classes)))
    if later.onset in earlier.heads:
        return np.allclose(one, other)
    return bool(np.vdot(one, other) > _TRAINED_ON * np.linalg.norm(one) * np.linalg.norm(other))
