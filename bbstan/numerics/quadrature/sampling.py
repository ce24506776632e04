"""Draws of the effects from their conditional distribution given the population parameters."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bbstan.numerics.arrays import Floats
from bbstan.numerics.quadrature.conditional import ConditionalGaussian
from bbstan.numerics.quadrature.grid_sampling import DEFAULT_NODES, StandardizedDensity
from bbstan.numerics.quadrature.integral import match_moments
from bbstan.numerics.quadrature.rules import Rule
from bbstan.numerics.quadrature.tree import EffectTree, JointDensity


@dataclass(frozen=True)
class MetropolisSettings:
    """The independence sampler for effects that are not Gaussian."""

    base_sweeps: int = 3
    """Most proposals are accepted, so a few sweeps remove the dependence on the start."""
    sweeps_per_effect: int = 2
    """Further sweeps for each effect on a path, because acceptance falls with the dimension."""
    nodes_per_sweep: int = 2
    """A single effect that few nodes integrate accurately is nearly Gaussian. The chain then starts near its target,
    and each sweep divides the distance by about eight, so it takes fewer."""
    max_gaussian_order: int = 8
    """An effect that needs more nodes may have a heavy tail, which the chain would take too long to reach. It then
    starts from the density on a grid."""
    grid_sweeps_per_level: int = 2
    """Beyond the one that a single level needs, since nested effects depend on each other in their tails."""


METROPOLIS = MetropolisSettings()


class RandomStreams(NamedTuple):
    """Each stream fills one row for each point in turn, so a point's numbers do not depend on the batch size."""

    normal: np.random.Generator
    uniform: np.random.Generator


def sample_gaussian_effects(
    tree: EffectTree, conditional: ConditionalGaussian, streams: RandomStreams
) -> Floats:
    """Return one draw of all effects for each point."""
    return conditional.transform_noise(tree, streams.normal.standard_normal(conditional.mean.shape))


@np.errstate(all="ignore")
def sample_metropolis_effects(
    joint: JointDensity,
    population: Floats,
    conditional: ConditionalGaussian,
    rule: Rule,
    streams: RandomStreams,
) -> Floats:
    """Return the last state of a short Markov chain for each point and group, started from an approximate draw.

    Each update is an independence sampler (Tierney, 1994) on every block of one level, in the coordinates in which
    `conditional` is standard normal. The proposal is Student's t with 4 degrees of freedom, for its heavy tails.
    """
    tree, point_count = joint.tree, len(population)
    if rule.is_irregular:
        conditional = match_moments(joint, population, conditional, rule)
    density = StandardizedDensity(joint, population, conditional)
    noise = streams.normal.standard_normal(conditional.mean.shape)
    sweep_count = METROPOLIS.base_sweeps + METROPOLIS.sweeps_per_effect * tree.depth
    if tree.depth == 1:
        sweep_count = min(sweep_count, 1 + rule.order // METROPOLIS.nodes_per_sweep)
    grid_sweep_count = 0
    if rule.is_wide or rule.order > METROPOLIS.max_gaussian_order:
        grid_sweep_count = 1 + METROPOLIS.grid_sweeps_per_level * (len(tree.levels) - 1)
    # Single precision makes the quantiles over twice as fast.
    uniforms = streams.uniform.random(
        (point_count, sweep_count + grid_sweep_count, tree.effect_count + tree.block_count), np.float32
    )
    if grid_sweep_count:
        _start_from_grid(density, rule, noise, uniforms[:, sweep_count:])
    terms, log_proposals = (
        density.evaluate_block_terms(noise),
        tree.sum_by_block(_compute_t_log_kernel(noise)),
    )
    for sweep in range(sweep_count):
        candidates = _compute_t_quantiles(uniforms[:, sweep, : tree.effect_count])
        candidate_log_proposals = tree.sum_by_block(_compute_t_log_kernel(candidates))
        thresholds = np.log(uniforms[:, sweep, tree.effect_count :]) + candidate_log_proposals - log_proposals
        for index, level in enumerate(tree.levels):
            effects, blocks, subtree = level.effects, level.blocks, slice(level.blocks.start, None)
            proposal = noise.copy()
            proposal[:, effects] = candidates[:, effects]
            proposed_terms = density.evaluate_block_terms(proposal)
            log_ratios = tree.sum_subtrees(proposed_terms, index) - tree.sum_subtrees(terms, index)
            is_accepted = log_ratios > thresholds[:, blocks]
            np.copyto(noise[:, effects], candidates[:, effects], where=np.tile(is_accepted, level.width))
            np.copyto(log_proposals[:, blocks], candidate_log_proposals[:, blocks], where=is_accepted)
            np.copyto(
                terms[:, subtree],
                proposed_terms[:, subtree],
                where=is_accepted[:, tree.find_ancestors(index)],
            )
    return conditional.transform_noise(tree, noise)


def _start_from_grid(
    density: StandardizedDensity, rule: Rule, noise: Floats, uniforms: NDArray[np.floating]
) -> None:
    """Overwrite the rows of `noise` that need a grid. `uniforms` has the shape (points, sweeps, columns)."""
    is_hermite = rule.is_smooth and not rule.is_wide
    rows = np.flatnonzero(density.has_heavy_tail()) if is_hermite else np.arange(len(noise))
    if not len(rows):
        return
    # A distant second mode can lie between the nodes of any coarser grid.
    density, nodes = density.select_rows(rows), rule.nodes[:, 0] if rule.is_irregular else DEFAULT_NODES
    for sweep_uniforms in uniforms[rows].swapaxes(0, 1):
        noise[rows] = density.resample_on_grid(nodes, noise[rows], sweep_uniforms)


def _compute_t_quantiles(probabilities: NDArray[np.floating]) -> Floats:
    """Return the quantiles of Student's t with 4 degrees of freedom, which have a closed form."""
    sines = 2 * np.sin(np.arcsin(2 * probabilities - 1) / 3)
    return 2 * sines / np.sqrt(1 - sines**2)


def _compute_t_log_kernel(values: Floats) -> Floats:
    return -2.5 * np.log(4 + values**2)
