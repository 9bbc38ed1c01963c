"""Pairs of a query and the document that it should find."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from pentimento.common import InputError, listed
from pentimento.finetuning.data.corpus import BATCH_TOKENS, IGNORE_INDEX, Corpus, Example, take_within_budget
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.options import DataConfig
from pentimento.finetuning.data.records import PROMPT_PARTS, QUERIED, TEXTS, Records, as_text, identity
from pentimento.finetuning.notices import Code

LEAST_DOCUMENTS = 50


@dataclass(frozen=True)
class Queries(Corpus):
    """An example's inputs are a query's text, and its target is its document's place in `index`, where none repeats."""

    index: Sequence[str] = ()

    @cached_property
    def answers(self) -> torch.Tensor:
        return torch.cat([each.targets for each in self.examples])


class Text(NamedTuple):
    text: str
    is_query: bool


@dataclass(frozen=True)
class Texts(Corpus):
    """Queries and documents, each an example whose inputs are a `Text`. A query goes with its own document."""

    similarity: str = "cosine"

    @classmethod
    def read(cls, source: Source, name: str, tokenizer: Any, data_config: DataConfig) -> "Texts":
        """From pairs; or from one column of texts, of which every other one is taken as a query."""
        records = Records.read(source, name)
        if labelled := len(records.columns) > 1:
            pairs, texts = read_queries(source, name, tokenizer, data_config), dict[Text, int]()
            for each in pairs.examples:
                texts |= {
                    Text(pairs.index[int(each.targets)], False): each.document,
                    Text(each.inputs, True): each.document,
                }
            found: Iterator[tuple[Text, int]] = iter(texts.items())
        else:
            rows = enumerate(
                records.shuffled(column := [records.column(TEXTS) or records.columns[0]], data_config.seed)
            )
            said = (Text(as_text(row[column[0]], where), at % 2 == 1) for at, (where, row) in rows)
            found = ((each, identity(each.text)) for each in said)
            records.note(Code.LABELLED_BY_OLD_MODEL, [name])

        def example(text: Text, document: int) -> Example:
            targets = torch.tensor([0] + [IGNORE_INDEX] * (_lengths([text.text], tokenizer, data_config)[0] - 1))
            return Example(text, targets, document, values=torch.zeros(1))

        def prepare(some: Sequence[Text]) -> dict[str, Any]:
            return {"texts": some, "longest": data_config.longest}

        examples = take_within_budget(2**62 if labelled else data_config.max_tokens, (example(*each) for each in found))
        notices = pairs.notices if labelled else records.notices
        return cls(name, examples, prepare, notices=notices, task="vectors", labelled=labelled)

    def plan_batches(self, tokens: int = BATCH_TOKENS) -> list[list[int]]:
        """Queries and documents may have other prompts, so no batch has both."""
        sides = ([at for at, e in enumerate(self.examples) if e.inputs.is_query == side] for side in (True, False))
        return [[side[at] for at in some] for side in sides for some in Corpus.plan_batches(self.select(side), tokens)]


def read_queries(source: Source, name: str, tokenizer: Any, data_config: DataConfig) -> Queries:
    """A random sample of the rows, of at most `data_config.max_tokens`."""
    records, examples, left = Records.read(source, name), [], data_config.max_tokens
    index: dict[str, int] = {}
    if (columns := records.pair(QUERIED)) is None:
        raise InputError(f"An embedder needs the columns query and document, not {listed(records.columns)}.")
    # A title is part of its document, and a label may say that a pair does not match.
    records.check_unread(
        set(records.columns) - set(columns), data_config.ignore_columns, {*PROMPT_PARTS, "title", "label", "score"}
    )
    for where, row in records.shuffled(columns, data_config.seed):
        if empty := [each for each in columns if each not in row]:
            raise InputError(f"The {empty[0]} at {where} is empty.")
        query, document = (as_text(row[each], where) for each in columns)
        left -= sum(_lengths([query] if document in index else [query, document], tokenizer, data_config))
        if left < 0:
            break
        examples.append(Example(query, torch.tensor([index.setdefault(document, len(index))]), identity(document)))
    if len(index) < LEAST_DOCUMENTS:
        raise InputError(
            f"It gives too little: {len(index)} distinct documents, where {LEAST_DOCUMENTS} are needed to "
            "make finding one a test. Give more, or raise --max-tokens."
        )
    return Queries(name, examples, index=[*index], notices=records.notices, task="documents")


def texts_corpus(name: str, texts: Sequence[str], tokenizer: Any, data_config: DataConfig) -> Corpus:
    """Texts to embed, as a corpus that can plan their batches."""
    lengths = _lengths(texts, tokenizer, data_config)
    return Corpus(name, [Example(text, torch.zeros(max(n, 1)), 0) for text, n in zip(texts, lengths, strict=True)])


def _lengths(texts: Sequence[str], tokenizer: Any, data_config: DataConfig) -> list[int]:
    return [*map(len, tokenizer([*texts], truncation=True, max_length=data_config.context)["input_ids"])]
