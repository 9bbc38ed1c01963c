"""Linear layers as plain matrices, and the second moments of what they are given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from pentimento.common.pytorch.device import in_float64
from pentimento.finetuning.models.hooks import forward_pre_hooks
from pentimento.finetuning.models.low_rank import FACTORS
from pentimento.finetuning.models.placement import is_quantised
from pentimento.finetuning.models.weights import WeightVersions

_ROWS = 2048
"""Rows that wait to be multiplied at once."""


@dataclass(frozen=True)
class Layer:
    """Its matrix is (inputs, outputs). A bias that fine-tuning changed is one more row, for an input that is 1."""

    name: str
    module: Any
    weights: WeightVersions

    @property
    def weight(self) -> str:
        own = f"{self.name}.weight"
        return own if own in self.weights.tensors else self.weights.name_of(self.module.weight)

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

    def change(self) -> Tensor:
        """From the old weight to the one that is loaded, without any bias."""
        old = self._turned(self.weights.get("before", self.weight))
        return self._turned(self.weights.value(self.weight).data).to(old.device) - old

    def add(self, down: Tensor, up: Tensor) -> None:
        """Add their product to what is loaded."""
        loaded = self.weights.value(self.weight).data
        self.weights.assign(self.weight, loaded + self._turned(down @ up).to(loaded.device))

    def _turned(self, weight: Tensor) -> Tensor:
        return weight if isinstance(self.module, Conv1D) else weight.T


class LowRankLayer(Layer):
    """Its own weight never changes, and its matrix is only the update beside that."""

    biased = False

    @property
    def weight(self) -> str:
        return self.name + FACTORS

    def matrix(self, version: str) -> Tensor:
        return self.module.update.dense(self.weights.get(version, self.weight))

    def put(self, version: str, matrix: Tensor) -> None:
        """Its rows must be combinations of those of the two ends' matrices, as after realignment."""
        ups = (self.module.update.parted(self.weights.get(end, self.weight))[1] for end in ("before", "after"))
        basis = torch.linalg.qr(torch.cat([*ups], 1)).Q
        self.weights.put(version, self.weight, torch.cat([matrix @ basis, basis]))

    def change(self) -> Tensor:
        return self.module.update.dense(self.weights.value(self.weight).data) - self.matrix("before")

    def add(self, down: Tensor, up: Tensor) -> None:
        self.weights.assign(self.weight, torch.cat([self.weights.value(self.weight), torch.cat([down, up.T])], 1))


def linear_layers(weights: WeightVersions, prefix: str = "") -> list[Layer]:
    """Those whose names begin with `prefix`."""
    found: list[Layer] = []
    for name, each in weights.predictor.model.named_modules():
        if name.startswith(prefix) and name + FACTORS in weights.tensors:
            found.append(LowRankLayer(name, each, weights))
        elif name.startswith(prefix) and not is_quantised(each) and _is_linear(each):
            found += [Layer(name, each, weights)] * isinstance(each.weight, nn.Parameter)
    return found


def _is_linear(module: nn.Module) -> bool:
    """A subclass may do more, as a router does."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear:
        return isinstance(module, nn.Linear | Conv1D)
    if module.weight.is_meta:
        return False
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

    with forward_pre_hooks([*names], note):
        return given, call()


class _Moments:
    """Σ x xᵀ, with a 1 after each x. It is taken about the first rows' mean, or bfloat16 would swamp a quiet unit."""

    def __init__(self, first: Tensor) -> None:
        self._shift, self._rows = first.mean(0, dtype=torch.float32), list[Tensor]()
        self._type = torch.bfloat16 if torch.is_autocast_enabled(first.device.type) else torch.float32
        self._products, self._sums = self._shift.new_zeros(2 * self._shift.shape), torch.zeros_like(self._shift)
        self._weight = 0.0

    def add(self, inputs: Tensor, emphasis: Tensor) -> None:
        """A row counts by the square of its `emphasis`."""
        rows = (inputs - self._shift).mul_(emphasis[:, None])
        self._sums.addmv_(rows.T, emphasis)
        self._weight += float(emphasis.square().sum())
        self._rows.append(rows.to(self._type))
        if sum(map(len, self._rows)) >= _ROWS:
            self._multiply()

    def mean(self) -> Tensor:
        self._multiply()
        offset = self._sums / self._weight
        mean = functional.pad(self._shift + offset, (0, 1), value=1)
        covariance = torch.addr(self._products, offset, offset, beta=1 / self._weight, alpha=-1)
        return functional.pad(covariance, (0, 1, 0, 1)).addr_(mean, mean)

    def _multiply(self) -> None:
        if self._rows:
            rows, self._rows = torch.cat(self._rows), []
            self._products += rows.T @ rows


class Grams:
    """The second moments of each layer's inputs. Layers given the same tensor, as q, k and v are, share them."""

    def __init__(self) -> None:
        self._moments: dict[str, _Moments] = {}

    def __contains__(self, layer: Layer) -> bool:
        return layer.name in self._moments

    def add(self, inputs: dict[str, Tensor], *emphases: Tensor) -> None:
        """Tokens with no emphasis are padding. Where none has a number for each row, all rows count alike."""
        firsts: dict[int, str] = {}
        for name, each in inputs.items():
            rows = each.flatten(0, -2)
            fitting = (each.ravel() for each in emphases if each.numel() == len(rows))
            weights = next(fitting, torch.ones(len(rows))).to(rows.device, torch.float32)
            if not (kept := weights > 0).any():
                continue
            if (first := firsts.setdefault(id(each), name)) == name:
                rows, weights = (rows, weights) if kept.all() else (rows[kept], weights[kept])
                self._moments[name] = self._moments.get(name) or _Moments(rows)
                self._moments[name].add(rows, weights)
            self._moments[name] = self._moments[first]

    def of(self, layer: Layer, shrink: float) -> Tensor:
        """The mean, with each unit's variance raised by the share `shrink`. The inputs' own mean stays exact.

        A quiet unit's is raised as the median's is, or a solution would give it huge weights for no gain.
        """
        gram = self._moments[layer.name].mean()
        variances = (gram.diagonal() - gram[-1] ** 2).clamp(min=0)
        variances[:-1].clamp_(min=variances[:-1].median())
        gram.diagonal().add_(shrink * variances + 1e-6 * gram.diagonal().mean())
        return gram if layer.biased else gram[:-1, :-1]


def solver(gram: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplication by gram⁻¹. Rounding can leave a singular one indefinite, and then it takes the slow way."""
    factor, failed = torch.linalg.cholesky_ex(gram)
    if not failed:
        return lambda right: torch.cholesky_solve(right, factor)
    factors, device = torch.linalg.lu_factor(in_float64(gram)), gram.device
    return lambda right: torch.linalg.lu_solve(*factors, in_float64(right)).float().to(device)
