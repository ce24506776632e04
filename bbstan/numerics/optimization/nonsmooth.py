"""Maxima at gradient discontinuities, as in a quantile regression. Zero is a subgradient there, but not a gradient.

BFGS with a weak Wolfe line search converges to such a maximum (Lewis and Overton, 2013). Its bundle of tangent planes
then certifies the result, after a few steps of the proximal bundle method (Kiwiel, 1990) if necessary.
All coordinates here are whitened offsets from the starts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization.bfgs import DenseBfgs
from bbstan.numerics.optimization.line_search import LINE_SEARCH
from bbstan.numerics.optimization.preconditioner import Preconditioner, transform_objective
from bbstan.numerics.optimization.warm_start import Optima
from bbstan.numerics.rowwise import compute_max_abs, compute_row_dots, compute_row_norms, multiply_rows
from bbstan.numerics.target import Objective


class _NonsmoothSettings(NamedTuple):
    """A pair (a, b) is the count a + b * dims."""

    tolerance: float = 5e-4
    """In sds, for the certificate."""
    max_offset: float = 1e5
    """In sds. A run that goes further is diverging, or is on a ridge."""
    max_log_offset: float = 15.0
    """In a log or logit coordinate. Further out the density is singular, and rounding creates false jumps."""
    bound_penalty: float = 3.0
    """The decrease in log density per sd beyond a bound."""
    wolfe_curvature: float = 0.1
    """The fraction by which the slope must decrease along an accepted step."""
    relative_precision: float = 1e-14
    """Of the log density. BFGS stops when its line search bracket predicts a smaller increase."""
    bfgs_steps: tuple[int, int] = (300, 150)
    """Convergence is linear, with a rate that is proportional to 1 / dims."""
    bundle_size: tuple[int, int] = (30, 5)
    """A certificate needs dims + 1 planes, which the latest trial points must include."""
    bundle_steps: tuple[int, int] = (100, 40)
    serious_step_fraction: float = 0.1
    """A bundle step moves the centre if it gains this fraction of the predicted increase."""
    linear_step_fraction: float = 0.9
    """A step that gains this fraction is on a linear edge, so the next is twice as long. Along a nearly flat edge,
    steps as short as the slope would not reach the vertex."""
    nnls_iterations_per_plane: int = 100
    enclosure_radii: tuple[int, ...] = (3, 30, 300, 3000)
    """In sds. The distances at which gradients are sampled to rule out a ridge."""
    min_singular_value: float = 1e-3
    max_residual: float = 1e-6
    max_coefficient: float = 1e5
    """Tolerances for normalised gradients to span the space, and to cancel with positive coefficients."""


_SETTINGS = _NonsmoothSettings()


def _scale_count(terms: tuple[int, int], dims: int) -> int:
    return terms[0] + terms[1] * dims


@dataclass(frozen=True)
class _Bundle:
    """The tangent planes at each problem's latest trial points, as arrays (problems, planes, ...)."""

    offsets: Floats
    log_densities: Floats
    gradients: Floats


def _whiten_objective(
    objective: Objective, preconditioner: Preconditioner, starts: Floats, tilts: Floats
) -> Objective:
    """Return the objective at whitened offsets from the box points `starts`, with an exact penalty for each bound."""
    box_objective, scale = transform_objective(objective, preconditioner.box), preconditioner.scale
    rates = _SETTINGS.bound_penalty / preconditioner.sds

    def evaluate_whitened(offsets: Floats, rows: Ints) -> tuple[Floats, Floats]:
        values = starts[rows] + multiply_rows(offsets, scale.T)
        clipped = values.clip(*preconditioner.bounds)
        log_densities, gradients = box_objective(clipped, rows)
        gradients = np.where(values == clipped, gradients, rates * np.sign(clipped - values))
        penalties = (rates * np.abs(clipped - values)).sum(axis=1)
        return log_densities - penalties + compute_row_dots(tilts[rows], offsets), multiply_rows(
            gradients, scale
        ) + tilts[rows]

    return evaluate_whitened


