"""The random numbers of `sgd`'s steps, for all SIMD lanes.

A step's row holds `size` normals, a χ² for the other dimensions, a normal for the label's noise, and two spare places.
Box and Muller's normals need no table and reject nothing, so every lane takes the same path. They have single
precision, as PyTorch's have, and reach 6.7 standard deviations.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from pentimento.theory.engines.activations import interpolated
from pentimento.theory.engines.lanes import (
    as_lanes,
    as_numbers,
    double,
    fma,
    halves,
    if_above,
    not_below,
    on_bits,
    sqrt,
)
from pentimento.theory.engines.sampling import FACTOR_1, FACTOR_2, GAMMA, SHIFT_1, SHIFT_2, accepted, chi_square

_ROOT_HALF, _ONE = (int(np.float32(number).view(np.int32)) for number in (math.sqrt(0.5), 1))
_LOG = interpolated(lambda s: 2 * np.arctanh(np.sqrt(s)) / np.sqrt(s), 0, (3 - 2 * math.sqrt(2)) ** 2, 5)
_SINE = interpolated(lambda s: np.sin(np.pi / 2 * np.sqrt(s)) / np.sqrt(s), 0, 1, 5)
_COSINE = interpolated(lambda s: np.cos(np.pi / 2 * np.sqrt(s)), 0, 1, 5)


def _mixed(builder: Any, words: Any, number: Any) -> Any:
    for shift, factor in ((SHIFT_1, FACTOR_1), (SHIFT_2, FACTOR_2)):
        words = builder.mul(builder.xor(words, builder.lshr(words, number(shift))), number(factor))
    return builder.xor(words, builder.lshr(words, number(31)))


def _power(builder: Any, words: Any, number: Any) -> Any:
    """Of a number m·2^e with m from √½ to √2, e."""
    return builder.ashr(builder.sub(words, number(_ROOT_HALF)), number(23))


_next = on_bits(lambda b, words, number: b.add(words, number(GAMMA)))
_bits = on_bits(_mixed)
_top_53 = on_bits(lambda b, words, number: as_numbers(b, b.lshr(words, number(11))))
# These take lanes of 32 bits.
_signed = on_bits(lambda b, words, number: as_numbers(b, words))
_top_31 = on_bits(lambda b, words, number: as_numbers(b, b.lshr(words, number(1))))
_sign = on_bits(lambda b, words, number: b.or_(b.shl(words, number(31)), number(_ONE)))  # ±1, by the lowest bit.
_exponent = on_bits(lambda b, words, number: as_numbers(b, _power(b, words, number)))
_mantissa = on_bits(lambda b, words, number: b.sub(words, b.shl(_power(b, words, number), number(23))))


@register_jitable(forceinline=True)
def _quartic(c: Any, x: Any) -> Any:
    return fma(fma(c[4], x * x, fma(c[3], x, c[2])), x * x, fma(c[1], x, c[0]))


@register_jitable(forceinline=True)
def _normal_pair(word: Any) -> tuple[Any, Any]:
    """Two normals from 64 bits. Single precision fills a register with twice as many."""
    upper, lower = halves(word)
    u = fma(_top_31(upper), 2.0**-31, 2.0**-32)
    ratio = (_mantissa(u) - 1.0) / (_mantissa(u) + 1.0)
    logarithm = fma(_exponent(u), math.log(2), ratio * _quartic(_LOG, ratio * ratio))
    radius, angle = sqrt(-2.0 * logarithm) * _sign(upper), _signed(lower) * 2.0**-31  # In quarter turns.
    return double(radius * _quartic(_COSINE, angle * angle)), double(radius * angle * _quartic(_SINE, angle * angle))


@register_jitable(forceinline=True, error_model="numpy")
def box_muller(draws: np.ndarray, steps: int, streams: np.ndarray, dim: int, noisy: bool, width: Any) -> None:
    """Fill draws[step, :, lane] in all lanes at once, from streams[0, lane].

    It takes several short passes over the steps, whose turns the processor can overlap. One long pass would wait.
    """
    size, out, state = draws.shape[1] - 4, as_lanes(draws, width), as_lanes(streams, width)
    normals, stream = size + 1 + noisy, state[0]
    for step in range(steps):
        for axis in range(0, normals, 2):
            stream = _next(stream)
            out[step, axis] = _bits(stream)
        stream = _next(stream)
        out[step, size + 3] = _bits(stream)
    state[0] = stream
    for axis in range(0, normals, 2):
        for step in range(steps):
            out[step, axis], out[step, axis + 1] = _normal_pair(out[step, axis])
    _chi_squares(draws, steps, dim - size, width)


@register_jitable(forceinline=True, error_model="numpy")
def _chi_squares(draws: np.ndarray, steps: int, freedom: int, width: Any) -> None:
    """Turn a normal and the last place's bits into χ², by the gamma method. At large D it nearly always accepts."""
    size, out = draws.shape[1] - 4, as_lanes(draws, width)
    shape = max(freedom, 2) / 2 - 1 / 3
    scale = 1 / math.sqrt(9 * shape)
    for step in range(steps):
        x, u = out[step, size], fma(_top_53(out[step, size + 3]), 2.0**-53, 2.0**-53)
        y = x * scale
        out[step, size] = 2 * shape * (1.0 + y) * (1.0 + y) * (1.0 + y) if freedom > 1 else float(freedom) * x * x
        doubtful = not_below(u, if_above(y, -0.5, 1.0 - 1.5 * shape * (y * y) * (y * y), 0.0))
        if doubtful != 0 and freedom > 1:
            out[step, size + 2] = y
            for lane in range(len(width)):
                # These bits also seed the further tries of a lane that is turned down.
                word = draws[step, size + 3].view(np.uint64)[lane]
                if not accepted(draws[step, size + 2, lane], (np.int64(word >> np.uint64(11)) + 1) * 2.0**-53, shape):
                    draws[step, size, lane] = chi_square(freedom, word)[0]
