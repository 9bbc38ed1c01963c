"""Open whatever holds a run: a recorder's folder, an `.npz` file or a dictionary of arrays."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pentimento.common import InputError, PathLike
from pentimento.common.errors import check_version
from pentimento.continual.runs.arrays import Arrays, load_array
from pentimento.continual.runs.build import build_run
from pentimento.continual.runs.keys import VERSION_KEY, check_unknown_keys, parse_keys
from pentimento.continual.runs.options import ReadOptions
from pentimento.continual.runs.run import Run
from pentimento.continual.runs.store import Store

FORMAT_VERSION = 2

Source = PathLike | Mapping[str, ArrayLike]


def open_runs(
    sources: Source | Sequence[Source], options: ReadOptions | None = None, *, joint: bool = False
) -> list[list[Run]]:
    """Open the layers of each repetition. Only with `joint` may all tasks have been learned in the last phase."""
    source_list = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not source_list:
        raise InputError("No run was given.")
    repetitions = []
    seen_sources: set[object] = set()
    for number, source in enumerate(source_list, 1):
        identity: object
        if isinstance(source, Mapping):
            name = f"run {number}"
            identity = id(source)
        elif isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            identity = Path(source).resolve()
        else:
            raise InputError(f"A run is a path or a dictionary of arrays, not a {type(source).__name__}.")
        if identity in seen_sources:
            raise InputError(f"{name} is given twice, which would make the intervals too narrow. Give each run once.")
        seen_sources.add(identity)

        layers = _open_layers(source, name, options or ReadOptions())
        if not joint and not layers[0].old_tasks:
            raise InputError(
                f"{name}: every task was learned in the last phase, as in joint training, so nothing can have been "
                "forgotten. Give it to pentimento compare as a reference, or record a later phase."
            )
        repetitions.append(layers)
    return repetitions


def _open_layers(source: Source, name: str, options: ReadOptions) -> list[Run]:
    if isinstance(source, Mapping):
        return [_open_mapping(source, name, options)]
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        store = Store(path)
        return [_open_stored_layer(store, layer, name, options) for layer in store.layers]
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not a complete .npz file. It is truncated, or it is a pickle or another format, which is "
            "never loaded."
        )
    try:
        return [_open_mapping(np.load(path, allow_pickle=False), name, options)]
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def _open_stored_layer(store: Store, layer: str, name: str, options: ReadOptions) -> Run:
    arrays = store.layer(layer, name)
    arrays = arrays.select_keys(dict.fromkeys(key for key in arrays if not options.ignores(str(key))))
    return build_run(arrays, layer, store.manifest, options.onsets)


def _open_mapping(mapping: Mapping[str, ArrayLike], name: str, options: ReadOptions) -> Run:
    if VERSION_KEY in mapping:
        version = load_array(lambda: mapping[VERSION_KEY], name, VERSION_KEY)
        check_version(name, version.item() if version.size == 1 else version.tolist(), FORMAT_VERSION)
    keys, unknown_keys = parse_keys((key for key in map(str, mapping) if not options.ignores(key)), name)
    if not keys:
        raise InputError(f"{name} has no task: no key ends in '/labels_train'. Its first keys are {unknown_keys[:5]}.")
    check_unknown_keys(unknown_keys, {key.task for key in keys}, name)
    return build_run(Arrays(name, keys, lambda key: mapping[keys[key]]), onsets=options.onsets)
