"""What the old model predicted along some examples, and how far another model's predictions are from that.

Only each place's likeliest tokens are kept, with all others as one outcome. So nothing of the old model stays in
memory, and the divergence is a lower bound on that over the whole vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pentimento.finetuning.data.corpus import IGNORE_INDEX, Batch, Corpus, Example
from pentimento.finetuning.models.gradients import gradient_checkpointing
from pentimento.finetuning.models.hidden_states import iter_hidden_states
from pentimento.finetuning.models.precision import autocast_bf16, fastest_attention
from pentimento.finetuning.models.predictor import Predictor, at_scored_positions
from pentimento.finetuning.models.sharded import ShardedPredictor

_LIKELIEST, _TOKENS = 64, 256
_STRETCH = 24
_PLAUSIBLE = np.log(10)
"""With a wider range, a wrong fact in place of the right one would not count."""
_SCORES = 4.0
"""The weight of the squared distance between scores, in place of a divergence."""
_FIRST = 0.5
"""The weight of an example's first target, beside 1 for all its targets. It decides an answer's form."""


@dataclass(frozen=True)
class Recall:
    """For each example, (targets, likeliest): the `tokens`, and their log-probabilities `logs`.

    Of a head that gives scores, `logs` are those, and distances are in the unit of their `variance`.
    """

    corpus: Corpus
    tokens: Sequence[Tensor]
    logs: Sequence[Tensor]
    variance: float | None = None

    @classmethod
    @torch.no_grad()
    def of(cls, corpus: Corpus, old: Predictor) -> "Recall":
        head, found, scores = old.head, dict[int, tuple[Tensor, Tensor]](), corpus.examples[0].values is not None

        def kept(logits: Tensor) -> tuple[Tensor, Tensor]:
            return (
                (logits, logits[:, :0]) if scores else logits.log_softmax(1).topk(min(_LIKELIEST, len(head.weight) - 1))
            )

        for batch, states in iter_hidden_states(old, corpus):
            with autocast_bf16(old.model):
                tops = [kept(head.logits(each)) for each in states.split(_TOKENS)]
            values, tokens = (torch.cat(each).cpu() for each in zip(*tops, strict=True))
            found |= {at: (tokens[batch.examples == at], values[batch.examples == at]) for at in set(batch.examples)}
        chosen, logs = zip(*(found[at] for at in range(len(corpus))), strict=True)
        return cls(corpus, chosen, logs, float(torch.cat(logs).var(0).sum()) + 1e-12 if scores else None)

    def select(self, places: Sequence[int]) -> "Recall":
        tokens, logs = ([each[at] for at in places] for each in (self.tokens, self.logs))
        return Recall(self.corpus.select(places), tokens, logs, self.variance)

    def cut(self, counts: Sequence[int]) -> "Recall":
        """Each example of a language model with only its first targets, at most so many."""
        examples = [*map(_opening, self.corpus.examples, counts)]
        tokens, logs = ([each[:n] for each, n in zip(part, counts, strict=True)] for part in (self.tokens, self.logs))
        return Recall(replace(self.corpus, examples=examples), tokens, logs, self.variance)

    @torch.no_grad()
    def drifts(self, model: Predictor) -> np.ndarray:
        """For each example, what has `strayed` at its worst place; in a long one, the mean of that over stretches.

        One token sends a whole answer astray, which a mean over places would hide.
        """
        head, found = model.head, np.zeros(len(self.corpus))
        for batch, states in iter_hidden_states(model, self.corpus):
            with autocast_bf16(model.model):
                each = torch.cat([self._drift(head.logits(states[at]), *old) for at, *old in self._pieces(batch)])
            for at in set(batch.examples):
                own = each.cpu()[batch.examples == at]
                found[at] = np.mean([float(part.max()) for part in own.tensor_split(max(len(own) // _STRETCH, 1))])
        return found

    def teach(self, model: Predictor, share: slice, backward: Callable[[Tensor], None]) -> None:
        """Take the gradient of the mean divergence; or of the terms that belong to a `share` of the examples."""
        mine, targets = self.select(range(len(self.corpus))[share]), int(self.corpus.n_targets.sum())
        sharded = isinstance(model, ShardedPredictor)
        for batch in [mine.corpus.batch(range(len(mine.corpus)))] if sharded else mine.corpus.batches():
            weights = torch.full((len(batch.targets),), 1 / targets)
            weights[batch.firsts] += _FIRST / len(self.corpus) * (batch.task == "tokens")
            weights, pieces = weights.to(model.layer.weight.device), mine._pieces(batch)
            with gradient_checkpointing(model, batch), fastest_attention(model.model, self.corpus.longest):
                if sharded:  # Each process takes one gradient, through the whole model.
                    logits = at_scored_positions(model.run(batch).logits, batch).float()
                    losses = torch.cat([self._loss(logits[rows], *old) for rows, *old in pieces])
                    backward((losses * weights.to(losses.device)).sum())
                    continue
                states = model.hidden_states(batch)
                cut = states.detach().requires_grad_()  # So that the logits of only a few tokens are held.
                for rows, *old in pieces:
                    backward((self._loss(model.logits(cut[rows]), *old) * weights[rows]).sum())
                if states.requires_grad:
                    states.backward(cut.grad)

    def _loss(self, logits: Tensor, tokens: Tensor, logs: Tensor) -> Tensor:
        return divergence(logits, tokens, logs) if self.variance is None else _SCORES * self._squared(logits, logs)

    def _drift(self, logits: Tensor, tokens: Tensor, logs: Tensor) -> Tensor:
        """Scores drift by how far they have moved, in standard deviations, up to one."""
        return (
            strayed(logits, tokens, logs) if self.variance is None else self._squared(logits, logs).sqrt().clamp(max=1)
        )

    def _squared(self, scores: Tensor, old: Tensor) -> Tensor:
        return (scores - old.to(scores.device)).square().sum(1) / (self.variance or 1)

    def _pieces(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        """A few of its targets at a time: their places, and the old model's tokens and log-probabilities."""
        order = dict.fromkeys(batch.examples)
        tokens, logs = (torch.cat([each[at] for at in order]) for each in (self.tokens, self.logs))
        return [(rows, tokens[rows], logs[rows]) for rows in torch.arange(len(tokens)).split(_TOKENS)]


