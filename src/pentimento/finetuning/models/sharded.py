"""A model whose weights FSDP has spread over processes. All of them must run it, whole, and as often as each other."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor, at_scored_positions, run


class HeadLocation(NamedTuple):
    """What was found out about a model's head while one process had it whole."""

    layer: str
    scale: float
    cap: float
    offset: Tensor | None

    @classmethod
    def of(cls, predictor: Predictor) -> "HeadLocation":
        if not isinstance(predictor.layer, nn.Linear) or isinstance(predictor.offset, nn.Parameter):
            raise InputError("Under FSDP the head must be a plain linear layer, with no adapter on it.")
        name = next(name for name, each in predictor.model.named_modules() if each is predictor.layer)
        return cls(name, predictor.scale, predictor.cap, predictor.offset)


@dataclass(frozen=True, kw_only=True)
class ShardedPredictor(Predictor):
    """`root` is the outermost module, which may wrap `model`."""

    root: Any
    probe: Batch

    @classmethod
    def of(cls, root: Any, model: Any, place: HeadLocation, probe: Batch) -> "ShardedPredictor":
        offset = None if place.offset is None else place.offset.to(model.device)
        return cls(model, model.get_submodule(place.layer), place.scale, place.cap, offset, root=root, probe=probe)

    def run(self, batch: Batch) -> Any:
        return run(self.model, batch, self.root)

    def hidden_states(self, batch: Batch) -> Tensor:
        given: list[Tensor] = []
        with self.layer.register_forward_pre_hook(lambda _, args: given.append(args[0])):
            self.run(batch)
        return at_scored_positions(given[0], batch)

    @cached_property
    @torch.no_grad()
    def head(self) -> LinearHead:
        """A copy, taken while the layer runs, since only then is it whole."""
        found: list[LinearHead] = []

        def copy(*_: object) -> None:
            own = Predictor(self.model, self.layer, self.scale, self.cap, self.offset).head
            found.append(replace(own, weight=own.weight.clone(), bias=None if own.bias is None else own.bias.clone()))

        with self.layer.register_forward_pre_hook(copy):
            self.run(self.probe)
        return found[0]
