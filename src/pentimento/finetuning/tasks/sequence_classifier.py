"""Sequence classifiers, which read a text or a pair of texts.

The head may pick one class, give several labels, predict numbers, or score a query's candidates. Data for the last of
these is read in `reranker.py`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from pentimento.common import InputError
from pentimento.finetuning.data.conversations import parse_list
from pentimento.finetuning.data.corpus import Corpus, Example, take_within_budget
from pentimento.finetuning.data.formats import Row
from pentimento.finetuning.data.labelled import (
    PLACEHOLDER_LABEL,
    SCORE_COLUMNS,
    LabelEncoder,
    find_class_column,
    iter_labelled_rows,
    make_text_example,
    normalize_label,
    parse_number,
)
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import TEXT_COLUMNS, TEXT_PAIR_COLUMNS, Records, cell_to_text
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.tasks.classifier import MIN_EXAMPLES, Classifier, get_class_names, is_single_label
from pentimento.finetuning.tasks.reranker import CANDIDATE_COLUMNS, mark_top_candidates, read_rankings

# A function from a row, and its location for error messages, to the value of each of the head's outputs.
_ValueParser: TypeAlias = Callable[[Row, str], list[float]]

# An entry of a multi-hot vector: a number from 0 to 1, or a boolean.
_MULTI_HOT_ENTRY = re.compile(r"0(\.\d+)?|1|true|false")


class SequenceClassifier(Classifier):
    """A model that classifies or scores a text, or a pair of texts."""

    name = "sequence classifier"
    auto_class = "AutoModelForSequenceClassification"
    architectures = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    peft_task_type = "SEQ_CLS"
    can_swap_heads = True

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        class_names = get_class_names(preprocessing.config)
        requested_columns = [data_config.text_column, data_config.label_column]
        if is_single_label(preprocessing.config):
            records = Records.read(source, name, requested_columns)
            corpus = _read_classes(records, class_names, preprocessing, data_config)
        else:
            records = Records.read(source, name, [*requested_columns, *SCORE_COLUMNS, *CANDIDATE_COLUMNS, *class_names])
            # A head with one output may be a reranker's or a regression's. Only the data tells which.
            rankings = read_rankings(records, preprocessing, data_config) if len(class_names) == 1 else None
            corpus = _read_scores(records, class_names, preprocessing, data_config) if rankings is None else rankings
        preprocessing.check_tokens(corpus)
        corpus.check_size(MIN_EXAMPLES, MIN_EXAMPLES, "examples")
        return corpus

    def label_from_logits(self, corpus: Corpus, logits: Tensor) -> Corpus:
        """Label a corpus with the base model's classes, best candidates, labels or scores, as its task requires."""
        if corpus.task == "classes":
            return super().label_from_logits(corpus, logits)
        if corpus.task == "ranks":
            values = mark_top_candidates(corpus, logits)
        elif corpus.task == "labels":
            values = (logits > 0).float()
        else:
            values = logits
        examples = [
            example._replace(target_scores=example_values.clone())
            for example, example_values in zip(corpus.examples, values, strict=True)
        ]
        return replace(corpus, examples=examples, has_labels=True)


def _guess_text_columns(records: Records, data_config: DataConfig) -> list[str]:
    """List the columns that may hold the model's input, and so are not taken for its labels."""
    pair_columns = records.find_column_pair(TEXT_PAIR_COLUMNS) or ()
    text_column = records.find_column(TEXT_COLUMNS, data_config.text_column) or records.columns[0]
    return [*pair_columns, text_column]


def _find_text_columns(records: Records, label_columns: list[str], data_config: DataConfig) -> list[str]:
    """Find the column of texts, or the pair of them. Unless the user chose it, check that no input is left unread."""
    first_label_column = label_columns[0] if label_columns else None
    text_columns = records.find_text_columns(data_config.text_column, first_label_column)
    if data_config.text_column is None:
        unread_columns = set(records.columns) - {*label_columns, *text_columns}
        records.check_unread_columns(unread_columns, data_config.ignore_columns)
    return text_columns


def _read_classes(
    records: Records, class_names: list[str], preprocessing: Preprocessing, data_config: DataConfig
) -> Corpus:
    """Read texts for a head that picks one class."""
    label_column = find_class_column(records, class_names, _guess_text_columns(records, data_config), data_config)
    text_columns = _find_text_columns(records, [label_column] if label_column else [], data_config)
    n_without_text = 0

    def iter_examples() -> Iterator[Example]:
        nonlocal n_without_text
        for row in iter_labelled_rows(records, text_columns, label_column, class_names, data_config):
            if all(cell is None for cell in row.cells):
                n_without_text += 1
                continue
            texts = [cell_to_text(cell, row.location) for cell in row.cells]
            yield make_text_example(texts, row.label_id, preprocessing, data_config)

    examples = take_within_budget(data_config.max_tokens, iter_examples())
    records.report_skipped_rows(n_without_text, "they have a label and no text")
    return Corpus(records.name, examples, notices=records.notices, task="classes", has_labels=label_column is not None)


