"""Gaussian averages of erf, ReLU and linear units. Fields λ have covariance C, which may be singular.

    I2(a, b) = ⟨g_a g_b⟩      I3(i, a, b) = ⟨g'_i λ_a g_b⟩      I4(i, k, a, b) = ⟨g'_i g'_k g_a g_b⟩

erf means erf(z/√2), and ReLU has slope 0 at 0. A name such as `ab` stands for the entry C_ab.
"""

import math

import numpy as np
from numba.extending import register_jitable

from pentimento.common.kernels import kernel

ACTIVATIONS = ("erf", "relu", "linear")
# Compiled code takes an activation as its index.
ERF = ACTIVATIONS.index("erf")
RELU = ACTIVATIONS.index("relu")
LINEAR = ACTIVATIONS.index("linear")

# Gauss-Legendre nodes in u, for an integral over t = 1 − u⁴ that may be nearly singular at t = 1.
_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(32)
_T_NODES = 1 - ((_LEGENDRE_NODES + 1) / 2) ** 4
_T_WEIGHTS = 2 * _LEGENDRE_WEIGHTS * ((_LEGENDRE_NODES + 1) / 2) ** 3
_CORRELATION_SHRINKAGE = 1 - 1e-12  # So that fields which coincide have a well-defined order.


@register_jitable(error_model="numpy")
def _safe_arcsin(numerator: float, squared_denominator: float) -> float:
    """Compute the arcsine of a correlation that rounding may have put beyond ±1. It is 0 for a constant field."""
    if squared_denominator <= 0:
        return 0.0
    return math.asin(max(-1.0, min(1.0, numerator / math.sqrt(squared_denominator))))


@kernel()
def i2(activation: int, aa: float, bb: float, ab: float) -> float:
    """Compute ⟨g_a g_b⟩, from the two variances and the covariance."""
    if activation == ERF:
        return 2 / math.pi * _safe_arcsin(ab, (1 + aa) * (1 + bb))
    if activation == RELU:
        root_determinant = math.sqrt(max(aa * bb - ab * ab, 0.0))
        return (root_determinant + ab * (math.pi / 2 + _safe_arcsin(ab, aa * bb))) / (2 * math.pi)
    return ab


@kernel()
def stein(activation: int, ii: float, bb: float, ib: float) -> tuple[float, float]:
    """Compute ⟨g''_i g_b⟩ and ⟨g'_i g'_b⟩. By Stein's lemma, I3(i, a, b) = C_ia·first + C_ab·second."""
    if activation == ERF:
        slopes = 2 / math.pi / math.sqrt((1 + ii) * (1 + bb) - ib * ib)
        return -slopes * ib / (1 + ii), slopes
    if activation == RELU:
        if ii <= 0 or bb <= 0:
            return 0.0, 0.0
        curvature = math.sqrt(max(ii * bb - ib * ib, 0.0)) / (2 * math.pi * ii)
        slopes = 0.25 + _safe_arcsin(ib, ii * bb) / (2 * math.pi)
        return curvature, slopes
    return 0.0, 1.0


@register_jitable(error_model="numpy")
def _compute_conditional_covariance(
    C: np.ndarray, k: int, ii: float, kk: float, ik: float, ia: float, ib: float, a: int, b: int
) -> float:
    """Compute the covariance of fields a and b given fields i and k, times the determinant of those two."""
    return (ii * kk - ik * ik) * C[a, b] - ia * (kk * ib - ik * C[k, b]) - C[k, a] * (ii * C[k, b] - ik * ib)


@register_jitable(error_model="numpy")
def _compute_partial_angle(C: np.ndarray, i: int, k: int, a: int, b: int, t: float, ridge: float) -> float:
    """Compute the arcsine of a and b's correlation given i and k, with C_i· scaled by t and `ridge` on the diagonal."""
    ii = C[i, i] + ridge
    kk = C[k, k] + ridge
    ik = t * C[i, k]
    ia = t * C[i, a]
    ib = t * C[i, b]
    scaled_ridge = ridge * (ii * kk - ik * ik)
    aa = _compute_conditional_covariance(C, k, ii, kk, ik, ia, ia, a, a) + scaled_ridge
    bb = _compute_conditional_covariance(C, k, ii, kk, ik, ib, ib, b, b) + scaled_ridge
    ab = _compute_conditional_covariance(C, k, ii, kk, ik, ia, ib, a, b)
    return _safe_arcsin(ab, aa * bb)


@register_jitable(forceinline=True, error_model="numpy")
def _correlate_distinct_fields(C: np.ndarray, i: int, k: int, a: int, b: int) -> tuple[np.ndarray, int, int]:
    """Return the correlation matrix of the distinct fields among i, k, a and b, and the rows of a and b in it."""
    fields = np.empty(4, np.int64)
    n_fields = 0
    previous_row = 0
    row = 0
    for field in (i, k, a, b):
        previous_row = row
        row = 0
        while row < n_fields and fields[row] != field:
            row += 1
        fields[row] = field
        n_fields = max(n_fields, row + 1)

    R = np.empty((n_fields, n_fields))
    for j in range(n_fields):
        for m in range(n_fields):
            scale = math.sqrt(C[fields[j], fields[j]] * C[fields[m], fields[m]])
            correlation = max(-1.0, min(1.0, C[fields[j], fields[m]] / scale))
            R[j, m] = 1.0 if j == m else _CORRELATION_SHRINKAGE * correlation
    return R, previous_row, row


