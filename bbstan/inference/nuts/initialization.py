"""The initialisation of NUTS: a search for modes, and a Gaussian fit if there is only one.

The search has a small budget, since NUTS needs no mode and can be faster than a long search.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError, EngineError
from bbstan.inference.variational.algorithms import BatchMatch
from bbstan.inference.variational.failures import translate_failures
from bbstan.inference.variational.loop import Loop, choose_batch_size
from bbstan.inference.variational.start import find_full_rank_start
from bbstan.model.base import BaseModel
from bbstan.model.dispersed_search import add_higher_mode
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.optimization import Mode, ModeSearch, draw_random_starts, run_multistart
from bbstan.numerics.optimization.maximize import get_step_budget, maximize
from bbstan.numerics.optimization.mode import (
    build_laplace_gaussian,
    compute_laplace_shares,
    select_modes_with_mass,
)
from bbstan.numerics.optimization.multistart import MULTISTART
from bbstan.runtime.seeds import create_random_stream


class _InitializationSettings(NamedTuple):
    always_fitted_dims: int = 100
    max_fitted_dims: int = 500
    """A fit's algebra is cubic in the parameters. Between these sizes it pays only if the gradient is costly."""
    starts_per_mode: int = 16
    max_starts: int = 200
    """Each mode that is found, of any mass, suggests that there are more."""
    confirmation_calls: int = 100
    """The budget of gradient batches for confirming the first mode, once the optimiser has ended near it."""
    funnel_probe_steps: int = 200
    funnel_magnitude: float = 8.0
    funnel_growth: float = 1.0
    """An unconverged run is in a funnel if a log or logit exceeds funnel_magnitude, and grew by funnel_growth in the
    second half of the run."""
    mode_radius: float = 1.0
    """In sds. An end point this close to a mode belongs to it."""
    relevant_depth: float = 10.0
    """In log density, plus 1 per parameter. An end point further below the best mode has no mass near it."""
    laplace_test_points: int = 64
    max_laplace_score_error: float = 1.0
    """In sds. With a larger error the mode is far from the mass, and a better start is worth its cost."""
    fit_steps: int = 9
    """Two rounds. A metric need not be exact, and a posterior that needs more is too far from a Gaussian."""
    max_fit_change: float = 1.0
    """In sds, in the fit's last round."""


_SETTINGS = _InitializationSettings()
_STREAM = 4


@dataclass(frozen=True, eq=False)
class NutsInitialization:
    """What is known of the posterior before NUTS runs. With no Gaussian and at most one mode, Stan's defaults apply."""

    gaussian: Gaussian | None = None
    modes: Sequence[Mode] = ()
    """The modes with mass, in order of decreasing mass."""

    @property
    def mode_masses(self) -> Floats:
        """Laplace's estimate of each mode's share of the mass."""
        return compute_laplace_shares(self.modes)

    def compute_mode_visits(self, points: Floats) -> Floats:
        """Return the share of each chain's draws in each mode, for `points` of shape (chains, draws, dims)."""
        rows = points.reshape(-1, points.shape[-1])
        log_densities = [mode.log_density - mode.compute_distances(rows) ** 2 / 2 for mode in self.modes]
        nearest = np.argmax(log_densities, axis=0).reshape(points.shape[:2])
        return np.stack([np.mean(nearest == index, axis=1) for index in range(len(self.modes))], axis=1)


def find_initialization(
    model: Model, seed: int, gaussian: Gaussian | None = None, *, needs_fit: bool = True
) -> NutsInitialization:
    """Search for modes, and fit a Gaussian unless one is given. If either fails, NUTS starts without it."""
    if not _should_fit(model):
        return NutsInitialization()
    model, rng = model.select_fastest_engine(), create_random_stream(seed, _STREAM)
    try:
        # A caller that provides a fit has already run the shared search.
        search = _search_modes(model, rng, model.mode_search.copy_state() if gaussian else ModeSearch())
        if needs_fit and not gaussian:
            add_higher_mode(model, model.program, search)
        modes = select_modes_with_mass(search.modes)
        if len(modes) > 1:
            return NutsInitialization(modes=modes)
        if not modes or not needs_fit or _has_unconfirmed_peak(model, search):
            return NutsInitialization()
        return NutsInitialization(gaussian or _fit_gaussian(model, modes[0], rng), modes)
    except (ConvergenceError, EngineError):
        return NutsInitialization()


