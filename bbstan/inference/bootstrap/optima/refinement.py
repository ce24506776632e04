"""The corrections of a fitted batch: higher optima beside a bound, and the optima under finer quadrature rules."""

from dataclasses import replace

import numpy as np

from bbstan.inference.bootstrap.optima.fitting import Batch
from bbstan.inference.bootstrap.optima.job import Fits, Status
from bbstan.numerics.arrays import Ints
from bbstan.numerics.optimization.line_search import StartInfo
from bbstan.numerics.optimization.warm_start import take_newton_steps


def finish_fits(batch: Batch) -> Fits:
    """Apply the density's own corrections, and return the fits. Draws without an optimum are NaN."""
    _refit_boundary_optima(batch)
    fits, failed = batch.fits, batch.fits.status == Status.FAILED
    fits.inexact[:] = ~batch.job.density.confirm_optima(fits.points, batch.weights) & ~failed
    if batch.job.refines_optima:
        _refine_optima(batch, np.flatnonzero(fits.inexact | failed))
    failed = fits.status == Status.FAILED
    fits.points[failed], fits.log_densities[failed] = np.nan, np.nan
    return fits


def _refit_boundary_optima(batch: Batch) -> None:
    """Refit the draws that stopped with a group sd at 0, if the density provides a higher point."""
    rows, warm_start = np.flatnonzero(batch.fits.status == Status.ON_BOUND), batch.job.warm_starts[0]
    if not len(rows):
        return
    starts = batch.job.density.find_higher_starts(batch.fits.points[rows], batch.weights[rows])
    if (has_start := ~np.isnan(starts[:, 0])).any():
        rows = rows[has_start]
        refits = Batch(batch.job, batch.weights[rows])
        refits.fit_smooth(np.arange(len(rows)), starts[has_start], warm_start, warm_start.preconditioners[0])
        _merge_refits(batch, rows, refits)


def _refine_optima(batch: Batch, rows: Ints) -> None:
    """Move the draws in `rows` to their optima under ever finer densities, until a move is small.

    A density's error can stall a search, so a draw that fails starts again on the next. One that fails on two in a
    row, or still moves on the finest, keeps its last optimum and its `inexact` flag.
    """
    if not (len(rows) and (density := batch.job.density.refine_density())):
        return
    refined = Batch(replace(batch.job, density=density, expansion=None), batch.weights[rows])
    refined.objective = density.bind_refined(refined.weights, batch.objective, rows)
    fits, points, failed = refined.fits, batch.fits.points[rows], batch.fits.status[rows] == Status.FAILED
    fits.points[:], fits.status[:] = points, batch.fits.status[rows]
    refined.copy_curvatures(np.arange(len(rows)), batch, rows)
    fits.inexact[:] = True
    for index in np.unique(batch.preconditioner_indices[rows[~failed]]):
        _resume_draws(refined, np.flatnonzero(~failed & (batch.preconditioner_indices[rows] == index)))
    if failed.any():
        refined.fit_from_nearest(np.flatnonzero(failed), fits.starts[failed])
    _refine_optima(refined, np.flatnonzero(fits.inexact & ~(failed & (fits.status == Status.FAILED))))
    _merge_refits(batch, rows, refined)


def _resume_draws(batch: Batch, rows: Ints) -> None:
    """Continue from a coarser density's optima: by one Newton step if that is short, else to convergence.

    The draws must share a preconditioner. The step must be short under its curvature as well as under the draw's own,
    which is better along a flat ridge but can be distorted by noisy gradients. Near a bound neither is reliable, so
    the step must be shorter by the draw's sensitivity.
    """
    job, fits, points = batch.job, batch.fits, batch.fits.points[rows]
    warm_start, preconditioner = job.preconditioners[batch.preconditioner_indices[rows[0]]]
    fits.log_densities[rows], gradients = evaluation = batch.objective(points, rows)
    unit_gradients = gradients / job.compute_mean_weights(batch.weights[rows])[:, None]
    moved_points = take_newton_steps(preconditioner, points, StartInfo((evaluation[0], unit_gradients)))
    changes = job.density.measure_changes(points, moved_points) * batch.sensitivities[rows]
    info = StartInfo(evaluation)
    if batch.inverse_curvatures is not None:
        info = StartInfo(evaluation, batch.inverse_curvatures[rows])
        moved_points = take_newton_steps(preconditioner, points, info)
        changes = np.maximum(changes, job.density.measure_changes(points, moved_points))
    is_short = changes <= 1
    fits.points[rows[is_short]], fits.inexact[rows] = moved_points[is_short], ~is_short
    if len(distant := np.flatnonzero(~is_short)):
        fits.status[rows[distant]] = Status.FAILED
        batch.fit_smooth(
            rows[distant], points[distant], warm_start, preconditioner, info.select_problems(distant)
        )


def _merge_refits(batch: Batch, rows: Ints, refits: Batch) -> None:
    """Overwrite the draws in `rows` whose refit succeeded."""
    batch.fits.gradient_counts[rows] += refits.fits.gradient_counts
    succeeded = np.flatnonzero(refits.fits.status != Status.FAILED)
    for name in ("points", "log_densities", "status", "inexact"):
        getattr(batch.fits, name)[rows[succeeded]] = getattr(refits.fits, name)[succeeded]
    batch.copy_curvatures(rows[succeeded], refits, succeeded)
