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


class Source(NamedTuple):
    """One data set."""

    train: Examples
    test: Examples


def read_images(folder: PathLike | None, settings: MixingSettings) -> tuple[Source, Source]:
    """Two binary tasks from a folder of IDX files: grey, resized, and with pixels from 0 to 1."""
    if folder is None and not FASHION_MNIST.is_dir():
        raise InputError(
            f"Fashion-MNIST is not in {FASHION_MNIST}. Install the Debian package dataset-fashion-mnist, "
            "or give a folder of IDX files as the data (--data)."
        )
    images = read_idx(FASHION_MNIST if folder is None else folder)

    def examples(pixels: np.ndarray, labels: np.ndarray, classes: Sequence[int], split: str) -> Examples:
        for label in classes:
            if label not in labels:
                raise InputError(f"No {split} image has class {label}. There are {np.unique(labels).tolist()}.")
        chosen = np.isin(labels, classes)
        grey = pixels[chosen].mean(axis=3, dtype=np.float32) / 255
        return Examples(resized(grey, settings.image_size), (labels[chosen] == classes[1]).astype(np.float32))

    first, second = (
        Source(
            examples(images.train_images, images.train_labels, classes, "training"),
            examples(images.test_images, images.test_labels, classes, "test"),
        )
        for classes in (settings.first_classes, settings.second_classes)
    )
    return first, second


def resized(images: np.ndarray, size: int) -> np.ndarray:
    """Images (n, height, width) resized bilinearly to size × size, in an orthonormal basis of their span.

    Enlarged images fill no more dimensions than they had. SGD depends on the inputs only through their
    dot products, so it runs the same on these coordinates: 784 in place of 1,024 for Fashion-MNIST.
    """

    def factor(length: int) -> Any:
        identity = Image.fromarray(np.eye(length, dtype=np.float32))
        return np.linalg.qr(np.asarray(identity.resize((length, size), Image.Resampling.BILINEAR)), mode="r")

    return (factor(images.shape[1]) @ images @ factor(images.shape[2]).T).reshape(len(images), -1)


def from_arrays(data: object) -> tuple[Source, Source]:
    """Check a pair of `(x_train, y_train, x_test, y_test)`, flatten inputs, and make two labels 0 and 1."""
    if not (isinstance(data, Sequence) and len(data) == 2) or any(
        not isinstance(arrays, Sequence) or len(arrays) != 4 for arrays in data
    ):
        raise InputError("data must be a folder, or two tuples (x_train, y_train, x_test, y_test).")
    first, second = _source("first", *data[0]), _source("second", *data[1])
    sizes = [examples.x.shape[1] for examples in (*first, *second)]
    if len(set(sizes)) > 1:
        raise InputError(f"Inputs must all have one size, but x_train and x_test of the two sets have {sizes}.")
    return first, second


def _source(name: str, x_train: ArrayLike, y_train: ArrayLike, x_test: ArrayLike, y_test: ArrayLike) -> Source:
    labels = [np.ravel(y_train), np.ravel(y_test)]
    if any(y.dtype.kind == "f" and not np.isfinite(y).all() for y in labels):
        raise InputError(f"The targets of the {name} data set hold NaN or infinity.")
    values = np.unique(np.concatenate(labels))
    if len(values) == 2:
        labels = [y == values[1] for y in labels]
    elif values.dtype.kind != "f":
        raise InputError(f"The {name} data set has {len(values)} classes. Give two, or floats as regression targets.")

    def examples(split: str, inputs: ArrayLike, y: np.ndarray) -> Examples:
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

    return Source(examples("train", x_train, labels[0]), examples("test", x_test, labels[1]))


def paired(first: Source, second: Source, pairing: str) -> tuple[dict[str, np.ndarray], list[Notice]]:
    """Shuffled pairs, the same for every seed, and notices.

    The arrays are `x_train` and `x_test`, (2, pairs, d), and `y_train` and `y_test`, (2, pairs).
    """
    if pairing == "label" and not all(np.isin(part.y, (0, 1)).all() for part in (*first, *second)):
        raise InputError("Pairing by label needs two classes in each data set. Use pairing='random'.")
    arrays, notices = {}, []
    for split, one, two in zip(("train", "test"), first, second, strict=True):
        rng = np.random.default_rng(0)
        rows, partners = rng.permutation(len(one.y)), np.full(len(one.y), -1)
        groups = (one.y[rows], two.y) if pairing == "label" else (np.zeros_like(one.y), np.zeros_like(two.y))
        for group in np.unique(groups[0]):
            places = np.flatnonzero(groups[0] == group)
            others = rng.permutation(np.flatnonzero(groups[1] == group))
            partners[places[: len(others)]] = others[: len(places)]
        rows, partners = rows[partners >= 0], partners[partners >= 0]
        if not len(rows):
            raise InputError(f"No two {split} examples have the same label. Use pairing='random'.")
        if unpaired := len(one.y) + len(two.y) - 2 * len(rows):
            notices.append(notice(Code.UNPAIRED, count=unpaired, split=split))
        arrays[f"x_{split}"] = np.stack([one.x[rows], two.x[partners]])
        arrays[f"y_{split}"] = np.stack([one.y[rows], two.y[partners]])
    return arrays, notices
