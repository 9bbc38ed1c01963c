"""Read batches of inputs and targets from the forms in which users hold their data."""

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
from pentimento.common.objectives.base import Objective, convert_target_errors
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.continual.pytorch.reading.forward import CPU_SUFFIX, Inputs, get_batch_size

Data: TypeAlias = Dataset | Iterable[object]
"""A `DataLoader`, a `Dataset`, a list of batches, or one pair `(inputs, labels)`."""

# The batch size for data that does not come in batches.
_BATCH_SIZE = 128
# Where a dictionary has its labels, in order of preference.
_LABEL_KEYS = ("labels", "label", "y", "target")


class PreparedData(NamedTuple):
    """Data whose every batch goes through `prepare` before the model sees it."""

    data: Data
    prepare: Callable[[object], object]


class DataSubset(NamedTuple):
    """A subset of a user's data. `rows` has each example's index in the whole."""

    data: Data
    rows: np.ndarray | list[int]


class _RecordingBatchSampler:
    """A loader's batch sampler, which queues up the indices that it hands out."""

    def __init__(self, batches: Iterable[list[int]]) -> None:
        self._batches = batches
        self.sampler = getattr(batches, "sampler", None)
        self.queue: deque[list[int]] = deque()

    def __len__(self) -> int:
        return len(cast(Sized, self._batches))

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._record, self._batches)

    def _record(self, indices: list[int]) -> list[int]:
        self.queue.append(indices)
        return indices


class BatchReader:
    """One pass over `data`, as batches of inputs and targets.

    Attributes:
        n_batches: The number of batches, or None for a stream.
        indices: The latest batch's indices in the data. For a loader they are those in its data set, however it
            shuffles, or −1 if the batch does not have one row for each index. Other data is counted as it comes.
    """

    def __init__(self, data: Data | None, name: str, objective: Objective | None) -> None:
        self._name = name
        self._objective = objective
        self._prepare: Callable[[object], object] | None = None
        if isinstance(data, PreparedData):
            self._prepare = data.prepare
            data = data.data
        self._subset_rows = None
        if isinstance(data, DataSubset):
            self._subset_rows = data.rows
            data = data.data
        if objective is None and isinstance(data, torch.Tensor | np.ndarray):
            data = (data, data)  # Bare inputs need no labels, so they stand in for their own.
        self._batches = _as_batches(data, name)

        self.n_batches: int | None = None
        with suppress(TypeError):
            self.n_batches = len(cast(Sized, self._batches))
        self.indices = np.zeros(0, int)
        self._n_examples_read = 0

    def __iter__(self) -> Generator[tuple[Inputs, np.ndarray], None, None]:
        uses_default_collate = getattr(self._batches, "collate_fn", None) is default_collate
        with preserve_rng_state(*_find_generators(self._batches)):
            for batch in self._batches:
                if self._prepare is not None:
                    batch = self._prepare(batch)
                inputs, labels = _unpack_batch(batch, self._name)
                if uses_default_collate and isinstance(labels, list) and labels and isinstance(labels[0], torch.Tensor):
                    labels = torch.stack(labels, 1)  # PyTorch collates each example's list into one tensor a column.
                targets = _read_targets(labels, inputs, self._name, self._objective)
                self.indices = self._next_indices(len(targets))
                yield inputs, targets

    def _next_indices(self, batch_size: int) -> np.ndarray:
        indices = self._n_examples_read + np.arange(batch_size)
        self._n_examples_read += batch_size
        sampler = getattr(self._batches, "batch_sampler", None)
        if isinstance(sampler, _RecordingBatchSampler) and sampler.queue:
            sampled = list(sampler.queue.popleft())
            if len(sampled) == batch_size and all(hasattr(index, "__index__") for index in sampled):
                indices = np.array([int(index) for index in sampled])
            else:
                indices = np.full(batch_size, -1)
        if self._subset_rows is None:
            return indices
        return np.asarray(self._subset_rows)[indices]


def check_targets(objective: Objective, train: np.ndarray, test: np.ndarray, owner: str) -> None:
    """Refuse now the targets that a diagnosis would refuse later."""
    for split, targets in (("train", train), ("test", test)):
        with convert_target_errors(f"The {split} data of {owner}"):
            objective.check(targets, train)


