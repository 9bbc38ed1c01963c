"""Batches of inputs and targets, from the ways that users hold their data."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from pentimento.common import InputError
from pentimento.common.objectives.base import Objective, blaming
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.continual.pytorch.reading.calling import STAYS, Inputs, count_of

Data: TypeAlias = Dataset | Iterable[object]
"""A `DataLoader`, a `Dataset`, a list of batches, or one pair `(inputs, labels)`."""

_BATCH = 128
_LABEL_KEYS = ("labels", "label", "y", "target")


class Prepared(NamedTuple):
    """Data whose every batch goes through `prepare` before the model sees it."""

    data: Data
    prepare: Callable[[object], object]


class Part(NamedTuple):
    """Data that was cut from a user's, with each example's place in that."""

    data: Data
    rows: np.ndarray | list[int]


class _Noted:
    """A loader's batch sampler, which queues up the indices that it hands out."""

    def __init__(self, batches: Iterable[list[int]]) -> None:
        self._batches, self.sampler = batches, getattr(batches, "sampler", None)
        self.queue: deque[list[int]] = deque()

    def __len__(self) -> int:
        return len(cast(Sized, self._batches))

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._note, self._batches)

    def _note(self, indices: list[int]) -> list[int]:
        self.queue.append(indices)
        return indices


class Drawn:
    """One pass over `data`, as inputs and targets. `batches` is their number, or None for a stream.

    `index` has the latest batch's places in the data: in a loader's data set however it shuffles, else as they came.
    It is −1 where a loader's batch does not have one row for each index.
    """

    def __init__(self, data: Data | None, name: str, objective: Objective | None) -> None:
        self._prepare = data.prepare if isinstance(data, Prepared) else lambda batch: batch
        data = data.data if isinstance(data, Prepared) else data
        self._rows = data.rows if isinstance(data, Part) else None
        data = data.data if isinstance(data, Part) else data
        bare = objective is None and isinstance(data, torch.Tensor | np.ndarray)
        self._source = _as_batches((data, data) if bare else data, name)
        self._name, self._objective = name, objective
        self.batches: int | None = None
        self.index, self._count = np.zeros(0, int), 0
        with suppress(TypeError):
            self.batches = len(cast(Sized, self._source))

    def __iter__(self) -> Generator[tuple[Inputs, np.ndarray], None, None]:
        collated = getattr(self._source, "collate_fn", None) is default_collate
        with preserve_rng_state(*_generators(self._source)):
            for batch in self._source:
                inputs, labels = _unpack(self._prepare(batch), self._name)
                if collated and isinstance(labels, list) and labels and isinstance(labels[0], torch.Tensor):
                    labels = torch.stack(labels, 1)  # PyTorch collates each example's list into one tensor a column.
                targets = _targets(labels, inputs, self._name, self._objective)
                self.index = self._places(len(targets))
                yield inputs, targets

    def _places(self, count: int) -> np.ndarray:
        places, self._count = self._count + np.arange(count), self._count + count
        if isinstance(noted := getattr(self._source, "batch_sampler", None), _Noted) and noted.queue:
            given = list(noted.queue.popleft())
            whole = len(given) == count and all(hasattr(each, "__index__") for each in given)
            places = np.array(list(map(int, given))) if whole else np.full(count, -1)
        return places if self._rows is None else np.asarray(self._rows)[places]


def check_targets(objective: Objective, train: np.ndarray, test: np.ndarray, owner: str) -> None:
    """Refuse now the targets that a diagnosis would refuse later."""
    for split, targets in (("train", train), ("test", test)):
        with blaming(f"The {split} data of {owner}"):
            objective.check(targets, train)


def check_limit(limit: int | None) -> None:
    """Refuse a `max_examples` that would keep nothing."""
    if limit is not None and limit < 1:
        raise InputError(f"max_examples is {limit}; it must be at least 1, or None.")


def as_array(value: torch.Tensor | ArrayLike) -> np.ndarray:
    """A copy on the CPU. NumPy has no bfloat16, so half precision is widened."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy().copy()
    return np.array(value)


def _generators(batches: object) -> list[torch.Generator]:
    """The random generators that a loader has of its own."""
    batch_sampler = getattr(batches, "batch_sampler", None)
    owners = batches, getattr(batches, "sampler", None), getattr(batch_sampler, "sampler", None)
    return [each for owner in owners if isinstance(each := getattr(owner, "generator", None), torch.Generator)]


def _as_batches(data: Data | None, name: str) -> Iterable[object]:
    if isinstance(data, DataLoader):
        twin = copy.copy(data)  # The original's persistent workers keep their own random state.
        vars(twin).update(persistent_workers=False, _iterator=None, in_order=True)
        if type(data).__iter__ is DataLoader.__iter__ and not isinstance(data.dataset, IterableDataset):
            vars(twin)["batch_sampler"] = None if data.batch_sampler is None else _Noted(data.batch_sampler)
        return twin
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=_BATCH)
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], torch.Tensor | np.ndarray):
        inputs, labels = cast(tuple[np.ndarray, np.ndarray], data)
        if len(inputs) != len(labels):
            raise InputError(f"{name} has {len(inputs)} inputs and {len(labels)} labels.")
        return [(inputs[at : at + _BATCH], labels[at : at + _BATCH]) for at in range(0, len(labels), _BATCH)]
    if isinstance(data, Iterator) or not isinstance(data, Iterable):
        raise InputError(
            f"{name} is a {type(data).__name__}. Give something that can be read without using it up: "
            "a DataLoader, a Dataset, a list of batches or an (inputs, labels) pair."
        )
    return data


def _unpack(batch: object, name: str) -> tuple[Inputs, torch.Tensor | ArrayLike | None]:
    """A batch's inputs, and its labels if it has any."""
    inputs, labels = batch, None
    if isinstance(batch, Mapping):
        label_key = next((key for key in _LABEL_KEYS if key in batch), None)
        inputs = {key: value for key, value in batch.items() if key != label_key and _is_array(value)}
        labels = batch.get(label_key)
    elif isinstance(batch, tuple | list):
        inputs, labels = (*batch, None)[:2]
    if not isinstance(inputs, Mapping):
        inputs = {str(at): part for at, part in enumerate(inputs if isinstance(inputs, tuple | list) else [inputs])}
    if not inputs or not all(isinstance(value, torch.Tensor | np.ndarray) and value.ndim for value in inputs.values()):
        raise InputError(f"The inputs of {name} must be tensors, with one row for each example.")
    tensors = {key: torch.as_tensor(value).detach() for key, value in inputs.items()}
    mixed = len({value.device for value in tensors.values()}) > 1
    return {key + STAYS * (mixed and value.is_cpu): value.cpu() for key, value in tensors.items()}, labels


def _is_array(value: object) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim > 1)


def _targets(
    labels: torch.Tensor | ArrayLike | None, inputs: Inputs, name: str, objective: Objective | None
) -> np.ndarray:
    if objective is None:
        given = as_array(labels) if isinstance(labels, torch.Tensor | np.ndarray) else np.zeros(0)
        targets = given if given.ndim == 1 and given.dtype.kind in "biuU" else np.zeros(count_of(inputs))
    elif labels is None:
        raise InputError(f"Each batch of {name} must be (inputs, labels, ...) or a dictionary with 'labels'.")
    else:
        with blaming(f"A batch of labels in {name}"):
            targets = objective.read(as_array(labels))
    for key, value in inputs.items():
        if len(value) != len(targets):
            raise InputError(f"Input {key} of {name} has {len(value)} rows for {len(targets)} labels.")
    return targets
