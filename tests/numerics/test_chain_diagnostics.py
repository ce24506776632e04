import numpy as np
import pytest
import stanli
from arviz_stats.base import array_stats
from scipy.signal import lfilter
from scipy.stats import norm, rankdata

from bbstan.numerics.chain_diagnostics import compute_chain_diagnostics
from bbstan.numerics.ranks import normalize_ranks


def simulate_chains(shape, autocorrelation=0.0, seed=1):
    return lfilter([1], [1, -autocorrelation], np.random.default_rng(seed).normal(size=shape), axis=1)


@pytest.mark.parametrize("autocorrelation", [-0.6, 0, 0.8, 1])
@pytest.mark.parametrize(
    "transform", [np.asarray, np.exp, lambda draws: draws.round(1), lambda draws: 1e4 + draws]
)
@pytest.mark.parametrize("shape", [(4, 1000, 7), (3, 101, 5), (1, 500, 1), (4, 13, 3)])
def test_diagnostics_equal_stans(shape, transform, autocorrelation):
    draws = transform(simulate_chains(shape, autocorrelation))
    names = [f"x{index}" for index in range(shape[2])]
    expected = stanli.Fit(names, draws, None, max_depth=0, seed=0).summary()
    actual = compute_chain_diagnostics(draws)
    np.testing.assert_allclose(actual["mcse"], expected.mcse_mean, rtol=1e-6)
    for name in ("ess_bulk", "ess_tail", "r_hat"):
        np.testing.assert_allclose(actual[name], getattr(expected, name), rtol=1e-6)


@pytest.mark.parametrize("scales, shifts", [([1, 1, 1, 1], [0, 0, 0, 6]), ([1, 1, 1, 0.1], [0, 0, 0, 0])])
def test_chains_that_disagree_match_arviz(scales, shifts):
    draws = simulate_chains((4, 500, 3), 0.5) * np.reshape(scales, (4, 1, 1)) + np.reshape(shifts, (4, 1, 1))
    actual, series = compute_chain_diagnostics(draws), np.moveaxis(draws, -1, 0)
    assert (actual["r_hat"] > 1.1).all()
    np.testing.assert_allclose(actual["r_hat"], array_stats.rhat(series), rtol=1e-3)
    np.testing.assert_allclose(actual["ess_bulk"], array_stats.ess(series), rtol=0.02)


def test_unusable_columns_get_nan_and_leave_the_others_unchanged():
    draws = simulate_chains((4, 100, 4))
    expected = compute_chain_diagnostics(draws[..., 3:])
    draws[0, 0, 0], draws[1, :, 1], draws[2, 5, 2] = np.nan, 1, np.inf
    for name, values in compute_chain_diagnostics(draws).items():
        np.testing.assert_allclose(values, [np.nan] * 3 + list(expected[name]))
    assert np.isnan(compute_chain_diagnostics(draws[:, :7])["r_hat"]).all()


@pytest.mark.parametrize("seed", range(5))
def test_tied_values_share_the_score_of_their_mean_rank(seed):
    values = np.random.default_rng(seed).poisson(2 + 10 * seed, 50).astype(float)
    expected = norm.ppf((rankdata(values) - 3 / 8) / (50 + 1 / 4))
    np.testing.assert_allclose(normalize_ranks(values, values.argsort()), expected, atol=1e-12)
