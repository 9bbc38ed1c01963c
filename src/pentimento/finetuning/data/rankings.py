"""Examples for a reranker or a reward model. Each is one candidate, and a query's candidates are a document."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from pentimento.common import InputError
from pentimento.finetuning.data.conversations import as_list
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.data.formats import Row
from pentimento.finetuning.data.labelled import text_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records, as_text, identity
from pentimento.finetuning.data.scores import SCORES, as_number
from pentimento.finetuning.notices import Code

QUERIES = ("query", "anchor", "question")
CANDIDATES = ("document", "documents", "docs", "passage", "passages", "answer", "response", "sentence")
_DRAWN = 7
"""Other queries' documents that stand in for negatives, where there are none."""
_SHORTEST = 8
"""No query with its candidates takes fewer tokens."""


class _Columns(NamedTuple):
    query: str
    listed: str | None
    label: str | None
    positives: list[str]
    negatives: list[str]

    def candidates(self, row: Row, where: str) -> Iterator[tuple[str, float | None]]:
        """Each with its relevance, if the row says. A positive comes after a list that may have it too."""
        listed, labels = (_several(row.get(str(each))) for each in (self.listed, self.label))
        if self.label and len(listed) != len(labels):
            raise InputError(f"There are {len(listed)} documents and {len(labels)} labels at {where}.")
        for at, each in enumerate(listed):
            yield as_text(each, where), as_number(labels[at], where) if labels else 0 if self.positives else None
        for columns, relevance in ((self.negatives, 0), (self.positives, 1)):
            yield from ((as_text(each, where), relevance) for name in columns for each in _several(row.get(name)))


def ranked_texts(records: Records, preprocessing: Preprocessing, data_config: DataConfig) -> Corpus | None:
    """None unless its rows give queries whose candidates are relevant or not."""
    if pair := records.pair([("chosen", "rejected")]):
        rows = records.shuffled(pair, data_config.seed)
        return _corpus(
            records,
            (_preferred(row, where, pair, preprocessing, data_config) for where, row in rows),
            data_config,
            True,
        )
    if (columns := _columns(records, data_config)) is None:
        return None
    queries = _gathered(records, columns, data_config)
    relevances = {each for found in queries.values() for each in found.values()}
    if not relevances <= {0, 1, None} or (columns.label and not any(map(_is_mixed, queries.values()))):
        return None
    labelled = None not in relevances or all(len(each) == 1 for each in queries.values())
    if labelled and 0 not in relevances:
        queries = _with_negatives(queries, data_config.seed)
        records.note(Code.NEGATIVES_DRAWN, count=_DRAWN)
    if not labelled:
        records.note(Code.LABELLED_BY_OLD_MODEL, [records.name])
    kept = {query: each for query, each in queries.items() if (_is_mixed(each) if labelled else len(each) > 1)}
    records.leave_out(len(queries) - len(kept), "their query lacks a relevant document, or any other")
    example = partial(text_example, row=0, preprocessing=preprocessing, data_config=data_config)
    lists = ([(example([query, text]), value or 0) for text, value in each.items()] for query, each in kept.items())
    return _corpus(records, lists, data_config, labelled)


def _columns(records: Records, data_config: DataConfig) -> _Columns | None:
    query, listed = records.column(QUERIES), records.column(CANDIDATES)
    positives, negatives = (
        [name for name in records.columns if re.fullmatch(rf"{start}(\w{{2,}}ves?)?(_\d+)?", name.casefold())]
        for start in ("pos", "neg")
    )
    if query is None or data_config.text_column is not None or not (listed or positives):
        return None
    label = records.column(SCORES, data_config.label_column) if listed else None
    if not (label or positives) and len(records.columns) > 2:
        records.answer_column((), None, [query, str(listed)], "the relevance")  # It refuses.
    return _Columns(query, listed, label, positives, negatives)


def _gathered(records: Records, columns: _Columns, data_config: DataConfig) -> dict[str, dict[str, float | None]]:
    """A random sample of the queries, each with its candidates from all rows."""

    def asked() -> Iterator[tuple[str, str, Row]]:
        return ((as_text(row[columns.query], at), at, row) for at, row in records.rows() if columns.query in row)

    known = np.unique(np.fromiter((identity(query) for query, _, _ in asked()), int))
    drawn = np.random.default_rng(data_config.seed).permutation(known)[: data_config.max_tokens // _SHORTEST].tolist()
    places, found = {key: at for at, key in enumerate(drawn)}, dict[str, dict[str, float | None]]()
    for query, where, row in asked():
        if identity(query) in places:
            found.setdefault(query, {}).update(columns.candidates(row, where))
    return dict(sorted(found.items(), key=lambda each: places[identity(each[0])]))


def _with_negatives(queries: dict[str, dict[str, float | None]], seed: int) -> dict[str, dict[str, float | None]]:
    texts, random = [*{text: 0 for each in queries.values() for text in each}], np.random.default_rng(seed)

    def others(own: dict[str, float | None]) -> Iterator[str]:
        drawn = random.choice(len(texts), min(len(texts), _DRAWN + len(own)), replace=False)
        return islice((texts[at] for at in drawn if texts[at] not in own), _DRAWN)

    return {query: {**dict.fromkeys(own, 1), **dict.fromkeys(others(own), 0)} for query, own in queries.items()}


def _preferred(
    row: Row, where: str, pair: Sequence[str], preprocessing: Preprocessing, data_config: DataConfig
) -> list[tuple[Example, float]]:
    """The chosen answer and the rejected one, as TRL's `RewardTrainer` writes them."""
    tokenizer, prompt, found = preprocessing.processor, row.get("prompt", ""), []
    for name, relevance in zip(pair, (1.0, 0.0), strict=True):
        if chats := bool(messages := as_list(row.get(name))):
            try:
                text = tokenizer.apply_chat_template((as_list(prompt) or []) + (messages or []), tokenize=False)
            except Exception as error:  # A template may raise anything.
                raise InputError(f"The messages at {where} do not go through a chat template: {error}") from error
        else:
            end = tokenizer.eos_token or ""
            text = (as_text(prompt, where) + as_text(row.get(name), where)).removesuffix(end) + end
        found.append((text_example([text], 0, preprocessing, data_config, add_special_tokens=not chats), relevance))
    return found


def _corpus(
    records: Records, lists: Iterator[list[tuple[Example, float]]], data_config: DataConfig, labelled: bool
) -> Corpus:
    """Only whole lists are taken, and each only once."""
    found, left = dict[int, list[Example]](), data_config.max_tokens
    for some in lists:
        if (left := left - sum(each.size for each, _ in some)) < 0:
            break
        document = identity(*sorted(str(each.document) for each, _ in some))
        found[document] = [each._replace(document=document, values=torch.tensor([float(v)])) for each, v in some]
    examples = [each for some in found.values() for each in some]
    return Corpus(records.name, examples, notices=records.notices, task="ranks", labelled=labelled)


def _several(cell: Any) -> list[Any]:
    return [] if cell is None else found if (found := as_list(cell)) is not None else [cell]


def _is_mixed(candidates: dict[str, float | None]) -> bool:
    return {*candidates.values()} == {0, 1}
