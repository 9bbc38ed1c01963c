"""Build a `Run` from keyed arrays, and refuse what is missing or does not fit together."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pentimento.common import InputError, Notice, notice
from pentimento.common.linear import AFFINE, FORMS, HeadForm
from pentimento.common.objectives import CLASSIFICATION, get_objective
from pentimento.common.objectives.base import Objective, convert_target_errors
from pentimento.continual.notices import Code
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.keys import SPLITS, Key, Split
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.onsets import infer_onsets
from pentimento.continual.runs.options import Onsets
from pentimento.continual.runs.run import LearnedTask, Run, Task


def build_run(arrays: Arrays, layer: str = "features", manifest: Manifest | None = None, onsets: Onsets = None) -> Run:
    """Build a run, and check everything but its features. Those are large, and `screen_run` checks them."""
    # The tasks come in the order of their training labels.
    keys_by_task: dict[str, list[Key]] = {key.task: [] for key in arrays if key.part == "labels_train"}
    for key in arrays:
        keys_by_task.setdefault(key.task, []).append(key)
    if not keys_by_task:
        raise InputError(f"{arrays.source} has no task yet.")
    inferred_onsets = infer_onsets(arrays.source, keys_by_task, manifest, onsets)
    for name in keys_by_task:
        arrays = _drop_unlabelled(arrays, name)

    tasks = [_build_task(arrays, name, keys, inferred_onsets.get(name)) for name, keys in keys_by_task.items()]
    tasks.sort(key=_get_onset)
    phases = sorted({phase for task in tasks for phase in task.phases})
    learned = [task for task in tasks if isinstance(task, LearnedTask)]
    if not learned and manifest:
        raise InputError(f"{arrays.source} has no finished task, and no snapshot() since a task was watched.")
    if not learned:
        raise arrays.error(Key(tasks[0].name, "onset"), "is missing, and no other task has an onset either")
    _check_phases(arrays, learned, phases)

    notices = list(manifest.notices) if manifest else []
    notices += _iter_constant_target_notices(tasks)
    run = Run(arrays, layer, tasks, phases, notices, manifest)
    for task in learned:
        for phase in task.heads:
            run.head(task, phase)  # Reading a head checks it.
    return run


def read_objective(arrays: Arrays, task: str) -> Objective:
    """Read the objective that a task names. The default is classification."""
    key = Key(task, "objective")
    return get_objective(arrays.read_text(key), arrays.describe(key)) if key in arrays else CLASSIFICATION


def _drop_unlabelled(arrays: Arrays, name: str) -> Arrays:
    objective = read_objective(arrays, name)
    for split in SPLITS:
        key = Key.targets(name, split)
        _require_key(arrays, key)
        with convert_target_errors(arrays.describe(key)):
            labelled = objective.labelled(objective.read(arrays[key]))
        if not labelled.any():
            raise arrays.error(key, "has no labelled example")
        if not labelled.all():
            arrays = arrays.select_rows(name, split, labelled)
    return arrays


def _build_task(arrays: Arrays, name: str, keys: Sequence[Key], onset: int | None) -> Task:
    objective = read_objective(arrays, name)
    targets = _read_targets(arrays, name, objective)
    onset = arrays.read_integer(Key(name, "onset")) if Key(name, "onset") in arrays else onset
    if onset is not None:
        _require_key(arrays, Key(name, "train", onset), f": the task's onset is phase {onset}")
    _check_companions(arrays, keys)
    phases = sorted({key.phase for key in keys if key.phase is not None})
    if onset is None:
        return Task(name, objective, targets, phases)
    heads = {key.phase: key for key in keys if key.part == "weight" and key.phase is not None}
    if Key(name, "weight") in arrays:
        heads[onset] = Key(name, "weight")
    return LearnedTask(name, objective, targets, phases, onset, heads, _read_form(arrays, Key(name, "form")))


def _read_form(arrays: Arrays, key: Key) -> HeadForm:
    name = arrays.read_text(key).strip().lower() if key in arrays else AFFINE.name
    if name not in FORMS:
        raise arrays.error(key, f"is {name!r}; choose from {', '.join(FORMS)}")
    return FORMS[name]


def _read_targets(arrays: Arrays, name: str, objective: Objective) -> dict[Split, np.ndarray]:
    targets: dict[Split, np.ndarray] = {}
    for split in SPLITS:
        key = Key.targets(name, split)
        with convert_target_errors(arrays.describe(key)):
            targets[split] = objective.read(arrays[key])
            objective.check(targets[split], targets["train"])
    return targets


def _check_companions(arrays: Arrays, keys: Iterable[Key]) -> None:
    """Check that a bias has its weight, and that anything of a phase has both splits' features."""
    for key in keys:
        required_parts = ["weight"] if key.part == "bias" else []
        if key.phase is not None:
            required_parts += SPLITS
        for part in required_parts:
            _require_key(arrays, key.sibling(part), f", though '{key}' is there")


def _check_phases(arrays: Arrays, learned: Sequence[LearnedTask], phases: Sequence[int]) -> None:
    if len(learned) == 1 and learned[0].onset == phases[-1]:
        problem = f"is {phases[-1]}, the last phase. Forgetting can be measured only with features from a later phase"
        raise arrays.error(Key(learned[0].name, "onset"), problem)
    for task in learned:
        if task.phases[-1] != phases[-1]:
            problem = (
                "is missing, so the task has no score at the end of the run. Add it, or leave out the last phase "
                f"with --ignore-keys '*/{phases[-1]}/*' (ignore_keys= in Python), or leave out the task with "
                f"--ignore-keys '{task.name}/*'"
            )
            raise arrays.error(Key(task.name, "train", phases[-1]), problem)


def _iter_constant_target_notices(tasks: Iterable[Task]) -> Iterator[Notice]:
    for task in tasks:
        columns = task.objective.find_unscored_columns(task.targets["test"])
        if columns:
            yield notice(Code.CONSTANT_TARGETS, columns, key=str(Key.targets(task.name, "test")))


def _require_key(arrays: Arrays, key: Key, reason: str = "") -> None:
    if key not in arrays:
        raise arrays.error(key, f"is missing{reason}")


def _get_onset(task: Task) -> float:
    return task.onset if isinstance(task, LearnedTask) else np.inf