def check_max_examples(limit: int | None) -> None:
    """Refuse a `max_examples` that would keep nothing."""
    if limit is not None and limit < 1:
        raise InputError(f"max_examples is {limit}; it must be at least 1, or None.")


def as_array(value: torch.Tensor | ArrayLike) -> np.ndarray:
    """Copy a tensor or an array to NumPy. That has no bfloat16, so half precision is widened."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    tensor = value.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.numpy().copy()


def _find_generators(batches: object) -> list[torch.Generator]:
    """Find the random generators that a loader has of its own."""
    batch_sampler = getattr(batches, "batch_sampler", None)
    owners = [batches, getattr(batches, "sampler", None), getattr(batch_sampler, "sampler", None)]
    generators = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def _as_batches(data: Data | None, name: str) -> Iterable[object]:
    if isinstance(data, DataLoader):
        loader = copy.copy(data)  # The original's persistent workers keep their own random state.
        vars(loader).update(persistent_workers=False, _iterator=None, in_order=True)
        if type(data).__iter__ is DataLoader.__iter__ and not isinstance(data.dataset, IterableDataset):
            vars(loader)["batch_sampler"] = (
                None if data.batch_sampler is None else _RecordingBatchSampler(data.batch_sampler)
            )
        return loader
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=_BATCH_SIZE)
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], torch.Tensor | np.ndarray):
        inputs, labels = cast(tuple[np.ndarray, np.ndarray], data)
        if len(inputs) != len(labels):
            raise InputError(f"{name} has {len(inputs)} inputs and {len(labels)} labels.")
        return [
            (inputs[start : start + _BATCH_SIZE], labels[start : start + _BATCH_SIZE])
            for start in range(0, len(labels), _BATCH_SIZE)
        ]
    if isinstance(data, Iterator) or not isinstance(data, Iterable):
        raise InputError(
            f"{name} is a {type(data).__name__}. Pass data that can be iterated more than once, such as a DataLoader, "
            "a Dataset, a list of batches or an (inputs, labels) pair."
        )
    return data


def _unpack_batch(batch: object, name: str) -> tuple[Inputs, torch.Tensor | ArrayLike | None]:
    """Split a batch into its inputs, on the CPU, and its labels if it has any."""
    inputs = batch
    labels = None
    if isinstance(batch, Mapping):
        label_key = next((key for key in _LABEL_KEYS if key in batch), None)
        inputs = {key: value for key, value in batch.items() if key != label_key and _is_array(value)}
        labels = batch.get(label_key)
    elif isinstance(batch, tuple | list):
        inputs, labels = (*batch, None)[:2]

    if not isinstance(inputs, Mapping):
        positional = inputs if isinstance(inputs, tuple | list) else [inputs]
        inputs = {str(position): value for position, value in enumerate(positional)}
    if not inputs or not all(isinstance(value, torch.Tensor | np.ndarray) and value.ndim for value in inputs.values()):
        raise InputError(f"The inputs of {name} must be tensors, with one row for each example.")

    tensors = {key: torch.as_tensor(value).detach() for key, value in inputs.items()}
    has_several_devices = len({tensor.device for tensor in tensors.values()}) > 1
    cpu_inputs = {}
    for key, tensor in tensors.items():
        suffix = CPU_SUFFIX if has_several_devices and tensor.is_cpu else ""
        cpu_inputs[key + suffix] = tensor.cpu()
    return cpu_inputs, labels


def _is_array(value: object) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim > 1)


def _read_targets(
    labels: torch.Tensor | ArrayLike | None, inputs: Inputs, name: str, objective: Objective | None
) -> np.ndarray:
    """Read a batch's labels as `objective` asks. Without one, labels that are not classes become zeros."""
    if objective is None:
        label_array = as_array(labels) if isinstance(labels, torch.Tensor | np.ndarray) else np.zeros(0)
        targets = (
            label_array
            if label_array.ndim == 1 and label_array.dtype.kind in "biuU"
            else np.zeros(get_batch_size(inputs))
        )
    elif labels is None:
        raise InputError(f"Each batch of {name} must be (inputs, labels, ...) or a dictionary with 'labels'.")
    else:
        with convert_target_errors(f"A batch of labels in {name}"):
            targets = objective.read(as_array(labels))
    for key, value in inputs.items():
        if len(value) != len(targets):
            raise InputError(f"Input {key} of {name} has {len(value)} rows for {len(targets)} labels.")
    return targets
