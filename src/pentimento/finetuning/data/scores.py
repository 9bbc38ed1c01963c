"""Examples for a head that gives scores: numbers to predict, or labels that each hold or not."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pentimento.common import InputError
from pentimento.finetuning.data.conversations import as_list
from pentimento.finetuning.data.corpus import Corpus, Example, take_within_budget
from pentimento.finetuning.data.formats import Row
from pentimento.finetuning.data.labelled import as_label, row_finder, text_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import COMPARED, LABELS, TEXTS, Records, as_text

SCORES = (*LABELS, "score", "scores", "relevance", "target")
_FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}


def scored_texts(records: Records, names: list[str], preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    """The values are in one column, or in a column for each of the head's `names`."""
    own = [each for name in names if (each := records.column([name.casefold()]))]
    if data_config.label_column is not None or len(own) < len(names):
        inputs = [*(records.pair(COMPARED) or ()), records.column(TEXTS, data_config.text_column) or records.columns[0]]
        own = [
            *filter(None, [records.answer_column(SCORES, data_config.label_column, inputs, "what is to be predicted")])
        ]
    columns, several = (
        records.text_columns(data_config.text_column, next(iter(own), None)),
        is_multilabel(preprocessing.config),
    )
    if data_config.text_column is None:
        records.check_unread(set(records.columns) - {*own, *columns}, data_config.ignore_columns)
    values = _listed(records, names, own[0], data_config) if several and len(own) == 1 else _in_columns(own, len(names))

    def examples() -> Iterator[Example]:
        for where, row in records.shuffled(columns, data_config.seed):
            if empty := [each for each in columns if each not in row]:
                raise InputError(f"The {empty[0]} at {where} is empty.")
            example = text_example([as_text(row[each], where) for each in columns], 0, preprocessing, data_config)
            yield example._replace(values=torch.tensor(values(row, where)))

    corpus = Corpus(
        records.name,
        take_within_budget(data_config.max_tokens, examples()),
        notices=records.notices,
        labelled=bool(own),
    )
    return replace(corpus, task=_task(corpus, preprocessing.config) if len(corpus) else "numbers")


def is_multilabel(config: Any) -> bool:
    return bool(config.problem_type == "multi_label_classification")


def as_number(cell: object, where: str) -> float:
    text = as_label(cell)
    try:
        if np.isfinite(number := _FLAGS[text.lower()] if text.lower() in _FLAGS else float(text)):
            return number
    except ValueError:
        pass
    raise InputError(f"A number was expected at {where}, not {cell!r:.60}.")


def _task(corpus: Corpus, config: Any) -> str:
    """One score goes through a sigmoid unless the config says otherwise, as in Transformers' pipeline."""
    said = getattr(config, "sentence_transformers", {}).get("activation_fn")
    said = said or getattr(config, "sbert_ce_default_activation_function", None) or "Sigmoid"
    squashed, values = config.problem_type != "regression" and "Sigmoid" in said, corpus.wanted
    if not corpus.labelled:
        return "labels" if is_multilabel(config) else "numbers"
    if not values.std(0).any():
        raise InputError("All its rows have the same label, so there is nothing to predict.")
    if (squashed or is_multilabel(config)) and 0 <= values.min() <= values.max() <= 1:
        return "labels" if np.isin(values, (0, 1)).all() else "shares"
    if is_multilabel(config):
        raise InputError(f"The model gives labels that hold or not, and these reach {abs(values).max():g}.")
    return "numbers"


def _in_columns(columns: list[str], count: int) -> Callable[[Row, str], list[float]]:
    def values(row: Row, where: str) -> list[float]:
        cells = [each for name in columns for each in as_list(row.get(name)) or [row.get(name, "")]]
        if columns and len(cells) != count:
            raise InputError(f"There are {len(cells)} values at {where}, and the model gives {count}.")
        return [as_number(each, where) for each in cells] or [0.0] * count

    return values


def _listed(
    records: Records, names: list[str], column: str, data_config: DataConfig
) -> Callable[[Row, str], list[float]]:
    """A number for each label, if every row has so many, none above 1; or else those that hold, by name or number."""

    def items(row: Row) -> list[Any]:
        cell = row.get(column, [])
        if (found := as_list(cell)) is not None:
            return found
        return [cell] if str(cell).strip() in names else re.findall(r"[^,;|]+", str(cell))

    def is_full(cells: list[Any]) -> bool:
        shares = (re.fullmatch(r"0(\.\d+)?|1|true|false", as_label(each).lower()) for each in cells)
        return len(cells) == len(names) and all(shares)

    if all(is_full(items(row)) for _, row in records.rows() if row):
        return lambda row, where: [as_number(each, where) for each in items(row)]
    row_of = row_finder(records, names, column, data_config)
    return lambda row, where: np.isin(range(len(names)), [row_of(e, where) for e in items(row)]).astype(float).tolist()
