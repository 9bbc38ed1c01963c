"""Examples for a token classifier: words, each with its tag."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pentimento.common import InputError
from pentimento.finetuning.data.conversations import as_list
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Corpus, Example, take_within_budget
from pentimento.finetuning.data.labelled import as_label, row_finder
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import LABELS, TEXTS, Records, as_text, identity
from pentimento.finetuning.notices import Code

WORDS, TAGS = ("tokens", "words"), ("ner_tags", "tags", *LABELS)


def tagged_words(records: Records, names: list[str], preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    """As in Transformers' examples, a word's tag goes to its first token. Text with no tags need not be in words."""
    if not preprocessing.processor.is_fast:
        raise InputError("To find each word's tokens, the tokenizer must be saved as tokenizer.json.")
    column = records.column((*WORDS, *TEXTS), data_config.text_column) or records.text_column(
        None, records.column(TAGS, data_config.label_column)
    )
    label = records.answer_column(TAGS, data_config.label_column, [column], "the tags")
    row_of, longest = (
        row_finder(records, names, label, data_config) if label else None,
        min(data_config.longest, preprocessing.longest),
    )
    cut = []

    def examples() -> Iterator[Example]:
        for where, row in records.shuffled([column], data_config.seed):
            is_text = row_of is None and column.casefold() not in WORDS and isinstance(row[column], str)
            words = [as_text(each, where) for each in ([row[column]] if is_text else _split(row[column]))]
            rows = _tags(_split(row.get(str(label), [])), len(words), row_of, where) if row_of else None
            options = {"is_split_into_words": not is_text, "truncation": True, "max_length": longest}
            tokens = preprocessing.processor(words[0] if is_text else words, **options)
            cut.append(bool(tokens.encodings[0].overflowing))
            yield _example(tokens, rows, identity(*words))

    found = take_within_budget(data_config.max_tokens, examples())
    if any(cut):
        records.note(Code.CUT_SHORT, count=sum(cut), longest=longest)
    in_spans = all(re.match(r"O$|[BIES]-", name) for name in names)
    about = {"task": "entities" if in_spans else "tags", "classes": names, "labelled": label is not None}
    return Corpus(records.name, found, notices=records.notices, **about)  # type: ignore[arg-type]


def _split(cell: Any) -> list[Any]:
    return found if (found := as_list(cell)) is not None else str(cell).split()


def _tags(tags: list[Any], words: int, row_of: Callable[[object, str], int], where: str) -> list[int]:
    if len(tags) != words:
        raise InputError(f"There are {words} words and {len(tags)} tags at {where}.")
    return [IGNORE_INDEX if as_label(each) == str(IGNORE_INDEX) else row_of(each, where) for each in tags]


def _example(tokens: Any, rows: list[int] | None, document: int) -> Example:
    words = tokens.word_ids()
    firsts = (None if word == earlier else word for word, earlier in zip(words, [None, *words], strict=False))
    targets = [IGNORE_INDEX if word is None else rows[word] if rows else 0 for word in firsts]
    return Example({key: torch.tensor(each) for key, each in tokens.items()}, torch.tensor(targets), document)
