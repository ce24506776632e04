"""From influences to robust variances and their standard errors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.model.weighted.design import Design
from bbstan.numerics.arrays import Floats


@dataclass(frozen=True)
class Variances:
    """For each column: the jackknife's variance, and two standard errors of it."""

    estimate: Floats
    monte_carlo_error: Floats
    """Due to the finite number of draws."""
    sampling_error: Floats
    """Due to the finite number of observations."""


def build_error_map(
    design: Design, column_count: int, rng: np.random.Generator
) -> tuple[Callable[[Floats], Floats], float]:
    """Return the map from influences to independent error terms, and the relative error that it adds to a variance.

    A program with a generated quantity for each row has as many columns as rows. To keep memory linear, the terms
    are then summed in buckets with random signs, which preserves their expected sum of squares (a count sketch).
    """
    unit_count = len(design.counts)
    bucket_count = max(THRESHOLDS.min_sketch_buckets, THRESHOLDS.max_influence_values // column_count)
    if unit_count <= bucket_count:
        return design.split_independent_parts, 0.0
    order, signs = rng.permutation(unit_count), rng.choice([-1.0, 1.0], (unit_count, 1))
    starts = np.linspace(0, unit_count, bucket_count, endpoint=False).astype(int)

    def sketch_terms(influences: Floats) -> Floats:
        return np.add.reduceat(signs * design.split_independent_parts(influences)[order], starts)

    return sketch_terms, float(np.sqrt(2 / bucket_count))


def estimate_variances(terms: Floats) -> Variances:
    """Estimate the sum of squared error terms, given each batch's estimate of them: (batches, terms, columns).

    Squaring an estimate would add its Monte Carlo noise to the sum, so only products of different batches are used.
    """
    batch_count = len(terms)
    mean = terms.mean(axis=0)
    squares = np.einsum("btc,btc->bc", terms, terms)
    cross_products = batch_count * np.einsum("btc,tc->bc", terms, mean) - squares
    estimate = cross_products.sum(axis=0) / (batch_count * (batch_count - 1))
    leave_one_out = (cross_products.sum(axis=0) - 2 * cross_products) / (
        (batch_count - 1) * (batch_count - 2)
    )
    return Variances(
        estimate=np.maximum(estimate, 0),
        monte_carlo_error=np.sqrt((batch_count - 1) * leave_one_out.var(axis=0)),
        sampling_error=np.sqrt(len(mean) * np.square(mean).var(axis=0)),
    )


def compute_sd_errors(variances: Floats, errors: Floats) -> Floats:
    """Convert errors in `variances` to errors in the sds. Unlike the delta method, this holds near a variance of 0."""
    return np.asarray(np.sqrt(variances + errors) - np.sqrt(variances))
