"""Training runs as cells of a sweep, shared by the studies on CIFAR."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common import InputError
from pentimento.common.images.imageset import ImageSet
from pentimento.common.images.loading import WHERE, read_protocol_data
from pentimento.common.pytorch.device import resolve_device
from pentimento.common.sweep import sweep
from pentimento.papers.training.devices import claimed, workers_for
from pentimento.papers.training.settings import TrainingSettings
from pentimento.papers.training.trainer import train

Measure = Callable[[Path, dict[str, float]], xr.Dataset]
"""Takes a finished run's folder, and the costs that `train` returned."""


class ImageRuns:
    """The data of a study, and where its runs are made. The other `options` are those of `sweep`."""

    def __init__(self, data: Path | None, store: Path, device: str | None = None, **options: Any) -> None:
        if data is None:
            raise InputError(f"Give --data, a folder that holds a cifar10 and a cifar100 folder. {WHERE}")
        if options.get("scheduler") is None:  # A cluster's machines have devices of their own.
            options["workers"] = options.get("workers") or workers_for(resolve_device(device))
        sets = zip(("tasks", "pretraining"), read_protocol_data(data, None, pretrain=True), strict=True)
        self._arrays = {f"{role}_{name}": array for role, images in sets for name, array in vars(images).items()}
        self._store, self._device, self._options = store.resolve(), device, options
        folders = sorted(child.name for child in data.iterdir() if "cifar" in child.name.lower())
        self.described = {"data folders": folders}

    def measure(self, function: Measure, protocols: Sequence[TrainingSettings]) -> list[xr.Dataset]:
        """Train and measure each protocol. A killed run carries on from its last epoch."""
        # The wrapper takes on the function's `stored_as` identity, from which the cells' keys are made.
        cell = update_wrapper(partial(_cell, function, self._store, self._device), function)
        cells = [protocol.described() for protocol in protocols]
        return sweep(cell, cells, arrays=self._arrays, store=self._store / "cells", **self._options)


def run_folder(store: Path, protocol: TrainingSettings, images: ImageSet, pretraining: ImageSet) -> Path:
    """Where a run is recorded: a readable name, and a digest of all that decides the run."""
    key = json.dumps([protocol.described(), images.fingerprint(), pretraining.fingerprint()])
    name = f"{protocol.strategy}-width{protocol.width}-seed{protocol.seed}"
    return store / "runs" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def _cell(
    function: Measure, store: Path, device: str | None, settings: Mapping[str, Any], **arrays: np.ndarray
) -> xr.Dataset:
    protocol = TrainingSettings(**settings)
    images, pretraining = (
        ImageSet(**{name.removeprefix(role): array for name, array in arrays.items() if name.startswith(role)})
        for role in ("tasks_", "pretraining_")
    )
    folder = run_folder(store, protocol, images, pretraining)
    with claimed(resolve_device(device), store) as own:
        costs = train(protocol, images, pretraining, folder, device=own, cache=store / "pretrained")
    return function(folder, costs)
