"""A model cut in two: the body, which gives states, and the linear head, which scores them."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.hooks import capture_arguments


@dataclass(frozen=True)
class Predictor:
    """A model whose output is known to be `head` applied to what `layer` is given.

    `scale` and `cap` are the head's, and `offset` is a tensor of the model that it adds to the layer's outputs.
    """

    model: Any
    layer: Any
    scale: float = 1.0
    cap: float = 0.0
    offset: Tensor | None = None

    @classmethod
    def from_model(cls, model: Any, example: Batch, name: str) -> "Predictor":
        """Find the head, and hold it against the model's own logits on one unpadded `example`."""
        finished: list[nn.Module] = []
        with torch.no_grad():
            with ExitStack() as hooks:
                for each in model.modules():
                    if isinstance(each, nn.Linear) or hasattr(each, "get_base_layer"):
                        hooks.enter_context(each.register_forward_hook(lambda layer, *_: finished.append(layer)))
                own = run(model, example).logits.float()
            if not own.isfinite().all():
                raise InputError(f"{name} gives logits that are NaN or infinite. Its training may have diverged.")
            if finished:
                predictor = cls(model, finished[-1], *_finish(model, finished[-1], example))
                ours, theirs = (
                    predictor.head.logits(predictor.hidden_states(example)),
                    at_scored_positions(own, example),
                )
                rounding = 8 * max(torch.finfo(model.dtype).eps, torch.finfo(predictor.head.weight.dtype).eps, 1e-5)
                if ours.shape == theirs.shape and (ours - theirs).abs().max() <= rounding * (1 + theirs.abs().max()):
                    return predictor
        raise InputError(f"The logits of {name} do not come from its last linear layer in a way that is known here.")

    @property
    def head(self) -> LinearHead:
        """It shares its weights with the model, unless an adapter that is not merged acts on them."""
        weight, bias = (self.layer.weight, self.layer.bias) if isinstance(self.layer, nn.Linear) else self._adapted
        if not weight.is_floating_point():
            raise InputError("The model's head is quantised. Name it in llm_int8_skip_modules.")
        if self.offset is not None:
            bias = self.offset.ravel() if bias is None else bias + self.offset.ravel()
        return LinearHead(weight, bias, self.scale, self.cap)

    @cached_property
    @torch.no_grad()
    def _adapted(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, from what the layer makes of each unit alone."""
        weight = self.layer.get_base_layer().weight
        units = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        bias = self.layer(torch.zeros_like(units[:1]))[0]
        return (self.layer(units) - bias).T.contiguous(), bias

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        return find_blocks(self.model)

    def run(self, batch: Batch) -> Any:
        return run(self.model, batch)

    def hidden_states(self, batch: Batch) -> Tensor:
        """(targets, units): what the head is given, at each place that is scored. The head itself is not run."""
        args, _ = capture_arguments(self.layer, lambda: self.run(batch))
        return at_scored_positions(args[0], batch)

    def logits(self, states: Tensor) -> Tensor:
        """By the layer itself, so that any adapter on it gets its gradient."""
        outputs = self.layer(states) if self.offset is None else self.layer(states) + self.offset.ravel()
        return LinearHead(self.layer.weight, None, self.scale, self.cap).finished(outputs.float())

    def losses(self, batch: Batch) -> Tensor:
        """The cross-entropy of each target."""
        states = self.hidden_states(batch)
        return self.head.losses(states, batch.targets.to(states.device))

    def save(self, folder: Path) -> None:
        """Offloaded weights are fetched a shard at a time."""
        small = {"max_shard_size": "200MB"} if is_offloaded(self.model) else {}
        with warnings.catch_warnings(action="ignore"):
            self.model.save_pretrained(folder, **small)


@dataclass(frozen=True, kw_only=True)
class GraftedPredictor(Predictor):
    """A network whose head was replaced by one of another kind. Batches of the old `task` go to the `old` head."""

    old: Predictor
    task: str

    def hidden_states(self, batch: Batch) -> Tensor:
        return self.old.hidden_states(batch) if batch.task == self.task else super().hidden_states(batch)


def graft(old: Any, tuned: Any) -> Any:
    """The `old` model, which now shares all that it can of the other's network, and keeps its own head."""
    for name, each in tuned.base_model.named_children():
        if getattr(old.base_model, name, None) is not None:
            setattr(old.base_model, name, each)
    return old


def find_blocks(model: Any) -> dict[str, nn.Module]:
    """The members of the list of layers that holds the most weights; and before them an encoder-decoder's encoder's.

    Any other tower for images or sound is passed over.
    """
    stacks = [model.get_decoder() if model.can_generate() else model]
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    found: dict[str, nn.Module] = {}
    for stack in [model.get_encoder(), *stacks] if model.config.is_encoder_decoder else stacks:
        inner = {*stack.modules()}
        ranks = {name: (each in inner, sum(p.numel() for p in each.parameters())) for name, each in lists.items()}
        largest = max(ranks, key=ranks.__getitem__, default="")
        found |= {f"{largest}.{at}": block for at, block in enumerate(lists.get(largest, ()))}
    return found


def to_model_device(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        key: each.to(model.device, model.dtype if each.is_floating_point() else None) for key, each in inputs.items()
    }


def run(model: Any, batch: Batch, wrapper: Any = None) -> Any:
    """The model's output, if need be through a `wrapper` of it."""
    caches = model.can_generate() or "use_cache" in signature(type(model).forward).parameters
    return (wrapper or model)(**to_model_device(model, batch.inputs), **({"use_cache": False} if caches else {}))


def at_scored_positions(values: Tensor, batch: Batch) -> Tensor:
    """A row for each target, from a row for each token or for each example."""
    return values[batch.scored.to(values.device)] if values.ndim == 3 else values


def _finish(model: Any, layer: nn.Module, example: Batch) -> tuple[float, float, Tensor | None]:
    """What the model does to its head's outputs, found by putting a tiny and a huge one in their place."""
    tiny, huge = 2.0**-12, 2.0**30

    def replaced(_layer: nn.Module, _args: object, output: Tensor) -> Tensor:
        return torch.where(torch.arange(output.shape[-1], device=output.device) == 1, huge, tiny).expand(output.shape)

    with layer.register_forward_hook(replaced):
        logits = run(model, example).logits.flatten(0, -2)[0].float()
    for each in (*model.buffers(), *model.parameters()):
        fits = each.numel() == len(logits) > 2 and not each.is_meta and each.is_floating_point() and each.any()
        if fits and torch.allclose(each.ravel()[2:].to(logits) + tiny, logits[2:], atol=tiny / 4):
            return 1.0, 0.0, each
    low, high = logits[0].item(), logits[1].item() if len(logits) > 1 else torch.inf
    return float(f"{low / tiny:.6g}"), float(f"{high:.6g}") if high < low / tiny * huge / 2 else 0.0, None


def is_offloaded(model: Any) -> bool:
    return any(each.is_meta for each in model.parameters())
