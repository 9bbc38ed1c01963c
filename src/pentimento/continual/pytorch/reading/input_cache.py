"""Keep a sample of a loader's examples on disk, so that every phase sees the same inputs in the same order."""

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

from pentimento.common import InputError, write_bytes_atomically
from pentimento.common.objectives.base import Objective
from pentimento.continual.pytorch.reading.examples import BatchReader, Data
from pentimento.continual.pytorch.reading.forward import Inputs, get_batch_size

MAX_STREAM = 1_000_000
"""After so many examples a stream is taken to be endless, unless ten times `max_examples` is more."""

# Sampling leaves at least this many examples of a label that has so many, so that no rare class is lost.
_MIN_EXAMPLES_PER_LABEL = 3


class CachedExamples(NamedTuple):
    """The targets of the examples that were kept, and their indices in the data."""

    targets: np.ndarray
    indices: np.ndarray


class _CachedBatch(NamedTuple):
    """A file of examples that may be kept. Each array has a row for each of them."""

    file: Path
    targets: np.ndarray
    indices: np.ndarray
    priorities: np.ndarray  # Uniform random numbers. The examples with the lowest are kept.
    is_reserve: np.ndarray  # Whether the example is among the first of one of its labels.


def cache_inputs(
    data: Data | None, name: str, limit: int | None, objective: Objective | None, folder: Path
) -> CachedExamples:
    """Write the inputs of one pass over `data` into `folder`. Every random state is left as it was.

    Args:
        data: The examples.
        name: What errors call them.
        limit: About how many to keep. They are sampled from the whole pass, since a loader may be sorted by class, and
            no label is lost.
        objective: How to read the targets. Without one the data needs none, and any that are not classes become zeros.
        folder: It is emptied first.
    """
    shutil.rmtree(folder, ignore_errors=True)
    reader = BatchReader(data, name, objective)
    rng = np.random.default_rng(0)
    batches: list[_CachedBatch] = []
    label_counts: Counter[object] = Counter()
    n_examples = 0
    threshold = 1.0  # Examples are kept if their priority is below this.
    lowest_priorities = np.zeros(0)

    with closing(iter(reader)) as stream:
        for inputs, targets in stream:
            batch_size = len(targets)
            n_examples += batch_size
            priorities = rng.random(batch_size)
            if limit is not None and reader.n_batches is None:
                # Reservoir sampling: the threshold falls as the stream goes on.
                lowest_priorities = np.sort(np.append(lowest_priorities, priorities))[: limit + 1]
                threshold = lowest_priorities[limit] if len(lowest_priorities) > limit else 1.0
            elif limit is not None and n_examples == batch_size:
                # The first batch shows about how many examples there are. The last may be short, and is not counted.
                n_expected = ((reader.n_batches or 1) - 1) * batch_size
                threshold = limit / max(n_expected, limit)

            is_labelled = objective.labelled(targets) if objective else np.ones(batch_size, bool)
            is_reserve = _select_rare_labels(targets, is_labelled, objective, label_counts)
            rows = np.flatnonzero((is_labelled & (priorities < threshold)) | is_reserve)
            if rows.size:
                file = folder / f"{len(batches):07}.safetensors"
                batches.append(
                    _CachedBatch(file, targets[rows], reader.indices[rows], priorities[rows], is_reserve[rows])
                )
                _write_batch(file, inputs, rows)

            if limit is not None and reader.n_batches is None and n_examples > max(MAX_STREAM, 10 * limit):
                raise InputError(
                    f"{name} has no length and has not ended after {n_examples:,} examples. Its first examples may "
                    "not be representative, so pass a finite sample of it, such as list(itertools.islice(loader, "
                    "100)). If it does end, give it a __len__, or raise max_examples to a tenth of its size."
                )

    if not batches:
        raise InputError(f"{name} has no examples.")
    if len({batch.targets.shape[1:] for batch in batches}) > 1:
        raise InputError(f"The batches of {name} have labels of different shapes.")
    return _drop_surplus(batches, threshold, objective)


def load_inputs(folder: Path) -> Iterator[Inputs]:
    """Load the batches that `cache_inputs` wrote. They are read, not mapped, since Windows deletes no mapped file."""
    files = sorted(folder.glob("[0-9]*.safetensors"))
    if not files:
        raise InputError(f"{folder} has been emptied, so this run can be diagnosed but not continued.")
    return map(_read_batch, files)


def compute_checksum(folder: Path) -> int:
    """Compute a checksum of the inputs that `cache_inputs` wrote, which does not depend on their order."""
    checksum = 0
    for batch in load_inputs(folder):
        for tensor in batch.values():
            if tensor.numel():
                example_bytes = tensor.reshape(len(tensor), -1).view(torch.uint8).numpy()
                checksum += sum(zlib.crc32(row) for row in example_bytes)
    return checksum


def load_trial_batch(folder: Path) -> Inputs:
    """Load a batch to test the model on: the first with several examples, if there is one near the start."""
    return max(islice(load_inputs(folder), 3), key=lambda batch: min(get_batch_size(batch), 16))


def _drop_surplus(batches: list[_CachedBatch], threshold: float, objective: Objective | None) -> CachedExamples:
    """Drop the examples whose priority misses the final `threshold`, unless a label would be left with too few."""
    label_counts: Counter[object] = Counter()
    for batch in batches:  # First count the labels of the examples that stay anyway.
        _select_rare_labels(batch.targets, batch.priorities < threshold, objective, label_counts)

    targets = []
    indices = []
    for batch in batches:
        is_sampled = batch.priorities < threshold
        is_needed = _select_rare_labels(batch.targets, batch.is_reserve & ~is_sampled, objective, label_counts)
        rows = np.flatnonzero(is_sampled | is_needed)
        if not rows.size:
            batch.file.unlink()
        elif rows.size < len(batch.targets):
            _write_batch(batch.file, _read_batch(batch.file), rows)
        targets.append(batch.targets[rows])
        indices.append(batch.indices[rows])
    return CachedExamples(np.concatenate(targets), np.concatenate(indices))


def _select_rare_labels(
    targets: np.ndarray, is_candidate: np.ndarray, objective: Objective | None, label_counts: Counter[object]
) -> np.ndarray:
    """Select the candidates that have a label whose count is still too low, and add them to `label_counts`."""
    is_selected = np.zeros(len(targets), bool)
    if objective is None:
        return is_selected
    examples, labels = objective.list_example_labels(targets)
    for example, label in zip(examples.tolist(), labels.tolist(), strict=True):
        if is_candidate[example] and label_counts[label] < _MIN_EXAMPLES_PER_LABEL:
            is_selected[example] = True
            label_counts[label] += 1
    return is_selected


def _write_batch(file: Path, inputs: Inputs, rows: np.ndarray) -> None:
    write_bytes_atomically(file, save({key: value[rows].contiguous() for key, value in inputs.items()}))


def _read_batch(file: Path) -> Inputs:
    try:
        return load(file.read_bytes())
    except SafetensorError as error:
        raise InputError(f"{file} is damaged: {error}") from error
