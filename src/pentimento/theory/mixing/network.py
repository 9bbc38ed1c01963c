"""A two-layer sigmoid network, φ(x) = h·σ(Wx + b) + c, trained by SGD on one example at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import float32, types
from numba.extending import intrinsic
from scipy.special import expit

from pentimento.common.kernels import kernel

_UNITS_PER_PASS = 4  # So many units share one pass over an example. The kernel is unrolled for this number.
_FLOATS_PER_CACHE_LINE = 16


class Examples(NamedTuple):
    """Inputs (n, d) and targets (n,), both float32."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Network:
    """The parameters `weight` (units, d), `bias` (units,) and `head` (units + 1,), which ends with its own bias."""

    weight: np.ndarray
    bias: np.ndarray
    head: np.ndarray

    def train(self, examples: Examples, order: np.ndarray, lr: float) -> "Network":
        """Return a new network, after one step down the gradient of (φ(x) − y)² for each example in `order`."""
        bias = self.bias.copy()
        head = self.head.copy()
        weight = _run_sgd(self.weight, bias, head, examples.x, examples.y, order, np.float32(lr))
        return Network(weight, bias, head)

    def compute_error(self, examples: Examples) -> float:
        """Compute ε = ½⟨(φ(x) − y)²⟩."""
        _, residuals = self._forward(examples)
        return float(np.mean(residuals**2) / 2)

    def compute_importance(self, examples: Examples) -> np.ndarray:
        """Compute the rise in ε when each unit's output is masked, (units,). This is eq. 62 of Lee et al."""
        contributions, residuals = self._forward(examples)
        masked_residuals = residuals[:, None] - contributions
        return np.mean(masked_residuals**2 - residuals[:, None] ** 2, axis=0) / 2

    def _forward(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Compute each unit's contribution to the output (n, units), and the residuals φ(x) − y (n,)."""
        hidden = expit(examples.x @ self.weight.T + self.bias).astype(float)
        contributions = hidden * self.head[:-1]
        return contributions, contributions.sum(axis=1) + self.head[-1] - examples.y


def draw_weights(rng: np.random.Generator, shape: int | tuple[int, int], fan_in: int) -> np.ndarray:
    """Draw weights with the variance of PyTorch's default, 1/(3 fan_in), but normal: no basis is special."""
    return rng.normal(scale=(3 * fan_in) ** -0.5, size=shape).astype(np.float32)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Ask the processor to start loading an address into its second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        pointer = ir.IntType(8).as_pointer()
        function_type = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        # The three words say: for reading, with moderate locality, as data.
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(2), word(1)])

    return types.void(address), emit


@kernel(nogil=True, fastmath={"reassoc", "contract"})
def _run_sgd(
    weight: np.ndarray,
    bias: np.ndarray,
    head: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    order: np.ndarray,
    lr: np.float32,
) -> np.ndarray:
    """Run plain SGD. Return the new `weight`, and change `bias` and `head` in place.

    Memory traffic sets the speed. So a step's update, w_k += pending_k x, waits for the next step's dot
    products and shares their pass over the weights, and the example after that is fetched meanwhile.
    """
    n_units, dim = weight.shape
    n_passes = (n_units + _UNITS_PER_PASS - 1) // _UNITS_PER_PASS
    w = np.zeros((n_passes * _UNITS_PER_PASS, dim), np.float32)  # Padded with units that never move.
    for k in range(n_units):
        for d in range(dim):
            w[k, d] = weight[k, d]
    pending = np.zeros(len(w), np.float32)
    hidden = np.zeros(len(w), np.float32)
    lines_per_pass = dim // (_FLOATS_PER_CACHE_LINE * n_passes) + 1
    one = float32(1)
    previous = 0

    for step, current in enumerate(order):
        next_address = x.ctypes.data + order[min(step + 1, len(order) - 1)] * x.strides[0]
        for pass_index in range(n_passes):
            for line in range(pass_index * lines_per_pass, (pass_index + 1) * lines_per_pass):
                _prefetch(next_address + line * _FLOATS_PER_CACHE_LINE * x.itemsize)  # type: ignore[call-arg]
            # Every other step goes backwards, to start with the rows that are still in cache.
            group = pass_index if step % 2 else n_passes - 1 - pass_index
            k = _UNITS_PER_PASS * group

            # Apply the previous example's update to four units, and take their fields for the current one.
            pending0 = pending[k]
            pending1 = pending[k + 1]
            pending2 = pending[k + 2]
            pending3 = pending[k + 3]
            field0 = field1 = field2 = field3 = float32(0)
            for d in range(dim):
                x_previous = x[previous, d]
                x_current = x[current, d]
                w0 = w[k, d] + pending0 * x_previous
                w1 = w[k + 1, d] + pending1 * x_previous
                w2 = w[k + 2, d] + pending2 * x_previous
                w3 = w[k + 3, d] + pending3 * x_previous
                w[k, d] = w0
                w[k + 1, d] = w1
                w[k + 2, d] = w2
                w[k + 3, d] = w3
                field0 += w0 * x_current
                field1 += w1 * x_current
                field2 += w2 * x_current
                field3 += w3 * x_current
            hidden[k] = field0
            hidden[k + 1] = field1
            hidden[k + 2] = field2
            hidden[k + 3] = field3

        # Finish the forward pass.
        output = head[n_units]
        for k in range(n_units):
            hidden[k] = one / (one + np.exp(-hidden[k] - bias[k]))
            output += head[k] * hidden[k]

        # Take the backward pass, which updates all but the first layer's weights at once.
        output_step = float32(2) * lr * (y[current] - output)
        for k in range(n_units):
            pending[k] = output_step * head[k] * hidden[k] * (one - hidden[k])
            bias[k] += pending[k]
            head[k] += output_step * hidden[k]
        head[n_units] += output_step
        previous = current

    for k in range(n_units):
        for d in range(dim):
            w[k, d] += pending[k] * x[previous, d]
    return w[:n_units]
