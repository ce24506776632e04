import numpy as np
import pytest
from scipy import stats

from bbstan.inference.comparison.distances import Sample, compute_parameter_distances


@pytest.mark.parametrize("seed", range(5))
def test_distances_match_scipy(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.gamma(3, size=(count, 3)).cumsum(axis=1) for count in (300, 2000))
    first[:, 0], second[:, 0] = np.maximum(first[:, 0], 3), second[:, 0].round()  # Ties within and between.
    sample, reference = (Sample("abc", values, len(values)) for values in (first, second))
    table = compute_parameter_distances(sample, reference)
    np.testing.assert_allclose(table["cdf_gap"], stats.ks_2samp(first, second, method="asymp").statistic)
    np.testing.assert_allclose(table["sd_ratio"], first.std(axis=0) / second.std(axis=0))
    shifts = (first.mean(axis=0) - second.mean(axis=0)) / second.std(axis=0)
    np.testing.assert_allclose(table["mean_shift"], shifts)
    assert sample.rank_correlations[1, 2] == pytest.approx(
        stats.spearmanr(first[:, 1], first[:, 2]).statistic
    )