def _opening(whole: Example, count: int) -> Example:
    places = (whole.targets != IGNORE_INDEX).nonzero()[:, 0]
    if len(places) <= count:
        return whole
    end = int(places[count])
    inputs = whole.inputs | {"input_ids": whole.inputs["input_ids"][:end]}
    return whole._replace(inputs=inputs, targets=whole.targets[:end])


def divergence(logits: Tensor, tokens: Tensor, logs: Tensor) -> Tensor:
    """KL(old ‖ new) for each row of `logits`, over the old model's `tokens` and one outcome for all the rest."""
    tokens, logs, new = tokens.to(logits.device), logs.to(logits.device), logits.log_softmax(1)
    new = torch.cat([new.gather(1, tokens), new.scatter(1, tokens, -torch.inf).logsumexp(1, keepdim=True)], 1)
    old = torch.cat([logs.exp(), (1 - logs.exp().sum(1, keepdim=True)).clamp(min=0)], 1)
    return (torch.xlogy(old, old) - old * new).sum(1)


def strayed(logits: Tensor, tokens: Tensor, logs: Tensor) -> Tensor:
    """For each row, the probability that has left the tokens that were at least a tenth as likely as the likeliest."""
    tokens, logs = tokens.to(logits.device), logs.to(logits.device)
    lost = logs.exp() - logits.softmax(1).gather(1, tokens)
    return lost.where(logs >= logs[:, :1] - _PLAUSIBLE, 0).sum(1).clamp(min=0)
