"""The feature store: a folder of `.npy` files and a manifest that says which of them count.

An array is written under a fresh name and becomes part of the store only when `commit` replaces the
manifest, which is one atomic step. A kill at any moment therefore leaves the last committed state whole.
"""

import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike, atomic
from pentimento.core.results import check_version

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Store:
    """Arrays by layer and key, with the keys of the `.npz` format, and a JSON `notes` dictionary."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.rollback()

    @classmethod
    def create(cls, path: PathLike, layers: list[str], notes: dict[str, Any]) -> "Store":
        """Start an empty store."""
        _write_manifest(Path(path), {layer: {} for layer in layers}, notes)
        return cls(path)

    def rollback(self) -> None:
        """Forget whatever was put since the last commit."""
        file = self.path / MANIFEST
        if not file.is_file():
            raise InputError(f"{self.path} is not a recorded run: it has no {MANIFEST}.")
        try:
            manifest = json.loads(file.read_bytes())
            check_version(self.path, manifest["format_version"], FORMAT_VERSION)
            self.files: dict[str, dict[str, str]] = manifest["layers"]
            self.notes: dict[str, Any] = manifest["notes"]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged: {error!r}") from error

    def put(self, layer: str, key: str, array: np.ndarray) -> None:
        """Write an array. Readers see it after the next `commit`."""
        name = f"{uuid.uuid4().hex}.npy"
        with atomic(self.path / "arrays" / name) as temporary:
            np.save(temporary, array, allow_pickle=False)
        self.files[layer][key] = name

    def commit(self) -> None:
        """Publish everything put so far, and the notes."""
        _write_manifest(self.path, self.files, self.notes)

    def layer(self, layer: str) -> Mapping[str, np.ndarray]:
        """One layer's arrays, each memory-mapped when it is asked for."""
        return _Mapped(self.path / "arrays", self.files[layer])


def _write_manifest(path: Path, files: dict[str, dict[str, str]], notes: dict[str, Any]) -> None:
    with atomic(path / MANIFEST) as temporary:
        temporary.write_text(
            json.dumps({"format_version": FORMAT_VERSION, "notes": notes, "layers": files}, indent=1, default=str)
        )


class _Mapped(Mapping[str, np.ndarray]):
    def __init__(self, folder: Path, files: dict[str, str]) -> None:
        self._folder, self._files = folder, files

    def __getitem__(self, key: str) -> np.ndarray:
        return np.load(self._folder / Path(self._files[key]).name, mmap_mode="r", allow_pickle=False)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
