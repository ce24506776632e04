"""The search for the maxima of the hyperparameters' marginal density."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.optimization.axis_scan import SCAN, scan_axes
from bbstan.numerics.rowwise import compute_row_dots
from bbstan.numerics.sparse import (
    ConditionalModes,
    build_sparse_hessian,
    find_conditional_modes,
)
from bbstan.numerics.transport.marginal import LaplaceMarginal, Maximum
from bbstan.numerics.transport.outliers import find_heavier_latents, find_outlier_free_start
from bbstan.numerics.transport.settings import TRANSPORT
from bbstan.numerics.transport.stencils import evaluate_around, evaluate_stencils, fit_quadratics

_VALLEY_PROBES = (0.25, 0.5, 0.75)
"""Shares of the way from one maximum to another."""
_MAX_PLATEAU_RISE = 0.05
"""In log density. A plateau that rises by less separates two maxima as a valley does."""
_MIN_DISTANT_LOG_RATIO = 2.0
"""Of a scale at an unconverged point to that at the best maximum. A nearer one can seem higher by numerical error."""
_CURVATURE_STEP = 0.01
"""The share of the way from one mode to another over which the curvature is measured."""


def _is_same_maximum(marginal: LaplaceMarginal, maximum: Maximum, location: Floats, latents: Floats) -> bool:
    """Compare the hyperparameters, and then the conditional mode that `latents` lead to at those of `maximum`."""
    if np.linalg.norm(maximum.gaussian.to_noise(location)) > TRANSPORT.merge_distance:
        return False
    modes, _ = marginal.find_modes(maximum.gaussian.location[None], latents)
    return not _differs_from(marginal, modes, maximum)[0]


def _differs_from(marginal: LaplaceMarginal, modes: ConditionalModes, maximum: Maximum) -> Bools:
    """Return, for each of the conditional `modes` at the maximum's hyperparameters, whether it is another mode.

    The distance is Mahalanobis's, since two runs of Newton's method end far apart along a direction that only a vague
    prior identifies.
    """
    offsets = marginal.join_maximum(maximum) - modes.points
    points = np.concatenate([modes.points, modes.points + _CURVATURE_STEP * offsets])
    gradient_changes = np.subtract(*np.split(marginal.hessian.target.log_density(points)[1], 2))
    squared_distances = compute_row_dots(offsets, gradient_changes) / _CURVATURE_STEP
    return modes.converged & ~(np.abs(squared_distances) < TRANSPORT.merge_distance**2)


@np.errstate(all="ignore")
def maximize_marginal(
    marginal: LaplaceMarginal,
    locations: Floats,
    latents: Floats,
    tolerance: float = TRANSPORT.search_tolerance,
    known: Sequence[Maximum] = (),
    iterates: list[Maximum] | None = None,
) -> list[Maximum]:
    """Run Newton's method, by finite differences, from each row. Return the maxima not in `known`, heaviest first.

    `iterates` receives every point on the way, as an unconverged maximum.
    """
    maxima, latents = list[Maximum](), latents.copy()
    steps = np.full(locations.shape, TRANSPORT.max_difference_step)
    elasticities = np.zeros((*locations.shape, latents.shape[1]))
    for _ in range(TRANSPORT.max_search_iterations):
        marginal, values = evaluate_stencils(marginal, locations, steps, latents, elasticities)
        is_valid = np.isfinite(values).all(axis=1)
        locations, steps, values, latents, elasticities = (
            item[is_valid] for item in (locations, steps, values, latents, elasticities)
        )
        gradients, curvatures = fit_quadratics(values, steps)
        eigenvalues, axes = np.linalg.eigh(curvatures)
        slopes = np.einsum("sij,si->sj", axes, gradients)
        # The floor keeps a step along a flat or convex axis within `max_move`.
        floors = np.abs(slopes) / TRANSPORT.max_move + np.finfo(float).tiny
        moves = np.einsum("sij,sj->si", axes, slopes / np.maximum(np.abs(eigenvalues), floors))
        sds = 1 / np.sqrt(np.abs(np.einsum("sii->si", curvatures)))
        is_done = (eigenvalues > 0).all(axis=1) & (steps < 2 * sds).all(axis=1)
        is_done &= (slopes**2 / eigenvalues).sum(axis=1) < tolerance**2
        steps, is_active = np.minimum(sds, TRANSPORT.max_difference_step), ~is_done
        for row in np.argsort(~is_done, kind="stable"):
            if iterates is not None:
                gaussian, log_mass = (
                    Gaussian(locations[row], np.diag(steps[row])),
                    values[row, 0] + np.log(steps[row]).sum(),
                )
                iterates.append(Maximum(gaussian, latents[row], log_mass, is_converged=False))
            if any(
                _is_same_maximum(marginal, item, locations[row], latents[row]) for item in [*known, *maxima]
            ):
                is_active[row] = False
            elif is_done[row]:
                scale = np.linalg.cholesky((axes[row] / eigenvalues[row]) @ axes[row].T)
                log_mass = values[row, 0] + np.log(scale.diagonal()).sum()
                maxima.append(Maximum(Gaussian(locations[row], scale), latents[row], log_mass))
        if not is_active.any():
            break
        locations, steps, latents, elasticities, moves = (
            item[is_active] for item in (locations, steps, latents, elasticities, moves)
        )
        max_lengths = TRANSPORT.max_move / np.abs(moves).max(axis=1, keepdims=True)
        offsets = np.minimum(TRANSPORT.step_lengths, max_lengths)[..., None] * moves[:, None]
        trial_values, trial_latents, _ = evaluate_around(
            marginal, locations, offsets, latents, elasticities, TRANSPORT.max_trial_iterations
        )
        best = np.arange(len(offsets)), trial_values.argmax(axis=1)
        locations, latents = locations + offsets[best], trial_latents[best]
    return sorted(maxima, key=lambda maximum: -maximum.log_mass)


def require_converged(maxima: Sequence[Maximum]) -> None:
    if not all(maximum.is_converged for maximum in maxima):
        raise ConvergenceError(
            "The highest mode cannot be located, since some groups lie too far from the rest. "
            "Check the data for a code such as 9999 for a missing value. If they are right and the effects are "
            "non-centred, use the centred form, as `u ~ normal(mu, tau)`."
        )


def polish_maximum(marginal: LaplaceMarginal, maximum: Maximum) -> tuple[LaplaceMarginal, Maximum]:
    """Locate a maximum accurately, with the sparsity that the Hessian has there."""
    require_converged([maximum])
    location, latents, hessian = maximum.gaussian.location[None], maximum.latents[None], marginal.hessian
    point = marginal.join_points(location, latents)
    local = build_sparse_hessian(hessian.target, hessian.coordinates, point[0])
    if local.gradient_count > hessian.gradient_count:
        marginal = replace(marginal, hessian=replace(local, steps=hessian.steps))
    return marginal, next(
        iter(maximize_marginal(marginal, location, latents, TRANSPORT.polish_tolerance)), maximum
    )


def has_one_conditional_mode(marginal: LaplaceMarginal, maxima: Sequence[Maximum]) -> bool:
    """Return False if, at one maximum's hyperparameters, another's latent coordinates lead to a second mode."""
    for maximum, other in permutations(maxima, 2):
        modes, _ = marginal.find_modes(maximum.gaussian.location[None], other.latents)
        if _differs_from(marginal, modes, maximum)[0]:
            return False
    return True


def _find_other_starts(marginal: LaplaceMarginal, maximum: Maximum) -> Floats:
    """Scan the axes through `maximum`. A hyperparameter with no constraint is scanned in multiples of its value."""

    def evaluate_marginal(points: Floats) -> Floats:
        return marginal.find_modes(points, maximum.latents, max_iterations=TRANSPORT.max_trial_iterations)[1]

    location = maximum.gaussian.location
    # The third offset then reverses the sign.
    units = np.where(marginal.is_constrained, 1, 2 * np.abs(location) / SCAN.offsets[2])
    return scan_axes(evaluate_marginal, location, np.diag(units))


def _is_separated(marginal: LaplaceMarginal, maximum: Maximum, other: Maximum) -> bool:
    """Return False if the marginal rises all the way to `other`. Rounding error makes such maxima in a funnel."""
    location = maximum.gaussian.location
    points = location + np.outer([0, *_VALLEY_PROBES], other.gaussian.location - location)
    values = marginal.find_modes(points, maximum.latents)[1]
    return bool(values[1:].min() < values[0] + _MAX_PLATEAU_RISE)


def _add_outlier_maxima(marginal: LaplaceMarginal, maxima: list[Maximum]) -> list[Maximum]:
    """Add the maxima at which a distant group has a large effect."""
    rescaled, start = find_outlier_free_start(marginal, maxima[0])
    iterates = list[Maximum]()
    maxima = maxima + maximize_marginal(
        rescaled, start.gaussian.location[None], start.latents[None], known=maxima, iterates=iterates
    )
    best, highest = (max(items, key=lambda item: item.log_mass) for items in (maxima, iterates or [start]))
    is_distant = (highest.gaussian.location - best.gaussian.location).max() > _MIN_DISTANT_LOG_RATIO
    if is_distant and highest.log_mass > best.log_mass:
        return [*maxima, highest]
    if (latents := find_heavier_latents(marginal, best)) is None:
        return maxima
    return maxima + maximize_marginal(marginal, best.gaussian.location[None], latents, known=maxima)


def _add_scanned_maxima(marginal: LaplaceMarginal, maxima: list[Maximum]) -> list[Maximum]:
    """Scan from each maximum with mass, including those that a scan finds. Return all, the heaviest first."""
    maxima = list(maxima)
    if marginal.outlier_free_scale:
        maxima = _add_outlier_maxima(marginal, maxima)
    for index, maximum in enumerate(maxima):
        has_mass = maximum.log_mass > max(item.log_mass for item in maxima) - TRANSPORT.negligible_depth
        if has_mass and index < TRANSPORT.max_maxima and len(starts := _find_other_starts(marginal, maximum)):
            latents = np.tile(maximum.latents, (len(starts), 1))
            candidates = maximize_marginal(marginal, starts, latents, known=maxima)
            maxima += [item for item in candidates if _is_separated(marginal, item, maximum)]
    return sorted(maxima, key=lambda maximum: -maximum.log_mass)


def _draw_starts(count: int, dims: int, rng: np.random.Generator) -> Floats:
    """Draw in opposite pairs, which finds both modes of a sign symmetry."""
    starts = rng.uniform(-TRANSPORT.start_radius, TRANSPORT.start_radius, (count // 2, dims))
    return np.concatenate([starts, -starts])


@np.errstate(all="ignore")
def search_marginal(
    marginal: LaplaceMarginal, rng: np.random.Generator, starts: Floats | None = None
) -> tuple[LaplaceMarginal, list[Maximum]]:
    """Return the marginal with rescaled difference steps, and its maxima that have mass, the heaviest first.

    `starts` are points with all the coordinates. By default they are random.

    Raises
    ------
    ConvergenceError
        If no search ends at a maximum.
    """
    hessian, indices = marginal.hessian, marginal.hyperparameters
    dims = hessian.target.bijector.dims
    is_costly = marginal.is_expensive or hessian.gradient_count > TRANSPORT.many_gradients
    is_costly |= len(indices) > TRANSPORT.many_hyperparameters
    if starts is None:
        starts = _draw_starts(2 if is_costly else TRANSPORT.start_count, dims, rng)
        # Random effects at a large scale overflow a link function, so they start nearer to zero.
        starts[:, hessian.coordinates] /= 10
        # Even that overflows with a covariate in the thousands.
        scale_starts = marginal.join_points(starts[:, indices], np.zeros((len(starts), hessian.layout.size)))
        depths = hessian.target.log_density(scale_starts)[0] - hessian.target.log_density(starts)[0]
        starts = np.where(depths[:, None] > TRANSPORT.max_start_depth * dims, scale_starts, starts)
    hessian = hessian.rescale_steps(hessian.evaluate_points(starts).precisions)
    modes = find_conditional_modes(hessian, starts, TRANSPORT.fitting_tolerance)
    hessian, points, maxima = hessian.rescale_steps(modes.precisions), modes.points[modes.converged], []
    if len(points):
        maxima = maximize_marginal(
            replace(marginal, hessian=hessian), points[:, indices], marginal.get_latents(points)
        )
    if not maxima:
        raise ConvergenceError(
            "The marginal density of the scales has no maximum that Newton's method finds."
        )

    maxima = _add_scanned_maxima(replace(marginal, hessian=hessian), maxima)
    best = maxima[0]
    if not best.is_converged:
        return marginal, [best]
    best_point = marginal.join_maximum(best)
    hessian = hessian.rescale_steps(hessian.evaluate_points(best_point).precisions)
    starts = _draw_starts(2 if is_costly else TRANSPORT.restart_count, dims, rng)
    starts[:, indices], starts[0, hessian.coordinates] = best.gaussian.location, best.latents
    modes = find_conditional_modes(
        hessian, starts, TRANSPORT.fitting_tolerance, 2 * TRANSPORT.max_newton_iterations
    )
    log_marginals = modes.compute_log_marginals()
    for row in np.flatnonzero(_differs_from(marginal, modes, best)):
        log_mass = best.log_mass + log_marginals[row] - log_marginals[0]
        maxima.append(Maximum(best.gaussian, marginal.get_latents(modes.points[row]), log_mass))
    maxima.sort(key=lambda maximum: -maximum.log_mass)
    maxima = [item for item in maxima if item.log_mass > maxima[0].log_mass - TRANSPORT.negligible_depth]
    return replace(marginal, hessian=hessian), maxima
