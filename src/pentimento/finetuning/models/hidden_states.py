"""Computing and caching a model's final hidden states for a whole corpus."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.models.loading import get_short_rope_length
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.processes import get_processes


@torch.no_grad()
def compute_hidden_states(predictor: Predictor, corpus: Corpus) -> list[tuple[Batch, Tensor]]:
    """Run the model on a corpus, and return each batch with its hidden states, of shape (n_targets, hidden_size)."""
    short_rope_length = get_short_rope_length(predictor.model.config)
    batches = []
    for indices in corpus.plan_batches():
        by_rope = groupby(indices, lambda index: corpus.examples[index].n_tokens > short_rope_length)
        batches += [corpus.make_batch(list(group)) for _, group in by_rope]
    processes = get_processes()

    def run(own_batches: Sequence[Batch]) -> list[Tensor]:
        with cached_bf16_weights(predictor, corpus.max_length), autocast_bf16(predictor.model):
            states = [predictor.hidden_states(batch) for batch in own_batches]
        return states if processes.count == 1 else [tensor.cpu() for tensor in states]

    all_states = processes.map(run, batches)
    if processes.count > 1:
        all_states = [tensor.to(predictor.model.device) for tensor in all_states]
    return list(zip(batches, all_states, strict=True))


def get_or_compute_hidden_states(
    cache: DiskCache,
    name: str,
    load_predictor: Callable[[], Predictor],
    corpus: Corpus,
    arranged: Callable[[Corpus, Predictor], Corpus] | None = None,
) -> list[Tensor]:
    """Load each example's final hidden states from the cache, first computing them if they are not there.

    Args:
        cache: The cache to use.
        name: The name of the cache entry.
        load_predictor: Returns the model. It is called only if the entry does not exist.
        corpus: The examples.
        arranged: Prepares the corpus for the loaded model, for example by packing shared prefixes.

    Returns:
        For each example, a tensor of shape (n_targets, hidden_size) on the CPU.
    """

    def compute() -> Tensors:
        predictor = load_predictor()
        prepared_corpus = corpus if arranged is None else arranged(corpus, predictor)
        states_by_example = {}
        for batch, hidden_states in compute_hidden_states(predictor, prepared_corpus):
            for example_index in set(batch.example_indices):
                states_by_example[example_index] = hidden_states[batch.example_indices == example_index].cpu()
        # Batches group the examples by length, so the corpus's order has to be restored.
        ordered_states = [states_by_example[example_index] for example_index in range(len(corpus))]
        return {"states": torch.cat(ordered_states)}

    all_states = cache.get_or_compute(name, compute)["states"]
    return list(all_states.split(corpus.n_targets.tolist()))
