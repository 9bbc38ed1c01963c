"""Whether a new head is written, for a learner that has only its budget to judge by. None is a yes."""

from collections.abc import Mapping, Sequence

import numpy as np

from pentimento.linear import Readout
from pentimento.objectives.base import Objective
from pentimento.repair.carry.statistics import Statistics
from pentimento.repair.carry.tuning import Tuning
from pentimento.repair.method import Stored
from pentimento.repair.tracker import Tracker
from pentimento.runs.notices import Code

_IMAGINED = 1000  # Examples of each old task, drawn from its statistics.
_ABANDONED = 0.2  # A head that scores less on those is not being trained to keep the old classes.
_UNTOUCHED = 0.9999  # The cosine between a task's rows now and at onset, if only weight decay has moved them.


def task_verdict(objective: Objective, live: Readout, new: Readout, stored: Stored | None) -> Code | None:
    """Of one task's own head."""
    if not getattr(new, "trust", 1):
        return Code.REPAIR_DECLINED
    worse = stored and objective.merit(new, *stored) < objective.merit(live, *stored)
    return Code.REPAIR_NOT_WRITTEN if worse else None


def shared_verdict(
    objective: Objective,
    live: Readout,
    new: Readout,
    tracker: Tracker,
    tasks: Sequence[str],
    known: Mapping[str, Stored],
) -> Code | None:
    """Of one head for several `tasks`. `known` has all the examples of the one that was just learned.

    Without stored examples, the others are imagined from their statistics. If the drift was seen far from them, that
    flatters the new head. It is then safe only where classes are new and training has not looked after the old ones.
    """
    real = {name: known.get(name) or tracker.stored(name) for name in tasks}
    unseen = {name: Statistics.of(tracker.state[name]) for name, examples in real.items() if examples is None}
    examples = {name: each or unseen[name].imagined(_IMAGINED) for name, each in real.items()}
    before, after = ({name: objective.merit(head, *examples[name]) for name in tasks} for head in (live, new))
    if sum(after.values()) <= sum(before.values()):
        return Code.SHARED_DECLINED if unseen else Code.SHARED_NOT_WRITTEN
    if all(each.reach <= Tuning().near for each in unseen.values()):
        return None
    labels = np.concatenate([tracker.state[name]["labels"] for name in tasks])
    abandoned = np.mean([before[name] for name in unseen]) < _ABANDONED
    neglected = abandoned or all(_untouched(live, each) for each in unseen.values())
    return None if neglected and len(np.unique(labels)) == len(labels) else Code.SHARED_DECLINED


def _untouched(live: Readout, task: Statistics) -> bool:
    labels = task.classes[: task.used]
    now, then = live.ordered(labels).weight, task.head.ordered(labels).weight
    return bool(np.vdot(now, then) > _UNTOUCHED * np.linalg.norm(now) * np.linalg.norm(then))
