"""Opening whatever holds a run: a recorder's folder, an `.npz` file or a dictionary of arrays."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pentimento.common import InputError, PathLike
from pentimento.common.errors import check_version
from pentimento.continual.runs.arrays import Arrays, load
from pentimento.continual.runs.checks import checked_run
from pentimento.continual.runs.keys import VERSION_KEY, check_strays, parse_keys
from pentimento.continual.runs.options import ReadOptions
from pentimento.continual.runs.run import Run
from pentimento.continual.runs.store import Store

FORMAT_VERSION = 2

Source = PathLike | Mapping[str, ArrayLike]


def open_runs(
    sources: Source | Sequence[Source], options: ReadOptions | None = None, *, joint: bool = False
) -> list[list[Run]]:
    """Open the layers of each repetition. Only with `joint` may all tasks have been learned in the last phase."""
    many = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not many:
        raise InputError("No run was given.")
    runs: list[list[Run]] = []
    seen: set[object] = set()
    for number, source in enumerate(many, 1):
        if not isinstance(source, str | os.PathLike | Mapping):
            raise InputError(f"A run is a path or a dictionary of arrays, not a {type(source).__name__}.")
        name = f"run {number}" if isinstance(source, Mapping) else os.fspath(source)
        identity = id(source) if isinstance(source, Mapping) else Path(source).resolve()
        if identity in seen:
            raise InputError(f"{name} is given twice, which would make the intervals too narrow. Give each run once.")
        seen.add(identity)
        runs.append(_layers(source, name, options or ReadOptions()))
        if not (joint or runs[-1][0].old_tasks):
            raise InputError(
                f"{name}: Every task's onset is the last phase, as in joint training, so nothing can have been "
                "forgotten. Give it to pentimento compare as a reference, or record a later phase."
            )
    return runs


def _layers(source: Source, name: str, options: ReadOptions) -> list[Run]:
    if isinstance(source, Mapping):
        return [_from_text_keys(source, name, options)]
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        store = Store(path)
        return [_from_store(store, layer, name, options) for layer in store.layers]
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not a whole .npz file: it is truncated, or a pickle or other format, which is never loaded."
        )
    try:
        return [_from_text_keys(np.load(path, allow_pickle=False), name, options)]
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def _from_store(store: Store, layer: str, name: str, options: ReadOptions) -> Run:
    arrays = store.layer(layer, name)
    arrays = arrays.only(dict.fromkeys(key for key in arrays if not options.ignores(str(key))))
    return checked_run(arrays, layer, store.manifest, options.onsets)


def _from_text_keys(given: Mapping[str, ArrayLike], name: str, options: ReadOptions) -> Run:
    if VERSION_KEY in given:
        version = load(lambda: given[VERSION_KEY], name, VERSION_KEY)
        check_version(name, version.item() if version.size == 1 else version.tolist(), FORMAT_VERSION)
    keys, strays = parse_keys((key for key in map(str, given) if not options.ignores(key)), name)
    if not keys:
        raise InputError(f"{name} has no task: no key ends in '/labels_train'. Its keys begin {strays[:5]}.")
    check_strays(strays, {key.task for key in keys}, name)
    return checked_run(Arrays(name, keys, lambda key: given[keys[key]]), onsets=options.onsets)
