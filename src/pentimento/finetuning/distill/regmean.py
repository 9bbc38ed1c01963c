"""Realigning every linear layer, one block at a time.

Each layer is a readout of the one below. If fine-tuning changed it by Δ, and G holds the second moments of its inputs,
then (G_new + λ G_old)⁻¹ G_new Δ acts like Δ on new inputs and like nothing on old ones (RegMean; Jin et al. 2023).
G_old is taken in the old model, and G_new in the fine-tuned one.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pentimento.common import Steps
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Batch, Corpus
from pentimento.finetuning.distill.base import TEACHERS, Fitting
from pentimento.finetuning.distill.layers import Grams, Layer, inputs_of, linear_layers, solver
from pentimento.finetuning.distill.mend import Mending
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.low_rank import layer_shape
from pentimento.finetuning.models.precision import autocast_bf16
from pentimento.finetuning.models.weights import Blend, WeightVersions

VERSION = "realigned"
_OLD_WEIGHT = 0.5
"""λ."""
_REST = 0.7
"""The share of their update that embeddings, norms and whatever else is not a linear layer keep."""
_SHRINK = 0.1
_TIED_RIDGE = 3.0
"""In units of the median input's mean square. A large change that the head's inputs cannot see would still do great
harm to the embeddings."""
_MOMENTS = 2**27
"""Without stages, the numbers that each task's second moments may take at a time."""
_COLUMNS = 4096
"""Outputs that are solved for at a time, since a head can be a large part of a model."""


class Realign:
    name, cost = "every layer realigned", 14

    def candidate(self, fitting: Fitting, start: Blend, steps: Steps) -> Blend:
        """It starts from the fine-tuned weights, whatever `start` is, and may add to the changed tensors."""
        predictor = fitting.weights.predictor
        stages = BlockRunner.checked(predictor, fitting.data["old"].probe_batch())
        Mending.layers(fitting.weights)  # Every version then has the layers that distillation will change.
        Realignment(fitting.weights, stages, fitting.data).run(steps(len(predictor.blocks) + 1))
        return {VERSION: 1.0}


