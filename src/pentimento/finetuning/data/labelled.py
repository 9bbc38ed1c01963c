"""Examples for a classifier: texts, pairs of texts or images, each with its class."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pentimento.common import InputError, listed
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Corpus, Example, take_within_budget
from pentimento.finetuning.data.images import decoded_image, image_in
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import COMPARED, IMAGES, LABELS, TEXTS, Records, as_text, identity

IMAGE_TOKENS = 32
"""What an image counts as, in a budget of tokens and in a batch."""


def labelled_texts(records: Records, names: list[str], preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    named = data_config.text_column
    inputs = [*(records.pair(COMPARED) or ()), records.column(TEXTS, named) or records.columns[0]]
    label = _label_column(records, names, data_config.label_column, inputs)
    columns = records.text_columns(named, label)
    if named is None:
        records.check_unread(set(records.columns) - {label, *columns}, data_config.ignore_columns)
    without_text = []

    def examples() -> Iterator[Example]:
        for where, row, cells in _rows(records, names, label, columns, data_config):
            if all(cell is None for cell in cells):
                without_text.append(where)
            else:
                yield text_example([as_text(cell, where) for cell in cells], row, preprocessing, data_config)

    found = take_within_budget(data_config.max_tokens, examples())
    records.leave_out(len(without_text), "they have a label and no text")
    return Corpus(records.name, found, notices=records.notices, task="classes", labelled=label is not None)


def text_example(
    texts: Sequence[str], row: int, preprocessing: Preprocessing, data_config: DataConfig, **options: Any
) -> Example:
    """A text, or a pair, is cut short at `data_config.longest` tokens, or at the tokenizer's own limit."""
    longest, tokenizer = min(data_config.longest, preprocessing.longest), preprocessing.processor
    if preprocessing.encoder:
        inputs = preprocessing.encoder(texts, longest)
    else:
        inputs = tokenizer(*texts, truncation=True, max_length=longest, return_tensors="pt", **options)
    inputs = {key: each[0] for key, each in inputs.items() if isinstance(each, Tensor)}
    padding = getattr(preprocessing.config.get_text_config(), "pad_token_id", None)
    last = max((at for at, each in enumerate(inputs["input_ids"].tolist()) if each != padding), default=0)
    return Example(inputs, _answer(row, last, len(inputs["input_ids"])), identity(*texts))


def labelled_images(
    records: Records, names: list[str], folder: Path, processor: Any, data_config: DataConfig
) -> Corpus:
    """Images stay encoded until they are in a batch."""
    if (column := records.column(IMAGES)) is None:
        raise InputError(f"None of its columns is called {' or '.join(IMAGES)}.")
    label = _label_column(records, names, data_config.label_column, [column])

    def examples() -> Iterator[Example]:
        for where, row, (cell,) in _rows(records, names, label, [column], data_config):
            content = image_in(cell, folder, where)
            yield Example(content, _answer(row, IMAGE_TOKENS - 1, IMAGE_TOKENS), identity(content))

    found, pixels = take_within_budget(data_config.max_tokens, examples()), partial(_pixels, processor)
    return Corpus(records.name, found, pixels, notices=records.notices, task="classes", labelled=label is not None)


def _pixels(processor: Any, contents: Sequence[bytes]) -> dict[str, Tensor]:
    return dict(processor([decoded_image(each) for each in contents], return_tensors="pt"))


def with_answers(corpus: Corpus, logits: Tensor) -> Corpus:
    """Labelled by a model's logits for each target: with its classes, its best candidates, or its scores."""
    if corpus.task == "ranks":
        best = [places[logits[places].argmax()] for places in corpus.by_document]
        logits = torch.from_numpy(np.isin(range(len(corpus)), best))[:, None].float()
    examples = []
    for example, own in zip(corpus.examples, logits.split(corpus.n_targets.tolist()), strict=True):
        if example.values is None:
            example = example._replace(
                targets=example.targets.masked_scatter(example.targets != IGNORE_INDEX, own.argmax(1))
            )
        else:
            example = example._replace(values=(own[0] > 0).float() if corpus.task == "labels" else own[0].clone())
        examples.append(example)
    return replace(corpus, examples=examples, labelled=True)


def _answer(row: int, place: int, length: int) -> Tensor:
    """A decoder's head reads the last token that is not padding. An encoder's has pooled the tokens already."""
    return torch.tensor([row if at == place else IGNORE_INDEX for at in range(length)])


def _label_column(records: Records, names: list[str], named: str | None, inputs: Sequence[str]) -> str | None:
    """The one that is named or usual, or else the only one that holds nothing but the model's class names."""
    if column := records.column(LABELS, named):
        return column
    known, rows = {name.casefold() for name in names}, [row for _, row in islice(records.rows(), 200)]
    found = {name: {as_label(row[name]).casefold() for row in rows if name in row} for name in records.columns}
    fitting = [name for name, values in found.items() if values and values <= known]
    return fitting[0] if len(fitting) == 1 else records.answer_column((), None, inputs, "the class")


def _rows(
    records: Records, names: list[str], label: str | None, columns: Sequence[str], data_config: DataConfig
) -> Iterator[tuple[str, int, list[Any]]]:
    """Each row's place, the head's row for its label, and its cells."""
    row_of = row_finder(records, names, label, data_config) if label else None
    for where, cells in records.shuffled([*filter(None, [label]), *columns], data_config.seed):
        yield where, row_of(cells.get(str(label), ""), where) if row_of else 0, [cells.get(each) for each in columns]


def row_finder(records: Records, names: list[str], label: str, data_config: DataConfig) -> Callable[[object, str], int]:
    """From a label in that column, and its place, to the head's row."""
    rows = _head_rows(records, names, label, data_config.labels)

    def row_of(cell: object, where: str) -> int:
        text = as_label(cell)
        if (row := rows.get(text, rows.get(text.casefold()))) is None:
            raise InputError(
                f"The label at {where} is {repr(text) if text else 'empty'}. The model's classes are "
                f"{listed(names)}, or their numbers from 0 to {len(names) - 1}."
            )
        return row

    return row_of


def _head_rows(records: Records, names: list[str], label: str, form: str | None) -> dict[str, int]:
    """A label is a class's name, or the number of its row. If names are numbers too, the column or `form` tells."""
    by_name = {name.casefold(): row for row, name in enumerate(names)} | {name: row for row, name in enumerate(names)}
    by_number = {str(row): row for row in range(len(names))}
    if form is not None:
        return by_name if form == "names" else by_number
    feature = records.stream.features.get(label, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # Of a list of labels.
    noted = [each.casefold() for each in feature.get("names", ())]
    if noted and by_name.keys() >= set(noted):
        return {str(number): by_name[name] for number, name in enumerate(noted)}
    if all(by_name.get(number, row) == row for number, row in by_number.items()):
        return by_number | by_name
    labels = {as_label(row[label]) for _, row in records.rows() if label in row}
    if labels <= by_name.keys() & by_number.keys():
        raise InputError(
            f"The labels could be the names of the model's classes, {listed(names)}, or their numbers from 0. "
            "Give --labels names or --labels numbers (labels=)."
        )
    return by_number if labels <= by_number.keys() and not labels <= by_name.keys() else by_name


def as_label(cell: object) -> str:
    return re.sub(r"^(\d+)\.0*$", r"\1", str(cell).strip())
