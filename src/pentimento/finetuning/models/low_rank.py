"""An update that stays beside a linear layer whose own weight must not change, as a quantised one.

Its *factors* are one matrix, with a column for each direction: first its inputs' rows, and then its outputs'.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

FACTORS = ".update.factors"
"""How their name ends."""
_OVERSAMPLING = 48


class LowRankUpdate(nn.Module):
    def __init__(self, inputs: int, factors: Tensor) -> None:
        super().__init__()
        self.inputs, self.factors = inputs, nn.Parameter(factors, requires_grad=False)

    @classmethod
    def attach(cls, layer: Any, down: Tensor, up: Tensor) -> None:
        """x ↦ x `down` `up`ᵀ."""
        layer.update = cls(len(down), torch.cat([down, up]).float())
        layer.register_forward_hook(layer.update.added)

    def added(self, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self.factors.shape[1]:
            return output
        down, up = self.parted(self.factors.to(output.device))
        return output + (args[0].to(down) @ down @ up.T).to(output.dtype)

    def parted(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        return factors[: self.inputs], factors[self.inputs :]

    def dense(self, factors: Tensor) -> Tensor:
        """(inputs, outputs)."""
        down, up = self.parted(factors)
        return down @ up.T

    def summed(self, terms: Sequence[tuple[float, Tensor]]) -> Tensor:
        """The factors of Σ share · term."""
        parts = ((share, *self.parted(each.float())) for share, each in terms)
        return torch.cat([torch.cat([down, share * up]) for share, down, up in parts], 1)

    def reduced(self, factors: Tensor) -> Tensor:
        """With no more columns than its rank, and with both factors of a size."""
        if not factors.shape[1]:
            return factors
        (left, one), (right, other) = map(torch.linalg.qr, self.parted(factors))
        inner, values, outer = torch.linalg.svd(one @ other.T, full_matrices=False)
        return (torch.cat([left @ inner, right @ outer.T]) * values.sqrt())[:, values > 1e-5 * values[0]]


def layer_shape(layer: Any) -> tuple[int, int]:
    """Its inputs and outputs."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def truncated(matrix: Tensor, rank: int) -> Tensor:
    """Give the nearest matrix of that rank, by a randomised SVD whose draws are always the same."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        left, values, right = torch.svd_lowrank(matrix, min(rank + _OVERSAMPLING, *matrix.shape), niter=2)
    return (left * values)[:, :rank] @ right[:, :rank].T
