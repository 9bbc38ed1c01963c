"""LoRA updates that stay unmerged, for linear layers whose weights are quantised or offloaded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# The end of the name that an update's factors have in the model's `state_dict`.
FACTORS_SUFFIX = ".update.factors"

# A randomised SVD is accurate for the leading singular vectors only if it computes some more than are needed.
_SVD_OVERSAMPLING = 48

# A singular value that is this small, relative to the largest, is rounding error and does not count towards the rank.
_RANK_TOLERANCE = 1e-5


class LowRankUpdate(nn.Module):
    """A term `x @ down @ up.T` that a forward hook adds to the output of a frozen linear layer.

    `down` has shape (in_features, rank) and `up` has shape (out_features, rank). They are stacked into one parameter,
    `factors`, of shape (in_features + out_features, rank), so that an update is stored and loaded like any other
    tensor. Updates are added together by concatenating their columns.

    PEFT's LoRA layers cannot take its place. Their rank is positive and is fixed when an adapter is created, whereas
    this rank is 0 in the base model and changes with each blend of versions that is loaded. They also wrap the layer
    and so rename its weights, whereas both checkpoints' tensors are matched by name.
    """

    def __init__(self, in_features: int, factors: Tensor) -> None:
        super().__init__()
        self.in_features = in_features
        self.factors = nn.Parameter(factors, requires_grad=False)

    @classmethod
    def attach(cls, layer: Any, down: Tensor, up: Tensor) -> None:
        """Make `layer` add `x @ down @ up.T` to its output, and keep the update as `layer.update`."""
        factors = torch.cat([down, up]).float()
        layer.update = cls(len(down), factors)
        layer.register_forward_hook(layer.update.add_to_output)

    def add_to_output(self, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Add the update to the layer's output. This is the forward hook."""
        rank = self.factors.shape[1]
        if rank == 0:
            return output
        down, up = self.split_factors(self.factors.to(output.device))
        layer_input = args[0].to(down)
        return output + (layer_input @ down @ up.T).to(output.dtype)

    def split_factors(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """Split stacked factors into `down` and `up`."""
        return factors[: self.in_features], factors[self.in_features :]

    def to_dense(self, factors: Tensor) -> Tensor:
        """Multiply stacked factors out, into a matrix of shape (in_features, out_features)."""
        down, up = self.split_factors(factors)
        return down @ up.T

    def sum_factors(self, terms: Sequence[tuple[float, Tensor]]) -> Tensor:
        """Compute the factors of a weighted sum of updates, from pairs of a coefficient and stacked factors.

        The result has the columns of all the terms, in order.
        """
        scaled_terms = []
        for coefficient, factors in terms:
            down, up = self.split_factors(factors.float())
            scaled_terms.append(torch.cat([down, coefficient * up]))
        return torch.cat(scaled_terms, dim=1)

    def compress_factors(self, factors: Tensor) -> Tensor:
        """Compute factors of the same update that have no more columns than its rank.

        The columns are in descending order of singular value, and `down` and `up` have the same norm.
        """
        if factors.shape[1] == 0:
            return factors
        # down @ up.T = down_q @ (down_r @ up_r.T) @ up_q.T, so only the small matrix in the middle needs an SVD.
        down, up = self.split_factors(factors)
        down_q, down_r = torch.linalg.qr(down)
        up_q, up_r = torch.linalg.qr(up)
        u, singular_values, vh = torch.linalg.svd(down_r @ up_r.T, full_matrices=False)
        balanced_factors = torch.cat([down_q @ u, up_q @ vh.T]) * singular_values.sqrt()
        is_significant = singular_values > _RANK_TOLERANCE * singular_values[0]
        return balanced_factors[:, is_significant]


def get_layer_shape(layer: Any) -> tuple[int, int]:
    """Return the numbers of input and output features of a linear layer, or of GPT-2's `Conv1D`."""
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return layer.in_features, layer.out_features


def truncate_rank(matrix: Tensor, rank: int) -> Tensor:
    """Compute the nearest matrix of the given rank, by a randomised SVD with a fixed seed."""
    n_components = min(rank + _SVD_OVERSAMPLING, *matrix.shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        u, singular_values, v = torch.svd_lowrank(matrix, n_components, niter=2)
    return (u * singular_values)[:, :rank] @ v[:, :rank].T
