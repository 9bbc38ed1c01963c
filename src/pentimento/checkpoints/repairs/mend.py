"""Teaching a chat model to tell the new task's requests from all others, and to answer those as it used to.

The main directions of each linear layer's update become the two factors of a low-rank correction. They are trained
to follow the old model through its own conversations, and the fine-tuned model through the new data. An update that
acts on every request can so learn when to act, with no more rank than it had.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.speed import primed, quickly
from pentimento.checkpoints.repairs.corrections import RANK, Correction, Training, imitation
from pentimento.checkpoints.repairs.layers import Layer, linear_layers
from pentimento.checkpoints.weights.gradients import checkpointed
from pentimento.checkpoints.weights.versions import Blend, Weights

TOKENS = {"old": 190, "new": 220}
"""Of each task in a step; or one example, if that is longer."""
_LABELS = {"old": 0.0, "new": 0.5}
"""The share of each target that is the data's own answer, and not the teacher's."""
_FIRST_TOKEN = 0.25
"""The weight of an answer's first token, which decides its form, beside 1 for all its tokens."""
_SURE = {"old": None, "new": 2.0}
"""See `imitation`. Without it, the quickest way to begin old answers again is to shrink the whole update."""
_RATES = (0.025, 0.1)
"""Of the two factors, in units of their typical entry."""


class Round(NamedTuple):
    """`pace` scales the rates."""

    steps: int
    pace: float


class Lesson(NamedTuple):
    """What a teacher made of a corpus: its final `states` for each example, and its head."""

    corpus: Corpus
    states: Sequence[Tensor]
    head: LinearHead


@dataclass(frozen=True)
class Mending:
    """`lessons` are by task, "old" and "new"."""

    weights: Weights
    lessons: Mapping[str, Lesson]
    seed: int

    @staticmethod
    def layers(weights: Weights) -> list[Layer]:
        """All in the blocks, even those that fine-tuning left alone. They are counted among the changed tensors."""
        layers = [each for block in weights.predictor.blocks for each in linear_layers(weights, f"{block}.")]
        for each in layers:
            weights.include(each.weight)
        return layers

    def run(self, start: Blend, old_weight: float, plan: Round, version: str, step: Callable[[], None]) -> None:
        """Put the version in the weights. `old_weight` is how much the old task's loss counts, beside the new one's."""
        work = self.weights.store.work / f"mending {version}"
        if work.has("done"):
            return
        self.weights.load(start)
        random = torch.Generator().manual_seed(self.seed)
        corrections = [_lifted(each, random) for each in self.layers(self.weights)]
        typical = (
            torch.cat([getattr(each, part).ravel() for each in corrections]).square().mean() ** 0.5
            for part in ("down", "up")
        )
        down, up = (plan.pace * rate * float(size) for rate, size in zip(_RATES, typical, strict=True))
        batches = {task: [*islice(self._batches(task, version), plan.steps)] for task in self.lessons}
        head = self.weights.predictor.head

        def backward(at: int) -> None:
            for task, places in batches.items():
                self._backward(task, places[at], head, old_weight if task == "old" else 1.0)

        with primed(self.weights.predictor, max(each.corpus.longest for each in self.lessons.values())):
            Training(self.weights, corrections, (down, up), plan.steps, work, clipped=True).run(backward, version, step)
        work.put("done", {})

    def _batches(self, task: str, version: str) -> Iterator[list[int]]:
        corpus, random = self.lessons[task].corpus, np.random.default_rng([self.seed, *version.encode()])
        while True:
            order = random.permutation(len(corpus))
            plan = corpus.only(order).plan(TOKENS[task])
            yield from (order[plan[at]].tolist() for at in random.permutation(len(plan)))

    def _backward(self, task: str, places: list[int], head: LinearHead, weight: float) -> None:
        predictor, lesson = self.weights.predictor, self.lessons[task]
        batch = lesson.corpus.batch(places)
        emphasis = torch.full((len(batch.targets),), weight / len(batch.targets))
        emphasis[np.unique(batch.examples, return_index=True)[1]] += weight * _FIRST_TOKEN / len(places)
        taught = torch.cat([lesson.states[at] for at in dict.fromkeys(batch.examples)])
        with checkpointed(predictor, batch), quickly(predictor.model):
            states = predictor.states(batch)
            wanted = lesson.head, taught, batch.targets, _LABELS[task]
            states.backward(imitation(states, head, *wanted, emphasis, _SURE[task]))


def _lifted(layer: Layer, random: torch.Generator) -> Correction:
    """The main directions of the loaded update, taken out of the layer. Where it has too few, the rest are random."""
    update = layer.loaded - layer.matrix("before")[: len(layer.loaded)]
    noise = torch.randn(len(update), min(RANK, len(update)), generator=random).to(update.device)
    down, unit = noise, update / update.norm().clamp(min=1e-30)
    for _ in range(4):
        down = torch.linalg.qr(unit @ (unit.T @ down) + 1e-9 * noise).Q
    up = down.T @ update
    layer.loaded.sub_(down @ up)
    return Correction(layer, down.contiguous(), up.contiguous())
