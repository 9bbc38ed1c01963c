"""Finding and reading image sets in the layouts that people have them in."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from pentimento.common import InputError
from pentimento.common.images.idx import read_idx
from pentimento.common.images.imageset import SIDE, ImageSet, as_network_input, decode

WHERE = (
    "CIFAR-10 and CIFAR-100 are at www.cs.toronto.edu/~kriz/cifar.html (unpack the binary version), "
    "and as Parquet at huggingface.co/datasets/uoft-cs/cifar10 and huggingface.co/datasets/uoft-cs/cifar100."
)
_TEST_NAMES = ("test", "validation", "val")
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


def read_protocol_data(root: Path, pretrain_folder: Path | None, *, pretrain: bool) -> tuple[ImageSet, ImageSet | None]:
    """The images to cut tasks from and, if asked, those to pretrain on."""
    tasks_folder, cifar10 = find_cifar(root)
    pretrain_folder = pretrain_folder or cifar10
    images = read_images(tasks_folder)
    if not pretrain:
        return images, None
    if pretrain_folder is None:
        raise InputError(
            f"{root} has no cifar10 folder to pretrain on. Give --pretrain-data, or --pretrain-epochs 0. {WHERE}"
        )
    return images, read_images(pretrain_folder)


def find_cifar(root: Path) -> tuple[Path, Path | None]:
    """The folders of the task data and the pretraining data.

    These are the CIFAR-100 and CIFAR-10 folders inside `root`, or else `root` itself and none.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. {WHERE}")
    names = {child: child.name.lower().replace("-", "").replace("_", "") for child in sorted(root.iterdir())}
    hundred = [child for child, name in names.items() if child.is_dir() and name.startswith("cifar100")]
    ten = [child for child, name in names.items() if child.is_dir() and name.startswith("cifar10")]
    ten = [child for child in ten if child not in hundred]
    for found in (hundred, ten):
        if len(found) > 1:
            raise InputError(f"{found[0]} and {found[1]} could both be meant. Name each data set's own folder.")
    return (hundred[0], ten[0] if ten else None) if hundred else (root, None)


def read_images(folder: Path) -> ImageSet:
    """Read Parquet, CIFAR's binary release, IDX or image folders. Images come back as (n, 32, 32, 3)."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. {WHERE}")
    if any(folder.rglob("*.parquet")):
        return _read_parquet(folder)
    if (folder / "train.bin").exists():
        return ImageSet(*_cifar_records([folder / "train.bin"], 2), *_cifar_records([folder / "test.bin"], 2))
    if (folder / "data_batch_1.bin").exists():
        batches = [folder / f"data_batch_{number}.bin" for number in range(1, 6)]
        return ImageSet(*_cifar_records(batches, 1), *_cifar_records([folder / "test_batch.bin"], 1))
    if any(folder.glob("*idx3-ubyte*")):
        grey = read_idx(folder)
        train, test = (
            np.stack([as_network_input(Image.fromarray(image[..., 0])) for image in images])
            for images in (grey.train_images, grey.test_images)
        )
        return ImageSet(train, grey.train_labels, test, grey.test_labels)
    if (folder / "train").is_dir():
        return _read_folders(folder)
    if (folder / "data_batch_1").exists() or (folder / "meta").exists():
        raise InputError(f"{folder} holds CIFAR's Python version, whose pickles are never opened. {WHERE}")
    raise InputError(f"{folder} holds no Parquet, CIFAR binary or IDX files, and no train/<class>/ folders. {WHERE}")


def _cifar_records(files: list[Path], label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    length = label_bytes + 3 * SIDE * SIDE
    for file in files:
        if file.stat().st_size % length:
            raise InputError(f"{file} is truncated: its size is not a multiple of {length} bytes.")
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, length)
    images = records[:, label_bytes:].reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), records[:, label_bytes - 1].astype(np.int64)


def _numbered(train: tuple[list, list], test: tuple[list, list], source: Path) -> ImageSet:
    """An image set from (images, labels) lists, with the labels numbered in sorted order."""
    if not train[0] or not test[0]:
        raise InputError(f"{source} has {len(train[0])} training images and {len(test[0])} test images.")
    numbers = {label: number for number, label in enumerate(sorted(set(train[1])))}
    if unseen := set(test[1]) - set(numbers):
        raise InputError(f"{source}: the test split has class {min(unseen)!r}, which no training image has.")
    train_labels, test_labels = (np.array([numbers[label] for label in split[1]]) for split in (train, test))
    return ImageSet(np.stack(train[0]), train_labels, np.stack(test[0]), test_labels)


def _read_parquet(folder: Path) -> ImageSet:
    def files_of(split: str) -> list[Path]:
        return sorted({*folder.rglob(f"{split}*.parquet"), *folder.rglob(f"{split}/*.parquet")})

    def read(files: list[Path]) -> tuple[list, list]:
        images, labels = [], []
        for file in files:
            try:
                table = pq.read_table(file)
            except (pa.ArrowInvalid, OSError) as error:
                raise InputError(f"{file} is truncated or not Parquet: {error}") from error
            image = next((name for name in ("img", "image") if name in table.column_names), None)
            label = next((name for name in ("fine_label", "label", "labels") if name in table.column_names), None)
            if image is None or label is None or not pa.types.is_struct(table[image].type):
                raise InputError(f"{file} needs an 'img' or 'image' struct and a label; it has {table.column_names}.")
            if table[label].null_count:
                raise InputError(f"{file}: column '{label}' has empty cells.")
            for row, cell in enumerate(table[image].to_pylist()):
                images.append(decode(io.BytesIO((cell or {}).get("bytes")), f"{file}, row {row},"))  # type: ignore[arg-type]
            labels += table[label].to_pylist()
        return images, labels

    test_files = next(filter(None, map(files_of, _TEST_NAMES)), [])
    for files in (files_of("train"), test_files):
        if len({file.parent for file in files}) > 1:
            raise InputError(f"{folder} holds more than one Parquet data set. Name the folder of one.")
        shards = files[0].stem.partition("-of-")[2].split("-")[0] if files else ""
        if shards.isdigit() and int(shards) != len(files):
            raise InputError(f"{files[0]} is one of {int(shards)} shards, but {len(files)} are there.")
    return _numbered(read(files_of("train")), read(test_files), folder)


def _read_folders(folder: Path) -> ImageSet:
    def read(split: Path) -> tuple[list, list]:
        files = [file.relative_to(split) for file in sorted(split.glob("*/**/*"))]
        files = [file for file in files if file.suffix.lower() in _IMAGE_SUFFIXES]
        files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
        return [decode(split / file, str(split / file)) for file in files], [file.parts[0] for file in files]

    test = next((folder / name for name in _TEST_NAMES if (folder / name).is_dir()), None)
    if test is None:
        raise InputError(f"{folder} has a train/ folder but no test/ or val/ folder.")
    return _numbered(read(folder / "train"), read(test), folder)
