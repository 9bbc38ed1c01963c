"""The random numbers of the `sgd` engine's steps, for all SIMD lanes.

A step's row holds one normal for each direction of the frame, a χ² for the other dimensions, a normal for the label's
noise, and two places for working. Box and Muller's normals need no table and reject nothing, so every lane takes the
same path. They have single precision, as PyTorch's have, and reach 6.7 standard deviations.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from pentimento.theory.engines.scalar_random import (
    GOLDEN_GAMMA,
    MIX_FACTOR_1,
    MIX_FACTOR_2,
    MIX_SHIFT_1,
    MIX_SHIFT_2,
    MIX_SHIFT_3,
    draw_chi_square,
    passes_gamma_test,
    to_uniform,
)
from pentimento.theory.engines.simd import (
    emit_int_to_float,
    fma,
    integer_operation,
    mask_greater_equal,
    split_halves,
    sqrt,
    to_float64,
    view_as_vectors,
    where_greater,
)
from pentimento.theory.engines.simd_activations import fit_polynomial

EXTRA_COLUMNS = 4
"""How many places a step's row has after the normals of the frame."""

# Bit patterns and layout of single-precision floats.
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_ONE_BITS = int(np.float32(1).view(np.int32))
_MANTISSA_BITS = 23

# Each is a polynomial in s = x²: for log((1 + x)/(1 − x))/x, for sin(πx/2)/x, and for cos(πx/2).
_LOG_COEFFICIENTS = fit_polynomial(lambda s: 2 * np.arctanh(np.sqrt(s)) / np.sqrt(s), 0, (3 - 2 * math.sqrt(2)) ** 2, 5)
_SINE_COEFFICIENTS = fit_polynomial(lambda s: np.sin(np.pi / 2 * np.sqrt(s)) / np.sqrt(s), 0, 1, 5)
_COSINE_COEFFICIENTS = fit_polynomial(lambda s: np.cos(np.pi / 2 * np.sqrt(s)), 0, 1, 5)


@integer_operation
def _advance_state(builder: Any, words: Any, constant: Any) -> Any:
    """Take SplitMix64's step."""
    return builder.add(words, constant(GOLDEN_GAMMA))


@integer_operation
def _mix_bits(builder: Any, words: Any, constant: Any) -> Any:
    """Turn SplitMix64's state into its output."""
    for shift, factor in ((MIX_SHIFT_1, MIX_FACTOR_1), (MIX_SHIFT_2, MIX_FACTOR_2)):
        words = builder.xor(words, builder.lshr(words, constant(shift)))
        words = builder.mul(words, constant(factor))
    return builder.xor(words, builder.lshr(words, constant(MIX_SHIFT_3)))


@integer_operation
def _top_53_bits_to_float(builder: Any, words: Any, constant: Any) -> Any:
    return emit_int_to_float(builder, builder.lshr(words, constant(11)))


# The operations from here on take lanes of 32 bits.


@integer_operation
def _signed_to_float(builder: Any, words: Any, constant: Any) -> Any:
    return emit_int_to_float(builder, words)


@integer_operation
def _top_31_bits_to_float(builder: Any, words: Any, constant: Any) -> Any:
    return emit_int_to_float(builder, builder.lshr(words, constant(1)))


@integer_operation
def _lowest_bit_to_sign(builder: Any, words: Any, constant: Any) -> Any:
    """Give ±1, by the lowest bit."""
    return builder.or_(builder.shl(words, constant(31)), constant(_ONE_BITS))


def _emit_exponent(builder: Any, words: Any, constant: Any) -> Any:
    """Emit the integer e, for a float m·2^e with m from √½ to √2."""
    return builder.ashr(builder.sub(words, constant(_SQRT_HALF_BITS)), constant(_MANTISSA_BITS))


@integer_operation
def _get_exponent(builder: Any, words: Any, constant: Any) -> Any:
    return emit_int_to_float(builder, _emit_exponent(builder, words, constant))


@integer_operation
def _get_mantissa(builder: Any, words: Any, constant: Any) -> Any:
    exponent = _emit_exponent(builder, words, constant)
    return builder.sub(words, builder.shl(exponent, constant(_MANTISSA_BITS)))


