"""NUTS for a hierarchy with no funnel, where it is faster than the samplers of hierarchies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bbstan.engines.sampling import Chains
from bbstan.inference.nuts.pilot import NutsPilot
from bbstan.inference.nuts.sampler import STEP_SIZES, NutsSampler, StepSize
from bbstan.model.hierarchy.hyperparameters import find_global_hyperparameters
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.chain_diagnostics import compute_chain_diagnostics
from bbstan.numerics.flow.fitting import fit_linear_layer
from bbstan.numerics.runs import estimate_ess_if_failing
from bbstan.numerics.transport.sampler import TransportSampler


class _NearGaussianSettings(NamedTuple):
    metric_draws: int = 200
    """Of the transport sampler."""
    min_draws: int = 2000
    """In all chains. A shorter run would not repay those draws and the search for a step size."""
    max_dense_dims: int = 30
    max_score_error: float = 1.1
    """The mean absolute difference from a Gaussian's whitened gradient. A strong correlation gives more."""
    max_hyperparameter_error: float = 0.62
    """The same in a hyperparameter. A funnel gives about 1."""
    max_energy_variance: float = 10.0
    """The dimension times the fourth power of the step size. A longer step is rejected too often even in a Gaussian."""
    min_efficiency: float = 0.6
    """Effective draws of the hyperparameters for each draw. A slower run may have missed the neck of a funnel."""


_SETTINGS = _NearGaussianSettings()


def _fit_inverse_metric(points: Floats, gradients: Floats, hyperparameters: Ints) -> tuple[Floats, Floats]:
    """Return a dense or diagonal inverse metric, and each coordinate's score error under it."""
    if points.shape[1] > _SETTINGS.max_dense_dims:
        inverse_metric = points.std(axis=0) / gradients.std(axis=0)
        score_errors = (gradients * inverse_metric + points) / np.sqrt(inverse_metric)
    else:
        layer = fit_linear_layer(points, gradients, hyperparameters)
        root = layer.transform_noise(np.eye(points.shape[1])) - layer.means
        inverse_metric, score_errors = root.T @ root, layer.pull_gradients(gradients) + layer.to_noise(points)
    return inverse_metric, np.abs(score_errors - score_errors.mean(axis=0)).mean(axis=0)


def _list_step_sizes(dims: int, max_leapfrog_count: float) -> list[StepSize]:
    """The longest step is only for a Gaussian."""
    return [
        step
        for step in STEP_SIZES[1:]
        if dims * step.size**4 < _SETTINGS.max_energy_variance and step.leapfrog_count < max_leapfrog_count
    ]


@np.errstate(all="ignore")
def _try_nuts(
    sampler: NutsSampler, points: Floats, hyperparameters: Ints, steps: Sequence[StepSize]
) -> Chains | None:
    """Run under a metric from `points`, of shape (draws, runs, dims), unless they or the run show a funnel."""
    starts, points = np.resize(points[-1], (sampler.chains, points.shape[2])), np.concatenate(points)
    inverse_metric, errors = _fit_inverse_metric(
        points, sampler.model.log_density_gradient(points)[1], hyperparameters
    )
    if not (
        errors[hyperparameters].max() < _SETTINGS.max_hyperparameter_error
        and errors.max() < _SETTINGS.max_score_error
    ):
        return None
    chains = sampler.run_with_step_sizes(starts, inverse_metric, steps)
    if chains is None or estimate_ess_if_failing(chains.points) is not None:
        return None
    ess = compute_chain_diagnostics(chains.points[..., hyperparameters], with_mcse=False)["ess_bulk"].min()
    return chains if ess > _SETTINGS.min_efficiency * sampler.chains * sampler.draws else None


@np.errstate(all="ignore")
def try_nuts_from_transport(model: Model, transport: TransportSampler) -> Chains | None:
    """Run NUTS in place of `transport`, if its draws are nearly Gaussian and NUTS would cost less.

    Those draws reach into any funnel. A pilot of NUTS could stay outside it, and never diverge.
    """
    steps = _list_step_sizes(model.dims, transport.cost / transport.marginal.gradient_cost)
    # With Gaussian effects the transport sampler's draws are nearly independent, and give better covariances.
    is_promising = steps and not transport.tuning.is_gaussian and len(transport.partition.maxima) == 1
    if not is_promising or transport.chains * transport.draws < _SETTINGS.min_draws:
        return None
    transition_count = math.ceil(_SETTINGS.metric_draws / len(transport.state.points))
    points = np.array([state.points.copy() for state in transport.iter_states(transition_count)])
    sampler = NutsSampler(model, transport.chains, transport.draws, transport.rng)
    return _try_nuts(sampler, points, transport.marginal.hyperparameters, steps)


def try_nuts_from_pilot(pilot: NutsPilot, window: Chains, chains: int, draws: int) -> Chains | None:
    """Run NUTS in place of the flow sampler, if the pilot's last `window` is nearly Gaussian."""
    model, hyperparameters = pilot.model, find_global_hyperparameters(pilot.model)
    if pilot.jumps or window.diverged or not len(hyperparameters):
        return None
    sampler, steps = NutsSampler(model, chains, draws, pilot.rng), _list_step_sizes(model.dims, np.inf)
    return _try_nuts(sampler, window.points.swapaxes(0, 1), hyperparameters, steps)
