"""Generating text with an encoder-decoder, through its own `generate` and under its own generation config."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from pentimento.finetuning.data.corpus import BATCH_TOKENS, Corpus, Example
from pentimento.finetuning.models.generation_config import make_greedy, use_generation_config
from pentimento.finetuning.models.loading import get_max_positions, silence_libraries
from pentimento.finetuning.models.predictor import Predictor, to_model_device

# The room for generated tokens when there is no reference text from which to derive it.
_ROOM_WITHOUT_REFERENCE = 224

# Transformers generates this many tokens after the start token if a generation config sets no limit.
_DEFAULT_NEW_TOKENS = 20

# Generation computes the logits of only one position at a time, so it can take larger batches than scoring.
_GENERATION_BATCH_TOKENS = 4 * BATCH_TOKENS


def read_whisper_prompt(generation_config: Any) -> tuple[str | None, str | None]:
    """Return the language and the task that Whisper's generation config sets. Each is None if it is left open."""
    language = getattr(generation_config, "language", None)
    task = getattr(generation_config, "task", None)
    if language or task:
        return language, task

    # Older configs give the same as pairs of a position and a token.
    forced_ids = {token_id for _, token_id in getattr(generation_config, "forced_decoder_ids", None) or ()}
    language_ids = getattr(generation_config, "lang_to_id", {})
    task_ids = getattr(generation_config, "task_to_id", {})
    languages = [name for name, token_id in language_ids.items() if token_id in forced_ids]
    tasks = [name for name, token_id in task_ids.items() if token_id in forced_ids]
    return next(iter(languages), None), next(iter(tasks), None)


@torch.no_grad()
def generate_texts(predictor: Predictor, corpus: Corpus, tokenizer: Any, generation_config: Any) -> list[list[int]]:
    """Generate an output for each example as `generate` does, but without sampling, and with room to finish.

    Args:
        predictor: An encoder-decoder model.
        corpus: The examples. A language that one's row names is passed on to `generate`.
        tokenizer: The model's tokenizer.
        generation_config: The config of the checkpoint whose weights the model now has.

    Returns:
        For each example, the token ids after those that set the language, up to and excluding the end token.
    """
    model = predictor.model
    greedy_config = make_greedy(generation_config)
    greedy_config.max_length = _choose_max_length(model.config, generation_config, corpus)
    greedy_config.forced_eos_token_id = generation_config.forced_eos_token_id
    marker_ids = {*tokenizer.all_special_ids, *getattr(tokenizer, "lang_code_to_id", {}).values()}
    outputs_by_example = {}
    for example_indices in _plan_batches(corpus, generation_config):
        example = corpus.examples[example_indices[0]]
        inputs = to_model_device(model, corpus.make_batch(example_indices).inputs)
        del inputs["labels"]
        with use_generation_config(model, greedy_config):
            if model.config.model_type == "whisper":
                sequences = _generate_with_whisper(model, inputs, example, tokenizer)
            else:
                sequences = _generate(model, inputs, example, tokenizer)
        for index, token_ids in zip(example_indices, sequences, strict=True):
            outputs_by_example[index] = _strip_markers(token_ids, example, marker_ids, generation_config)
    return [outputs_by_example[index] for index in range(len(corpus))]


def decode_text(token_ids: list[int], tokenizer: Any) -> str:
    """Decode token ids, without special tokens or surrounding whitespace."""
    with silence_libraries():
        return str(tokenizer.decode(token_ids, skip_special_tokens=True)).strip()


def _choose_max_length(config: Any, generation_config: Any, corpus: Corpus) -> int:
    """Return the generation config's own limit on the length, raised if a text might not finish within it."""
    n_start_tokens = 0 if config.model_type == "whisper" else 1  # Whisper adds its own to the limit.
    if generation_config.max_new_tokens:
        own_limit = n_start_tokens + generation_config.max_new_tokens
    else:
        own_limit = generation_config.max_length or n_start_tokens + _DEFAULT_NEW_TOKENS

    longest_reference = max(example.origin.n_tokens for example in corpus.examples)
    min_length = generation_config.min_new_tokens or generation_config.min_length or 0
    room = 2 * max(longest_reference, min_length) + 8
    if not longest_reference:
        room = max(room, _ROOM_WITHOUT_REFERENCE)

    n_positions = (
        getattr(config, "max_target_positions", None)
        or getattr(config, "max_decoder_position_embeddings", None)
        or get_max_positions(getattr(config, "decoder", config))
    )
    return min(max(own_limit, room), n_positions)


