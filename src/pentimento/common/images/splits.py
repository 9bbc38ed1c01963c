"""Cutting an image set into a sequence of tasks."""

from dataclasses import dataclass

import numpy as np

from pentimento.common import InputError
from pentimento.common.images.imageset import ImageSet


@dataclass(frozen=True)
class TaskImages(ImageSet):
    """One task. `test_rows` are its test images' places in the split that they were taken from."""

    test_rows: np.ndarray


def split_tasks(
    images: ImageSet,
    *,
    tasks: int,
    seed: int,
    classes_per_task: int | None = None,
    images_per_class: int | None = None,
    validation: bool = False,
    renumber: bool = True,
) -> list[TaskImages]:
    """Deal the classes out to tasks at random. With `renumber`, each task's labels run from 0.

    With `validation`, a fifth of each class's training images stands in for the test images,
    which are then never read.
    """
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.unique(images.train_labels))
    classes_per_task = classes_per_task or max(len(classes) // tasks, 2)
    n_needed = classes_per_task * tasks
    if n_needed > len(classes):
        raise InputError(
            f"{tasks} tasks of {classes_per_task} classes need {n_needed} classes, and the data has {len(classes)}. "
            "Ask for fewer tasks."
        )

    result = []
    for task_classes in np.sort(classes[:n_needed].reshape(tasks, classes_per_task)):
        train_rows, validation_rows = _draw_rows(images.train_labels, task_classes, images_per_class, validation, rng)
        train_labels = images.train_labels[train_rows]
        if validation:
            test_rows = validation_rows
            test_images = images.train_images[test_rows]
            test_labels = images.train_labels[test_rows]
        else:
            test_rows = np.flatnonzero(np.isin(images.test_labels, task_classes))
            test_images = images.test_images[test_rows]
            test_labels = images.test_labels[test_rows]
        if renumber:
            train_labels = task_classes.searchsorted(train_labels)
            test_labels = task_classes.searchsorted(test_labels)
        result.append(TaskImages(images.train_images[train_rows], train_labels, test_images, test_labels, test_rows))
    return result


def _draw_rows(
    labels: np.ndarray, classes: np.ndarray, max_per_class: int | None, validation: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the rows to train on, and those to validate on, from each of these classes."""
    train_rows = []
    validation_rows = []
    for label in classes:
        rows = rng.permutation(np.flatnonzero(labels == label))
        n_validation = len(rows) // 5 if validation else 0
        validation_rows.append(rows[:n_validation])
        train_rows.append(rows[n_validation:][:max_per_class])
    return np.sort(np.concatenate(train_rows)), np.sort(np.concatenate(validation_rows))
