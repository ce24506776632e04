"""The stages of the sampling loop, from the cheapest to the most costly.

Adaptive stages
1. Refit the proposal to its own weighted draws by EM. Most posteriors pass here.
2. If one mode lacks only a tail, grow the proposal once.

Tempering stages
3. Grow the proposal with Markov chains, in up to four attempts.
4. Anneal each point from the proposal to the posterior.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.adaptation import is_efficient, refit_proposal
from bbstan.inference.multimodal.importance.checks import (
    CHECKS,
    ChainChecks,
    check_weights,
    is_edge_covered,
    run_chain_checks,
)
from bbstan.inference.multimodal.importance.growth import grow_proposal
from bbstan.inference.multimodal.importance.loop import (
    SAMPLE_SIZE,
    SamplingState,
    Stage,
    can_reach_min_ess,
    create_state,
    run_sampling_loop,
)
from bbstan.inference.multimodal.importance.sample import ImportanceSample, ImportanceSampler
from bbstan.inference.multimodal.search.peaks import Peak
from bbstan.numerics.hmc import HMC


class _AdaptiveSettings(NamedTuple):
    min_pilot_share: float = 0.002
    pilot_points_per_mode: int = 200
    pilot_points_per_mode_dim: int = 30
    min_pilot_points_per_dim: int = 100
    """The pilot sample must be large enough to fit the shape of each mode with at least min_pilot_share."""
    dominant_share: float = 0.9
    min_pilot_points: tuple[int, int] = (2000, 5000)
    """With and without a mode that has the dominant share."""
    max_pilot_points: int = 40_000
    max_pilot_elements: int = 7_500_000
    """Points times parameters: a quarter of the memory limit of a sample."""
    min_multimodal_points: int = 15_000
    """For the first sample after adaptation, since the masses will need at least this many."""
    max_points: tuple[int, int] = (30_000, 120_000)
    """With one mode, and with several."""
    max_points_per_draw: int = 5
    """Raises any limit on the points when many draws are requested."""
    check_transitions: tuple[int, int] = (6, 10)
    """For an efficient sample, under whose metric chains mix faster, and for any other."""
    min_tail_efficiency: float = 0.2
    """A proposal this efficient fits the bulk, so a failed check means that it lacks only a tail."""
    tail_points: int = 4000
    """For the round of growth, and for the first sample after it."""


class _TemperingSettings(NamedTuple):
    max_attempts: int = 4
    max_rounds: int = 5
    """Of growth, in each attempt."""
    min_frontier_rounds: int = 3
    """Chains need a few rounds to follow up the points that earlier chains found."""
    round_pilot_multiple: int = 3
    round_point_range: tuple[int, int] = (8000, 24_000)
    """The draws in a round of growth, relative to the pilot size."""
    max_uncovered_mass: float = 0.002
    """Growth stops early below this."""
    min_improvement: float = 0.8
    """An attempt is improving if it reduces the uncovered mass by this factor."""
    first_points: int = 15_000
    max_points: int = 100_000
    """A posterior without a confirmed mode gets the maximum, since its growth costs far more than a large sample."""
    growth_check_transitions: int = 16
    annealing_check_transitions: int = 32
    """Longer than in the adaptive stages, since chains mix slowly on the posteriors that get this far."""
    unreached_mass: float = 0.004
    """A funnel has no end, and about this much of its mass can lie beyond the last component and fail no check."""
    temperatures: tuple[int, ...] = (4, 12, 36)
    pilot_particles: int = 500
    target_efficiency: float = 0.3
    """Annealing uses the fewest temperatures at which a pilot run has this efficiency."""
    annealing_gradients: int = 1_200_000
    """The budget is a count and not a time, so that a seed always gives the same result."""


_ADAPTIVE, _TEMPERING = _AdaptiveSettings(), _TemperingSettings()


def run_adaptive_stages(
    peaks: list[Peak], sampler: ImportanceSampler, draws: int, rng: np.random.Generator, quick: bool
) -> SamplingState:
    """Run stage 1 from a pilot sample, and unless `quick` stage 2, which costs about three runs of NUTS."""
    stages = [Stage(_adapt_by_em, _get_adaptive_max_points, _check_edge_first)]
    if not quick:
        stages.append(Stage(_grow_tail, _get_adaptive_max_points, _check_edge_first, _is_missing_tail))
    return run_sampling_loop(
        create_state(peaks, sampler, _choose_pilot_size(sampler), rng), stages, draws, rng
    )


def run_tempering_stages(state: SamplingState, draws: int, rng: np.random.Generator) -> SamplingState:
    """Run stages 3 and 4, from the sampler of `state`."""
    state = replace(state, frontier=state.frontier[:0])
    if not state.peaks[0].confirmed:
        # This is usually a funnel, where the checks can pass with 0.5% of the mass missing. So grow first regardless.
        state = _run_growth_rounds(state, _TEMPERING.max_rounds, rng)[0]
    growth = Stage(
        _grow_and_draw,
        lambda _state, draws: max(_TEMPERING.max_points, _ADAPTIVE.max_points_per_draw * draws),
        partial(run_chain_checks, transitions=_TEMPERING.growth_check_transitions),
        should_run=lambda state: not state.is_stalled,
        get_padding=_get_funnel_padding,
    )
    annealing = Stage(
        _choose_temperatures,
        lambda state, _draws: _get_max_particles(state.sampler),
        partial(run_chain_checks, transitions=_TEMPERING.annealing_check_transitions),
    )
    stages = [
        replace(growth, max_bias=_TEMPERING.unreached_mass),
        *[growth] * (_TEMPERING.max_attempts - 1),
        annealing,
    ]
    return replace(run_sampling_loop(state, stages, draws, rng), unreached_mass=_TEMPERING.unreached_mass)


def _choose_pilot_size(sampler: ImportanceSampler) -> int:
    dims, shares = sampler.target.bijector.dims, sampler.proposal.shares
    points_per_mode = _ADAPTIVE.pilot_points_per_mode + _ADAPTIVE.pilot_points_per_mode_dim * dims
    mode_count = int((shares > _ADAPTIVE.min_pilot_share).sum())
    size = max(mode_count * points_per_mode, _ADAPTIVE.min_pilot_points_per_dim * dims)
    min_size = _ADAPTIVE.min_pilot_points[0 if shares.max() > _ADAPTIVE.dominant_share else 1]
    return int(np.clip(size, min_size, min(_ADAPTIVE.max_pilot_points, _ADAPTIVE.max_pilot_elements // dims)))


def _adapt_by_em(state: SamplingState, rng: np.random.Generator) -> SamplingState:
    """Refit the proposal up to twice, unless the pilot sample of a single mode is already efficient."""
    pilot = state.sample
    if pilot.is_degenerate or (pilot.is_unimodal and is_efficient(pilot)):
        return state
    sampler = refit_proposal(state.sampler, pilot, rng)
    second_pilot = sampler.draw_sample(len(pilot), rng)
    if not is_efficient(second_pilot):
        sampler = refit_proposal(sampler, second_pilot, rng)
    # The points so far selected this proposal, so reusing them would bias the estimate.
    size = len(pilot) if pilot.is_unimodal else max(2 * len(pilot), _ADAPTIVE.min_multimodal_points)
    return replace(state, sampler=sampler, sample=sampler.draw_sample(size, rng))


def _get_adaptive_max_points(state: SamplingState, draws: int) -> int:
    return max(
        _ADAPTIVE.max_points[0 if state.sample.is_unimodal else 1], _ADAPTIVE.max_points_per_draw * draws
    )


def _check_edge_first(
    sampler: ImportanceSampler, sample: ImportanceSample, rng: np.random.Generator
) -> ChainChecks:
    """Run the chain checks, unless there is one mode and the quick check finds nothing."""
    if sample.is_unimodal and not check_weights(sample) and is_edge_covered(sampler, sample, rng):
        return ChainChecks(sample.points[:0])
    return run_chain_checks(
        sampler, sample, rng, _ADAPTIVE.check_transitions[0 if is_efficient(sample) else 1]
    )


def _is_missing_tail(state: SamplingState) -> bool:
    sample = state.sample
    return (
        sample.is_unimodal and state.peaks[0].confirmed and sample.efficiency > _ADAPTIVE.min_tail_efficiency
    )


def _grow_tail(state: SamplingState, rng: np.random.Generator) -> SamplingState:
    sampler, frontier, _ = grow_proposal(state.sampler, state.frontier, _ADAPTIVE.tail_points, rng)
    return replace(
        state, sampler=sampler, frontier=frontier, sample=sampler.draw_sample(_ADAPTIVE.tail_points, rng)
    )


def _run_growth_rounds(
    state: SamplingState, min_rounds: int, rng: np.random.Generator
) -> tuple[SamplingState, bool]:
    """Grow the proposal until little mass is uncovered. Return the state, and whether the coverage improved."""
    sampler, frontier, uncovered_masses = state.sampler, state.frontier, []
    size = int(
        np.clip(_TEMPERING.round_pilot_multiple * _choose_pilot_size(sampler), *_TEMPERING.round_point_range)
    )
    for round_number in range(1, _TEMPERING.max_rounds + 1):
        sampler, frontier, uncovered_mass = grow_proposal(sampler, frontier, size, rng)
        uncovered_masses.append(uncovered_mass)
        if uncovered_mass < _TEMPERING.max_uncovered_mass and round_number >= min_rounds:
            break
    is_improving = uncovered_masses[-1] < _TEMPERING.min_improvement * uncovered_masses[0]
    return replace(state, sampler=sampler, frontier=frontier), is_improving


def _grow_and_draw(state: SamplingState, rng: np.random.Generator) -> SamplingState:
    state, is_improving = _run_growth_rounds(
        state, _TEMPERING.min_frontier_rounds if len(state.frontier) else 1, rng
    )
    sample = state.sampler.draw_sample(_TEMPERING.first_points, rng)
    return replace(
        state, sample=sample, is_stalled=sample.efficiency <= SAMPLE_SIZE.min_efficiency and not is_improving
    )


def _get_funnel_padding(state: SamplingState) -> int:
    shortfall = _TEMPERING.max_points - len(state.sample)
    return shortfall if not state.peaks[0].confirmed and shortfall >= _TEMPERING.first_points else 0


def _get_max_particles(sampler: ImportanceSampler) -> int:
    return _TEMPERING.annealing_gradients // (sampler.temperatures * HMC.leapfrog_steps)


def _choose_temperatures(state: SamplingState, rng: np.random.Generator) -> SamplingState:
    """Anneal with the fewest temperatures that make a pilot run efficient."""
    for temperatures in _TEMPERING.temperatures:
        sampler = replace(state.sampler, temperatures=temperatures)
        sample = sampler.draw_sample(_TEMPERING.pilot_particles, rng, assign_basins=False)
        if sample.efficiency > _TEMPERING.target_efficiency:
            break
    # If the budget cannot suffice, the pilot remains the sample, and fails the check of its size.
    if can_reach_min_ess(sample, _get_max_particles(sampler)):
        sample = sampler.draw_sample(2 * CHECKS.min_ess, rng)
    return replace(state, sampler=sampler, sample=sample)
