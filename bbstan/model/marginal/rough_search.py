"""A first mode search under a cheap rule, for a point and a scale at which errors can be measured."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bbstan.model.marginal.density import MarginalDensity
from bbstan.model.weighted.density import create_weighted_target
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import (
    draw_random_starts,
)
from bbstan.numerics.optimization.maximize import OptimizationResult, get_step_budget, maximize
from bbstan.numerics.optimization.mode import has_cheap_hessian, rewhiten_scale
from bbstan.numerics.quadrature.state import pack_state
from bbstan.numerics.rowwise import compute_row_norms
from bbstan.runtime.console import show_progress


@dataclass(frozen=True)
class RoughSearchSettings:
    """The first mode search, whose result only has to be near enough to measure errors at."""

    start_count_exact: int = 4
    start_count_quadrature: int = 2
    max_effects_for_multistart: int = 5000
    """With more effects there is one start: evaluations are costly, and the posterior is seldom multimodal."""
    start_radius: float = 0.5
    """On the unconstrained scale. Further out, the effects' modes are hard to find."""
    initial_sd: float = 0.1
    """On the unconstrained scale, until a curvature has been measured."""
    tolerance: float = 0.01
    """In sds, for the optimiser."""
    curvature_rounds: int = 2
    curvature_step: float = 0.3
    """In sds. A shorter finite difference would be dominated by quadrature error."""
    max_scale_change: float = 8.0
    """A round that changes the scale by less than this factor in every direction is the last."""
    max_costly_scale_change: float = 50.0
    """The same with many parameters, where a round is a large part of a whole fit."""
    max_restarts: int = 10
    max_newton_step: float = 0.5
    """In sds. The search ends at a point this near the mode."""
    min_improvement: float = 0.1
    """In log density. The search also ends after a restart that gains less."""
    max_depth: float = 20.0
    """In log density. In a nonlinear program, a start that ends further below the best is usually on a plateau."""
    max_bounded_sd: float = 10.0
    """On the unconstrained scale. Beyond it the posterior is flat towards a bound, and has no usable scale."""


ROUGH_SEARCH = RoughSearchSettings()


class JointStart(NamedTuple):
    """A point at which the joint density is high."""

    population: Floats
    effects: Floats


class RoughFit(NamedTuple):
    density: MarginalDensity
    """With a `scale`, and with its integrator started at `points[0]`."""
    points: Floats
    """Where each start ended, in descending order of density."""


@show_progress("integrating out the effects")
def find_rough_mode(density: MarginalDensity, joint_start: JointStart | None = None) -> RoughFit:
    """Maximise the density from a few random starts and `joint_start`, and estimate its scale at the best result."""
    settings, unit_weights = ROUGH_SEARCH, np.ones(density.weight_count)
    start_count = (
        settings.start_count_exact if density.integrator.is_exact else settings.start_count_quadrature
    )
    if density.integrator.joint.tree.effect_count > settings.max_effects_for_multistart:
        start_count = 1
    rng = np.random.default_rng(0)
    starts = draw_random_starts(
        create_weighted_target(density, unit_weights), start_count, rng, radius=settings.start_radius
    )
    result = _maximize_density(density, starts)
    points, log_densities = result.points, result.log_densities
    if joint_start:
        density, points, log_densities = _add_joint_start(density, result, joint_start)
    return refine_rough_mode(density, points[np.argsort(-log_densities)], log_densities.max())


