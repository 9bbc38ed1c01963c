"""Hash a run's tasks and test examples, so that two runs can be seen to have the same."""

import hashlib

import numpy as np

from pentimento.continual.runs.run import Run


def hash_test_labels(run: Run) -> str:
    """Hash every learned task's test targets, in order."""
    return _hash([task.targets["test"].tolist() for task in run.learned])


def hash_test_examples(run: Run) -> str:
    """Hash the test inputs and targets, in any order within a task. Return "" unless a recorder saw the inputs."""
    inputs = [run.manifest.tasks[task.name].test_digest if run.manifest else None for task in run.learned]
    targets = [np.sort(task.targets["test"], axis=0).tolist() for task in run.learned]
    return "" if None in inputs else _hash([inputs, targets])


def _hash(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
