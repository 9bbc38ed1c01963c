"""Keeping a sample of a loader's examples on disk, so that every phase sees the same inputs in the same order."""

import shutil
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from pentimento.common import InputError, write_whole
from pentimento.common.objectives.base import Objective
from pentimento.continual.pytorch.reading.calling import Inputs, count_of
from pentimento.continual.pytorch.reading.examples import Data, Drawn

MAX_STREAM = 1_000_000
"""After so many examples a stream is taken to be endless, unless ten times `max_examples` is more."""

_EACH = 3  # The fewest examples that sampling leaves of a label that has so many.


class Frozen(NamedTuple):
    """The targets of the examples that were kept, and their places in the data."""

    targets: np.ndarray
    places: np.ndarray


class _Batch(NamedTuple):
    """A file of candidates, with their targets, places and lots, and which are among the first of some label."""

    file: Path
    targets: np.ndarray
    places: np.ndarray
    lots: np.ndarray
    spare: np.ndarray


def freeze(data: Data | None, name: str, limit: int | None, objective: Objective | None, folder: Path) -> Frozen:
    """Write the inputs of one pass over `data` into `folder`.

    If there are more than `limit` examples, each draws a lot and about that many are kept, since a loader may be
    sorted by class. No label is lost. Without an `objective` the data needs no targets: any that are not classes
    come back as zeros. Every random state is left as it was.
    """
    shutil.rmtree(folder, ignore_errors=True)
    drawn = Drawn(data, name, objective)
    rng = np.random.default_rng(0)
    batches: list[_Batch] = []
    share, count, lowest, shown = 1.0, 0, np.zeros(0), Counter[object]()
    with closing(iter(drawn)) as stream:
        for inputs, targets in stream:
            lots, count = rng.random(len(targets)), count + len(targets)
            if limit is not None and drawn.batches is None:
                lowest = np.sort(np.append(lowest, lots))[: limit + 1]
                share = lowest[limit] if len(lowest) > limit else 1.0
            elif limit is not None and count == len(targets):
                share = limit / max(((drawn.batches or 1) - 1) * count, limit)
            wanted = objective.labelled(targets) if objective else np.ones(len(targets), bool)
            spare = _needed(targets, wanted, objective, shown)
            if (rows := np.flatnonzero(wanted & (lots < share) | spare)).size:
                file = folder / f"{len(batches):07}.safetensors"
                batches.append(_Batch(file, targets[rows], drawn.index[rows], lots[rows], spare[rows]))
                _write(file, inputs, rows)
            if limit is not None and drawn.batches is None and count > max(MAX_STREAM, 10 * limit):
                raise InputError(
                    f"{name} has no length and has not ended after {count:,} examples. Its start may not stand for "
                    "the rest, so give a finite sample of it, such as list(itertools.islice(loader, 100)). If it "
                    "does end, give it a __len__, or raise max_examples to a tenth of its size."
                )
    if not batches:
        raise InputError(f"{name} has no examples.")
    if len({batch.targets.shape[1:] for batch in batches}) > 1:
        raise InputError(f"The batches of {name} have labels of different shapes.")
    return Frozen(*_thinned(batches, share, objective))


def thaw(folder: Path) -> Iterator[Inputs]:
    """The batches that `freeze` wrote. They are read, not mapped, since Windows deletes no mapped file."""
    files = sorted(folder.glob("[0-9]*.safetensors"))
    if not files:
        raise InputError(f"{folder} has been emptied, so this run can be diagnosed but not continued.")
    return map(_read, files)


def digest(folder: Path) -> int:
    """A number that stands for the inputs that `freeze` wrote, whatever their order."""
    tensors = (each for batch in thaw(folder) for each in batch.values() if each.numel())
    tables = (each.reshape(len(each), -1).view(torch.uint8).numpy() for each in tensors)
    return sum(zlib.crc32(row) for table in tables for row in table)


def first_batch(folder: Path) -> Inputs:
    """A batch to test the model on: the first with several examples, if there is one near the start."""
    return max(islice(thaw(folder), 3), key=lambda batch: min(count_of(batch), 16))


def _thinned(batches: list[_Batch], share: float, objective: Objective | None) -> tuple[np.ndarray, np.ndarray]:
    """Drop the candidates whose lots are too high after all, unless a label would be left with too few."""
    shown, kept = Counter[object](), []
    for batch in batches:
        _needed(batch.targets, batch.lots < share, objective, shown)
    for file, targets, places, lots, spare in batches:
        rows = np.flatnonzero((lots < share) | _needed(targets, spare & (lots >= share), objective, shown))
        if not rows.size:
            file.unlink()
        elif rows.size < len(lots):
            _write(file, _read(file), rows)
        kept.append((targets[rows], places[rows]))
    return np.concatenate([each[0] for each in kept]), np.concatenate([each[1] for each in kept])


def _needed(
    targets: np.ndarray, offered: np.ndarray, objective: Objective | None, shown: Counter[object]
) -> np.ndarray:
    """Of the `offered` examples, those with a label that has been `shown` too seldom; which counts them."""
    needed = np.zeros(len(targets), bool)
    examples, labels = objective.carriers(targets) if objective else (np.zeros(0, int), np.zeros(0))
    for example, label in zip(examples.tolist(), labels.tolist(), strict=True):
        if offered[example] and shown[label] < _EACH:
            needed[example] = True
            shown[label] += 1
    return needed


def _write(file: Path, inputs: Inputs, rows: np.ndarray) -> None:
    write_whole(file, save({key: value[rows].contiguous() for key, value in inputs.items()}))


def _read(file: Path) -> Inputs:
    try:
        return load(file.read_bytes())
    except SafetensorError as error:
        raise InputError(f"{file} is damaged: {error}") from error
