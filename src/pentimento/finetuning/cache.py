"""A folder of finished steps. It keeps large things out of memory, and lets a killed run go on where it was."""

import hashlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pentimento.common import InputError, atomic
from pentimento.common.destination import OccupiedError
from pentimento.common.version import __version__

Tensors: TypeAlias = dict[str, torch.Tensor]

FOLDER = ".pentimento-work"


@dataclass(frozen=True)
class DiskCache:
    """Tensors on disk, each set under a name. A set is there whole or not at all."""

    folder: Path

    @classmethod
    def temporary(cls, owner: object) -> "DiskCache":
        """In the system's temporary folder, until `owner` is gone."""
        folder = Path(tempfile.mkdtemp(prefix="pentimento-"))
        weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
        return cls(folder)

    def __truediv__(self, name: str) -> "DiskCache":
        return DiskCache(self.folder / name)

    def has(self, name: str) -> bool:
        return self._file(name).exists()

    def get(self, name: str) -> Tensors:
        return load_file(self._file(name))

    def put(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        try:
            with atomic(self._file(name)) as temporary:
                save_file({key: each.detach().cpu().contiguous() for key, each in tensors.items()}, temporary)
        except SafetensorError as error:
            raise OSError(f"Unfinished work could not be kept in {self.folder}: {error}") from error

    def get_or_compute(self, name: str, compute: Callable[[], Mapping[str, torch.Tensor]]) -> Tensors:
        """What `compute` gave, now or in an earlier run. It is on the CPU."""
        if not self.has(name):
            self.put(name, compute())
        return self.get(name)

    def get_or_compute_json(self, name: str, compute: Callable[[], object]) -> Any:
        """The same for whatever JSON can hold."""
        found = self.get_or_compute(
            name, lambda: {"json": torch.tensor(bytearray(json.dumps(compute()).encode())).byte()}
        )
        return json.loads(found["json"].numpy().tobytes())

    def discard(self, name: str) -> None:
        """Remove the folder `self / name`, if it is there."""
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


@contextmanager
def open_cache(
    out: Path | None, files: Iterable[Path], settings: Mapping[str, object], sample: object
) -> Iterator[DiskCache]:
    """The work inside `out` that belongs to these very files, settings and sample. It goes once the block succeeds.

    Without `out` it is in the system's temporary folder, and nothing is kept.
    """
    if out is None:
        with tempfile.TemporaryDirectory(prefix="pentimento-") as folder:
            yield DiskCache(Path(folder))
        return
    seen = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    fingerprint = _digest([__version__, seen, settings, sample])
    root = out / FOLDER
    root.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(root / "lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another run is at work in {out}. Wait for it, or choose another folder.") from error
    with held:
        for other in root.iterdir():
            if other.is_dir() and other.name != fingerprint:
                shutil.rmtree(other)
        try:
            yield DiskCache(root / fingerprint)
        except OccupiedError:  # The work is good, once the user has made room for the result.
            raise
        except InputError:  # The same inputs would fail again, so there is nothing to resume.
            shutil.rmtree(root, ignore_errors=True)
            raise
    shutil.rmtree(root, ignore_errors=True)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