@register_jitable(forceinline=True)
def _get_other_pair(j: int, m: int) -> tuple[int, int]:
    """Return, in order, the two of 0, 1, 2 and 3 that are not j or m."""
    first = 0
    while first in (j, m):
        first += 1
    return first, 6 - j - m - first


@register_jitable(error_model="numpy")
def _relu_i4(C: np.ndarray, i: int, k: int, a: int, b: int) -> float:
    """Compute ⟨λ_a λ_b; all fields positive⟩. Stein's lemma, twice, leaves C_ab P(orthant) and a term for each pair.

    With up to three distinct fields that is closed. With four, P(orthant) is Plackett's integral along the
    path that scales the first field's correlations by t from 0 to 1.
    """
    for field in (i, k, a, b):
        if C[field, field] <= 0:
            return 0.0
    R, p, q = _correlate_distinct_fields(C, i, k, a, b)
    n_fields = len(R)

    orthant = 0.5**n_fields
    pair_terms = 0.0
    for j in range(n_fields):
        for m in range(j + 1, n_fields):
            rho = R[j, m]
            others_positive = 0.5 ** (n_fields - 2)  # The chance that the other fields are, where these two are 0.
            orthant += others_positive * math.asin(rho) / (2 * math.pi)
            if n_fields == 4:
                r, s = _get_other_pair(j, m)
                others_positive += _compute_partial_angle(R, j, m, r, s, 1.0, 0.0) / (2 * math.pi)
                if j == 0:
                    for node in range(len(_T_NODES)):
                        t = _T_NODES[node]
                        density = rho / math.sqrt(1 - (t * rho) ** 2) / (2 * math.pi) ** 2
                        orthant += _T_WEIGHTS[node] * density * _compute_partial_angle(R, j, m, r, s, t, 0.0)
            coefficient = R[p, j] * (R[q, m] - rho * R[q, j]) + R[p, m] * (R[q, j] - rho * R[q, m])
            pair_terms += others_positive * coefficient / (2 * math.pi * math.sqrt((1 - rho) * (1 + rho)))
    return math.sqrt(C[a, a] * C[b, b]) * (R[p, q] * orthant + pair_terms)


@kernel()
def i4(activation: int, C: np.ndarray, i: int, k: int, a: int, b: int) -> float:
    """Compute ⟨g'_i g'_k g_a g_b⟩, for indices into C."""
    if activation == ERF:
        determinant = (1 + C[i, i]) * (1 + C[k, k]) - C[i, k] ** 2
        return 4 / math.pi**2 / math.sqrt(determinant) * _compute_partial_angle(C, i, k, a, b, 1.0, 1.0)
    if activation == RELU:
        return _relu_i4(C, i, k, a, b)
    return C[a, b]


@kernel()
def compute_gradient_moments(activation: int, C: np.ndarray, c: np.ndarray, n_units: int, noise: float) -> np.ndarray:
    """Compute ⟨g'_i g'_k Δ²⟩ (n_units, n_units), for Δ = Σ_a c_a g_a plus label noise of standard deviation `noise`."""
    moments = np.zeros((n_units, n_units))
    mean_square_error = 0.0
    for a in range(len(c)):
        for b in range(a + 1):
            weight = c[a] * c[b] * (1 if a == b else 2)
            mean_square_error += weight * i2(activation, C[a, a], C[b, b], C[a, b])
            for i in range(n_units):
                for k in range(i + 1):
                    moments[i, k] += weight * i4(activation, C, i, k, a, b)
    for i in range(n_units):
        for k in range(i + 1):
            # The sum cancels as the error vanishes. Since 0 ≤ g' ≤ 1, the truth lies between 0 and ⟨Δ²⟩.
            without_noise = max(0.0, min(moments[i, k], mean_square_error))
            moments[i, k] = without_noise + noise**2 * stein(activation, C[i, i], C[k, k], C[i, k])[1]
            moments[k, i] = moments[i, k]
    return moments


@kernel()
def compute_output_moments(activations: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Compute ⟨g_a g_b⟩ (n, units, units) for a stack of Gram matrices, where unit a has `activations[a]`.

    Two different activations meet only through their linear parts, C_ab ⟨g'_a⟩⟨g'_b⟩: ReLU's even part is
    orthogonal to any odd function, and its odd part is linear.
    """
    moments = np.empty(grams.shape)
    for t in range(len(grams)):
        for a in range(len(activations)):
            for b in range(a + 1):
                aa = grams[t, a, a]
                bb = grams[t, b, b]
                ab = grams[t, a, b]
                if activations[a] == activations[b]:
                    moment = i2(activations[a], aa, bb, ab)
                else:
                    moment = ab * _compute_mean_slope(activations[a], aa) * _compute_mean_slope(activations[b], bb)
                moments[t, a, b] = moment
                moments[t, b, a] = moment
    return moments


@register_jitable(error_model="numpy")
def _compute_mean_slope(activation: int, variance: float) -> float:
    if activation == ERF:
        return math.sqrt(2 / math.pi / (1 + variance))
    if activation == RELU:
        return 0.5
    return 1.0
