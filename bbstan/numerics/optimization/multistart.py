"""The multistart driver: maximise from batches of starts, merge duplicates, and confirm the results as modes.

Every search for modes is `run_multistart` with a `StartSchedule`, which decides where to start and when to stop.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization.diagnosis import NoModeError, NonsmoothOptimumError
from bbstan.numerics.optimization.maximize import (
    OptimizationResult,
    get_step_budget,
    maximize,
    maximize_target,
)
from bbstan.numerics.optimization.mode import Mode, refine_mode
from bbstan.numerics.target import Target, fix_coordinates

STAN_INIT_RADIUS = 2.0
"""Stan draws initial values uniformly from (-2, 2) on the unconstrained scale."""


class MultistartSettings(NamedTuple):
    tolerance: float = 1e-4
    """In sds, before `refine_mode` polishes a result."""
    preconditioned_steps: int = 300
    """For the second pass, which uses the curvature of the best mode."""
    max_new_modes: int = 200
    """Per batch. Each costs a few Hessians."""
    max_failures: int = 3
    """Per batch. A failed confirmation costs many Hessians, and the first few identify the cause."""
    max_small_dims: int = 100
    """With more parameters, a search uses fewer starts and stops confirming after one failure."""
    start_count: int = 16
    large_start_count: int = 3
    """The number of starts of the default search, up to and above `max_small_dims`."""
    max_engine_starts: int = 32
    """The engine's optimiser runs one process per start, so it is slower than `maximize` on a larger batch."""
    duplicate_margin: float = 0.05
    """In log density. An end point this far above a mode that it matches is a narrow mode on top of a wide one."""
    same_failure_tolerance: float = 1e-6
    """In log density. End points this close to a failed one are on the same ridge, and are not tried."""
    funnel_depth: float = -7.0
    funnel_slope: float = -0.5
    """A log coordinate below funnel_depth, within 0.001 of its bound, is in a funnel if its gradient is below this."""
    fixed_scales: tuple[float, ...] = (0.0, 3.0, 7.0)
    """The logs at which `_fit_with_fixed_scales` holds the bounded coordinates: about 1, 20 and 1,000."""
    fixed_scale_tolerance: float = 1e-2
    """In sds. The results are only starts."""
    retry_count: int = 100
    retry_radius_factors: tuple[float, ...] = (0.1, 10.0)
    """Where too few random starts are valid, this many more are drawn, and then again at each factor of the radius."""


MULTISTART = MultistartSettings()


class InitializationError(ConvergenceError):
    """No starting point has a finite log density and gradient."""


class _BudgetExceededError(Exception):
    """Unwinds the optimiser when a search has used its budget without finding a mode."""


@dataclass
class ModeSearch:
    """The state of a multistart search."""

    modes: list[Mode] = field(default_factory=list)
    start_count: int = 0
    """The number of starts so far."""
    failures: list[NoModeError] = field(default_factory=list)
    """The errors of the end points that failed confirmation."""
    end_point_batches: list[Floats] = field(default_factory=list)
    """For each batch, where each start ended, whether or not at a mode."""

    @property
    def end_points(self) -> Floats:
        """The end points of the last batch."""
        return self.end_point_batches[-1] if self.end_point_batches else np.empty((0, 0))

    @property
    def is_first_failure_nonsmooth(self) -> bool:
        """Whether the best end point that failed confirmation is at a gradient discontinuity."""
        return bool(self.failures) and isinstance(self.failures[0], NonsmoothOptimumError)

    @property
    def has_nonsmooth_failure(self) -> bool:
        return any(isinstance(failure, NonsmoothOptimumError) for failure in self.failures)

    def get_highest_mode(self) -> Mode:
        """Return the highest mode, or raise the first failure if there is none."""
        if not self.modes:
            raise self.failures[0]
        return max(self.modes, key=lambda mode: mode.log_density)

    def add_mode(self, mode: Mode) -> None:
        """Add `mode` unless it duplicates a known mode."""
        if mode.is_new(self.modes):
            self.modes.append(mode)

    def copy_state(self) -> "ModeSearch":
        """Return a search that continues from the last batch of this one, without modifying it."""
        return ModeSearch(
            list(self.modes), self.start_count, list(self.failures), self.end_point_batches[-1:]
        )


