"""Class-incremental learning: one head, and no hint at test time of which task an example is from."""

import numpy as np

from pentimento.common import InputError
from pentimento.continual.runs.run import Run

MAX_EXAMPLES = 20_000
SHARED_CURVES = ("live_seen", "live_within", "joint")


def score_joint_probe(run: Run, phase: int, seed: int) -> dict[str, np.ndarray]:
    """Fit one probe over all classes seen by `phase`, and return each task's tallies under it.

    It is fitted on at most about `MAX_EXAMPLES` training examples, shared equally between the classes.
    """
    seen_tasks = [task for task in run.learned if task.onset <= phase]
    if not seen_tasks or any(phase not in task.phases for task in seen_tasks):
        return {}
    max_per_class = max(MAX_EXAMPLES // sum(len(task.labels) for task in seen_tasks), 10)
    rows = {task: task.sample(max_per_class, seed) for task in seen_tasks}
    parts = [run.features(task, phase, "train", rows[task]) for task in seen_tasks]
    if len({part.shape[1] for part in parts}) > 1:
        raise InputError(f"{run.name}: with a shared head, all tasks need the same width in phase {phase}.")
    labels = np.concatenate([task.targets["train"][rows[task]] for task in seen_tasks])
    objective = seen_tasks[0].objective
    probe = objective.probe(np.concatenate(parts), labels, seed)
    tests = ((task.name, run.features(task, phase, "test"), task.targets["test"]) for task in seen_tasks)
    return {name: objective.compute_statistics(probe, features, targets) for name, features, targets in tests}
