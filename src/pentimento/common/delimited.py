"""CSV and its kin. pandas reads them; this says which row is the header, and keeps each row's line number."""

import csv
import io
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pentimento.common.errors import InputError
from pentimento.common.text import TextFile

TITLE_ROWS = 100
_SPARE = 16
"""Columns to spare, for rows further down that end in empty cells."""
_TEXT = pd.ArrowDtype(pa.large_string())


def header_row(rows: Sequence[Sequence[str]], keys: Iterable[str]) -> tuple[tuple[int, float], int]:
    """How well the likeliest header fits, and its place: it is the first that names most `keys`, and is not narrow."""
    wanted, named = {str(key).strip().casefold() for key in keys}, [{c.strip().casefold() for c in r} for r in rows]
    # A column of row numbers may have no name.
    widths = [len(each - {""}) + (any(each) and not row[0].strip()) for row, each in zip(rows, named, strict=True)]
    usual = statistics.median_high([*filter(None, widths)] or [0])
    fits = [(len(wanted & each), min(width, usual)) for each, width in zip(named, widths, strict=True)]
    return max(fits), fits.index(max(fits))


@dataclass(frozen=True)
class Delimited:
    """`title` is the number of lines above the header. No row near the start has more cells than `widest`."""

    file: TextFile
    delimiter: str
    title: int
    header: list[str]
    widest: int
    trim: bool
    quoted: bool = True

    @classmethod
    def of(cls, file: TextFile, keys: Sequence[str], *, trim: bool) -> "Delimited":
        """Without `trim`, cells keep their leading spaces."""
        csv.field_size_limit(2**31 - 1)
        found = []
        for delimiter in "\t,;|" if file.path.suffix.lower() == ".tsv" else ",;\t|":
            reader = csv.reader(io.StringIO(file.head, None), delimiter=delimiter, skipinitialspace=trim)
            rows, ends = zip(*((row, reader.line_num) for row in islice(reader, TITLE_ROWS)), strict=True)
            fit, at = header_row(rows, keys)
            title, widest = (0, *ends)[at], max(map(len, rows[at:]))
            found.append((fit, (delimiter, title, rows[at], widest)))
        layout = max(found, key=lambda each: each[0])[1]
        return cls(file, *layout, trim, layout[0] != "\t" or not _quotes_are_text(file, layout[1]))

    def chunks(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Some rows at a time: their cells as text, and their last lines."""
        width, line, header = len(self.header), self.title, pa.array(self.header, pa.large_string())
        for table in self._read():
            cells = pa.chunked_array([part for column in table.columns for part in column.chunks])
            shape, named = (-1, len(table)), width * len(table)  # (columns, rows)
            lines = line + np.cumsum(1 + np.reshape(pc.count_substring(cells, "\n"), shape).sum(0))
            beyond = np.reshape(pc.not_equal(pc.utf8_trim_whitespace(cells[named:]), ""), shape)
            if beyond.any():
                at = beyond.any(0).argmax()
                count = width + np.flatnonzero(beyond[:, at])[-1] + 1
                raise InputError(f"Line {lines[at]} has {count} cells, and the header {width}.")
            differs = pc.not_equal(cells[:named], header.take(np.arange(named) // len(table)))
            rows = np.reshape(differs, shape).any(0)  # Joined files repeat the header.
            yield table.select(range(width)).filter(rows), lines[rows]
            line = lines[-1]

    def _read(self) -> Iterator[pa.Table]:
        as_text = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": self.trim}
        quoting, size = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE, min(2000, 2**22 // self.widest + 2)
        shape = {"sep": self.delimiter, "names": range(self.widest + _SPARE), "chunksize": size, "low_memory": False}
        with self.file.opened() as text:
            for _ in range(self.title):
                text.readline()
            try:
                for each in pd.read_csv(text, quoting=quoting, dtype=_TEXT, **shape, **as_text):
                    yield pa.Table.from_pandas(each, preserve_index=False).replace_schema_metadata()
            except pd.errors.ParserError as error:
                cause = str(error).rpartition("error: ")[2].strip()
                raise InputError(f"A row has too many cells, or a quotation mark is not closed: {cause}.") from error


def _quotes_are_text(file: TextFile, title: int) -> bool:
    """As in GLUE's files: every line has all its tabs, and as quoting the marks would join lines or make no sense."""
    with file.opened() as text:
        tabs = {line.count("\t") for line in islice(text, title, None) if line.strip()}
    if len(tabs) > 1:
        return False
    with file.opened() as text:
        rows = csv.reader(islice(text, title, None), delimiter="\t", strict=True)
        try:
            return any(tabs != {0} and "\t" in cell and "\n" in cell for row in rows for cell in row)
        except csv.Error:
            return True