@register_jitable(forceinline=True)
def _evaluate_quartic(c: Any, x: Any) -> Any:
    return fma(fma(c[4], x * x, fma(c[3], x, c[2])), x * x, fma(c[1], x, c[0]))


@register_jitable(forceinline=True)
def _box_muller(word: Any) -> tuple[Any, Any]:
    """Make two normals from 64 bits. Single precision fills a register with twice as many."""
    upper, lower = split_halves(word)
    uniform = fma(_top_31_bits_to_float(upper), 2.0**-31, 2.0**-32)
    mantissa = _get_mantissa(uniform)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    log_mantissa = ratio * _evaluate_quartic(_LOG_COEFFICIENTS, ratio * ratio)
    log_uniform = fma(_get_exponent(uniform), math.log(2), log_mantissa)

    # The angle covers half of the circle, and the sign of the radius gives the other half.
    radius = sqrt(-2.0 * log_uniform) * _lowest_bit_to_sign(upper)
    angle = _signed_to_float(lower) * 2.0**-31  # In quarter turns.
    first = radius * _evaluate_quartic(_COSINE_COEFFICIENTS, angle * angle)
    second = radius * angle * _evaluate_quartic(_SINE_COEFFICIENTS, angle * angle)
    return to_float64(first), to_float64(second)


@register_jitable(forceinline=True, error_model="numpy")
def fill_draws(draws: np.ndarray, n_steps: int, rng_states: np.ndarray, dim: int, noisy: bool, lanes: Any) -> None:
    """Fill draws[step, :, lane] in all lanes at once, and advance rng_states[0, lane].

    It takes several short passes over the steps, whose turns the processor can overlap. One long pass would wait.
    """
    frame_size = draws.shape[1] - EXTRA_COLUMNS
    n_normals = frame_size + 1 + noisy  # The χ² is made from a normal too.
    vectors = view_as_vectors(draws, lanes)
    states = view_as_vectors(rng_states, lanes)

    # First the random bits: one word for each pair of normals, and one in the last place for the χ²'s test.
    state = states[0]
    for step in range(n_steps):
        for column in range(0, n_normals, 2):
            state = _advance_state(state)
            vectors[step, column] = _mix_bits(state)
        state = _advance_state(state)
        vectors[step, frame_size + 3] = _mix_bits(state)
    states[0] = state

    for column in range(0, n_normals, 2):
        for step in range(n_steps):
            vectors[step, column], vectors[step, column + 1] = _box_muller(vectors[step, column])
    _fill_chi_squares(draws, n_steps, dim - frame_size, lanes)


@register_jitable(forceinline=True, error_model="numpy")
def _fill_chi_squares(draws: np.ndarray, n_steps: int, degrees: int, lanes: Any) -> None:
    """Turn a normal and the last place's bits into χ², by the gamma method. At large D it nearly always accepts."""
    chi_column = draws.shape[1] - EXTRA_COLUMNS
    proposal_column = chi_column + 2
    bits_column = chi_column + 3
    vectors = view_as_vectors(draws, lanes)
    shape = max(degrees, 2) / 2 - 1 / 3
    scale = 1 / math.sqrt(9 * shape)

    for step in range(n_steps):
        x = vectors[step, chi_column]
        uniform = fma(_top_53_bits_to_float(vectors[step, bits_column]), 2.0**-53, 2.0**-53)
        y = x * scale
        if degrees > 1:
            vectors[step, chi_column] = 2 * shape * (1.0 + y) * (1.0 + y) * (1.0 + y)
        else:
            vectors[step, chi_column] = float(degrees) * x * x

        # Only if the cheap bound leaves some lane in doubt are the lanes given the full test, one by one.
        acceptance_bound = where_greater(y, -0.5, 1.0 - 1.5 * shape * (y * y) * (y * y), 0.0)
        if mask_greater_equal(uniform, acceptance_bound) != 0 and degrees > 1:
            vectors[step, proposal_column] = y
            for lane in range(len(lanes)):
                # These bits also seed the further tries of a lane that is turned down.
                word = draws[step, bits_column].view(np.uint64)[lane]
                if not passes_gamma_test(draws[step, proposal_column, lane], to_uniform(word), shape):
                    draws[step, chi_column, lane] = draw_chi_square(degrees, word)[0]
