"""A data file as rows, and finding the columns that matter in it."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pentimento.core import InputError, listed
from pentimento.core.tables import find_column, read_table, read_text

TEXTS = ("text", "content", "sentence", "document", "code")
CHATS = ("messages", "conversations", "conversation")
PROMPTED = (
    ("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"),
    ("question", "answer"), ("input", "output"),
)  # fmt: skip
QUERIED = (
    ("query", "document"), ("query", "passage"), ("query", "positive"), ("anchor", "positive"), ("query", "answer"),
    ("question", "answer"),
)  # fmt: skip
COMPARED = (("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"))
LABELS, IMAGES = ("label", "labels"), ("image", "img", "image_path", "file_name", "path")
_KNOWN = (*TEXTS, *CHATS, *LABELS, *IMAGES, *(name for pair in PROMPTED + QUERIED + COMPARED for name in pair))
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Records:
    """The rows of a file. The table's index is what a message calls each: its line, or its row."""

    table: pd.DataFrame

    @classmethod
    def read(cls, path: Path, named: Iterable[str | None] = ()) -> "Records":
        """JSON Lines, a JSON list, CSV or Parquet. `named` are columns that the user has asked for."""
        if path.suffix.lower() in _JSON:
            return cls(_json_table(read_text(path)))
        if path.suffix.lower() not in _TABLES:
            raise InputError("This kind of model needs a table: a .jsonl, .json, .csv, .tsv or .parquet file.")
        return cls(read_table(path, [*_KNOWN, *filter(None, named)], trim=False))

    def column(self, usual: Sequence[str], named: str | None = None) -> str | None:
        """The column that the user named, or else the first of the `usual` names that is there."""
        if named is not None:
            return find_column(named, self.table.columns)
        present = {name.casefold(): name for name in self.table.columns}
        return next((present[name] for name in usual if name in present), None)

    def pair(self, usual: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
        """The first of the `usual` pairs of columns that is there."""
        found = ((self.column([one]), self.column([other])) for one, other in usual)
        return next(((one, other) for one, other in found if one and other), None)

    def text_column(self, named: str | None, besides: str | None = None) -> str:
        others = [name for name in self.table.columns if name != besides]
        if column := self.column(TEXTS, named) or (others[0] if len(others) == 1 else None):
            return column
        raise InputError(f"It is not clear which of {listed(others)} holds the text. Name it with --text-column.")

    def shuffled(self, columns: Sequence[str], seed: int) -> Iterator[tuple[str, list[Any]]]:
        """Each row's name and its cells, with None for the empty ones. Rows that are all empty are passed over."""
        values = [self.table[name].to_numpy(object) for name in columns]
        filled = [at for at, row in enumerate(zip(*values, strict=True)) if not all(map(_is_empty, row))]
        for at in np.random.default_rng(seed).permutation(np.array(filled, int)):
            cells = [None if _is_empty(each[at]) else each[at] for each in values]
            yield f"{self.table.index.name} {self.table.index[at]}", cells


def is_running_text(path: Path) -> bool:
    """Whether a file is to be read as one text, by its suffix."""
    if path.suffix.lower() in (".gz", ".zip", ".zst", ".xlsx", ".xls", ".arrow", ".pkl", ".pt", ".pdf", ".docx"):
        raise InputError(f"{path.suffix} files are not read. Give text, JSON Lines, CSV or Parquet.")
    return path.suffix.lower() not in _JSON + _TABLES


def as_text(cell: object, where: str) -> str:
    """A cell's text, with the line ends of Unix, on which models are trained."""
    if not isinstance(cell, str | int | float | np.number | None):
        raise InputError(f"Text was expected at {where}, not {cell!r:.60}.")
    text = "" if cell is None else str(cell)
    return text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def identity(*parts: str | bytes) -> int:
    """The same for the same content, so that copies of a document fall on one side of every split."""
    return zlib.crc32(b"\0".join(part.encode() if isinstance(part, str) else part for part in parts))


def _is_empty(cell: object) -> bool:
    return cell is None or cell is pd.NA or (isinstance(cell, str) and not cell.strip()) or _is_nan(cell)


def _is_nan(cell: object) -> bool:
    return isinstance(cell, float) and cell != cell


def _json_table(text: str) -> pd.DataFrame:
    """Values one after another, as JSON Lines has them, or in one list."""
    rows: list[Any] = []
    decoder, at, whitespace = json.JSONDecoder(), 0, json.decoder.WHITESPACE  # type: ignore[attr-defined]
    while (at := whitespace.match(text, at).end()) < len(text):
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InputError(f"Line {error.lineno} is not valid JSON: {error.msg}, at column {error.colno}.") from error
        rows.append(value)
    if len(rows) == 1 and isinstance(rows[0], list):
        rows = rows[0]
    named = [row if isinstance(row, dict) else {"messages" if isinstance(row, list) else "text": row} for row in rows]
    return pd.DataFrame(named, pd.RangeIndex(1, len(rows) + 1, name="record"), dtype=object)
