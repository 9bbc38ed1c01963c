"""MATLAB files of any version."""

import warnings
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pymatreader import read_mat

from pentimento.common import InputError, format_list

MAP = "cell_to_index_map"
_UNUSED = ["spatial_footprints_corrected"]  # CellReg stores gigabytes of these beside its map.


def read_variables(path: Path) -> dict[str, Any]:
    """Read the variables by name, with a struct's fields as `struct.field`. Of an array of structs, each is a list."""
    try:
        with warnings.catch_warnings(action="ignore"):  # About objects, which are None here.
            content = read_mat(path, ignore_fields=_UNUSED)
    except Exception as error:  # SciPy and HDF5 raise many kinds on a damaged file.
        raise InputError(f"This is not a readable MATLAB file: {error}") from error
    return _flatten({name: value for name, value in content.items() if not name.startswith("__")})


def read_cell_map(path: Path) -> np.ndarray:
    """Read CellReg's `cell_to_index_map`, from its own file or from one that has only the map."""
    cell_map = find_cell_map(read_variables(path))
    if cell_map is None:
        raise InputError(f"The file has no variable or field named {MAP!r}.")
    return cell_map


def find_cell_map(variables: Mapping[str, object]) -> np.ndarray | None:
    """Return the cell map among a file's variables, if it has one."""
    maps = {name: np.asarray(value) for name, value in variables.items() if name.endswith(MAP)}
    first = next(iter(maps.values()), None)
    if first is not None and any(not np.array_equal(first, other, equal_nan=True) for other in maps.values()):
        raise InputError(f"The file has several cell maps: {format_list(maps)}. Keep only one.")
    return first


def _flatten(struct: Mapping[str, object]) -> dict[str, object]:
    """Replace each nested struct with its fields, named `struct.field`."""
    flat: dict[str, object] = {}
    for name, value in struct.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = _gather_fields(value)
        if isinstance(value, dict):
            for field, field_value in _flatten(value).items():
                flat[f"{name}.{field}"] = field_value
        else:
            flat[name] = value
    return flat


def _gather_fields(items: list[object]) -> dict[str, object]:
    """Turn a list of structs into one struct of lists. An item that lacks a field has an empty array there."""
    structs = [_flatten(item) if isinstance(item, dict) else {} for item in items]
    fields: dict[str, object] = {}
    for field in dict.fromkeys(chain.from_iterable(structs)):
        fields[field] = [struct.get(field, np.empty(0)) for struct in structs]
    return fields
