"""Compiling with Numba, under a cache that follows every file that a kernel is made from."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(*, fastmath: bool | set[str] = False, nogil: bool = False) -> Callable[[Function], Function]:
    """Compile a function at its first call, and keep the machine code on disk if that can be written.

    Numba notices a change to the function's own file, but not to a file that it calls. It names its cache
    after the function, so the name is given a digest of all the sources in the function's top folder, such
    as `theory/`. A kernel may therefore call only code in that folder.
    """

    def compile_function(function: Function) -> Function:
        package = ".".join(function.__module__.split(".")[:2])
        function.__qualname__ += f"_{_hash_sources(package)}"
        options: dict[str, Any] = {"fastmath": fastmath, "nogil": nogil}
        try:
            return cast(Function, njit(cache=True, error_model="numpy", **options)(function))
        except RuntimeError:  # Neither the installation nor the home folder can be written to.
            return cast(Function, njit(error_model="numpy", **options)(function))

    return compile_function


@cache
def _hash_sources(package: str) -> str:
    """Compute a digest of every source file in an imported package."""
    sources = sorted(Path(sys.modules[package].__path__[0]).rglob("*.py"))
    return hashlib.sha256(b"\0".join(source.read_bytes() for source in sources)).hexdigest()[:12]
