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
from pentimento.common.images.loading import CIFAR_SOURCES, read_protocol_data
from pentimento.common.pytorch.device import resolve_device
from pentimento.common.sweep import sweep
from pentimento.papers.training.devices import claim_device, count_workers
from pentimento.papers.training.settings import TrainingSettings
from pentimento.papers.training.trainer import train

Measure = Callable[[Path, dict[str, float]], xr.Dataset]
"""A function that takes a finished run's folder, and the costs that `train` returned."""


class ImageRuns:
    """The data of a study, and where its runs are made. The other `options` are those of `sweep`."""

    def __init__(self, data: Path | None, store: Path, device: str | None = None, **options: Any) -> None:
        if data is None:
            raise InputError(f"Give --data, a folder that holds a cifar10 and a cifar100 folder. {CIFAR_SOURCES}")
        if options.get("scheduler") is None:  # A cluster's machines have devices of their own.
            options["workers"] = options.get("workers") or count_workers(resolve_device(device))
        task_images, pretraining_images = read_protocol_data(data, None, pretrain=True)
        self._arrays = {f"tasks_{name}": array for name, array in vars(task_images).items()}
        self._arrays |= {f"pretraining_{name}": array for name, array in vars(pretraining_images).items()}
        self._store = store.resolve()
        self._device = device
        self._options = options
        folders = sorted(child.name for child in data.iterdir() if "cifar" in child.name.lower())
        self.data_settings = {"data folders": folders}

    def measure(self, function: Measure, protocols: Sequence[TrainingSettings]) -> list[xr.Dataset]:
        """Train and measure each protocol. A killed run carries on from its last epoch."""
        # The wrapper takes on the function's `stored_as` identity, from which the cells' keys are made.
        cell = update_wrapper(partial(_train_and_measure, function, self._store, self._device), function)
        cells = [protocol.to_stored_settings() for protocol in protocols]
        return sweep(cell, cells, arrays=self._arrays, store=self._store / "cells", **self._options)


def _name_run_folder(store: Path, protocol: TrainingSettings, images: ImageSet, pretraining: ImageSet) -> Path:
    """Name the folder in which a run is recorded: a readable part, and a digest of all that decides the run."""
    key = json.dumps([protocol.to_stored_settings(), images.fingerprint(), pretraining.fingerprint()])
    name = f"{protocol.strategy}-width{protocol.width}-seed{protocol.seed}"
    return store / "runs" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def _train_and_measure(
    function: Measure, store: Path, device: str | None, settings: Mapping[str, Any], **arrays: np.ndarray
) -> xr.Dataset:
    protocol = TrainingSettings(**settings)
    images = _unpack_images(arrays, "tasks_")
    pretraining = _unpack_images(arrays, "pretraining_")
    folder = _name_run_folder(store, protocol, images, pretraining)
    with claim_device(resolve_device(device), store) as claimed_device:
        costs = train(protocol, images, pretraining, folder, device=claimed_device, cache=store / "pretrained")
    return function(folder, costs)


def _unpack_images(arrays: Mapping[str, np.ndarray], prefix: str) -> ImageSet:
    return ImageSet(**{name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)})
