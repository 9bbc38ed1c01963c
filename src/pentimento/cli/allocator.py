"""Tuning the C allocator for large tensors. It affects the whole process, so only our own commands do it."""

import ctypes
import os
import platform

_MALLOPT_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}  # Each variable's number in mallopt.


def keep_freed_memory(keep: bool = True) -> None:
    """Stop glibc from handing each step's activations back to the system, only to fault them in again.

    Without `keep` it hands all back at once. Or the holes that offloaded weights leave would add up to the model.
    Worker processes get the same settings from the environment.
    """
    threshold = 1 << (30 if keep else 18)
    if platform.libc_ver()[0] == "glibc":
        for variable, option in _MALLOPT_OPTIONS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(option, threshold)
                os.environ[variable] = str(threshold)
