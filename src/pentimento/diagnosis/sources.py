"""Opening whatever holds a run: a recorder's folder, an `.npz` file or a dictionary of arrays."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike
from pentimento.diagnosis.run import Run
from pentimento.diagnosis.store import Store

Source = PathLike | Mapping[str, Any]


def open_runs(sources: Source | Sequence[Source]) -> list[list[Run]]:
    """For each repetition, its layers."""
    many = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not many:
        raise InputError("No run was given.")
    names = []
    for number, source in enumerate(many, 1):
        if not isinstance(source, str | os.PathLike | Mapping):
            raise InputError(f"A run is a path or a dictionary of arrays, not a {type(source).__name__}.")
        names.append(f"run {number}" if isinstance(source, Mapping) else os.fspath(source))
    # The same path given twice keeps two distinct names.
    names = [f"{name} ({at + 1})" if name in names[:at] else name for at, name in enumerate(names)]
    return [_layers(source, name) for source, name in zip(many, names, strict=True)]


def readout_layer(layers: list[Run]) -> Run:
    """The layer that the network's own heads read: the last one that has a head, or else the last one."""
    return [layers[-1], *(run for run in layers if any(map(run.logit_rows, run.learned)))][-1]


def _layers(source: Any, name: str) -> list[Run]:
    if isinstance(source, Mapping):
        return [Run(source, name)]
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        store = Store(path)
        return [Run(store.layer(layer), name, layer, store.notes) for layer in store.files]
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not a whole .npz file: it is truncated, or a pickle or other format, which is never loaded."
        )
    try:
        return [Run(np.load(path, allow_pickle=False), name)]
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
