"""A model cut in two: the body, which gives states, and the linear head, which scores them."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from pentimento.checkpoints.data.corpus import BATCH_TOKENS, Batch, Corpus
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.hooks import arguments_of
from pentimento.core import InputError


@dataclass(frozen=True)
class Predictor:
    """A model whose output is known to be `head` applied to what `layer` is given. `scale` and `cap` are the head's."""

    model: Any
    layer: Any
    scale: float = 1.0
    cap: float = 0.0

    @classmethod
    def checked(cls, model: Any, example: Batch, name: str) -> "Predictor":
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
                predictor = cls(model, finished[-1], *_scale_and_cap(model, finished[-1], example))
                ours, theirs = predictor.head.logits(predictor.states(example)), _where_scored(own, example)
                rounding = 8 * max(torch.finfo(predictor.layer.weight.dtype).eps, 1e-5)
                if ours.shape == theirs.shape and (ours - theirs).abs().max() <= rounding * (1 + theirs.abs().max()):
                    return predictor
        raise InputError(f"The logits of {name} do not come from its last linear layer in a way that is known here.")

    @property
    def head(self) -> LinearHead:
        """It shares its weights with the model, unless an adapter that is not merged acts on them."""
        weights = (self.layer.weight, self.layer.bias) if isinstance(self.layer, nn.Linear) else self._adapted
        return LinearHead(*weights, self.scale, self.cap)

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
        """The members of the list of layers that holds the most weights. A tower for images or sound is passed over."""
        decoder = {*(self.model.get_decoder() if self.model.can_generate() else self.model).modules()}
        lists = {name: each for name, each in self.model.named_modules() if isinstance(each, nn.ModuleList)}
        ranks = {name: (each in decoder, sum(p.numel() for p in each.parameters())) for name, each in lists.items()}
        largest = max(ranks, key=ranks.__getitem__, default="")
        return {f"{largest}.{at}": block for at, block in enumerate(lists.get(largest, ()))}

    def states(self, batch: Batch) -> Tensor:
        """(targets, units): what the head is given, at each place that is scored. The head itself is not run."""
        args, _ = arguments_of(self.layer, lambda: run(self.model, batch))
        return _where_scored(args[0], batch)

    def finished(self, outputs: Tensor) -> Tensor:
        """Logits, from what `layer` gives."""
        return LinearHead(self.layer.weight, None, self.scale, self.cap).finished(outputs.float())

    def losses(self, batch: Batch, head: LinearHead | None = None) -> Tensor:
        """The loss of each target, under the model's own head or another."""
        states = self.states(batch)
        return (head or self.head).losses(states, batch.targets.to(states.device))

    def mean_in_parts(self, corpus: Corpus, head: LinearHead | None = None) -> Iterator[Tensor]:
        """Terms that add up to the mean loss, each from a batch that is small enough to take a gradient through."""
        for batch in corpus.batches(BATCH_TOKENS // 2):
            yield self.losses(batch, head).sum() / int(corpus.counts.sum())


def run(model: Any, batch: Batch) -> Any:
    """The model's output."""
    inputs = {
        key: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for key, value in batch.inputs.items()
    }
    caches = model.can_generate() or "use_cache" in signature(type(model).forward).parameters
    return model(**inputs, **({"use_cache": False} if caches else {}))


def _scale_and_cap(model: Any, layer: nn.Module, example: Batch) -> tuple[float, float]:
    """What the model does to its head's outputs, found by putting a tiny and a huge one in their place."""
    tiny, huge = 2.0**-12, 2.0**30

    def replaced(_layer: nn.Module, _args: object, output: Tensor) -> Tensor:
        return torch.where(torch.arange(output.shape[-1], device=output.device) == 1, huge, tiny).expand(output.shape)

    with layer.register_forward_hook(replaced):
        low, high = run(model, example).logits.flatten()[:2].tolist()
    return float(f"{low / tiny:.6g}"), float(f"{high:.6g}") if high < low / tiny * huge / 2 else 0.0


def _where_scored(values: Tensor, batch: Batch) -> Tensor:
    """A row for each target, from a row for each token or for each example."""
    return values[batch.scored.to(values.device)] if values.ndim == 3 else values
