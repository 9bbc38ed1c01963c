"""A model's linear layers as plain matrices of (inputs, outputs), in any version of the weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.finetuning.models.low_rank import FACTORS_SUFFIX
from pentimento.finetuning.models.placement import is_quantised
from pentimento.finetuning.models.weights import WeightVersions


@dataclass(frozen=True)
class LinearLayer:
    """An ordinary linear layer. If fine-tuning changed its bias, that is its matrix's last row, for an input of 1."""

    name: str
    module: Any
    weights: WeightVersions

    @property
    def weight_name(self) -> str:
        """The name of its weight among the model's tensors. A tied head has the embeddings' name."""
        name = f"{self.name}.weight"
        return name if name in self.weights.tensors else self.weights.get_name(self.module.weight)

    @property
    def has_bias_row(self) -> bool:
        return f"{self.name}.bias" in self.weights.changed

    def get_matrix(self, version: str) -> Tensor:
        matrix = self._transpose(self.weights.get(version, self.weight_name))
        if self.has_bias_row:
            return torch.cat([matrix, self.weights.get(version, f"{self.name}.bias")[None]])
        return matrix

    def put_matrix(self, version: str, matrix: Tensor) -> None:
        if self.has_bias_row:
            self.weights.put(version, f"{self.name}.bias", matrix[-1])
            matrix = matrix[:-1]
        self.weights.put(version, self.weight_name, self._transpose(matrix))

    def loaded_update(self) -> Tensor:
        """Return the loaded weight less the base model's, without any bias."""
        base = self.weights.get("before", self.weight_name)
        loaded = self.weights.get_loaded(self.weight_name).data.to(base.device)
        return self._transpose(loaded) - self._transpose(base)

    def add_to_loaded(self, down: Tensor, up: Tensor) -> None:
        """Add `down @ up` to the loaded weight. Their shapes are (inputs, rank) and (rank, outputs)."""
        loaded = self.weights.get_loaded(self.weight_name).data
        self.weights.assign(self.weight_name, loaded + self._transpose(down @ up).to(loaded.device))

    def _transpose(self, weight: Tensor) -> Tensor:
        """Turn a weight into a matrix, or back. GPT-2's `Conv1D` stores (inputs, outputs) already."""
        return weight if isinstance(self.module, Conv1D) else weight.T


class LowRankLayer(LinearLayer):
    """A quantised or offloaded layer, whose own weight never changes. Its matrix is the low-rank update beside it."""

    has_bias_row = False

    @property
    def weight_name(self) -> str:
        return self.name + FACTORS_SUFFIX

    def get_matrix(self, version: str) -> Tensor:
        return self.module.update.to_dense(self.weights.get(version, self.weight_name))

    def put_matrix(self, version: str, matrix: Tensor) -> None:
        """Store a matrix whose rows are combinations of the rows of "before" and "after", as RegMean's are."""
        ups = [
            self.module.update.split_factors(self.weights.get(end, self.weight_name))[1] for end in ("before", "after")
        ]
        basis = torch.linalg.qr(torch.cat(ups, 1)).Q  # (outputs, rank)
        self.weights.put(version, self.weight_name, torch.cat([matrix @ basis, basis]))

    def loaded_update(self) -> Tensor:
        return self.module.update.to_dense(self.weights.get_loaded(self.weight_name).data) - self.get_matrix("before")

    def add_to_loaded(self, down: Tensor, up: Tensor) -> None:
        factors = torch.cat([down, up.T])  # (inputs + outputs, rank)
        self.weights.assign(self.weight_name, torch.cat([self.weights.get_loaded(self.weight_name), factors], 1))


def find_linear_layers(weights: WeightVersions, prefix: str = "") -> list[LinearLayer]:
    """Find the linear layers whose names begin with `prefix`, and whose weights can be changed."""
    layers: list[LinearLayer] = []
    for name, module in weights.predictor.model.named_modules():
        if not name.startswith(prefix):
            continue
        if name + FACTORS_SUFFIX in weights.tensors:
            layers.append(LowRankLayer(name, module, weights))
        elif not is_quantised(module) and _is_linear(module) and isinstance(module.weight, nn.Parameter):
            layers.append(LinearLayer(name, module, weights))
    return layers


def _is_linear(module: nn.Module) -> bool:
    """Tell whether a module computes a linear layer. A subclass of `nn.Linear` may do more, as a router does."""
    if type(module) is nn.Linear or isinstance(module, Conv1D):
        return True
    if not isinstance(module, nn.Linear) or module.weight.is_meta:
        return False
    inputs = torch.linspace(-1, 1, module.in_features).to(module.weight)[None]
    outputs = module(inputs)
    expected = nn.Linear.forward(module, inputs)
    return isinstance(outputs, Tensor) and torch.allclose(outputs, expected, rtol=0.02, atol=1e-3)
