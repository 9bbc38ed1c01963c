"""Results are `xarray.Dataset`s that carry their kind, settings and versions, and are saved as NetCDF."""

import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import h5netcdf
import numpy as np
import pandas as pd
import scipy
import xarray as xr
from numpy.typing import ArrayLike

from pentimento.common.errors import InputError, check_version
from pentimento.common.files import PathLike, atomic_write, write_bytes_atomically
from pentimento.common.migrations import FORMAT_VERSION, migrate_result
from pentimento.common.notices import Notice, merge_notices
from pentimento.common.version import __version__

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet runs a cell that begins with one of these as a formula."""

_SIGNED_NUMBER = re.compile(r"[+-]\d*\.?\d+([eE][+-]?\d+)?")
"""Text that begins like a formula, but that a spreadsheet only reads as a number."""


def add_metadata(
    result: xr.Dataset, kind: str, settings: Mapping[str, object], notices: Iterable[Notice] = ()
) -> xr.Dataset:
    """Add the attributes that every result has.

    NetCDF attributes cannot nest, so the settings, versions, notices and warnings are stored as JSON text.

    Args:
        result: The variables that were computed.
        kind: A key of `pentimento.common.report.kinds.REPORTS`.
        settings: The options that the result was computed with.
        notices: What to warn the user of.
    """
    versions = {"pentimento": __version__, "numpy": np.__version__, "scipy": scipy.__version__}
    result = result.assign_attrs(
        kind=kind,
        format_version=FORMAT_VERSION,
        settings=json.dumps(dict(settings)),
        versions=json.dumps(versions),
        notices="[]",
        warnings="[]",
    )

    return add_notices(_record_sizes(result), notices)


def make_interval_variables(name: str, dims: str | Sequence[str], intervals: ArrayLike) -> dict[str, xr.Variable]:
    """Build the variables `<name>_low` and `<name>_high`, in which a result stores the interval of `name`.

    Args:
        name: The variable that the intervals belong to.
        dims: Its dimensions.
        intervals: Shape (*dims, 2), with the low end first.
    """
    ends = np.asarray(intervals)
    return {f"{name}_low": xr.Variable(dims, ends[..., 0]), f"{name}_high": xr.Variable(dims, ends[..., 1])}


def is_complete_result(result: xr.Dataset) -> bool:
    """Tell whether a result is as it was made or loaded, and not a selection from one or a sum of several."""
    original_sizes = result.encoding.get("result_sizes")
    return original_sizes is not None and original_sizes.items() <= result.sizes.items()


def _record_sizes(result: xr.Dataset) -> xr.Dataset:
    """Remember the size of each dimension, for `is_complete_result`. The encoding is not written to files."""
    result.encoding = result.encoding | {"result_sizes": dict(result.sizes)}
    return result


def add_notices(result: xr.Dataset, notices: Iterable[Notice]) -> xr.Dataset:
    """Add notices to a stamped result, both as data and in words."""
    records = json.loads(result.attrs["notices"])
    messages = get_warnings(result)
    for notice in merge_notices(notices):
        records.append(notice.record())
        messages.append(str(notice))
    return result.assign_attrs(notices=json.dumps(records), warnings=json.dumps(messages))


def get_settings(result: xr.Dataset) -> dict[str, Any]:
    """Return the settings that `add_metadata` stored."""
    return json.loads(result.attrs["settings"])


def get_warnings(result: xr.Dataset) -> list[str]:
    """Return the notices that `add_metadata` stored, in words."""
    return json.loads(result.attrs["warnings"])


def save_result(result: xr.Dataset, path: PathLike) -> None:
    """Write a result as NetCDF, for `load_result` or any other reader. The file appears whole or not at all."""
    content = io.BytesIO()
    with h5netcdf.File(content, "w", decode_vlen_strings=True) as file:
        result.dump_to_store(xr.backends.H5NetCDFStore(file, mode="w"))
    write_bytes_atomically(path, content.getbuffer())


def load_result(path: PathLike) -> xr.Dataset:
    """Read a `result.nc` written by this or any earlier release, in today's form. The file is not changed."""
    try:
        result = xr.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a readable NetCDF result: {error}") from error
    if "kind" not in result.attrs or "format_version" not in result.attrs:
        raise InputError(f"{path} is a NetCDF file, but not a Pentimento result.")
    check_version(path, result.attrs["format_version"], FORMAT_VERSION)
    return _record_sizes(migrate_result(result))


def save_csv(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table, marking text that a spreadsheet would run as a formula with a leading apostrophe."""
    text_columns = table.select_dtypes(exclude="number").columns
    table = table.assign(**{name: table[name].map(_escape_formula) for name in text_columns})
    table = table.rename(columns=_escape_formula)
    with atomic_write(path) as temporary:
        table.to_csv(temporary, index=False)


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def escape_null_characters(text: str) -> str:
    """Replace null characters, at which NetCDF would cut the text off."""
    return text.replace("\0", "␀")
