"""Estimates of log p(y | other data), for a unit y that a posterior was conditioned on.

It is the log of a ratio of normalising constants: the posterior's, over that of the posterior divided by the unit's
likelihood. Each estimate carries its linearised error in each of `SEGMENT_COUNT` consecutive segments of the draws.
Those errors add over units, so the method of batch means gives the Monte Carlo error of a total, with both the
autocorrelation of the draws and the correlation between units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.mixture import log_sum_exp
from bbstan.numerics.psis import compute_tail_size, smooth_tails

SEGMENT_COUNT = 20
_UNITS_PER_FIT = 64
"""The number of Pareto tails that are fitted at once. Each takes about 10,000 numbers."""


class Estimate(NamedTuple):
    log_density: float
    segment_errors: Floats


@dataclass(frozen=True)
class LeaveOneOutEstimates:
    """Each array's last axis runs over the units."""

    log_densities: Floats
    segment_errors: Floats
    pareto_k: Floats
    in_sample_log_densities: Floats
    """The log of the posterior mean of the unit's likelihood."""
    log_likelihood_variances: Floats
    log_ratio_third_moments: Floats
    """The third central moment of the log importance ratios."""
    largest_ratios: Floats
    """The largest importance ratio, over their mean."""


def compute_monte_carlo_error(segment_errors: Floats) -> Floats:
    """Return the standard error for errors whose first axis runs over the segments."""
    return np.asarray(segment_errors.std(axis=0, ddof=1) / np.sqrt(len(segment_errors)))


def estimate_from_ratios(log_ratios: Floats) -> Estimate:
    """Estimate from the importance ratios of the posterior without the unit to the posterior."""
    log_mean = _compute_log_mean(log_ratios)
    return Estimate(-log_mean, 1 - _average_segments(np.exp(log_ratios - log_mean)))


def estimate_by_bridge(lower_log_ratios: Floats, upper_log_ratios: Floats) -> tuple[Estimate, float]:
    """Estimate the log of one normalising constant over another by bridge sampling (Meng and Wong, 1996).

    The arguments are the log of the upper density over the lower one, at draws of the lower and of the upper.
    Also return the overlap of the two distributions, which is 1 if they are equal and 0 if they are disjoint.
    """
    from scipy.optimize import brentq

    def compute_log_shares(log_ratio: float) -> tuple[Floats, Floats]:
        return -np.logaddexp(0, log_ratio - lower_log_ratios), -np.logaddexp(0, upper_log_ratios - log_ratio)

    def compute_imbalance(log_ratio: float) -> float:
        lower, upper = map(_compute_log_mean, compute_log_shares(log_ratio))
        return lower - upper

    # The imbalance decreases, and its sign is known beyond the medians of both samples.
    low, high = sorted([np.median(lower_log_ratios), np.median(upper_log_ratios)])
    margin = 2 + 1e-9 * max(abs(low), abs(high))
    log_ratio = float(brentq(compute_imbalance, low - margin, high + margin, maxiter=2000))
    lower, upper = compute_log_shares(log_ratio)
    errors = estimate_from_ratios(upper).segment_errors - estimate_from_ratios(lower).segment_errors
    return Estimate(log_ratio, errors), 2 * float(np.exp(_compute_log_mean(lower)))


