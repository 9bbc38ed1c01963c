import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pentimento import InputError
from pentimento.common.images.imageset import ImageSet
from pentimento.common.images.loading import read_images, read_protocol_data
from pentimento.common.images.splits import split_tasks

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(10) // 5


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    return file.getvalue()


def parquet(folder):
    (folder / "plain_text").mkdir(parents=True)
    table = pa.table({"img": [{"bytes": png(image), "path": ""} for image in IMAGES], "fine_label": LABELS})
    for name, part in {
        "train-00000-of-00002": table[:4],
        "train-00001-of-00002": table[4:],
        "test": table,
    }.items():
        pq.write_table(part, folder / "plain_text" / f"{name}.parquet")


def folders(folder):
    for split in ("train", "val"):
        for number, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
            (folder / split / "ab"[label]).mkdir(parents=True, exist_ok=True)
            (folder / split / "ab"[label] / f"{number}.PNG").write_bytes(png(image))
    (folder / "train/a/._0.PNG").write_bytes(b"left by macOS")


def cifar100(folder):
    records = np.column_stack([LABELS + 7, LABELS, IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)]).astype(np.uint8)
    for name in ("train.bin", "test.bin"):
        records.tofile(folder / name)


def cifar10(folder):
    records = np.column_stack([LABELS, IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)]).astype(np.uint8)
    records.tofile(folder / "test_batch.bin")
    for number, part in enumerate(np.split(records, 5), 1):
        part.tofile(folder / f"data_batch_{number}.bin")


def idx(folder):
    for prefix in ("train", "t10k"):
        images = np.array([0x803, 10, 32, 32], ">u4").tobytes() + IMAGES[..., 0].tobytes()
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{prefix}-labels.idx1-ubyte").write_bytes(
            np.array([0x801, 10], ">u4").tobytes() + bytes(LABELS.tolist())
        )


@pytest.mark.parametrize("write", [parquet, folders, cifar100, cifar10, idx])
def test_every_layout_gives_the_same_images_and_notices_truncation(tmp_path, write):
    write(tmp_path)
    found = read_images(tmp_path)
    for images, labels in ((found.train_images, found.train_labels), (found.test_images, found.test_labels)):
        np.testing.assert_array_equal(images, IMAGES[..., [0, 0, 0]] if write is idx else IMAGES)
        np.testing.assert_array_equal(labels, LABELS)
    largest = max((file for file in tmp_path.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(InputError, match=f"{largest.name}.*truncated"):
        read_images(tmp_path)


def test_missing_data_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match=r"cs\.toronto\.edu"):
        read_protocol_data(tmp_path, None, pretrain=True)
    parquet(tmp_path / "CIFAR-100")
    with pytest.raises(InputError, match="no cifar10 folder"):
        read_protocol_data(tmp_path, None, pretrain=True)
    next(tmp_path.rglob("train-00001*")).unlink()
    with pytest.raises(InputError, match="one of 2 shards"):
        read_protocol_data(tmp_path, None, pretrain=False)


def test_tasks_partition_the_classes_and_validation_never_reads_test_images():
    numbers = np.arange(120)
    whole = ImageSet(numbers, numbers % 6, numbers + 1000, numbers % 6)
    tasks = split_tasks(whole, tasks=3, seed=1, validation=True)
    used = np.concatenate([part for task in tasks for part in (task.train_images, task.test_images)])
    np.testing.assert_array_equal(np.sort(used), numbers)
    for task in tasks:
        np.testing.assert_array_equal(np.unique(task.test_images % 6, return_inverse=True)[1], task.test_labels)
    with pytest.raises(InputError, match="need 8 classes"):
        split_tasks(whole, tasks=4, seed=0)