def refine_rough_mode(density: MarginalDensity, points: Floats, best_log_density: float) -> RoughFit:
    """Maximise from `points[0]`, whose log density is `best_log_density`, and measure the scale at the result."""
    settings, unit_weights = ROUGH_SEARCH, np.ones(density.weight_count)
    scale = initial_scale = settings.initial_sd * np.eye(points.shape[1])
    # On badly scaled data BFGS stops early, so it is restarted with the measured curvature as its preconditioner.
    for _ in range(settings.max_restarts):
        density = replace(density, integrator=density.integrator.move_start(points[0]))
        target, scale = (
            create_weighted_target(density, unit_weights),
            _measure_scale(density, points[0], scale),
        )
        gradient, is_flat = target.log_density(points[:1])[1], has_flat_direction(density, scale)
        if compute_row_norms(gradient @ scale)[0] < settings.max_newton_step and not is_flat:
            break
        result = _maximize_density(density, points[:1], None if is_flat else scale)
        if not result.log_densities[0] > best_log_density + settings.min_improvement:
            break
        points, best_log_density = result.points, result.log_densities[0]
        if is_flat:
            scale = initial_scale
    return RoughFit(replace(density, scale=scale), points)


def search_from_log_scale(fit: RoughFit, log_scale: float) -> RoughFit:
    """Add the end point of a search with every log scale at `log_scale`. The fit moves there if it is higher."""
    density, points = fit
    result = _maximize_density(density, np.where(density.bijector.nonlinear_mask, log_scale, points[:1]))
    log_density, other_log_density = (
        density.evaluate(points[:1], np.ones(density.weight_count))[0][0],
        result.log_densities[0],
    )
    if other_log_density > log_density + ROUGH_SEARCH.min_improvement:
        return refine_rough_mode(density, np.vstack([result.points, points]), other_log_density)
    has_mass = other_log_density > log_density - ROUGH_SEARCH.max_depth
    return RoughFit(density, np.vstack([points, result.points])) if has_mass else fit


def _add_joint_start(
    density: MarginalDensity, result: OptimizationResult, start: JointStart
) -> tuple[MarginalDensity, Floats, Floats]:
    """Return the end points and log densities that may have mass, and a density that finds the best one's effects."""
    state = pack_state(start.effects, np.full_like(start.effects, ROUGH_SEARCH.initial_sd))
    started_density = replace(density, integrator=replace(density.integrator, initial_state=state))
    extra = _maximize_density(started_density, start.population[None])
    points = np.vstack([result.points, extra.points])
    log_densities = np.append(result.log_densities, extra.log_densities)
    if not extra.log_densities[0] > result.log_densities.max():
        started_density = density
    has_mass = log_densities > np.nanmax(log_densities) - ROUGH_SEARCH.max_depth
    return started_density, points[has_mass], log_densities[has_mass]


def _measure_scale(density: MarginalDensity, point: Floats, scale: Floats) -> Floats:
    """Whiten `scale` by the curvature at `point`, and repeat if its finite differences were much too long or short."""
    target = create_weighted_target(density, np.ones(density.weight_count))
    max_change = (
        ROUGH_SEARCH.max_scale_change if has_cheap_hessian(target) else ROUGH_SEARCH.max_costly_scale_change
    )
    for _ in range(ROUGH_SEARCH.curvature_rounds):
        previous, scale = (
            scale,
            rewhiten_scale(target, point, scale, rounds=1, step=ROUGH_SEARCH.curvature_step),
        )
        changes = np.linalg.svd(np.linalg.lstsq(previous, scale)[0], compute_uv=False)
        if np.abs(np.log(changes)).max() < np.log(max_change):
            break
    return scale


def _maximize_density(
    density: MarginalDensity, starts: Floats, scale: Floats | None = None
) -> OptimizationResult:
    # Unlike a target, the objective from `bind` starts each search for the effects from the previous step's.
    objective, is_bounded = (
        density.bind_weights(np.ones((len(starts), density.weight_count))),
        density.bijector.nonlinear_mask,
    )
    max_steps = get_step_budget(len(is_bounded))
    return maximize(
        objective,
        starts,
        is_bounded,
        ROUGH_SEARCH.tolerance,
        scale=scale,
        max_steps=max_steps,
        noise=density.noise,
    )


def has_flat_direction(density: MarginalDensity, scale: Floats) -> bool:
    return not (compute_row_norms(scale)[density.bijector.nonlinear_mask] < ROUGH_SEARCH.max_bounded_sd).all()
