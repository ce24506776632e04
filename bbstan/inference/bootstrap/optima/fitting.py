"""The optimum of each draw in a batch.

All draws take preconditioned BFGS steps in lockstep. The few that do not converge fall back on slower methods: the
other preconditioners, the nonsmooth optimiser, and finally a Hessian per draw.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbstan.inference.bootstrap.optima.expansion import Expansion
from bbstan.inference.bootstrap.optima.full_data import WarmStart
from bbstan.inference.bootstrap.optima.job import Fits, Job, Status
from bbstan.model.weighted.density import create_weighted_target
from bbstan.model.weighted.weights import get_stream_group_size
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization import Mode, NoModeError, refine_mode
from bbstan.numerics.optimization.bfgs import MAX_DENSE_DIMS
from bbstan.numerics.optimization.divergence import has_diverged, is_out_of_range
from bbstan.numerics.optimization.line_search import NO_START_INFO, StartInfo
from bbstan.numerics.optimization.mode import MAX_CHEAP_HESSIAN_DIMS
from bbstan.numerics.optimization.nonsmooth import maximize_nonsmooth
from bbstan.numerics.optimization.perturbation_test import PERTURBATION, measure_perturbation_shifts
from bbstan.numerics.optimization.preconditioner import Preconditioner, estimate_inverse_curvatures
from bbstan.numerics.optimization.warm_start import Optima, maximize_near_mode
from bbstan.numerics.rowwise import compute_max_abs, multiply_rows
from bbstan.numerics.target import restrict_objective


class _FittingSettings(NamedTuple):
    """Far from the full-data optimum the gradient can vanish anywhere, so the distance of a start is limited."""

    max_bounded_offset: float = 2.0
    """In a log or logit coordinate."""
    guess_margin: float = 4.0
    """In sds, beyond the typical distance of sqrt(dims)."""
    max_nonsmooth_offset: float = 10.0
    """In sds. Further out, a gradient jump in one direction could hide divergence in another."""
    retry_tolerance: float = PERTURBATION.max_shift / 10
    """In sds, for a density with its own, looser tolerance. At that, a draw whose curvature is low fails the
    perturbation test."""


_SETTINGS = _FittingSettings()


class Batch:
    """The weights of some draws, and their optima so far. `rows` always indexes the draws of the batch."""

    def __init__(self, job: Job, weights: Floats, first_draw: int = 0) -> None:
        self.job, self.weights, self.bijector = job, weights, job.density.bijector
        self.objective, self._first_draw = job.density.bind_weights(weights), first_draw
        count = len(weights)
        self.fits = Fits(
            points=np.tile(job.warm_starts[0].point, (count, 1)),
            log_densities=np.full(count, np.nan),
            status=np.full(count, Status.FAILED),
            retried=np.zeros(count, dtype=bool),
            gradient_counts=np.zeros(count, dtype=np.intp),
            starts=np.tile(job.warm_starts[0].point, (count, 1)),
            inexact=np.zeros(count, dtype=bool),
        )
        self.preconditioner_indices = np.zeros(count, dtype=np.intp)
        """In `job.preconditioners`, of the one that each draw was last fitted with."""
        self.sensitivities = np.ones(count)
        """As in `Optima`."""
        self.inverse_curvatures: Floats | None = None
        """At each optimum, whitened by that preconditioner. They are kept only for a fit on a refined density."""
        if self.bijector.dims <= MAX_DENSE_DIMS and job.density.refine_density():
            self.inverse_curvatures = self._create_default_inverses(np.arange(count))

    def evaluate_objective(self, points: Floats, rows: Ints) -> tuple[Floats, Floats]:
        """Return the draws' log densities and gradients, and count the evaluations."""
        self.fits.gradient_counts[rows] += 1
        return self.objective(points, rows)

    def estimate_optima(self, starts: Floats) -> Floats | None:
        """Run the density's own optimiser from `starts`, if it has one and the job uses it."""
        is_enabled = self.job.use_stan_optimizer or self.job.density.has_precise_warm_start
        return self.job.density.compute_warm_start(starts, self.weights) if is_enabled else None

    def fit_draws(self, rows: Ints, warm_start: WarmStart, guesses: Floats | None = None) -> None:
        """Fit draws from a full-data optimum, or from another optimiser's `guesses` where those are near it."""
        first, laplace = warm_start.preconditioners[0], warm_start.full_data.laplace
        self.fits.points[rows], self.fits.status[rows] = warm_start.point, Status.FAILED
        if guesses is not None:
            offsets = guesses - laplace.point
            if self.job.density.has_precise_warm_start:
                offsets[:, first.box.limited[first.box.limited < self.bijector.dims]] = (
                    0  # A guess may be on a limit.
                )
            is_near = (
                laplace.compute_distances(laplace.point + offsets)
                < np.sqrt(self.bijector.dims) + _SETTINGS.guess_margin
            )
            is_near &= (
                compute_max_abs(offsets[:, self.bijector.nonlinear_mask]) < _SETTINGS.max_bounded_offset
            )
            self.fits.points[rows[is_near]] = guesses[is_near]

        if not warm_start.is_smooth:
            self._fit_nonsmooth(rows, warm_start)
        elif guesses is None and self.job.expansion:
            self._fit_from_expansion(self.job.expansion, warm_start)
        else:
            info = StartInfo(may_be_converged=guesses is not None and self.job.density.has_precise_warm_start)
            # The curvature varies most near a limit, and is worth most where a gradient is a quadrature.
            needs_curvature = self.inverse_curvatures is not None or len(first.limited)
            if needs_curvature and (objective := self.job.density.bind_approximation(self.weights[rows])):
                info = replace(
                    info,
                    inverse_curvatures=estimate_inverse_curvatures(objective, first, self.fits.points[rows]),
                )
            self.fit_smooth(rows, self.fits.points[rows], warm_start, first, info)
        for preconditioner in warm_start.preconditioners[1:] or [first]:
            if len(rows := self._select_failed(rows)):
                self.fits.retried[rows] = True
                self.fit_smooth(
                    rows, self._compute_retry_starts(rows, warm_start), warm_start, preconditioner
                )

    def refit_failed_draws(self, rows: Ints, warm_start: WarmStart) -> None:
        """Try the slow methods on the draws in `rows` for which `fit_draws` found no optimum."""
        if self.bijector.dims > MAX_CHEAP_HESSIAN_DIMS:
            return
        rows, laplace = self._select_failed(rows), warm_start.full_data.laplace
        offsets = compute_max_abs((self.fits.points[rows] - laplace.point) / laplace.sds)
        # The errors of a quadrature rule are larger than the tolerance of a nonsmooth certificate.
        may_be_nonsmooth = warm_start.is_smooth and not self.job.density.refine_density()
        if len(near_rows := rows[offsets < _SETTINGS.max_nonsmooth_offset]) and may_be_nonsmooth:
            self._fit_nonsmooth(near_rows, warm_start)
        rows = self._select_failed(rows)
        for row, start in zip(rows, self._compute_retry_starts(rows, warm_start), strict=True):
            self.fit_with_hessian(row, start, laplace)

    def fit_from_nearest(self, rows: Ints, guesses: Floats) -> Ints:
        """Fit each draw from its guess, preconditioned by the nearest full-data optimum. Return those indices."""
        nearest = np.argmin(
            [laplace.compute_distances(guesses) for laplace in self.job.laplace_modes], axis=0
        )
        for index in np.unique(nearest):
            selected, warm_start = rows[nearest == index], self.job.warm_starts[index]
            self.fit_draws(selected, warm_start, guesses[nearest == index])
            self.refit_failed_draws(selected, warm_start)
        return np.asarray(nearest)

    def fit_with_hessian(self, row: int, start: Floats, laplace: Mode) -> bool:
        """Fit one draw by `refine_mode`, which is slow. Return True if that confirmed an optimum."""

        def is_excluded(points: Floats) -> Bools:
            is_distant = is_out_of_range(self.bijector.nonlinear_mask, points, laplace.point)
            return is_distant | has_diverged(self.bijector, points, laplace.point)

        target = create_weighted_target(self.job.density, self.weights[row])
        try:
            mode = refine_mode(target, start, laplace.scale, is_excluded)
        except NoModeError:
            return False
        self.fits.points[row], self.fits.log_densities[row] = mode.point, mode.log_density
        self.fits.status[row] = Status.INTERIOR
        return True

    def copy_curvatures(self, rows: Ints, source: "Batch", source_rows: Ints) -> None:
        """Give the draws in `rows` what is known of the curvature at `source_rows` in `source`."""
        self.preconditioner_indices[rows] = source.preconditioner_indices[source_rows]
        self.sensitivities[rows] = source.sensitivities[source_rows]
        if self.inverse_curvatures is not None and source.inverse_curvatures is not None:
            self.inverse_curvatures[rows] = source.inverse_curvatures[source_rows]

    def _create_default_inverses(self, rows: Ints) -> Floats:
        return np.eye(self.bijector.dims) / self.job.compute_mean_weights(self.weights[rows])[:, None, None]

    def _select_failed(self, rows: Ints) -> Ints:
        return rows[self.fits.status[rows] == Status.FAILED]

    def _compute_retry_starts(self, rows: Ints, warm_start: WarmStart) -> Floats:
        """Return the end points of the last attempt, with the bounded coordinates clipped towards the warm start."""
        offsets = np.nan_to_num(self.fits.points[rows] - warm_start.point, posinf=0, neginf=0)
        clipped = offsets.clip(-_SETTINGS.max_bounded_offset, _SETTINGS.max_bounded_offset)
        return warm_start.point + np.where(self.bijector.nonlinear_mask, clipped, offsets)

    def _fit_from_expansion(self, expansion: Expansion, warm_start: WarmStart) -> None:
        """Fit every draw from its predicted optimum, or failing that with the expansion's first gradient."""
        first, is_predicted = warm_start.preconditioners[0], np.zeros(len(self.weights), dtype=bool)
        tile = get_stream_group_size(self.job.observation_count)
        log_densities, gradients, whitened = expansion.evaluate_weights(self.weights, tile)
        if expansion.second_order:
            offsets, inverses, is_predicted = expansion.second_order.predict_optima(
                self.weights, whitened, self._first_draw
            )
            if len(rows := np.flatnonzero(is_predicted)):
                starts = warm_start.point + multiply_rows(offsets[rows], first.scale.T)
                info = StartInfo(
                    inverse_curvatures=inverses[rows], is_curvature_exact=True, may_be_converged=True
                )
                self.fit_smooth(rows, starts, warm_start, first, info)
        if len(rows := np.flatnonzero(~is_predicted)):
            info = StartInfo(evaluation=(log_densities[rows], gradients[rows]))
            self.fit_smooth(rows, self.fits.points[rows], warm_start, first, info)

    def fit_smooth(
        self,
        rows: Ints,
        starts: Floats,
        warm_start: WarmStart,
        preconditioner: Preconditioner,
        start_info: StartInfo = NO_START_INFO,
    ) -> None:
        """Fit draws by BFGS from `starts`, with one of the preconditioners of `warm_start`."""
        objective, tolerance = restrict_objective(self.evaluate_objective, rows), self.job.tolerance
        if self.job.density.tolerance and self.fits.retried[rows].all():
            tolerance = min(tolerance, _SETTINGS.retry_tolerance)
        if self.inverse_curvatures is not None and start_info.inverse_curvatures is None:
            start_info = replace(start_info, inverse_curvatures=self._create_default_inverses(rows))
        optima = maximize_near_mode(objective, preconditioner, starts, tolerance, start_info)
        # On a plateau or a ridge any point passes the gradient test, so doubtful optima get the perturbation test.
        # With many parameters, some coordinate is usually far from its prediction by chance.
        is_far = optima.far_from_prediction & (self.bijector.dims <= MAX_CHEAP_HESSIAN_DIMS)
        needs_test = optima.converged & (is_far | self.job.may_be_rank_deficient | self.fits.retried[rows])
        confirmed = optima.converged.copy()
        if needs_test.any():
            objective = restrict_objective(self.evaluate_objective, rows[needs_test])
            shifts = measure_perturbation_shifts(
                objective, self.bijector, preconditioner, optima.points[needs_test], tolerance
            )
            confirmed[needs_test] = compute_max_abs(shifts) < PERTURBATION.max_shift
        self._record_optima(rows, optima, confirmed, warm_start, preconditioner)

    def _fit_nonsmooth(self, rows: Ints, warm_start: WarmStart) -> None:
        objective, first = restrict_objective(self.evaluate_objective, rows), warm_start.preconditioners[0]
        optima = maximize_nonsmooth(
            objective, first, self.fits.points[rows], allow_flat=not warm_start.is_smooth
        )
        self._record_optima(rows, optima, optima.converged, warm_start, first)

    def _record_optima(
        self,
        rows: Ints,
        optima: Optima,
        confirmed: Bools,
        warm_start: WarmStart,
        preconditioner: Preconditioner,
    ) -> None:
        confirmed = confirmed & ~has_diverged(self.bijector, optima.points, warm_start.point)
        self.fits.points[rows], self.fits.log_densities[rows] = optima.points, optima.log_densities
        self.sensitivities[rows] = optima.sensitivities
        self.preconditioner_indices[rows] = [
            other is preconditioner for _, other in self.job.preconditioners
        ].index(True)
        if self.inverse_curvatures is not None:
            self.inverse_curvatures[rows] = self._create_default_inverses(rows)
            if optima.inverse_curvatures is not None:
                self.inverse_curvatures[rows[confirmed]] = optima.inverse_curvatures[confirmed]
        self.fits.status[rows[confirmed]] = np.where(
            optima.on_bound[confirmed], Status.ON_BOUND, Status.INTERIOR
        )
