"""The feature store: a folder of `.npy` files and a manifest that says which of them count.

An array is written under a fresh name and becomes part of the store only when the manifest is replaced, which
is one atomic step. A kill at any moment therefore leaves the last committed state whole.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pentimento.common import InputError, PathLike, atomic_write, write_bytes_atomically
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.manifest import Manifest

_MANIFEST = "manifest.json"


class Store:
    """A run's folder, as its `manifest` last had it."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        if not self.exists(path):
            runs = sorted(manifest.parent for manifest in self.path.glob(f"*/{_MANIFEST}"))
            if runs:
                raise InputError(
                    f"{self.path} is not a recorded run, but a folder of runs. Give a run, such as {runs[0]}. To "
                    f"diagnose them all as repetitions, give {self.path / '*'}."
                )
            raise InputError(f"{self.path} is not a recorded run: it has no {_MANIFEST}.")
        self._file = self.path / _MANIFEST
        self._committed = self._file.read_bytes()
        self.manifest = Manifest.decode(self._committed, self._file)

    @staticmethod
    def exists(path: PathLike) -> bool:
        """Tell whether `path` holds a store."""
        return Path(path, _MANIFEST).is_file()

    @classmethod
    def create(cls, path: PathLike, manifest: Manifest) -> "Store":
        """Start a store."""
        write_bytes_atomically(Path(path, _MANIFEST), manifest.encode())
        return cls(path)

    @property
    def layers(self) -> list[str]:
        """The names of the recorded layers."""
        return list(self.manifest.files)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Publish all that the block puts or changes in the manifest; or none of it, if the block raises."""
        if not self.exists(self.path) or self._file.read_bytes() != self._committed:
            raise InputError(
                f"{self.path} has been changed by another recorder since this one opened it. "
                "Use that one, or make a new one with resume=True."
            )
        try:
            yield
            content = self.manifest.encode()
            if content != self._committed:
                write_bytes_atomically(self._file, content)
                self._committed = content
        except BaseException:
            self._committed = self._file.read_bytes()
            self.manifest = Manifest.decode(self._committed, self._file)
            raise

    def put(self, layer: str, key: Key, array: ArrayLike) -> None:
        """Write an array, inside a transaction."""
        name = f"{uuid.uuid4().hex}.npy"
        with atomic_write(self.path / "arrays" / name) as temporary:
            np.save(temporary, array, allow_pickle=False)
        self.manifest.files[layer][key] = name

    def layer(self, layer: str, source: str | None = None) -> Arrays:
        """Return one layer's arrays, each memory-mapped when it is asked for. Errors call the run `source`."""
        files = self.manifest.files[layer]
        return Arrays(source or str(self.path), files, lambda key: self._memory_map(files[key]))

    def _memory_map(self, name: str) -> np.ndarray:
        return np.load(self.path / "arrays" / Path(name).name, mmap_mode="r", allow_pickle=False)
