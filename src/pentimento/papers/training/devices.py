"""Sharing a machine's GPUs between the workers of a study."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout


def workers_for(device: str) -> int | None:
    """One worker for each GPU that `device` stands for. None leaves a CPU its one for each core."""
    return None if device == "cpu" else torch.cuda.device_count() if device == "cuda" else 1


@contextmanager
def claimed(device: str, folder: Path) -> Iterator[str]:
    """For "cuda", a GPU that no other worker with this `folder` is using. Spare workers share."""
    if device != "cuda":
        yield device
        return
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count := torch.cuda.device_count()):
        try:
            held = FileLock(folder / f".gpu-{platform.node()}-{number}").acquire(timeout=0)
        except Timeout:
            continue
        with held:
            yield f"cuda:{number}"
        return
    yield f"cuda:{os.getpid() % count}"
