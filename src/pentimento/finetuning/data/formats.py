"""Each format of data as a stream of rows, which can be read many times and is never held in memory whole.

`benchmarks/reading_rows.py` shows why files are not read with the `datasets` library.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from pentimento.common import InputError
from pentimento.common.delimited import DelimitedFile
from pentimento.common.tables import column_names
from pentimento.common.text import TextFile
from pentimento.finetuning.data.sources import Row, Source

LocatedRow: TypeAlias = tuple[str, Row]
"""A row's location for error messages, such as "line 7", and the row."""

# A file with one of these suffixes is read as rows.
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")

# Every other file is read as plain text, so the common binary formats are refused by name.
_UNSUPPORTED_SUFFIXES = (".gz", ".zip", ".zst", ".xlsx", ".xls", ".arrow", ".pkl", ".pt", ".pdf", ".docx")

# Arrow rows become Python objects this many at a time. It is small because a row may hold an image or a recording.
_ARROW_BATCH_SIZE = 256

# With a read buffer, Arrow does not load a whole row group of a Parquet file at once.
_PARQUET_BUFFER_BYTES = 2**20


class Stream(NamedTuple):
    """The rows of one source, in their stored order.

    Attributes:
        rows: A function that starts a new pass over the rows.
        n_bytes: The approximate size of all the rows, or 0 for a list that is in memory already.
        features: The column types that the `datasets` library stored with the rows, such as the names of classes.
    """

    rows: Callable[[], Iterable[LocatedRow]]
    n_bytes: int = 0
    features: Mapping[str, Any] = MappingProxyType({})


def is_text_file(source: Source) -> bool:
    """Return whether `source` is a file that is read as one long text and not as rows. Its suffix decides."""
    if not isinstance(source, Path):
        return False
    suffix = source.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{source.suffix} files are not supported. Give text, JSON Lines, CSV or Parquet.")
    return suffix not in _JSON_SUFFIXES + _TABLE_SUFFIXES


def open_stream(source: Source, expected_columns: Sequence[str]) -> Stream:
    """Open a source that holds rows.

    Args:
        source: A JSON, JSON Lines, CSV, TSV or Parquet file, or rows in memory.
        expected_columns: Likely column names, by which the header of a CSV file is told from a title above it.
    """
    if not isinstance(source, Path):
        return _stream_from_memory(source)
    if is_text_file(source):
        raise InputError("This kind of model needs a table: a .jsonl, .json, .csv, .tsv or .parquet file.")
    suffix = source.suffix.lower()
    if suffix == ".parquet":
        return _stream_parquet(source)

    file = TextFile.detect_unicode(source)
    n_bytes = source.stat().st_size
    if suffix in _JSON_SUFFIXES:
        return Stream(partial(_iter_json_rows, file), n_bytes)
    table = DelimitedFile.detect(file, expected_columns, trim=False)
    return Stream(partial(_iter_delimited_rows, table), n_bytes)


def stream_text_chunks(file: TextFile, length: int) -> Stream:
    """Open a plain text file as rows with one column, "text", of about `length` characters."""
    return Stream(partial(_iter_text_chunks, file, length), file.path.stat().st_size)


def _number_rows(rows: Iterable[Row], unit: str = "row") -> Iterator[LocatedRow]:
    """Give each row its location, counting from 1."""
    for number, row in enumerate(rows, start=1):
        yield f"{unit} {number}", row


# Plain text and CSV


