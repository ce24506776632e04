"""The mode of some coordinates given the rest, by a damped Newton method on a batch of points."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.rowwise import compute_row_dots
from bbstan.numerics.sparse.factor import ArrowFactor, ArrowMatrix
from bbstan.numerics.sparse.hessian import SparseHessian


class _NewtonSettings(NamedTuple):
    dampings: tuple[float, ...] = (1e-6, 1e-3, 0.1, 2.0, 100.0, 1e4)
    """The multiples of its diagonal's magnitude that are added in turn to a matrix that is not positive definite."""
    min_diagonal: float = 1e-8
    stationary_share: float = 1e-4
    """Of the squared tolerance."""
    backtrack_factor: float = 0.3
    max_backtracks: int = 20
    sufficient_increase: float = 0.1
    """The share of the linear prediction that a step must gain."""
    max_curvature_change: float = 0.05
    """For each unit of `tolerance`: the gradient after a step, relative to that before it, in a quadratic density. With
    over 20 coordinates it is their inverse count, since the log determinant adds up the changes of all of them."""
    rounding_tolerance: float = 1e-11
    """Relative to the log density."""
    max_cancellation: float = 1e14
    """The terms that a squared pivot is computed from, relative to it. Beyond this it is mostly rounding error."""


_SETTINGS = _NewtonSettings()


@dataclass(frozen=True)
class ConditionalModes:
    """One row for each start. The last Newton step is included in `points` and `log_densities`."""

    points: Floats
    log_densities: Floats
    precisions: ArrowMatrix
    factors: ArrowFactor
    """Of `precisions`, which were evaluated before the last step. They are damped where not positive definite."""
    converged: Bools

    def compute_log_marginals(self) -> Floats:
        """Return Laplace's approximation of the other coordinates' log density, up to a constant."""
        return np.where(self.converged, self.log_densities - self.factors.compute_log_determinants(), -np.inf)


def _factorize_with_damping(precisions: ArrowMatrix) -> tuple[ArrowFactor, Bools]:
    """Return the factors, and which matrices were positive definite without damping."""
    factors = precisions.factorize()
    is_definite = np.isfinite(factors.compute_log_determinants())
    rows = np.flatnonzero(~is_definite)
    for damping in _SETTINGS.dampings:
        if not len(rows):
            break
        matrices = precisions[rows]
        diagonals = damping * np.maximum(np.abs(matrices.get_diagonals()), _SETTINGS.min_diagonal)
        factors[rows] = damped = matrices.add_diagonals(diagonals).factorize()
        rows = rows[np.isnan(damped.compute_log_determinants())]
    return factors, is_definite


def _search_line(
    hessian: SparseHessian, points: Floats, log_densities: Floats, steps: Floats, slopes: Floats
) -> tuple[Floats, Floats, Floats]:
    """Backtrack along `steps`. Return the points, log densities and gradients. A row that cannot ascend is NaN."""
    floors = log_densities - _SETTINGS.rounding_tolerance * np.abs(log_densities)
    trials, values, gradients = points.copy(), np.empty(len(points)), np.empty(points.shape)
    moves, rows, length = np.zeros(points.shape), np.arange(len(points)), 1.0
    moves[:, hessian.coordinates] = steps
    for _ in range(_SETTINGS.max_backtracks):
        trials[rows] = points[rows] + length * moves[rows]
        values[rows], gradients[rows] = hessian.target.log_density(trials[rows])
        rows = rows[~(values[rows] - floors[rows] >= _SETTINGS.sufficient_increase * length * slopes[rows])]
        length *= _SETTINGS.backtrack_factor
        if not len(rows):
            break
    trials[rows], values[rows], gradients[rows] = points[rows], np.nan, np.nan
    return trials, values, gradients.take(hessian.coordinates, axis=1)


@np.errstate(all="ignore")
def find_conditional_modes(
    hessian: SparseHessian, starts: Floats, tolerance: float = 1e-3, max_iterations: int = 50
) -> ConditionalModes:
    """Maximise over `hessian.coordinates` from each row of `starts`, with its other coordinates fixed.

    A row has converged once its Hessian is negative definite, by more than rounding error, and its Newton step is
    shorter than `tolerance`, in conditional sds. A longer step suffices if the gradient after it shows that the density
    is quadratic. Each row's result depends on that row alone.
    """
    points, rows, result = starts.copy(), np.arange(len(starts)), None
    max_change = min(_SETTINGS.max_curvature_change, 1 / len(hessian.coordinates))
    for _ in range(max_iterations):
        current = points[rows]
        log_densities, gradients, precisions = hessian.evaluate_points(current)
        factors, is_definite = _factorize_with_damping(precisions)
        magnitudes = precisions.get_diagonals() + np.abs(gradients) / hessian.steps
        is_definite &= (magnitudes * factors.get_diagonals() ** 2).max(axis=1) < _SETTINGS.max_cancellation
        whitened = factors.whiten_gradients(gradients)
        steps, slopes = factors.transform_noise(whitened), compute_row_dots(whitened, whitened)
        converged = is_definite & (slopes < tolerance**2)
        log_densities = np.where(converged, log_densities + slopes / 2, log_densities)
        current[:, hessian.coordinates] += np.where(converged[:, None], steps, 0)
        # A stationary point that is no maximum, as rounding makes deep in a funnel, ends its row.
        is_active = ~converged & np.isfinite(slopes) & (slopes > _SETTINGS.stationary_share * tolerance**2)
        if is_active.any():
            current[is_active], log_densities[is_active], gradients[is_active] = _search_line(
                hessian, current[is_active], log_densities[is_active], steps[is_active], slopes[is_active]
            )
            whitened = factors.whiten_gradients(gradients)
            limits = tolerance**2 * np.minimum(max_change**2 * slopes, 1)
            converged |= is_active & is_definite & (compute_row_dots(whitened, whitened) < limits)
        points[rows] = current
        if result is None:
            result = ConditionalModes(points, log_densities, precisions, factors, converged)
        else:
            result.log_densities[rows], result.converged[rows] = log_densities, converged
            result.precisions[rows], result.factors[rows] = precisions, factors
        rows = rows[is_active & ~converged & np.isfinite(log_densities)]
        if not len(rows):
            break
    assert result is not None
    return result
