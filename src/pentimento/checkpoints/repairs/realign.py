"""Realigning every linear layer, one block at a time.

Each layer is a readout of the one below. If fine-tuning changed it by Δ, and G holds the second moments of its inputs,
then (G_new + λ G_old)⁻¹ G_new Δ acts like Δ on new inputs and like nothing on old ones (RegMean; Jin et al. 2023).

What that leaves over adds up from block to block. So each block's last layer is then refitted, by ridge regression,
to bring the repaired model's states back to those of its *teacher*: the old model on old data, and the fine-tuned
model on new data.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pentimento.checkpoints.data.corpus import Batch, Corpus
from pentimento.checkpoints.models.speed import quickly
from pentimento.checkpoints.models.stages import Stages
from pentimento.checkpoints.repairs.base import IMPORTANCE, TEACHERS, Fitting
from pentimento.checkpoints.repairs.layers import Grams, Layer, correlation, inputs_of, linear_layers, solver
from pentimento.checkpoints.weights.versions import Blend, Weights
from pentimento.checkpoints.work import Work
from pentimento.core import Code, Steps, notice
from pentimento.deep.reading.device import in_float64

VERSION = "realigned"
_REST = 0.7
"""The share of their update that embeddings, norms and whatever else is not a linear layer keep."""
_SHRINK, _REFIT_SHRINK = 0.1, 0.3
_TIED_RIDGE = 3.0
"""In units of the median input's mean square. A large change that the head's inputs cannot see would still do great
harm to the embeddings."""
_ADAPTERS_RANK = 96
_COLUMNS = 4096
"""Outputs that are solved for at a time, since a head can be a large part of a model."""


class Realign:
    name, cost = "every layer realigned", 32

    def candidate(self, fitting: Fitting, start: Blend, steps: Steps) -> Blend:
        """It starts from the fine-tuned weights, whatever `start` is, and may add to the changed tensors."""
        predictor = fitting.weights.predictor
        if (stages := Stages.checked(predictor, fitting.data["old"].probe())) is None:
            fitting.notices.append(notice(Code.HEAD_ALONE))
        realignment = Realignment(fitting.weights, stages, fitting.data, _ADAPTERS_RANK if fitting.low_rank else None)
        realignment.widen()
        realignment.run(steps(len(predictor.blocks) + 1))
        return {VERSION: 1.0}


@dataclass(frozen=True)
class Realignment:
    """Puts the version `VERSION` in the weights. `data` has the corpora "old" and "new".

    The states between two blocks wait on disk, for the teachers and for the repaired model. Without `stages`, only
    the head is realigned. A block's refit has at most `refit_rank`, if that is given.
    """

    weights: Weights
    stages: Stages | None
    data: Mapping[str, Corpus]
    refit_rank: int | None = None

    def run(self, step: Callable[[], None]) -> None:
        """It takes a step for each block of the model, and one more."""
        blocks = [*self.weights.predictor.blocks]
        self._once("begun", self._begin)
        for at, name in enumerate(blocks):
            if self.stages:
                layers = linear_layers(self.weights, f"{name}.")
                self._once(f"block {at}", partial(self._block, self.stages, at, name, layers))
                self._work.discard(f"states {at}")
            step()
        self._once("outside", partial(self._outside, blocks))
        step()

    def widen(self) -> None:
        """Let each block's last layer change, even where fine-tuning left it alone, as LoRA on attention does."""
        if self.stages:
            probe, prefixes = self.data["old"].probe(), [f"{name}." for name in self.weights.predictor.blocks]
            layers = {each.name: each for each in linear_layers(self.weights)}
            called, _ = inputs_of(layers.values(), lambda: self.weights.predictor.states(probe))
            lasts = {prefix: name for name in called for prefix in prefixes if name.startswith(prefix)}
            for name in lasts.values():
                self.weights.include(layers[name].weight)

    def _begin(self) -> None:
        for name in self.weights.changed:
            old, new = self.weights.get("before", name), self.weights.get("after", name)
            self.weights.put(VERSION, name, old.lerp(new, _REST))
        for task in self.data if self.stages else ():
            for whose, blend in (("teacher", TEACHERS[task]), ("ours", {VERSION: 1.0}))[: 1 + (self.refit_rank != 0)]:
                self.weights.load(blend)
                for key, batch in self._batches(task):
                    self._keep(0, whose, key, self.stages.entering(batch))  # type: ignore[union-attr]

    def _block(self, stages: Stages, at: int, name: str, layers: list[Layer]) -> None:
        own = [each for each in self.weights.changed if each.startswith(f"{name}.")]
        layers = [each for each in layers if each.weight in own]
        updated = [
            each for each in layers if self.refit_rank != 0 or not torch.equal(*map(each.matrix, ("before", "after")))
        ]
        grams = {task: Grams() for task in self.data}
        called: dict[str, Tensor] = {}
        for task in self.data:
            self.weights.load(TEACHERS[task], own)
            for key, batch in self._batches(task):
                with quickly(self.weights.predictor.model):
                    run = partial(stages.through, at, batch, self._states(at, "teacher", key))
                    called, output = inputs_of(updated, run)
                    grams[task].add(called, _token_weights(batch, output))
                self._keep(at + 1, "teacher", key, output)
        known = {each.name: each for each in layers if all(each in gram for gram in grams.values())}
        for layer in known.values():
            _realign(layer, grams)
        if self.refit_rank == 0:
            return

        last = known.get([*called][-1]) if called else None
        error, missed = self._follow(stages, at, own, last)
        if last and missed is not None:
            old, new = (grams[task].of(last, _REFIT_SHRINK).mul_(IMPORTANCE[task]) for task in ("old", "new"))
            matrix = last.matrix(VERSION).clone()
            last.put(VERSION, matrix + _regression(old.add_(new), missed[: len(matrix)], self.refit_rank))
            if not self._follow(stages, at, own, None)[0] <= error:  # A norm after the layer can undo the fit.
                last.put(VERSION, matrix)
                self._follow(stages, at, own, None)

    def _follow(self, stages: Stages, at: int, own: list[str], last: Layer | None) -> tuple[float, Tensor | None]:
        """Take the repaired model through a block. Gives its squared error, and the mean of `last`'s input × error."""
        self.weights.load({VERSION: 1.0}, own)
        error = 0.0
        correlations: list[Tensor] = []
        for task in self.data:
            squares, sums, total = 0.0, list[Tensor](), 0.0
            for key, batch in self._batches(task):
                run = partial(stages.through, at, batch, self._states(at, "ours", key))
                with quickly(self.weights.predictor.model):
                    given, output = inputs_of([last] if last else [], run)
                wanted = self._states(at + 1, "teacher", key)
                self._keep(at + 1, "ours", key, output)
                emphasis = _token_weights(batch, wanted)
                misses = wanted.float() - output.float()
                squares += float((misses.norm(dim=-1) * emphasis)[emphasis > 0].square().sum())
                total += float(emphasis.square().sum())
                if last and last.name in given and _writes_states(last, given[last.name], output):
                    with quickly(self.weights.predictor.model):
                        sums = [sum(sums, correlation(given[last.name], misses, emphasis))]
            error += IMPORTANCE[task] * squares / total
            correlations += [IMPORTANCE[task] * each / total for each in sums]
        return error, correlations[0] + correlations[1] if len(correlations) == len(self.data) else None

    def _outside(self, blocks: list[str]) -> None:
        """The head, and any pooler or projection."""
        predictor, prefixes = self.weights.predictor, tuple(f"{name}." for name in blocks)
        layers = [each for each in linear_layers(self.weights) if not each.name.startswith(prefixes)]
        layers = [each for each in layers if each.weight in self.weights.changed]
        layers = [each for each in layers if self.stages or each.module is predictor.layer]
        grams = {task: Grams() for task in self.data}
        for task in self.data if layers else ():
            self.weights.load(TEACHERS[task])
            for key, batch in self._batches(task):
                run = partial(predictor.states, batch)
                if self.stages:
                    run = partial(self.stages.leaving, batch, self._states(len(blocks), "teacher", key))
                given, states = inputs_of(layers, run)
                grams[task].add(given, batch.inputs.get("attention_mask", torch.ones(0)).to(states.device).float())
        for layer in (each for each in layers if all(each in gram for gram in grams.values())):
            _realign(layer, grams, tied=layer.weight != f"{layer.name}.weight")

    @property
    def _work(self) -> Work:
        return self.weights.store.work / "realignment"

    def _once(self, name: str, act: Callable[[], None]) -> None:
        if not self._work.has(name):
            act()
            self._work.put(name, {})

    def _batches(self, task: str) -> Iterator[tuple[str, Batch]]:
        return ((f"{task} {at}", batch) for at, batch in enumerate(self.data[task].batches()))

    def _keep(self, at: int, whose: str, key: str, states: Tensor) -> None:
        self._work.put(f"states {at}/{whose} {key}", {"states": states})

    def _states(self, at: int, whose: str, key: str) -> Tensor:
        return self._work.get(f"states {at}/{whose} {key}")["states"].to(self.weights.predictor.model.device)


