"""Random numbers for compiled loops. The generator's state is one 64-bit integer, which each draw takes and returns.

The bits are SplitMix64. Normals come from Marsaglia and Tsang's ziggurat and χ² from their gamma method;
both are exact. NumPy's generators would be the larger part of a step's cost.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
"""SplitMix64's increment: 2⁶⁴ over the golden ratio."""
# The constants of SplitMix64's mixing function, in the order in which it uses them.
MIX_SHIFT_1 = 30
MIX_FACTOR_1 = 0xBF58476D1CE4E5B9
MIX_SHIFT_2 = 27
MIX_FACTOR_2 = 0x94D049BB133111EB
MIX_SHIFT_3 = 31

_N_LAYERS = 256
"""One byte of a random word picks a layer of the ziggurat."""
_TAIL_START = 3.6541528853610088
"""Where the tail begins if 256 layers of equal area are to cover the bell."""


def _compute_layer_widths() -> np.ndarray:
    tail_area = math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    layer_area = _TAIL_START * math.exp(-(_TAIL_START**2) / 2) + tail_area
    widths = [layer_area * math.exp(_TAIL_START**2 / 2), _TAIL_START]
    while len(widths) < _N_LAYERS:
        height = layer_area / widths[-1] + math.exp(-(widths[-1] ** 2) / 2)
        widths.append(math.sqrt(-2 * math.log(height)))
    return np.array([*widths, 0.0])


_LAYER_WIDTHS = _compute_layer_widths()
_LAYER_HEIGHTS = np.exp(-(_LAYER_WIDTHS**2) / 2)


@register_jitable(forceinline=True)
def draw_bits(state: Any) -> tuple[Any, Any]:
    """Draw 64 random bits."""
    state += np.uint64(GOLDEN_GAMMA)
    mixed = (state ^ (state >> np.uint64(MIX_SHIFT_1))) * np.uint64(MIX_FACTOR_1)
    mixed = (mixed ^ (mixed >> np.uint64(MIX_SHIFT_2))) * np.uint64(MIX_FACTOR_2)
    return mixed ^ (mixed >> np.uint64(MIX_SHIFT_3)), state


@register_jitable(forceinline=True)
def to_uniform(word: Any) -> float:
    """Turn the top 53 of 64 random bits into a number in (0, 1]."""
    return (np.int64(word >> np.uint64(11)) + 1) * 2.0**-53


@register_jitable(forceinline=True)
def _draw_uniform(state: Any) -> tuple[float, Any]:
    word, state = draw_bits(state)
    return to_uniform(word), state


@register_jitable(forceinline=True)
def _draw_ziggurat_point(state: Any) -> tuple[float, Any, Any]:
    """Draw a layer, and a signed position within its width."""
    word, state = draw_bits(state)
    layer = word & np.uint64(_N_LAYERS - 1)
    return (np.int64(word) >> 11) * 2.0**-52 * _LAYER_WIDTHS[layer], layer, state


@register_jitable(error_model="numpy")
def _finish_normal(x: float, layer: Any, state: Any) -> tuple[float, Any]:
    """Handle the one draw in seventy that falls in a layer's overhang or in the tail."""
    while abs(x) >= _LAYER_WIDTHS[layer + np.uint64(1)]:
        u, state = _draw_uniform(state)
        if layer == 0:
            v, state = _draw_uniform(state)
            excess = -math.log(u) / _TAIL_START
            if -2 * math.log(v) > excess**2:
                return math.copysign(_TAIL_START + excess, x), state
        elif u * _LAYER_HEIGHTS[layer] + (1 - u) * _LAYER_HEIGHTS[layer + np.uint64(1)] < math.exp(-x * x / 2):
            break
        else:
            x, layer, state = _draw_ziggurat_point(state)
    return x, state


@register_jitable(forceinline=True)
def draw_normal(state: Any) -> tuple[float, Any]:
    """Draw a standard normal."""
    x, layer, state = _draw_ziggurat_point(state)
    if abs(x) < _LAYER_WIDTHS[layer + np.uint64(1)]:
        return x, state
    return _finish_normal(x, layer, state)


@register_jitable(forceinline=True, error_model="numpy")
def draw_chi_square(degrees: int, state: Any) -> tuple[float, Any]:
    """Draw the sum of `degrees` squared normals, at a cost that does not depend on their number."""
    if degrees < 2:
        x, state = draw_normal(state)
        return degrees * x * x, state
    shape = degrees / 2 - 1 / 3
    while True:
        x, state = draw_normal(state)
        u, state = _draw_uniform(state)
        y = x * (1 / math.sqrt(9 * shape))
        if passes_gamma_test(y, u, shape):
            return 2 * shape * (1 + y) ** 3, state


@register_jitable(forceinline=True, error_model="numpy")
def passes_gamma_test(y: float, u: float, shape: float) -> bool:
    """Tell whether the gamma method accepts `y`, given a uniform `u`.

    The chance is exp(3·shape·(log(1+y) − y + y²/2 − y³/3)). For y > −½ that is at least 1 − 1.5·shape·y⁴, which is
    cheaper, and is tried first.
    """
    if y > -0.5 and u < 1 - 1.5 * shape * y**4:
        return True
    return y > -1 and math.log(u) < 3 * shape * (math.log1p(y) - y + y**2 / 2 - y**3 / 3)
