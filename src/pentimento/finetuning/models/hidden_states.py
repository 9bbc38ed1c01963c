"""A model's final states on a whole corpus."""

from collections.abc import Callable

import torch
from torch import Tensor

from pentimento.finetuning.cache import Tensors, Work
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.models.precision import primed, quickly
from pentimento.finetuning.models.predictor import Predictor


@torch.no_grad()
def batch_states(predictor: Predictor, corpus: Corpus) -> list[tuple[Batch, Tensor]]:
    """Each batch, with its states."""
    with primed(predictor, corpus.longest), quickly(predictor.model):
        return [(each, predictor.states(each)) for each in corpus.batches()]


def kept_states(
    work: Work,
    name: str,
    loaded: Callable[[], Predictor],
    corpus: Corpus,
    arranged: Callable[[Corpus, Predictor], Corpus] = lambda corpus, _: corpus,
) -> list[Tensor]:
    """(targets, units) for each example, on the CPU. The corpus is `arranged` for the model, if that must be loaded."""

    def compute() -> Tensors:
        predictor, found = loaded(), dict[int, Tensor]()
        for batch, states in batch_states(predictor, arranged(corpus, predictor)):
            found |= {at: states[batch.examples == at].cpu() for at in set(batch.examples)}
        return {"states": torch.cat([found[at] for at in range(len(corpus))])}

    return [*work.once(name, compute)["states"].split(corpus.counts.tolist())]
