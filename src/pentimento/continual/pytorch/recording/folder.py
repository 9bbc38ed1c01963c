"""Open a run's folder, and make sure that it has only one writer."""

import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from filelock import BaseFileLock, FileLock, Timeout

from pentimento.common import InputError
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.store import Store


class FolderLock:
    """The right to write in a run's folder. The system frees it if the process dies.

    A recorder has it while it writes, and throughout a task. If that task was begun by a callback, which may never
    end it, a recorder of this process that resumes the run takes the lock over.
    An `exclusive` lock is never taken over.
    """

    _holders: ClassVar["weakref.WeakValueDictionary[Path, FolderLock]"] = weakref.WeakValueDictionary()

    def __init__(self, folder: Path, resumes: bool) -> None:
        self._folder = folder.resolve()
        self._resumes = resumes
        self.exclusive = False
        self._lock: BaseFileLock | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lock": None, "exclusive": False}  # A copy does not hold the lock.

    def acquire(self) -> None:
        """Take the lock, or raise `InputError` if another recorder has it."""
        if self._lock is not None:
            return
        holder = self._holders.get(self._folder)
        if holder is not None and self._resumes and not holder.exclusive:
            holder.release()
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / ".lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another recorder is writing to {self._folder}. Give each run its own folder. In distributed "
                "training, record only on rank 0."
            ) from None
        self._lock = lock
        self._holders[self._folder] = self

    def release(self) -> None:
        """Give the lock up, if it is held."""
        if self._lock is not None:
            self._lock.release()
            self._lock = None
            self.exclusive = False
            self._holders.pop(self._folder, None)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the lock for the block, and afterwards only if it was held before."""
        was_held = self._lock is not None
        self.acquire()
        try:
            yield
        finally:
            if not was_held:
                self.release()


def open_store(path: Path, new_manifest: Manifest, resume: bool) -> Store:
    """Open the run in `path` to continue it, or start a new one. A run that never finished a phase is replaced."""
    existing = Store(path) if Store.exists(path) else None
    if existing and resume:
        if existing.layers != list(new_manifest.files):
            raise InputError(f"{path} records layers {existing.layers}, not {list(new_manifest.files)}.")
        return existing
    if existing and existing.manifest.phase:
        raise InputError(f"{path} already holds a run. Choose another folder, or pass resume=True.")
    for folder in (path / "inputs", path / "arrays"):
        if folder.exists() and not existing:
            raise InputError(
                f"{folder} already exists, and the recorder needs that name for its own files. Choose another folder."
            )
        shutil.rmtree(folder, ignore_errors=True)
    return Store.create(path, new_manifest)