def _run_nonsmooth_bfgs(objective: Objective, count: int, dims: int) -> tuple[Floats, Floats, _Bundle]:
    """Maximise each problem from offset zero. Return the final offsets, their log densities and the bundle."""
    rows, offsets, inverse = np.arange(count), np.zeros((count, dims)), DenseBfgs.create_identity(count, dims)
    log_densities, gradients = objective(offsets, rows)
    size = _scale_count(_SETTINGS.bundle_size, dims)
    bundle = _Bundle(
        np.zeros((count, size, dims)), np.full((count, size), np.nan), np.zeros((count, size, dims))
    )
    bundle.log_densities[:, 0], bundle.gradients[:, 0] = log_densities, gradients
    # The line search brackets the step length: `lower` passed Armijo's test, and `upper` failed it.
    length, lower, upper = np.ones(count), np.zeros(count), np.full(count, np.inf)
    for step in range(1, _scale_count(_SETTINGS.bfgs_steps, dims)):
        direction = inverse.apply_to(gradients[rows])
        slope = compute_row_dots(gradients[rows], direction)
        running = (length - lower) * slope > _SETTINGS.relative_precision * (1 + np.abs(log_densities[rows]))
        running &= np.isfinite(slope)
        running &= compute_max_abs(offsets[rows] + lower[:, None] * direction) < 2 * _SETTINGS.max_offset
        if not running.all():
            offsets[rows[~running]] += np.nan_to_num(lower[:, None] * direction)[~running]
            inverse.select_problems(running)
            rows, direction, slope = rows[running], direction[running], slope[running]
            length, lower, upper = length[running], lower[running], upper[running]
            if not len(rows):
                break
        moves = length[:, None] * direction
        trials = offsets[rows] + moves
        trial_log_densities, trial_gradients = objective(trials, rows)
        bundle.offsets[rows, step % size], bundle.gradients[rows, step % size] = trials, trial_gradients
        bundle.log_densities[rows, step % size] = trial_log_densities

        change = gradients[rows] - trial_gradients
        curvature, increase = compute_row_dots(moves, change), trial_log_densities - log_densities[rows]
        passes_armijo = (increase >= LINE_SEARCH.sufficient_increase * length * slope) & np.isfinite(
            curvature
        )
        accepted = passes_armijo & (curvature >= _SETTINGS.wolfe_curvature * length * slope)
        inverse.add_secant(
            np.where(accepted[:, None], moves, 0),
            np.where(accepted[:, None], change, 0),
            np.where(accepted, curvature, np.inf),
        )
        moved = rows[accepted]
        offsets[moved], gradients[moved] = trials[accepted], trial_gradients[accepted]
        log_densities[moved] = trial_log_densities[accepted]
        lower = np.where(accepted, 0, np.where(passes_armijo, length, lower))
        upper = np.where(accepted, np.inf, np.where(passes_armijo, upper, length))
        length = np.where(accepted, 1, np.where(np.isinf(upper), 2 * length, (lower + upper) / 2))
    return offsets, objective(offsets, np.arange(count))[0], bundle


def _solve_bundle_dual(gradients: Floats, gaps: Floats) -> Floats:
    """Return the weights on the simplex that minimise |weights @ gradients|^2 / 2 + weights @ gaps.

    This is the dual of a least-distance problem, which NNLS solves (Lawson and Hanson, 1974, ch. 23).
    """
    from scipy.optimize import nnls

    scaling = 1 + float(np.square(gradients).sum(axis=1).min())
    system = np.vstack([gradients.T / np.sqrt(scaling), -np.ones(len(gaps)), 1 - gaps / scaling])
    weights = nnls(system, np.eye(len(system))[-1], maxiter=_SETTINGS.nnls_iterations_per_plane * len(gaps))[
        0
    ]
    return weights / weights.sum()


def _verify_maximum(
    objective: Objective, row: int, offset: Floats, log_density: float, bundle: _Bundle
) -> tuple[Floats, float, float] | None:
    """Find a convex combination of tangent planes with nearly zero slope and zero gap, taking bundle steps if needed.

    Returns the maximum, its log density, and the weighted mean gradient norm of the planes, which is near 0 at a
    smooth point. Returns None if there is no such certificate.
    """
    gradients, dims = bundle.gradients[row], len(offset)
    gaps = bundle.log_densities[row] + compute_row_dots(gradients, offset - bundle.offsets[row]) - log_density
    gradients, gaps = gradients[np.isfinite(gaps)], gaps[np.isfinite(gaps)]
    length = 1.0
    for _ in range(_scale_count(_SETTINGS.bundle_steps, dims) if len(gaps) else 0):
        # Where the density is not concave a plane can pass below it, and is then as inaccurate as a plane above it.
        gaps = np.abs(gaps)
        weights = _solve_bundle_dual(gradients, gaps)
        direction, gap = weights @ gradients, weights @ gaps
        if direction @ direction + 2 * gap < _SETTINGS.tolerance**2:
            return offset, log_density, float(weights @ compute_row_norms(gradients))
        step = length * direction
        (trial_log_density,), (gradient,) = objective((offset + step)[None], np.array([row]))
        increase, predicted = trial_log_density - log_density, step @ direction + gap
        if not np.isfinite(increase + gradient.sum()) or np.abs(offset).max() > _SETTINGS.max_offset:
            break
        is_retained = (weights > 0) | (np.arange(len(weights)) >= len(weights) - 2 * dims)
        gradients = np.vstack([gradients[is_retained], gradient])
        gaps = np.append(gaps[is_retained], increase - gradient @ step)
        if increase > _SETTINGS.serious_step_fraction * predicted:
            offset, log_density, gaps = offset + step, trial_log_density, gaps + gradients @ step - increase
        length = 2 * length if increase > _SETTINGS.linear_step_fraction * predicted else 1.0
    return None


