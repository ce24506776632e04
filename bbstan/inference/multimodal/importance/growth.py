"""Growth of the proposal into a posterior's funnels, curved ridges and tails.

In each round, Markov chains start from resampled draws and from the points that the proposal covers worst. New
components go where the chains find the largest importance ratios (Raftery and Bao, 2010), and EM refits all of them.
Each component is also a local metric for the next round's chains, which therefore get further.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.proposal import PROPOSAL, Proposal, compute_sampling_shares
from bbstan.inference.multimodal.importance.sample import ImportanceSample, ImportanceSampler
from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import TINY
from bbstan.numerics.hmc import run_chains
from bbstan.numerics.mixture import Mixture


class _GrowthSettings(NamedTuple):
    points_per_chain: int = 30
    transitions: int = 10
    burn_in: int = 3
    """With as many chains again from poorly covered points, the chains take three gradients per point."""
    ratio_pool_divisor: int = 2
    density_pool_divisor: int = 8
    """Those starts come from the largest ratios, and from the highest densities, which mark the end of a funnel."""
    mode_share_weights: tuple[float, float] = (0.9, 0.1)
    component_share_weights: tuple[float, float] = (0.7, 0.3)
    """A share mixes the weighted mass and the share of the chains' points, which can reach where no draw does."""
    min_mode_mass: float = 1e-4
    """A lighter mode does not grow."""
    new_components_per_mode: int = 3
    max_components_per_mode: int = 60
    max_components: int = 250
    """Each point costs one density evaluation per component."""
    poorly_covered_ratio: float = 8.0
    """An importance ratio over the mean ratio, above which a point may get a component."""
    min_cluster_size: int = 5
    """The fewest poorly covered points that a new component is fitted to."""
    new_component_share: float = 0.05
    em_steps: int = 4
    chain_point_weight: float = 0.3
    """A chain's points are correlated, so each counts as this fraction of an independent draw."""
    min_count: float = 1e-3
    """A point that counts less towards a component is left out of its update, which saves time."""
    min_update_ess: int = 5
    """Plus one per parameter. A component with fewer effective points is not updated."""


_SETTINGS = _GrowthSettings()


