"""Each Gaussian average against Monte Carlo, and the building blocks of the kernels against SciPy."""

from itertools import product

import numpy as np
import pytest
from numba import njit
from scipy import special, stats

from pentimento.theory.engines.scalar_random import draw_chi_square, draw_normal
from pentimento.theory.engines.simd import view_as_vectors
from pentimento.theory.engines.simd_activations import activate
from pentimento.theory.integrals import (
    ERF,
    LINEAR,
    RELU,
    compute_gradient_moments,
    compute_output_moments,
    i2,
    i4,
    stein,
)

UNITS = {
    ERF: (lambda z: special.erf(z / 2**0.5), lambda z: 2 * stats.norm.pdf(z)),
    RELU: (lambda z: z.clip(0), lambda z: 1.0 * (z > 0)),
    LINEAR: (lambda z: z, np.ones_like),
}
GENERIC = np.random.default_rng(0).normal(0.3, 0.6, (4, 4))
FACTORS = {
    "generic": GENERIC,
    "rank 3": GENERIC[:, :3],
    "rank 2": GENERIC[:, :2],
    "rank 1": np.array([[1.0], [0.5], [2.0], [1.5]]),
    "two equal": GENERIC[[0, 1, 2, 0]],
    "three parallel": GENERIC[[0, 0, 2, 0]] * [[1], [2], [1], [0.3]],
    "opposite": GENERIC[[0, 1, 1, 3]] * [[1], [1], [-1], [1]],
    "nearly parallel": GENERIC[0] + 1e-5 * GENERIC,
    "one silent": GENERIC * [[1], [0], [1], [1]],
}
NORMALS = np.random.default_rng(1).standard_normal((4, 100_000))


def assert_is_mean(value, samples):
    assert abs(value - samples.mean()) <= 4.5 * samples.std() / len(samples) ** 0.5 + 1e-5


@pytest.mark.parametrize("kind", UNITS)
@pytest.mark.parametrize("case", FACTORS)
def test_integrals_against_monte_carlo(kind, case):
    factor = FACTORS[case]
    C, fields = factor @ factor.T, factor @ NORMALS[: factor.shape[1]]
    g, slope = (function(fields) for function in UNITS[kind])
    for i, b in product(range(4), repeat=2):
        assert_is_mean(i2(kind, C[i, i], C[b, b], C[i, b]), g[i] * g[b])
        curvature, slopes = stein(kind, C[i, i], C[b, b], C[i, b])
        assert_is_mean(slopes, slope[i] * slope[b])
        for a in range(4):
            assert_is_mean(C[i, a] * curvature + C[a, b] * slopes, slope[i] * fields[a] * g[b])
    for i, k, a, b in product(range(2), range(3), range(4), range(4)):
        assert_is_mean(i4(kind, C, i, k, a, b), slope[i] * slope[k] * g[a] * g[b])

    c = np.array([0.7, -1.2, 0.4, 1.0])
    delta = c @ g + 0.5 * np.random.default_rng(2).standard_normal(g.shape[1])
    for (i, k), value in np.ndenumerate(compute_gradient_moments(kind, C, c, 2, 0.5)):
        assert_is_mean(value, slope[i] * slope[k] * delta**2)


def test_relu_i4_in_a_plane_is_a_one_dimensional_integral():
    angles = np.array([0.0, 0.4, -0.3, 0.9])
    low, high = angles.max() - np.pi / 2, angles.min() + np.pi / 2
    total = angles[2] + angles[3]
    exact = (high - low) * np.cos(angles[2] - angles[3]) + (np.sin(2 * high - total) - np.sin(2 * low - total)) / 2
    assert i4(RELU, np.cos(angles[:, None] - angles), 0, 1, 2, 3) == pytest.approx(exact / (2 * np.pi), abs=3e-6)


def test_relu_i4_is_symmetric_though_its_quadrature_is_not():
    rng = np.random.default_rng(3)
    for spread in np.geomspace(1e-3, 3, 40):
        factor = rng.normal(size=4) + spread * rng.normal(size=(4, 4))
        C = factor @ factor.T
        assert i4(RELU, C, 0, 1, 2, 3) == pytest.approx(i4(RELU, C, 1, 0, 3, 2), rel=1e-6, abs=1e-7)


def test_units_of_different_kinds():
    kinds = np.array([ERF, RELU, LINEAR, RELU])
    g = [UNITS[kind][0](field) for kind, field in zip(kinds, GENERIC @ NORMALS, strict=True)]
    for (a, b), value in np.ndenumerate(compute_output_moments(kinds, (GENERIC @ GENERIC.T)[None])[0]):
        assert_is_mean(value, g[a] * g[b])


@njit
def activate_in_lanes(kind, table):
    rows = view_as_vectors(table, (0, 0))
    for row in range(len(rows)):
        rows[row, 0], rows[row, 1] = activate(kind, rows[row, 0])


@pytest.mark.parametrize("kind", UNITS)
def test_lane_activations_match_scipy(kind):
    z = np.r_[np.linspace(-12, 12, 4001), 0, 1e-9, -1e6].reshape(-1, 2)
    table = np.stack([z, z], axis=1)
    activate_in_lanes(kind, table)
    for column, function in enumerate(UNITS[kind]):
        np.testing.assert_allclose(table[:, column], function(z), rtol=0, atol=1e-14)


@njit
def draw(count, freedom):
    values, stream = np.empty(count), np.uint64(7)
    for index in range(count):
        values[index], stream = draw_normal(stream) if freedom < 0 else draw_chi_square(freedom, stream)
    return values


def test_normals_are_normal_into_the_tails_and_independent():
    values = draw(4_000_000, -1)
    edges = np.r_[-np.inf, np.linspace(-4.4, 4.4, 221), np.inf]
    expected = len(values) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 1e-3
    assert abs(np.corrcoef(values[1:] ** 2, values[:-1] ** 2)[0, 1]) < 4 / len(values) ** 0.5


@pytest.mark.parametrize("freedom", [1, 2, 3, 10, 996, 10**9])
def test_chi_square(freedom):
    assert stats.kstest(draw(100_000, freedom), stats.chi2(freedom).cdf).pvalue > 1e-3


def test_chi_square_of_nothing_is_zero():
    assert not draw(10, 0).any()
