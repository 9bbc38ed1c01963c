"""A model's final states on a whole corpus."""

from collections.abc import Callable

import torch
from torch import Tensor

from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor


@torch.no_grad()
def iter_hidden_states(predictor: Predictor, corpus: Corpus) -> list[tuple[Batch, Tensor]]:
    """Each batch, with its states."""
    with cached_bf16_weights(predictor, corpus.longest), autocast_bf16(predictor.model):
        return [(each, predictor.hidden_states(each)) for each in corpus.batches()]


def cached_hidden_states(
    cache: DiskCache,
    name: str,
    loaded: Callable[[], Predictor],
    corpus: Corpus,
    arranged: Callable[[Corpus, Predictor], Corpus] = lambda corpus, _: corpus,
) -> list[Tensor]:
    """(targets, units) for each example, on the CPU. The corpus is `arranged` for the model, if that must be loaded."""

    def compute() -> Tensors:
        predictor, found = loaded(), dict[int, Tensor]()
        for batch, states in iter_hidden_states(predictor, arranged(corpus, predictor)):
            found |= {at: states[batch.examples == at].cpu() for at in set(batch.examples)}
        return {"states": torch.cat([found[at] for at in range(len(corpus))])}

    return [*cache.get_or_compute(name, compute)["states"].split(corpus.n_targets.tolist())]
