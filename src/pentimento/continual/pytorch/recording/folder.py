"""One folder has one writer."""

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


class Claim:
    """The right to write in a run's folder. The system frees it if the process dies.

    A recorder has it while it writes, and throughout a task. If that task was begun by a callback, which may never
    end it, a recorder of this process that resumes the run takes the claim over.
    """

    _held: ClassVar["weakref.WeakValueDictionary[Path, Claim]"] = weakref.WeakValueDictionary()

    def __init__(self, folder: Path, resumes: bool) -> None:
        self._folder, self._resumes, self.firm = folder.resolve(), resumes, False
        self._lock: BaseFileLock | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lock": None, "firm": False}  # A copy does not have the claim.

    def take(self) -> None:
        """Refuse if another recorder has it."""
        if self._lock is not None:
            return
        if (other := self._held.get(self._folder)) and self._resumes and not other.firm:
            other.release()
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / ".lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another recorder is at work in {self._folder}. Give each run a folder of its own, and with several "
                "processes record on rank 0 alone."
            ) from None
        self._lock, self._held[self._folder] = lock, self

    def release(self) -> None:
        """Give it up, if it is held."""
        if self._lock is not None:
            self._lock.release()
            self._lock, self.firm = None, False
            self._held.pop(self._folder, None)

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """Hold it for the block, and afterwards only if it was held before."""
        held = self._lock is not None
        self.take()
        try:
            yield
        finally:
            if not held:
                self.release()


def open_store(path: Path, new: Manifest, resume: bool) -> Store:
    """The run in `path` to carry on with, or a `new` one. A run that never finished a phase is not worth keeping."""
    found = Store(path) if Store.exists(path) else None
    if found and resume:
        if found.layers != list(new.files):
            raise InputError(f"{path} records layers {found.layers}, not {list(new.files)}.")
        return found
    if found and found.manifest.phase:
        raise InputError(f"{path} already holds a run. Choose another folder, or pass resume=True.")
    for folder in (path / "inputs", path / "arrays"):
        if folder.exists() and not found:
            raise InputError(f"{folder} is in the way of the recorder's own files. Choose another folder.")
        shutil.rmtree(folder, ignore_errors=True)
    return Store.create(path, new)
