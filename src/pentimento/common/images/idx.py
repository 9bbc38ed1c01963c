"""The IDX files of MNIST and its relatives."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from pentimento.common import InputError, PathLike
from pentimento.common.images.imageset import ImageSet

FASHION_MNIST_SOURCES = (
    "Fashion-MNIST is Debian's package dataset-fashion-mnist, which installs to "
    "/usr/share/datasets/fashion-mnist, and is also at github.com/zalandoresearch/fashion-mnist."
)


def read_idx(folder: PathLike) -> ImageSet:
    """Read the four IDX files in `folder`, gzipped or not. Images are (n, height, width, 1)."""
    return ImageSet(*_read_split(folder, ("train",)), *_read_split(folder, ("t10k", "test")))


def _read_split(folder: PathLike, prefixes: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    images = _read_array(_find_file(folder, prefixes, "images", n_axes=3), n_axes=3)
    labels = _read_array(_find_file(folder, prefixes, "labels", n_axes=1), n_axes=1)
    return images[..., None], labels.astype(np.int64)


def _find_file(folder: PathLike, prefixes: tuple[str, ...], content: str, n_axes: int) -> Path:
    for prefix in prefixes:
        for file in sorted(Path(folder).glob(f"*{prefix}-{content}?idx{n_axes}-ubyte*")):
            if file.is_file() and not file.name.startswith("."):
                return file
    raise InputError(f"{folder} has no {prefixes[0]}-{content}-idx{n_axes}-ubyte file. {FASHION_MNIST_SOURCES}")


def _read_array(file: Path, n_axes: int) -> np.ndarray:
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{file} is truncated or damaged: {error}") from error
    # The header is two zeros, 8 for unsigned bytes, the number of axes, and then four bytes for each axis's size.
    header_size = 4 + 4 * n_axes
    if content[:4] != bytes([0, 0, 8, n_axes]) or len(content) < header_size:
        raise InputError(f"{file} is not an IDX file of unsigned bytes with {n_axes} axes.")
    shape = np.frombuffer(content, ">u4", count=n_axes, offset=4).tolist()
    data_size = len(content) - header_size
    if data_size != math.prod(shape):
        raise InputError(f"{file} is truncated or damaged: it holds {data_size} bytes for shape {shape}.")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape).copy()
