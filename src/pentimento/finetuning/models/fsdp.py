"""A `Predictor` for a model whose weights FSDP has sharded across processes.

A forward pass gathers weights from all the processes. So every process must run the model the same number of times,
and no forward pass may stop early.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor, run_model, select_scored_positions


class HeadLocation(NamedTuple):
    """What a `Predictor` found out about a model's head before sharding, in a form that outlasts the sharding."""

    # The name of the head's module. The other fields are those of `Predictor`.
    layer_name: str
    scale: float
    softcap: float
    offset: Tensor | None

    @classmethod
    def from_predictor(cls, predictor: Predictor) -> "HeadLocation":
        """Describe the head of a model that is not yet sharded."""
        if not isinstance(predictor.head_layer, nn.Linear) or isinstance(predictor.offset, nn.Parameter):
            raise InputError("Under FSDP the head must be a plain linear layer, with no adapter on it.")
        layer_name = next(name for name, module in predictor.model.named_modules() if module is predictor.head_layer)
        return cls(layer_name, predictor.scale, predictor.softcap, predictor.offset)


@dataclass(frozen=True, kw_only=True)
class ShardedPredictor(Predictor):
    """A `Predictor` that always runs the whole forward pass, through FSDP's outermost module.

    Attributes:
        root: The outermost module, which may be a wrapper around `model`.
        probe: A small batch, which is run to gather the head's weights.
    """

    root: Any
    probe: Batch

    @classmethod
    def from_location(cls, root: Any, model: Any, location: HeadLocation, probe: Batch) -> "ShardedPredictor":
        """Create the predictor of a sharded model, whose head was located before sharding."""
        head_layer = model.get_submodule(location.layer_name)
        offset = None if location.offset is None else location.offset.to(model.device)
        return cls(model, head_layer, location.scale, location.softcap, offset, root=root, probe=probe)

    def run(self, batch: Batch) -> Any:
        """Run the forward pass through the outermost module, and return its output."""
        return run_model(self.model, batch, wrapper=self.root)

    def hidden_states(self, batch: Batch) -> Tensor:
        """Compute the head's input for each target, of shape (n_targets, hidden_size). The head runs too."""
        head_inputs: list[Tensor] = []
        with self.head_layer.register_forward_pre_hook(lambda _layer, args: head_inputs.append(args[0])):
            self.run(batch)
        return select_scored_positions(head_inputs[0], batch)

    @cached_property
    @torch.no_grad()
    def head(self) -> LinearHead:
        """A copy of the head, taken while its layer runs, because only then are its weights gathered."""
        copies: list[LinearHead] = []

        def copy_head(_layer: nn.Module, _args: object) -> None:
            head = Predictor(self.model, self.head_layer, self.scale, self.softcap, self.offset).head
            bias = None if head.bias is None else head.bias.clone()
            copies.append(replace(head, weight=head.weight.clone(), bias=bias))

        with self.head_layer.register_forward_pre_hook(copy_head):
            self.run(self.probe)
        return copies[0]
