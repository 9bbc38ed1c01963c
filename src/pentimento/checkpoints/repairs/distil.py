"""One pass of distillation into a low-rank correction of each linear layer.

Realignment matches states, and this matches predictions: the old model's on old data, and the fine-tuned model's on
new data.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pentimento.checkpoints.data.corpus import Batch
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.hooks import hooked
from pentimento.checkpoints.models.speed import primed, quickly
from pentimento.checkpoints.repairs.base import TEACHERS, Fitting
from pentimento.checkpoints.repairs.corrections import RANK, Correction, Training, imitation
from pentimento.checkpoints.repairs.layers import linear_layers
from pentimento.checkpoints.weights.gradients import checkpointed
from pentimento.checkpoints.weights.versions import Blend
from pentimento.core import Steps

VERSION = "distilled"
_LABELS = {"old": 0.0, "new": 0.3}
"""The share of each target that is the data's own answer, and not the teacher's."""
_TOKENS, _LEAST_STEPS = 256, 32
_RATES = (0.04, 0.002)
"""Of a correction's two factors, for `_LEAST_STEPS` steps."""


class Distil:
    name, cost = "realigned and distilled", 28

    def candidate(self, fitting: Fitting, start: Blend, steps: Steps) -> Blend | None:
        distillation = Distillation(fitting)
        return {VERSION: 1.0} if distillation.run(start, steps(distillation.steps)) else None


class Distillation:
    """Puts the version `VERSION` in the weights."""

    def __init__(self, fitting: Fitting) -> None:
        self.weights, self.data, self._head = fitting.weights, fitting.data, fitting.head
        self._work = fitting.work / "distillation"

    @property
    def steps(self) -> int:
        return max(_LEAST_STEPS, *map(len, self._plans.values()))

    def run(self, start: Blend, step: Callable[[], None]) -> bool:
        """Whether there was any layer to correct."""
        corrections = self._corrections()
        if corrections and not self._work.has("done"):
            self._ask_teachers()
            self.weights.load(start)
            pace = (_LEAST_STEPS / self.steps) ** 0.5
            training = Training(self.weights, corrections, (pace * _RATES[0], pace * _RATES[1]), self.steps, self._work)
            heads = {task: (self._head(task), self._teacher(task)) for task in self.data}
            with primed(self.weights.predictor, max(each.longest for each in self.data.values())):
                training.run(partial(self._backward, heads), VERSION, step)
            self._work.put("done", {})
        else:
            for _ in range(self.steps):
                step()
        return bool(corrections)

    def _corrections(self) -> list[Correction]:
        """Each is scaled by how far fine-tuning moved its layer's output, for a typical input of the new data.

        A rate then means the same on any model, and after any fine-tuning.
        """
        predictor, random = self.weights.predictor, torch.Generator().manual_seed(0)
        layers = (each for each in linear_layers(self.weights) if each.module is not predictor.layer)
        changed = {each.module: each for each in layers if each.weight in self.weights.changed}
        found: dict[str, Correction] = {}

        def begin(module: Any, args: tuple[Tensor, ...]) -> None:
            layer, inputs = changed[module], args[0].flatten(0, -2).float()
            update = (layer.matrix("after") - layer.matrix("before"))[: inputs.shape[1]]
            scale = float(((inputs @ update).norm(dim=1) / inputs.norm(dim=1)).nanmedian()) / update.shape[1] ** 0.5
            if scale > 0:
                down = torch.randn(len(update), RANK, generator=random).to(update.device)
                found[layer.name] = Correction(layer, down, update.new_zeros(RANK, update.shape[1]), scale)

        self.weights.load(TEACHERS["new"])
        with hooked([*changed], begin):
            predictor.states(self._batch("new", 0)[1])
        return [*found.values()]

    def _ask_teachers(self) -> None:
        for task, plan in self._plans.items():
            if not self._work.has(f"{task} head"):
                self.weights.load(TEACHERS[task])
                with primed(self.weights.predictor, self.data[task].longest), quickly(self.weights.predictor.model):
                    for key, batch in (self._batch(task, at) for at in range(len(plan))):
                        self._work.once(key, lambda: {"states": self.weights.predictor.states(batch)})  # noqa: B023
                self._teacher(task)

    def _teacher(self, task: str) -> LinearHead:
        """The head as it was when the task's teacher was loaded."""
        device = self.weights.predictor.model.device
        return LinearHead.kept(self._work, lambda: self._head(task), device, f"{task} head")

    def _backward(self, heads: dict[str, tuple[LinearHead, LinearHead]], at: int) -> None:
        """Of the cross-entropy on one batch of each task. `heads` has its own, and its teacher's."""
        predictor = self.weights.predictor
        for task in self.data:
            key, batch = self._batch(task, at)
            with checkpointed(predictor, batch), quickly(predictor.model):
                states, taught = predictor.states(batch), self._work.get(key)["states"]
                even = torch.full((len(states),), 1 / len(states))
                slope = imitation(states, *heads[task], taught, batch.targets, _LABELS[task], even)
                if states.requires_grad:
                    states.backward(slope)

    @cached_property
    def _plans(self) -> dict[str, list[list[int]]]:
        """Shuffled, since plans go by length."""
        plans, random = {task: each.plan(_TOKENS) for task, each in self.data.items()}, torch.Generator().manual_seed(0)
        return {task: [plan[at] for at in torch.randperm(len(plan), generator=random)] for task, plan in plans.items()}

    def _batch(self, task: str, at: int) -> tuple[str, Batch]:
        at %= len(self._plans[task])
        return f"{task} {at}", self.data[task].batch(self._plans[task][at])
