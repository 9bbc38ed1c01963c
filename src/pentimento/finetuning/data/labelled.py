"""What the readers of all classifiers share: finding and parsing labels, and making an example of a text."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentimento.common import InputError, format_list
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import LABEL_COLUMNS, Records, compute_document_id

# The usual names of a column of numbers to predict, in order of preference.
SCORE_COLUMNS = (*LABEL_COLUMNS, "score", "scores", "relevance", "target")

# The label id of an example whose real label is elsewhere, or is yet to come from the base model. It only marks the
# position at which the head is read.
PLACEHOLDER_LABEL = 0

# A column of class names is recognised from so many of the first rows, so that a large file is not read again.
_N_ROWS_TO_INSPECT = 200

# Tables often hold binary labels as booleans.
_BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}


def normalize_label(cell: object) -> str:
    """Return a label as text. "1.0" becomes "1", since a table with gaps holds its integers as floats."""
    return re.sub(r"^(\d+)\.0*$", r"\1", str(cell).strip())


def parse_number(cell: object, location: str) -> float:
    """Parse a cell as a finite number. True and false count as 1 and 0."""
    text = normalize_label(cell).lower()
    if text in _BOOLEAN_VALUES:
        return _BOOLEAN_VALUES[text]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"A number was expected at {location}, not {cell!r:.60}.")
    return number


class LabelEncoder:
    """A map from the labels in one column to label ids, which are the rows of the model's head.

    A label may be a class's name, in any case, or its id. If the names are numbers too, the column's values or
    `data_config.labels` decide which is meant. If the data set declares a name for each of its numbers, as a
    `datasets.ClassLabel` does, the number stands for that name.

    Args:
        records: The rows of data.
        column: The column of labels.
        class_names: The name of each row of the head.
        data_config: The user's options.
    """

    def __init__(self, records: Records, column: str, class_names: list[str], data_config: DataConfig) -> None:
        self._class_names = class_names
        self._declared_names = _read_declared_names(records, column, class_names, data_config.labels)
        if self._declared_names:
            self._label2id = _match_declared_names(self._declared_names, class_names)
        else:
            self._label2id = _infer_label2id(records, column, class_names, data_config.labels)

    def encode(self, cell: object, location: str) -> int:
        """Return the id of the label in `cell`. `location` says where the cell is, for an error message."""
        label = normalize_label(cell)
        for spelling in (label, label.casefold()):
            if spelling in self._label2id:
                return self._label2id[spelling]
        if label in self._declared_names:
            raise InputError(
                f"The label at {location} is {label}, which the data set calls {self._declared_names[label]!r}. The "
                f"model's classes are {format_list(self._class_names)}. If the data set numbers its classes as the "
                "model does, give --labels numbers (labels=)."
            )
        raise InputError(
            f"The label at {location} is {repr(label) if label else 'empty'}. The model's classes are "
            f"{format_list(self._class_names)}, or their numbers from 0 to {len(self._class_names) - 1}."
        )


def _infer_label2id(records: Records, column: str, class_names: list[str], label_format: str | None) -> dict[str, int]:
    """Work out whether a column holds class names or ids, and map each valid label to its id.

    `label_format` is "names" or "numbers" if the user said which it is.
    """
    ids_by_name = _index_class_names(class_names)
    ids_by_number = {str(label_id): label_id for label_id in range(len(class_names))}
    if label_format is not None:
        return ids_by_name if label_format == "names" else ids_by_number

    # Both forms can be accepted at once, unless some class is named with the id of another.
    is_unambiguous = all(ids_by_name.get(number, label_id) == label_id for number, label_id in ids_by_number.items())
    if is_unambiguous:
        return ids_by_number | ids_by_name

    labels = {normalize_label(row[column]) for _, row in records.iter_rows() if column in row}
    could_be_names = labels <= ids_by_name.keys()
    could_be_numbers = labels <= ids_by_number.keys()
    if could_be_names and could_be_numbers:
        raise InputError(
            f"The labels could be the names of the model's classes, {format_list(class_names)}, or their numbers "
            "from 0. "
            "Give --labels names or --labels numbers (labels=)."
        )
    return ids_by_number if could_be_numbers else ids_by_name


def _index_class_names(class_names: list[str]) -> dict[str, int]:
    """Map each class's name to its id, both as it is spelled and in lower case."""
    ids_by_name = {name.casefold(): label_id for label_id, name in enumerate(class_names)}
    # Exact spellings come last, so that they win where two classes differ only in case.
    return ids_by_name | {name: label_id for label_id, name in enumerate(class_names)}


def _read_declared_names(
    records: Records, column: str, class_names: list[str], label_format: str | None
) -> dict[str, str]:
    """Read the name of each number in a `datasets.ClassLabel` column. There are none if they cannot be used."""
    feature = records.stream.features.get(column, {})
    # The feature of a list of labels wraps that of one label, in one of two ways.
    label_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    names = label_feature.get("names", ())
    if label_format == "numbers":
        return {}
    is_either_unnamed = _are_placeholder_names(names) or _are_placeholder_names(class_names)
    if is_either_unnamed and not set(names) <= set(class_names):
        return {}
    return {str(number): name for number, name in enumerate(names)}


