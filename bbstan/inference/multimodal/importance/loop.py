"""The sampling loop. Each stage adapts the proposal, and the loop then extends the sample, checks it and may stop.

To add a way of improving the proposal, write a `Stage` and list it in `stages.py`. It cannot bias a result, provided
that its `adapt` returns a sample that was drawn after the last change to the proposal.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.basins import Basins
from bbstan.inference.multimodal.importance.checks import CHECKS, ChainChecks, find_failure
from bbstan.inference.multimodal.importance.proposal import build_initial_proposal
from bbstan.inference.multimodal.importance.sample import ImportanceSample, ImportanceSampler
from bbstan.inference.multimodal.search.peaks import Peak
from bbstan.numerics.arrays import Floats
from bbstan.numerics.psis import PARETO
from bbstan.numerics.target import Target
from bbstan.results.diagnostics import Diagnostic


class SampleSizeSettings(NamedTuple):
    min_efficiency: float = 0.05
    """Effective draws per point. Below this, a better proposal is cheaper than more plain points."""
    max_elements: int = 30_000_000
    """Points times parameters, which bounds the memory at 240 MB."""
    unimodal_ess_per_draw: float = 1.2
    min_unimodal_ess: float = 3000.0
    """With one mode, few draws should be duplicates, and the sample should pass the check of its size with a margin."""
    multimodal_ess_per_draw: float = 4.0
    min_multimodal_ess: float = 10_000.0
    target_mass_se: float = 0.0013
    """With several modes, probabilities are the purpose of the run, and get more precision."""
    target_top_share: float = 0.005
    """Half of the limit that the checks set."""
    max_extensions: int = 5
    growth_margin: float = 1.1
    """An extension overshoots the estimated size by this factor, so that another is seldom needed."""
    max_extension_factor: float = 3.0
    """An extension adds at most this multiple of the current size, since the estimate is noisy."""
    uncertain_k_size: int = 40_000
    uncertain_k_growth: float = 3.0
    """In a smaller sample a high Pareto k may be noise, so the sample grows by this factor."""
    heavy_tail_size: int = 5000
    heavy_tail_top_share: float = 0.015
    """A sample of this size with a high Pareto k and this top share would fail at any size."""
    leak_factor: float = 3.0
    """Short chains reach only the near part of a missed region, so its mass is taken as this multiple of the leak."""
    max_conclusive_bias: float = 0.0025
    """With a smaller `bias_bound`, more work would not change a mass noticeably."""


SAMPLE_SIZE = SampleSizeSettings()


@dataclass(frozen=True)
class SamplingState:
    peaks: list[Peak]
    """The peak of each of the sampler's modes."""
    sampler: ImportanceSampler
    sample: ImportanceSample
    checks: ChainChecks
    frontier: Floats
    """Points that earlier chains visited, from which the proposal can grow."""
    is_stalled: bool = False
    """Whether the proposal is inefficient and growth has stopped improving it."""
    unreached_mass: float = 0.0
    """An allowance for mass that the chains cannot reach either."""

    @cached_property
    def failure(self) -> Diagnostic | None:
        return find_failure(self.sampler, self.sample, self.checks)

    @property
    def bias_bound(self) -> float:
        """The share of the mass that may be misplaced in ways that the variance of the weights does not show."""
        return SAMPLE_SIZE.leak_factor * self.checks.leak + self.sample.top_share + self.unreached_mass

    @property
    def is_conclusive(self) -> bool:
        """Whether the checks pass by a wide margin. With one mode there are no masses, so passing is enough."""
        return not self.failure and (
            self.bias_bound <= SAMPLE_SIZE.max_conclusive_bias or self.sample.is_unimodal
        )


