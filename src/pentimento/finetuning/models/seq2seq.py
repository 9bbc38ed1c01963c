"""What an encoder-decoder writes, through Transformers' `generate`."""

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

_UNLABELLED = 224
"""The most tokens where no text is wanted. Otherwise it is twice the longest that is, and a few more."""


@torch.no_grad()
def generate_texts(predictor: Predictor, corpus: Corpus, longest: int) -> list[list[int]]:
    """For each example, the tokens between those that set its language and the end.

    The model's own settings hold, such as beams, but nothing is sampled.
    """
    model, said = predictor.model, dict[int, list[int]]()
    settings = deepcopy(model.generation_config)
    ends = np.ravel(settings.eos_token_id).tolist()
    most = 2 * int(corpus.n_targets.max()) + 8 if corpus.labelled else _UNLABELLED
    settings.update(do_sample=False, num_return_sequences=1, max_length=min(most, longest), max_new_tokens=None)
    for places in corpus.plan_batches(4 * BATCH_TOKENS):
        inputs = to_model_device(model, corpus.batch(places).inputs)
        begun = _begun(model, inputs.pop("labels"), min(corpus.examples[at].form.given for at in places))
        with silence_libraries(), autocast_bf16(model):  # Whisper's own `generate` would choose the first tokens anew.
            ids = GenerationMixin.generate(model, **inputs, decoder_input_ids=begun, generation_config=settings)
        rows = ([*takewhile(lambda token: token not in ends, each)] for each in ids[:, begun.shape[1] :].tolist())
        said |= dict(zip(places, rows, strict=True))
    return [said[at] for at in range(len(corpus))]


def decode_text(ids: list[int], tokenizer: Any) -> str:
    with silence_libraries():
        return str(tokenizer.decode(ids, skip_special_tokens=True)).strip()


def _begun(model: Any, labels: torch.Tensor, given: int) -> torch.Tensor:
    """The token that starts the decoder, which for mBART is in the labels, and then their first ones."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)[:, : given + 1]
    return torch.nn.functional.pad(labels[:, :given], (1, 0), value=model.config.decoder_start_token_id)
