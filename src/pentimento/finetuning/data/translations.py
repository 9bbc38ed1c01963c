"""Examples for an encoder-decoder: what the encoder is given, and the text that the decoder is to write."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trl.data_utils import common_prefix_length

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Corpus, Example, take_within_budget
from pentimento.finetuning.data.formats import Row
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import PROMPT_PARTS, PROMPTED, TEXTS, Records, as_text, identity
from pentimento.finetuning.notices import Code

PAIRS = (
    *PROMPTED, ("source", "target"), ("input", "target"), ("inputs", "targets"), ("input_text", "target_text"),
    ("text", "summary"), ("document", "summary"), ("article", "highlights"), ("dialogue", "summary"),
)  # fmt: skip
_LANGUAGES = ("src_lang", "tgt_lang")


class TargetText(NamedTuple):
    """An example's `form`: the `text` that is wanted, after so many tokens that are `given` and before the `ending`."""

    text: str
    given: int
    english: bool = False
    ending: Sequence[int] = ()

    @classmethod
    def of(cls, text: str, empty: list[int], other: list[int], english: bool = False) -> "TargetText":
        """From the labels of an empty text and of any other. What they begin with alike sets the language."""
        given = common_prefix_length(empty, other)
        return cls(text, given, english, empty[given:])


def translations(records: Records, preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    """Each side is cut short at `data_config.longest` tokens."""
    usual, tokenizer, cut = records.pair(PAIRS), preprocessing.processor, []
    sources = [usual[0].casefold()] if usual else [*TEXTS, *(first for first, _ in PAIRS)]
    source = records.column(sources, data_config.text_column)
    source = source or records.text_column(None, records.column([last for _, last in PAIRS], data_config.label_column))
    answers = [usual[1].casefold()] if usual else []
    target = records.answer_column(answers, data_config.label_column, [source, *_LANGUAGES], "the text to be written")
    records.check_unread(set(records.columns) - {source, target}, data_config.ignore_columns, PROMPT_PARTS)

    def examples() -> Iterator[Example]:
        for where, row in records.shuffled([source], data_config.seed):
            if target and target not in row:
                raise InputError(f"The {target} at {where} is empty.")
            asked, text = (as_text(row.get(str(each)), where) for each in (source, target))
            with _languages(tokenizer, row, where):
                whole = tokenizer(asked, text_target=text, verbose=False)
                cut.append(max(len(whole[key]) for key in ("input_ids", "labels")) > data_config.longest)
                tokens = tokenizer(asked, text_target=text, truncation=True, max_length=data_config.longest)
                form = TargetText.of(text, *tokenizer(text_target=["", "a"])["input_ids"])
            inputs = {"input_ids": torch.tensor(tokens["input_ids"])}
            yield written(inputs, tokens["labels"] or [0], identity(asked), form, len(tokens["input_ids"]))

    found = take_within_budget(data_config.max_tokens, examples())
    if any(cut):
        records.note(Code.CUT_SHORT, count=sum(cut), longest=data_config.longest)
    return Corpus(records.name, found, notices=records.notices, labelled=target is not None)


def written(inputs: dict[str, Any], labels: list[int] | Tensor, document: int, form: TargetText, extra: int) -> Example:
    """The model makes its decoder's inputs from `labels`, in its own way."""
    targets = torch.as_tensor(labels)
    return Example(inputs | {"labels": targets}, targets, document, form=form, extra=extra)


@contextmanager
def _languages(tokenizer: Any, row: Row, where: str) -> Iterator[None]:
    """A tokenizer such as NLLB's marks each side's language. A row may name others than those it was saved with."""
    own = {key: getattr(tokenizer, key) for key in _LANGUAGES if hasattr(tokenizer, key)}
    try:
        for key, saved in own.items():
            if not (language := row.get(key, saved)):
                raise InputError(f"The tokenizer needs each side's language. Give {key} at {where}, and in every row.")
            setattr(tokenizer, key, language)
        yield
    finally:
        for key in filter(own.get, own):
            setattr(tokenizer, key, own[key])
