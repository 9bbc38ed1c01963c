"""Results are `xarray.Dataset`s that carry their kind, settings and versions, and are saved as NetCDF."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import h5netcdf
import numpy as np
import pandas as pd
import scipy
import xarray as xr

from pentimento.common.errors import InputError, check_version
from pentimento.common.files import PathLike, atomic, write_whole
from pentimento.common.migrations import from_version_1, in_todays_form
from pentimento.common.notices import Notice, said_once
from pentimento.common.version import __version__

FORMAT_VERSION = 2
"""In version 1 every score was an accuracy. Version 2 names the unit, and keeps each warning as data too."""


def stamp(result: xr.Dataset, kind: str, settings: Mapping[str, object], notices: Iterable[Notice] = ()) -> xr.Dataset:
    """Label a result. `kind` is a key of `pentimento.common.report.kinds.REPORTS`.

    NetCDF attributes cannot nest, so the settings, versions, notices and their wording are JSON text.
    """
    versions = {"pentimento": __version__, "numpy": np.__version__, "scipy": scipy.__version__}
    described = {"settings": json.dumps(dict(settings)), "versions": json.dumps(versions)}
    labelled = result.assign_attrs(kind=kind, format_version=FORMAT_VERSION, **described, notices="[]", warnings="[]")
    return with_notices(_as_whole(in_todays_form(labelled)), notices)


def is_whole(result: xr.Dataset) -> bool:
    """Whether this is a result as it was made or read, and not a selection from one or a sum of several."""
    sizes = result.encoding.get("result_sizes")
    return sizes is not None and sizes.items() <= result.sizes.items()


def _as_whole(result: xr.Dataset) -> xr.Dataset:
    result.encoding = result.encoding | {"result_sizes": dict(result.sizes)}
    return result


def with_notices(result: xr.Dataset, notices: Iterable[Notice]) -> xr.Dataset:
    """A stamped result with more to warn of, both as data and in words."""
    said = said_once(notices)
    records = json.loads(result.attrs["notices"]) + [each.record() for each in said]
    words = warnings_of(result) + [str(each) for each in said]
    return result.assign_attrs(notices=json.dumps(records), warnings=json.dumps(words))


def settings_of(result: xr.Dataset) -> dict[str, Any]:
    """The settings that `stamp` stored."""
    return json.loads(result.attrs["settings"])


def warnings_of(result: xr.Dataset) -> list[str]:
    """The notices that `stamp` stored, in words."""
    return json.loads(result.attrs["warnings"])


def save_result(result: xr.Dataset, path: PathLike) -> None:
    """Write a result as NetCDF, for `load_result` or any other reader. The file appears whole or not at all."""
    content = io.BytesIO()
    with h5netcdf.File(content, "w", decode_vlen_strings=True) as file:
        result.dump_to_store(xr.backends.H5NetCDFStore(file, mode="w"))
    write_whole(path, content.getbuffer())


def load_result(path: PathLike) -> xr.Dataset:
    """Read a `result.nc` written by this or any earlier release, in today's form. The file is not changed."""
    try:
        result = xr.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a readable NetCDF result: {error}") from error
    if "kind" not in result.attrs or "format_version" not in result.attrs:
        raise InputError(f"{path} is a NetCDF file, but not a Pentimento result.")
    check_version(path, result.attrs["format_version"], FORMAT_VERSION)
    if result.attrs["format_version"] == 1:
        result = from_version_1(result)
    return _as_whole(in_todays_form(result))


def save_csv(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table, marking text that a spreadsheet would run as a formula with a leading apostrophe."""

    def as_text(cell: object) -> object:
        risky = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if risky and not re.fullmatch(r"[+-]\d*\.?\d+([eE][+-]?\d+)?", str(cell)) else cell

    text = table.select_dtypes(exclude="number").columns
    table = table.assign(**{name: table[name].map(as_text) for name in text})
    with atomic(path) as temporary:
        table.rename(columns=as_text).to_csv(temporary, index=False)


def storable(text: str) -> str:
    """NetCDF ends a text at a zero."""
    return text.replace("\0", "␀")
