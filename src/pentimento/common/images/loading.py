"""Finding and reading image sets in the layouts that people have them in."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from pentimento.common import InputError
from pentimento.common.images.idx import read_idx
from pentimento.common.images.imageset import IMAGE_SIZE, ImageSet, decode_image, to_network_input

CIFAR_SOURCES = (
    "CIFAR-10 and CIFAR-100 are at www.cs.toronto.edu/~kriz/cifar.html (unpack the binary version), "
    "and as Parquet at huggingface.co/datasets/uoft-cs/cifar10 and huggingface.co/datasets/uoft-cs/cifar100."
)
_TEST_NAMES = ("test", "validation", "val")  # What the test split may be called, in order of preference.
_IMAGE_COLUMNS = ("img", "image")
_LABEL_COLUMNS = ("fine_label", "label", "labels")
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


class _Split(NamedTuple):
    """Decoded images, and their labels as the files give them."""

    images: list[np.ndarray]
    labels: list[Any]


def read_protocol_data(root: Path, pretrain_folder: Path | None, *, pretrain: bool) -> tuple[ImageSet, ImageSet | None]:
    """Read the images to cut tasks from and, if asked, those to pretrain on."""
    tasks_folder, cifar10 = find_cifar(root)
    pretrain_folder = pretrain_folder or cifar10
    images = read_images(tasks_folder)
    if not pretrain:
        return images, None
    if pretrain_folder is None:
        raise InputError(
            f"{root} has no cifar10 folder to pretrain on. Give --pretrain-data, or --pretrain-epochs 0. "
            f"{CIFAR_SOURCES}"
        )
    return images, read_images(pretrain_folder)


def find_cifar(root: Path) -> tuple[Path, Path | None]:
    """Find the folders of the task data and the pretraining data.

    These are the CIFAR-100 and CIFAR-10 folders inside `root`, or else `root` itself and none.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. {CIFAR_SOURCES}")
    cifar100_folders = []
    cifar10_folders = []
    for child in sorted(root.iterdir()):
        name = child.name.lower().replace("-", "").replace("_", "")
        if child.is_dir() and name.startswith("cifar100"):
            cifar100_folders.append(child)
        elif child.is_dir() and name.startswith("cifar10"):
            cifar10_folders.append(child)
    for folders in (cifar100_folders, cifar10_folders):
        if len(folders) > 1:
            raise InputError(f"{folders[0]} and {folders[1]} both match. Give the folder of each data set separately.")
    if not cifar100_folders:
        return root, None
    return cifar100_folders[0], cifar10_folders[0] if cifar10_folders else None


def read_images(folder: Path) -> ImageSet:
    """Read Parquet, CIFAR's binary release, IDX or image folders. Images come back as (n, 32, 32, 3)."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. {CIFAR_SOURCES}")
    if any(folder.rglob("*.parquet")):
        return _read_parquet(folder)
    if (folder / "train.bin").exists():
        return ImageSet(*_read_cifar_binary([folder / "train.bin"], 2), *_read_cifar_binary([folder / "test.bin"], 2))
    if (folder / "data_batch_1.bin").exists():
        batches = [folder / f"data_batch_{number}.bin" for number in range(1, 6)]
        return ImageSet(*_read_cifar_binary(batches, 1), *_read_cifar_binary([folder / "test_batch.bin"], 1))
    if any(folder.glob("*idx3-ubyte*")):
        grey = read_idx(folder)
        return ImageSet(
            _convert_grey(grey.train_images), grey.train_labels, _convert_grey(grey.test_images), grey.test_labels
        )
    if (folder / "train").is_dir():
        return _read_folders(folder)
    if (folder / "data_batch_1").exists() or (folder / "meta").exists():
        raise InputError(f"{folder} holds CIFAR's Python version, whose pickles are unsafe to open. {CIFAR_SOURCES}")
    raise InputError(
        f"{folder} holds no Parquet, CIFAR binary or IDX files, and no train/<class>/ folders. {CIFAR_SOURCES}"
    )


def _convert_grey(images: np.ndarray) -> np.ndarray:
    return np.stack([to_network_input(Image.fromarray(image[..., 0])) for image in images])


def _read_cifar_binary(files: list[Path], label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Read records of one or two labels, of which the last is used, and then the pixels by channel."""
    length = label_bytes + 3 * IMAGE_SIZE * IMAGE_SIZE
    for file in files:
        if file.stat().st_size % length:
            raise InputError(f"{file} is truncated: its size is not a multiple of {length} bytes.")
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, length)
    images = records[:, label_bytes:].reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), records[:, label_bytes - 1].astype(np.int64)


