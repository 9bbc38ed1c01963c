"""A unit's output and slope on SIMD vectors, without branches or library calls, good to 2·10⁻¹⁵."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from pentimento.theory.engines.simd import fabs, fma, low_bits_as_exponent, where_greater
from pentimento.theory.integrals import ERF, RELU

_SATURATED = 9.0  # Beyond this field, erf is 1 and its slope is 0 to double precision.
_PIVOT = 3.5  # y = (z − 3.5)/(z + 3.5) maps fields to an interval on which erfcx is nearly polynomial.
_ROUNDER = 1.5 * 2**52 + 1023  # Adding it leaves round(x) + the exponent's bias in the lowest bits.


def fit_polynomial(function: Any, low: float, high: float, n_coefficients: int) -> tuple[float, ...]:
    """Return the coefficients, lowest power first, of the polynomial that meets `function` at Chebyshev points."""
    angles = np.pi * (np.arange(n_coefficients) + 0.5) / n_coefficients
    nodes = (low + high) / 2 + (high - low) / 2 * np.cos(angles)
    series = Chebyshev.fit(nodes, function(nodes), n_coefficients - 1, domain=(low, high))
    return tuple(series.convert(kind=Polynomial).coef)


_EXP2_COEFFICIENTS = fit_polynomial(np.exp2, -0.5, 0.5, 12)
_TAIL_COEFFICIENTS = fit_polynomial(lambda y: -erfcx(_PIVOT * (1 + y) / (1 - y) / math.sqrt(2)), -1, 0.3, 16)


@register_jitable(forceinline=True)
def _evaluate_cubic(c0: float, c1: float, c2: float, c3: float, x: Any) -> Any:
    return fma(fma(c3, x, c2), x * x, fma(c1, x, c0))


@register_jitable(forceinline=True)
def _evaluate_degree_7(c: Any, x: Any) -> Any:
    """Evaluate a polynomial by Estrin's scheme: three dependent operations where Horner's has seven."""
    x4 = (x * x) * (x * x)
    terms_0_to_3 = _evaluate_cubic(c[0], c[1], c[2], c[3], x)
    terms_4_to_7 = _evaluate_cubic(c[4], c[5], c[6], c[7], x)
    return fma(terms_4_to_7, x4, terms_0_to_3)


@register_jitable(forceinline=True)
def _evaluate_degree_11(c: Any, x: Any) -> Any:
    x4 = (x * x) * (x * x)
    terms_8_to_11 = _evaluate_cubic(c[8], c[9], c[10], c[11], x)
    return fma(terms_8_to_11, x4 * x4, _evaluate_degree_7(c, x))


@register_jitable(forceinline=True)
def _evaluate_degree_15(c: Any, x: Any) -> Any:
    x4 = (x * x) * (x * x)
    terms_8_to_11 = _evaluate_cubic(c[8], c[9], c[10], c[11], x)
    terms_12_to_15 = _evaluate_cubic(c[12], c[13], c[14], c[15], x)
    return fma(fma(terms_12_to_15, x4, terms_8_to_11), x4 * x4, _evaluate_degree_7(c, x))


@register_jitable(forceinline=True)
def activate(activation: int, z: Any) -> tuple[Any, Any]:
    """Compute g(z) and g'(z). For erf, g = ±(1 − e^(−z²/2) erfcx(|z|/√2)), which shares its exponential with g'."""
    if activation == ERF:
        magnitude = where_greater(fabs(z), _SATURATED, _SATURATED, fabs(z))
        # e^(−z²/2) as a power of two: a polynomial for the exponent's fraction, and bits for its whole part.
        exponent = magnitude * magnitude * (-0.5 / math.log(2))
        rounded = exponent + _ROUNDER
        fraction = exponent - (rounded - _ROUNDER)
        gaussian = _evaluate_degree_11(_EXP2_COEFFICIENTS, fraction) * low_bits_as_exponent(rounded)
        tail = _evaluate_degree_15(_TAIL_COEFFICIENTS, (magnitude - _PIVOT) / (magnitude + _PIVOT))
        sign = where_greater(z, 0.0, 1.0, where_greater(0.0, z, -1.0, 0.0))
        return sign * fma(gaussian, tail, 1.0), gaussian * math.sqrt(2 / math.pi)
    if activation == RELU:
        return where_greater(z, 0.0, z, 0.0), where_greater(z, 0.0, 1.0, 0.0)
    ones = where_greater(z, 0.0, 1.0, 1.0)  # Every branch must return vectors.
    return z, ones
