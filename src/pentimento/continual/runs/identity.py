"""Digests by which two runs can be seen to have the same tasks and test examples."""

import hashlib

import numpy as np

from pentimento.continual.runs.run import Run


def labels_digest(run: Run) -> str:
    """Of every learned task's test targets, in order."""
    return _digest([task.targets["test"].tolist() for task in run.learned])


def examples_digest(run: Run) -> str:
    """Of their inputs and targets, in any order within a task. Empty unless a recorder noted the inputs."""
    inputs = [run.manifest.tasks[task.name].test_digest if run.manifest else None for task in run.learned]
    targets = [np.sort(task.targets["test"], axis=0).tolist() for task in run.learned]
    return "" if None in inputs else _digest([inputs, targets])


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
