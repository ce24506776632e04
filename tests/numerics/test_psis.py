import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st

from bbstan.numerics.psis import compute_k_threshold, smooth_importance_ratios


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.2])
def test_k_estimates_the_pareto_shape(shape):
    log_ratios = shape * np.random.default_rng(0).exponential(size=100_000)
    log_weights, k = smooth_importance_ratios(log_ratios)
    assert k == pytest.approx(shape, abs=3 * (1 + shape) / np.sqrt(948))
    body = log_ratios < np.quantile(log_ratios, 0.98)
    assert np.ptp(log_weights[body] - log_ratios[body]) < 1e-9


def test_weights_recover_the_target_mean():
    x = 1.5 * np.random.default_rng(0).normal(size=20_000)
    weights = np.exp(smooth_importance_ratios(-((x - 1) ** 2) / 2 + (x / 1.5) ** 2 / 2)[0])
    assert weights @ x == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("count", [2, 24, 4000])
@pytest.mark.parametrize("rounding", [0, 1e-9])
def test_equal_ratios_give_zero_k(count, rounding):
    log_weights, k = smooth_importance_ratios(
        -1e4 + rounding * np.random.default_rng(0).standard_cauchy(count)
    )
    assert k == 0
    np.testing.assert_allclose(np.exp(log_weights), 1 / count, rtol=1e-3)


@pytest.mark.parametrize(
    "log_ratios",
    [[0.0], [0.0, 1.0, 2.0], [-np.inf] * 100, [0.0] * 3 + [-np.inf] * 997, [5000.0, *np.linspace(0, 1, 999)]],
)
def test_degenerate_ratios_give_high_k(log_ratios):
    assert smooth_importance_ratios(np.array(log_ratios))[1] > 0.7


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(st.floats(-2000, 2000) | st.sampled_from([-np.inf, np.nan, 0.0]), min_size=30, max_size=90))
def test_weights_are_normalized_and_never_nan(numbers):
    log_ratios = np.array([0.0, *numbers])
    log_weights, k = smooth_importance_ratios(log_ratios)
    assert not np.isnan(k)
    assert np.exp(log_weights).sum() == pytest.approx(1)
    assert np.isneginf(log_weights[~np.isfinite(log_ratios)]).all()


def test_k_threshold_increases_with_draw_count():
    assert [compute_k_threshold(count) for count in (1, 100, 4000)] == [0, 0.5, 0.7]


@pytest.mark.parametrize("count", [60, 1000, 4000])
@pytest.mark.parametrize("spread", [0.1, 1, 3])
def test_psis_matches_arviz(count, spread):
    log_ratios = spread * np.random.default_rng(count).normal(size=count)
    # psislw takes log likelihoods, which are minus the log ratios of leaving one out.
    log_weights, k = array_stats.psislw(log_ratios.max() - log_ratios)
    assert smooth_importance_ratios(log_ratios).pareto_k == pytest.approx(k)
    np.testing.assert_allclose(smooth_importance_ratios(log_ratios).log_weights, log_weights)


@pytest.mark.parametrize("count", [25, 29])
def test_minimum_draw_count_gives_finite_k(count):
    assert smooth_importance_ratios(np.random.default_rng(0).uniform(size=count)).pareto_k < 0.7
