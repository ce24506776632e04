"""BFGS on a batch of problems in lockstep, which amortises the overhead of numpy and of the engine."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization.active_set import ActiveSet, Limits
from bbstan.numerics.optimization.bfgs import DenseBfgs
from bbstan.numerics.optimization.divergence import is_out_of_range
from bbstan.numerics.optimization.line_search import NO_START_INFO, BfgsState, StartInfo
from bbstan.numerics.rowwise import compute_max_abs, compute_row_dots, compute_row_norms
from bbstan.numerics.target import Objective, Target


class _ConvergenceSettings(NamedTuple):
    stalled_tolerance: float = 5e-3
    """In sds. Accepted where rounding in the density prevents further progress."""
    noisy_tolerance: float = 1e-4
    """In sds. The tightest tolerance that is applied to a density with noise."""
    slow_steps: int = 8
    """A run with more steps has left the quadratic region and may be passing a saddle, so its tolerance tightens."""
    slow_tightening: float = 20.0
    """Divides the tolerance after slow_steps + dims / 2 steps."""
    slow_tightening_with_limits: float = 5.0
    """Divides the tolerance after slow_steps steps, if there are limits."""
    newton_contraction: float = 4.0
    min_newton_contraction: float = 0.1
    """From a start e sds off, a Newton step multiplies the error by a few times e. This floor keeps a safety margin."""
    min_limit_distance: float = 3e-3
    """In sds. A column that is nearer to its limit counts as on it, and the caller must test it for a saddle point."""
    limit_tolerance: float = 5e-3
    """In sds, for `_estimate_limit_errors`. Where most optima are on a limit, their spread is under half an sd."""
    drift_move: float = 0.1
    """A log or logit coordinate that still moves outwards by this much, with nothing left to gain, is drifting."""
    flat_slope: float = 1e-13
    flat_step: float = 0.1
    flat_bounded_move: float = 0.01
    """A step of over flat_step sds that gains under flat_slope, and moves no bounded coordinate by flat_bounded_move,
    follows an asymptote of the density."""
    base_steps: int = 200
    steps_per_dim: int = 10
    max_budgeted_dims: int = 80
    """The terms of `get_step_budget`. BFGS needs a few steps per dimension to learn the curvature."""


_SETTINGS = _ConvergenceSettings()


def get_step_budget(dims: int) -> int:
    """Return a number of steps that suffices for a problem that converges at all."""
    return _SETTINGS.base_steps + _SETTINGS.steps_per_dim * min(dims, _SETTINGS.max_budgeted_dims)


class Termination(IntEnum):
    CONVERGED = 0
    DRIFTING = 1
    """A bounded coordinate moves to its bound or to infinity, and is out of range or has nothing left to gain."""
    UNFINISHED = 2


@dataclass(frozen=True)
class OptimizationResult:
    """The result of `maximize`, with one row per problem."""

    points: Floats
    log_densities: Floats
    termination: Ints
    gradients: Floats
    """At the last evaluated point, which is one short step before a converged point."""
    newton_points: Floats
    """The end of the first full step: the optimum if the density were quadratic."""
    inverse_curvatures: Floats | None
    """The final estimates of `StartInfo.inverse_curvatures`, or None if it had none."""

    @property
    def converged(self) -> Bools:
        return np.asarray(self.termination == Termination.CONVERGED)


def _estimate_errors(
    state: BfgsState, origin: Floats, bounded: Bools, tolerance: float
) -> tuple[Floats, Bools, Bools]:
    """Return each problem's distance to its optimum in sds, whether it drifts, and whether it is on an asymptote."""
    offsets, moves = (state.points - origin)[:, bounded], state.move[:, bounded]
    step_norms, bounded_moves = compute_row_norms(state.direction), compute_max_abs(moves)
    # Far from the origin the constraining transform shrinks the gradient, so scale it back up.
    flattening = np.exp(compute_max_abs(offsets))
    if limits := state.active_set:
        flattening *= np.maximum(1, compute_max_abs((state.points - origin)[:, limits.columns] / limits.sds))
    errors = np.maximum(compute_row_norms(state.residual) * flattening, step_norms)
    drifting = (state.slope < tolerance**2 / 4) & (bounded_moves > _SETTINGS.drift_move)
    on_asymptote = (state.slope < _SETTINGS.flat_slope) & (step_norms > _SETTINGS.flat_step)
    return (
        errors,
        (drifting & (compute_row_dots(offsets, moves) > 0)) | is_out_of_range(bounded, state.points, origin),
        on_asymptote & (bounded_moves < _SETTINGS.flat_bounded_move),
    )


