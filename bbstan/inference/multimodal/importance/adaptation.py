"""Refitting the proposal to its own weighted draws by EM (Cappé et al., 2008)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.proposal import ModeProposal, Proposal, compute_sampling_shares
from bbstan.inference.multimodal.importance.sample import ImportanceSample, ImportanceSampler
from bbstan.numerics.arrays import Floats
from bbstan.numerics.hmc import run_chains
from bbstan.numerics.mixture import Mixture
from bbstan.numerics.psis import PARETO
from bbstan.numerics.resampling import resample_systematic


class _AdaptationSettings(NamedTuple):
    sufficient_efficiency: float = 0.6
    """Effective draws per point. A better proposal could not even halve the cost."""
    min_weighted_efficiency: float = 0.1
    """Below this, the weighted points are too few to fit to, and Markov chains supply more."""
    points_per_chain: int = 10
    chain_transitions: int = 10
    chain_burn_in: int = 4
    """Those chains take five gradients for each point of the sample."""
    min_relative_weight: float = 1e-9
    min_weight: float = 1e-200
    """Relative to the mode's mass, and absolute. Lighter points do not affect a fit, and could underflow."""
    max_fit_points: int = 10_000
    max_fit_points_per_dim: int = 100
    """A mode with more points is fitted to a resample, which bounds the cost of EM."""
    min_fit_ess: int = 10
    """Plus two per parameter. A mode with fewer effective points is not refitted."""
    component_count: int = 3
    min_multi_component_mass: float = 1e-3
    """A lighter mode gets one component."""
    ess_per_component: int = 40
    ess_per_component_dim: int = 10
    """Each component needs this many effective points, plus one per element of its scale."""
    em_steps: int = 10
    defensive_share: float = 0.15
    defensive_widening: float = 0.3
    """A single fit that is wider by defensive_widening / sqrt(dims) covers the gaps (Hesterberg, 1995)."""
    initial_share: float = 0.04
    """For each of the mode's initial components."""


_SETTINGS = _AdaptationSettings()


def is_efficient(sample: ImportanceSample) -> bool:
    """Return True if the weights are so even that the proposal needs no improvement."""
    return sample.efficiency > _SETTINGS.sufficient_efficiency and sample.pareto_k < PARETO.finite_variance_k


def refit_proposal(
    sampler: ImportanceSampler, sample: ImportanceSample, rng: np.random.Generator
) -> ImportanceSampler:
    """Refit each mode's components to the points in its basin, and the shares to the estimated masses."""
    mode_proposals, dims = list(sampler.proposal.mode_proposals), sample.points.shape[1]
    masses = sample.sum_weights(sample.modes, sampler.mode_count)
    chain_points, chain_modes = sample.points[:0], sample.modes[:0]
    if sample.efficiency < _SETTINGS.min_weighted_efficiency:
        starts = sample.resample_every_mode(
            sampler.mode_count, len(sample) // _SETTINGS.points_per_chain, rng
        )
        trace = run_chains(
            sampler.create_kernel(), starts, _SETTINGS.chain_transitions, rng, _SETTINGS.chain_burn_in
        )
        chain_points, chain_modes = trace.points, sampler.proposal.find_dominant_modes(trace.points)
    for mode, mass in enumerate(masses):
        points, counts = _select_mode_points(sample, mode, mass, rng)
        points = np.concatenate([points, chain_points[chain_modes == mode]])
        counts = np.concatenate([counts, np.ones(len(points) - len(counts))])
        if counts.sum() > _SETTINGS.min_fit_ess + 2 * dims:
            needs_single = is_efficient(sample) or mass < _SETTINGS.min_multi_component_mass
            component_count = 1 if needs_single else _SETTINGS.component_count
            mode_proposals[mode] = _fit_mode(mode_proposals[mode], points, counts, component_count, rng)
    return sampler.replace_proposal(Proposal(mode_proposals, compute_sampling_shares(masses)))


def _select_mode_points(
    sample: ImportanceSample, mode: int, mass: float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return a mode's points, with weights that sum to their effective sample size."""
    min_weight = _SETTINGS.min_relative_weight * mass + _SETTINGS.min_weight
    rows = np.flatnonzero((sample.modes == mode) & (sample.weights > min_weight))
    weights = sample.weights[rows] / mass
    max_points = _SETTINGS.max_fit_points + _SETTINGS.max_fit_points_per_dim * sample.points.shape[1]
    if len(rows) > max_points:
        rows, repeats = np.unique(rows[resample_systematic(weights, max_points, rng)], return_counts=True)
        weights = repeats / max_points
    return sample.basin_points[rows], weights / (weights @ weights)


def _fit_mode(
    proposal: ModeProposal, points: Floats, weights: Floats, component_count: int, rng: np.random.Generator
) -> ModeProposal:
    """Fit `component_count` new components, or as many as the points can determine."""
    weights, dims, initial = weights / weights.sum(), points.shape[1], proposal.initial_components
    single = (
        proposal.single_fit.run_em_step(points, weights).fit_df(points, weights).run_em_step(points, weights)
    )
    has_several_scales = len(initial) > 1
    required_ess = _SETTINGS.ess_per_component + _SETTINGS.ess_per_component_dim * dims + dims**2 / 2
    count = min(
        max(component_count, 2 if has_several_scales else 1), int(1 / (weights @ weights) / required_ess)
    )
    mixture = Mixture.from_components([single])
    if count > 1:
        seeds = points[rng.choice(len(points), count, p=weights)]
        components = [replace(single, centre=(seed + single.centre) / 2) for seed in seeds]
        mixture = Mixture.from_components([*components, *initial] if has_several_scales else components)
        for _ in range(_SETTINGS.em_steps):
            mixture = mixture.run_em_step(points, weights)
        defensive = replace(single, scale=(1 + _SETTINGS.defensive_widening / dims**0.5) * single.scale)
        mixture = mixture.add_component(defensive, _SETTINGS.defensive_share)
    for component in initial:
        mixture = mixture.add_component(component, _SETTINGS.initial_share)
    return ModeProposal(mixture, single, initial)
