"""Gaussian averages of erf, ReLU and linear units. Fields λ have covariance C, which may be singular.

    I2(a, b) = ⟨g_a g_b⟩      I3(i, a, b) = ⟨g'_i λ_a g_b⟩      I4(i, k, a, b) = ⟨g'_i g'_k g_a g_b⟩

erf means erf(z/√2), and ReLU has slope 0 at 0.
"""

import math

import numpy as np
from numba.extending import register_jitable

from pentimento.common.kernels import kernel

ACTIVATIONS = ("erf", "relu", "linear")
ERF, RELU, LINEAR = range(3)

# Gauss-Legendre nodes in u, for an integral over t = 1 − u⁴ that may be nearly singular at t = 1.
_U, _U_WEIGHT = np.polynomial.legendre.leggauss(32)
_T, _T_WEIGHT = 1 - ((_U + 1) / 2) ** 4, 2 * _U_WEIGHT * ((_U + 1) / 2) ** 3
_UNTIE = 1 - 1e-12  # Shrinks correlations, so that fields which coincide have a well-defined order.


@register_jitable(error_model="numpy")
def _arcsin(numerator: float, squared_denominator: float) -> float:
    if squared_denominator <= 0:
        return 0.0
    return math.asin(max(-1.0, min(1.0, numerator / math.sqrt(squared_denominator))))


@kernel()
def i2(kind: int, aa: float, bb: float, ab: float) -> float:
    """⟨g_a g_b⟩, from the two variances and the covariance."""
    if kind == ERF:
        return 2 / math.pi * _arcsin(ab, (1 + aa) * (1 + bb))
    if kind == RELU:
        return (math.sqrt(max(aa * bb - ab * ab, 0.0)) + ab * (math.pi / 2 + _arcsin(ab, aa * bb))) / (2 * math.pi)
    return ab


@kernel()
def stein(kind: int, ii: float, bb: float, ib: float) -> tuple[float, float]:
    """⟨g''_i g_b⟩ and ⟨g'_i g'_b⟩. By Stein's lemma, I3(i, a, b) = C_ia·first + C_ab·second."""
    if kind == ERF:
        slopes = 2 / math.pi / math.sqrt((1 + ii) * (1 + bb) - ib * ib)
        return -slopes * ib / (1 + ii), slopes
    if kind == RELU:
        if ii <= 0 or bb <= 0:
            return 0.0, 0.0
        return math.sqrt(max(ii * bb - ib * ib, 0.0)) / (2 * math.pi * ii), 0.25 + _arcsin(ib, ii * bb) / (2 * math.pi)
    return 0.0, 1.0


@register_jitable(error_model="numpy")
def _given(
    C: np.ndarray, i: int, k: int, ii: float, kk: float, ik: float, ia: float, ib: float, a: int, b: int
) -> float:
    """The covariance of fields a and b given fields i and k, times the determinant of those two."""
    return (ii * kk - ik * ik) * C[a, b] - ia * (kk * ib - ik * C[k, b]) - C[k, a] * (ii * C[k, b] - ik * ib)


@register_jitable(error_model="numpy")
def _partial_angle(C: np.ndarray, i: int, k: int, a: int, b: int, t: float, ridge: float) -> float:
    """arcsin of a and b's correlation given i and k, with C_i· scaled by t and `ridge` on the diagonal."""
    ii, kk, ik, ia, ib = C[i, i] + ridge, C[k, k] + ridge, t * C[i, k], t * C[i, a], t * C[i, b]
    extra = ridge * (ii * kk - ik * ik)
    aa, bb = (_given(C, i, k, ii, kk, ik, ia, ia, a, a) + extra, _given(C, i, k, ii, kk, ik, ib, ib, b, b) + extra)
    return _arcsin(_given(C, i, k, ii, kk, ik, ia, ib, a, b), aa * bb)


