"""Approximate draws of effects that are far from Gaussian, from their density on a grid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.quadrature.conditional import ConditionalGaussian
from bbstan.numerics.quadrature.tree import JointDensity


@dataclass(frozen=True)
class GridSettings:
    """Distances are in sds of the effects' Gaussian approximation."""

    positive_nodes: tuple[float, ...] = (0.35, 1.05, 1.8, 2.7, 4, 6, 10, 20, 60, 200, 1000)
    """The log density is interpolated linearly, so an exponential tail needs few."""
    tail_distance: float = 4.0
    min_tail_decrease: float = 3.2
    """In log density. With this much, five sweeps of the independence sampler are within 0.006 of the distribution
    function. A gamma effect of shape 0.2 has 1.2, and is 0.2 off."""


GRID = GridSettings()
DEFAULT_NODES = np.sort(np.outer([-1, 1], GRID.positive_nodes), axis=None)
_MIN_LOG_DENSITY, _MIN_LOG_CHANGE = -500.0, 1e-100
"""They prevent an overflow and a division of 0 by 0."""


@dataclass(frozen=True)
class StandardizedDensity:
    """The effects' density at each point, in the coordinates in which `conditional` is standard normal."""

    joint: JointDensity
    population: Floats
    conditional: ConditionalGaussian

    def select_rows(self, rows: Ints) -> "StandardizedDensity":
        return StandardizedDensity(self.joint, self.population[rows], self.conditional.select_rows(rows))

    def evaluate_block_terms(self, noise: Floats) -> Floats:
        effects = self.conditional.transform_noise(self.joint.tree, noise)
        return np.fmax(self.joint.evaluate_terms(self.population, effects[:, None])[0][:, 0, :-1], -np.inf)

    def has_heavy_tail(self) -> Bools:
        """Return a mask of the points at which the density of some group falls slowly along some axis."""
        tree, zeros = self.joint.tree, np.zeros(self.conditional.mean.shape)
        central_terms, is_heavy = self.evaluate_block_terms(zeros), np.zeros(len(zeros), dtype=bool)
        for index, level in enumerate(tree.levels):
            for position in range(level.depth)[level.local_positions]:
                step = GRID.tail_distance * (tree.position_of_effect == position)
                for noise in (zeros - step, zeros + step):
                    decreases = tree.sum_subtrees(central_terms - self.evaluate_block_terms(noise), index)
                    is_heavy |= (decreases < GRID.min_tail_decrease).any(axis=1)
        return is_heavy

    def resample_on_grid(self, nodes: Floats, noise: Floats, uniforms: NDArray[np.floating]) -> Floats:
        """Return `noise` after one sweep of the griddy Gibbs sampler (Ritter and Tanner, 1992) on `nodes`."""
        tree, noise = self.joint.tree, noise.copy()
        for index, level in enumerate(tree.levels):
            for effects in level.path[level.local_positions]:
                trial, log_densities = noise.copy(), np.empty((len(nodes), len(noise), level.block_count))
                for node_index, node in enumerate(nodes):
                    trial[:, effects] = node
                    log_densities[node_index] = tree.sum_subtrees(self.evaluate_block_terms(trial), index)
                quantiles = compute_grid_quantiles(nodes, log_densities, uniforms[:, effects])
                noise[:, effects] = np.where(np.isfinite(quantiles), quantiles, noise[:, effects])
        return noise


@np.errstate(all="ignore")
def compute_grid_quantiles(
    nodes: Floats, log_densities: Floats, probabilities: NDArray[np.floating]
) -> Floats:
    """Return quantiles of the densities whose logs are linear between `nodes`, which index the first axis."""
    logs = np.fmax(log_densities - log_densities.max(axis=0), _MIN_LOG_DENSITY)
    changes = np.diff(logs, axis=0)
    changes[changes == 0] = _MIN_LOG_CHANGE
    widths = np.diff(nodes).reshape(-1, *[1] * probabilities.ndim)
    masses = widths * np.exp(logs[:-1]) * np.expm1(changes) / changes
    totals = masses.cumsum(axis=0)
    targets = probabilities * totals[-1]
    cells = (totals[:-1] < targets).sum(axis=0, keepdims=True)
    mass, total, change = (np.take_along_axis(values, cells, 0)[0] for values in (masses, totals, changes))
    fractions = np.log1p((1 - (total - targets) / mass).clip(0, 1) * np.expm1(change)) / change
    return np.asarray(nodes[cells[0]] + np.diff(nodes)[cells[0]] * fractions)
