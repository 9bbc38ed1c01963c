"""Read rows of a trainer's data set without taking any of them away from training."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from pentimento.common import InputError
from pentimento.common.pytorch.state import preserve_rng_state

_N_COMPARED_ROWS = 8
"""How many rows of a second pass are compared with the first, to tell whether a stream restarts."""


@contextmanager
def peek_training_rows(trainer: Any) -> Iterator[Iterator[Any]]:
    """Provide an iterator over the training rows, in a random order if they can be indexed.

    If the data set is a stream that does not restart, such as an open file, it is replaced on exit by one that begins
    with the rows that were read from it.
    """
    dataset = trainer.train_dataset
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        order = np.random.default_rng(0).permutation(len(dataset))
        yield (dataset[int(index)] for index in order)  # type: ignore[index]
        return

    # Both passes start from the same random state, so that a shuffled stream gives the same rows twice.
    first_rows: list[Any] = []
    with preserve_rng_state():
        first_pass = iter(dataset)
        yield _record_rows(first_pass, first_rows)
    with preserve_rng_state():
        second_pass = iter(dataset)
        second_rows = list(islice(second_pass, min(_N_COMPARED_ROWS, len(first_rows))))

    restarts = _to_comparable(second_rows) == _to_comparable(first_rows[:_N_COMPARED_ROWS])
    if restarts:
        return
    if isinstance(dataset, Sized) or trainer.args.dataloader_num_workers:
        raise InputError(
            "This trainer cannot be protected. Its train_dataset is a stream that does not begin again, so the rows "
            "that protect reads would be lost to training. Have its __iter__ open the source anew and yield the same "
            "rows, or give it no __len__ and set dataloader_num_workers=0."
        )
    trainer.train_dataset = _RewoundStream(dataset, chain(first_rows, second_rows, first_pass, second_pass))


def _record_rows(rows: Iterator[Any], record: list[Any]) -> Iterator[Any]:
    """Yield the rows, and append a copy of each to `record`. The reader's collator may change the row itself."""
    for row in rows:
        record.append(deepcopy(row))
        yield row


class _RewoundStream(IterableDataset):
    """A stream whose first pass begins with the rows that have been read from it already."""

    def __init__(self, stream: Iterable[Any], first_pass: Iterator[Any]) -> None:
        self._stream = stream
        self._first_pass: Iterator[Any] | None = first_pass

    def __iter__(self) -> Iterator[Any]:
        if self._first_pass is None:
            return iter(self._stream)
        rows = self._first_pass
        self._first_pass = None
        return rows


def _to_comparable(value: Any) -> Any:
    """Turn a row into plain values that `==` can compare, whatever arrays or images it holds."""
    if isinstance(value, Mapping):
        return {key: _to_comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_comparable(item) for item in value]
    if hasattr(value, "__array__") or hasattr(value, "tobytes"):
        return np.asarray(value).tobytes()
    return value
