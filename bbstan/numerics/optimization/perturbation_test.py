"""A test of an optimum that needs no Hessian: perturb it, maximise again, and check that it is recovered."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.correlations import find_correlation_coordinates
from bbstan.numerics.optimization.active_set import ActiveSet
from bbstan.numerics.optimization.bfgs import LowRankBfgs
from bbstan.numerics.optimization.line_search import LINE_SEARCH
from bbstan.numerics.optimization.preconditioner import Preconditioner
from bbstan.numerics.optimization.warm_start import maximize_near_mode
from bbstan.numerics.rowwise import compute_max_abs, multiply_rows
from bbstan.numerics.target import Coordinates, Objective


class PerturbationSettings(NamedTuple):
    size: float = 0.4
    """In sds along each axis: far above the tolerance, and within the mode's basin."""
    max_shift: float = 0.01
    """In sds. An optimum that is recovered to within this passes the test."""
    difference_step: float = 1e-4
    """In sds, for the delta method that gives the sds of the parameter values."""


PERTURBATION = PerturbationSettings()


@np.errstate(all="ignore")
def measure_perturbation_shifts(
    objective: Objective,
    bijector: Coordinates,
    preconditioner: Preconditioner,
    optima: Floats,
    tolerance: float,
    seed: int = 0,
) -> Floats:
    """Return how far each column ends from its optimum, in sds, when maximised again from a perturbed start.

    The shift is near 0 at a strict maximum, and large along a ridge or on a plateau.
    """
    count, dims = optima.shape
    values, box = preconditioner.project_points(optima), preconditioner.box
    steps = np.tile(np.random.default_rng(seed).normal(0, PERTURBATION.size, dims), (count, 1))
    if limits := preconditioner.compute_limits(values):
        # Clipping alone would ignore the correlations, and so perturb by many sds.
        steps = ActiveSet(limits, preconditioner.scale).solve_step(values, steps, LowRankBfgs(count, dims))[0]
    perturbed = (values + multiply_rows(steps, preconditioner.scale.T)).clip(*preconditioner.bounds)
    recovered = maximize_near_mode(objective, preconditioner, box.to_points(perturbed), tolerance).points
    shifts = np.nan_to_num(
        (preconditioner.project_points(recovered) - values) / preconditioner.sds, nan=np.inf
    )

    # An sd of 0 or a correlation of 1 makes other correlations irrelevant, which is not a ridge.
    on_bound = np.flatnonzero(preconditioner.is_on_bound(values))
    if bijector.nonlinear_mask.any() and len(on_bound):
        shifts[np.ix_(on_bound, find_correlation_coordinates(bijector)[0])] = 0
    # Nor is a column whose parameter's range has collapsed to a point, so that its value does not change.
    shifted = np.flatnonzero(compute_max_abs(shifts) > PERTURBATION.max_shift)
    if len(shifted) and len(box.limited):
        changes = np.abs(bijector.forward(recovered[shifted]) - bijector.forward(optima[shifted]))
        sds = compute_value_sds(
            lambda values: bijector.forward(box.to_points(values)),
            preconditioner.origin,
            preconditioner.scale,
        )
        shifts[shifted[(changes <= PERTURBATION.max_shift * sds).all(axis=1)]] = 0
    return shifts


def compute_value_sds(transform: Callable[[Floats], Floats], point: Floats, scale: Floats) -> Floats:
    """Return the sds of the values that `transform` gives near `point`, by the delta method."""
    step = PERTURBATION.difference_step
    values = transform(point + step * np.vstack([0 * point, scale.T]))
    rounding = LINE_SEARCH.relative_rounding * np.abs(values[0])
    return np.asarray(np.linalg.norm(values[1:] - values[0], axis=0) / step + rounding)
