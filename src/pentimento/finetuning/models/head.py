"""The linear layer that turns a model's final states into logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pentimento.common.objectives import CLASSIFICATION
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import BATCH_TOKENS

_TILE = 2048
"""Rows of the head that are applied at a time. Their logits stay in the processor's cache."""


@dataclass(frozen=True)
class LinearHead:
    """Logits are `scale` · (states `weight`ᵀ + `bias`), and then `cap` · tanh(… / `cap`) if there is a cap."""

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float = 0.0

    def logits(self, states: Tensor, rows: slice = slice(None)) -> Tensor:
        return self.finished(self.outputs(states, rows).float())

    def outputs(self, states: Tensor, rows: slice = slice(None)) -> Tensor:
        """Before any scale or cap.

        Under autocast, what all rows have in common stays in float32. GPT-2's logits lie near −100, where bfloat16
        has steps of a half.
        """
        bias, device = None if self.bias is None else self.bias[rows], states.device.type
        states = states.clone(memory_format=torch.contiguous_format)  # For a slice, the head is copied for each row.
        if not torch.is_autocast_enabled(device):
            return functional.linear(states.to(self.weight.dtype), self.weight[rows], bias)
        with torch.autocast(device, enabled=False):
            mean, rest = self._centred
            common = states.float() @ mean[:, None]
            return functional.linear(states.to(rest.dtype), rest[rows]) + (common if bias is None else common + bias)

    @cached_property
    def _centred(self) -> tuple[Tensor, Tensor]:
        mean = self.weight.detach().float().mean(0)
        return mean, torch.cat([(each - mean).bfloat16() for each in self.weight.detach().split(_TILE)])

    def losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each state, in nats. The logits of the whole vocabulary are never held."""
        parts = zip(states.split(BATCH_TOKENS), targets.split(BATCH_TOKENS), strict=True)
        if torch.is_grad_enabled() and len(states) > BATCH_TOKENS:
            return torch.cat([checkpoint(self._losses, *part, use_reentrant=False) for part in parts])
        return torch.cat([self._losses(*part) for part in parts])

    def led_by(self, rows: Tensor) -> "LinearHead":
        """With these rows first, and then the others."""
        order = [*dict.fromkeys([*rows.tolist(), *range(len(self.weight))])]
        return replace(self, weight=self.weight[order], bias=None if self.bias is None else self.bias[order])

    def refitted(self, states: Tensor, targets: Tensor, seed: int) -> "LinearHead":
        """A probe with the same rows. One that has no example is never answered."""
        probe = CLASSIFICATION.probe(states.float().cpu().numpy(), targets.cpu().numpy(), seed)
        weight, bias = torch.zeros(self.weight.shape), torch.full((len(self.weight),), -1e4)
        weight[probe.classes], bias[probe.classes] = (torch.tensor(each).float() for each in (probe.weight, probe.bias))
        return LinearHead(weight.to(states.device), bias.to(states.device))

    @classmethod
    def kept(
        cls, cache: DiskCache, head: Callable[[], "LinearHead"], device: str | torch.device, name: str = "old head"
    ) -> "LinearHead":
        """What `head` gave when this was first called, from disk."""
        tensors = cache.get_or_compute(name, lambda: head().tensors())
        bias = tensors["bias"].to(device) if "bias" in tensors else None
        return cls(tensors["weight"].to(device), bias, *tensors["finish"].tolist())

    def tensors(self) -> Tensors:
        finish = torch.tensor([self.scale, self.cap], dtype=torch.float64)
        return {"weight": self.weight, "finish": finish} | ({} if self.bias is None else {"bias": self.bias})

    def equals(self, other: "LinearHead") -> bool:
        ours, theirs = self.tensors(), other.tensors()
        return ours.keys() == theirs.keys() and all(
            torch.equal(each, theirs[key].to(each)) for key, each in ours.items()
        )

    def _losses(self, states: Tensor, targets: Tensor) -> Tensor:
        states = states.to(self.weight.dtype)
        if torch.is_grad_enabled() or not states.is_cpu:  # Tiles would cost a gradient, or a launch, each.
            return functional.cross_entropy(self.logits(states), targets, reduction="none")
        totals, chosen = [], torch.zeros(len(states))
        for start in range(0, len(self.weight), _TILE):
            logits = self.logits(states, slice(start, start + _TILE))
            here = ((targets >= start) & (targets < start + _TILE)).nonzero()[:, 0]
            chosen[here] = logits[here, targets[here] - start]
            top = logits.amax(1, keepdim=True)
            totals.append(logits.sub_(top).clamp_(min=-80).exp_().sum(1).log_() + top[:, 0])  # Denormals are slow.
        return torch.stack(totals).logsumexp(0) - chosen

    def finished(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits
