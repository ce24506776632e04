"""The streaming estimator against plain PSIS, and bridge sampling against Gaussian normalising constants."""

import numpy as np
import pytest
from scipy.special import logsumexp

from bbstan.numerics.predictive_density import (
    compute_monte_carlo_error,
    estimate_by_bridge,
    estimate_leave_one_out,
)
from bbstan.numerics.psis import smooth_importance_ratios


@pytest.mark.parametrize(("draw_count", "batch_size"), [(100, 1), (1003, 7), (4000, 10**6)])
def test_one_pass_equals_smoothing_each_column(draw_count, batch_size):
    rng = np.random.default_rng(draw_count)
    points, outcomes = rng.normal(size=(draw_count, 1)), rng.normal(0, 3, 70)
    scales = rng.uniform(0.3, 5, 70)

    def compute_log_likelihoods(rows):
        assert len(rows) <= batch_size
        return -1000 - np.square((outcomes - rows) / scales) / 2

    estimates = estimate_leave_one_out(compute_log_likelihoods, points, batch_size)
    values = np.vstack([compute_log_likelihoods(point[None]) for point in points])
    weights, shapes = zip(*(smooth_importance_ratios(-column) for column in values.T), strict=True)
    np.testing.assert_allclose(estimates.log_densities, logsumexp(np.transpose(weights) + values, axis=0))
    np.testing.assert_allclose(estimates.pareto_k, shapes, atol=1e-8)
    np.testing.assert_allclose(
        estimates.in_sample_log_densities, logsumexp(values, axis=0) - np.log(draw_count)
    )
    np.testing.assert_allclose(estimates.log_likelihood_variances, values.var(axis=0))
    third_moments = ((values.mean(axis=0) - values) ** 3).mean(axis=0)
    np.testing.assert_allclose(estimates.log_ratio_third_moments, third_moments, atol=1e-9)


def test_unit_with_a_zero_likelihood_gets_nan():
    points = np.random.default_rng(0).normal(size=(200, 1))
    estimates = estimate_leave_one_out(lambda rows: np.where(rows > [1, 9], -np.inf, rows), points, 50)
    assert np.isnan(estimates.log_densities).tolist() == [True, False]


def test_monte_carlo_error_matches_the_spread_over_autocorrelated_runs():
    rng, totals, errors = np.random.default_rng(0), [], []
    for _ in range(100):
        points = np.repeat(rng.normal(size=(200, 1)), 5, axis=0)
        estimates = estimate_leave_one_out(lambda rows: rows * [0.3, 0.2, -0.1], points, 100)
        totals.append(estimates.log_densities.sum())
        errors.append(compute_monte_carlo_error(estimates.segment_errors.sum(axis=1)))
    assert np.mean(errors) == pytest.approx(np.std(totals), rel=0.25)


def test_bridge_estimates_the_ratio_of_normalizing_constants_with_its_error():
    rng, estimates, errors = np.random.default_rng(0), [], []
    for _ in range(100):
        lower, upper = rng.normal(0, 3, 500), rng.normal(2, 1, 1000)
        estimate, overlap = estimate_by_bridge(*(x**2 / 18 - (x - 2) ** 2 / 2 for x in (lower, upper)))
        assert 0.4 < overlap < 0.7
        estimates.append(estimate.log_density)
        errors.append(compute_monte_carlo_error(estimate.segment_errors))
    assert np.mean(estimates) == pytest.approx(-np.log(3), abs=0.4 * np.std(estimates))
    assert np.mean(errors) == pytest.approx(np.std(estimates), rel=0.25)


def test_bridge_reports_no_overlap_of_distant_distributions():
    lower, upper = np.random.default_rng(0).normal([[0], [50]], 1, (2, 500))
    assert estimate_by_bridge(50 * lower, 50 * upper)[1] < 1e-6
