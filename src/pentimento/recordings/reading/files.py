"""Tables in text, Parquet and Excel files, NumPy's arrays, and the way in for formats that are not read."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pentimento.common import InputError, Notice, format_list, warn
from pentimento.common.delimited import MAX_TITLE_ROWS, find_header_row
from pentimento.common.tables import as_text, read_table

_AS_TABLE = "Save it as CSV or Parquet, with a row for each trial."
_AS_ARRAYS = "Load each day's trials as an array, and give them to pentimento.trial_table."
_RAW = "Reduce each trial to one number a channel, or convert it to NWB."
_UNSUPPORTED_FORMATS = {
    ("an old Excel workbook", "Save it as .xlsx or CSV."): (".xls", ".xlsb"),
    ("a spreadsheet of another program", "Save it as .xlsx or CSV."): (".ods", ".numbers"),
    ("an archive of NumPy arrays", _AS_ARRAYS): (".npz",),
    ("an HDF5 file", _AS_ARRAYS): (".h5", ".hdf5", ".hdf", ".nc"),
    ("a pickle, which could run code", _AS_TABLE): (".pkl", ".pickle", ".p", ".joblib", ".pt"),
    ("JSON", _AS_TABLE): (".json", ".jsonl"),
    ("an Arrow file", _AS_TABLE): (".feather", ".arrow"),
    ("a statistics program's file", _AS_TABLE): (".rds", ".rda", ".rdata", ".sav", ".dta"),
    ("an archive", "Unpack it first."): (".zip", ".gz", ".bz2", ".xz", ".7z", ".tar"),
    ("a raw recording", _RAW): (".edf", ".bdf", ".fif", ".abf", ".nev", ".ns5", ".plx", ".rhd", ".tif", ".tiff"),
}
_SUPPORTED_FORMATS = "Trials are read from CSV, TSV, Parquet, .xlsx, .mat, .npy and .nwb."


def read_sheets(path: Path, keys: Sequence[str]) -> tuple[dict[str, pd.DataFrame], list[Notice]]:
    """Read a file's tables, with notices. Only a workbook can have several, which are named after its sheets."""
    suffix = path.suffix.lower()
    for (name, advice), suffixes in _UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise InputError(f"This is {name} ({suffix}). {advice} {_SUPPORTED_FORMATS}")
    if suffix in (".xlsx", ".xlsm"):
        return _read_workbook(path, keys), []
    try:
        table, notices = read_table(path, keys)
        return {"": table}, notices
    except InputError as error:
        if suffix in (".csv", ".tsv", ".txt", ".parquet"):
            raise
        raise InputError(
            f"Files of type {suffix!r} are read as text, which failed. {error} {_SUPPORTED_FORMATS}"
        ) from None


def read_sheet(path: Path, keys: Sequence[str]) -> pd.DataFrame:
    """Read a file's only table, without empty rows at its end. Others may stand for frames that have no value."""
    tables, notices = read_sheets(path, keys)
    if len(tables) > 1:
        raise InputError(
            f"The workbook has the sheets {format_list(tables)}. With frames or a label file, give a separate file for "
            "each day."
        )
    for finding in notices:
        warn(finding.with_place(str(path)))
    table = tables[""]
    filled = (table.notna() & (table != "")).fillna(False).any(axis=1).astype(bool)
    up_to_last_filled = filled[::-1].cummax()[::-1]
    return table[up_to_last_filled]


def read_array(path: Path) -> np.ndarray:
    """Map a NumPy file into memory. A pickle in it is refused."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path.name} is not a readable array of numbers or text. {error}") from error


def _read_workbook(path: Path, keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Read the sheets whose header names most of the keys. Others are notes, unless they have the same channels."""
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and validation rules.
            sheets = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False, engine="openpyxl")
    except Exception as error:  # The archive, its XML and openpyxl each raise their own.
        raise InputError(f"This is not a readable Excel workbook: {error}") from error
    headers = {}  # By sheet: the header's row, and its names.
    for name, sheet in sheets.items():
        rows = [list(as_text(row)) for _, row in sheet.head(MAX_TITLE_ROWS).iterrows()]
        if rows:
            _, number = find_header_row(rows, keys)
            headers[name] = number, {cell.casefold() for cell in rows[number]} - {""}
    if not headers:
        raise InputError("This workbook is empty.")

    wanted = {key.strip().casefold() for key in keys}
    fullest = max((names for _, names in headers.values()), key=lambda names: len(wanted & names))
    tables = {}
    for name, (number, names) in headers.items():
        sheet = sheets[name]
        if len(wanted & names) == len(wanted & fullest):
            table, _ = read_table(sheet.iloc[number + 1 :].set_axis(as_text(sheet.iloc[number]), axis=1), keys)
            tables[str(name)] = table.set_axis(table.index + number + 1)
        elif len(names & fullest) > len(fullest) / 2:
            lacking = format_list(sorted((wanted & fullest) - names))
            raise InputError(f"Sheet {name!r} has the channels, but no column {lacking}. Add it, or remove the sheet.")
    return tables if len(tables) > 1 else {"": next(iter(tables.values()))}
