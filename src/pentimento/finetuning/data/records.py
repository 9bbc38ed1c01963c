"""Finding the columns of a data set, and sampling its rows uniformly."""

import math
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pentimento.common import InputError, Notice, format_list, notice
from pentimento.common.tables import find_column
from pentimento.finetuning.data.formats import LocatedRow, Stream, open_stream
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.notices import Code

# The usual names of columns, in lower case and in order of preference.
TEXT_COLUMNS = ("text", "content", "sentence", "document", "code")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
LABEL_COLUMNS = ("label", "labels")
IMAGE_FILE_COLUMNS = ("image", "img", "image_path", "file_name", "path")

# The usual names of a prompt and its response.
PROMPT_RESPONSE_COLUMNS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
    ("query", "response"),
)

# The usual names of a query and the document that it should retrieve.
QUERY_DOCUMENT_COLUMNS = (
    ("query", "document"),
    ("query", "passage"),
    ("query", "positive"),
    ("anchor", "positive"),
    ("query", "answer"),
    ("question", "answer"),
)

# The usual names of two texts that a classifier reads together.
TEXT_PAIR_COLUMNS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    *QUERY_DOCUMENT_COLUMNS,
)

# Columns that add to a prompt or its response. Others beside a conversation, such as `text`, only repeat it.
PROMPT_PART_COLUMNS = {"system", "history", "tools", "context", "input", "passage", "reasoning"}

# Columns that usually reach a model. To leave one out in silence would score the model on other data than it saw.
MODEL_INPUT_COLUMNS = {
    *TEXT_COLUMNS,
    *CHAT_COLUMNS,
    *PROMPT_PART_COLUMNS,
    *(column for pair in PROMPT_RESPONSE_COLUMNS + TEXT_PAIR_COLUMNS for column in pair),
    "chosen",
    "input_ids",
    "negative",
    "negatives",
    "completions",
}

# The first pass that fetches sampled rows holds about this many bytes of them, so that memory stays bounded.
_FIRST_PASS_BYTES = 2**25

# It fetches at least this many rows, however large they are, since every pass reads the whole source.
_MIN_FIRST_PASS_ROWS = 64

# It fetches at most this many rows, however small they are, since a token budget is usually filled by fewer.
_MAX_FIRST_PASS_ROWS = 8192

# Each later pass fetches this many times the rows of the one before, so that few passes reach every row.
_PASS_GROWTH = 4