@np.errstate(all="ignore")
def estimate_leave_one_out(
    compute_log_likelihoods: Callable[[Floats], Floats], points: Floats, batch_size: int
) -> LeaveOneOutEstimates:
    """Estimate every unit's density by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017).

    It makes one pass over the draws, and keeps only running sums and each unit's largest ratios: about
    6 * sqrt(draws) numbers for each unit. A unit whose likelihood is not finite at some draw gets NaN.

    Parameters
    ----------
    compute_log_likelihoods : callable
        Maps at most `batch_size` rows of `points` to an array of shape (rows, units).
    """
    draw_count, reference = len(points), compute_log_likelihoods(points[:1])[0]
    largest = _LargestValues(compute_tail_size(draw_count) + 1, len(reference))
    segments = np.array_split(points, SEGMENT_COUNT)
    log_ratio_sums = np.full((SEGMENT_COUNT, len(reference)), -np.inf)
    log_likelihood_sums = np.full(len(reference), -np.inf)
    moments = np.zeros((3, len(reference)))
    batch_size = min(batch_size, largest.count)
    for index, segment in enumerate(segments):
        for batch in np.array_split(segment, -(-len(segment) // batch_size)):
            values = compute_log_likelihoods(batch)
            largest.add_rows(-values)
            log_ratio_sums[index] = np.logaddexp(log_ratio_sums[index], log_sum_exp(-values))
            log_likelihood_sums = np.logaddexp(log_likelihood_sums, log_sum_exp(values))
            powers = deviations = reference - values
            for moment in moments:
                moment += powers.sum(axis=0) / draw_count
                powers = powers * deviations

    log_totals = log_sum_exp(log_ratio_sums)
    log_densities, pareto_k = np.empty((2, len(reference)))
    for start in range(0, len(reference), _UNITS_PER_FIT):
        units = slice(start, start + _UNITS_PER_FIT)
        log_densities[units], pareto_k[units] = _smooth_estimates(
            largest.get_sorted(units), log_totals[units], draw_count
        )
    means, square_means, cube_means = moments
    segment_shares = np.array([len(segment) / draw_count for segment in segments])
    return LeaveOneOutEstimates(
        np.where(np.isfinite(means), log_densities, np.nan),
        1 - np.exp(log_ratio_sums - log_totals) / segment_shares[:, None],
        pareto_k,
        log_likelihood_sums - np.log(draw_count),
        square_means - means**2,
        cube_means - 3 * means * square_means + 2 * means**3,
        draw_count * np.exp(largest.get_maxima() - log_totals),
    )


def _smooth_estimates(largest: Floats, log_totals: Floats, draw_count: int) -> tuple[Floats, Floats]:
    """Return each unit's estimate and k, from its largest log ratios and the log of the sum of all its ratios."""
    maxima = largest[:, -1]
    largest = largest - maxima[:, None]
    raw_tails, (tails, pareto_k) = largest[:, 1:], smooth_tails(largest)
    # A raw ratio times the likelihood is 1, so each draw outside the tail adds 1 to the numerator.
    numerators = np.logaddexp(np.log(draw_count - tails.shape[1]), log_sum_exp((tails - raw_tails).T))
    body_sums = np.maximum(np.exp(log_totals - maxima) - np.exp(raw_tails).sum(axis=1), 0)
    return numerators - maxima - np.log(body_sums + np.exp(tails).sum(axis=1)), pareto_k


class _LargestValues:
    """The `count` largest values of each column, among rows that are added at most `count` at a time."""

    def __init__(self, count: int, column_count: int) -> None:
        self.count, self._free_count = count, 2 * count
        self._buffer = np.full((column_count, 2 * count), -np.inf)

    def add_rows(self, rows: Floats) -> None:
        if len(rows) > self._free_count:
            self._buffer.partition(self.count, axis=1)
            self._free_count = self.count
        self._buffer[:, self._free_count - len(rows) : self._free_count] = rows.T
        self._free_count -= len(rows)

    def get_maxima(self) -> Floats:
        return np.asarray(self._buffer.max(axis=1))

    def get_sorted(self, columns: slice) -> Floats:
        """Return a row for each column, in ascending order."""
        return np.sort(self._buffer[columns], axis=1)[:, self.count :]


def _compute_log_mean(log_values: Floats) -> float:
    return float(log_sum_exp(log_values) - np.log(len(log_values)))


def _average_segments(values: Floats) -> Floats:
    return np.array([segment.mean() for segment in np.array_split(values, SEGMENT_COUNT)])