def _plan_batches(corpus: Corpus, generation_config: Any) -> Iterator[list[int]]:
    """Group the examples that one call of `generate` can take, with the result that each would have alone."""
    # These two settings act on the tokens of the source, and would count its padding among them.
    has_source_penalty = generation_config.encoder_repetition_penalty not in (None, 1)
    reads_padding = has_source_penalty or generation_config.encoder_no_repeat_ngram_size

    groups = defaultdict(list)
    for index, example in enumerate(corpus.examples):
        source_length = example.n_encoder_tokens if reads_padding else None
        groups[example.origin.language, source_length].append(index)
    for indices in groups.values():
        for batch in corpus.select(indices).plan_batches(_GENERATION_BATCH_TOKENS):
            yield [indices[position] for position in batch]


def _generate(model: Any, inputs: dict[str, Any], example: Example, tokenizer: Any) -> list[list[int]]:
    """Generate for a batch whose examples all have the language of `example`, and leave out the start token."""
    arguments = _make_language_arguments(model, example)
    if model.generation_config.stop_strings:
        arguments["tokenizer"] = tokenizer
    return model.generate(**inputs, **arguments)[:, 1:].tolist()


def _make_language_arguments(model: Any, example: Example) -> dict[str, Any]:
    """Make the arguments by which this model's `generate` is told an example's language.

    There are none if the row names no language and the generation config has its own.
    """
    language = example.origin.language
    if language is None:
        return {}
    generation_config = model.generation_config
    has_forced_language = generation_config.forced_bos_token_id is not None
    if has_forced_language:
        return {"forced_bos_token_id": language.token_id} if language.is_from_row else {}
    if "tgt_lang" in inspect.signature(model.generate).parameters:  # SeamlessM4T has an argument of its own.
        return {"tgt_lang": language.code}

    start_token_id = generation_config.decoder_start_token_id
    trained_start_token_id = start_token_id
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        trained_start_token_id = model.prepare_decoder_input_ids_from_labels(example.targets[None])[0, 0].item()
    if trained_start_token_id != language.token_id:
        start_token_id = trained_start_token_id if start_token_id is None else start_token_id
        return {"decoder_start_token_id": start_token_id, "forced_bos_token_id": language.token_id}

    # The first mBART and PLBART start with the language itself.
    has_start_language = start_token_id not in (None, model.config.bos_token_id, model.config.eos_token_id)
    if has_start_language and not language.is_from_row:
        return {}
    return {"decoder_start_token_id": language.token_id}


def _generate_with_whisper(model: Any, inputs: dict[str, Any], example: Example, tokenizer: Any) -> list[list[int]]:
    """Generate for a batch of clips that all have the language of `example`, and leave out any timestamps."""
    generation_config = model.generation_config
    language = example.origin.language
    if language and language.is_from_row:
        _, task = read_whisper_prompt(generation_config)
        if hasattr(generation_config, "lang_to_id"):
            generation_config.language = language.code
            generation_config.task = task
        else:  # An older config has no table of languages, and takes the tokens themselves.
            prefix_ids = example.targets[: example.origin.prefix_length].tolist()
            generation_config.forced_decoder_ids = list(enumerate(prefix_ids, start=1))
            generation_config.language = None
            generation_config.task = None

    arguments = {"tokenizer": tokenizer} if generation_config.stop_strings else {}
    sequences = model.generate(**inputs, **arguments, temperature=0.0).tolist()
    if not getattr(generation_config, "return_timestamps", False):
        return sequences
    last_text_id = generation_config.no_timestamps_token_id  # The timestamps come after it in the vocabulary.
    return [[token_id for token_id in token_ids if token_id <= last_text_id] for token_ids in sequences]


def _strip_markers(token_ids: list[int], example: Example, marker_ids: set[int], generation_config: Any) -> list[int]:
    """Cut the end token and any padding off a generated sequence, and the special tokens with which labels begin."""
    eos_token_ids = np.ravel(generation_config.eos_token_id).tolist()
    token_ids = list(takewhile(lambda token_id: token_id not in eos_token_ids, token_ids))
    while token_ids and token_ids[-1] == generation_config.pad_token_id:
        token_ids.pop()

    n_markers = 0
    for token_id in token_ids[: example.origin.prefix_length]:
        if token_id not in marker_ids:
            break
        n_markers += 1
    return token_ids[n_markers:]
