"""The accurate marginal density: its rule, and the modes that this rule confirms."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bbstan.model.marginal.density import MarginalDensity
from bbstan.model.marginal.effect_modes import find_other_state, move_to_heaviest_modes
from bbstan.model.marginal.pilot import attach_predictor
from bbstan.model.marginal.reflections import Reflections
from bbstan.model.marginal.rough_search import (
    RoughFit,
    has_flat_direction,
    refine_rough_mode,
    search_from_log_scale,
)
from bbstan.model.marginal.rule_selection import select_quadrature_rule
from bbstan.model.weighted.density import create_weighted_target
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import (
    Mode,
    ModeSearch,
    NoModeError,
    refine_mode,
    search_modes,
)
from bbstan.numerics.optimization.axis_scan import scan_axes
from bbstan.numerics.optimization.mode import compute_laplace_shares, uses_central_differences
from bbstan.runtime.console import show_progress


@dataclass(frozen=True)
class FloorSettings:
    """For `MarginalDensity.floors`."""

    distances: tuple[float, ...] = (7.0, 10.5, 14.0, 17.5)
    """The candidates for a log scale's floor, below the mode. The first is a factor of a thousand."""
    min_response: float = 1 / 3
    """A coordinate gets a floor if lowering it lowers some effect's log sd by this fraction of the distance."""
    max_change: float = 0.05
    """Of the groups' log integrals (the norm) over the last factor of e above a floor. With more, they have not reached
    their limit, and a draw that drops an outlying group could have its optimum further down."""


FLOOR = FloorSettings()
_MAX_SELECTION_DISTANCE, _MAX_SELECTION_ROUNDS = 1.0, 3
"""In sds, from the point at which a rule was selected to the mode under that rule."""
_MAX_SCANNED_COORDINATES = 12
"""More bounded parameters are mostly probabilities or rates, and not scales."""
_MAX_SCANNED_ERROR = 0.5
"""In log density, against the next finer rule."""
_MIN_SCANNED_SHARE = 0.005
"""Of the mass. A lighter mode changes no interval, and with a second mode the bootstrap has no surrogate."""


class Calibration(NamedTuple):
    density: MarginalDensity
    search: ModeSearch


@show_progress("selecting a quadrature rule")
def calibrate_density(rough_fit: RoughFit, outlier_free_log_scale: float | None) -> Calibration | None:
    """Select the rule and find the modes. Return None if even the two finest rules disagree.

    `outlier_free_log_scale` is None unless the likelihood is robust, so that an effect may have several modes.
    """
    if outlier_free_log_scale is None or rough_fit.density.integrator.is_exact:
        return _calibrate_from(rough_fit, is_robust=False)
    rough_fit = search_from_log_scale(rough_fit, outlier_free_log_scale)
    calibration = _calibrate_from(rough_fit, is_robust=True)
    if calibration and len(calibration.search.modes) > 1:
        # The effects may be in other modes at the highest one, which the scan of the scales has found.
        mode = calibration.search.get_highest_mode()
        if mode is not calibration.search.modes[0]:
            points = np.array([mode.point, *(other.point for other in calibration.search.modes)])
            return _calibrate_from(refine_rough_mode(rough_fit.density, points, np.inf), is_robust=True)
    return calibration


def _calibrate_from(rough_fit: RoughFit, is_robust: bool) -> Calibration | None:
    if (fit := _select_rule_at_mode(rough_fit, is_robust)) is None:
        return None
    density, points = fit
    unit_weights, search = np.ones(density.weight_count), ModeSearch()
    if (scale := density.scale) is not None:
        density = attach_predictor(density, points[0], scale)
        with suppress(NoModeError):
            search.add_mode(refine_mode(create_weighted_target(density, unit_weights), points[0], scale))
            # Only the points more than one sd away can lead to another mode.
            points = points[Mode(points[0], 0.0, scale).compute_distances(points) > 1]
    if len(points):
        search = search_modes(create_weighted_target(density, unit_weights), points, search)
    if not search.modes and scale is not None:
        # The starts can end on a shoulder of the density, which is too shallow to confirm.
        _add_scanned_modes(density, search, fit.points[0])
    if search.modes:
        density = replace(density, floors=_find_floors(density, search.get_highest_mode()))
        _add_scanned_modes(density, search, search.get_highest_mode().point)
        mode = search.get_highest_mode()
        reflections = Reflections.from_bijector(density.bijector, mode.point)
        density = replace(density, scale=mode.scale, centre=mode.point, reflections=reflections)
    return Calibration(density, search)