def _read_scores(
    records: Records, output_names: list[str], preprocessing: Preprocessing, data_config: DataConfig
) -> Corpus:
    """Read texts for a head that predicts numbers, or labels that each apply or not."""
    value_columns = _find_value_columns(records, output_names, data_config)
    text_columns = _find_text_columns(records, value_columns, data_config)
    parse_values: _ValueParser
    if _is_multilabel(preprocessing.config) and len(value_columns) == 1:
        parse_values = _make_multilabel_parser(records, value_columns[0], output_names, data_config)
    else:
        parse_values = partial(_parse_value_columns, value_columns, len(output_names))

    def iter_examples() -> Iterator[Example]:
        for location, row in records.iter_shuffled(text_columns, data_config.seed):
            for column in text_columns:
                if column not in row:
                    raise InputError(f"The {column} at {location} is empty.")
            texts = [cell_to_text(row[column], location) for column in text_columns]
            example = make_text_example(texts, PLACEHOLDER_LABEL, preprocessing, data_config)
            yield example._replace(target_scores=torch.tensor(parse_values(row, location)))

    examples = take_within_budget(data_config.max_tokens, iter_examples())
    corpus = Corpus(records.name, examples, notices=records.notices, task="numbers", has_labels=bool(value_columns))
    if not examples:  # It will be refused as too small.
        return corpus
    return replace(corpus, task=_infer_task(corpus, preprocessing.config))


def _find_value_columns(records: Records, output_names: list[str], data_config: DataConfig) -> list[str]:
    """Find the columns to predict: one named after each output, or one for them all, or none if there are no labels."""
    if data_config.label_column is None:
        matches = [records.find_column([name.casefold()]) for name in output_names]
        output_columns = [column for column in matches if column]
        if len(output_columns) == len(output_names):
            return output_columns
    input_columns = _guess_text_columns(records, data_config)
    column = records.find_label_column(SCORE_COLUMNS, data_config.label_column, input_columns, "the target")
    return [column] if column else []


def _parse_value_columns(columns: list[str], n_outputs: int, row: Row, location: str) -> list[float]:
    """Parse a row's values from columns that each hold a number or a list of numbers."""
    if not columns:
        return [0.0] * n_outputs  # These are placeholders, until the base model has given its own.
    cells = []
    for column in columns:
        cells += parse_list(row.get(column)) or [row.get(column, "")]
    if len(cells) != n_outputs:
        raise InputError(f"There are {len(cells)} values at {location}, and the model gives {n_outputs}.")
    return [parse_number(cell, location) for cell in cells]


def _make_multilabel_parser(
    records: Records, column: str, class_names: list[str], data_config: DataConfig
) -> _ValueParser:
    """Make a parser for one column that holds all the labels of a row.

    If every row has one number for each class, and none is above 1, those are the values. Otherwise a row lists the
    classes that apply, by name or by id.
    """

    def get_labels(row: Row) -> list[Any]:
        return _split_labels(row.get(column, []), class_names)

    def parse_multi_hot(row: Row, location: str) -> list[float]:
        return [parse_number(label, location) for label in get_labels(row)]

    if all(_is_multi_hot(get_labels(row), len(class_names)) for _, row in records.iter_rows() if row):
        return parse_multi_hot

    label_encoder = LabelEncoder(records, column, class_names, data_config)

    def parse_listed_classes(row: Row, location: str) -> list[float]:
        label_ids = {label_encoder.encode(label, location) for label in get_labels(row)}
        return [float(label_id in label_ids) for label_id in range(len(class_names))]

    return parse_listed_classes


def _split_labels(cell: Any, class_names: list[str]) -> list[Any]:
    """Return the labels in a cell that holds a list, or a text with commas, semicolons or bars between them."""
    labels = parse_list(cell)
    if labels is not None:
        return labels
    if str(cell).strip() in class_names:  # A class's name may itself contain a separator.
        return [cell]
    return re.findall(r"[^,;|]+", str(cell))


def _is_multi_hot(labels: list[Any], n_classes: int) -> bool:
    """Tell whether `labels` has an entry from 0 to 1 for each class."""
    if len(labels) != n_classes:
        return False
    return all(_MULTI_HOT_ENTRY.fullmatch(normalize_label(label).lower()) for label in labels)


def _infer_task(corpus: Corpus, config: Any) -> str:
    """Infer what a corpus's values stand for, which decides its metrics.

    Returns:
        "labels" for 0s and 1s, or "shares" for numbers from 0 to 1, if the head gives their logits, or else "numbers".
    """
    is_multilabel = _is_multilabel(config)
    if not corpus.has_labels:
        return "labels" if is_multilabel else "numbers"

    values = corpus.all_targets  # (n_examples, n_outputs)
    if not values.std(axis=0).any():
        raise InputError("All its rows have the same label, so there is nothing to predict.")
    are_probabilities = values.min() >= 0 and values.max() <= 1
    if are_probabilities and (is_multilabel or _uses_sigmoid(config)):
        return "labels" if np.isin(values, (0, 1)).all() else "shares"
    if is_multilabel:
        raise InputError(f"The model's labels must be 0 or 1, but these reach {abs(values).max():g}.")
    return "numbers"


def _is_multilabel(config: Any) -> bool:
    return bool(config.problem_type == "multi_label_classification")


def _uses_sigmoid(config: Any) -> bool:
    """Tell whether a score goes through a sigmoid. As in Transformers' pipeline, it does unless the config says not."""
    if config.problem_type == "regression":
        return False
    # Sentence Transformers has recorded a cross-encoder's activation in two places.
    activation = getattr(config, "sentence_transformers", {}).get("activation_fn")
    if not activation:
        activation = getattr(config, "sbert_ce_default_activation_function", None)
    return not activation or "Sigmoid" in activation
