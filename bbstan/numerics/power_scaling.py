"""How fast a distribution changes when one factor of its density is raised to a power.

The measure is that of Kallioinen, Paananen, Bürkner and Vehtari (2024): the derivative of the cumulative
Jensen-Shannon distance in the base-2 logarithm of the power, at a power of 1.

Raising a factor exp(l) to the power 1 + e changes a distribution function P by e * C, where C(t) is the covariance of
l with the event x <= t. To first order in e, the squared distance is e^2 * integral(C^2 / P) / (8 ln 2 * integral(P)).
So the derivative needs no importance weights and no finite difference.
"""

import math
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints

_DERIVATIVE_FACTOR = math.sqrt(math.log(2) / 8)
_BLOCK_DRAWS, _EXACT_TAIL_DRAWS = 20, 60
"""The resolution of the integral. With at least 200 blocks, its error is far below the Monte Carlo error."""
_BATCH_COUNT = 40
"""Batches of consecutive draws, whose means give the Monte Carlo error."""
_CONSTANT_TOLERANCE = 1e-12
"""A column whose range is this small, relative to its magnitude, varies by rounding alone."""


class Sensitivities(NamedTuple):
    """Each array has the shape (columns, factors). A column that is not finite gets NaN, and a constant one 0."""

    distances: Floats
    noise: Floats
    """The root mean square of `distances` that Monte Carlo error gives a column that is independent of the factor."""


def compute_sensitivities(values: Floats, log_factors: Floats, columns: list[int]) -> Sensitivities:
    """Return the sensitivity of the `columns` of `values` to each column of `log_factors`. Rows are draws."""
    count = len(values)
    deviations = np.ascontiguousarray(log_factors - log_factors.mean(axis=0)) / count
    edges = _choose_block_edges(count)
    midpoints = (edges[:-1] + edges[1:] - 1) // 2
    # The distance is not symmetric under reflection, so the larger of the two directions is used.
    probabilities = np.array([edges[1:-1], count - edges[1:-1]]) / count
    distances, asymmetries = np.zeros((len(columns), deviations.shape[1])), np.zeros(len(columns))
    for row, index in enumerate(columns):
        column = np.ascontiguousarray(values[:, index])
        order = column.argsort()
        ordered = column[order[midpoints]]
        if not math.isfinite(spread := float(ordered[-1]) - float(ordered[0])):
            distances[row] = asymmetries[row] = np.nan
        elif spread > _CONSTANT_TOLERANCE * max(-ordered[0], ordered[-1]):
            gaps = ordered[1:] - ordered[:-1]
            covariances = np.add.reduceat(deviations.take(order, axis=0), edges[:-1])[:-1].cumsum(axis=0)
            bounds = probabilities @ gaps
            distances[row] = ((gaps / probabilities) @ np.square(covariances) / bounds[:, None]).max(axis=0)
            asymmetries[row] = bounds.max() / bounds.min()
    noise = np.outer(np.sqrt(asymmetries), _estimate_mean_errors(log_factors))
    return Sensitivities(_DERIVATIVE_FACTOR * np.sqrt(distances), _DERIVATIVE_FACTOR * noise)


def _choose_block_edges(count: int) -> Ints:
    """Return the ranks at which the integrand is evaluated. In the tails that is every rank."""
    tail = np.arange(min(_EXACT_TAIL_DRAWS, count) + 1)
    return np.unique(
        np.concatenate([tail, np.arange(0, count, min(_BLOCK_DRAWS, 1 + count // 200)), count - tail])
    )


def _estimate_mean_errors(draws: Floats) -> Floats:
    """Return the Monte Carlo error of each column's mean, and at least that of independent draws."""
    means = [batch.mean(axis=0) for batch in np.array_split(draws, min(_BATCH_COUNT, len(draws)))]
    return np.sqrt(np.maximum(np.var(means, axis=0, ddof=1) / len(means), draws.var(axis=0) / len(draws)))
