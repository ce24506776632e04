"""The limit of a parameter as its unconstrained coordinate diverges: a finite bound, or infinity."""

from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.rowwise import compute_max_abs
from bbstan.numerics.target import Coordinates


class DivergenceSettings(NamedTuple):
    stride: float = 15.0
    """On the unconstrained scale. Two strides take a parameter to within rounding of a bound."""
    dominant_fraction: float = 0.1
    """A coordinate takes part in a direction if it has at least this fraction of the largest component."""
    stride_ratio: float = 0.5
    """Towards a finite bound, the second stride changes a value by less than this fraction of the first."""
    max_bounded_change: float = 2.0
    """A probability or a correlation can violate that ratio, but cannot change by more than this."""
    diverged_offset: float = 7.0
    """In a log or logit coordinate: a factor of 1,000 from the origin, where rounding can mimic an optimum."""
    max_offset: float = 30.0
    """The same in either direction. The gradient there is too small or too large for any test of convergence."""
    near_bound: float = 10.0
    """A log or logit of this magnitude puts a parameter within 5e-5 of a bound, or beyond 20,000."""


DIVERGENCE = DivergenceSettings()


@np.errstate(all="ignore")
def compute_limits(bijector: Coordinates, points: Floats, directions: Floats) -> Floats:
    """Return the parameter values that each row of `points` tends to along its direction. They may be infinite."""
    is_dominant = np.abs(directions) >= DIVERGENCE.dominant_fraction * compute_max_abs(directions)[:, None]
    lengths = np.where(bijector.nonlinear_mask, 1, 1 + np.abs(points))
    strides = DIVERGENCE.stride * np.sign(directions) * is_dominant * lengths
    start, first, second = (bijector.forward(points + count * strides) for count in range(3))
    max_change = DIVERGENCE.stride_ratio * np.abs(first - start) + DIVERGENCE.max_bounded_change
    is_unbounded = ~np.isfinite(second) | (np.abs(second - first) > max_change)
    return np.where(is_unbounded, np.copysign(np.inf, first - start), second)


def is_out_of_range(bounded: Bools, points: Floats, origin: Floats) -> Bools:
    """Return a mask of the points with a log or logit so far from `origin` that no optimum can be confirmed there."""
    return np.asarray(compute_max_abs((points - origin)[:, bounded]) > DIVERGENCE.max_offset)


def has_diverged(bijector: Coordinates, points: Floats, origin: Floats) -> Bools:
    """Return a mask of the points at which a constrained parameter has moved far from `origin` towards infinity."""
    offsets = (points - origin) * bijector.nonlinear_mask
    directions = np.where(np.abs(offsets) > DIVERGENCE.diverged_offset, np.sign(offsets), 0)
    mask = compute_max_abs(directions) > 0
    if mask.any():
        mask[mask] = np.isinf(compute_limits(bijector, points[mask], directions[mask])).any(axis=1)
    return mask


def format_limit(limit: float) -> str:
    """Format a finite limit for a message, without rounding error or a negative zero."""
    return f"{round(limit, 6) + 0:g}"
