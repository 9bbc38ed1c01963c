"""Class-incremental learning: one head, and no hint at test time of which task an example is from."""

import numpy as np

from pentimento.core.errors import InputError
from pentimento.diagnosis.probe import fit_probe
from pentimento.diagnosis.run import Run, Task

MAX_EXAMPLES = 20_000
SHARED_CURVES = ("live_seen", "live_within", "joint")


def is_shared(run: Run, asked: bool | None) -> bool:
    """Whether to treat the run's head as shared: as asked, else as recorded, else as a recorded run's heads suggest."""
    shared = run.notes.get("shared_head", False) if asked is None else asked
    shared = run.looks_shared() if shared is None else shared
    if shared and len({task.classes.dtype.kind for task in run.learned}) > 1:
        raise InputError(f"{run.name}: with a shared head, all tasks' labels must be integers or all must be text.")
    return shared


def joint_probe(run: Run, phase: int, seed: int) -> dict[str, np.ndarray]:
    """Which test examples of each task one probe over all classes seen by `phase` gets right.

    It is fitted on at most about `MAX_EXAMPLES` training examples, shared equally between the classes.
    """
    seen = [task for task in run.learned if task.onset <= phase]  # type: ignore[operator]
    if not seen or any(phase not in task.phases for task in seen):
        return {}
    each = max(MAX_EXAMPLES // sum(len(task.classes) for task in seen), 10)
    rows = [_sample(task, each, seed) for task in seen]
    parts = [run.features(task, phase, "train")[chosen] for task, chosen in zip(seen, rows, strict=True)]
    if len({part.shape[1] for part in parts}) > 1:
        raise InputError(f"{run.name}: with a shared head, all tasks need the same width in phase {phase}.")
    labels = np.concatenate([task.labels["train"][chosen] for task, chosen in zip(seen, rows, strict=True)])
    probe = fit_probe(np.concatenate(parts), labels, seed=seed)
    return {task.name: probe.predict(run.features(task, phase, "test")) == task.labels["test"] for task in seen}


def _sample(task: Task, each: int, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(len(task.labels["train"]))
    shuffled = task.labels["train"][order]
    return np.sort(np.concatenate([order[shuffled == label][:each] for label in task.classes]))
