"""The posterior at unit weights, which gives the bags their starts and their tuning."""

from dataclasses import dataclass

import numpy as np

from bbstan.inference.bagged.bags import compute_max_r_hat
from bbstan.inference.bagged.thresholds import THRESHOLDS
from bbstan.inference.nuts import NutsSampler, find_initialization, sample_automatically
from bbstan.inference.nuts.selection import create_pilot, try_transport_sampler
from bbstan.model.hierarchy.hyperparameters import find_hyperparameters
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.chain_diagnostics import compute_chain_diagnostics
from bbstan.runtime.seeds import create_random_stream

_CHAINS, _DRAWS = 4, 250
_STREAM = 21


@dataclass(frozen=True)
class FullDataFit:
    """A short run of MCMC on the program as it is written."""

    points: Floats
    """Unconstrained, of shape (chains, draws, dims)."""
    inverse_metric: Floats
    step_size: float
    autocorrelation_time: float
    """Transitions for each effective draw, in the slowest coordinate."""
    r_hat: float
    hyperparameters: Ints | None = None
    """If the bags need the transport sampler, the coordinates of the scales. NUTS is then untuned."""

    @property
    def converged(self) -> bool:
        return self.r_hat <= THRESHOLDS.max_r_hat


def draw_posterior_points(model: Model, seed: int) -> Floats:
    """Return rows of unconstrained draws, from a short run of `sample`."""
    return sample_automatically(model, _CHAINS * _DRAWS, seed, _CHAINS).points


def fit_full_data(model: Model, seed: int) -> FullDataFit:
    """Run NUTS as `sample` does. If it fails on a hierarchy, run the transport sampler."""
    sampler = NutsSampler(model, _CHAINS, _DRAWS, create_random_stream(seed, _STREAM))
    chains = sampler.run_chains(find_initialization(model, seed))
    r_hat = compute_max_r_hat(chains.points)
    has_failed = chains.diverged or r_hat > THRESHOLDS.max_full_data_r_hat
    if has_failed and (
        trace := try_transport_sampler(create_pilot(model, seed), _CHAINS, _DRAWS, seed).trace
    ):
        points = trace.points
        return FullDataFit(
            points, points.var(axis=(0, 1)), 1.0, 1.0, compute_max_r_hat(points), find_hyperparameters(model)
        )
    diagnostics = compute_chain_diagnostics(chains.points, with_mcse=False)
    effective_draws = np.nan_to_num(diagnostics["ess_bulk"], nan=1.0).min()
    step_size = float(np.median(chains.statistics["stepsize__"]))
    if sampler.adaptation == "stan":
        # The posterior is far from a Gaussian, and weights can make some regions of it narrower.
        step_size *= 0.8
    return FullDataFit(
        points=chains.points,
        inverse_metric=np.median(chains.inverse_metrics, axis=0),
        step_size=step_size,
        autocorrelation_time=float(_CHAINS * _DRAWS / effective_draws),
        r_hat=r_hat,
    )
