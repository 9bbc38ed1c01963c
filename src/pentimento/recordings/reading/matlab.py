"""MATLAB files of any version: one day's arrays, a cell array with an entry for each day, or CellReg's map."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pymatreader import read_mat
from scipy import sparse

from pentimento.core import InputError, listed
from pentimento.core.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.arrays import Session, as_trials

_MAP = "cell_to_index_map"
_FOOTPRINTS = "spatial_footprints_corrected"  # CellReg stores gigabytes of these beside its map.


def read_matlab(path: Path, layout: Layout) -> tuple[list[Session], np.ndarray | None]:
    """The file's days, and its map of cells if it has one. The layout's columns are variables."""
    variables = _variables(path)
    cell_map = _map_in(variables)
    keys = {name: variables[_find(name, variables)] for name in layout.keys}
    labels = keys[layout.labels[0]]
    days = len(labels) if _is_by_day(labels) else None  # type: ignore[arg-type]
    others = {name: value for name, value in variables.items() if name not in {_find(key, variables) for key in keys}}
    name = _find(layout.response_column, variables) if layout.response_column else _only_matrix(others, days)

    def session(title: str, responses: object, own: dict[str, object]) -> Session:
        trials = max(np.shape(own[layout.labels[0]]), default=1)  # type: ignore[call-overload]
        return Session(title, as_trials(responses, trials, repr(name)), own)

    if days is None:
        return [session(path.stem, variables[name], keys)], cell_map
    by_day = {key: _by_day(key, value, days) for key, value in (keys | {name: variables[name]}).items()}
    sessions = [session(str(at + 1), by_day[name][at], {key: by_day[key][at] for key in keys}) for at in range(days)]
    return sessions, cell_map


def read_cell_map(path: Path) -> np.ndarray:
    """CellReg's `cell_to_index_map`, from its own file or from one that has only the map."""
    if (found := _map_in(_variables(path))) is None:
        raise InputError(f"It has no variable or field {_MAP!r}.")
    return found


def _variables(path: Path) -> dict[str, object]:
    """By name, with a struct's fields as `struct.field`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # About objects, of which `_find` speaks if they are needed.
            content = read_mat(path, ignore_fields=[_FOOTPRINTS])
    except Exception as error:  # SciPy and HDF5 raise many kinds on a damaged file.
        raise InputError(f"This is not a readable MATLAB file: {error}") from error
    return _flat({name: value for name, value in content.items() if not name.startswith("__")})


def _flat(struct: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in struct.items():
        flat |= {f"{name}.{k}": v for k, v in _flat(value).items()} if isinstance(value, dict) else {name: value}
    return flat


def _find(wanted: str, variables: Mapping[str, object]) -> str:
    fields = [name for name in variables if name.endswith(f".{wanted}")]
    try:
        name = fields[0] if len(fields) == 1 and wanted not in variables else find_column(wanted, variables)
    except InputError as error:
        raise InputError(str(error).replace("column", "variable", 2)) from None
    if variables[name] is None:
        raise InputError(f"{name!r} is a MATLAB object. Save numbers, or text as cellstr.")
    return name


def _map_in(variables: Mapping[str, object]) -> np.ndarray | None:
    return next((np.asarray(value) for name, value in variables.items() if name.endswith(_MAP)), None)


def _only_matrix(variables: Mapping[str, object], days: int | None) -> str:
    def is_matrix(value: object) -> bool:
        if days is not None:
            return isinstance(value, list) and len(value) == days and np.ndim(value[0]) == 2
        return sparse.issparse(value) or (isinstance(value, np.ndarray) and value.ndim >= 2)

    found = [name for name, value in variables.items() if is_matrix(value) and not name.endswith(_MAP)]
    if len(found) != 1:
        raise InputError(f"Name the responses with --response-column. The variables are {listed(found or variables)}.")
    return found[0]


def _is_by_day(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, list) or np.ndim(each) for each in value)


def _by_day(name: str, value: object, days: int) -> list[object]:
    if isinstance(value, str) or np.isscalar(value):
        return [value] * days
    if not isinstance(value, list | np.ndarray) or len(value) != days:
        raise InputError(f"{name!r} needs an entry for each of the {days} days.")
    return list(value)
