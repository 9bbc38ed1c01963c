"""Pairs of a query and the document that it should find."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from pentimento.checkpoints.data.corpus import Corpus, Example
from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.data.options import Sampling
from pentimento.checkpoints.data.records import QUERIED, Records, as_text, identity
from pentimento.core import InputError, listed

LEAST_DOCUMENTS = 50


@dataclass(frozen=True)
class Queries(Corpus):
    """An example's inputs are a query's text, and its target is its document's place in `index`, where none repeats."""

    index: Sequence[str] = ()

    @cached_property
    def answers(self) -> torch.Tensor:
        return torch.cat([each.targets for each in self.examples])


def read_queries(source: Source, name: str, tokenizer: Any, how: Sampling) -> Queries:
    """A random sample of the rows, of at most `how.max_tokens`."""
    records, examples, left = Records.read(source, name), [], how.max_tokens
    index: dict[str, int] = {}
    if (columns := records.pair(QUERIED)) is None:
        raise InputError(f"An embedder needs the columns query and document, not {listed(records.columns)}.")
    records.note_unread(set(records.columns) - set(columns), also=("title", "label", "score", "negative_1"))
    for where, row in records.shuffled(columns, how.seed):
        if empty := [each for each in columns if each not in row]:
            raise InputError(f"The {empty[0]} at {where} is empty.")
        query, document = (as_text(row[each], where) for each in columns)
        left -= sum(_lengths([query] if document in index else [query, document], tokenizer, how))
        if left < 0:
            break
        examples.append(Example(query, torch.tensor([index.setdefault(document, len(index))]), identity(document)))
    if len(index) < LEAST_DOCUMENTS:
        raise InputError(
            f"It gives too little: {len(index)} distinct documents, where {LEAST_DOCUMENTS} are needed to "
            "make finding one a test. Give more, or raise --max-tokens."
        )
    return Queries(name, examples, index=[*index], notices=records.notices)


def texts_corpus(name: str, texts: Sequence[str], tokenizer: Any, how: Sampling) -> Corpus:
    """Texts to embed, as a corpus that can plan their batches."""
    lengths = _lengths(texts, tokenizer, how)
    return Corpus(name, [Example(text, torch.zeros(max(n, 1)), 0) for text, n in zip(texts, lengths, strict=True)])


def _lengths(texts: Sequence[str], tokenizer: Any, how: Sampling) -> list[int]:
    return [*map(len, tokenizer([*texts], truncation=True, max_length=how.context)["input_ids"])]
