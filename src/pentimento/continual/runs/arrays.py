"""A run's arrays by key, which are loaded and checked when they are asked for."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator

import numpy as np
from numpy.typing import ArrayLike

from pentimento.common import InputError
from pentimento.common.checks import describe_non_finite
from pentimento.continual.runs.keys import Key, Split

_UNREADABLE = (ValueError, TypeError, RuntimeError, OSError, EOFError, zipfile.BadZipFile, zlib.error)


class Arrays:
    """A lazy mapping from keys to arrays, which keeps nothing that it loads. Errors name the `source` and the key."""

    def __init__(self, source: str, keys: Collection[Key], fetch: Callable[[Key], ArrayLike]) -> None:
        self.source = source
        self._keys = keys
        self._fetch = fetch
        self._checked_keys: set[Key] = set()

    def __contains__(self, key: Key) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __getitem__(self, key: Key) -> np.ndarray:
        return load_array(lambda: self._fetch(key), self.source, key)

    def select_keys(self, keys: Collection[Key]) -> "Arrays":
        """Return the arrays of some keys."""
        return Arrays(self.source, keys, self._fetch)

    def select_rows(self, task: str, split: Split, kept: np.ndarray) -> "Arrays":
        """Return the arrays with only the `kept` examples of one split. Test examples keep their places in the data."""
        parts = {split, f"labels_{split}"}
        keys = list(self._keys)
        index_key = Key(task, "index_test")
        if split == "test":
            parts |= {"output", "index_test"}
            if index_key not in self:
                keys.append(index_key)

        def fetch(key: Key) -> np.ndarray:
            array = np.arange(len(kept)) if key == index_key and key not in self else self[key]
            if key.task != task or key.part not in parts:
                return array
            if array.shape[:1] != kept.shape:
                raise self.error(key, f"has shape {array.shape}, but must have {len(kept)} rows to match its labels")
            return array[kept]

        return Arrays(self.source, dict.fromkeys(keys), fetch)

    def read_numbers(self, key: Key) -> np.ndarray:
        """Read an array of finite real numbers."""
        return self.check_finite(key, self[key])

    def check_finite(self, key: Key, array: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return `array`, or some `rows` of it, if they hold finite real numbers. Half precision is widened."""
        if rows is not None:
            array = array[rows]
        if key not in self._checked_keys:
            problem = describe_non_finite(array)
            if problem:
                raise self.error(key, problem)
        if rows is None:
            self._checked_keys.add(key)
        return array.astype(np.float32) if array.dtype == np.float16 else array

    def read_integer(self, key: Key) -> int:
        """Read a single whole number."""
        array = self.read_numbers(key)
        if array.size != 1 or array.item() != int(array.item()):
            raise self.error(key, f"must be one integer, not {array.tolist()!s:.40}")
        return int(array.item())

    def read_text(self, key: Key) -> str:
        """Read a single word."""
        array = self[key]
        word = array.item() if array.size == 1 else None
        if not isinstance(word, str | bytes):
            raise self.error(key, f"must be one word, not {array.tolist()!s:.40}")
        return word if isinstance(word, str) else word.decode(errors="replace")

    def describe(self, key: Key) -> str:
        """Return what errors call `key`."""
        return f"{self.source}: '{key}'"

    def error(self, key: Key, problem: str) -> InputError:
        """Make the error to raise about `key`."""
        return InputError(f"{self.describe(key)} {problem}.")


def load_array(loader: Callable[[], ArrayLike], source: str, key: Key | str) -> np.ndarray:
    """Call `loader`, and return its result as an array. A failure becomes an `InputError` that names the key."""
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