def estimate_sensitivities(distances: Floats) -> Floats:
    """Return the factor by which a column's sd may exceed the preconditioner's, at `distances` sds from its limit.

    A density of an sd's square has a whitened curvature of about d² / 2 at an optimum d sds from 0.
    """
    return np.asarray(np.maximum(1, np.sqrt(2) / np.maximum(distances, _SETTINGS.min_limit_distance)))


def _estimate_limit_errors(state: BfgsState, active_set: ActiveSet) -> Floats:
    """Return each problem's largest error, in sds, in a column that is near its limit but not on it."""
    distances = active_set.measure_distances(state.points)
    sensitivities = estimate_sensitivities(distances)
    sensitivities[(distances < _SETTINGS.min_limit_distance) | (sensitivities == 1)] = 0
    slopes = np.abs(state.gradients[:, active_set.columns]) * active_set.sds * sensitivities
    return compute_max_abs(sensitivities * np.maximum(slopes, compute_row_norms(state.residual)[:, None]))


def _tighten_tolerance(tolerance: float, step: int, dims: int, has_limits: bool) -> float:
    if step >= _SETTINGS.slow_steps + dims // 2:
        return tolerance / _SETTINGS.slow_tightening
    if step >= _SETTINGS.slow_steps and has_limits:
        return tolerance / _SETTINGS.slow_tightening_with_limits
    return tolerance


@np.errstate(all="ignore")
def maximize(
    objective: Objective,
    starts: Floats,
    bounded: Bools,
    tolerance: float,
    *,
    scale: Floats | None = None,
    origin: Floats | None = None,
    start_info: StartInfo = NO_START_INFO,
    limits: Limits | None = None,
    noise: float = 0.0,
    should_stop: Callable[[Floats, Floats], Bools] | None = None,
    max_steps: int = 300,
) -> OptimizationResult:
    """Maximise each problem from its start, by BFGS with a backtracking line search.

    Parameters
    ----------
    objective
        Problem i starts at `starts[i]`. Its result is bitwise independent of the other problems.
    starts
        An array (problems, columns).
    bounded
        A mask of the columns that are logs or logits of a parameter. Their step length is limited.
    tolerance
        In sds.
    scale
        A square root of the inverse curvature, which preconditions the steps. They stay in the span of its columns.
    origin
        The point near the optima where `scale` was measured. With it, convergence is tested in the sds that `scale`
        defines. Without it the test uses the BFGS estimate alone, and the caller must confirm the result.
    start_info
        See `StartInfo`.
    limits
        Ranges for some columns. They require `scale`.
    noise
        See `Target.noise`.
    should_stop
        Maps points and gradients to a mask of the problems to stop early.
    max_steps
        The iteration limit.

    Returns
    -------
    OptimizationResult

    Examples
    --------
    >>> def evaluate_parabolas(points, rows):
    ...     return -np.square(points[:, 0] - rows), -2 * (points - rows[:, None])
    >>> maximize(evaluate_parabolas, np.full((2, 1), 5.0), np.array([False]), 1e-6).points.round(6) + 0
    array([[0.],
           [1.]])
    """
    count, dims = starts.shape
    evaluation = start_info.evaluation or objective(starts, np.arange(count))
    state = BfgsState(starts, replace(start_info, evaluation=evaluation), scale, limits)
    result = OptimizationResult(
        points=starts.copy(),
        log_densities=np.full(count, -np.inf),
        termination=np.full(count, Termination.UNFINISHED),
        gradients=np.empty_like(starts),
        newton_points=np.empty_like(starts),
        inverse_curvatures=copy(start_info.inverse_curvatures),
    )
    contraction = np.ones(count)
    for step in range(max_steps + 1):
        state.compute_directions()
        if step == 0:
            result.newton_points[:] = starts + state.move
        stalled, step_tolerance = state.stalled | (step == max_steps), tolerance
        if origin is None:
            errors, drifting, on_asymptote = np.sqrt(state.slope), *np.zeros((2, len(stalled)), dtype=bool)
        else:
            errors, drifting, on_asymptote = _estimate_errors(state, origin, bounded, tolerance)
            if start_info.is_curvature_exact and step == 0:
                # The test applies to the error that remains after the final Newton step.
                contraction = np.clip(
                    _SETTINGS.newton_contraction * errors, _SETTINGS.min_newton_contraction, 1
                )
            errors = np.where(stalled, errors, errors * contraction[state.rows])
            errors[state.convex & ~stalled] = np.inf
            step_tolerance = _tighten_tolerance(tolerance, step, dims, limits is not None)
        if noise:
            step_tolerance = max(step_tolerance, _SETTINGS.noisy_tolerance)
        converged = errors < np.where(stalled, max(tolerance, _SETTINGS.stalled_tolerance), step_tolerance)
        if noise and origin is not None and state.active_set:
            limit_errors = _estimate_limit_errors(state, state.active_set)
            converged &= stalled | (limit_errors < _SETTINGS.limit_tolerance)
        converged &= step > 0 or start_info.may_be_converged
        finished = converged | drifting | on_asymptote | stalled
        if should_stop:
            finished |= should_stop(state.points, state.gradients)
        if finished.any():
            _record_results(result, state, finished, takes_final_step=converged & ~stalled)
            result.termination[state.rows[drifting]] = Termination.DRIFTING
            result.termination[state.rows[converged]] = Termination.CONVERGED
            if finished.all():
                break
            state.select_problems(~finished)
        state.try_step(objective, bounded, noise)
    return result


