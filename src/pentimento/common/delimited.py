"""CSV and its kin. pandas reads them; this says which row is the header, and keeps each row's line number."""

import csv
import io
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pentimento.common.errors import InputError
from pentimento.common.text import TextFile

# The header is looked for in this many rows, since instruments and spreadsheets write titles above it.
MAX_TITLE_ROWS = 100
# Columns that are read beyond the widest of those rows, for later rows that end in empty cells.
_SPARE_COLUMNS = 16
# Limits on a chunk, which bound the memory that a large file takes.
_MAX_CHUNK_ROWS = 2000
_MAX_CHUNK_CELLS = 2**22
_TEXT = pd.ArrowDtype(pa.large_string())


def find_header_row(rows: Sequence[Sequence[str]], keys: Iterable[str]) -> tuple[tuple[int, float], int]:
    """Find the first row that names the most `keys`, and is not narrower than the typical row.

    Returns:
        The row's score, by which to compare ways of splitting a file; and its index.
    """
    wanted = {str(key).strip().casefold() for key in keys}
    n_keys = []
    widths = []
    for row in rows:
        names = {cell.strip().casefold() for cell in row}
        n_keys.append(len(wanted & names))
        width = len(names - {""})
        if width and not row[0].strip():  # A column of row numbers may have no name.
            width += 1
        widths.append(width)
    typical_width = statistics.median_high([width for width in widths if width] or [0])
    scores = [(count, min(width, typical_width)) for count, width in zip(n_keys, widths, strict=True)]
    best_score = max(scores)
    return best_score, scores.index(best_score)


@dataclass(frozen=True)
class DelimitedFile:
    """A delimited text file, with what was inferred about its format.

    Attributes:
        n_title_lines: The number of lines above the header.
        max_width: The most cells that a row near the start has.
        trim: Whether cells lose their leading spaces.
        quoted: Whether quotation marks quote cells, and are not just text.
    """

    file: TextFile
    delimiter: str
    n_title_lines: int
    header: list[str]
    max_width: int
    trim: bool
    quoted: bool = True

    @classmethod
    def detect(cls, file: TextFile, keys: Sequence[str], *, trim: bool) -> "DelimitedFile":
        """Infer a file's format, by the delimiter that gives the best header. That should have the names in `keys`."""
        csv.field_size_limit(2**31 - 1)
        delimiters = "\t,;|" if file.path.suffix.lower() == ".tsv" else ",;\t|"  # The first wins a tie.
        candidates = []
        for delimiter in delimiters:
            reader = csv.reader(io.StringIO(file.head, None), delimiter=delimiter, skipinitialspace=trim)
            rows = []
            lines_before = [0]  # A quoted cell may span several lines.
            for row in islice(reader, MAX_TITLE_ROWS):
                rows.append(row)
                lines_before.append(reader.line_num)
            score, header_index = find_header_row(rows, keys)
            max_width = max(len(row) for row in rows[header_index:])
            candidate = cls(file, delimiter, lines_before[header_index], rows[header_index], max_width, trim)
            candidates.append((score, candidate))
        _, best = max(candidates, key=lambda scored: scored[0])
        if best.delimiter == "\t" and _quotes_are_text(file, best.n_title_lines):
            return replace(best, quoted=False)
        return best

    def chunks(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yield the rows in chunks: their cells as text, and the number of each row's last line."""
        width = len(self.header)
        header = pa.array(self.header, pa.large_string())
        last_line = self.n_title_lines
        for table in self._read():
            # All cells go into one array, column after column, so that each step is one call however wide the table.
            cells = pa.chunked_array([part for column in table.columns for part in column.chunks])
            n_rows = len(table)
            shape = (-1, n_rows)  # (n_columns, n_rows)
            n_named_cells = width * n_rows

            line_breaks = np.reshape(pc.count_substring(cells, "\n"), shape).sum(0)
            lines = last_line + np.cumsum(1 + line_breaks)
            last_line = lines[-1]

            is_surplus = np.reshape(pc.not_equal(pc.utf8_trim_whitespace(cells[n_named_cells:]), ""), shape)
            if is_surplus.any():
                row = is_surplus.any(0).argmax()
                n_cells = width + np.flatnonzero(is_surplus[:, row])[-1] + 1
                raise InputError(f"Line {lines[row]} has {n_cells} cells, but the header has {width}.")

            # The header is dropped wherever it is, since files that were joined repeat it.
            column_names = header.take(np.arange(n_named_cells) // n_rows)
            is_data = np.reshape(pc.not_equal(cells[:n_named_cells], column_names), shape).any(0)
            yield table.select(range(width)).filter(is_data), lines[is_data]

    def _read(self) -> Iterator[pa.Table]:
        """Yield chunks of every row from the header on, with all cells as text."""
        with self.file.open() as text:
            for _ in range(self.n_title_lines):
                text.readline()
            try:
                chunks = pd.read_csv(
                    text,
                    sep=self.delimiter,
                    names=range(self.max_width + _SPARE_COLUMNS),
                    quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
                    dtype=_TEXT,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=self.trim,
                    chunksize=min(_MAX_CHUNK_ROWS, _MAX_CHUNK_CELLS // self.max_width + 2),
                    low_memory=False,
                )
                for chunk in chunks:
                    yield pa.Table.from_pandas(chunk, preserve_index=False).replace_schema_metadata()
            except pd.errors.ParserError as error:
                cause = str(error).rpartition("error: ")[2].strip()
                raise InputError(f"A row has too many cells, or a quotation mark is not closed: {cause}.") from error


def _quotes_are_text(file: TextFile, n_title_lines: int) -> bool:
    """Tell whether the quotation marks of a tab-separated file are just text, as in GLUE's files.

    They are if every line has all its tabs, and reading them as quoting would join lines or fail.
    """
    with file.open() as text:
        tab_counts = {line.count("\t") for line in islice(text, n_title_lines, None) if line.strip()}
    if len(tab_counts) > 1:
        return False
    has_tabs = tab_counts != {0}
    with file.open() as text:
        rows = csv.reader(islice(text, n_title_lines, None), delimiter="\t", strict=True)
        try:
            return any(has_tabs and "\t" in cell and "\n" in cell for row in rows for cell in row)
        except csv.Error:
            return True