@register_jitable(error_model="numpy")
def _relu_i4(C: np.ndarray, i: int, k: int, a: int, b: int) -> float:
    """⟨λ_a λ_b; all fields positive⟩. Stein's lemma, twice, leaves C_ab P(orthant) and a term for each pair.

    With up to three distinct fields that is closed. With four, P(orthant) is Plackett's integral along the
    path that scales the first field's correlations by t from 0 to 1.
    """
    fields, n, p, q = np.empty(4, np.int64), 0, 0, 0
    for field in (i, k, a, b):
        if C[field, field] <= 0:
            return 0.0
        place = 0
        while place < n and fields[place] != field:
            place += 1
        fields[place], n, p, q = (field, max(n, place + 1), q, place)  # In the end p and q are a's and b's places.
    R = np.empty((n, n))
    for j in range(n):
        for m in range(n):
            scale = math.sqrt(C[fields[j], fields[j]] * C[fields[m], fields[m]])
            R[j, m] = 1.0 if j == m else _UNTIE * max(-1.0, min(1.0, C[fields[j], fields[m]] / scale))

    orthant, pairs = 0.5**n, 0.0
    for j in range(n):
        for m in range(j + 1, n):
            rho, others = R[j, m], 0.5 ** (n - 2)
            orthant += others * math.asin(rho) / (2 * math.pi)
            if n == 4:
                r = 0 if j > 0 else 1 if m > 1 else 2
                s = 6 - j - m - r
                others += _partial_angle(R, j, m, r, s, 1.0, 0.0) / (2 * math.pi)
                for node in range(len(_T) if j == 0 else 0):
                    density = rho / math.sqrt(1 - (_T[node] * rho) ** 2) / (2 * math.pi) ** 2
                    orthant += _T_WEIGHT[node] * density * _partial_angle(R, j, m, r, s, _T[node], 0.0)
            lever = R[p, j] * (R[q, m] - rho * R[q, j]) + R[p, m] * (R[q, j] - rho * R[q, m])
            pairs += others * lever / (2 * math.pi * math.sqrt((1 - rho) * (1 + rho)))
    return math.sqrt(C[a, a] * C[b, b]) * (R[p, q] * orthant + pairs)


@kernel()
def i4(kind: int, C: np.ndarray, i: int, k: int, a: int, b: int) -> float:
    """⟨g'_i g'_k g_a g_b⟩, for indices into C."""
    if kind == ERF:
        determinant = (1 + C[i, i]) * (1 + C[k, k]) - C[i, k] ** 2
        return 4 / math.pi**2 / math.sqrt(determinant) * _partial_angle(C, i, k, a, b, 1.0, 1.0)
    return _relu_i4(C, i, k, a, b) if kind == RELU else C[a, b]


@kernel()
def gradient_moments(kind: int, C: np.ndarray, c: np.ndarray, units: int, noise: float) -> np.ndarray:
    """⟨g'_i g'_k Δ²⟩ (units, units), for Δ = Σ_a c_a g_a plus label noise of standard deviation `noise`."""
    moments, square = np.zeros((units, units)), 0.0
    for a in range(len(c)):
        for b in range(a + 1):
            weight = c[a] * c[b] * (1 if a == b else 2)
            square += weight * i2(kind, C[a, a], C[b, b], C[a, b])
            for i in range(units):
                for k in range(i + 1):
                    moments[i, k] += weight * i4(kind, C, i, k, a, b)
    for i in range(units):
        for k in range(i + 1):
            # The sum cancels as the error vanishes. Since 0 ≤ g' ≤ 1, the truth lies between 0 and ⟨Δ²⟩.
            clean = max(0.0, min(moments[i, k], square))
            moments[i, k] = moments[k, i] = clean + noise**2 * stein(kind, C[i, i], C[k, k], C[i, k])[1]
    return moments


@kernel()
def output_moments(kinds: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """⟨g_a g_b⟩ (n, units, units) for a stack of Gram matrices, where unit a has activation `kinds[a]`.

    Two different activations meet only through their linear parts, C_ab ⟨g'_a⟩⟨g'_b⟩: ReLU's even part is
    orthogonal to any odd function, and its odd part is linear.
    """
    moments = np.empty(grams.shape)
    for t in range(len(grams)):
        for a in range(len(kinds)):
            for b in range(a + 1):
                aa, bb, ab = grams[t, a, a], grams[t, b, b], grams[t, a, b]
                mixed = ab * _mean_slope(kinds[a], aa) * _mean_slope(kinds[b], bb)
                moments[t, a, b] = moments[t, b, a] = i2(kinds[a], aa, bb, ab) if kinds[a] == kinds[b] else mixed
    return moments


@register_jitable(error_model="numpy")
def _mean_slope(kind: int, variance: float) -> float:
    return math.sqrt(2 / math.pi / (1 + variance)) if kind == ERF else 0.5 if kind == RELU else 1.0
