"""Text from the old model, to stand in for the data that it was trained on."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pentimento.common import InputError, Steps
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.models.generation import MAX_CACHED_TOKENS, Speaker, sample_tokens
from pentimento.finetuning.models.predictor import Predictor

NAME = "sampled text"
_SAMPLES = 32
"""The fewest that are drawn."""


def _plan(tokens: int, context: int) -> tuple[int, int, int]:
    """The samples to draw, the most in a batch, and their length.

    They fill the context if they can. Were they shorter than the new data, a repair could tell the two by position.
    """
    length = min(context, max(tokens // _SAMPLES, 2))
    group = min(max(MAX_CACHED_TOKENS // 2 // length, 1), _SAMPLES)  # Work of version 1 has whole groups of this size.
    return max(tokens // (length * group), 1) * group, max(MAX_CACHED_TOKENS // length, 1), length


def sample_text(
    model: Callable[[], Predictor],
    preprocessing: Preprocessing,
    data_config: DataConfig,
    cache: DiskCache,
    steps: Steps,
) -> Corpus:
    """About so many tokens, drawn from the model's whole distribution at temperature 1. Each sample is a document.

    Samples start at the token that begins a text, and run on past any that ends one, as packed training text does.
    They keep that token only if the tokenizer gives it to real text too, or a repair could tell old from new by it.
    """
    count, most, length = _plan(data_config.max_tokens, data_config.context)
    step, at = steps(count), 0
    rows: list[torch.Tensor] = []
    while (left := count - len(rows)) > 0:
        draw = partial(_draw, model, preprocessing, [min(left, most), length], data_config.seed * count + at)
        for each in cache.get_or_compute(f"sampled/{at}", draw)["ids"]:
            rows.append(each)
            step()
        at += 1
    return Corpus(NAME, [make_example(ids.tolist(), at) for at, ids in enumerate(rows)])


def _draw(
    loaded: Callable[[], Predictor], preprocessing: Preprocessing, shape: list[int], seed: int
) -> dict[str, torch.Tensor]:
    predictor, tokenizer, (rows, length) = loaded(), preprocessing.processor, shape
    starts = (
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        getattr(predictor.model.config.get_text_config(), "bos_token_id", None),
    )
    if (start := next((each for each in starts if each is not None), None)) is None:
        raise InputError(
            "The old model has no token that begins or ends a text, so none can be sampled: give old data."
        )
    skipped, random = int(tokenizer("a")["input_ids"][:1] != [start]), torch.Generator().manual_seed(seed)

    def pick(_said: Tensor, scores: Tensor) -> Tensor:
        return sample_tokens(scores[:, : preprocessing.vocabulary].softmax(1), random)

    said = Speaker(predictor, ()).continued([[start]] * rows, length - 1 + skipped, pick)
    return {"ids": torch.tensor([[start, *each][skipped:] for each in said])}
