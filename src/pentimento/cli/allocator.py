"""Tuning the C allocator for large tensors. It affects the whole process, so only our own commands do it."""

import ctypes
import os
import platform

_THRESHOLD = 1 << 30
_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}  # Each variable's number in mallopt.


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the system, only to fault them in again.

    Worker processes get the same settings from the environment.
    """
    if platform.libc_ver()[0] == "glibc":
        for variable, option in _OPTIONS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(option, _THRESHOLD)
                os.environ[variable] = str(_THRESHOLD)
