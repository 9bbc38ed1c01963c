"""Writing files so that a kill leaves either the old content or the new."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pentimento.common.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block ends without an error."""
    target = Path(path)
    temporary = target.with_name(f".partial-{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"{target} could not be written: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_bytes_atomically(path: PathLike, content: bytes | memoryview) -> None:
    """Write a file that a library has made in memory.

    Left to write for themselves, HDF5 crashes on a full disk, and safetensors ignores the user's umask.
    """
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def check_writable(folder: PathLike) -> None:
    """Refuse, before any work is done, a folder that could not be made or written to. Nothing is left behind."""
    path = Path(folder).absolute()
    nearest_existing = next(filter(os.path.lexists, (path, *path.parents)))
    try:
        with tempfile.TemporaryFile(dir=nearest_existing, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        raise InputError(f"Nothing can be written in {folder}: {error.strerror}.") from error