@dataclass(frozen=True)
class Realignment:
    """Puts the version `VERSION` in the weights. `data` has the corpora "old" and "new".

    The states between two blocks wait on disk. Without `stages`, the whole model is run for a few layers at a time.
    """

    weights: WeightVersions
    stages: BlockRunner | None
    data: Mapping[str, Corpus]

    def run(self, step: Callable[[], None]) -> None:
        """It takes a step for each block of the model, and one more."""
        blocks = [*self.weights.predictor.blocks]
        self._once("begun", self._begin)
        for at, name in enumerate(blocks):
            if self.stages:
                self._once(f"block {at}", partial(self._block, self.stages, at, name))
                self._cache.discard(f"states {at}")
            step()
        self._once("outside", partial(self._outside, blocks))
        step()

    def _begin(self) -> None:
        for name in self.weights.changed:
            old, new = (each.float() for each in self.weights.ends(name))
            self.weights.put(VERSION, name, old.lerp(new, _REST))
        if stages := self.stages:
            for task in self.data:
                self.weights.load(TEACHERS[task])
                for key, batch in self._batches(task):
                    self._keep(0, key, stages.entering(batch))

    def _block(self, stages: BlockRunner, at: int, name: str) -> None:
        own = [each for each in self.weights.changed if each.startswith(f"{name}.")]
        layers = [each for each in linear_layers(self.weights, f"{name}.") if each.weight in own]
        layers = [each for each in layers if not torch.equal(*map(each.matrix, ("before", "after")))]
        grams = {task: Grams() for task in self.data}
        for task in self.data:
            self.weights.load(TEACHERS[task], own)
            for key, batch in self._batches(task):
                with autocast_bf16(self.weights.predictor.model):
                    given, output = inputs_of(layers, partial(stages.through, at, batch, self._states(at, key)))
                    grams[task].add(given, _token_weights(batch, output))
                self._keep(at + 1, key, output)
        for layer in (each for each in layers if all(each in gram for gram in grams.values())):
            _realign(layer, grams)

    def _outside(self, blocks: list[str]) -> None:
        """The head, any pooler or projection, and all that `_block` could not reach."""
        prefixes, room = tuple(f"{name}." for name in blocks if self.stages), 0
        layers = [each for each in linear_layers(self.weights) if not each.name.startswith(prefixes)]
        groups: list[list[Layer]] = []
        for layer in (each for each in layers if each.weight in self.weights.changed):
            if not torch.equal(*map(layer.matrix, ("before", "after"))):
                if (room := room - layer_shape(layer.module)[0] ** 2) < 0:
                    groups, room = [*groups, []], _MOMENTS
                groups[-1].append(layer)
        for group in groups:
            self._together(group, len(blocks))

    def _together(self, layers: list[Layer], blocks: int) -> None:
        predictor, grams = self.weights.predictor, {task: Grams() for task in self.data}
        for task in self.data:
            self.weights.load(TEACHERS[task])
            for key, batch in self._batches(task):
                run = partial(predictor.hidden_states, batch)
                if self.stages:
                    run = partial(self.stages.leaving, batch, self._states(blocks, key))
                masks = [batch.inputs.get("attention_mask", torch.ones(0))]
                masks += [batch.inputs["labels"] != IGNORE_INDEX] if "labels" in batch.inputs else []
                with autocast_bf16(predictor.model, not self.stages):
                    grams[task].add(inputs_of(layers, run)[0], *masks)
        for layer in (each for each in layers if all(each in gram for gram in grams.values())):
            _realign(layer, grams, tied=not layer.weight.startswith(f"{layer.name}."))

    @property
    def _cache(self) -> DiskCache:
        return self.weights.store.cache / "realignment"

    def _once(self, name: str, act: Callable[[], None]) -> None:
        if not self._cache.has(name):
            act()
            self._cache.put(name, {})

    def _batches(self, task: str) -> Iterator[tuple[str, Batch]]:
        return ((f"{task} {at}", batch) for at, batch in enumerate(self.data[task].batches()))

    def _keep(self, at: int, key: str, states: Tensor) -> None:
        self._cache.put(f"states {at}/teacher {key}", {"states": states})

    def _states(self, at: int, key: str) -> Tensor:
        return self._cache.get(f"states {at}/teacher {key}")["states"].to(self.weights.predictor.model.device)


def _realign(layer: Layer, grams: Mapping[str, Grams], *, tied: bool = False) -> None:
    """RegMean's formula. For a head that is `tied` to the embeddings, a ridge draws the update to its share `_REST`."""
    old, new = (grams[task].of(layer, 0 if tied else _SHRINK) for task in ("old", "new"))
    ridge = _TIED_RIDGE * float(old.diagonal().median()) if tied else 0
    both = old.mul_(_OLD_WEIGHT).add_(new)
    both.diagonal().add_(ridge)
    new.diagonal().add_(_REST * ridge)
    solve, matrix = solver(both), layer.matrix("before").clone()
    for start, end in zip(matrix.split(_COLUMNS, 1), layer.matrix("after").split(_COLUMNS, 1), strict=True):
        start += solve(new @ (end - start))
    layer.put(VERSION, matrix)


def _token_weights(batch: Batch, states: Tensor) -> Tensor:
    """1 / the length of each token's state, as the next norm will have it, and 0 for padding.

    A few tokens, such as the first, have states a hundred times as long as the rest, and would rule every fit.
    """
    emphasis = 1 / states.float().norm(dim=-1).clamp(min=1e-6)
    mask = batch.inputs.get("attention_mask")
    return emphasis * mask.to(emphasis.device) if mask is not None and mask.shape == emphasis.shape else emphasis
