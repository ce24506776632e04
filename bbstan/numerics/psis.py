"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).

The tests check this against arviz-stats, whose import alone takes longer than a small fit.
"""

import math
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats


class PsisSettings(NamedTuple):
    min_draws: int = 25
    """With fewer, the tail would have under five draws."""
    equality_tolerance: float = 1e-3
    """Log ratios this close count as equal. k is scale-free, so it would otherwise describe rounding error."""
    prior_k: float = 0.5
    prior_draws: int = 10
    """The paper's weak prior on k, and its weight in draws."""
    finite_variance_k: float = 0.5
    """Below this k, the weights have a finite variance."""
    max_reliable_k: float = 0.7
    """Above this k, no practical number of draws gives a reliable estimate."""


PARETO = PsisSettings()


class PSIS(NamedTuple):
    log_weights: Floats
    """Smoothed and normalised. A ratio of minus infinity or NaN gets no weight."""
    pareto_k: float
    """The shape of the ratios' upper tail. Compare it with `compute_k_threshold`."""


def compute_k_threshold(count: int) -> float:
    """Return the largest k at which `count` draws give reliable weights."""
    return min(1 - 1 / math.log10(max(count, 10)), PARETO.max_reliable_k)


def compute_tail_size(count: int) -> int:
    """Return how many of `count` ratios are smoothed."""
    return int(min(count / 5, 3 * math.sqrt(count)))


def smooth_importance_ratios(log_ratios: Floats) -> PSIS:
    """Replace the largest importance ratios by the quantiles of a generalised Pareto distribution fitted to them.

    Parameters
    ----------
    log_ratios : ndarray
        Log target less log proposal density at independent draws, up to a constant.

    Returns
    -------
    PSIS
        Where the largest ratios are all equal, as for an exact fit, `pareto_k` is 0. It is infinite if there are too
        few draws to estimate it, or if a few draws have all the weight.

    Examples
    --------
    >>> smooth_importance_ratios(np.zeros(100)).pareto_k
    0.0
    """
    log_ratios = np.asarray(log_ratios, dtype=float)
    is_finite = np.isfinite(log_ratios)
    log_weights = np.full(log_ratios.shape, -np.inf)
    if not is_finite.any():
        return PSIS(log_weights, math.inf)
    smoothed = log_ratios[is_finite] - log_ratios[is_finite].max()
    if len(smoothed) >= PARETO.min_draws:
        largest = np.argsort(smoothed)[-compute_tail_size(len(smoothed)) - 1 :]
        tails, shapes = smooth_tails(smoothed[largest][None])
        smoothed[largest[1:]], k = tails[0], float(shapes[0])
    elif is_finite.all() and len(smoothed) > 1 and smoothed.min() > -PARETO.equality_tolerance:
        k = 0.0
    else:
        k = math.inf
    log_weights[is_finite] = smoothed - np.log(np.exp(smoothed).sum())
    return PSIS(log_weights, math.inf if np.isposinf(log_ratios).any() else k)


@np.errstate(all="ignore")
def smooth_tails(largest: Floats) -> tuple[Floats, Floats]:
    """Return the smoothed tail of each set of log ratios, and its k.

    Each row of `largest` holds one set's cutoff and then its tail, in ascending order and ending in 0.
    """
    tails, cutoffs, size = largest[:, 1:], np.exp(largest[:, :1]), largest.shape[1] - 1
    shapes, scales = _fit_generalized_pareto(np.exp(tails) - cutoffs)
    shapes = (size * shapes + PARETO.prior_draws * PARETO.prior_k) / (size + PARETO.prior_draws)
    probabilities = (np.arange(size) + 0.5) / size
    quantiles = np.log(cutoffs + scales * np.expm1(-shapes * np.log1p(-probabilities)) / shapes)
    is_constant = tails[:, :1] > -PARETO.equality_tolerance
    is_fitted = ~is_constant & (scales > 0) & np.isfinite(quantiles).all(axis=1, keepdims=True)
    shapes = np.select([is_constant, is_fitted], [0.0, shapes], math.inf)
    return np.where(is_fitted, np.minimum(quantiles, 0), tails), shapes[:, 0]


def _fit_generalized_pareto(excesses: Floats) -> tuple[Floats, Floats]:
    """Estimate a column of shapes and one of scales from rows of sorted values, by Zhang and Stephens (2009).

    It averages theta = -shape / scale over a grid, weighted by the profile likelihood.
    """
    count = excesses.shape[1]
    grid_size, quartiles = 30 + int(math.sqrt(count)), excesses[:, [int(count / 4 + 0.5) - 1]]
    thetas = 1 / excesses[:, -1:] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * quartiles)
    shapes = np.log1p(-thetas[..., None] * excesses[:, None]).mean(axis=2)
    profile = count * (np.log(-thetas / shapes) - shapes - 1)
    weights = np.exp(profile - np.logaddexp.reduce(profile, axis=1, keepdims=True))
    theta = (weights * thetas).sum(axis=1, keepdims=True)
    shape = np.log1p(-theta * excesses).mean(axis=1, keepdims=True)
    return shape, -shape / theta
