"""Looking at a trainer's data without taking any of it away from training."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from pentimento.common import InputError
from pentimento.common.pytorch.state import preserve_rng_state

_COMPARED = 8
"""The rows by which a stream is seen to begin again."""


@contextmanager
def some_rows(trainer: Any) -> Iterator[Iterator[Any]]:
    """Yield the training rows, in a random order if they have an index.

    A stream that does not begin again, such as an open file, gets back the rows that were read from it.
    """
    data = trainer.train_dataset
    if isinstance(data, Sized) and not isinstance(data, IterableDataset):
        yield (data[int(place)] for place in np.random.default_rng(0).permutation(len(data)))  # type: ignore[index]
        return

    taken: list[Any] = []

    def reading(rows: Iterator[Any]) -> Iterator[Any]:
        for row in rows:
            taken.append(deepcopy(row))  # A collator may change a row.
            yield row

    with preserve_rng_state():
        first_pass = iter(data)
        yield reading(first_pass)
    with preserve_rng_state():
        second_pass = iter(data)
        again = list(islice(second_pass, min(_COMPARED, len(taken))))
    if _contents(again) == _contents(taken[:_COMPARED]):
        return
    if isinstance(data, Sized) or trainer.args.dataloader_num_workers:
        raise InputError(
            "This trainer cannot be protected. Its train_dataset is a stream that does not begin again, so the rows "
            "that protect reads would be lost to training. Have its __iter__ open the source anew and yield the same "
            "rows, or give it no __len__ and set dataloader_num_workers=0."
        )
    trainer.train_dataset = _Resumed(data, chain(taken, again, first_pass, second_pass))


class _Resumed(IterableDataset):
    """A stream whose first pass begins with the rows that have been read from it already."""

    def __init__(self, stream: Iterable[Any], first_pass: Iterator[Any]) -> None:
        self._stream = stream
        self._first_pass: Iterator[Any] | None = first_pass

    def __iter__(self) -> Iterator[Any]:
        rows = self._first_pass or iter(self._stream)
        self._first_pass = None
        return rows


def _contents(value: Any) -> Any:
    """Turn a row into plain values that can be compared, whatever arrays or images it holds."""
    if isinstance(value, Mapping):
        return {key: _contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_contents(item) for item in value]
    return np.asarray(value).tobytes() if hasattr(value, "__array__") or hasattr(value, "tobytes") else value
