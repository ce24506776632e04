"""The default starting Gaussian of a variational fit."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from bbstan.inference.variational.algorithms import BatchMatch
from bbstan.inference.variational.loop import (
    LOOP,
    DivergedSignal,
    Loop,
    choose_batch_size,
    draw_balanced_noise,
)
from bbstan.model.base import BaseModel
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.gaussian import Gaussian, is_adequate_fit
from bbstan.numerics.optimization import Mode, draw_random_starts
from bbstan.numerics.optimization.maximize import maximize
from bbstan.numerics.optimization.mode import build_laplace_gaussian


class _StartSettings(NamedTuple):
    initial_radius: float = 0.5
    initial_sd: float = 0.3
    """On the unconstrained scale. Together they keep the first draws inside Stan's default range."""
    draw_count: int = 16
    """The fixed draws of the mean-field ELBO: the fewest that `draw_balanced_noise` standardises."""
    max_rounds: int = 12
    steps_per_round: int = 40
    """Short rounds rewhiten often, which is the only preconditioning."""
    tolerance: float = 0.02
    """In sds, for each round."""
    converged_change: float = 1.0
    stalled_change: float = 0.01
    """In sds. The rounds stop at a change below the first if the optimiser converged, and otherwise the second."""
    nonfinite_shrinkage: float = 5.0
    """Divides the sds when a draw is outside the support."""
    warmup_steps: int = 8
    """Of batch and match, for each candidate. They double without a mode, so that a flat ridge becomes evident."""
    max_hierarchy_misfit: float = 5.0
    """The sd of the log importance ratios up to which a hierarchy's Gaussian needs no other candidate. It is already
    centred on the mass, where a joint mode may not be."""


_SETTINGS = _StartSettings()


def _evaluate_fixed_elbo(
    model: BaseModel, basis: Gaussian, noise: Floats, parameters: Floats, _rows: Ints
) -> tuple[Floats, Floats]:
    """Return the mean-field ELBO on fixed noise and its gradient, at one row of locations and log sds in `basis`."""
    location, log_sds = np.split(parameters[0], 2)
    offsets = noise * np.exp(log_sds)
    log_densities, gradients = model.log_density_gradient(basis.transform_noise(location + offsets))
    gradients = basis.whiten_gradients(gradients)
    elbo_gradient = np.concatenate([gradients.mean(axis=0), (gradients * offsets).mean(axis=0) + 1])
    return np.array([log_densities.mean() + log_sds.sum()]), elbo_gradient[None]


@np.errstate(all="ignore")
def find_mean_field_start(model: BaseModel, point: Floats | None, rng: np.random.Generator) -> Gaussian:
    """Maximise the mean-field ELBO with fixed noise (Giordano, Ingram and Broderick, 2024).

    This needs no mode and no Hessian. The entropy term keeps it out of a funnel's neck, where the density is highest
    and which the algorithms would take thousands of steps to leave.
    """
    if point is None:
        point = draw_random_starts(model.target, 1, rng, _SETTINGS.initial_radius)[0]
    q = Gaussian(point, np.full(model.dims, _SETTINGS.initial_sd))
    noise, origin = draw_balanced_noise(rng, _SETTINGS.draw_count, q), np.zeros((1, 2 * model.dims))
    is_log_sd = np.arange(2 * model.dims) >= model.dims
    for _ in range(_SETTINGS.max_rounds):
        objective = partial(_evaluate_fixed_elbo, model, q, noise)
        result = maximize(
            objective, origin, is_log_sd, _SETTINGS.tolerance, max_steps=_SETTINGS.steps_per_round
        )
        if not np.isfinite(result.log_densities[0]):
            q = Gaussian(q.location, q.scale / _SETTINGS.nonfinite_shrinkage)
            continue
        location, log_sds = np.split(result.points[0], 2)
        previous, q = q, q.compose_with(Gaussian(location, np.exp(log_sds)))
        if not q.is_representable:
            raise DivergedSignal(previous)
        if q.measure_change(previous) < (
            _SETTINGS.converged_change if result.converged[0] else _SETTINGS.stalled_change
        ):
            break
    return q


@np.errstate(all="ignore")
def _sample_log_ratios(model: BaseModel, q: Gaussian, rng: np.random.Generator) -> Floats:
    noise = draw_balanced_noise(rng, choose_batch_size(q), q)
    return model.log_density(q.transform_noise(noise)) - q.compute_log_density(noise)


@np.errstate(all="ignore")
def find_full_rank_start(
    model: BaseModel,
    mode: Mode | None,
    point: Floats | None,
    rng: np.random.Generator,
    is_hierarchy: bool = False,
) -> Gaussian:
    """Return the Laplace approximation if it fits. Otherwise warm up it and the mean-field start, and pick one."""
    candidates = []
    if mode:
        laplace = build_laplace_gaussian(mode)
        log_ratios = _sample_log_ratios(model, laplace, rng)
        if is_adequate_fit(log_ratios) or (
            is_hierarchy and log_ratios.std() < _SETTINGS.max_hierarchy_misfit
        ):
            return laplace
        candidates.append(Gaussian(laplace.location, laplace.scale / 2))
    mean_field = find_mean_field_start(model, point, rng)
    candidates.append(Gaussian(mean_field.location, np.diag(mean_field.scale)))
    warmed_up, steps = [], _SETTINGS.warmup_steps * (1 if mode else 2)
    for q in candidates:
        with suppress(DivergedSignal):
            loop = Loop(model, BatchMatch(), rng, choose_batch_size(q))
            warmed_up.append(loop.run_round(q, steps, LOOP.polynomial_decay))
    # A few points in a funnel's neck can dominate the ELBO, but not the median.
    return max(warmed_up or candidates, key=lambda q: np.median(_sample_log_ratios(model, q, rng)))
