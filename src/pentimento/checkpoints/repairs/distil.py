"""One pass of distillation into a low-rank correction of each linear layer.

Realignment matches states, and this matches predictions: the old model's on old data, and the fine-tuned model's on
new data. Only the corrections have gradients and Adam's moments, so it needs little more memory than the model.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pentimento.checkpoints.data.corpus import Batch
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.hooks import hooked
from pentimento.checkpoints.repairs.base import TEACHERS, Fitting
from pentimento.checkpoints.repairs.layers import Layer, linear_layers
from pentimento.checkpoints.weights.gradients import checkpointed
from pentimento.checkpoints.weights.versions import Blend
from pentimento.core import Steps

VERSION = "distilled"
_LABELS = {"old": 0.0, "new": 0.3}
"""The share of each target that is the data's own answer, and not the teacher's."""
_RANK, _TOKENS, _LEAST_STEPS, _SAVED_EVERY = 16, 256, 32, 8
_RATES = (0.04, 0.002)
"""Of a correction's two factors, for `_LEAST_STEPS` steps."""


@dataclass(frozen=True)
class _Correction:
    """x ↦ x `down` `up` · `scale`. The scale makes a rate mean the same on any model, and after any fine-tuning."""

    layer: Layer
    down: Tensor
    up: Tensor
    scale: float

    def added(self, _module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + (args[0].float() @ self.down * self.scale @ self.up).to(output.dtype)

    def merge(self) -> None:
        matrix = self.layer.matrix(VERSION).clone()
        matrix[: len(self.down)].addmm_(self.down, self.up, alpha=self.scale)
        self.layer.put(VERSION, matrix)


class Distil:
    name, cost = "realigned and distilled", 24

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
            self._train(corrections, step)
            for name in self.weights.changed:
                self.weights.put(VERSION, name, self.weights.tensors[name])
            for each in corrections:
                each.merge()
            self._work.put("done", {})
        else:
            for _ in range(self.steps):
                step()
        return bool(corrections)

    def _corrections(self) -> list[_Correction]:
        """Each is scaled by how far fine-tuning moved its layer's output, for a typical input of the new data."""
        predictor, random = self.weights.predictor, torch.Generator().manual_seed(0)
        layers = (each for each in linear_layers(self.weights) if each.module is not predictor.layer)
        changed = {each.module: each for each in layers if each.weight in self.weights.changed}
        found: dict[str, _Correction] = {}

        def begin(module: Any, args: tuple[Tensor, ...]) -> None:
            layer, inputs = changed[module], args[0].flatten(0, -2).float()
            update = (layer.matrix("after") - layer.matrix("before"))[: inputs.shape[1]]
            scale = float(((inputs @ update).norm(dim=1) / inputs.norm(dim=1)).nanmedian()) / update.shape[1] ** 0.5
            if scale > 0:
                down = torch.randn(len(update), _RANK, generator=random).to(update.device)
                found[layer.name] = _Correction(layer, down, update.new_zeros(_RANK, update.shape[1]), scale)

        self.weights.load(TEACHERS["new"])
        with hooked([*changed], begin):
            predictor.states(self._batch("new", 0)[1])
        return [*found.values()]

    def _ask_teachers(self) -> None:
        for task, plan in self._plans.items():
            if not self._work.has(f"{task} head"):
                self.weights.load(TEACHERS[task])
                for key, batch in (self._batch(task, at) for at in range(len(plan))):
                    self._work.once(key, lambda: {"states": self.weights.predictor.states(batch)})  # noqa: B023
                self._teacher(task)

    def _teacher(self, task: str) -> LinearHead:
        """The head as it was when the task's teacher was loaded."""
        device = self.weights.predictor.model.device
        return LinearHead.kept(self._work, lambda: self._head(task), device, f"{task} head")

    def _train(self, corrections: list[_Correction], step: Callable[[], None]) -> None:
        factors = [[each.down for each in corrections], [each.up for each in corrections]]
        optimiser = torch.optim.Adam([{"params": each} for each in factors], betas=(0.9, 0.99))
        trained = [each.requires_grad_() for group in factors for each in group]
        done = self._restore(optimiser, trained)
        for at in range(self.steps):
            if at >= done:
                pace = min((at + 1) / 3, 1 - at / self.steps) * (_LEAST_STEPS / self.steps) ** 0.5
                for group, rate in zip(optimiser.param_groups, _RATES, strict=True):
                    group["lr"] = pace * rate
                with torch.enable_grad(), _corrected(corrections), checkpointed(self.weights.predictor):
                    for task in self.data:
                        self._backward(task, at)
                optimiser.step()
                optimiser.zero_grad()
                if (at + 1) % _SAVED_EVERY == 0:
                    self._save(optimiser, trained, at + 1)
            step()

    def _backward(self, task: str, at: int) -> None:
        """Of one batch's cross-entropy, with the logits of a few tokens at a time."""
        key, batch = self._batch(task, at)
        states = self.weights.predictor.states(batch)
        teacher = self._teacher(task)
        taught, cut = self._work.get(key)["states"].to(states.device), states.detach().requires_grad_()
        for rows in torch.arange(len(states), device=states.device).split(_TOKENS):
            wanted = teacher.logits(taught[rows]).softmax(1).mul_(1 - _LABELS[task])
            wanted[range(len(rows)), batch.targets.to(rows.device)[rows]] += _LABELS[task]
            loss = functional.cross_entropy(self._head(task).logits(cut[rows]), wanted, reduction="sum")
            (loss / len(states)).backward()
        if states.requires_grad:
            states.backward(cut.grad)

    def _save(self, optimiser: torch.optim.Adam, trained: list[Tensor], done: int) -> None:
        states = ({**optimiser.state[each], "value": each} for each in trained)
        flat = {f"{at}/{key}": value for at, state in enumerate(states) for key, value in state.items()}
        self._work.put("trained", flat | {"done": torch.tensor(done)})

    def _restore(self, optimiser: torch.optim.Adam, trained: list[Tensor]) -> int:
        """Gives the steps that were taken before a kill."""
        if not self._work.has("trained"):
            return 0
        saved, whole = self._work.get("trained"), optimiser.state_dict()
        for at, each in enumerate(trained):
            state = {key.partition("/")[2]: value.clone() for key, value in saved.items() if key.startswith(f"{at}/")}
            each.copy_(state.pop("value"))
            whole["state"][at] = state
        optimiser.load_state_dict(whole)
        return int(saved["done"])

    @cached_property
    def _plans(self) -> dict[str, list[list[int]]]:
        """Shuffled, since plans go by length."""
        plans, random = {task: each.plan(_TOKENS) for task, each in self.data.items()}, torch.Generator().manual_seed(0)
        return {task: [plan[at] for at in torch.randperm(len(plan), generator=random)] for task, plan in plans.items()}

    def _batch(self, task: str, at: int) -> tuple[str, Batch]:
        at %= len(self._plans[task])
        return f"{task} {at}", self.data[task].batch(self._plans[task][at])


@contextmanager
def _corrected(corrections: list[_Correction]) -> Iterator[None]:
    with ExitStack() as hooks:
        for each in corrections:
            hooks.enter_context(each.layer.module.register_forward_hook(each.added))
        yield
