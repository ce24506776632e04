"""Moment matching, held to Gaussian targets whose moments and normalising constants are known."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from bbstan.numerics import moment_matching
from bbstan.numerics.moment_matching import MOMENT_MATCHING, match_moments

DRAW_COUNT = 4000


def match_standard_normal(compute_log_target, dims, seed):
    points = np.random.default_rng(seed).standard_normal((DRAW_COUNT, dims))
    return points, match_moments(
        points, multivariate_normal(np.zeros(dims)).logpdf(points), compute_log_target
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("mean", "covariance"),
    [
        ([4.0, -3.0, 0.0], np.eye(3)),
        ([1.0, 0.0, 0.0], np.diag([9.0, 1.0, 0.5])),
        ([2.0, 2.0, 2.0], np.eye(3) + 3),
    ],
    ids=["shifted", "scaled", "correlated"],
)
def test_matched_sample_has_target_mean_and_normalizing_constant(mean, covariance, seed):
    target = multivariate_normal(mean, covariance)
    sample = match_standard_normal(lambda points: target.logpdf(points) + 7, 3, seed)[1]
    assert sample.is_reliable(0.7)
    tolerance = 5 / np.sqrt(sample.efficiency * DRAW_COUNT)
    assert (np.abs(sample.weights @ sample.points - mean) < tolerance * np.sqrt(np.diag(covariance))).all()
    assert logsumexp(sample.log_ratios) - np.log(DRAW_COUNT) == pytest.approx(7, abs=tolerance)


def test_reliable_sample_is_not_moved():
    points, sample = match_standard_normal(multivariate_normal([0.1, 0.0]).logpdf, 2, 0)
    assert sample.points is points


def test_distant_target_is_unreliable_after_bounded_evaluations():
    calls = []

    def compute_log_target(points):
        calls.append(len(points))
        return multivariate_normal(np.full(50, 30.0)).logpdf(points)

    assert not match_standard_normal(compute_log_target, 50, 0)[1].is_reliable(0.7)
    assert sum(calls) <= (MOMENT_MATCHING.max_evaluations + 2) * DRAW_COUNT


def test_target_with_no_finite_density_is_unreliable():
    sample = match_standard_normal(lambda points: np.full(len(points), np.nan), 2, 0)[1]
    assert not sample.is_reliable(0.7)


@pytest.mark.parametrize("seed", range(8))
def test_overfitted_map_does_not_hide_a_much_wider_target(seed):
    scales = np.append(30.0, np.ones(99))
    sample = match_standard_normal(lambda points: -np.square(points / scales).sum(axis=1) / 2, 100, seed)[1]
    assert not sample.is_reliable(0.5)


def test_failure_of_one_half_lowers_the_efficiency(monkeypatch):
    fit_maps, skipped = moment_matching._fit_maps, [[]]
    monkeypatch.setattr(
        moment_matching, "_fit_maps", lambda *arguments: skipped.pop() if skipped else fit_maps(*arguments)
    )
    assert not match_standard_normal(multivariate_normal([5.0, 0.0]).logpdf, 2, 0)[1].is_reliable(0.7)
