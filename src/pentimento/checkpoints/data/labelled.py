"""Examples for a classifier: texts, pairs of texts or images, each with its class."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from pentimento.checkpoints.data.corpus import UNSCORED, Example
from pentimento.checkpoints.data.records import COMPARED, IMAGES, LABELS, Records, as_text, identity
from pentimento.core import InputError, listed

IMAGE_TOKENS = 32
"""What an image counts as, in a budget of tokens and in a batch."""


def labelled_texts(
    records: Records, names: list[str], tokenizer: Any, context: int, named: tuple[str | None, str | None], seed: int
) -> Iterator[Example]:
    """`named` are the user's text and label columns. A text is cut short at `context` tokens."""
    label = _label_column(records, names, named[1])
    columns = (named[0] is None and records.pair(COMPARED)) or [records.text_column(named[0], besides=label)]
    for where, row, cells in _rows(records, names, label, columns, seed):
        if any(cell is not None for cell in cells):
            yield text_example([as_text(cell, where) for cell in cells], row, tokenizer, context)


def text_example(texts: Sequence[str], row: int, tokenizer: Any, context: int) -> Example:
    """A text, or a pair of texts, whose answer is `row`."""
    tokens = tokenizer(*texts, truncation=True, max_length=context, return_tensors="pt")
    inputs = {key: each[0] for key, each in tokens.items()}
    return Example(inputs, _at_end(row, len(inputs["input_ids"])), identity(*texts))


def labelled_images(
    records: Records, names: list[str], folder: Path, named: str | None, seed: int
) -> Iterator[Example]:
    """An image is its bytes, as Hugging Face's Parquet files have them, or a path from `folder`. It stays encoded."""
    if (column := records.column(IMAGES)) is None:
        raise InputError(f"None of its columns is called {' or '.join(IMAGES)}.")
    for where, row, (cell,) in _rows(records, names, _label_column(records, names, named), [column], seed):
        source = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
        try:
            content = source if isinstance(source, bytes) else (folder / str(source).strip()).read_bytes()
            _decoded(content)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"The image at {where} cannot be read: {error}") from error
        yield Example(content, _at_end(row, IMAGE_TOKENS), identity(content))


def pixels(processor: Any) -> Callable[[Sequence[bytes]], dict[str, Tensor]]:
    """A corpus's `prepare` for encoded images."""
    return lambda contents: dict(processor([_decoded(each) for each in contents], return_tensors="pt"))


def _decoded(content: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")


def _at_end(row: int, length: int) -> Tensor:
    """A decoder's head reads the last token. An encoder's has pooled the tokens already."""
    return torch.tensor([UNSCORED] * (length - 1) + [row])


def _label_column(records: Records, names: list[str], named: str | None) -> str:
    """The one that is named or usual, or else the only one that holds nothing but the model's class names."""
    if column := records.column(LABELS, named):
        return column
    known = {name.casefold() for name in names}
    cells = records.table.head(200).items()
    found = {str(name): {str(each).strip().casefold() for each in values.dropna()} - {""} for name, values in cells}
    fitting = [name for name, values in found.items() if values and values <= known]
    if len(fitting) != 1:
        raise InputError(
            f"It is not clear which of {listed(records.table.columns)} holds the class. Name it with --label-column."
        )
    return fitting[0]


def _rows(
    records: Records, names: list[str], label: str, columns: Sequence[str], seed: int
) -> Iterator[tuple[str, int, list[Any]]]:
    """A label is a class's name, or else the number of its row in the head."""
    rows = {name.casefold(): row for row, name in enumerate(names)} | {name: row for row, name in enumerate(names)}
    rows = {str(row): row for row in range(len(names))} | rows
    for where, (given, *cells) in records.shuffled([label, *columns], seed):
        text = re.sub(r"^(\d+)\.0*$", r"\1", str(given).strip())
        if given is None or (row := rows.get(text, rows.get(text.casefold()))) is None:
            raise InputError(
                f"The label at {where} is {'empty' if given is None else repr(text)}. The model's classes are "
                f"{listed(names)}, or their numbers from 0 to {len(names) - 1}."
            )
        yield where, row, cells
