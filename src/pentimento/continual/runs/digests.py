"""Identify a run by its test examples and its settings, so that two runs can be seen to have the same."""

import hashlib

import numpy as np

from pentimento.continual.runs.run import Run


def identify_run(run: Run) -> dict[str, str]:
    """Return the variables by which a comparison pairs a run with others. One that is not known is empty."""
    return {
        "labels_digest": hash_test_labels(run),
        "examples_digest": hash_test_examples(run),
        "training_seed": str(run.manifest.settings.get("seed", "")) if run.manifest else "",
    }


def get_training_settings(run: Run) -> dict[str, object]:
    """Return the settings that a run's recorder was given, under the names that they have in a result."""
    return {f"training {name}": value for name, value in run.manifest.settings.items()} if run.manifest else {}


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