def _iter_text_chunks(file: TextFile, length: int) -> Iterator[LocatedRow]:
    """Yield chunks of about `length` characters, which end between two words where that is possible."""
    with file.open() as handle:
        remainder = ""
        for block in iter(partial(handle.read, length), ""):
            text = remainder + block
            last_space = text.rfind(" ", length // 2)
            last_newline = text.rfind("\n", length // 2)
            end = max(last_space, last_newline)
            if end <= 0:  # Some languages put no spaces between words.
                end = len(text)
            remainder = text[end:]
            yield "the file", {"text": text[:end]}
        yield "the file", {"text": remainder}


def _iter_delimited_rows(table: DelimitedFile) -> Iterator[LocatedRow]:
    """Yield the rows of a CSV or TSV file. Every cell is a string."""
    columns = column_names(table.header)
    for chunk, line_numbers in table.chunks():
        rows = chunk.rename_columns(columns).to_pylist()
        for line_number, row in zip(line_numbers, rows, strict=True):
            yield f"line {line_number}", row


# Arrow: Parquet files and `datasets.Dataset`


def _stream_from_memory(dataset: Any) -> Stream:
    """Open a list of rows or a `datasets.Dataset`."""
    if not hasattr(dataset, "features"):
        return Stream(partial(_number_rows, dataset))
    # A transform, as set by `with_transform`, runs only if the rows are read through the data set itself.
    if dataset.format["type"] == "custom":
        return Stream(partial(_number_rows, dataset), features=_find_untransformed_features(dataset))

    # The Arrow format leaves images and audio encoded, as they are in a Parquet file.
    arrow_dataset = dataset.with_format("arrow")

    def iter_rows() -> Iterator[LocatedRow]:
        return _number_rows(_iter_arrow_rows(arrow_dataset.iter(_ARROW_BATCH_SIZE)))

    return Stream(iter_rows, dataset.data.nbytes, dataset.features.to_dict())


def _find_untransformed_features(dataset: Any) -> dict[str, Any]:
    """Return the features of the columns that a data set's transform leaves as they are, judged by its first rows."""
    first_rows = dataset.with_format("arrow")[:_ARROW_BATCH_SIZE].to_pylist()
    features = dataset.features.to_dict()
    for stored_row, row in zip(first_rows, dataset, strict=False):
        for column, stored_cell in stored_row.items():
            cell = row.get(column)
            if repr(cell) != repr(stored_cell):  # A transform may give arrays, which `!=` compares item by item.
                features.pop(column, None)
    return features


def _stream_parquet(path: Path) -> Stream:
    """Open a Parquet file, with the features that `datasets` stored in its schema, if any."""
    # Read one row first, so that a file which is not Parquet is refused with an `InputError`.
    next(_iter_parquet_rows(path), None)

    file_metadata = pq.read_metadata(path)
    n_bytes = sum(file_metadata.row_group(index).total_byte_size for index in range(file_metadata.num_row_groups))
    schema_metadata = pq.read_schema(path).metadata or {}
    dataset_info = json.loads(schema_metadata.get(b"huggingface", "{}")).get("info", {})
    return Stream(partial(_iter_parquet_rows, path), n_bytes, dataset_info.get("features", {}))


def _iter_parquet_rows(path: Path) -> Iterator[LocatedRow]:
    """Yield the rows of a Parquet file."""
    try:
        file = pq.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        yield from _number_rows(_iter_arrow_rows(file.iter_batches(_ARROW_BATCH_SIZE)))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"This is not a readable Parquet file: {error}") from error


def _iter_arrow_rows(batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[Row]:
    """Yield the rows of Arrow batches as they would be read from JSON."""
    for batch in batches:
        row_type = pa.struct(batch.schema)
        for row in batch.to_pylist():
            yield _restore_json_value(row, row_type)


def _restore_json_value(value: Any, arrow_type: pa.DataType) -> Any:
    """Undo what Arrow does to fit a JSON value into a column of one type.

    Arrow gives every dictionary all the keys that any other has, and stores values of mixed types as JSON text. A chat
    template would write both into the prompt.
    """
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        return {key: _restore_json_value(item, arrow_type[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_restore_json_value(item, arrow_type.value_type) for item in value]
    if isinstance(arrow_type, pa.JsonType) and value is not None:
        return json.loads(value)
    return value


# JSON and JSON Lines


def _iter_json_rows(file: TextFile) -> Iterator[LocatedRow]:
    """Yield the rows of a JSON or JSON Lines file. Its content, not its suffix, says which of the two it is."""
    values = _iter_json_lines(file) if _is_json_lines(file.head) else _iter_json_values(file)
    return _number_rows(map(_json_value_to_row, values), unit="record")


def _json_value_to_row(value: Any) -> Row:
    """Return an object as it is, a bare list as a conversation, and anything else as a text."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return {"messages": value}
    return {"text": value}


def _is_json_lines(file_start: str) -> bool:
    """Return whether each line is one row, and neither a part of a row nor the list of all rows."""
    first_line, _, other_lines = file_start.strip().partition("\n")
    try:
        first_value = json.loads(first_line)
    except ValueError:
        return False
    is_list_of_all_rows = isinstance(first_value, list) and not other_lines
    return not is_list_of_all_rows


def _iter_json_lines(file: TextFile) -> Iterator[Any]:
    """Yield the value on each line that is not blank."""
    with file.open() as handle:
        for line_number, line in enumerate(handle, start=1):
            if not line.strip():
                continue
            try:
                # Files that were concatenated can have a byte-order mark at the start of any line.
                value = json.loads(line.lstrip("\ufeff"))
            except json.JSONDecodeError as error:
                raise InputError(
                    f"Line {line_number} is not valid JSON: {error.msg}, at column {error.colno}."
                ) from error
            yield value


def _iter_json_values(file: TextFile) -> Iterator[Any]:
    """Yield the items of a top-level list, or else the top-level values one after another."""
    prefix = "item" if file.head.lstrip().startswith("[") else ""
    with file.open() as handle:
        # ijson reads UTF-8 bytes, and the file may be in UTF-16.
        utf8_reader = SimpleNamespace(read=lambda size: handle.read(size).encode())
        try:
            yield from ijson.items(utf8_reader, prefix, multiple_values=True, use_float=True)
        except ijson.JSONError as error:
            reason = " ".join(str(error).split())
            raise InputError(f"This is not valid JSON: {reason:.200}") from error