def _build_image_set(train: _Split, test: _Split, source: Path) -> ImageSet:
    """Make an image set, with the labels numbered in sorted order."""
    if not train.images or not test.images:
        raise InputError(f"{source} has {len(train.images)} training images and {len(test.images)} test images.")
    class_numbers = {label: number for number, label in enumerate(sorted(set(train.labels)))}
    unseen_labels = set(test.labels) - set(class_numbers)
    if unseen_labels:
        raise InputError(f"{source}: the test split has class {min(unseen_labels)!r}, which no training image has.")
    return ImageSet(
        train_images=np.stack(train.images),
        train_labels=np.array([class_numbers[label] for label in train.labels]),
        test_images=np.stack(test.images),
        test_labels=np.array([class_numbers[label] for label in test.labels]),
    )


def _read_parquet(folder: Path) -> ImageSet:
    train_files = _find_parquet_files(folder, ("train",))
    test_files = _find_parquet_files(folder, _TEST_NAMES)
    return _build_image_set(_read_parquet_split(train_files), _read_parquet_split(test_files), folder)


def _find_parquet_files(folder: Path, split_names: tuple[str, ...]) -> list[Path]:
    """Find the files of a split, under the first of its names that has any, and check that they are one whole set."""
    for name in split_names:
        files = sorted({*folder.rglob(f"{name}*.parquet"), *folder.rglob(f"{name}/*.parquet")})
        if not files:
            continue
        if len({file.parent for file in files}) > 1:
            raise InputError(f"{folder} holds more than one Parquet data set. Name the folder of one.")
        n_shards = files[0].stem.partition("-of-")[2].split("-")[0]  # As in train-00000-of-00004.
        if n_shards.isdigit() and int(n_shards) != len(files):
            raise InputError(f"{files[0]} is one of {int(n_shards)} shards, but {len(files)} are there.")
        return files
    return []


def _read_parquet_split(files: list[Path]) -> _Split:
    split = _Split([], [])
    for file in files:
        try:
            table = pq.read_table(file)
        except (pa.ArrowInvalid, OSError) as error:
            raise InputError(f"{file} is truncated or not Parquet: {error}") from error
        image_column = next((name for name in _IMAGE_COLUMNS if name in table.column_names), None)
        label_column = next((name for name in _LABEL_COLUMNS if name in table.column_names), None)
        if image_column is None or label_column is None or not pa.types.is_struct(table[image_column].type):
            raise InputError(f"{file} needs an 'img' or 'image' struct and a label; it has {table.column_names}.")
        if table[label_column].null_count:
            raise InputError(f"{file}: column '{label_column}' has empty cells.")
        for row, cell in enumerate(table[image_column].to_pylist()):
            encoded = (cell or {}).get("bytes") or b""
            split.images.append(decode_image(io.BytesIO(encoded), f"{file}, row {row},"))
        split.labels.extend(table[label_column].to_pylist())
    return split


def _read_folders(folder: Path) -> ImageSet:
    test_folder = next((folder / name for name in _TEST_NAMES if (folder / name).is_dir()), None)
    if test_folder is None:
        raise InputError(f"{folder} has a train/ folder but no test/ or val/ folder.")
    return _build_image_set(_read_class_folders(folder / "train"), _read_class_folders(test_folder), folder)


def _read_class_folders(folder: Path) -> _Split:
    """Read every image below `folder/<class>/`, leaving out hidden files and folders."""
    split = _Split([], [])
    for file in sorted(folder.glob("*/**/*")):
        parts = file.relative_to(folder).parts
        if file.suffix.lower() in _IMAGE_SUFFIXES and not any(part.startswith(".") for part in parts):
            split.images.append(decode_image(file, str(file)))
            split.labels.append(parts[0])
    return split
