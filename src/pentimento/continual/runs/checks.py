"""From keyed arrays to a `Run`, refusing what is missing or does not fit together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pentimento.common import InputError, Notice, notice
from pentimento.common.linear import AFFINE, FORMS, Form
from pentimento.common.objectives import CLASSIFICATION, objective_named
from pentimento.common.objectives.base import Objective, blaming
from pentimento.continual.notices import Code
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.keys import SPLITS, Key, Split
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.onsets import unmarked_onsets
from pentimento.continual.runs.options import Onsets
from pentimento.continual.runs.run import Learned, Run, Task


def checked_run(
    arrays: Arrays, layer: str = "features", manifest: Manifest | None = None, onsets: Onsets = None
) -> Run:
    """Check everything but the features, which are large; `screening.screened` does that."""
    by_task: dict[str, list[Key]] = defaultdict(list, {key.task: [] for key in arrays if key.part == "labels_train"})
    for key in arrays:
        by_task[key.task].append(key)
    if not by_task:
        raise InputError(f"{arrays.source} has no task yet.")
    unmarked = unmarked_onsets(arrays.source, by_task, manifest, onsets)
    for name in by_task:
        arrays = _without_unlabelled(arrays, name)
    tasks = sorted((_task(arrays, name, keys, unmarked.get(name)) for name, keys in by_task.items()), key=_onset)
    phases = sorted({phase for task in tasks for phase in task.phases})
    learned = [task for task in tasks if isinstance(task, Learned)]
    if not learned and manifest:
        raise InputError(f"{arrays.source} has no finished task, and no snapshot() since a task was watched.")
    if not learned:
        raise arrays.error(Key(tasks[0].name, "onset"), "is missing, and no other task has an onset either")
    _check_phases(arrays, learned, phases)
    notices = [*(manifest.notices if manifest else ()), *_unscored(tasks)]
    run = Run(arrays, layer, tasks, phases, notices, manifest)
    for task in learned:
        for phase in task.heads:
            run.head(task, phase)
    return run


def objective_of(arrays: Arrays, task: str) -> Objective:
    """The objective that a task names, or else classification."""
    key = Key(task, "objective")
    return objective_named(arrays.text(key), arrays.describe(key)) if key in arrays else CLASSIFICATION


def _without_unlabelled(arrays: Arrays, name: str) -> Arrays:
    objective = objective_of(arrays, name)
    for split in SPLITS:
        key = Key.targets(name, split)
        _need(arrays, key)
        with blaming(arrays.describe(key)):
            labelled = objective.labelled(objective.read(arrays[key]))
        if not labelled.any():
            raise arrays.error(key, "has no labelled example")
        if not labelled.all():
            arrays = arrays.with_rows(name, split, labelled)
    return arrays


def _task(arrays: Arrays, name: str, keys: Sequence[Key], onset: int | None) -> Task:
    objective = objective_of(arrays, name)
    targets = _targets(arrays, name, objective)
    onset = arrays.integer(Key(name, "onset")) if Key(name, "onset") in arrays else onset
    if onset is not None:
        _need(arrays, Key(name, "train", onset), f": the task's onset is phase {onset}")
    _check_companions(arrays, keys)
    phases = sorted({key.phase for key in keys if key.phase is not None})
    if onset is None:
        return Task(name, objective, targets, phases)
    heads = {key.phase: key for key in keys if key.part == "weight" and key.phase is not None}
    if Key(name, "weight") in arrays:
        heads[onset] = Key(name, "weight")
    return Learned(name, objective, targets, phases, onset, heads, _form(arrays, Key(name, "form")))


def _form(arrays: Arrays, key: Key) -> Form:
    if (name := arrays.text(key).strip().lower() if key in arrays else AFFINE.name) not in FORMS:
        raise arrays.error(key, f"is {name!r}; choose from {', '.join(FORMS)}")
    return FORMS[name]


def _targets(arrays: Arrays, name: str, objective: Objective) -> dict[Split, np.ndarray]:
    targets: dict[Split, np.ndarray] = {}
    for split in SPLITS:
        key = Key.targets(name, split)
        with blaming(arrays.describe(key)):
            targets[split] = objective.read(arrays[key])
            objective.check(targets[split], targets["train"])
    return targets


def _check_companions(arrays: Arrays, keys: Iterable[Key]) -> None:
    """A bias needs its weight, and anything of a phase needs both splits' features."""
    for key in keys:
        needed = ["weight"] * (key.part == "bias") + [*SPLITS] * (key.phase is not None)
        for part in needed:
            _need(arrays, key.sibling(part), f", though '{key}' is there")


def _check_phases(arrays: Arrays, learned: Sequence[Learned], phases: Sequence[int]) -> None:
    if len(learned) == 1 and learned[0].onset == phases[-1]:
        problem = f"is {phases[-1]}, the last phase. Forgetting can be measured only with features from a later phase"
        raise arrays.error(Key(learned[0].name, "onset"), problem)
    for task in learned:
        if task.phases[-1] != phases[-1]:
            problem = (
                f"is missing, so the task has no score at the end of the run. Add it, or leave out the last phase "
                f"with --ignore-keys '*/{phases[-1]}/*' (ignore_keys=), or the task with '{task.name}/*'"
            )
            raise arrays.error(Key(task.name, "train", phases[-1]), problem)


def _unscored(tasks: Iterable[Task]) -> Iterator[Notice]:
    for task in tasks:
        if columns := task.objective.unscored(task.targets["test"]):
            yield notice(Code.CONSTANT_TARGETS, columns, key=str(Key.targets(task.name, "test")))


def _need(arrays: Arrays, key: Key, why: str = "") -> None:
    if key not in arrays:
        raise arrays.error(key, f"is missing{why}")


def _onset(task: Task) -> float:
    return task.onset if isinstance(task, Learned) else np.inf