@dataclass(frozen=True)
class Stage:
    """The parts that make up one iteration of `run_sampling_loop`."""

    adapt: Callable[[SamplingState, np.random.Generator], SamplingState]
    """Updates the sampler, and draws a first sample from it."""
    get_max_points: Callable[[SamplingState, int], int]
    """The size to which that sample may be extended, given the number of draws."""
    check: Callable[[ImportanceSampler, ImportanceSample, np.random.Generator], ChainChecks]
    should_run: Callable[[SamplingState], bool] = lambda _state: True
    max_bias: float = np.inf
    """A sample that passes the checks is accepted only if its `bias_bound` is below this."""
    get_padding: Callable[[SamplingState], int] = lambda _state: 0
    """The number of points to add to an accepted sample, whose weights must then pass the checks again."""


def create_sampler(target: Target, peaks: list[Peak], rng: np.random.Generator) -> ImportanceSampler:
    modes = [peak.mode for peak in peaks]
    return ImportanceSampler(target, Basins(modes, build_initial_proposal(target, modes, rng)))


def create_state(
    peaks: list[Peak], sampler: ImportanceSampler, point_count: int, rng: np.random.Generator
) -> SamplingState:
    """Return a state with an unchecked sample of `point_count` points."""
    sample = sampler.draw_sample(point_count, rng)
    return SamplingState(peaks, sampler, sample, ChainChecks(sample.points[:0]), frontier=sample.points[:0])


def run_sampling_loop(
    state: SamplingState, stages: Iterable[Stage], draws: int, rng: np.random.Generator
) -> SamplingState:
    """Run `stages` in order until one's sample is accepted. If none is, return the state of the last that ran."""
    for stage in stages:
        if not stage.should_run(state):
            continue
        state = stage.adapt(state, rng)
        sample = _extend_sample(state.sampler, state.sample, draws, stage.get_max_points(state, draws), rng)
        checks = stage.check(state.sampler, sample, rng)
        frontier = np.concatenate([state.frontier, checks.escaped_points])
        state = replace(state, sample=sample, checks=checks, frontier=frontier)
        if state.failure or state.bias_bound >= stage.max_bias:
            continue
        if padding := stage.get_padding(state):
            state = replace(state, sample=sample + state.sampler.draw_sample(padding, rng))
        if not state.failure:
            break
    return state


def can_reach_min_ess(sample: ImportanceSample, max_points: int) -> bool:
    """Return False if `max_points` points of this efficiency would be far short of the minimum effective size."""
    return sample.efficiency * max_points >= CHECKS.min_ess / 2


def _extend_sample(
    sampler: ImportanceSampler,
    sample: ImportanceSample,
    draws: int,
    max_points: int,
    rng: np.random.Generator,
) -> ImportanceSample:
    """Add points until the masses are precise and few of the draws will be duplicates, unless that is out of reach."""
    settings = SAMPLE_SIZE
    if sample.is_degenerate or (not sampler.temperatures and sample.efficiency <= settings.min_efficiency):
        return sample
    max_points = min(max_points, settings.max_elements // sample.points.shape[1])
    if sample.is_unimodal:
        target_ess = max(settings.unimodal_ess_per_draw * draws, settings.min_unimodal_ess)
    else:
        target_ess = max(settings.multimodal_ess_per_draw * draws, settings.min_multimodal_ess)
    for _ in range(settings.max_extensions):
        size, has_high_k = len(sample), sample.pareto_k > PARETO.max_reliable_k
        growth = max(
            target_ess / sample.ess,
            (sample.estimate_masses(sampler.mode_count)[1].max() / settings.target_mass_se) ** 2,
            (sample.top_share / settings.target_top_share) ** 2,
            settings.uncertain_k_growth if has_high_k and size < settings.uncertain_k_size else 0,
        )
        is_heavy_tailed = (
            has_high_k
            and sample.top_share > settings.heavy_tail_top_share
            and size >= settings.heavy_tail_size
        )
        if growth <= 1 or size >= max_points or is_heavy_tailed or not can_reach_min_ess(sample, max_points):
            break
        factor = min(settings.growth_margin * growth - 1, settings.max_extension_factor)
        sample += sampler.draw_sample(min(int(size * factor), max_points - size), rng)
    return sample
