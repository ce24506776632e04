"""`sample`: validate the arguments, choose the sampler and its initialisation, and collect the chains."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bbstan.engines.sampling import Chains
from bbstan.errors import UnsupportedModelError
from bbstan.inference.inits import Inits, draw_init_points
from bbstan.inference.nuts.initialization import NutsInitialization, find_initialization
from bbstan.inference.nuts.result import NutsDraws
from bbstan.inference.nuts.sampler import STAN_MAX_TREEDEPTH, STAN_WARMUP, NutsSampler
from bbstan.inference.nuts.selection import (
    TransportAttempt,
    create_pilot,
    should_search_joint_modes,
    try_flow_sampler,
    try_transport_sampler,
)
from bbstan.model.hierarchy.hyperparameters import find_effect_limits
from bbstan.model.hierarchy.search import is_far_above
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.stan import Model, require_stan_model
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.runs import Trace
from bbstan.results.draws import build_draws_fields
from bbstan.runtime.seeds import create_random_stream, resolve_seed
from bbstan.runtime.validation import MAX_DRAWS, validate_integer, validate_real

_MAX_CHAINS, _MAX_TREEDEPTH = 1000, 30


def sample(
    model: Model,
    draws: int = 4000,
    seed: int | None = None,
    *,
    chains: int = 4,
    warmup: int | None = None,
    adapt_delta: float | None = None,
    max_treedepth: int = 10,
    inits: Inits | None = None,
) -> NutsDraws:
    """Draw from the posterior by MCMC.

    A hierarchical program, in any parameterisation, gets the transport sampler. It proposes the scales from their
    marginal posterior, and moves the effects with them, so it has no funnel. If the effects are far from Gaussian, the
    flow sampler runs instead: Hamiltonian Monte Carlo in coordinates that it learns during its warm-up.

    Otherwise Stan's No-U-Turn sampler runs (Hoffman and Gelman, 2014). Its chains start from a variational fit, whose
    covariance is their metric, and need almost no warm-up. Where that fit is poor or the model is large, Stan adapts as
    usual. If a quick search finds several modes, chains start in each. The draws are exact MCMC in every case.

    Parameters
    ----------
    model : Model
    draws : int
        In all chains together.
    seed : int, optional
        By default one is drawn and reported.
    chains : int
    warmup : int, optional
        Iterations for each chain. Giving it runs NUTS with Stan's own adaptation, with no search and no fit.
    adapt_delta : float, optional
        The mean acceptance probability to aim for. Raise it towards 1 against divergences. By default it is
        about Stan's 0.8: lower where the posterior is so nearly Gaussian that long steps are safe, and higher where
        it is far from that. Giving it selects NUTS.
    max_treedepth : int
        A transition takes at most 2 to this power leapfrog steps. Any value but the default selects NUTS.
    inits : mapping, list of mappings or function, optional
        Parameter values to start from: for all chains, for each in turn, or drawn by ``inits(rng)``. Giving them
        runs Stan's own adaptation too.

    Returns
    -------
    NutsDraws
        The chains, one after another. Its summary has R-hat and effective sample sizes, `sampler` is "nuts",
        "transport" or "flow", and `problems` lists the diagnostics that fail.

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> bbstan.sample(model, seed=1).problems
    []
    """
    require_stan_model(model)
    draws, seed = model.validate_draw_count(draws), resolve_seed(seed)
    chains = min(validate_integer("chains", chains, 1, _MAX_CHAINS), draws)
    max_treedepth = validate_integer("max_treedepth", max_treedepth, 1, _MAX_TREEDEPTH)
    if adapt_delta is not None:
        adapt_delta = validate_real("adapt_delta", adapt_delta, 0, 1, ends=False)
    if model.dims == 0:
        raise UnsupportedModelError(f"{model.name} has no parameters, so there is nothing to sample.")
    if warmup is None and inits is None:
        return sample_automatically(model, draws, seed, chains, adapt_delta, max_treedepth)

    warmup = STAN_WARMUP if warmup is None else validate_integer("warmup", warmup, 1, MAX_DRAWS)
    sampler = NutsSampler(
        model, chains, math.ceil(draws / chains), create_random_stream(seed), adapt_delta, max_treedepth
    )
    if inits is None:
        result = sampler.run_from_random(warmup)
    else:
        result = sampler.run_from_points(draw_init_points(model, inits, chains, sampler.rng), warmup)
    return _build_result(sampler, result, draws, seed, warmup, inits, adaptation=sampler.adaptation)


def sample_automatically(
    model: Model,
    draws: int,
    seed: int,
    chains: int = 4,
    adapt_delta: float | None = None,
    max_treedepth: int = STAN_MAX_TREEDEPTH,
    get_gaussian: Callable[[], Gaussian | None] = lambda: None,
) -> NutsDraws:
    """Run `sample` with validated settings. `get_gaussian` may supply NUTS with an existing variational fit."""
    sampler = NutsSampler(
        model, chains, math.ceil(draws / chains), create_random_stream(seed), adapt_delta, max_treedepth
    )
    has_nuts_options = adapt_delta is not None or max_treedepth != STAN_MAX_TREEDEPTH
    # On CmdStan every batch of gradients, and every window of a warm-up, starts a process.
    if not has_nuts_options and model.capabilities.in_process and find_group_effects(model):
        return _sample_hierarchy(sampler, draws, seed)
    return _sample_from_initialization(sampler, find_initialization(model, seed, get_gaussian()), draws, seed)


def _sample_hierarchy(sampler: NutsSampler, draws: int, seed: int) -> NutsDraws:
    """Try the transport sampler, then the flow sampler, and then NUTS."""
    model, chains, pilot = sampler.model, sampler.chains, create_pilot(sampler.model, seed)
    attempt = try_transport_sampler(pilot, chains, sampler.draws, seed)
    if result := _build_transport_result(sampler, attempt, draws, seed):
        return result
    mode_points = attempt.mode_points
    if mode_points is None and (outlier_points := pilot.find_outlier_mode_points()) is not None:
        mode_points = outlier_points
    elif mode_points is not None or should_search_joint_modes(pilot):
        initialization = find_initialization(model, seed, needs_fit=False)
        joint_points = np.array([mode.point for mode in initialization.modes])
        # The joint search can miss the mode in which an outlying group has a large effect.
        if len(joint_points) > 1 and (
            mode_points is None or not is_far_above(model, mode_points[0], joint_points)
        ):
            if not pilot.jumps:
                return _sample_from_initialization(sampler, initialization, draws, seed)
            mode_points = joint_points
    if mode_points is not None:
        # R-hat then shows whether the chains move between the modes.
        pilot = replace(pilot, starts=mode_points)
    trace = try_flow_sampler(pilot, chains, sampler.draws, seed)
    adaptation = "flow" if isinstance(trace, Trace) else "stan"
    result = _build_result(sampler, trace, draws, seed, adaptation=adaptation) if trace else None
    if attempt.is_too_costly and (result is None or result.has_funnel):
        # Only the transport sampler removes a funnel, so it is worth more than was assumed.
        retry = try_transport_sampler(pilot, chains, sampler.draws, seed, is_retry=True)
        result = _build_transport_result(sampler, retry, draws, seed) or result
    if result:
        return result
    run = sampler.run_from_points(pilot.get_dispersed_starts(chains))
    return _build_result(sampler, run, draws, seed, adaptation=sampler.adaptation)


def _build_transport_result(
    sampler: NutsSampler, attempt: TransportAttempt, draws: int, seed: int
) -> NutsDraws | None:
    if attempt.trace is None:
        return None
    adaptation = "pilot" if isinstance(attempt.trace, Trace) else "transport"
    return _build_result(
        sampler,
        attempt.trace,
        draws,
        seed,
        adaptation=adaptation,
        tail_mass=attempt.tail_mass,
        mode_visits=attempt.mode_visits,
    )


def _sample_from_initialization(
    sampler: NutsSampler, initialization: NutsInitialization, draws: int, seed: int
) -> NutsDraws:
    result = sampler.run_chains(initialization)
    visits = initialization.compute_mode_visits(result.points) if len(initialization.modes) > 1 else None
    return _build_result(sampler, result, draws, seed, adaptation=sampler.adaptation, mode_visits=visits)


def _build_result(
    sampler: NutsSampler,
    run: Chains | Trace,
    draws: int,
    seed: int,
    warmup: int | None = None,
    inits: Inits | None = None,
    **fields: Any,
) -> NutsDraws:
    """`fields` are those of `NutsDraws` that depend on which sampler ran."""
    model, chains = sampler.model, sampler.chains
    # Chains of equal length come first and the remainder last, so that `by_chain` can reshape the draws.
    chain_length, remainder = divmod(draws, chains)
    points = run.points[:, :chain_length].reshape(-1, model.dims)
    if remainder:
        points = np.concatenate([points, run.points[:remainder, -1]])
    settings = {
        "draws": draws,
        "chains": chains,
        "warmup": warmup,
        "adapt_delta": sampler.adapt_delta,
        "max_treedepth": sampler.max_treedepth,
        "inits": inits,
    }
    fields |= build_draws_fields("sample", model, model.compute_outputs(points, seed), seed, settings)
    if isinstance(run, Trace):
        # Later methods evaluate Stan's own density at these points, which is not finite where an effect has rounded.
        points = points.clip(*find_effect_limits(model))
    return NutsDraws(**fields, points=points, statistics=dict(run.statistics))
