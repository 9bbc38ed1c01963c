"""Each format of data as a stream of rows, which can be gone through again and is never held whole."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from pentimento.common import InputError
from pentimento.common.delimited import Delimited
from pentimento.common.tables import column_names
from pentimento.common.text import TextFile
from pentimento.finetuning.data.files import Source

Row: TypeAlias = Mapping[str, Any]
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".parquet")
_BATCH = 256


class Stream(NamedTuple):
    """`rows()` gives each row's place, for messages, and its cells. `size` is about their bytes, or 0 if in memory.

    `features` are those that the `datasets` library has noted of the columns.
    """

    rows: Callable[[], Iterable[tuple[str, Row]]]
    size: int = 0
    features: Row = MappingProxyType({})


def is_running_text(source: Source) -> bool:
    """Whether it is a file that is to be read as one text, by its suffix."""
    if not isinstance(source, Path):
        return False
    if source.suffix.lower() in (".gz", ".zip", ".zst", ".xlsx", ".xls", ".arrow", ".pkl", ".pt", ".pdf", ".docx"):
        raise InputError(f"{source.suffix} files are not read. Give text, JSON Lines, CSV or Parquet.")
    return source.suffix.lower() not in _JSON + _TABLES


def stream_of(source: Source, keys: Sequence[str]) -> Stream:
    """`keys` are names by which to know a header."""
    if not isinstance(source, Path):
        return _in_memory(source)
    if is_running_text(source):
        raise InputError("This kind of model needs a table: a .jsonl, .json, .csv, .tsv or .parquet file.")
    if (suffix := source.suffix.lower()) == ".parquet":
        return _parquet(source)
    file, size = TextFile.in_unicode(source), source.stat().st_size
    if suffix in _JSON:
        return Stream(partial(_json_rows, file), size)
    table = Delimited.of(file, keys, trim=False)
    return Stream(partial(_delimited_rows, table), size)


def pieces(file: TextFile, length: int) -> Stream:
    """Running text in rows of about so many characters, which end between words where there are any."""

    def rows() -> Iterator[tuple[str, Row]]:
        with file.opened() as text:
            rest = ""
            while more := text.read(length):
                piece = rest + more
                cut = max(piece.rfind(" ", length // 2), piece.rfind("\n", length // 2))
                piece, rest = (piece[:cut], piece[cut:]) if cut > 0 else (piece, "")
                yield "the file", {"text": piece}
            yield "the file", {"text": rest}

    return Stream(rows, file.path.stat().st_size)


def _numbered(rows: Iterable[Row], word: str = "row") -> Iterator[tuple[str, Row]]:
    return ((f"{word} {number}", row) for number, row in enumerate(rows, 1))


def _in_memory(rows: Any) -> Stream:
    if not hasattr(rows, "features") or rows.format["type"] == "custom":
        return Stream(partial(_numbered, rows))
    stored = rows.with_format("arrow")
    return Stream(lambda: _arrow_rows(stored.iter(_BATCH)), rows.data.nbytes, features=rows.features.to_dict())


def _parquet(path: Path) -> Stream:
    def rows() -> Iterator[tuple[str, Row]]:
        try:
            yield from _arrow_rows(pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"This is not a readable Parquet file: {error}") from error

    next(rows(), None)
    about = pq.read_metadata(path)
    size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
    noted = json.loads((pq.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    return Stream(rows, size, features=noted.get("info", {}).get("features", {}))


def _arrow_rows(batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[tuple[str, Row]]:
    rows = ((row, kind) for each in batches for kind in [pa.struct(each.schema)] for row in each.to_pylist())
    return _numbered(_as_json(*each) for each in rows)


def _as_json(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives every record all the keys that any has, and holds values of mixed types as JSON text."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _as_json(each, kind[key].type) for key, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(each, kind.value_type) for each in value]
    return json.loads(value) if isinstance(kind, pa.JsonType) and value is not None else value


def _delimited_rows(table: Delimited) -> Iterator[tuple[str, Row]]:
    names = column_names(table.header)
    for part, lines in table.chunks():
        yield from zip(map("line {}".format, lines), part.rename_columns(names).to_pylist(), strict=True)


def _json_rows(file: TextFile) -> Iterator[tuple[str, Row]]:
    values = _json_lines(file) if _has_lines(file.head) else _json_values(file)
    return _numbered(map(_as_row, values), "record")


def _as_row(value: Any) -> Row:
    return value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}


def _has_lines(head: str) -> bool:
    """Whether each line is a record, and not a part of one, or a list of them all."""
    first, _, rest = head.strip().partition("\n")
    with suppress(ValueError):
        return not isinstance(json.loads(first), list) or bool(rest)
    return False


def _json_lines(file: TextFile) -> Iterator[Any]:
    with file.opened() as text:
        for number, line in enumerate(text, 1):
            try:
                yield from [json.loads(line.lstrip("\ufeff"))] if line.strip() else []
            except json.JSONDecodeError as error:
                raise InputError(f"Line {number} is not valid JSON: {error.msg}, at column {error.colno}.") from error


def _json_values(file: TextFile) -> Iterator[Any]:
    """The items of a list, or values one after another."""
    with file.opened() as text:
        encoded = SimpleNamespace(read=lambda size: text.read(size).encode())
        prefix = "item" if file.head.lstrip().startswith("[") else ""
        try:
            yield from ijson.items(encoded, prefix, multiple_values=True, use_float=True)
        except ijson.JSONError as error:
            raise InputError(f"This is not valid JSON: {' '.join(str(error).split()):.200}") from error
