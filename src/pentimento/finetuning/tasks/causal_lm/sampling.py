"""Text sampled from the base model, to stand in for the data that it was trained on."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pentimento.common import InputError, Steps
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.models.generation import BatchGenerator, sample_tokens
from pentimento.finetuning.models.generation_batches import MAX_CACHED_TOKENS
from pentimento.finetuning.models.predictor import Predictor

NAME = "sampled text"
# Fewer documents could not be split into train, validation and test.
_MIN_SAMPLES = 32


def sample_text(
    load_model: Callable[[], Predictor],
    preprocessing: Preprocessing,
    data_config: DataConfig,
    cache: DiskCache,
    steps: Steps,
) -> Corpus:
    """Sample about `data_config.max_tokens` tokens at temperature 1. Each sample is one document.

    Samples fill the context if they can. Were they shorter than the new data, a repair could tell the two by position.
    """
    length = min(data_config.context, max(data_config.max_tokens // _MIN_SAMPLES, 2))
    n_samples = max(data_config.max_tokens // length, _MIN_SAMPLES)
    batch_size = max(MAX_CACHED_TOKENS // length, 1)
    step = steps(n_samples)

    samples: list[Tensor] = []
    for batch_index, start in enumerate(range(0, n_samples, batch_size)):
        n_rows = min(batch_size, n_samples - start)
        seed = data_config.seed * n_samples + batch_index
        sample_batch = partial(_sample_batch, load_model, preprocessing, n_rows, length, seed)
        for token_ids in cache.get_or_compute(f"sampled/{batch_index}", sample_batch)["ids"]:
            samples.append(token_ids)
            step()
    return Corpus(NAME, [make_example(token_ids.tolist(), index) for index, token_ids in enumerate(samples)])


def _sample_batch(
    load_model: Callable[[], Predictor], preprocessing: Preprocessing, n_rows: int, length: int, seed: int
) -> dict[str, Tensor]:
    """Sample from the token that begins a text, and past any that ends one, as packed training text runs on."""
    predictor = load_model()
    tokenizer = preprocessing.processor
    text_config = predictor.model.config.get_text_config()
    candidates = (tokenizer.bos_token_id, tokenizer.eos_token_id, getattr(text_config, "bos_token_id", None))
    start_id = next((token_id for token_id in candidates if token_id is not None), None)
    if start_id is None:
        raise InputError(
            "The base model has no token that begins or ends a text, so no text can be sampled. Give old data."
        )

    # Samples keep the start token only if real text gets it too. Otherwise a repair could tell old from new by it.
    keeps_start = tokenizer("a")["input_ids"][:1] == [start_id]
    prefix = [start_id] if keeps_start else []
    generator = torch.Generator().manual_seed(seed)

    def sample_next(_generated: Tensor, logits: Tensor) -> Tensor:
        return sample_tokens(logits[:, : preprocessing.vocab_size].softmax(1), generator)

    continuations = BatchGenerator(predictor, (), sampler=sample_next).generate(
        [[start_id]] * n_rows, length - len(prefix)
    )
    return {"ids": torch.tensor([prefix + continuation for continuation in continuations])}
