"""Sharing a machine's GPUs between the workers of a study."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout


def count_workers(device: str) -> int | None:
    """Count one worker for each GPU that `device` stands for. None leaves a CPU its one for each core."""
    if device == "cpu":
        return None
    return torch.cuda.device_count() if device == "cuda" else 1


@contextmanager
def claim_device(device: str, folder: Path) -> Iterator[str]:
    """Yield the device; for "cuda", a GPU that no other worker with this `folder` is using. Spare workers share."""
    if device != "cuda":
        yield device
        return
    folder.mkdir(parents=True, exist_ok=True)
    n_gpus = torch.cuda.device_count()
    for number in range(n_gpus):
        try:
            lock = FileLock(folder / f".gpu-{platform.node()}-{number}").acquire(timeout=0)
        except Timeout:
            continue
        with lock:
            yield f"cuda:{number}"
        return
    yield f"cuda:{os.getpid() % n_gpus}"
