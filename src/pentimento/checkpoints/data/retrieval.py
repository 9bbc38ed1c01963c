"""Pairs of a query and the document that it should find."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pentimento.checkpoints.data.corpus import Corpus, Example
from pentimento.checkpoints.data.labelled import text_example
from pentimento.checkpoints.data.options import Sampling
from pentimento.checkpoints.data.records import QUERIED, Records, as_text, identity
from pentimento.core import InputError, listed, titled

LEAST_DOCUMENTS = 50


@dataclass(frozen=True)
class Queries(Corpus):
    """An example's inputs are a query's text, and its target is its document's place in `index`, where none repeats."""

    index: Sequence[str] = ()

    @property
    def answers(self) -> torch.Tensor:
        return torch.cat([each.targets for each in self.examples])


def read_queries(path: Path, name: str, tokenizer: Any, how: Sampling) -> Queries:
    """A random sample of a file's rows, of at most `how.max_tokens`."""
    examples, left = [], how.max_tokens
    index: dict[str, int] = {}
    with titled(path):
        records = Records.read(path)
        if (columns := records.pair(QUERIED)) is None:
            raise InputError(f"An embedder needs the columns query and document, not {listed(records.table.columns)}.")
        for where, cells in records.shuffled(columns, how.seed):
            if None in cells:
                raise InputError(f"The {columns[cells.index(None)]} at {where} is empty.")
            query, document = (as_text(cell, where) for cell in cells)
            texts = [query] if document in index else [query, document]
            left -= sum(map(len, tokenizer(texts, truncation=True, max_length=how.context)["input_ids"]))
            if left < 0:
                break
            examples.append(Example(query, torch.tensor([index.setdefault(document, len(index))]), identity(document)))
        if len(index) < LEAST_DOCUMENTS:
            raise InputError(
                f"It gives too little: {len(index)} distinct documents, where {LEAST_DOCUMENTS} are needed to "
                "make finding one a test. Give more, or raise --max-tokens."
            )
    return Queries(name, examples, index=[*index])


def texts_corpus(texts: Sequence[str], prompt: str, tokenizer: Any, context: int) -> Corpus:
    """Texts to embed."""
    return Corpus("", [text_example([prompt + text], 0, tokenizer, context) for text in texts])
