"""A model cut in two: the body, which gives states, and the linear head, which scores them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pentimento.checkpoints.data.corpus import BATCH_TOKENS, Batch, Corpus
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.hooks import arguments_of, hooked
from pentimento.core import InputError


@dataclass(frozen=True)
class Predictor:
    """A model whose output is known to be `head` applied to what `layer` is given."""

    model: Any
    layer: nn.Linear

    @classmethod
    def checked(cls, model: Any, example: Batch, name: str) -> "Predictor":
        """Find the head, and hold it against the model's own logits on one unpadded `example`."""
        called: list[nn.Module] = []
        linear = [each for each in model.modules() if isinstance(each, nn.Linear)]
        with torch.no_grad():
            with hooked(linear, lambda module, _: called.append(module)):
                own = run(model, example).logits.float()
            if not own.isfinite().all():
                raise InputError(f"{name} gives logits that are NaN or infinite. Its training may have diverged.")
            if called and isinstance(called[-1], nn.Linear):
                predictor = cls(model, called[-1])
                ours, theirs = predictor.head.logits(predictor.states(example)), _where_scored(own, example)
                rounding = 8 * max(torch.finfo(predictor.layer.weight.dtype).eps, 1e-5)
                if ours.shape == theirs.shape and (ours - theirs).abs().max() <= rounding * (1 + theirs.abs().max()):
                    return predictor
        raise InputError(f"The logits of {name} do not come from its last linear layer in a way that is known here.")

    @property
    def head(self) -> LinearHead:
        """It shares its weights with the model."""
        config, weight, bias = self.model.config, self.layer.weight, self.layer.bias
        if self.layer is not self.model.get_output_embeddings():
            return LinearHead(weight, bias)
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return LinearHead(weight, bias, scale, getattr(config, "final_logit_softcapping", None) or 0.0)

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        """The members of the list of layers that holds the most weights."""
        lists = {name: each for name, each in self.model.named_modules() if isinstance(each, nn.ModuleList)}
        largest = max(lists, key=lambda name: sum(each.numel() for each in lists[name].parameters()), default="")
        return {f"{largest}.{at}": block for at, block in enumerate(lists.get(largest, ()))}

    def states(self, batch: Batch) -> Tensor:
        """(targets, units): what the head is given, at each place that is scored. The head itself is not run."""
        args, _ = arguments_of(self.layer, lambda: run(self.model, batch))
        return _where_scored(args[0], batch)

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
    return model(**inputs, **({"use_cache": False} if model.can_generate() else {}))


def _where_scored(values: Tensor, batch: Batch) -> Tensor:
    """A row for each target, from a row for each token or for each example."""
    return values[batch.scored.to(values.device)] if values.ndim == 3 else values
