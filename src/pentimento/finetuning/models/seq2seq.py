"""Generating text with an encoder-decoder model, through Transformers' `generate`."""

from copy import deepcopy
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin

from pentimento.finetuning.data.corpus import BATCH_TOKENS, Corpus
from pentimento.finetuning.models.loading import silence_libraries
from pentimento.finetuning.models.precision import autocast_bf16
from pentimento.finetuning.models.predictor import Predictor, to_model_device

# The limit on generated tokens when there is no reference text from which to derive one.
_MAX_LENGTH_WITHOUT_REFERENCE = 224

# Generation computes the logits of only one position at a time, so it can take larger batches than scoring.
_GENERATION_BATCH_TOKENS = 4 * BATCH_TOKENS


@torch.no_grad()
def generate_texts(predictor: Predictor, corpus: Corpus, max_length: int) -> list[list[int]]:
    """Generate an output for each example, with the model's own settings, such as beam search, but without sampling.

    Args:
        predictor: An encoder-decoder model.
        corpus: The examples.
        max_length: An upper limit on the length of the decoder's sequence.

    Returns:
        For each example, the token ids after those that set the language, up to and excluding the end token.
    """
    model = predictor.model
    generation_config = _make_generation_config(model, corpus, max_length)
    eos_token_ids = np.ravel(generation_config.eos_token_id).tolist()

    outputs_by_example = {}
    for example_indices in corpus.plan_batches(_GENERATION_BATCH_TOKENS):
        inputs = to_model_device(model, corpus.make_batch(example_indices).inputs)
        labels = inputs.pop("labels")
        n_forced_tokens = min(corpus.examples[index].origin.prefix_length for index in example_indices)
        decoder_input_ids = _make_decoder_prompt(model, labels, n_forced_tokens)
        with silence_libraries(), autocast_bf16(model):
            # Whisper overrides `generate`, and would choose the first tokens again.
            sequences = GenerationMixin.generate(
                model, **inputs, decoder_input_ids=decoder_input_ids, generation_config=generation_config
            )
        prompt_length = decoder_input_ids.shape[1]
        for index, token_ids in zip(example_indices, sequences[:, prompt_length:].tolist(), strict=True):
            outputs_by_example[index] = list(takewhile(lambda token_id: token_id not in eos_token_ids, token_ids))
    return [outputs_by_example[index] for index in range(len(corpus))]


def decode_text(token_ids: list[int], tokenizer: Any) -> str:
    """Decode token ids, without special tokens or surrounding whitespace."""
    with silence_libraries():
        return str(tokenizer.decode(token_ids, skip_special_tokens=True)).strip()


def _make_generation_config(model: Any, corpus: Corpus, max_length: int) -> Any:
    """Copy the model's generation config, with sampling turned off and a length limit that suits the corpus."""
    length_limit = _MAX_LENGTH_WITHOUT_REFERENCE
    if corpus.has_labels:
        longest_reference = int(corpus.n_targets.max())
        length_limit = 2 * longest_reference + 8
    generation_config = deepcopy(model.generation_config)
    generation_config.update(
        do_sample=False, num_return_sequences=1, max_length=min(length_limit, max_length), max_new_tokens=None
    )
    return generation_config


def _make_decoder_prompt(model: Any, labels: torch.Tensor, n_forced_tokens: int) -> torch.Tensor:
    """Return the decoder's start token and the first labels, of shape (batch_size, 1 + n_forced_tokens)."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        # mBART takes its start token from the labels.
        return model.prepare_decoder_input_ids_from_labels(labels)[:, : 1 + n_forced_tokens]
    forced_tokens = labels[:, :n_forced_tokens]
    return torch.nn.functional.pad(forced_tokens, (1, 0), value=model.config.decoder_start_token_id)
