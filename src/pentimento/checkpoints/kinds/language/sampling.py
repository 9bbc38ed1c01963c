"""Text from the old model, to stand in for the data that it was trained on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.data.language import example
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.models.loading import quietly, vocabulary
from pentimento.checkpoints.work import Work
from pentimento.core import InputError, Steps
from pentimento.deep.reading.state import kept_randomness

NAME = "sampled text"
_SAMPLES, _CACHED = 32, 8192
"""The fewest samples, which is also the most in a batch; and the most tokens whose keys and values are held."""


def _plan(tokens: int, context: int) -> tuple[int, int, int]:
    """The batches to draw, the samples in each, and their length.

    They fill the context if they can. Were they shorter than the new data, a repair could tell the two by position.
    """
    length = min(context, max(tokens // _SAMPLES, 2))
    rows = min(max(_CACHED // length, 1), _SAMPLES)
    return max(tokens // (length * rows), 1), rows, length


def sampled(model: Callable[[], Any], takes: Preprocessing, how: Sampling, work: Work, steps: Steps) -> Corpus:
    """About so many tokens, drawn from the model's whole distribution at temperature 1. Each sample is a document.

    Samples start at the token that begins a text, and run on past any that ends one, as packed training text does.
    They keep that token only if the tokenizer gives it to real text too, or a repair could tell old from new by it.
    """
    batches, *shape = _plan(how.max_tokens, how.context)
    step = steps(batches)
    rows: list[torch.Tensor] = []
    for at in range(batches):
        rows += work.once(f"sampled/{at}", partial(_draw, model, takes, shape, how.seed * batches + at))["ids"]
        step()
    return Corpus(NAME, [example(ids.tolist(), at) for at, ids in enumerate(rows)])


def _draw(loaded: Callable[[], Any], takes: Preprocessing, shape: list[int], seed: int) -> dict[str, torch.Tensor]:
    model, tokenizer, (rows, length) = loaded(), takes.processor, shape
    starts = (
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        getattr(model.config.get_text_config(), "bos_token_id", None),
    )
    if (start := next((each for each in starts if each is not None), None)) is None:
        raise InputError(
            "The old model has no token that begins or ends a text, so none can be sampled: give old data."
        )
    skipped = int(tokenizer("a")["input_ids"][:1] != [start])
    own, model.generation_config = model.generation_config, GenerationConfig()  # Its own would sharpen, and stop.
    model.generation_config.update(do_sample=True, top_k=0, max_new_tokens=length - 1 + skipped, pad_token_id=start)
    model.generation_config.suppress_tokens = [*range(takes.vocabulary or 0, vocabulary(model.config))] or None
    ids = torch.full((rows, 1), start, device=model.device)
    try:
        with kept_randomness(), quietly():
            torch.manual_seed(seed)
            return {"ids": model.generate(ids, attention_mask=torch.ones_like(ids))[:, skipped:]}
    finally:
        model.generation_config = own
