"""Starts far beyond Stan's default of uniform on (-2, 2), and a search from them for a nonlinear program's mode."""

from typing import NamedTuple

import numpy as np

from bbstan.analysis.multimodality import find_solver_calls, has_nonlinear_predictor, has_robust_likelihood
from bbstan.frontend import Program
from bbstan.model.base import BaseModel
from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import MAX_MAGNITUDE
from bbstan.numerics.optimization import ModeSearch, search_modes
from bbstan.numerics.optimization.maximize import maximize
from bbstan.numerics.optimization.multistart import MULTISTART, STAN_INIT_RADIUS
from bbstan.numerics.target import Objective


class _DispersedSettings(NamedTuple):
    """They affect how soon a mode is found, and not its estimated mass."""

    moderate_probability: float = 0.6
    moderate_log10_radii: tuple[float, float] = (0, 1.5)
    extreme_log10_radii: tuple[float, float] = (-2, 4)
    """Most dispersed starts have a radius of 1 to 30, and the rest one of 0.01 to 10,000."""
    bounded_radii: tuple[float, float] = (1, 7.0)
    """For a log or logit coordinate, whose gradient vanishes further out."""
    data_scale_period: int = 3
    """One dispersed start in this many takes its values from a data variable."""
    data_jitter: float = 0.05
    """In sds of that variable, so that tied values give distinct coordinates."""
    log_spread_range: tuple[float, float] = (-2, 0.5)
    """For a scale parameter, relative to that variable's log sd."""
    start_count_range: tuple[int, int] = (12, 96)
    data_budget: int = 20_000
    """The starts of a search, times the size of the data."""
    min_plateau_sd: float = 0.5
    """Unconstrained. Where the curve is flat, some parameter has its prior's sd, which for a half-normal is 0.7."""
    candidate_count: int = 10
    max_steps: int = 150
    """From each start. The best end point is only a start for a more careful search."""


_SETTINGS = _DispersedSettings()


def needs_dispersed_search(program: Program) -> bool:
    """Return True for a nonlinear regression. A solver is excluded, since at a distant start it can take minutes."""
    return has_nonlinear_predictor(program) and not find_solver_calls(program)


def find_outlier_free_log_scale(model: BaseModel, program: Program) -> float | None:
    """Return a log scale on which the data have no outliers, or None unless the likelihood is robust to them.

    From starts near the origin, a search may treat a distant group as noise and never find its large effect. A solver
    is excluded, as from the dispersed search.
    """
    if not has_robust_likelihood(program) or find_solver_calls(program):
        return None
    return float(np.log(max((variable.std() for variable in _list_data_variables(model, "f")), default=1)))


def draw_search_starts(model: BaseModel) -> Floats:
    """Return fixed dispersed starts. There are fewer where a gradient is costly."""
    count = int(np.clip(_SETTINGS.data_budget // (1 + model.data_size), *_SETTINGS.start_count_range))
    rng = np.random.default_rng(0)
    starts = draw_dispersed_points(model, count, _SETTINGS.candidate_count, rng)
    # The log of a rate is about minus the log of some variable's scale, and that of an amplitude about plus it.
    if log_scales := [np.log(np.abs(variable).mean()) for variable in _list_data_variables(model)]:
        rows = starts[1 :: _SETTINGS.data_scale_period]
        rows[:] = rng.choice(log_scales, rows.shape) * rng.integers(-1, 2, rows.shape) + rng.normal(
            size=rows.shape
        )
    return starts


def find_highest_point(model: BaseModel, objective: Objective, starts: Floats) -> tuple[Floats, float]:
    """Return the best end point of short maximisations from `starts`, and its log density."""
    is_bounded = model.bijector.nonlinear_mask
    result = maximize(objective, starts, is_bounded, MULTISTART.tolerance, max_steps=_SETTINGS.max_steps)
    best = np.nan_to_num(result.log_densities, nan=-np.inf).argmax()
    return result.points[best], float(result.log_densities[best])


def add_higher_mode(model: BaseModel, program: Program, search: ModeSearch) -> None:
    """Add a mode to `search` if the model's `program` is nonlinear, and dispersed starts lead above all its modes."""
    is_determined = len(search.modes) == 1 and search.modes[0].sds.max() < _SETTINGS.min_plateau_sd
    if (is_determined and not search.failures) or model.dims > MULTISTART.max_small_dims:
        return
    if not needs_dispersed_search(program):
        return
    model = model.select_fastest_engine()
    height = max((mode.log_density for mode in search.modes), default=-np.inf) + MULTISTART.duplicate_margin
    point, log_density = find_highest_point(model, model.target.evaluate_objective, draw_search_starts(model))
    if log_density > height:
        for mode in search_modes(model.target, point[None]).modes:
            search.add_mode(mode)


def draw_dispersed_points(
    model: BaseModel, count: int, candidate_count: int, rng: np.random.Generator
) -> Floats:
    """Draw starts on every scale from 0.01 to 10,000, and on the scales of the data.

    A density evaluation costs far less than an optimisation, so half of the starts are each the highest of
    `candidate_count` points.
    """
    screened_count = count - count // 2
    groups = _draw_point_groups(model, screened_count, candidate_count, rng)
    log_densities = model.log_density(groups.reshape(-1, model.dims)).reshape(screened_count, candidate_count)
    screened = groups[np.arange(screened_count), log_densities.argmax(axis=1)]
    unscreened = _draw_point_groups(model, count // 2, 1, rng)[:, 0]
    return np.concatenate([unscreened, screened])


def _draw_point_groups(
    model: BaseModel, group_count: int, group_size: int, rng: np.random.Generator
) -> Floats:
    """Return an array (group_count, group_size, dims). The points of a group have the same scale."""
    bounded, shape = model.bijector.nonlinear_mask, (group_size, model.dims)
    log10_radii = np.where(
        rng.random(group_count) < _SETTINGS.moderate_probability,
        rng.uniform(*_SETTINGS.moderate_log10_radii, group_count),
        rng.uniform(*_SETTINGS.extreme_log10_radii, group_count),
    )
    bounded_radii = rng.uniform(*_SETTINGS.bounded_radii, (group_count, 1, 1))
    radii = np.where(bounded, bounded_radii, 10 ** log10_radii[:, None, None])
    points = rng.uniform(-1, 1, (group_count, *shape)) * radii
    variables = _list_data_variables(model)
    for group in range(0, group_count if variables else 0, _SETTINGS.data_scale_period):
        variable = variables[rng.integers(len(variables))]
        values = rng.choice(variable, shape) + _SETTINGS.data_jitter * variable.std() * rng.normal(size=shape)
        # A bounded parameter may be a scale, a positive location, or neither. A scale is the most common.
        log_scales = np.log(variable.std()) + rng.uniform(*_SETTINGS.log_spread_range, shape)
        defaults = rng.uniform(-STAN_INIT_RADIUS, STAN_INIT_RADIUS, shape)
        options = [log_scales, log_scales, np.log(np.abs(values)), defaults]
        points[group] = np.where(bounded, np.choose(rng.integers(len(options), size=shape), options), values)
    return points


def _list_data_variables(model: BaseModel, dtype_kinds: str = "iuf") -> list[Floats]:
    """Return the finite values of each numeric data variable that is not constant."""
    arrays = [np.ravel(value) for value in model.data.values() if not isinstance(value, dict | tuple)]
    numeric = [array.astype(float) for array in arrays if array.dtype.kind in dtype_kinds]
    finite = [array[np.abs(array) < MAX_MAGNITUDE] for array in numeric]
    return [array for array in finite if len(array) > 1 and array.std() > 0]
