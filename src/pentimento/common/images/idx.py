"""The IDX files of MNIST and its relatives."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from pentimento.common import InputError, PathLike
from pentimento.common.images.imageset import ImageSet

WHERE = (
    "Fashion-MNIST is Debian's package dataset-fashion-mnist, which installs to "
    "/usr/share/datasets/fashion-mnist, and is also at github.com/zalandoresearch/fashion-mnist."
)


def read_idx(folder: PathLike) -> ImageSet:
    """Read the four IDX files in `folder`, gzipped or not. Images are (n, height, width, 1)."""
    arrays = []
    for prefixes in (("train",), ("t10k", "test")):
        for content, axes in (("images", 3), ("labels", 1)):
            patterns = (f"*{prefix}-{content}?idx{axes}-ubyte*" for prefix in prefixes)
            found = [file for pattern in patterns for file in sorted(Path(folder).glob(pattern))]
            found = [file for file in found if file.is_file() and not file.name.startswith(".")]
            if not found:
                raise InputError(f"{folder} has no {prefixes[0]}-{content}-idx{axes}-ubyte file. {WHERE}")
            array = _read(found[0], axes)
            arrays.append(array[..., None] if content == "images" else array.astype(np.int64))
    return ImageSet(*arrays)


def _read(file: Path, axes: int) -> np.ndarray:
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{file} is truncated or damaged: {error}") from error
    header = 4 + 4 * axes
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) < header:
        raise InputError(f"{file} is not an IDX file of unsigned bytes with {axes} axes.")
    shape = np.frombuffer(content, ">u4", axes, 4).tolist()
    if len(content) - header != math.prod(shape):
        raise InputError(f"{file} is truncated or damaged: it holds {len(content) - header} bytes for shape {shape}.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy()
