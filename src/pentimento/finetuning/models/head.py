"""The linear layer that turns a model's final hidden states into logits."""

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
from pentimento.finetuning.models import onednn

# The head is applied this many rows at a time, so that their logits stay in the CPU's cache.
_ROWS_PER_TILE = 2048

# Logits further below the maximum are clamped, because their exponentials would be denormal numbers, which are slow.
_MIN_SHIFTED_LOGIT = -80

# The bias of a class that a probe saw no example of. It is low enough that the class is never predicted.
_UNSEEN_CLASS_BIAS = -1e4


@dataclass(frozen=True)
class LinearHead:
    """A linear head, with the scaling and soft-capping that some models apply to their logits.

    The logits are `z = scale · (hidden_states @ weight.T + bias)`, or `cap · tanh(z / cap)` if there is a cap.
    """

    weight: Tensor  # (n_labels, hidden_size)
    bias: Tensor | None  # (n_labels,)
    scale: float = 1.0
    softcap: float = 0.0  # 0 means no soft-capping.

    def logits(self, hidden_states: Tensor, rows: slice = slice(None)) -> Tensor:
        """Compute float32 logits of shape (..., n_labels), or only those of the labels in `rows`."""
        return self.scale_and_softcap(self.apply_linear(hidden_states, rows).float())

    def apply_linear(self, hidden_states: Tensor, rows: slice = slice(None)) -> Tensor:
        """Apply the linear layer alone, without scaling or soft-capping."""
        bias = None if self.bias is None else self.bias[rows]
        # Given a slice of a larger tensor, PyTorch would copy the weight once for each row of the batch.
        hidden_states = hidden_states.clone(memory_format=torch.contiguous_format)
        device_type = hidden_states.device.type
        if not torch.is_autocast_enabled(device_type):
            return onednn.linear(hidden_states.to(self.weight.dtype), self.weight[rows], bias)

        # GPT-2's logits lie near −100, where bfloat16 has steps of 0.5. So the part that all labels have in common
        # is computed in float32, and only each label's difference from it in bfloat16.
        with torch.autocast(device_type, enabled=False):
            mean_row, centred_weight = self._mean_and_centred_weight
            shift = hidden_states.float() @ mean_row[:, None]  # (..., 1)
            if bias is not None:
                shift = shift + bias
            differences = functional.linear(hidden_states.to(centred_weight.dtype), centred_weight[rows])
            return differences.float().add_(shift)  # Adding tensors of two types takes three times as long.

    def scale_and_softcap(self, outputs: Tensor) -> Tensor:
        """Turn the linear layer's outputs into logits, by scaling and soft-capping them."""
        logits = outputs if self.scale == 1 else outputs * self.scale
        if self.softcap:
            return self.softcap * torch.tanh(logits / self.softcap)
        return logits

    @cached_property
    def _mean_and_centred_weight(self) -> tuple[Tensor, Tensor]:
        """The mean of the weight's rows in float32, and the weight minus that mean in bfloat16."""
        weight = self.weight.detach()
        mean_row = weight.float().mean(0)
        centred_tiles = [(tile - mean_row).bfloat16() for tile in weight.split(_ROWS_PER_TILE)]
        return mean_row, torch.cat(centred_tiles)

    def losses(self, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Compute the cross-entropy of each target in nats, without holding the logits of all targets at once.

        Args:
            hidden_states: Shape (n_targets, hidden_size).
            targets: Label indices, of shape (n_targets,).
        """
        # The backward pass would otherwise keep the logits of every chunk.
        use_checkpointing = torch.is_grad_enabled() and len(hidden_states) > BATCH_TOKENS
        chunks = zip(hidden_states.split(BATCH_TOKENS), targets.split(BATCH_TOKENS), strict=True)
        losses = []
        for hidden_chunk, target_chunk in chunks:
            if use_checkpointing:
                losses.append(checkpoint(self._cross_entropy, hidden_chunk, target_chunk, use_reentrant=False))
            else:
                losses.append(self._cross_entropy(hidden_chunk, target_chunk))
        return torch.cat(losses)

    def _cross_entropy(self, hidden_states: Tensor, targets: Tensor) -> Tensor:
        hidden_states = hidden_states.to(self.weight.dtype)
        # Tiles do not pay if each needs its own backward pass, or its own kernel launches on a GPU.
        if torch.is_grad_enabled() or not hidden_states.is_cpu:
            return functional.cross_entropy(self.logits(hidden_states), targets, reduction="none")
        return self._tiled_cross_entropy(hidden_states, targets)

    def _tiled_cross_entropy(self, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Compute logsumexp(logits) − logits[target], from one tile of the vocabulary at a time."""
        target_logits = torch.zeros(len(hidden_states))
        tile_logsumexps = []
        for start in range(0, len(self.weight), _ROWS_PER_TILE):
            end = start + _ROWS_PER_TILE
            logits = self.logits(hidden_states, slice(start, end))  # (n_targets, tile_size)

            is_in_tile = (targets >= start) & (targets < end)
            positions = is_in_tile.nonzero()[:, 0]
            target_logits[positions] = logits[positions, targets[positions] - start]

            max_logits = logits.amax(1, keepdim=True)
            shifted_logits = logits.sub_(max_logits).clamp_(min=_MIN_SHIFTED_LOGIT)
            tile_logsumexps.append(shifted_logits.exp_().sum(1).log_() + max_logits[:, 0])
        return torch.stack(tile_logsumexps).logsumexp(0) - target_logits

    def move_rows_first(self, first_rows: Tensor) -> "LinearHead":
        """Return a head that has `first_rows` first, followed by the remaining rows in their original order."""
        all_rows = range(len(self.weight))
        order = list(dict.fromkeys([*first_rows.tolist(), *all_rows]))  # Keeps the first occurrence of each row.
        bias = None if self.bias is None else self.bias[order]
        return replace(self, weight=self.weight[order], bias=bias)

    def fit_probe(self, hidden_states: Tensor, targets: Tensor, seed: int) -> "LinearHead":
        """Fit a linear probe with the same labels as this head. A label that has no example is never predicted."""
        probe = CLASSIFICATION.probe(hidden_states.float().cpu().numpy(), targets.cpu().numpy(), seed)
        weight = torch.zeros(self.weight.shape)
        weight[probe.classes] = torch.tensor(probe.weight).float()
        bias = torch.full((len(self.weight),), _UNSEEN_CLASS_BIAS)
        bias[probe.classes] = torch.tensor(probe.bias).float()
        return LinearHead(weight.to(hidden_states.device), bias.to(hidden_states.device))

    @classmethod
    def from_cache(
        cls, cache: DiskCache, get_head: Callable[[], "LinearHead"], device: str | torch.device, name: str = "old head"
    ) -> "LinearHead":
        """Load a head from the cache onto `device`, first calling `get_head` and storing it if it is not there."""
        tensors = cache.get_or_compute(name, lambda: get_head().to_tensors())
        weight = tensors["weight"].to(device)
        bias = tensors["bias"].to(device) if "bias" in tensors else None
        scale, cap = tensors["finish"].tolist()
        return cls(weight, bias, scale, cap)

    def to_tensors(self) -> Tensors:
        """Return the head as a dictionary of tensors, in which "finish" holds the scale and the cap."""
        tensors = {"weight": self.weight, "finish": torch.tensor([self.scale, self.softcap], dtype=torch.float64)}
        if self.bias is not None:
            tensors["bias"] = self.bias
        return tensors

    def equals(self, other: "LinearHead") -> bool:
        """Return whether `other` has exactly the same values, once it is cast to this head's dtype."""
        tensors = self.to_tensors()
        other_tensors = other.to_tensors()
        if tensors.keys() != other_tensors.keys():
            return False
        return all(torch.equal(tensor, other_tensors[key].to(tensor)) for key, tensor in tensors.items())