def _are_placeholder_names(names: Sequence[str]) -> bool:
    """Tell whether classes are named only by their ids, as `datasets` and Transformers name them by default."""
    return all(name.removeprefix("LABEL_") == str(label_id) for label_id, name in enumerate(names))


def _match_declared_names(declared_names: dict[str, str], class_names: list[str]) -> dict[str, int]:
    """Map a data set's numbers to the model's ids by their names. A class that the model lacks is left out."""
    ids_by_name = _index_class_names(class_names)
    label2id = {}
    for label_id, (number, name) in enumerate(declared_names.items()):
        if class_names[label_id : label_id + 1] == [name]:  # Two classes may share a name, as ImageNet's cranes do.
            label2id[number] = label_id
        elif name in ids_by_name:
            label2id[number] = ids_by_name[name]
        elif name.casefold() in ids_by_name:
            label2id[number] = ids_by_name[name.casefold()]

    # Names such as neg and pos, for NEGATIVE and POSITIVE, show that the order is the same.
    is_same_size = len(declared_names) == len(class_names)
    if (
        len(label2id) < len(declared_names)
        and is_same_size
        and all(map(_is_abbreviation, declared_names.values(), class_names))
    ):
        return {number: int(number) for number in declared_names}
    return label2id


def _is_abbreviation(first_name: str, second_name: str) -> bool:
    """Tell whether either name is the start of the other."""
    shorter, longer = sorted([first_name.casefold(), second_name.casefold()], key=len)
    return longer.startswith(shorter)


def find_class_column(
    records: Records, class_names: list[str], input_columns: Sequence[str], data_config: DataConfig
) -> str | None:
    """Find the column that holds each row's class. Return None if there are only `input_columns`.

    It is the column that the user named, or one with a usual name, or else the only one that holds nothing but the
    model's class names.
    """
    column = records.find_column(LABEL_COLUMNS, data_config.label_column)
    if column:
        return column

    known_labels = {name.casefold() for name in class_names}
    first_rows = [row for _, row in islice(records.iter_rows(), _N_ROWS_TO_INSPECT)]
    candidate_columns = []
    for column in records.columns:
        labels = {normalize_label(row[column]).casefold() for row in first_rows if column in row}
        if labels and labels <= known_labels:
            candidate_columns.append(column)
    if len(candidate_columns) == 1:
        return candidate_columns[0]
    return records.find_label_column((), None, input_columns, "the class")


class LabelledRow(NamedTuple):
    """One row of a classifier's data.

    Attributes:
        location: Where the row is, for an error message.
        label_id: The id of its class, or `PLACEHOLDER_LABEL` if the data has no labels.
        cells: Its cell in each of the input columns, or None where that is empty.
    """

    location: str
    label_id: int
    cells: list[Any]


def iter_labelled_rows(
    records: Records,
    input_columns: Sequence[str],
    label_column: str | None,
    class_names: list[str],
    data_config: DataConfig,
) -> Iterator[LabelledRow]:
    """Yield the rows in a random order, each with the id of its class."""
    if not label_column:
        for location, row in records.iter_shuffled(input_columns, data_config.seed):
            yield LabelledRow(location, PLACEHOLDER_LABEL, [row.get(column) for column in input_columns])
        return

    label_encoder = LabelEncoder(records, label_column, class_names, data_config)
    for location, row in records.iter_shuffled([label_column, *input_columns], data_config.seed):
        label_id = label_encoder.encode(row.get(label_column, ""), location)
        yield LabelledRow(location, label_id, [row.get(column) for column in input_columns])


def make_text_example(
    texts: Sequence[str], label_id: int, preprocessing: Preprocessing, data_config: DataConfig, **tokenizer_kwargs: Any
) -> Example:
    """Tokenize a text, or a pair of texts, as an example with one label.

    It is truncated to `data_config.max_length` tokens, or to the tokenizer's own limit if that is lower.
    """
    max_length = min(data_config.max_length, preprocessing.max_length)
    if preprocessing.encode_fn:
        encoding = preprocessing.encode_fn(texts, max_length)
    else:
        tokenizer = preprocessing.processor
        encoding = tokenizer(*texts, truncation=True, max_length=max_length, return_tensors="pt", **tokenizer_kwargs)
    inputs = {key: value[0] for key, value in encoding.items() if isinstance(value, Tensor)}  # A batch of one.

    # A decoder's head reads the last token that is not padding. An encoder's head has pooled the tokens already, so
    # any position will do for it.
    input_ids = inputs["input_ids"].tolist()
    pad_token_id = getattr(preprocessing.config.get_text_config(), "pad_token_id", None)
    text_positions = [position for position, token_id in enumerate(input_ids) if token_id != pad_token_id]
    targets = make_single_target(label_id, position=max(text_positions, default=0), length=len(input_ids))
    return Example(inputs, targets, compute_document_id(*texts))


def make_single_target(label_id: int, position: int, length: int) -> Tensor:
    """Make the targets, of shape (length,), of an example that is scored at only one position."""
    return torch.tensor([label_id if index == position else IGNORE_INDEX for index in range(length)])
