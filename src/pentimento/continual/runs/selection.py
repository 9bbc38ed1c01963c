"""Choosing what of a run a figure is about: the layer, the objective, and whether the head is shared."""

from collections.abc import Sequence
from dataclasses import replace

from pentimento.common import InputError, Notice, listed, notice
from pentimento.common.objectives import objective_named
from pentimento.common.objectives.base import Objective
from pentimento.continual.notices import Code
from pentimento.continual.runs.run import Run


def readout_layer(layers: Sequence[Run]) -> Run:
    """The layer that the network's own heads read: the last one that has a head, or else the last one."""
    with_heads = [run for run in layers if run.headless != run.learned]
    return (with_heads or layers)[-1]


def named_layer(layers: Sequence[Run], name: str | None) -> Run:
    """The layer of this name; by default the one that the heads read."""
    found = readout_layer(layers) if name is None else next((each for each in layers if each.layer == name), None)
    if found is None:
        raise InputError(f"{layers[0].name} has no layer '{name}'. Its layers are {[each.layer for each in layers]}.")
    return found


def rescored(run: Run, asked: str | None) -> Run:
    """Tasks with classes can be scored by either accuracy. If one is `asked` for, they all are."""
    if asked is None or not (objective := objective_named(asked)).exclusive:
        return run
    tasks = [replace(task, objective=objective) if task.objective.exclusive else task for task in run.tasks]
    return replace(run, tasks=tasks)


def common_objective(runs: Sequence[Run], asked: str | None) -> Objective:
    """The objective to report on: as asked, or else the one that all earlier tasks have.

    Scores in different units are never averaged.
    """
    tasks: dict[Objective, list[str]] = {}
    for run in runs:
        for task in run.old_tasks or run.learned:
            tasks.setdefault(task.objective, []).append(task.name)
    if asked is None and len(tasks) > 1:
        kinds = "; ".join(f"{each.name}: {listed(dict.fromkeys(names), 3)}" for each, names in tasks.items())
        raise InputError(
            f"The earlier tasks are scored in different units, which cannot be averaged ({kinds}). "
            "Choose which to report on with --objective (objective=)."
        )
    objective = next(iter(tasks)) if asked is None else objective_named(asked)
    for run in runs:
        if all(task.objective is not objective for task in run.old_tasks or run.learned):
            raise InputError(f"{run.name} has no {objective.name} task that was learned before the last phase.")
    return objective


def scored_by(run: Run, objective: Objective) -> Run:
    """The run with only the tasks that have `objective`."""
    return replace(run, tasks=[task for task in run.tasks if task.objective is objective])


def stand_in_notices(run: Run) -> list[Notice]:
    """Name the tasks, if any, for which a probe stands in for the head."""
    return [notice(Code.PROBE_STANDS_IN, [task.name for task in run.headless])] if run.headless else []


def is_shared(run: Run, asked: bool | None) -> bool:
    """Whether to treat the run's head as shared: as asked, else as recorded, else as a recorded run's heads suggest."""
    if not all(task.objective.exclusive for task in run.learned):
        if asked:
            raise InputError(f"{run.name}: confusion between tasks under a shared head is defined only for classes.")
        return False
    shared = asked
    if shared is None and run.manifest:
        shared = looks_shared(run) if run.manifest.shared_head is None else run.manifest.shared_head
    elif shared is None and looks_shared(run) and _has_outdated_head(run):
        raise InputError(
            f"{run.name}: each task's head has rows for the earlier tasks' classes. If it is one head that grows, "
            "it answers those tasks too: give --shared-head (shared_head=True). If every task keeps its own head, "
            "give --no-shared-head (shared_head=False)."
        )
    if shared and len({task.labels.dtype.kind for task in run.learned}) > 1:
        raise InputError(f"{run.name}: with a shared head, all tasks' labels must be integers or all must be text.")
    return bool(shared)


def looks_shared(run: Run) -> bool:
    """Whether tasks have different classes, and each head has rows for the earlier tasks' classes too."""
    seen: set[object] = set()
    for task in run.learned:
        own, head = set(task.labels.tolist()), run.head(task, task.onset)
        if head is None or own & seen or not seen <= set(head.classes.tolist()):
            return False
        seen |= own
    return len(run.learned) > 1


def _has_outdated_head(run: Run) -> bool:
    """Tell whether an earlier task's last score depends on whether the head is shared."""
    return any(run.successor(task, run.phases[-1]) is not None for task in run.old_tasks)