class Records:
    """The rows of one data set, which can be searched for columns and sampled without being held in memory.

    A first pass over the stream records the schema of each row: the columns in which it has a cell that is not empty.
    Rows may differ in their schemas. Later passes fetch the rows that are sampled.

    Attributes:
        stream: The rows as they are stored.
        name: The name of the data set in messages.
        columns: Every column that some row fills, in order of first appearance.
        notices: The warnings about this data set. The reader that uses the rows adds to them.
    """

    def __init__(self, stream: Stream, name: str) -> None:
        self.stream = stream
        self.name = name
        self.notices: list[Notice] = []

        schema_ids: dict[tuple[str, ...], int] = {}
        row_schema_ids = array("i")  # This takes four bytes a row, half of what a list would.
        for _, row in self.iter_rows():
            schema_id = schema_ids.setdefault(tuple(row), len(schema_ids))
            row_schema_ids.append(schema_id)
        self._schemas = list(schema_ids)
        self._row_schema_ids = np.asarray(row_schema_ids)  # (n_rows,)

        self.columns = list(dict.fromkeys(column for schema in self._schemas for column in schema))
        if not self.columns:
            raise InputError("It has no rows.")

    def __len__(self) -> int:
        return len(self._row_schema_ids)

    @classmethod
    def read(cls, source: Source, name: str, requested_columns: Iterable[str | None] = ()) -> "Records":
        """Open a source. `requested_columns` are those that the user named, with None for an option not given."""
        expected_columns = [*MODEL_INPUT_COLUMNS, *LABEL_COLUMNS, *IMAGE_FILE_COLUMNS]
        expected_columns += [column for column in requested_columns if column]
        return cls(open_stream(source, expected_columns), name)

    # Finding columns

    def find_column(self, candidates: Sequence[str], requested: str | None = None) -> str | None:
        """Find the column that the user `requested`, or else the first of the `candidates` that exists, in any case."""
        if requested is not None:
            return find_column(requested, self.columns)
        columns_by_lower_case = {column.casefold(): column for column in self.columns}
        for candidate in candidates:
            if candidate in columns_by_lower_case:
                return columns_by_lower_case[candidate]
        return None

    def find_column_pair(self, candidates: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
        """Find the first of the `candidates` of which both columns exist."""
        for first_name, second_name in candidates:
            first = self.find_column([first_name])
            second = self.find_column([second_name])
            if first and second:
                return first, second
        return None

    def find_text_column(self, requested: str | None, besides: str | None = None) -> str:
        """Find the text: the `requested` column, one with a usual name, or the only one `besides` that of the label."""
        other_columns = [column for column in self.columns if column != besides]
        if not other_columns:
            raise InputError(f"It has only the column {besides!r}, and no text for the model to read.")
        column = self.find_column(TEXT_COLUMNS, requested)
        if column:
            return column
        if len(other_columns) == 1 and other_columns[0]:
            return other_columns[0]
        raise InputError(
            f"It is not clear which of {format_list(other_columns)} holds the text. Name it with --text-column."
        )

    def find_text_columns(self, requested: str | None, label_column: str | None) -> list[str]:
        """Find the one text, or the pair of texts, that a classifier reads."""
        if requested is None:
            label_name = str(label_column).casefold()
            pair = self.find_column_pair([candidate for candidate in TEXT_PAIR_COLUMNS if label_name not in candidate])
            if pair is not None:
                return list(pair)
        return [self.find_text_column(requested, besides=label_column)]

    def find_label_column(
        self, candidates: Sequence[str], requested: str | None, input_columns: Collection[str], description: str
    ) -> str | None:
        """Find the column of labels.

        Args:
            candidates: The usual names of the column.
            requested: The name that the user gave, if any.
            input_columns: The columns that the model reads.
            description: What the column holds, for the error message.

        Returns:
            The column, or None if the data has only `input_columns`. The base model's predictions are then the labels,
            and a notice says so.
        """
        column = self.find_column(candidates, requested)
        if column:
            return column
        other_columns = [name for name in self.columns if name not in input_columns]
        if other_columns:
            raise InputError(
                f"It is not clear which of {format_list(other_columns)} holds {description}. Name it with "
                "--label-column. To have the base model label the rows instead, keep only the input columns."
            )
        self.add_notice(Code.LABELLED_BY_OLD_MODEL, [self.name])
        return None

    def check_unread_columns(
        self, columns: Iterable[str], ignored: Collection[str], inputs: Collection[str] = MODEL_INPUT_COLUMNS
    ) -> None:
        """Raise an `InputError` if a column that usually reaches a model would be left out.

        Args:
            columns: The columns that the reader does not use.
            ignored: The columns that the user has allowed to be left out.
            inputs: The names of the columns that usually reach this kind of model, in lower case.
        """
        required = set(inputs) - {column.casefold() for column in ignored}
        unread = sorted(column for column in columns if column.casefold() in required)
        if unread:
            raise InputError(
                f"The model would not be given {format_list(unread)}. Join such a column to the text or the "
                f"prompt if the model should read it, or give --ignore-columns {','.join(unread)} (ignore_columns=)."
            )

    # Notices

    def add_notice(self, code: Code, about: Iterable[object] = (), **fields: object) -> None:
        """Add a notice about this data set, unless it has the same one already."""
        new_notice = notice(code, about, data=self.name, **fields)
        if new_notice not in self.notices:
            self.notices.append(new_notice)

    def report_skipped_rows(self, count: int, reason: str) -> None:
        """Add a notice that `count` rows cannot be scored, if any. In the message, `reason` follows "since"."""
        if count:
            self.add_notice(Code.ROWS_LEFT_OUT, count=count, reason=reason)

    # Reading rows

    def iter_rows(self) -> Iterator[LocatedRow]:
        """Yield every row in its stored order, without its empty cells."""
        for location, row in self.stream.rows():
            yield location, {str(column): cell for column, cell in row.items() if not _is_empty(cell)}

    def iter_shuffled(self, columns: Collection[str], seed: int) -> Iterator[LocatedRow]:
        """Yield the rows that fill any of the `columns`, in a uniformly random order.

        The order does not depend on the format of the source, or on how many rows each pass fetches.
        """
        order = np.random.default_rng(seed).permutation(self._find_rows_with_any(columns))
        n_rows_that_fit = _FIRST_PASS_BYTES * len(self) // (self.stream.n_bytes + 1)
        n_to_fetch = min(max(n_rows_that_fit, _MIN_FIRST_PASS_ROWS), _MAX_FIRST_PASS_ROWS)
        while len(order) > 0:
            yield from self._fetch_rows(order[:n_to_fetch].tolist())
            order = order[n_to_fetch:]
            n_to_fetch *= _PASS_GROWTH

    def _find_rows_with_any(self, columns: Collection[str]) -> np.ndarray:
        """Return the indices of the rows that fill any of the `columns`.

        Other rows are skipped if they only have empty cells there. If they have columns of their own instead, they
        probably hold data under another name, and an `InputError` is raised.
        """
        usable_ids = [index for index, schema in enumerate(self._schemas) if not set(columns).isdisjoint(schema)]
        known_columns = {column for index in usable_ids for column in self._schemas[index]}
        unknown_ids = [index for index, schema in enumerate(self._schemas) if not known_columns.issuperset(schema)]
        if unknown_ids:
            n_rows = np.isin(self._row_schema_ids, unknown_ids).sum()
            unknown_columns = sorted(set(self.columns) - known_columns)
            raise InputError(
                f"{n_rows:,} of its rows have none of the columns {format_list(sorted(columns))}, and have "
                f"{format_list(unknown_columns)} instead. Give those rows the same columns, or remove them."
            )
        return np.flatnonzero(np.isin(self._row_schema_ids, usable_ids))

    def _fetch_rows(self, indices: list[int]) -> list[LocatedRow]:
        """Read the rows at `indices` in one pass, and return them in that order."""
        index_set = set(indices)
        rows_by_index = {index: row for index, row in enumerate(self.iter_rows()) if index in index_set}
        # A row is missing only if the file has become shorter since the first pass.
        return [rows_by_index[index] for index in indices if index in rows_by_index]


def cell_to_text(cell: object, location: str, *, normalize_newlines: bool = True) -> str:
    """Convert a cell that holds a string, a number or nothing to text.

    Args:
        cell: The cell.
        location: The location of its row, for the error message.
        normalize_newlines: Whether to convert the line ends of Windows and of classic Mac OS to those of Unix.
    """
    if cell is None:
        return ""
    if not isinstance(cell, str | int | float | np.number):
        raise InputError(f"Text was expected at {location}, not {cell!r:.60}.")
    # JSON can hold half of a surrogate pair, which tokenizers refuse.
    text = str(cell).encode(errors="replace").decode()
    if normalize_newlines:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text


def compute_document_id(*parts: str | bytes) -> int:
    """Compute a document's id from its content, so that copies of a document fall on the same side of every split."""
    encoded_parts = [part.encode() if isinstance(part, str) else part for part in parts]
    return zlib.crc32(b"\0".join(encoded_parts))


def _is_empty(cell: Any) -> bool:
    """Return whether a cell is missing, blank, or an empty list or dictionary."""
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, float):
        return math.isnan(cell)
    if isinstance(cell, list | dict):
        return not cell
    return cell is None or cell is pd.NA
