"""Masked language models, such as BERT."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from pentimento.common import InputError
from pentimento.common.text import TextFile
from pentimento.finetuning.data.corpus import Corpus, Example, take_within_budget
from pentimento.finetuning.data.formats import is_text_file, stream_text_chunks
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records, cell_to_text, compute_document_id
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.tasks.base import PredictorKind

# With fewer documents, a corpus cannot be split into parts to fit on and to score on.
_MIN_DOCUMENTS = 12

# With fewer masked tokens, those parts are too small to score.
_MIN_MASKED_TOKENS = 200

# Running text is cut into documents of so many characters for each token of the context, so that most fit one window.
_CHARACTERS_PER_TOKEN = 3


class MaskedLM(PredictorKind):
    """A masked language model. It is scored on the 15% of tokens that Transformers' own collator masks."""

    name = "masked language model"
    auto_class = "AutoModelForMaskedLM"
    architectures = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    supported_options = ("context", "text_column")
    can_swap_heads = True

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        tokenizer = preprocessing.processor
        if tokenizer.mask_token is None:
            raise InputError("The tokenizer has no mask token.")
        max_length = min(data_config.context, preprocessing.max_length)

        if isinstance(source, Path) and is_text_file(source):
            documents = stream_text_chunks(TextFile.detect_unicode(source), _CHARACTERS_PER_TOKEN * max_length)
            records = Records(documents, name)
            text_column = "text"
        else:
            records = Records.read(source, name, [data_config.text_column])
            text_column = records.find_text_column(data_config.text_column)

        all_examples = _iter_masked_examples(records, text_column, tokenizer, max_length, data_config.seed)
        examples = take_within_budget(data_config.max_tokens, all_examples)
        corpus = Corpus(name, examples, notices=records.notices, task="masked")
        corpus.check_size(_MIN_DOCUMENTS, _MIN_MASKED_TOKENS, "masked tokens")
        preprocessing.check_tokens(corpus)
        return corpus


def _iter_masked_examples(
    records: Records, text_column: str, tokenizer: Any, max_length: int, seed: int
) -> Iterator[Example]:
    """Yield a masked example for each window of each text, with the texts in a random order."""
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    for location, row in records.iter_shuffled([text_column], seed):
        text = cell_to_text(row[text_column], location)
        document = compute_document_id(text)
        windows = tokenizer([text], truncation=True, max_length=max_length, return_overflowing_tokens=True)
        for window_number, input_ids in enumerate(windows["input_ids"]):
            # The collator draws from the global generator. That is seeded here, and then restored, so that the masks
            # depend only on the text and the seed.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(hash((document, window_number, seed)))
                masked_ids, labels = collator.torch_mask_tokens(torch.tensor([input_ids]))  # Both (1, length)
            yield Example({"input_ids": masked_ids[0]}, labels[0], document)
