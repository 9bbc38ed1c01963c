"""A two-layer sigmoid network, φ(x) = h·σ(Wx + b) + c, trained by SGD on one example at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import float32, types
from numba.extending import intrinsic
from scipy.special import expit

from pentimento.common.kernels import kernel

_GROUP = 4  # Units that share one pass over an example.
_LINE = 16  # Numbers in a cache line.


class Examples(NamedTuple):
    """Inputs (n, d) and targets (n,), both float32."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Network:
    """`weight` (units, d) and `bias` (units,), then `head` (units + 1,), which ends with its own bias."""

    weight: np.ndarray
    bias: np.ndarray
    head: np.ndarray

    def after(self, examples: Examples, order: np.ndarray, lr: float) -> "Network":
        """The network after one step down the gradient of (φ(x) − y)² for each example in `order`."""
        bias, head = self.bias.copy(), self.head.copy()
        return Network(_descend(self.weight, bias, head, *examples, order, np.float32(lr)), bias, head)

    def error(self, examples: Examples) -> float:
        """ε = ½⟨(φ(x) − y)²⟩."""
        return float(np.mean(self._terms(examples)[1] ** 2) / 2)

    def importance(self, examples: Examples) -> np.ndarray:
        """The rise in ε when each unit's output is masked, (units,). This is eq. 62 of Lee et al."""
        terms, residual = self._terms(examples)
        return np.mean((residual[:, None] - terms) ** 2 - residual[:, None] ** 2, axis=0) / 2

    def _terms(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        terms = expit(examples.x @ self.weight.T + self.bias).astype(float) * self.head[:-1]  # (n, units)
        return terms, terms.sum(axis=1) + self.head[-1] - examples.y


def initial(rng: np.random.Generator, shape: int | tuple[int, int], fan_in: int) -> np.ndarray:
    """Weights with the variance of PyTorch's default, 1/(3 fan_in), but normal: no basis is special."""
    return rng.normal(scale=(3 * fan_in) ** -0.5, size=shape).astype(np.float32)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Ask the processor to start loading an address into its second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(2), word(1)])

    return types.void(address), emit


@kernel(nogil=True, fastmath={"reassoc", "contract"})
def _descend(
    weight: np.ndarray,
    bias: np.ndarray,
    head: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    order: np.ndarray,
    lr: np.float32,
) -> np.ndarray:
    """Plain SGD. Returns the new `weight`, and changes `bias` and `head` in place.

    Memory traffic sets the speed. So a step's update, w_k += pull_k x, waits for the next step's dot
    products and shares their pass over the weights, and the example after that is fetched meanwhile.
    """
    units, dim = weight.shape
    groups = -(-units // _GROUP)
    w = np.zeros((groups * _GROUP, dim), np.float32)
    for k in range(units):
        for d in range(dim):
            w[k, d] = weight[k, d]
    unit_step, hidden = np.zeros(len(w), np.float32), np.zeros(len(w), np.float32)
    lines, one, last = dim // (_LINE * groups) + 1, float32(1), 0

    for step, now in enumerate(order):
        upcoming = x.ctypes.data + order[min(step + 1, len(order) - 1)] * x.strides[0]
        for group in range(groups):
            for line in range(group * lines, (group + 1) * lines):
                _prefetch(upcoming + line * _LINE * x.itemsize)  # type: ignore[call-arg]
            k = _GROUP * (group if step % 2 else groups - 1 - group)  # Start with the rows still in cache.
            p0, p1, p2, p3 = unit_step[k], unit_step[k + 1], unit_step[k + 2], unit_step[k + 3]
            f0 = f1 = f2 = f3 = float32(0)
            for d in range(dim):
                old, new = x[last, d], x[now, d]
                w0, w1 = w[k, d] + p0 * old, w[k + 1, d] + p1 * old
                w2, w3 = w[k + 2, d] + p2 * old, w[k + 3, d] + p3 * old
                w[k, d], w[k + 1, d], w[k + 2, d], w[k + 3, d] = w0, w1, w2, w3
                f0, f1, f2, f3 = f0 + w0 * new, f1 + w1 * new, f2 + w2 * new, f3 + w3 * new
            hidden[k], hidden[k + 1], hidden[k + 2], hidden[k + 3] = f0, f1, f2, f3

        output = head[units]
        for k in range(units):
            hidden[k] = one / (one + np.exp(-hidden[k] - bias[k]))
            output += head[k] * hidden[k]
        output_step = float32(2) * lr * (y[now] - output)
        for k in range(units):
            unit_step[k] = output_step * head[k] * hidden[k] * (one - hidden[k])
            bias[k] += unit_step[k]
            head[k] += output_step * hidden[k]
        head[units] += output_step
        last = now

    for k in range(units):
        for d in range(dim):
            w[k, d] += unit_step[k] * x[last, d]
    return w[:units]