def _record_results(
    result: OptimizationResult, state: BfgsState, finished: Bools, takes_final_step: Bools
) -> None:
    """Copy the finished problems to `result`. A converged problem takes its last step without evaluating it."""
    rows = state.rows[finished]
    points = np.where(
        takes_final_step[:, None], state.compute_trial_points(np.ones(len(finished))), state.points
    )
    result.points[rows], result.gradients[rows] = points[finished], state.gradients[finished]
    if result.inverse_curvatures is not None and isinstance(state.inverse, DenseBfgs):
        result.inverse_curvatures[rows] = state.inverse.matrices[finished]
    result.log_densities[rows] = (state.log_densities + np.where(takes_final_step, state.slope / 2, 0))[
        finished
    ]


@dataclass(frozen=True, kw_only=True)
class RestrictedTarget(Target):
    """A target that also rejects the points at which the real one is too costly to evaluate."""

    max_rejections: int

    def create_objective(self, problem_count: int) -> Objective:
        """Return an objective that rejects every point of a problem after `max_rejections`, so that its run stalls."""
        rejection_counts = np.zeros(problem_count, dtype=int)

        def evaluate_objective(points: Floats, rows: Ints) -> tuple[Floats, Floats]:
            log_densities, gradients = np.full(len(rows), -np.inf), np.full_like(points, np.nan)
            is_active = rejection_counts[rows] < self.max_rejections
            log_densities[is_active], gradients[is_active] = self.log_density(points[is_active])
            rejection_counts[rows] += np.isinf(log_densities)
            return log_densities, gradients

        return evaluate_objective


def maximize_target(target: Target, starts: Floats, tolerance: float, **options: Any) -> OptimizationResult:
    """Maximise one target from each row of `starts`. `options` are passed to `maximize`."""
    objective = (
        target.create_objective(len(starts))
        if isinstance(target, RestrictedTarget)
        else target.evaluate_objective
    )
    return maximize(
        objective, starts, target.bijector.nonlinear_mask, tolerance, noise=target.noise, **options
    )