def _select_rule_at_mode(
    fit: RoughFit, is_robust: bool, round_count: int = _MAX_SELECTION_ROUNDS
) -> RoughFit | None:
    """Return `fit` under an accurate rule, or without its scale if that is unusable. Return None if no rule converges.

    The rough search's rule omits any heavy tails. Its mode can then be several sds off, where fewer nodes suffice.
    """
    fit = move_to_heaviest_modes(fit) if is_robust else fit
    (density, points), scale = fit, fit.density.scale
    if scale is None or has_flat_direction(density, scale):
        return RoughFit(replace(density, scale=None), points)
    is_central = uses_central_differences(len(scale), density.noise)
    integrator = density.integrator.move_start(points[0], scale, is_central, density.bijector.nonlinear_mask)
    density = replace(density, integrator=integrator)
    if integrator.is_exact:
        return RoughFit(density, points)
    other_state = find_other_state(integrator, points[0]) if is_robust else None
    if (selected := select_quadrature_rule(density, points[0], scale, other_state)) is None:
        return None
    (log_density,), (gradient,) = selected.evaluate(points[:1], np.ones(density.weight_count))
    if round_count == 1 or not np.linalg.norm(gradient @ scale) > _MAX_SELECTION_DISTANCE:
        return RoughFit(selected, points)
    return _select_rule_at_mode(refine_rough_mode(selected, points, log_density), is_robust, round_count - 1)


@np.errstate(invalid="ignore")
def _add_scanned_modes(density: MarginalDensity, search: ModeSearch, point: Floats) -> None:
    """Add the modes with mass that a scan of the scales from `point` leads to. Other starts are near the origin."""
    unit_weights, is_bounded = np.ones(density.weight_count), density.bijector.nonlinear_mask
    if not 0 < is_bounded.sum() <= _MAX_SCANNED_COORDINATES:
        return

    def evaluate_points(source: MarginalDensity, points: Floats) -> Floats:
        return source.compute_log_densities(points, np.tile(unit_weights, (len(points), 1)))

    def evaluate_accurate_points(finer_density: MarginalDensity, points: Floats) -> Floats:
        values = evaluate_points(density, points)
        errors = np.abs(values - evaluate_points(finer_density, points))
        return np.where(errors < _MAX_SCANNED_ERROR, values, np.nan)

    axes = np.eye(len(is_bounded))[is_bounded]
    starts = scan_axes(partial(evaluate_points, density), point, axes)
    # Far from the mode, heavy-tailed effects defeat the rule. Its errors would look like more modes.
    if len(starts) and (finer_density := density.refine_density()):
        starts = scan_axes(partial(evaluate_accurate_points, finer_density), point, axes)
    if len(starts):
        modes = search_modes(create_weighted_target(density, unit_weights), starts, search.copy_state()).modes
        for mode, share in zip(modes, compute_laplace_shares(modes), strict=True):
            if share > _MIN_SCANNED_SHARE:
                search.add_mode(mode)


def _find_floors(density: MarginalDensity, mode: Mode) -> Floats:
    """Return `MarginalDensity.floors`."""
    floors = np.full(len(mode.point), -np.inf)
    for coordinate in np.flatnonzero(density.bijector.nonlinear_mask).tolist():
        floors[coordinate] = mode.point[coordinate] - _find_floor_distance(density, mode.point, coordinate)
    return floors


def _find_floor_distance(density: MarginalDensity, point: Floats, coordinate: int) -> float:
    """Return infinity unless some effect's sd shrinks with this log scale, and the likelihood has a limit at 0."""
    integrator, direction = density.integrator, np.arange(len(point)) == coordinate
    states = integrator.find_states(point - np.outer([FLOOR.distances[0], 0], direction))
    lowered_log_sds, log_sds = np.split(states, 2, axis=1)[1]
    if not (lowered_log_sds < log_sds - FLOOR.min_response * FLOOR.distances[0]).any():
        return np.inf
    distances = np.array(FLOOR.distances)
    terms = integrator.integrate(point - np.outer([distances, distances - 1], direction)).terms[:, :-1]
    changes = np.linalg.norm(np.subtract(*np.split(terms, 2)), axis=1)
    return float(distances[changes < FLOOR.max_change].min(initial=np.inf))
