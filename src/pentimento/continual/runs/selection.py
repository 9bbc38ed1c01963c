"""Choose what of a run is reported on: the layer, the objective, and whether the head is shared."""

from collections.abc import Sequence
from dataclasses import replace

from pentimento.common import InputError, Notice, format_list, notice
from pentimento.common.objectives import get_objective
from pentimento.common.objectives.base import Objective
from pentimento.continual.notices import Code
from pentimento.continual.runs.run import Run


def get_readout_layer(layers: Sequence[Run]) -> Run:
    """Return the layer that the network's own heads read: the last one that has a head, or else the last one."""
    with_heads = [run for run in layers if run.headless != run.learned]
    return (with_heads or layers)[-1]


def get_layer(layers: Sequence[Run], name: str | None) -> Run:
    """Return the layer of this name; by default the one that the heads read."""
    if name is None:
        return get_readout_layer(layers)
    for run in layers:
        if run.layer == name:
            return run
    raise InputError(f"{layers[0].name} has no layer '{name}'. Its layers are {[run.layer for run in layers]}.")


def override_objective(run: Run, requested: str | None) -> Run:
    """Score every task that has classes by the `requested` objective, if that is one of the accuracies."""
    if requested is None:
        return run
    objective = get_objective(requested)
    if not objective.exclusive:
        return run
    tasks = [replace(task, objective=objective) if task.objective.exclusive else task for task in run.tasks]
    return replace(run, tasks=tasks)


def choose_objective(runs: Sequence[Run], requested: str | None) -> Objective:
    """Choose the objective to report on: as requested, or else the one that all earlier tasks have.

    Scores in different units are never averaged.
    """
    task_names: dict[Objective, list[str]] = {}
    for run in runs:
        for task in run.old_tasks or run.learned:
            task_names.setdefault(task.objective, []).append(task.name)
    if requested is None and len(task_names) > 1:
        kinds = "; ".join(f"{kind.name}: {format_list(dict.fromkeys(names), 3)}" for kind, names in task_names.items())
        raise InputError(
            f"The earlier tasks are scored in different units, which cannot be averaged ({kinds}). "
            "Choose which to report on with --objective (objective=)."
        )
    objective = next(iter(task_names)) if requested is None else get_objective(requested)
    for run in runs:
        if all(task.objective is not objective for task in run.old_tasks or run.learned):
            raise InputError(f"{run.name} has no {objective.name} task that was learned before the last phase.")
    return objective


def filter_by_objective(run: Run, objective: Objective) -> Run:
    """Return the run with only the tasks that have `objective`."""
    return replace(run, tasks=[task for task in run.tasks if task.objective is objective])


def get_stand_in_notices(run: Run) -> list[Notice]:
    """Name the tasks, if any, for which a probe stands in for the head."""
    return [notice(Code.PROBE_STANDS_IN, [task.name for task in run.headless])] if run.headless else []


def is_shared(run: Run, requested: bool | None) -> bool:
    """Tell whether to treat the head as shared: as requested, else as recorded, else as a recorded run's heads
    suggest.
    """
    if not all(task.objective.exclusive for task in run.learned):
        if requested:
            raise InputError(
                f"{run.name}: confusion between tasks under a shared head is defined only for classification tasks."
            )
        return False
    shared = requested
    if shared is None and run.manifest:
        shared = looks_shared(run) if run.manifest.shared_head is None else run.manifest.shared_head
    elif shared is None and looks_shared(run) and _has_outdated_head(run):
        raise InputError(
            f"{run.name}: each task's head has rows for the earlier tasks' classes. If the model has one head that "
            "grows with each task, give --shared-head (shared_head=True). If every task keeps its own head, give "
            "--no-shared-head (shared_head=False)."
        )
    if shared and len({task.labels.dtype.kind for task in run.learned}) > 1:
        raise InputError(f"{run.name}: with a shared head, all tasks' labels must be integers or all must be text.")
    return bool(shared)


def looks_shared(run: Run) -> bool:
    """Tell whether the tasks have different classes, and each head has rows for the earlier tasks' classes too."""
    earlier_labels: set[object] = set()
    for task in run.learned:
        labels = set(task.labels.tolist())
        head = run.head(task, task.onset)
        if head is None or labels & earlier_labels or not earlier_labels <= set(head.classes.tolist()):
            return False
        earlier_labels |= labels
    return len(run.learned) > 1


def _has_outdated_head(run: Run) -> bool:
    """Tell whether an earlier task's last score depends on whether the head is shared."""
    return any(run.find_successor_head(task, run.phases[-1]) is not None for task in run.old_tasks)
