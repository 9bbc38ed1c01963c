"""A teacher's predictions on a corpus, cached so that the teacher need not stay in memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Batch, Corpus, Example
from pentimento.finetuning.models.hidden_states import compute_hidden_states
from pentimento.finetuning.models.precision import autocast_bf16
from pentimento.finetuning.models.predictor import Predictor

# Logits over the whole vocabulary are held for only this many positions at a time.
POSITIONS_PER_CHUNK = 256


@dataclass(frozen=True)
class Reference:
    """A teacher's top-k log-probabilities at every scored position of a corpus.

    The k outcomes are the position's own label, which comes first, and the likeliest other tokens. All remaining tokens
    are pooled into one more outcome, so a KL divergence over these outcomes is a lower bound on the whole one.

    Attributes:
        token_ids: For each example, (positions, k).
        values: For each example, (positions, k + 1) log-probabilities. If the head gives scores and not classes, they
            are those scores, and `token_ids` has no columns.
        score_variance: For such a head, the total variance of its scores. Errors are measured in that unit.
    """

    corpus: Corpus
    token_ids: Sequence[Tensor]
    values: Sequence[Tensor]
    score_variance: float | None = None

    @classmethod
    def compute(cls, corpus: Corpus, teacher: Predictor, top_k: int) -> "Reference":
        """Run a teacher on a corpus."""
        return cls._from_tensors(corpus, _predict(corpus, teacher, top_k))

    @classmethod
    def load_or_compute(
        cls,
        cache: DiskCache,
        corpus: Corpus,
        load_teacher: Callable[[], Predictor],
        top_k: int,
        vocab_size: int | None = None,
    ) -> "Reference":
        """Run a teacher unless its predictions are on disk. Tokens from `vocab_size` on, if given, are left out."""
        tensors = cache.get_or_compute("reference", lambda: _predict(corpus, load_teacher(), top_k, vocab_size))
        return cls._from_tensors(corpus, tensors)

    @classmethod
    def _from_tensors(cls, corpus: Corpus, tensors: Tensors) -> "Reference":
        sizes = corpus.n_targets.tolist()
        values = tensors["values"]
        score_variance = float(values.var(0).sum()) + 1e-12 if _has_scores(corpus) else None
        return cls(corpus, tensors["token_ids"].split(sizes), values.split(sizes), score_variance)

    def __len__(self) -> int:
        return len(self.corpus)

    def select(self, indices: Iterable[int]) -> "Reference":
        """Return the reference for some of the examples."""
        indices = list(indices)
        token_ids = [self.token_ids[index] for index in indices]
        values = [self.values[index] for index in indices]
        return Reference(self.corpus.select(indices), token_ids, values, self.score_variance)

    def truncate(self, lengths: Sequence[int]) -> "Reference":
        """Cut each example of a causal language model after the given number of scored positions."""
        examples = list(map(_truncate_example, self.corpus.examples, lengths))
        token_ids = [rows[:length] for rows, length in zip(self.token_ids, lengths, strict=True)]
        values = [rows[:length] for rows, length in zip(self.values, lengths, strict=True)]
        return Reference(replace(self.corpus, examples=examples), token_ids, values, self.score_variance)

    def for_batch(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return `token_ids` and `values`, with a row for each of a batch's targets."""
        indices = dict.fromkeys(batch.example_indices)
        token_ids = torch.cat([self.token_ids[index] for index in indices])
        values = torch.cat([self.values[index] for index in indices])
        return token_ids.to(device), values.to(device)


def pool_logits(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Reduce (positions, vocabulary) logits to (positions, k + 1): those of `token_ids`, and one for all others."""
    kept = logits.gather(1, token_ids)
    others = logits.scatter(1, token_ids, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([kept, others], 1)


@torch.no_grad()
def _predict(corpus: Corpus, teacher: Predictor, top_k: int, vocab_size: int | None = None) -> Tensors:
    """Return the `token_ids` and `values` of all scored positions, in the corpus's order."""
    head = teacher.head
    token_ids = []
    values = []
    example_indices = []
    for batch, hidden_states in compute_hidden_states(teacher, corpus):
        example_indices += batch.example_indices.tolist()
        chunks = zip(hidden_states.split(POSITIONS_PER_CHUNK), batch.targets.split(POSITIONS_PER_CHUNK), strict=True)
        for chunk, labels in chunks:
            with autocast_bf16(teacher.model):
                logits = head.logits(chunk)  # (positions, vocabulary)
            if _has_scores(corpus):
                token_ids.append(torch.zeros(len(logits), 0, dtype=torch.long))
                values.append(logits.cpu())
                continue
            logits = logits[:, :vocab_size]
            k = min(top_k, logits.shape[1] - 1)  # At least one token is left to pool.
            label_first = logits.scatter(1, labels.to(logits.device)[:, None], torch.inf)
            top_ids = label_first.topk(k).indices
            token_ids.append(top_ids.cpu())
            values.append(pool_logits(logits, top_ids).log_softmax(1).cpu())

    order = torch.tensor(example_indices).argsort(stable=True)
    return {"token_ids": torch.cat(token_ids)[order], "values": torch.cat(values)[order]}


def _has_scores(corpus: Corpus) -> bool:
    return corpus.examples[0].target_scores is not None


def _truncate_example(example: Example, length: int) -> Example:
    scored_positions = (example.targets != IGNORE_INDEX).nonzero()[:, 0]
    if len(scored_positions) <= length:
        return example
    end = int(scored_positions[length])
    inputs = example.inputs | {"input_ids": example.inputs["input_ids"][:end]}
    return example._replace(inputs=inputs, targets=example.targets[:end])