def grow_proposal(
    sampler: ImportanceSampler, frontier: Floats, point_count: int, rng: np.random.Generator
) -> tuple[ImportanceSampler, Floats, float]:
    """Run one round of growth with `point_count` draws, and with chains from the worst covered of those and `frontier`.

    Returns the new sampler, the points that the chains visited, and the mass that was uncovered before the round.
    """
    proposal, mode_count = sampler.proposal, sampler.mode_count
    sample = sampler.draw_sample(point_count, rng, assign_basins=False)
    if sample.is_degenerate:
        return sampler, frontier, 1.0
    typical = sample.resample_every_mode(mode_count, len(sample) // _SETTINGS.points_per_chain, rng)
    starts = np.concatenate([typical, _select_poorly_covered(sampler, sample, frontier, len(typical), rng)])
    trace = run_chains(sampler.create_kernel(), starts, _SETTINGS.transitions, rng, _SETTINGS.burn_in)
    log_excess, threshold = trace.log_ratios - sample.log_evidence, np.log(PROPOSAL.uncovered_ratio)
    uncovered_mass = max(
        np.mean(log_excess.reshape(-1, len(starts))[:, : len(typical)] > threshold),
        sample.weights @ (sample.log_ratios - sample.log_evidence > threshold),
    )

    chain_modes = proposal.find_dominant_modes(trace.points)
    chain_shares = np.bincount(chain_modes, minlength=mode_count) / len(chain_modes)
    sample_weight, chain_weight = _SETTINGS.mode_share_weights
    masses = (
        sample_weight * sample.sum_weights(sample.dominant_modes, mode_count) + chain_weight * chain_shares
    )
    mode_proposals = list(proposal.mode_proposals)
    capacity = _SETTINGS.max_components - len(proposal.mixture.components)
    for mode in np.argsort(-masses)[: (masses > _SETTINGS.min_mode_mass).sum()]:
        in_sample, in_trace, mixture = (
            sample.dominant_modes == mode,
            chain_modes == mode,
            mode_proposals[mode].mixture,
        )
        size = len(mixture.components)
        max_new = min(_SETTINGS.new_components_per_mode, capacity, _SETTINGS.max_components_per_mode - size)
        mixture = _add_components(mixture, trace.points[in_trace], log_excess[in_trace], max_new)
        capacity -= len(mixture.components) - size
        mixture = _refit_mixture(
            mixture, sample.points[in_sample], sample.weights[in_sample], trace.points[in_trace]
        )
        mode_proposals[mode] = replace(mode_proposals[mode], mixture=mixture)
    grown = sampler.replace_proposal(Proposal(mode_proposals, compute_sampling_shares(masses)))
    return grown, trace.points, float(uncovered_mass)


def _select_poorly_covered(
    sampler: ImportanceSampler,
    sample: ImportanceSample,
    frontier: Floats,
    count: int,
    rng: np.random.Generator,
) -> Floats:
    """Draw `count` points from those of the sample and the frontier with the largest ratios or densities."""
    points, log_densities, log_ratios = sample.points, sample.log_densities, sample.log_ratios
    if len(frontier):
        frontier_log_densities = sampler.target.log_density(frontier)[0]
        points, log_densities = (
            np.concatenate([points, frontier]),
            np.append(log_densities, frontier_log_densities),
        )
        log_ratios = np.append(
            log_ratios, frontier_log_densities - sampler.proposal.compute_log_density(frontier)
        )
    by_ratio = np.argsort(-log_ratios)[: count // _SETTINGS.ratio_pool_divisor]
    by_density = np.argsort(-log_densities)[: count // _SETTINGS.density_pool_divisor]
    return points[rng.choice(np.concatenate([by_ratio, by_density]), count)]


def _add_components(mixture: Mixture, points: Floats, log_excess: Floats, max_count: int) -> Mixture:
    """Copy the nearest component to the worst covered cluster of `points`, up to `max_count` times.

    `log_excess` is each point's log importance ratio, relative to the mean ratio.
    """
    if not len(points):
        return mixture
    log_terms, share = mixture.compute_log_terms(points), _SETTINGS.new_component_share
    nearest, log_densities = log_terms.argmax(axis=0), log_terms.max(axis=0)
    for _ in range(max_count):
        poorly_covered = np.flatnonzero(log_excess > np.log(_SETTINGS.poorly_covered_ratio))
        if len(poorly_covered) < _SETTINGS.min_cluster_size:
            break
        worst = poorly_covered[np.argmax(log_excess[poorly_covered])]
        parent = mixture.components[nearest[worst]]
        # The mean of the nearer poorly covered points with the same parent is a less noisy centre than the worst point.
        cluster = poorly_covered[nearest[poorly_covered] == nearest[worst]]
        distances = np.linalg.norm(
            parent.whiten_points(points[cluster]) - parent.whiten_points(points[worst]), axis=1
        )
        cluster = cluster[np.argsort(distances)[: max(_SETTINGS.min_cluster_size, len(cluster) // 2)]]
        component = replace(parent, centre=points[cluster].mean(axis=0))
        component = component.run_em_step(points[cluster], np.ones(len(cluster)))
        mixture = mixture.add_component(component, share)
        new_log_densities = np.logaddexp(log_densities, component.compute_log_density(points) + np.log(share))
        log_excess, log_densities = log_excess - (new_log_densities - log_densities), new_log_densities
        log_excess[cluster] = -np.inf
    return mixture


def _refit_mixture(mixture: Mixture, draws: Floats, weights: Floats, chain_points: Floats) -> Mixture:
    """Run EM on weighted `draws` together with `chain_points`."""
    if not weights.sum() > 0:
        return mixture
    points, weights = np.concatenate([draws, chain_points]), weights / weights.sum()
    min_ess, (sample_weight, chain_weight) = (
        _SETTINGS.min_update_ess + draws.shape[1],
        _SETTINGS.component_share_weights,
    )
    for _ in range(_SETTINGS.em_steps):
        responsibilities = mixture.compute_responsibilities(points)
        draw_weights = responsibilities[:, : len(draws)] * weights + np.sqrt(TINY)
        chain_counts = responsibilities[:, len(draws) :] * _SETTINGS.chain_point_weight
        masses = draw_weights.sum(axis=1)
        # Scale each component's weights so that they sum to their effective sample size.
        all_counts = np.hstack(
            [draw_weights * (masses / np.sum(draw_weights**2, axis=1))[:, None], chain_counts]
        )
        components = []
        for component, counts in zip(mixture.components, all_counts, strict=True):
            rows = counts > _SETTINGS.min_count
            has_enough = counts[rows].sum() > min_ess
            components.append(component.run_em_step(points[rows], counts[rows]) if has_enough else component)
        chain_shares = chain_counts.sum(axis=1) / max(chain_counts.sum(), TINY)
        mixture = Mixture(
            components, compute_sampling_shares(sample_weight * masses + chain_weight * chain_shares)
        )
    return mixture