@np.errstate(all="ignore")
def estimate_score_error(model: BaseModel, gaussian: Gaussian, rng: np.random.Generator, count: int) -> float:
    """Return the sd of the difference between the two whitened gradients at `count` draws, along the worst axis.

    It is 0 for an exact fit, about 0.3 for a regression on 25 rows, and 0.7 or more in a funnel. An error in the mean
    does not count, since it does not affect the metric. It is infinite if any draw is rejected.
    """
    noise = rng.standard_normal((count, model.dims))
    log_densities, gradients = model.log_density_gradient(gaussian.transform_noise(noise))
    error = (gaussian.whiten_gradients(gradients) + noise).std(axis=0).max()
    return float(error) if np.isfinite(error + log_densities.sum()) else np.inf


def _should_fit(model: Model) -> bool:
    if model.dims <= _SETTINGS.always_fitted_dims:
        return True
    return model.dims <= _SETTINGS.max_fitted_dims and model.data_size >= model.dims**2


def _search_modes(model: Model, rng: np.random.Generator, search: ModeSearch) -> ModeSearch:
    """Continue `search` from random starts, with more starts for as long as it finds more modes."""
    target, in_process = model.target, model.capabilities.in_process

    def generate_starts(search: ModeSearch) -> Iterator[Floats]:
        if not search.start_count and not (in_process and _is_attracted_to_funnel(model, rng)):
            yield draw_random_starts(target, _SETTINGS.starts_per_mode, rng)
        while len(search.modes) > 1:
            count = (
                min(_SETTINGS.starts_per_mode * len(search.modes), _SETTINGS.max_starts) - search.start_count
            )
            if count <= 0:
                return
            yield draw_random_starts(target, count, rng)

    # On an external engine, Stan's optimiser does the maximisation, which is not counted.
    call_budget = _SETTINGS.confirmation_calls + (get_step_budget(model.dims) if in_process else 0)
    return run_multistart(target, generate_starts, search, call_budget=call_budget)


def _is_attracted_to_funnel(model: Model, rng: np.random.Generator) -> bool:
    """Return True if one optimiser run keeps moving a parameter towards its bound, as in a centred hierarchy."""
    target, bounded, path = model.target, model.bijector.nonlinear_mask, []
    if not bounded.any():
        return False

    def evaluate_and_record(points: Floats, _rows: Ints) -> tuple[Floats, Floats]:
        path.append(points[0, bounded])
        return target.log_density(points)

    starts, max_steps = draw_random_starts(target, 1, rng), _SETTINGS.funnel_probe_steps
    result = maximize(evaluate_and_record, starts, bounded, MULTISTART.tolerance, max_steps=max_steps)
    if result.converged[0]:
        return False
    halfway, final = np.abs(path[len(path) // 2]), np.abs(result.points[0, bounded])
    return bool(((final > _SETTINGS.funnel_magnitude) & (final > halfway + _SETTINGS.funnel_growth)).any())


def _has_unconfirmed_peak(model: Model, search: ModeSearch) -> bool:
    """Return True if a start ended at a high density but not at a mode: in a funnel, on a ridge or at a gradient jump.

    A Gaussian at the best mode would miss any mass there.
    """
    if (
        not search.failures or not search.end_point_batches
    ):  # A search that ran out of budget has no end points.
        return False
    end_points = np.concatenate(search.end_point_batches)
    is_at_mode = np.any(
        [mode.compute_distances(end_points) < _SETTINGS.mode_radius for mode in search.modes], axis=0
    )
    threshold = search.get_highest_mode().log_density - _SETTINGS.relevant_depth - model.dims
    return bool((model.log_density(end_points[~is_at_mode]) > threshold).any())


def _fit_gaussian(model: Model, mode: Mode, rng: np.random.Generator) -> Gaussian | None:
    """Take a few steps of batch and match. Return None if the fit is still changing."""
    with translate_failures(model):
        start = build_laplace_gaussian(mode)
        error = estimate_score_error(model, start, rng, _SETTINGS.laplace_test_points)
        if error > _SETTINGS.max_laplace_score_error:
            start = find_full_rank_start(model, mode, None, rng)
        loop = Loop(model, BatchMatch(), rng, choose_batch_size(start))
        gaussian, _, change = loop.run_to_convergence(start, _SETTINGS.fit_steps)
    return gaussian if change < _SETTINGS.max_fit_change else None
