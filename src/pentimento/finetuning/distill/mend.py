"""Teaching a model to tell the new task's inputs from all others, and to treat those as it used to.

The main directions of each linear layer's update become the two factors of a low-rank correction. They are trained
to follow the old model through old data, and the fine-tuned model through the new. An update that acts on every input
can so learn when to act, with no more rank than it had.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.distill.base import TEACHERS, Fitting
from pentimento.finetuning.distill.corrections import RANK, Correction, Training, imitation, matching
from pentimento.finetuning.distill.layers import Layer, linear_layers
from pentimento.finetuning.models.gradients import gradient_checkpointing
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.hidden_states import cached_hidden_states
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import is_offloaded
from pentimento.finetuning.models.weights import Blend, WeightVersions

_RATES = (0.025, 0.1)
"""Of the two factors, in units of their typical entry."""


class Round(NamedTuple):
    """`pace` scales the rates. On new data, leads beyond `sure` are defended; see `imitation`."""

    steps: int
    pace: float
    sure: float | None = None


class Teaching(NamedTuple):
    """How one task is taught.

    Attributes:
        tokens: In a step; or one example, if that is longer.
        labels: The share of each target that is the data's own answer, and not the teacher's.
        first: The weight of an example's first target, beside 1 for all its targets.
    """

    tokens: int
    labels: float = 0.0
    first: float = 0.0


@dataclass(frozen=True)
class Lesson:
    """What a teacher made of a corpus: its final `states` for each example, and its head."""

    corpus: Corpus
    states: Sequence[Tensor]
    head: LinearHead
    data_config: Teaching

    @classmethod
    def of(cls, fitting: Fitting, task: str, corpus: Corpus, data_config: Teaching) -> "Lesson":
        weights, cache = fitting.weights, fitting.cache / "lessons"
        weights.load(TEACHERS[task])
        head = LinearHead.kept(cache, lambda: fitting.head(task), weights.predictor.model.device, f"{task} head")
        return cls(corpus, cached_hidden_states(cache, task, lambda: weights.predictor, corpus), head, data_config)

    @cached_property
    def variance(self) -> float:
        """Of the teacher's scores. In that unit, both tasks count alike."""
        return float(self.head.logits(torch.cat([*self.states]).to(self.head.weight.device)).var(0).sum()) + 1e-12


@dataclass(frozen=True)
class Mending:
    """`lessons` are by task, "old" and "new"."""

    fitting: Fitting
    lessons: Mapping[str, Lesson]

    @staticmethod
    def layers(weights: WeightVersions) -> list[Layer]:
        """All in the blocks, if fine-tuning changed any. They are then counted among the changed tensors."""
        layers = [each for block in weights.predictor.blocks for each in linear_layers(weights, f"{block}.")]
        if not any(each.weight in weights.changed for each in layers):
            return []
        for each in layers:
            weights.include(each.weight)
        return layers

    def run(self, start: Blend, old_weight: float, plan: Round, version: str, step: Callable[[], None]) -> None:
        """Put the version in the weights. `old_weight` is how much the old task's loss counts, beside the new one's."""
        weights, cache = self.fitting.weights, self.fitting.cache / f"mending {version}"
        if cache.has("done"):
            return
        weights.load(start)
        random = torch.Generator().manual_seed(self.fitting.seed)
        corrections = [_lifted(each, min(RANK, weights.max_rank or RANK), random) for each in self.layers(weights)]
        factors = (torch.cat([getattr(each, part).ravel() for each in corrections]) for part in ("down", "up"))
        down, up = (plan.pace * rate * _typical(each) for rate, each in zip(_RATES, factors, strict=True))
        batches = {task: [*islice(self._batches(task, version), plan.steps)] for task in self.lessons}
        own = weights.predictor.head  # Both tasks share its copy in bfloat16, and so do teachers that have the same.
        lessons = {task: replace(e, head=own) if e.head.equals(own) else e for task, e in self.lessons.items()}
        heads = {"old": self.fitting.old_head or own, "new": own}

        def backward(at: int) -> None:
            for task, weight, sure in (("old", old_weight, None), ("new", 1.0, plan.sure)):
                self._backward(lessons[task], batches[task][at], heads[task], weight, sure)

        with cached_bf16_weights(weights.predictor, max(each.corpus.longest for each in self.lessons.values())):
            Training(weights, corrections, (down, up), plan.steps, cache).run(backward, version, step)
        cache.put("done", {})

    def _batches(self, task: str, version: str) -> Iterator[list[int]]:
        corpus, data_config = self.lessons[task].corpus, self.lessons[task].data_config
        random = np.random.default_rng([self.fitting.seed, *version.encode()])
        while True:
            order = random.permutation(len(corpus))
            plan = corpus.select(order).plan_batches(data_config.tokens)
            yield from (order[plan[at]].tolist() for at in random.permutation(len(plan)))

    def _backward(self, lesson: Lesson, places: list[int], head: LinearHead, weight: float, sure: float | None) -> None:
        predictor, batch, data_config = self.fitting.weights.predictor, lesson.corpus.batch(places), lesson.data_config
        emphasis = torch.full((len(batch.targets),), weight / len(batch.targets))
        emphasis[batch.firsts] += weight * data_config.first / len(places)
        taught = torch.cat([lesson.states[at] for at in dict.fromkeys(batch.examples)])
        with gradient_checkpointing(predictor, batch), autocast_bf16(predictor.model):
            states = predictor.hidden_states(batch)
            if batch.targets.is_floating_point():
                wanted = lesson.head.logits(taught.to(states.device))
                states.backward(matching(states, head, wanted, emphasis / lesson.variance))
            else:
                aim = lesson.head, taught, batch.targets, data_config.labels
                states.backward(imitation(states, head, *aim, emphasis, sure, is_offloaded(predictor.model)))


def _typical(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _lifted(layer: Layer, rank: int, random: torch.Generator) -> Correction:
    """The main directions of the loaded update, taken out of the layer. Where it has too few, the rest are random."""
    update = layer.change()
    noise = torch.randn(len(update), min(rank, len(update)), generator=random).to(update.device)
    down, unit = noise, update / update.norm().clamp(min=1e-30)
    for _ in range(4):
        down = torch.linalg.qr(unit @ (unit.T @ down) + 1e-9 * noise).Q
    up = down.T @ update
    layer.add(down, -up)
    return Correction(layer, down.contiguous(), up.contiguous())
