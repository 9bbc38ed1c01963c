"""An on-disk cache of intermediate results. It keeps large tensors out of memory, and lets a killed run resume."""

import hashlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pentimento.common import InputError, atomic_write
from pentimento.common.output_folder import OccupiedError
from pentimento.common.version import __version__
from pentimento.finetuning.processes import get_processes

Tensors: TypeAlias = dict[str, torch.Tensor]

# The cache lives inside the output folder, so that running the same command again finds it.
CACHE_FOLDER_NAME = ".pentimento-work"


@dataclass(frozen=True)
class DiskCache:
    """A folder of named entries, each of which is a dictionary of tensors in one safetensors file.

    Entries are written atomically, so a killed run never leaves a partial one. `cache / "name"` is the cache in a
    subfolder. Processes that share a repair have one cache. All of them call `put` and `discard`, and one acts.
    """

    folder: Path

    @classmethod
    def temporary(cls, owner: object) -> "DiskCache":
        """Create a cache in the system's temporary folder, which is deleted when `owner` is garbage collected."""
        folder = Path(tempfile.mkdtemp(prefix="pentimento-"))
        weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
        return cls(folder)

    def __truediv__(self, name: str) -> "DiskCache":
        return DiskCache(self.folder / name)

    def has(self, name: str) -> bool:
        """Return whether the entry exists."""
        return self._entry_path(name).exists()

    def get(self, name: str) -> Tensors:
        """Load an entry onto the CPU."""
        return load_file(self._entry_path(name))

    def put(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Write an entry, replacing any that has the same name."""

        def write() -> None:
            cpu_tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
            try:
                with atomic_write(self._entry_path(name)) as temporary_path:
                    save_file(cpu_tensors, temporary_path)
            except SafetensorError as error:
                raise OSError(f"Unfinished work could not be kept in {self.folder}: {error}") from error

        _change_files(write)

    def get_or_compute(self, name: str, compute: Callable[[], Mapping[str, torch.Tensor]]) -> Tensors:
        """Load an entry onto the CPU, first calling `compute` to create it if it does not exist."""
        if not self.has(name):
            self.put(name, compute())
        return self.get(name)

    def get_or_compute_json(self, name: str, compute: Callable[[], object]) -> Any:
        """Load a JSON-serialisable value, first calling `compute` to create it if it does not exist."""

        def compute_as_bytes() -> Tensors:
            encoded = json.dumps(compute()).encode()
            return {"json": torch.tensor(bytearray(encoded), dtype=torch.uint8)}

        entry = self.get_or_compute(name, compute_as_bytes)
        return json.loads(entry["json"].numpy().tobytes())

    def discard(self, name: str) -> None:
        """Delete the subfolder `self / name`, if it exists."""
        _change_files(lambda: shutil.rmtree(self.folder / name, ignore_errors=True))

    def _entry_path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _change_files(change: Callable[[], None]) -> None:
    """Have the main process change the cache while the others wait, so that all of them see the same entries."""
    processes = get_processes()
    processes.wait()
    if processes.is_main:
        change()
    processes.wait()


@contextmanager
def open_cache(
    out: Path | None, files: Iterable[Path], settings: Mapping[str, object], sample: object
) -> Iterator[DiskCache]:
    """Open the cache of a run, resuming an interrupted run only if that had exactly the same inputs.

    The cache is deleted once the `with` block succeeds.

    Args:
        out: The output folder, which holds the cache. If None, a temporary folder is used and nothing can be resumed.
        files: The input files, whose paths, sizes and modification times identify the run.
        settings: The run's settings, which must be JSON-serialisable.
        sample: A JSON-serialisable value that identifies the rows that were sampled from the data.
    """
    with ExitStack() as stack:
        yield get_processes().run_on_main(lambda: stack.enter_context(_own_cache(out, files, settings, sample)))


@contextmanager
def _own_cache(
    out: Path | None, files: Iterable[Path], settings: Mapping[str, object], sample: object
) -> Iterator[DiskCache]:
    """Open the cache as `open_cache` describes, in the one process that writes it."""
    if out is None:
        with tempfile.TemporaryDirectory(prefix="pentimento-") as folder:
            yield DiskCache(Path(folder))
        return

    fingerprint = _compute_fingerprint(files, settings, sample)
    root = out / CACHE_FOLDER_NAME
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / "lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another run is at work in {out}. Wait for it, or choose another folder.") from error

    with lock:
        for path in root.iterdir():
            is_stale_cache = path.is_dir() and path.name != fingerprint
            if is_stale_cache:
                shutil.rmtree(path)
        try:
            yield DiskCache(root / fingerprint)
        except OccupiedError:
            # The cache is still valid, and the run can resume once the user has made room for the result.
            raise
        except InputError:
            # The same inputs would fail again, so there is nothing to resume.
            shutil.rmtree(root, ignore_errors=True)
            raise
    shutil.rmtree(root, ignore_errors=True)


def _compute_fingerprint(files: Iterable[Path], settings: Mapping[str, object], sample: object) -> str:
    """Hash everything that the cached results depend on."""
    file_stamps = []
    for file in files:
        status = file.stat()
        file_stamps.append((str(file.resolve()), status.st_size, status.st_mtime_ns))
    description = json.dumps([__version__, file_stamps, settings, sample])
    return hashlib.sha256(description.encode()).hexdigest()[:16]
