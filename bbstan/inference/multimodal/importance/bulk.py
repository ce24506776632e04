"""The bulk of the mass, for posteriors where it lies far from every peak.

In a funnel the density is highest deep in the neck, where there is no mass, and an optimiser goes there. Markov chains
from Stan's default starts go to the bulk instead.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.basins import Basins
from bbstan.inference.multimodal.importance.loop import SamplingState
from bbstan.inference.multimodal.importance.masses import MASSES, estimate_peak_masses
from bbstan.inference.multimodal.importance.proposal import ModeProposal, Proposal, compute_sampling_shares
from bbstan.inference.multimodal.search.peaks import Peak, PeakSearch
from bbstan.numerics.arrays import Floats
from bbstan.numerics.hmc import HamiltonianKernel, run_chains
from bbstan.numerics.mixture import Mixture, StudentT
from bbstan.numerics.optimization import Mode, draw_random_starts
from bbstan.numerics.target import Target


class _BulkSettings(NamedTuple):
    chain_count: int = 100
    window_count: int = 10
    window_length: int = 8
    em_steps: int = 3
    """The metric is refitted after each window of transitions. In all, this takes 40,000 gradients."""
    chains_per_restart: int = 10
    """After each window, the lowest chain in this many has not yet arrived, and restarts from another."""
    uncovered_log_ratio: float = 7.0
    max_uncovered_share: float = 0.25
    """No point of a usable sample has a log importance ratio this far above the mean ratio. The proposal misses the
    bulk if this share of the chains' points do."""
    min_relative_mass: float = 1e-6
    """A peak with less, relative to the bulk, is dropped. This is low because the bulk's mass is overestimated."""
    bulk_share: float = 0.7
    """Of the heaviest peak's proposal."""
    min_relative_weight: float = 0.01
    """Relative to the mean weight. The points above it define the sample's range of densities."""


_SETTINGS = _BulkSettings()


@dataclass(frozen=True)
class Bulk:
    """The points where chains from Stan's default starts end."""

    points: Floats
    log_densities: Floats
    component: StudentT
    """Fitted to the points."""


def find_bulk(target: Target, rng: np.random.Generator) -> Bulk:
    """Run chains in windows, and refit their shared metric after each, as Stan's warm-up does."""
    points = draw_random_starts(target, _SETTINGS.chain_count, rng)
    chain_count, dims = points.shape
    component = StudentT.from_gaussian(np.zeros(dims), np.eye(dims))
    kernel = HamiltonianKernel(target, Mixture.from_components([component]))
    restart_count = chain_count // _SETTINGS.chains_per_restart
    for _ in range(_SETTINGS.window_count):
        trace = run_chains(kernel, points, _SETTINGS.window_length, rng, burn_in=_SETTINGS.window_length // 2)
        ranked = trace.points[-chain_count:][np.argsort(-trace.log_densities[-chain_count:])]
        points = np.concatenate(
            [ranked[: chain_count - restart_count], rng.permutation(ranked)[:restart_count]]
        )
        for _ in range(_SETTINGS.em_steps):
            component = component.run_em_step(trace.points, np.ones(len(trace.points)))
        kernel.mixture = Mixture.from_components([component])
    return Bulk(trace.points, trace.log_densities, component)


def is_bulk_covered(bulk: Bulk, state: SamplingState) -> bool:
    log_ratios = bulk.log_densities - state.sampler.proposal.compute_log_density(bulk.points)
    is_uncovered = log_ratios > state.sample.log_evidence + _SETTINGS.uncovered_log_ratio
    return bool(is_uncovered.mean() < _SETTINGS.max_uncovered_share)


def add_bulk(bulk: Bulk, search: PeakSearch, state: SamplingState) -> SamplingState:
    """Add the bulk to the heaviest peak's proposal, and drop the peaks whose mass is negligible beside it.

    The sample of the returned state is from the old proposal, so a stage must run next.
    """
    sample = state.sample
    bulk_log_mass = np.median(bulk.log_densities - bulk.component.compute_log_density(bulk.points))
    log_masses = sample.log_evidence + np.log(sample.sum_weights(sample.dominant_modes, len(state.peaks)))
    threshold = bulk_log_mass + np.log(_SETTINGS.min_relative_mass)
    indices = [index for index in np.argsort(-log_masses) if log_masses[index] > threshold]
    if not indices:
        return _replace_with_single_peak(
            search, state, bulk.component, Mixture.from_components([bulk.component])
        )
    heaviest, *others = (state.sampler.proposal.mode_proposals[index] for index in indices)
    heaviest = replace(heaviest, mixture=heaviest.mixture.add_component(bulk.component, _SETTINGS.bulk_share))
    shares = compute_sampling_shares(np.exp(log_masses[indices] - log_masses.max()))
    return _replace_peaks(
        state, [state.peaks[index] for index in indices], Proposal([heaviest, *others], shares)
    )


def move_peak_to_bulk(bulk: Bulk, search: PeakSearch, state: SamplingState) -> SamplingState:
    """If one unconfirmed peak has all the mass, and the chains found that mass, move the peak to the posterior mean.

    Where an optimiser stopped in a funnel, and how often it stopped there, says nothing about the posterior.
    """
    sample = state.sample
    with_mass = np.flatnonzero(estimate_peak_masses(search, state).estimates > MASSES.min_mass)
    if len(with_mass) != 1 or state.peaks[with_mass[0]].confirmed:
        return state
    has_weight = sample.weights > _SETTINGS.min_relative_weight / len(sample)
    if np.median(bulk.log_densities) < sample.log_densities[has_weight].min():
        return state
    component = replace(bulk.component, centre=sample.weights @ sample.points)
    state = _replace_with_single_peak(search, state, component, state.sampler.proposal.mixture)
    zeros = np.zeros(len(sample), dtype=int)
    return replace(state, sample=replace(sample, modes=zeros, dominant_modes=zeros))


def _replace_with_single_peak(
    search: PeakSearch, state: SamplingState, component: StudentT, mixture: Mixture
) -> SamplingState:
    """Represent the whole posterior by one unconfirmed peak at `component`, which every start counts as reaching."""
    log_density = float(search.target.log_density(component.centre[None])[0][0])
    peak = Peak(Mode(component.centre, log_density, component.scale), False, search.start_counts.copy())
    return _replace_peaks(
        state, [peak], Proposal([ModeProposal(mixture, component, [component])], np.ones(1))
    )


def _replace_peaks(state: SamplingState, peaks: list[Peak], proposal: Proposal) -> SamplingState:
    basins = Basins([peak.mode for peak in peaks], proposal)
    return replace(state, peaks=peaks, sampler=replace(state.sampler, basins=basins))
