"""Drawing a loader's examples once, so that every phase sees the same inputs in the same order."""

import copy
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader, Dataset

from pentimento.core.errors import InputError
from pentimento.core.files import atomic
from pentimento.deep.state import kept_randomness

Inputs = dict[str, torch.Tensor]
"""A batch's inputs. Keys that are digits are positional arguments; the others are keywords."""

_BATCH = 128
_LABEL_KEYS = ("labels", "label", "y", "target")


def draw(data: Any, name: str, limit: int | None, labelled: bool = True) -> Iterator[tuple[Inputs, np.ndarray]]:
    """One pass over `data` as (inputs, labels) batches, leaving every random state as it was.

    `data` is a loader, a `Dataset`, a list of batches or an `(inputs, labels)` pair. If it has more
    than `limit` examples, about that many are kept at random, since a loader may be sorted by class.
    Unless it must be `labelled`, labels that are absent or not classes come back as zeros.
    """
    batches = _as_batches(data if labelled or not torch.is_tensor(data) else (data, data), name)
    samplers = (
        getattr(batches, "sampler", None),
        getattr(getattr(batches, "batch_sampler", None), "sampler", None),
    )
    generators = [getattr(owner, "generator", None) for owner in (batches, *samplers)]
    rng, share, count = np.random.default_rng(0), None, 0
    with kept_randomness(*(each for each in generators if isinstance(each, torch.Generator))):
        for batch in batches:
            inputs, labels = _unpack(batch, name, labelled)
            if share is None:
                share = _share_to_keep(batches, len(labels), limit)
            rows = np.flatnonzero(rng.random(len(labels)) < share)
            if rows.size:
                count += rows.size
                yield {key: value[rows].contiguous() for key, value in inputs.items()}, labels[rows]
    if not count:
        raise InputError(f"{name} has no examples.")


def check_limit(limit: int | None) -> None:
    """Refuse a `max_examples` that would keep nothing."""
    if limit is not None and limit < 1:
        raise InputError(f"max_examples is {limit}; it must be at least 1, or None.")


def freeze(batches: Iterable[tuple[Inputs, np.ndarray]], folder: Path) -> np.ndarray:
    """Write the inputs of `batches` into `folder`, and return their labels."""
    shutil.rmtree(folder, ignore_errors=True)
    labels = []
    for number, (inputs, batch_labels) in enumerate(batches):
        with atomic(folder / f"{number:07}.safetensors") as temporary:
            save_file(inputs, temporary)
        labels.append(batch_labels)
    return np.concatenate(labels)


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


def _share_to_keep(batches: Any, batch_size: int, limit: int | None) -> float:
    try:
        full = (len(batches) - 1) * batch_size
    except TypeError:  # A stream of unknown length is kept whole.
        return 1.0
    return 1.0 if limit is None or full <= limit else limit / full


def _as_batches(data: Any, name: str) -> Iterable[Any]:
    if isinstance(data, DataLoader):
        twin = copy.copy(data)  # The original's persistent workers keep their own random state.
        vars(twin).update(persistent_workers=False, _iterator=None)
        return twin
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=_BATCH)
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], torch.Tensor | np.ndarray):
        inputs, labels = data
        if len(inputs) != len(labels):
            raise InputError(f"{name} has {len(inputs)} inputs and {len(labels)} labels.")
        return [(inputs[at : at + _BATCH], labels[at : at + _BATCH]) for at in range(0, len(labels), _BATCH)]
    if isinstance(data, Iterator) or not isinstance(data, Iterable):
        raise InputError(
            f"{name} is a {type(data).__name__}. Give something that can be read without using it up: "
            "a DataLoader, a Dataset, a list of batches or an (inputs, labels) pair."
        )
    return data


def _unpack(batch: Any, name: str, labelled: bool) -> tuple[Inputs, np.ndarray]:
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
    if labelled and labels is None:
        raise InputError(f"Each batch of {name} must be (inputs, labels, ...) or a dictionary with 'labels'.")
    classes = torch.is_tensor(labels) and labels.ndim == 1 and not labels.is_floating_point()
    labels = _class_labels(labels, name) if labelled or classes else np.zeros(len(next(iter(inputs.values()))))
    for key, value in inputs.items():
        if len(value) != len(labels):
            raise InputError(f"Input {key} of {name} has {len(value)} rows for {len(labels)} labels.")
    return {key: torch.as_tensor(value).detach().cpu() for key, value in inputs.items()}, labels


def _class_labels(given: Any, name: str) -> np.ndarray:
    labels = given.detach().cpu().numpy() if torch.is_tensor(given) else np.asarray(given)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        raise InputError(f"The labels of {name} have shape {labels.shape}; give one class per example.")
    return labels.astype(str) if labels.dtype == object else labels
