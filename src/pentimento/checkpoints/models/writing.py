"""What an encoder-decoder writes, through Transformers' `generate`."""

from copy import deepcopy
from typing import Any

import torch
from transformers import GenerationMixin

from pentimento.checkpoints.data.corpus import BATCH_TOKENS, Corpus
from pentimento.checkpoints.models.loading import quietly
from pentimento.checkpoints.models.predictor import Predictor, on_device
from pentimento.checkpoints.models.speed import quickly

_UNLABELLED = 224
"""The most tokens where no text is wanted. Otherwise it is twice the longest that is, and a few more."""


@torch.no_grad()
def texts_of(predictor: Predictor, corpus: Corpus, tokenizer: Any, longest: int) -> list[str]:
    """With the model's own settings, such as beams, but no sampling. It is told each example's language."""
    model, said = predictor.model, dict[int, str]()
    settings = deepcopy(model.generation_config)
    most = 2 * int(corpus.counts.max()) + 8 if corpus.labelled else _UNLABELLED
    settings.update(do_sample=False, num_return_sequences=1, max_length=min(most, longest), max_new_tokens=None)
    for places in corpus.plan(4 * BATCH_TOKENS):
        inputs = on_device(model, corpus.batch(places).inputs)
        begun = _begun(model, inputs.pop("labels"), min(corpus.examples[at].form.given for at in places))
        with quietly(), quickly(model):  # Whisper's own `generate` would choose the first tokens anew.
            ids = GenerationMixin.generate(model, **inputs, decoder_input_ids=begun, generation_config=settings)
        said |= dict(zip(places, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
    return [said[at].strip() for at in range(len(corpus))]


def _begun(model: Any, labels: torch.Tensor, given: int) -> torch.Tensor:
    """The token that starts the decoder, which for mBART is in the labels, and then their first ones."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)[:, : given + 1]
    return torch.nn.functional.pad(labels[:, :given], (1, 0), value=model.config.decoder_start_token_id)
