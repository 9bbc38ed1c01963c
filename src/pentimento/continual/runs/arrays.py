"""A run's arrays by key: loaded when asked for, and checked as they are."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator

import numpy as np
from numpy.typing import ArrayLike

from pentimento.common import InputError
from pentimento.common.checks import why_not_finite
from pentimento.continual.runs.keys import Key, Split

_UNREADABLE = (ValueError, TypeError, RuntimeError, OSError, EOFError, zipfile.BadZipFile, zlib.error)


class Arrays:
    """Nothing that is loaded is kept. Every error names the `source` and the key."""

    def __init__(self, source: str, keys: Collection[Key], fetch: Callable[[Key], ArrayLike]) -> None:
        self.source, self._keys, self._fetch = source, keys, fetch
        self._finite: set[Key] = set()

    def __contains__(self, key: Key) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __getitem__(self, key: Key) -> np.ndarray:
        return load(lambda: self._fetch(key), self.source, key)

    def only(self, keys: Collection[Key]) -> "Arrays":
        """Return the arrays of some keys."""
        return Arrays(self.source, keys, self._fetch)

    def with_rows(self, task: str, split: Split, kept: np.ndarray) -> "Arrays":
        """Return the arrays with only the `kept` examples of one split. Test examples keep their places in the data."""
        parts = {split, f"labels_{split}"}
        keys = list(self._keys)
        index = Key(task, "index_test")
        if split == "test":
            parts |= {"output", "index_test"}
            if index not in self:
                keys.append(index)

        def fetch(key: Key) -> np.ndarray:
            array = np.arange(len(kept)) if key == index and key not in self else self[key]
            if key.task != task or key.part not in parts:
                return array
            if array.shape[:1] != kept.shape:
                raise self.error(key, f"has shape {array.shape}, but must have {len(kept)} rows to match its labels")
            return array[kept]

        return Arrays(self.source, dict.fromkeys(keys), fetch)

    def numbers(self, key: Key) -> np.ndarray:
        """An array of finite real numbers."""
        return self.finite(key, self[key])

    def finite(self, key: Key, array: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """`array`, or some `rows` of it, if they hold finite real numbers. Half precision is widened."""
        array = array if rows is None else array[rows]
        if key not in self._finite and (problem := why_not_finite(array)):
            raise self.error(key, problem)
        if rows is None:
            self._finite.add(key)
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


def load(loader: Callable[[], ArrayLike], source: str, key: Key | str) -> np.ndarray:
    """What `loader` gives, as an array."""
    try:
        return np.asarray(loader())
    except InputError:
        raise
    except _UNREADABLE as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            problem = "holds pickled objects, which are never loaded. Save numbers or text"
        else:
            problem = f"is truncated or cannot be read as an array ({error})"
        raise InputError(f"{source}: '{key}' {problem}.") from error
