"""Examples for a classifier: texts, pairs of texts or images, each with its class."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from pentimento.checkpoints.data.corpus import UNSCORED, Example
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.data.records import COMPARED, IMAGES, LABELS, Records, as_text, identity
from pentimento.core import Code, InputError, listed

IMAGE_TOKENS = 32
"""What an image counts as, in a budget of tokens and in a batch."""


def labelled_texts(records: Records, names: list[str], takes: Preprocessing, how: Sampling) -> Iterator[Example]:
    """A text, or a pair, is cut short at `how.longest` tokens, or at the tokenizer's own limit."""
    label, named = _label_column(records, names, how.label_column), how.text_column
    pair = records.pair([each for each in COMPARED if label.casefold() not in each]) if named is None else None
    columns = pair or [records.text_column(named, besides=label)]
    records.note_unread(set(records.columns) - {label, *columns} if named is None else ())
    longest = min(how.longest, takes.processor.model_max_length)
    encode = takes.encoder or partial(_encoded, takes.processor)
    padding = getattr(takes.config.get_text_config(), "pad_token_id", None)
    for where, row, cells in _rows(records, names, label, columns, how.seed):
        if all(cell is None for cell in cells):
            records.note(Code.LABEL_ALONE)
            continue
        texts = [as_text(cell, where) for cell in cells]
        inputs = encode(texts, longest)
        inputs = {key: each[0] for key, each in inputs.items() if isinstance(each, Tensor)}
        last = max((at for at, each in enumerate(inputs["input_ids"].tolist()) if each != padding), default=0)
        yield Example(inputs, _answer(row, last, len(inputs["input_ids"])), identity(*texts))


def labelled_images(
    records: Records, names: list[str], folder: Path, named: str | None, seed: int
) -> Iterator[Example]:
    """An image is its bytes, as Hugging Face's Parquet files have them, or a path from `folder`. It stays encoded."""
    if (column := records.column(IMAGES)) is None:
        raise InputError(f"None of its columns is called {' or '.join(IMAGES)}.")
    for where, row, (cell,) in _rows(records, names, _label_column(records, names, named), [column], seed):
        source = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
        if isinstance(source, Image.Image):
            ImageOps.exif_transpose(source).convert("RGB").save(saved := io.BytesIO(), "png")
            source = saved.getvalue()
        try:
            content = source if isinstance(source, bytes) else (folder / str(source).strip()).read_bytes()
            _decoded(content)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"The image at {where} cannot be read: {error}") from error
        yield Example(content, _answer(row, IMAGE_TOKENS - 1, IMAGE_TOKENS), identity(content))


def pixels(processor: Any) -> Callable[[Sequence[bytes]], dict[str, Tensor]]:
    """A corpus's `prepare` for encoded images."""
    return lambda contents: dict(processor([_decoded(each) for each in contents], return_tensors="pt"))


def _decoded(content: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")


def _encoded(tokenizer: Any, texts: Sequence[str], longest: int) -> dict[str, Tensor]:
    return tokenizer(*texts, truncation=True, max_length=longest, return_tensors="pt")


def _answer(row: int, place: int, length: int) -> Tensor:
    """A decoder's head reads the last token that is not padding. An encoder's has pooled the tokens already."""
    return torch.tensor([row if at == place else UNSCORED for at in range(length)])


def _label_column(records: Records, names: list[str], named: str | None) -> str:
    """The one that is named or usual, or else the only one that holds nothing but the model's class names."""
    if column := records.column(LABELS, named):
        return column
    known, rows = {name.casefold() for name in names}, [row for _, row in islice(records.rows(), 200)]
    found = {name: {_label(row[name]).casefold() for row in rows if name in row} for name in records.columns}
    fitting = [name for name, values in found.items() if values and values <= known]
    if len(fitting) != 1:
        raise InputError(f"It is not clear which of {listed(found)} holds the class. Name it with --label-column.")
    return fitting[0]


def _rows(
    records: Records, names: list[str], label: str, columns: Sequence[str], seed: int
) -> Iterator[tuple[str, int, list[Any]]]:
    """Each row's place, the head's row for its label, and its cells."""
    rows = _head_rows(records, names, label)
    for where, cells in records.shuffled([label, *columns], seed):
        text = _label(cells.get(label, ""))
        if (row := rows.get(text, rows.get(text.casefold()))) is None:
            raise InputError(
                f"The label at {where} is {repr(text) if text else 'empty'}. The model's classes are "
                f"{listed(names)}, or their numbers from 0 to {len(names) - 1}."
            )
        yield where, row, [cells.get(each) for each in columns]


def _head_rows(records: Records, names: list[str], label: str) -> dict[str, int]:
    """A label is a class's name, or the number of its row. If names are numbers too, the whole column tells which."""
    by_name = {name.casefold(): row for row, name in enumerate(names)} | {name: row for row, name in enumerate(names)}
    by_number = {str(row): row for row in range(len(names))}
    noted = [each.casefold() for each in records.stream.features.get(label, {}).get("names", ())]
    if noted and by_name.keys() >= set(noted):
        return {str(number): by_name[name] for number, name in enumerate(noted)}
    if all(by_name.get(number, row) == row for number, row in by_number.items()):
        return by_number | by_name
    labels = {_label(row[label]) for _, row in records.rows() if label in row}
    if labels <= by_name.keys() & by_number.keys():
        records.note(Code.NAMES_OR_NUMBERS)
    return by_number if labels <= by_number.keys() and not labels <= by_name.keys() else by_name


def _label(cell: object) -> str:
    return re.sub(r"^(\d+)\.0*$", r"\1", str(cell).strip())
