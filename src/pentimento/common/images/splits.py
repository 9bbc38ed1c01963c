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
    each = classes_per_task or max(len(classes) // tasks, 2)
    if each * tasks > len(classes):
        raise InputError(
            f"{tasks} tasks of {each} classes need {each * tasks} classes, and the data has {len(classes)}. "
            "Ask for fewer tasks."
        )
    result = []
    for chosen in np.sort(classes[: each * tasks].reshape(tasks, each)):
        members = [rng.permutation(np.flatnonzero(images.train_labels == label)) for label in chosen]
        held = [len(rows) // 5 if validation else 0 for rows in members]
        train = np.sort(np.concatenate([rows[n:][:images_per_class] for rows, n in zip(members, held, strict=True)]))
        if validation:
            test = np.sort(np.concatenate([rows[:n] for rows, n in zip(members, held, strict=True)]))
            test_images, test_labels = images.train_images[test], images.train_labels[test]
        else:
            test = np.flatnonzero(np.isin(images.test_labels, chosen))
            test_images, test_labels = images.test_images[test], images.test_labels[test]
        train_labels = images.train_labels[train]
        if renumber:
            train_labels, test_labels = chosen.searchsorted(train_labels), chosen.searchsorted(test_labels)
        result.append(TaskImages(images.train_images[train], train_labels, test_images, test_labels, test))
    return result