StartSchedule = Callable[[ModeSearch], Iterable[Floats]]
"""Yields batches of starts. The driver updates the search after each batch, so a generator can adapt to the results."""


def run_multistart(
    target: Target,
    schedule: StartSchedule,
    search: ModeSearch | None = None,
    *,
    call_budget: int | None = None,
) -> ModeSearch:
    """Maximise from each batch of starts that `schedule` yields, and confirm the distinct results as modes.

    Parameters
    ----------
    target
        The density.
    schedule
        Called once, with the search.
    search
        An earlier search to continue, in place.
    call_budget
        Stop if no mode is confirmed within this many calls of `target.log_density`.

    Returns
    -------
    Search
        It has at least one mode or one failure.
    """
    search = search or ModeSearch()
    if call_budget is not None:
        target = _limit_calls(target, search, call_budget)
    try:
        for starts in schedule(search):
            _run_batch(target, starts, search)
    except _BudgetExceededError:
        search.failures.append(NoModeError(f"No mode was found within {call_budget:,} batches of gradients."))
    return search


def search_modes(target: Target, starts: Floats, search: ModeSearch | None = None) -> ModeSearch:
    """Run `run_multistart` on a single batch of starts."""
    return run_multistart(target, lambda _: [starts], search)


def run_default_search(target: Target) -> ModeSearch:
    """Search from a few fixed starts, so that every run of every method begins from the same optimum."""

    def generate_starts(search: ModeSearch) -> Iterator[Floats]:
        is_small = target.bijector.dims <= MULTISTART.max_small_dims
        start_count = MULTISTART.start_count if is_small else MULTISTART.large_start_count
        starts = draw_random_starts(target, start_count, np.random.default_rng(0))
        yield starts
        if (
            not search.modes
            and not search.is_first_failure_nonsmooth
            and target.bijector.nonlinear_mask.any()
        ):
            yield _fit_with_fixed_scales(target, starts[0])

    return run_multistart(target, generate_starts)


def draw_random_starts(
    target: Target, count: int, rng: np.random.Generator, radius: float = STAN_INIT_RADIUS
) -> Floats:
    """Draw up to `count` uniform points, as Stan does, at which the log density and its gradient are finite."""
    bijector, retry_count = target.bijector, MULTISTART.retry_count
    starts = np.empty((0, bijector.dims))
    rescaled = [(retry_count, factor) for factor in MULTISTART.retry_radius_factors]
    # The last attempt is the origin.
    for size, factor in ((count, 1.0), (max(count, retry_count), 1.0), *rescaled, (1, 0.0)):
        points = radius * factor * rng.uniform(-1, 1, (size, bijector.dims))
        log_densities, gradients = target.log_density(points)
        is_valid = np.isfinite(log_densities) & np.isfinite(gradients).all(axis=1)
        starts = np.concatenate([starts, points[is_valid]])
        if len(starts) >= count:
            break
    if not len(starts):
        reason = target.rejection(draw_uniform_points(1, bijector.dims, rng)[0])
        reason = reason.rstrip(".!") or "the density is zero or not a number"
        advice = "Check the data, or give inits."
        if not bijector.nonlinear_mask.all():
            names = bijector.describe_direction((~bijector.nonlinear_mask).astype(float))
            advice += f" No bound is declared for {names}: add one if it is needed."
        raise InitializationError(f"Stan rejects every start that was tried: {reason}. {advice}")
    return starts[:count]


def draw_uniform_points(count: int, dims: int, rng: np.random.Generator) -> Floats:
    """Draw points from Stan's default initial distribution, without evaluating the density."""
    return rng.uniform(-STAN_INIT_RADIUS, STAN_INIT_RADIUS, (count, dims))


def _limit_calls(target: Target, search: ModeSearch, call_budget: int) -> Target:
    call_numbers = count(1)

    def evaluate_within_budget(points: Floats) -> tuple[Floats, Floats]:
        if not search.modes and next(call_numbers) > call_budget:
            raise _BudgetExceededError
        return target.log_density(points)

    return replace(target, log_density=evaluate_within_budget)


