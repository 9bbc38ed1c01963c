"""Examples for a masked language model."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import DataCollatorForLanguageModeling

from pentimento.common import InputError
from pentimento.common.text import TextFile
from pentimento.finetuning.data.corpus import Corpus, Example, take_within_budget
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.formats import is_running_text, pieces
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records, as_text, identity

_LETTERS = 3
"""Running text is cut into pieces of so many letters for each token of the context."""


def masked_texts(source: Source, name: str, preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    """Transformers' own collator hides 15% of the tokens. Which ones follows from the text and the seed."""
    tokenizer, longest = preprocessing.processor, min(data_config.context, preprocessing.longest)
    if tokenizer.mask_token is None:
        raise InputError("The tokenizer has no mask token.")
    if isinstance(source, Path) and is_running_text(source):
        records, column = Records(pieces(TextFile.in_unicode(source), _LETTERS * longest), name), "text"
    else:
        records = Records.read(source, name, [data_config.text_column])
        column = records.text_column(data_config.text_column)
    collator = DataCollatorForLanguageModeling(tokenizer)

    def examples() -> Iterator[Example]:
        for where, row in records.shuffled([column], data_config.seed):
            document = identity(text := as_text(row[column], where))
            windows = tokenizer([text], truncation=True, max_length=longest, return_overflowing_tokens=True)
            for at, ids in enumerate(windows["input_ids"]):
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(hash((document, at, data_config.seed)))
                    hidden, targets = collator.torch_mask_tokens(torch.tensor([ids]))
                yield Example({"input_ids": hidden[0]}, targets[0], document)

    return Corpus(name, take_within_budget(data_config.max_tokens, examples()), notices=records.notices, task="masked")
