"""MATLAB files of any version."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pymatreader import read_mat

from pentimento.common import InputError, listed

MAP = "cell_to_index_map"
_UNUSED = ["spatial_footprints_corrected"]  # CellReg stores gigabytes of these beside its map.


def read_variables(path: Path) -> dict[str, Any]:
    """By name, with a struct's fields as `struct.field`. Of an array of structs, each field is a list."""
    try:
        with warnings.catch_warnings(action="ignore"):  # About objects, which are None here.
            content = read_mat(path, ignore_fields=_UNUSED)
    except Exception as error:  # SciPy and HDF5 raise many kinds on a damaged file.
        raise InputError(f"This is not a readable MATLAB file: {error}") from error
    return _flat({name: value for name, value in content.items() if not name.startswith("__")})


def read_cell_map(path: Path) -> np.ndarray:
    """CellReg's `cell_to_index_map`, from its own file or from one that has only the map."""
    if (found := map_in(read_variables(path))) is None:
        raise InputError(f"It has no variable or field {MAP!r}.")
    return found


def map_in(variables: Mapping[str, object]) -> np.ndarray | None:
    """Return the cell map among a file's variables, if it has one."""
    maps = {name: np.asarray(value) for name, value in variables.items() if name.endswith(MAP)}
    first = next(iter(maps.values()), None)
    if first is not None and any(not np.array_equal(first, other, equal_nan=True) for other in maps.values()):
        raise InputError(f"It has several cell maps, {listed(maps)}. Keep one.")
    return first


def _flat(struct: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in struct.items():
        if isinstance(value, list) and any(isinstance(each, dict) for each in value):
            entries = [_flat(each) if isinstance(each, dict) else {} for each in value]
            value = {key: [each.get(key, np.empty(0)) for each in entries] for entry in entries for key in entry}
        flat |= {f"{name}.{k}": v for k, v in _flat(value).items()} if isinstance(value, dict) else {name: value}
    return flat
