"""Draws that are each the highest optimum from several starts."""

from typing import NamedTuple

import numpy as np

from bbstan.inference.bootstrap.optima.fitting import Batch
from bbstan.inference.bootstrap.optima.job import Status
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.optimization.maximize import maximize
from bbstan.numerics.optimization.mode import MAX_CHEAP_HESSIAN_DIMS
from bbstan.numerics.optimization.multistart import MULTISTART


class _RestartSettings(NamedTuple):
    first_pass_tolerance: float = 1e-3
    """In sds. The first pass only has to select a basin."""
    tie_tolerance: float = 1e-5
    """In log density. Optima this close, such as relabellings, are equally high."""
    max_decrease: float = 1e-2
    """In log density. If confirmation ends this far below its candidate, it has left the candidate's mode."""


_SETTINGS = _RestartSettings()


def fit_from_restarts(batch: Batch, starts: Floats) -> None:
    """Maximise from `starts`, of shape (draws, restarts, parameters), and confirm each draw's highest result."""
    candidates, log_densities = np.empty_like(starts), np.empty(starts.shape[:2])
    for index in range(starts.shape[1]):
        candidates[:, index], log_densities[:, index] = _find_candidates(batch, starts[:, index])
    # The starts are in random order, so taking the first of equal optima breaks ties at random.
    is_tied = log_densities > log_densities.max(axis=1, keepdims=True) - _SETTINGS.tie_tolerance
    ranking = np.argsort(np.where(is_tied, -np.inf, -log_densities), axis=1, kind="stable")
    rows = np.arange(len(starts))
    for rank, choices in enumerate(ranking.T):
        rows = rows[np.isfinite(log_densities[rows, choices[rows]]) | (rank == 0)]
        if not len(rows):
            break
        entries = rows, choices[rows]
        batch.fits.starts[rows] = starts[entries]
        rows = _confirm_candidates(batch, rows, candidates[entries], log_densities[entries])


def _find_candidates(batch: Batch, starts: Floats) -> tuple[Floats, Floats]:
    """Maximise each draw from one start. The log density is minus infinity where that did not converge."""
    objective, bounded, noise = (
        batch.evaluate_objective,
        batch.bijector.nonlinear_mask,
        batch.job.density.noise,
    )
    points = batch.estimate_optima(starts)
    if points is None:
        points = maximize(objective, starts, bounded, _SETTINGS.first_pass_tolerance, noise=noise).points
    # On a badly scaled problem the first pass stops early, and would be ranked too low.
    scale = batch.job.laplace_modes[0].scale
    result = maximize(objective, points, bounded, MULTISTART.tolerance, scale=scale, noise=noise)
    return result.points, np.where(result.converged, result.log_densities, -np.inf)


def _confirm_candidates(batch: Batch, rows: Ints, candidates: Floats, log_densities: Floats) -> Ints:
    """Test each candidate in the sds of its nearest mode. Return the rows whose candidate is not an optimum."""
    laplaces, fits = batch.job.laplace_modes, batch.fits
    nearest = batch.fit_from_nearest(rows, candidates)
    confirmed = fits.status[rows] != Status.FAILED
    confirmed &= fits.log_densities[rows] > log_densities - _SETTINGS.max_decrease
    if batch.bijector.dims <= MAX_CHEAP_HESSIAN_DIMS:
        for index in np.flatnonzero(~confirmed & np.isfinite(log_densities)):
            confirmed[index] = batch.fit_with_hessian(
                rows[index], candidates[index], laplaces[nearest[index]]
            )
    return rows[~confirmed]
