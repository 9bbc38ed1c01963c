"""Drawing a loader's examples once, so that every phase sees the same inputs in the same order."""

import copy
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader, Dataset, default_collate

from pentimento.core.errors import InputError
from pentimento.core.files import atomic
from pentimento.deep.state import kept_randomness
from pentimento.objectives.base import Objective, blaming

Data: TypeAlias = Dataset | Iterable[object]
"""A `DataLoader`, a `Dataset`, a list of batches, or one pair `(inputs, labels)`."""

Inputs = dict[str, torch.Tensor]
"""A batch's inputs. Keys that are digits are positional arguments; the others are keywords."""

_BATCH = 128
_LABEL_KEYS = ("labels", "label", "y", "target")


def freeze(data: Data | None, name: str, limit: int | None, objective: Objective | None, folder: Path) -> np.ndarray:
    """Write the inputs of one pass over `data` into `folder`, and return their targets.

    If there are more than `limit` examples, about that many are kept at random, since a loader may be sorted by
    class. Without an `objective` the data needs no targets: any that are not classes come back as zeros. Every
    random state is left as it was.
    """
    shutil.rmtree(folder, ignore_errors=True)
    targets: list[np.ndarray] = []
    for number, (inputs, batch_targets) in enumerate(_draw(data, name, limit, objective)):
        if targets and batch_targets.shape[1:] != targets[0].shape[1:]:
            raise InputError(
                f"The batches of {name} have labels of shape {targets[0].shape} and {batch_targets.shape}."
            )
        with atomic(folder / f"{number:07}.safetensors") as temporary:
            save_file(inputs, temporary)
        targets.append(batch_targets)
    if not targets:
        raise InputError(f"{name} has no examples.")
    return np.concatenate(targets)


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


def thaw(folder: Path) -> Iterator[Inputs]:
    """The batches that `freeze` wrote."""
    files = sorted(folder.glob("[0-9]*.safetensors"))
    if not files:
        raise InputError(f"{folder} has been emptied, so this run can be diagnosed but not continued.")
    for file in files:
        try:
            yield load_file(file)
        except SafetensorError as error:
            raise InputError(f"{file} is damaged: {error}") from error


def _draw(
    data: Data | None, name: str, limit: int | None, objective: Objective | None
) -> Iterator[tuple[Inputs, np.ndarray]]:
    bare = objective is None and isinstance(data, torch.Tensor)
    batches = _as_batches((data, data) if bare else data, name)
    collated = getattr(batches, "collate_fn", None) is default_collate
    rng, share = np.random.default_rng(0), None
    with kept_randomness(*_generators(batches)):
        for batch in batches:
            inputs, labels = _unpack(batch, name)
            if collated and isinstance(labels, list) and labels and isinstance(labels[0], torch.Tensor):
                labels = torch.stack(labels, 1)  # PyTorch collates each example's list into one tensor a column.
            targets = _targets(labels, inputs, name, objective)
            if share is None:
                share = _share_to_keep(batches, len(targets), limit)
            if (rows := np.flatnonzero(rng.random(len(targets)) < share)).size:
                yield {key: value[rows].contiguous() for key, value in inputs.items()}, targets[rows]


def _generators(batches: object) -> list[torch.Generator]:
    """The random generators that a loader has of its own."""
    owners = (
        batches,
        getattr(batches, "sampler", None),
        getattr(getattr(batches, "batch_sampler", None), "sampler", None),
    )
    return [each for owner in owners if isinstance(each := getattr(owner, "generator", None), torch.Generator)]


def _share_to_keep(batches: Iterable[object], batch_size: int, limit: int | None) -> float:
    try:
        full = (len(cast(Sized, batches)) - 1) * batch_size
    except TypeError:  # A stream of unknown length is kept whole.
        return 1.0
    return 1.0 if limit is None or full <= limit else limit / full


def _as_batches(data: Data | None, name: str) -> Iterable[object]:
    if isinstance(data, DataLoader):
        twin = copy.copy(data)  # The original's persistent workers keep their own random state.
        vars(twin).update(persistent_workers=False, _iterator=None)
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
        inputs = {key: value for key, value in batch.items() if key != label_key and torch.is_tensor(value)}
        labels = batch.get(label_key)
    elif isinstance(batch, tuple | list):
        inputs, labels = (*batch, None)[:2]
    if not isinstance(inputs, Mapping):
        inputs = {str(at): part for at, part in enumerate(inputs if isinstance(inputs, tuple | list) else [inputs])}
    if not inputs or not all(isinstance(value, torch.Tensor | np.ndarray) and value.ndim for value in inputs.values()):
        raise InputError(f"The inputs of {name} must be tensors, with one row for each example.")
    return {key: torch.as_tensor(value).detach().cpu() for key, value in inputs.items()}, labels


def _targets(
    labels: torch.Tensor | ArrayLike | None, inputs: Inputs, name: str, objective: Objective | None
) -> np.ndarray:
    if objective is None:
        classes = isinstance(labels, torch.Tensor) and labels.ndim == 1 and not labels.is_floating_point()
        targets = as_array(labels) if labels is not None and classes else np.zeros(len(next(iter(inputs.values()))))
    elif labels is None:
        raise InputError(f"Each batch of {name} must be (inputs, labels, ...) or a dictionary with 'labels'.")
    else:
        with blaming(f"A batch of labels in {name}"):
            targets = objective.read(as_array(labels))
    for key, value in inputs.items():
        if len(value) != len(targets):
            raise InputError(f"Input {key} of {name} has {len(value)} rows for {len(targets)} labels.")
    return targets
