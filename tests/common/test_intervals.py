import numpy as np
import pytest
from scipy import stats

from pentimento.common.intervals import half_width, interval


@pytest.mark.parametrize("miss", [0.05, 0.01])
def test_intervals_are_scipys_and_skip_missing_values(miss):
    sample = np.random.default_rng(0).normal(size=(7, 3))
    sample[:2, 1], sample[1:, 2] = np.nan, np.nan
    expected = [
        np.ptp(stats.ttest_1samp(x, 0).confidence_interval(1 - miss)) / 2 for x in (sample[:, 0], sample[2:, 1])
    ]
    np.testing.assert_allclose(half_width(sample, miss), [*expected, np.nan])
    assert interval(sample[:, 0])[1:] == pytest.approx(stats.ttest_1samp(sample[:, 0], 0).confidence_interval())
