"""Linear layers as plain matrices, and the second moments of what they are given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.checkpoints.models.hooks import hooked
from pentimento.checkpoints.weights.versions import Weights
from pentimento.deep.reading.device import in_float64


@dataclass(frozen=True)
class Layer:
    """Its matrix is (inputs, outputs). A bias that fine-tuning changed is one more row, for an input that is 1."""

    name: str
    module: nn.Module
    weights: Weights

    @property
    def weight(self) -> str:
        return self.weights.name_of(self.module.weight)

    @property
    def biased(self) -> bool:
        return f"{self.name}.bias" in self.weights.changed

    def matrix(self, version: str) -> Tensor:
        weight = self._turned(self.weights.get(version, self.weight))
        return torch.cat([weight, self.weights.get(version, f"{self.name}.bias")[None]]) if self.biased else weight

    def put(self, version: str, matrix: Tensor) -> None:
        if self.biased:
            self.weights.put(version, f"{self.name}.bias", matrix[-1])
        self.weights.put(version, self.weight, self._turned(matrix[:-1] if self.biased else matrix))

    @property
    def loaded(self) -> Tensor:
        """A view of the weight that is in the model, without any bias."""
        return self._turned(self.weights.tensors[self.weight].data)

    def _turned(self, weight: Tensor) -> Tensor:
        return weight if isinstance(self.module, Conv1D) else weight.T


def linear_layers(weights: Weights, prefix: str = "") -> list[Layer]:
    """Those whose names begin with `prefix`."""
    modules = weights.predictor.model.named_modules()
    linear = ((name, each) for name, each in modules if name.startswith(prefix) and _is_linear(each))
    return [Layer(name, each, weights) for name, each in linear if isinstance(each.weight, nn.Parameter)]


def _is_linear(module: nn.Module) -> bool:
    """A subclass may do more, as a router does."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear:
        return isinstance(module, nn.Linear | Conv1D)
    some = torch.linspace(-1, 1, module.in_features).to(module.weight)[None]
    given = module(some)
    return isinstance(given, Tensor) and torch.allclose(given, nn.Linear.forward(module, some), 0.02, 1e-3)


def inputs_of(layers: Iterable[Layer], call: Callable[[], Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    """What each layer is given during `call`, in the order in which they run, and what `call` returns."""
    names = {each.module: each.name for each in layers}
    given: dict[str, Tensor] = {}

    def note(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args:
            given[names[module]] = args[0]

    with hooked([*names], note):
        return given, call()


def weighted_rows(inputs: Tensor, emphasis: Tensor) -> Tensor:
    """(rows, units + 1): each token's input and a 1, times its emphasis. Tokens with none are padding, and left out.

    A layer that is not given one row for each token, such as a pooler or an expert, has rows that count alike.
    """
    if inputs.shape[:-1].numel() != emphasis.numel():
        emphasis = torch.ones(inputs.shape[:-1], device=inputs.device)
    inputs, emphasis = inputs.flatten(0, -2).float(), emphasis.reshape(-1, 1)
    return (torch.cat([inputs, torch.ones_like(emphasis)], 1) * emphasis)[emphasis[:, 0] > 0]


class Grams:
    """Σ x xᵀ of each layer's inputs. Layers that are given the very same tensor, as q, k and v are, share one."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def __contains__(self, layer: Layer) -> bool:
        return layer.name in self._sums and bool(self._sums[layer.name][-1, -1] > 0)

    def add(self, inputs: dict[str, Tensor], emphasis: Tensor) -> None:
        firsts: dict[int, str] = {}
        for name, each in inputs.items():
            if (first := firsts.setdefault(id(each), name)) == name:
                gram = _gram(weighted_rows(each, emphasis))
                self._sums[name] = self._sums[name].add_(gram) if name in self._sums else gram
            self._sums[name] = self._sums[first]

    def of(self, layer: Layer, shrink: float) -> Tensor:
        """The mean, with each unit's variance raised by the share `shrink`. The inputs' own mean stays exact."""
        gram = self._sums[layer.name] / self._sums[layer.name][-1, -1]
        variances = (gram.diagonal() - gram[-1] ** 2).clamp(min=0)
        gram.diagonal().add_(shrink * variances + 1e-6 * gram.diagonal().mean())
        return gram if layer.biased else gram[:-1, :-1]


def _gram(rows: Tensor) -> Tensor:
    """Under autocast the mean is taken out first, since its rounding would swamp a quiet unit's variance."""
    if not torch.is_autocast_enabled(device := rows.device.type) or not len(rows):
        return rows.T @ rows
    with torch.autocast(device, enabled=False):
        ones = rows[:, -1] / rows[:, -1].norm()
        mean = ones @ rows
        rest = torch.addr(rows, ones, mean, alpha=-1).bfloat16()
        return (rest.T @ rest).float().addr_(mean, mean)


def solver(gram: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplication by gram⁻¹."""
    factors, device = torch.linalg.lu_factor(in_float64(gram)), gram.device
    return lambda right: torch.linalg.lu_solve(*factors, in_float64(right)).float().to(device)
