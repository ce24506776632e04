"""The full-data optima, which are the draws' starting points and define the sds of the convergence test.

The search runs on the posterior with its Jacobian, which keeps it away from the bounds. Each mode then starts a
maximisation of the bootstrap's objective, by the same method as a draw.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import (
    Mode,
    ModeSearch,
    NoModeError,
    draw_random_starts,
    refine_mode,
    search_modes,
)
from bbstan.numerics.optimization.diagnosis import NonsmoothOptimumError, create_ridge_error
from bbstan.numerics.optimization.divergence import has_diverged, is_out_of_range
from bbstan.numerics.optimization.mode import (
    MAX_CHEAP_HESSIAN_DIMS,
    approximate_nonsmooth_mode,
    estimate_curvature_mismatch,
    has_cheap_hessian,
)
from bbstan.numerics.optimization.nonsmooth import maximize_nonsmooth
from bbstan.numerics.optimization.perturbation_test import PERTURBATION, measure_perturbation_shifts
from bbstan.numerics.optimization.preconditioner import Preconditioner, generate_preconditioners
from bbstan.numerics.optimization.ratios import detect_vanishing_ratios
from bbstan.numerics.optimization.warm_start import Optima, maximize_near_mode
from bbstan.numerics.target import Target


class _FullDataSettings(NamedTuple):
    tolerance: float = 1e-4
    """In sds."""
    max_steps: int = 1000
    """More than a draw gets, since this problem is solved once and every draw depends on it."""
    fallback_start_count: int = 4
    """Random starts on the bootstrap's objective, when the posterior has no mode."""
    max_curvature_mismatch: float = 0.5
    """With many parameters, the posterior's Hessian is reused if it is this close to the objective's."""
    max_log_sd: float = 1.0
    max_sd_inflation: float = 1.5
    """A log or logit is next to its bound if its sd exceeds both max_log_sd and this multiple of the posterior's."""
    perturbation_count: int = 2
    """One perturbation could be perpendicular to a ridge by chance."""
    tilt_range: tuple[float, float] = (2e-3, 4e-3)
    """In log density per sd: above the nonsmooth optimiser's tolerance, and far below a typical gradient jump."""
    max_tilt_shift: float = 3.0
    """In sds. A maximum that such a tilt moves further is on a ridge."""


_SETTINGS = _FullDataSettings()


@dataclass(frozen=True)
class FullDataOptimum:
    """The optimum at unit weights, on the unconstrained scale."""

    optimum: Floats
    log_density: float
    on_bound: bool
    laplace: Mode
    """The optimum with its curvature. On or near a bound that is meaningless, so this is the posterior's mode."""
    log_mass: float


@dataclass(frozen=True)
class WarmStart:
    """A full-data optimum, with the preconditioners for the draws around it."""

    full_data: FullDataOptimum
    preconditioners: list[Preconditioner]
    """In the order in which a draw tries them."""
    is_smooth: bool = True
    """False if the likelihood's gradient jumps at the optimum, as at a median. It then does in every draw."""

    @property
    def point(self) -> Floats:
        """The draws' starting point, on the unconstrained scale."""
        first = self.preconditioners[0]
        return first.box.to_points(first.origin[None])[0]


@dataclass(frozen=True)
class FullDataProblem:
    """The bootstrap's objective at unit weights."""

    target: Target
    jittered_target: Target
    """At weights near 1, which break any exact tie between observations."""
    may_drop_terms: bool
    """Whether some draws will have zero weights."""

    def list_preconditioners(self, mode: Mode, is_smooth: bool = True) -> list[Preconditioner]:
        return list(generate_preconditioners(self.target, mode, self.may_drop_terms, is_smooth))

    def maximize_from(self, mode: Mode, preconditioner: Preconditioner) -> Optima:
        objective, starts = self.target.evaluate_objective, mode.point[None]
        return maximize_near_mode(
            objective, preconditioner, starts, _SETTINGS.tolerance, max_steps=_SETTINGS.max_steps
        )


def find_warm_starts(
    problem: FullDataProblem, posterior: Target, search: ModeSearch, inits: Floats | None
) -> list[WarmStart]:
    """Return the optima near the modes of a `search` of the `posterior`, the highest first, or raise `NoModeError`."""
    target, modes = problem.target, search.modes
    if not modes:
        # An improper posterior can still have an optimum without the Jacobian.
        starts = search.end_points[:1] if search.is_first_failure_nonsmooth else inits
        if starts is None:
            starts = draw_random_starts(target, _SETTINGS.fallback_start_count, np.random.default_rng(0))
        direct_search = search_modes(target, starts)
        modes = direct_search.modes
        if not modes:
            approximation = approximate_nonsmooth_mode(posterior, search.end_points)
            approximation = approximation or approximate_nonsmooth_mode(target, direct_search.end_points)
            return [_fit_without_mode(problem, approximation, direct_search.failures[0])]
    warm_starts: list[WarmStart] = []
    failures = []
    for mode in sorted(modes, key=lambda mode: -mode.log_density):
        try:
            warm_start = _fit_from_mode(problem, mode)
        except NoModeError as failure:
            failures.append(failure)
            continue
        if warm_start.full_data.laplace.is_new(known.full_data.laplace for known in warm_starts):
            warm_starts.append(warm_start)
    if not warm_starts:
        raise failures[0]
    # Rounding keeps the order of symmetric optima stable.
    return sorted(warm_starts, key=lambda warm_start: -round(warm_start.full_data.log_density, 6))