def _realign(layer: Layer, grams: Mapping[str, Grams], *, tied: bool = False) -> None:
    """RegMean's formula. For a head that is `tied` to the embeddings, a ridge draws the update to its share `_REST`."""
    old, new = (grams[task].of(layer, 0 if tied else _SHRINK) for task in ("old", "new"))
    ridge = _TIED_RIDGE * float(old.diagonal().median()) if tied else 0
    both = old.mul_(IMPORTANCE["old"]).add_(new)
    both.diagonal().add_(ridge)
    new.diagonal().add_(_REST * ridge)
    solve, matrix = solver(both), layer.matrix("before").clone()
    for start, end in zip(matrix.split(_COLUMNS, 1), layer.matrix("after").split(_COLUMNS, 1), strict=True):
        start += solve(new @ (end - start))
    layer.put(VERSION, matrix)


def _regression(gram: Tensor, products: Tensor, rank: int | None) -> Tensor:
    """Least squares. Of a reduced `rank`, it keeps the directions of the outputs in which it explains most."""
    fitted = solver(gram)(products)
    if rank is None:
        return fitted
    directions = torch.linalg.eigh(in_float64(fitted.T @ products)).eigenvectors[:, -rank:].to(fitted)
    return fitted @ directions @ directions.T


def _token_weights(batch: Batch, states: Tensor) -> Tensor:
    """1 / the length of each token's state, as the next norm will have it, and 0 for padding.

    A few tokens, such as the first, have states a hundred times as long as the rest, and would rule every fit.
    """
    emphasis = 1 / states.float().norm(dim=-1).clamp(min=1e-6)
    mask = batch.inputs.get("attention_mask")
    return emphasis * mask.to(emphasis.device) if mask is not None and mask.shape == emphasis.shape else emphasis


def _writes_states(layer: Layer, given: Tensor, states: Tensor) -> bool:
    """Whether the layer gives one row of the states' width for each token."""
    width = layer.module.weight.numel() // given.shape[-1]  # type: ignore[operator]
    return given.shape[:-1].numel() == states.shape[:-1].numel() and width == states.shape[-1]