def _run_batch(target: Target, starts: Floats, search: ModeSearch) -> None:
    search.start_count += len(starts)
    if target.engine_optimizer and len(starts) <= MULTISTART.max_engine_starts:
        starts = target.engine_optimizer(starts)
    confirm = partial(_confirm_modes, target, search, max_modes=len(search.modes) + MULTISTART.max_new_modes)
    # Each run that enters a funnel would use its whole step budget. They stop early, and one per funnel continues.
    result = _maximize_starts(target, starts, should_stop=lambda *state: _detect_funnels(target, *state) >= 0)
    points, funnels = result.points, _detect_funnels(target, result.points, result.gradients)
    funnels[result.converged] = -1
    points[funnels < 0] = confirm(result, funnels < 0)
    for coordinate in np.unique(funnels[funnels >= 0])[: MULTISTART.max_failures]:
        funnel_rows = np.flatnonzero(funnels == coordinate)
        for rows in (funnel_rows[:1], funnel_rows[1:]):
            failure_count = len(search.failures)
            if len(rows):
                points[rows] = confirm(_maximize_starts(target, points[rows]), slice(None))
            if len(search.failures) > failure_count:
                break
    search.end_point_batches = [*search.end_point_batches, points]
    if not search.modes and not search.failures:
        search.failures.append(NoModeError("The density is zero at every start. Give other inits."))


def _maximize_starts(target: Target, starts: Floats, **options: Any) -> OptimizationResult:
    options.setdefault("max_steps", get_step_budget(target.bijector.dims))
    return maximize_target(target, starts, MULTISTART.tolerance, **options)


def _detect_funnels(target: Target, points: Floats, gradients: Floats) -> Ints:
    """Return for each point a coordinate that is near its lower bound with the gradient pointing to it, or -1."""
    mask = (
        (points < MULTISTART.funnel_depth)
        & (gradients < MULTISTART.funnel_slope)
        & target.bijector.nonlinear_mask
    )
    return np.where(mask.any(axis=1), mask.argmax(axis=1), -1)


def _confirm_modes(
    target: Target, search: ModeSearch, result: OptimizationResult, rows: Bools | slice, max_modes: int
) -> Floats:
    """Confirm the distinct end points in `rows`, the highest converged one first. Return the updated end points."""
    points, log_densities, converged = result.points[rows], result.log_densities[rows], result.converged[rows]
    pending = np.isfinite(log_densities)
    matched_count, is_preconditioned = 0, False
    remaining_failures = MULTISTART.max_failures if target.bijector.dims <= MULTISTART.max_small_dims else 1
    while pending.any():
        for mode in search.modes[matched_count:]:
            is_higher = log_densities > mode.log_density + MULTISTART.duplicate_margin
            pending &= ~mode.match_points(points) | is_higher
        matched_count = len(search.modes)
        if not pending.any() or matched_count >= max_modes or not remaining_failures:
            break
        if search.modes and not is_preconditioned:
            # On a badly scaled problem the other runs stopped early. One mode's curvature lets them converge.
            second_pass = _maximize_starts(
                target,
                points[pending],
                scale=search.get_highest_mode().scale,
                max_steps=MULTISTART.preconditioned_steps,
            )
            points[pending], log_densities[pending] = second_pass.points, second_pass.log_densities
            converged[pending] = second_pass.converged
            matched_count, is_preconditioned = 0, True
            continue
        row = int(np.lexsort((log_densities, converged, pending))[-1])
        pending[row] = False
        try:
            mode = refine_mode(target, points[row])
        except NoModeError as failure:
            search.failures.append(failure)
            # Converged runs come first, so after one nonsmooth end point the remaining ones are nonsmooth too.
            remaining_failures = 0 if isinstance(failure, NonsmoothOptimumError) else remaining_failures - 1
            pending &= np.abs(log_densities - log_densities[row]) > MULTISTART.same_failure_tolerance
        else:
            search.add_mode(mode)
            points[row] = mode.point
    return points


def _fit_with_fixed_scales(target: Target, start: Floats) -> Floats:
    """Return starts at which the unbounded parameters are optimal, with the bounded ones fixed at several sizes.

    A centred hierarchy can have a proper mode that random starts miss. They begin with nearly equal group effects,
    so the group scale goes to zero.
    """
    bounded = target.bijector.nonlinear_mask
    starts = np.where(bounded, np.array(MULTISTART.fixed_scales)[:, None], start)
    objective = fix_coordinates(target.evaluate_objective, bounded)
    return maximize(objective, starts, bounded, MULTISTART.fixed_scale_tolerance).points
