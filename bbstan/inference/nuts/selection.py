"""Attempts at each sampler of hierarchies. One that does not suit the program returns no draws."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bbstan.analysis.multimodality import has_multimodal_syntax
from bbstan.engines.sampling import Chains
from bbstan.errors import OPTIONAL_STEP_ERRORS, ConvergenceError
from bbstan.inference.nuts.budget import Budget
from bbstan.inference.nuts.near_gaussian import try_nuts_from_pilot, try_nuts_from_transport
from bbstan.inference.nuts.pilot import FULL_PILOT_CHAINS, NutsPilot
from bbstan.inference.nuts.sampler import STAN_WARMUP
from bbstan.model.hierarchy.hyperparameters import (
    build_hierarchy_target,
    build_laplace_marginal,
    estimate_gradient_cost,
    find_global_hyperparameters,
    has_product_of_effects,
)
from bbstan.model.hierarchy.jumps import find_effect_jumps
from bbstan.model.hierarchy.search import search_from_starts, search_hierarchy
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.flow.sampler import FlowSampler
from bbstan.numerics.polynomial import count_coefficients
from bbstan.numerics.runs import Trace
from bbstan.numerics.transport.marginal import LaplaceMarginal, Maximum
from bbstan.numerics.transport.sampler import TransportSampler
from bbstan.numerics.transport.search import require_converged
from bbstan.runtime.console import show_progress
from bbstan.runtime.seeds import create_random_stream

_MIN_SEARCHED_COST = 1e6
"""In microseconds, for the gradients of Stan's default run. The search for joint modes can take 0.4 s however cheap the
gradient."""
_MIN_SETUP_CONDITIONALS = 25
"""Set-up takes at least this many conditional modes for each coefficient of a quadratic in the hyperparameters."""
_PILOT_STREAM, _TRANSPORT_STREAM, _FLOW_STREAM = 5, 6, 7
_STAN_TRANSITIONS = 4 * 2 * STAN_WARMUP


class TransportAttempt(NamedTuple):
    trace: Trace | Chains | None = None
    """None if another sampler must run. `Chains` are those of NUTS, which the transport sampler has only tuned."""
    tail_mass: float | None = None
    mode_visits: Floats | None = None
    """As in `NutsDraws`."""
    mode_points: Floats | None = None
    """If there is no trace, a point in each mode with mass, the heaviest first. None if random starts will do."""
    is_too_costly: bool = False
    """Whether a larger budget might give a trace."""


def create_pilot(model: Model, seed: int) -> NutsPilot:
    return NutsPilot(model, create_random_stream(seed, _PILOT_STREAM))


def should_search_joint_modes(pilot: NutsPilot) -> bool:
    """Return True if a hierarchy may well have several modes, or if a search for them costs little beside NUTS."""
    stan_cost = _STAN_TRANSITIONS * pilot.estimate_steps() * estimate_gradient_cost(pilot.model)
    return stan_cost >= _MIN_SEARCHED_COST or has_multimodal_syntax(pilot.model.program)


def try_transport_sampler(
    pilot: NutsPilot, chains: int, draws: int, seed: int, is_retry: bool = False
) -> TransportAttempt:
    """Take `draws` draws a chain, if the pilot's model is a hierarchy that the transport sampler suits."""
    model = pilot.model
    budget = Budget(pilot, estimate_gradient_cost(model), draws, is_retry)
    rng, mode_points, maxima = create_random_stream(seed, _TRANSPORT_STREAM), None, list[Maximum]()
    with suppress(*OPTIONAL_STEP_ERRORS, np.linalg.LinAlgError):
        # On CmdStan every batch of gradients starts a process.
        is_suitable = model.capabilities.in_process and not has_product_of_effects(model)
        if is_suitable and (marginal := build_laplace_marginal(model)):
            with show_progress("sampling", None):
                marginal, maxima = _search_maxima(marginal, budget, rng)
                if len(maxima) > 1 or marginal.outlier_free_scale is not None:
                    mode_points = np.concatenate([marginal.join_maximum(maximum) for maximum in maxima])
                return _run_transport(TransportSampler(marginal, maxima, chains, draws, rng), budget)
    if maxima and not maxima[0].are_latents_converged:
        # The other samplers would run for minutes on the ridge there.
        require_converged(maxima)
    return TransportAttempt(mode_points=mode_points, is_too_costly=budget.has_refused_start)


def _search_maxima(
    marginal: LaplaceMarginal, budget: Budget, rng: np.random.Generator
) -> tuple[LaplaceMarginal, list[Maximum]]:
    """Return the marginal, which charges its evaluations to `budget`, and its maxima."""
    min_count = _MIN_SETUP_CONDITIONALS * count_coefficients(len(marginal.hyperparameters), 2)
    if marginal.outlier_free_scale is not None:
        # No other sampler would find the mode in which a distant group has a large effect, so no budget applies.
        with suppress(ConvergenceError):
            marginal, maxima = search_hierarchy(budget.pilot.model, marginal)
            return marginal.with_meter(budget.charge_setup_cost), maxima
    budget.require_setup_cost(min_count * marginal.conditional_cost)
    try:
        marginal, maxima = search_hierarchy(budget.pilot.model, marginal, budget.charge_setup_cost)
    except ConvergenceError:
        # Newton's method can fail far from the mass. The flow sampler needs these chains if it fails again.
        starts = budget.pilot.run_chains(FULL_PILOT_CHAINS).points[:, -1]
        return search_from_starts(
            budget.pilot.model, marginal.with_meter(budget.charge_setup_cost), rng, starts
        )
    return marginal.with_meter(budget.charge_setup_cost), maxima


def _run_transport(sampler: TransportSampler, budget: Budget) -> TransportAttempt:
    budget.is_setting_up = False
    if find_effect_jumps(budget.pilot.model, sampler.state.points):
        raise ConvergenceError("An effect has several modes given the other parameters.")
    if nuts_chains := try_nuts_from_transport(budget.pilot.model, sampler):
        return TransportAttempt(nuts_chains)
    # No other sampler moves between modes, so with several there is no cheaper one.
    has_one_mode = len(sampler.partition.maxima) == 1
    trace = sampler.run_chains(budget.is_cheaper_than_flow) if has_one_mode else sampler.run_chains()
    return TransportAttempt(trace, sampler.tail_mass, sampler.compute_mode_visits(trace.points))


def try_flow_sampler(pilot: NutsPilot, chains: int, draws: int, seed: int) -> Trace | Chains | None:
    """Take `draws` draws a chain, unless the pilot's chains or the sampler's runs do not come to agree.

    `Chains` are those of NUTS, where that is faster.
    """
    model, rng = pilot.model, create_random_stream(seed, _FLOW_STREAM)
    with show_progress("sampling", None), suppress(ConvergenceError, np.linalg.LinAlgError):
        if window := pilot.run_until_agreement(chains):
            return (
                try_nuts_from_pilot(pilot, window, chains, draws)
                or FlowSampler(
                    build_hierarchy_target(model),
                    find_global_hyperparameters(model),
                    window.points,
                    chains,
                    draws,
                    rng,
                    pilot.jumps,
                ).run_chains()
            )
    return None