def _is_enclosed(objective: Objective, offsets: Floats, rows: Ints, gradients: Floats) -> Bools:
    """Return a mask of the points from which the density eventually decreases in every direction, unlike on a ridge.

    That holds for a concave density whose gradients positively span the space. `gradients` are those already known.
    """
    count, dims = offsets.shape
    enclosed = np.zeros(count, dtype=bool)
    for radius in _SETTINGS.enclosure_radii:
        pending, new_gradients = np.flatnonzero(~enclosed), np.zeros((count, 2 * dims, dims))
        for index, step in enumerate(radius * np.concatenate([np.eye(dims), -np.eye(dims)])):
            new_gradients[pending, index] = objective(offsets[pending] + step, rows[pending])[1]
        gradients = np.concatenate([gradients, new_gradients], axis=1)
        enclosed[pending] = [_is_positive_spanning_set(vectors) for vectors in gradients[pending]]
        if enclosed.all():
            break
    return enclosed


def _is_positive_spanning_set(vectors: Floats) -> bool:
    """Return True if the rows span the space, and some combination with all coefficients positive is zero."""
    from scipy.optimize import nnls

    vectors = np.nan_to_num(vectors / np.maximum(compute_row_norms(vectors), 1)[:, None])
    if np.linalg.svd(vectors, compute_uv=False)[-1] < _SETTINGS.min_singular_value:
        return False
    max_iterations = _SETTINGS.nnls_iterations_per_plane * len(vectors)
    coefficients, residual = nnls(vectors.T, -vectors.sum(axis=0), maxiter=max_iterations)
    return bool(residual < _SETTINGS.max_residual and coefficients.max() < _SETTINGS.max_coefficient)


@np.errstate(all="ignore")
def maximize_nonsmooth(
    objective: Objective,
    preconditioner: Preconditioner,
    starts: Floats,
    allow_flat: bool,
    tilts: Floats | None = None,
) -> Optima:
    """Maximise each problem from its unconstrained start, where the density need not be differentiable.

    With `allow_flat`, any point of a bounded flat region is a maximum, as any point between the middle two observations
    is a median. Otherwise the maximum must be at a gradient jump. `tilts` are added to the whitened gradients.
    """
    (count, dims), box = starts.shape, preconditioner.box
    values, tilts = preconditioner.project_points(starts), np.zeros_like(starts) if tilts is None else tilts
    whitened = _whiten_objective(objective, preconditioner, values, tilts)
    offsets, log_densities, bundle = _run_nonsmooth_bfgs(whitened, count, dims)
    converged = np.zeros(count, dtype=bool)
    for row in np.flatnonzero(
        (compute_max_abs(offsets) < _SETTINGS.max_offset) & np.isfinite(log_densities)
    ).tolist():
        if certificate := _verify_maximum(whitened, row, offsets[row], log_densities[row], bundle):
            offsets[row], log_densities[row], gradient_norm = certificate
            converged[row] = allow_flat or gradient_norm > 2 * _SETTINGS.tolerance
    if len(rows := np.flatnonzero(converged)):
        converged[rows] = _is_enclosed(whitened, offsets[rows], rows, bundle.gradients[rows])
    values = (values + multiply_rows(offsets, preconditioner.scale.T)).clip(*preconditioner.bounds)
    log_offsets = (values - preconditioner.origin)[:, preconditioner.log_scaled]
    converged &= compute_max_abs(log_offsets) < _SETTINGS.max_log_offset
    on_bound = preconditioner.is_on_bound(values)
    if len(rows := np.flatnonzero(converged & on_bound)):
        gradients = transform_objective(objective, box)(values[rows], rows)[1]
        converged[rows] = ~preconditioner.is_singular(values[rows], gradients)
    return Optima(box.to_points(values), log_densities, converged, on_bound, np.zeros(count, dtype=bool))
