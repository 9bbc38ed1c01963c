"""Reading a table that a user saved. Every cell of a text file stays text here, and rows keep their line numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from pentimento.common.delimited import DelimitedFile
from pentimento.common.errors import InputError, format_list
from pentimento.common.notices import Notice
from pentimento.common.text import TextFile

MAX_BYTES = 2**30


def read_table(source: Path | pd.DataFrame, keys: Sequence[str]) -> tuple[pd.DataFrame, list[Notice]]:
    """Read a table, and give it distinct text for column names. `keys` are names that its header must have.

    The index is named "line" or "row", and counts from 1. The notices are on how the file was read.
    """
    if isinstance(source, Path):
        if not source.is_file():
            raise InputError("There is no such file.")
        if source.suffix.lower() != ".parquet":
            return _read_delimited(source, keys)
        try:
            source = pd.read_parquet(source)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"This is not a readable Parquet file: {error}") from error
    levels = [name for name in source.index.names if name is not None and name not in source.columns]
    table = source.reset_index(levels) if levels else source
    rows = pd.RangeIndex(1, len(table) + 1, name="row")
    return table.set_axis(column_names(table.columns), axis=1).set_axis(rows, axis=0), []


def find_column(wanted: str, names: Iterable[str]) -> str:
    """Find the column that is named `wanted`: exactly, or else as the only match if case is ignored."""
    names = list(names)
    wanted = str(wanted).strip()
    if wanted in names:
        return wanted
    matches = [name for name in names if name.casefold() == wanted.casefold()]
    if len(matches) == 1:
        return matches[0]
    suggestions = matches or get_close_matches(wanted, names, 1)
    hint = f"Did you mean {suggestions[0]!r}?" if suggestions else f"The columns are {format_list(names)}."
    raise InputError(f"There is no column {wanted!r}. {hint}")


def as_text(column: pd.Series) -> pd.Series:
    """Convert a column to trimmed text, with "" where it is empty."""
    return column.astype("string[pyarrow]").fillna("").str.strip()


def _read_delimited(path: Path, keys: Sequence[str]) -> tuple[pd.DataFrame, list[Notice]]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError("This text file is larger than the limit of 1 GiB. Save the table as Parquet.")
    file = DelimitedFile.detect(TextFile.detect(path, MAX_BYTES), keys, trim=True)
    names = column_names(file.header)
    parts, lines = zip(*file.chunks(), strict=True)
    table = pa.concat_tables(parts).rename_columns(names).to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    return table.set_axis(pd.Index(np.concatenate(lines), name="line"), axis=0), file.file.notices


def column_names(header: Iterable[object]) -> list[str]:
    """Trim a header's names, and refuse repeated ones. A column without a name is called as pandas would call it."""
    names = [str(name).strip() or f"Unnamed: {number}" for number, name in enumerate(header)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"More than one column is called {format_list(repeated)}. Rename them.")
    return names
