"""A run's arrays by key: loaded when asked for, and checked as they are."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pentimento.core.errors import InputError
from pentimento.runs.keys import Key

Loader = Callable[[], ArrayLike]

_UNREADABLE = (ValueError, TypeError, RuntimeError, OSError, EOFError, zipfile.BadZipFile, zlib.error)


class Arrays:
    """Nothing that is loaded is kept. Every error names the `source` and the key."""

    def __init__(self, source: str, loaders: Mapping[Key, Loader]) -> None:
        self.source, self._loaders = source, loaders

    @classmethod
    def in_memory(cls, source: str, arrays: Mapping[Key, ArrayLike]) -> "Arrays":
        """Arrays that are at hand already."""
        return cls(source, {key: partial(arrays.__getitem__, key) for key in arrays})

    def __contains__(self, key: Key) -> bool:
        return key in self._loaders

    def __iter__(self) -> Iterator[Key]:
        return iter(self._loaders)

    def __getitem__(self, key: Key) -> np.ndarray:
        return load(self._loaders[key], self.source, key)

    def numbers(self, key: Key) -> np.ndarray:
        """An array of finite real numbers."""
        return self.finite(key, self[key])

    def finite(self, key: Key, array: np.ndarray) -> np.ndarray:
        """`array`, which is all or part of `key`, if it holds finite real numbers. Half precision is widened."""
        if array.dtype.kind not in "biuf":
            raise self.error(key, f"must hold real numbers, not {array.dtype}")
        if not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
            raise self.error(key, f"has NaN or infinite values, first at index {place}")
        return array.astype(np.float32) if array.dtype == np.float16 else array

    def integer(self, key: Key) -> int:
        """A single whole number."""
        array = self.numbers(key)
        if array.size != 1 or array.item() != int(array.item()):
            raise self.error(key, f"must be one integer, not {array.tolist()!s:.40}")
        return int(array.item())

    def text(self, key: Key) -> str:
        """A single word."""
        array = self[key]
        if array.size != 1 or not isinstance(word := array.item(), str | bytes):
            raise self.error(key, f"must be one word, not {array.tolist()!s:.40}")
        return word if isinstance(word, str) else word.decode(errors="replace")

    def describe(self, key: Key) -> str:
        """What errors call `key`."""
        return f"{self.source}: '{key}'"

    def error(self, key: Key, problem: str) -> InputError:
        """The error to raise about `key`."""
        return InputError(f"{self.describe(key)} {problem}.")


def load(loader: Loader, source: str, key: Key | str) -> np.ndarray:
    """What `loader` gives, as an array."""
    try:
        return np.asarray(loader())
    except _UNREADABLE as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            problem = "holds pickled objects, which are never loaded. Save numbers or text"
        else:
            problem = f"is truncated or cannot be read as an array ({error})"
        raise InputError(f"{source}: '{key}' {problem}.") from error