def _fit_from_mode(problem: FullDataProblem, mode: Mode) -> WarmStart:
    """Maximise the objective from a mode of the posterior, and confirm the result."""
    target, preconditioners, end_point = problem.target, problem.list_preconditioners(mode), mode.point
    for preconditioner in preconditioners:
        optima = problem.maximize_from(mode, preconditioner)
        if error := detect_vanishing_ratios(target, optima.points[0], mode.point):
            raise error
        converged = optima.converged[0] and not has_diverged(target.bijector, optima.points, mode.point)[0]
        if converged and len(preconditioner.limited):
            return _confirm_with_limits(target, mode, optima, preconditioner, preconditioners)
        if not len(preconditioner.limited):
            end_point = optima.points[0]
        if converged:
            break
    if (
        converged
        and not has_cheap_hessian(target)
        and estimate_curvature_mismatch(target, end_point, mode.scale) < _SETTINGS.max_curvature_mismatch
    ):
        refined = Mode(end_point, float(optima.log_densities[0]), mode.scale)
    else:
        is_excluded = partial(is_out_of_range, target.bijector.nonlinear_mask, origin=mode.point)
        try:
            refined = refine_mode(target, end_point, mode.scale, is_excluded)
        except NoModeError as failure:
            if is_excluded(end_point[None])[0]:
                raise  # The run was not stopped by a gradient jump.
            return _fit_nonsmooth(problem, mode, failure)
    laplace = _choose_laplace(target, mode, refined)
    if laplace is refined and not len(preconditioners[0].limited):
        preconditioners = problem.list_preconditioners(refined)
    optimum = FullDataOptimum(refined.point, refined.log_density, False, laplace, mode.log_mass)
    return WarmStart(optimum, preconditioners)


def _choose_laplace(target: Target, posterior_mode: Mode, optimum: Mode) -> Mode:
    """Return `optimum`, unless it is so near a bound that its curvature on the log scale has almost vanished."""
    max_sds = np.maximum(_SETTINGS.max_log_sd, _SETTINGS.max_sd_inflation * posterior_mode.sds)
    return posterior_mode if (optimum.sds > max_sds)[target.bijector.nonlinear_mask].any() else optimum


def _confirm_with_limits(
    target: Target, mode: Mode, optima: Optima, chosen: Preconditioner, preconditioners: list[Preconditioner]
) -> WarmStart:
    """Confirm an optimum that may be on a limit. There the perturbation test replaces the Hessian."""
    point, on_bound, laplace = optima.points[0], bool(optima.on_bound[0]), mode
    if not on_bound and len(point) <= MAX_CHEAP_HESSIAN_DIMS and point[chosen.l1_columns].all():
        with suppress(NoModeError):
            laplace = _choose_laplace(target, mode, refine_mode(target, point, mode.scale))
    if laplace is mode:
        for seed in range(_SETTINGS.perturbation_count):
            (shifts,) = measure_perturbation_shifts(
                target.evaluate_objective, target.bijector, chosen, point[None], _SETTINGS.tolerance, seed
            )
            if np.abs(shifts).max() > PERTURBATION.max_shift:
                raise create_ridge_error(target, shifts[: len(point)])
    optimum = FullDataOptimum(point, float(optima.log_densities[0]), on_bound, laplace, mode.log_mass)
    return WarmStart(optimum, [chosen, *(other for other in preconditioners if other is not chosen)])


def _fit_without_mode(
    problem: FullDataProblem, approximation: Mode | None, failure: NoModeError
) -> WarmStart:
    """Find a nonsmooth optimum near `approximation` when the search confirmed no mode, or raise `failure`."""
    if approximation is None:
        raise failure
    preconditioners = problem.list_preconditioners(approximation)
    if len(preconditioners[0].l1_columns):
        optima = problem.maximize_from(approximation, preconditioners[0])
        if optima.converged[0]:
            return _confirm_with_limits(
                problem.target, approximation, optima, preconditioners[0], preconditioners
            )
    return _fit_nonsmooth(problem, approximation, failure)


def _fit_nonsmooth(problem: FullDataProblem, mode: Mode, failure: NoModeError) -> WarmStart:
    """Find a nonsmooth optimum near `mode`, or raise `failure`, the error of the smooth optimiser.

    A ridge can be nonsmooth too. To detect one, the density is tilted slightly in two opposite directions, which moves
    the maximum along a ridge. Jittered weights keep it from moving between two tied observations.
    """
    target, dims = problem.target, len(mode.point)
    if dims > MAX_CHEAP_HESSIAN_DIMS:
        raise failure
    preconditioners = problem.list_preconditioners(mode, is_smooth=False)
    # Accept a flat maximum only if a gradient jump was detected, since rounding on a plateau can mimic one.
    first, has_jump = preconditioners[0], isinstance(failure, NonsmoothOptimumError)
    tilts = np.outer([1, -1], np.random.default_rng(0).uniform(*_SETTINGS.tilt_range, dims))
    starts = np.tile(mode.point, (2, 1))
    tilted = maximize_nonsmooth(problem.jittered_target.evaluate_objective, first, starts, has_jump, tilts)
    shifts = np.subtract(*(first.project_points(tilted.points) / first.sds))
    if not tilted.converged.all() or np.abs(shifts).max() > _SETTINGS.max_tilt_shift:
        raise create_ridge_error(target, shifts[:dims]) if has_jump else failure
    optima = maximize_nonsmooth(target.evaluate_objective, first, mode.point[None], allow_flat=True)
    if not optima.converged[0]:
        raise failure
    point, log_density = optima.points[0], float(optima.log_densities[0])
    optimum = FullDataOptimum(point, log_density, bool(optima.on_bound[0]), mode, mode.log_mass)
    return WarmStart(optimum, preconditioners, is_smooth=False)
