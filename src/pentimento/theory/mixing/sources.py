"""The two data sets of a run, read and checked, and their examples paired up for blending."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from pentimento.common import Code, InputError, Notice, PathLike, notice
from pentimento.common.images.idx import read_idx
from pentimento.theory.mixing.network import Examples
from pentimento.theory.mixing.settings import MixingSettings

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class DataSet(NamedTuple):
    """The training and test examples of one data set."""

    train: Examples
    test: Examples


def read_images(folder: PathLike | None, settings: MixingSettings) -> tuple[DataSet, DataSet]:
    """Read two binary tasks from a folder of IDX files: grey, resized, and with pixels from 0 to 1."""
    if folder is None and not FASHION_MNIST.is_dir():
        raise InputError(
            f"Fashion-MNIST is not in {FASHION_MNIST}. Install the Debian package dataset-fashion-mnist, "
            "or give a folder of IDX files as the data (--data)."
        )
    images = read_idx(FASHION_MNIST if folder is None else folder)

    def select_examples(pixels: np.ndarray, labels: np.ndarray, classes: Sequence[int], split: str) -> Examples:
        for label in classes:
            if label not in labels:
                raise InputError(f"No {split} image has class {label}. The classes are {np.unique(labels).tolist()}.")
        in_classes = np.isin(labels, classes)
        grey = pixels[in_classes].mean(axis=3, dtype=np.float32) / 255
        targets = (labels[in_classes] == classes[1]).astype(np.float32)
        return Examples(resize_images(grey, settings.image_size), targets)

    def select_data_set(classes: Sequence[int]) -> DataSet:
        return DataSet(
            train=select_examples(images.train_images, images.train_labels, classes, "training"),
            test=select_examples(images.test_images, images.test_labels, classes, "test"),
        )

    return select_data_set(settings.first_classes), select_data_set(settings.second_classes)


def resize_images(images: np.ndarray, size: int) -> np.ndarray:
    """Resize images (n, height, width) bilinearly to size × size, in an orthonormal basis of their span.

    Enlarged images fill no more dimensions than they had. SGD depends on the inputs only through their
    dot products, so it runs the same on these coordinates: 784 in place of 1,024 for Fashion-MNIST.
    """

    def compute_factor(length: int) -> Any:
        """Return R from the QR decomposition of the matrix that resizes one axis."""
        identity = Image.fromarray(np.eye(length, dtype=np.float32))
        resizing = np.asarray(identity.resize((length, size), Image.Resampling.BILINEAR))
        return np.linalg.qr(resizing, mode="r")

    n_images, height, width = images.shape
    return (compute_factor(height) @ images @ compute_factor(width).T).reshape(n_images, -1)


def read_arrays(data: Any) -> tuple[DataSet, DataSet]:
    """Check a pair of `(x_train, y_train, x_test, y_test)`, flatten inputs, and make two labels 0 and 1."""
    is_pair = isinstance(data, Sequence) and len(data) == 2
    if not is_pair or not all(isinstance(arrays, Sequence) and len(arrays) == 4 for arrays in data):
        raise InputError("data must be a folder, or two tuples (x_train, y_train, x_test, y_test).")
    first = _read_data_set("first", *data[0])
    second = _read_data_set("second", *data[1])
    sizes = [examples.x.shape[1] for examples in (*first, *second)]
    if len(set(sizes)) > 1:
        raise InputError(f"Inputs must all have one size, but x_train and x_test of the two sets have {sizes}.")
    return first, second


def _read_data_set(name: str, x_train: ArrayLike, y_train: ArrayLike, x_test: ArrayLike, y_test: ArrayLike) -> DataSet:
    labels = [np.ravel(y_train), np.ravel(y_test)]
    if any(y.dtype.kind == "f" and not np.isfinite(y).all() for y in labels):
        raise InputError(f"The targets of the {name} data set hold NaN or infinity.")
    values = np.unique(np.concatenate(labels))
    if len(values) == 2:
        labels = [y == values[1] for y in labels]
    elif values.dtype.kind != "f":
        raise InputError(f"The {name} data set has {len(values)} classes. Give two, or floats as regression targets.")

    def check_examples(split: str, inputs: ArrayLike, y: np.ndarray) -> Examples:
        where = f"x_{split} of the {name} data set"
        try:
            x = np.asarray(inputs, dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"{where} is not an array of numbers: {error}") from error
        if x.ndim < 2 or x.size == 0 or len(x) != len(y):
            raise InputError(f"{where} has shape {x.shape}, but needs one row for each of {len(y)} targets.")
        if not np.isfinite(x).all():
            raise InputError(f"{where} holds NaN or infinity.")
        return Examples(x.reshape(len(x), -1), y.astype(np.float32))

    return DataSet(check_examples("train", x_train, labels[0]), check_examples("test", x_test, labels[1]))


def have_classes(first: DataSet, second: DataSet) -> bool:
    """Tell whether both data sets' targets are classes."""
    return all(np.isin(examples.y, (0, 1)).all() for examples in (*first, *second))


def pair_examples(first: DataSet, second: DataSet, pairing: str) -> tuple[dict[str, np.ndarray], list[Notice]]:
    """Pair the two data sets' examples in a shuffled order that is the same for every seed.

    Returns:
        The arrays `x_train` and `x_test`, (2, pairs, d), and `y_train` and `y_test`, (2, pairs); and notices.
    """
    if pairing == "label" and not have_classes(first, second):
        raise InputError("Pairing by label needs two classes in each data set. Use pairing='random'.")
    arrays = {}
    notices = []
    for split, first_examples, second_examples in zip(("train", "test"), first, second, strict=True):
        if pairing == "label":
            first_rows, second_rows = _match_rows(first_examples.y, second_examples.y)
        else:
            first_rows, second_rows = _match_rows(np.zeros_like(first_examples.y), np.zeros_like(second_examples.y))
        if not len(first_rows):
            raise InputError(f"No two {split} examples have the same label. Use pairing='random'.")
        n_unpaired = len(first_examples.y) + len(second_examples.y) - 2 * len(first_rows)
        if n_unpaired:
            notices.append(notice(Code.UNPAIRED, count=n_unpaired, split=split))
        arrays[f"x_{split}"] = np.stack([first_examples.x[first_rows], second_examples.x[second_rows]])
        arrays[f"y_{split}"] = np.stack([first_examples.y[first_rows], second_examples.y[second_rows]])
    return arrays, notices


def _match_rows(first_groups: np.ndarray, second_groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match rows of two sets at random within each group, and leave out those that get no partner."""
    rng = np.random.default_rng(0)
    first_rows = rng.permutation(len(first_groups))
    shuffled_groups = first_groups[first_rows]
    second_rows = np.full(len(first_rows), -1)
    for group in np.unique(shuffled_groups):
        positions = np.flatnonzero(shuffled_groups == group)
        partners = rng.permutation(np.flatnonzero(second_groups == group))
        n_pairs = min(len(positions), len(partners))
        second_rows[positions[:n_pairs]] = partners[:n_pairs]
    has_partner = second_rows >= 0
    return first_rows[has_partner], second_rows[has_partner]
