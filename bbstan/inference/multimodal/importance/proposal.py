"""The proposal distribution: for each mode, a mixture of Student t components.

It starts as the Laplace approximation at each mode, plus a wider component where there is mass far outside that. Such
mass, like the slab under a spike, shows in neither the curvature nor the weights, so the density is probed for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.mixture import Mixture, StudentT, log_sum_exp
from bbstan.numerics.optimization import Mode
from bbstan.numerics.rowwise import compute_row_norms
from bbstan.numerics.target import Target


class ProposalSettings(NamedTuple):
    points_per_batch: int = 8000
    """Bounds the memory that many components need."""
    share_weights: tuple[float, float, float] = (0.77, 0.2, 0.03)
    """A sampling share mixes the mass, its square root and a constant, since a small mass may be underestimated."""
    uncovered_ratio: float = 30.0
    """A point whose importance ratio is this many times the mean ratio is outside the proposal."""
    ray_count: int = 2
    ray_stretches: tuple[float, ...] = tuple(2.0 ** np.arange(2, 21))
    """Random directions are probed both ways, at these multiples of a typical draw's distance."""
    axis_stretches: tuple[float, ...] = tuple(4.0 ** np.arange(2, 11))
    """Each axis is probed both ways, at these multiples of its conditional sd."""
    max_axis_probes: int = 6000
    max_axis_probe_dims: int = 300
    """These limit the cost of the axis probes, which go to the heaviest modes first."""
    min_wide_mass: float = 1e-3
    """Relative to the heaviest mode. Less mass gets no wide component."""


PROPOSAL = ProposalSettings()


@dataclass(frozen=True)
class ModeProposal:
    """The components that cover one mode."""

    mixture: Mixture
    single_fit: StudentT
    """The best fit by one component."""
    initial_components: Sequence[StudentT]
    """The components at the scales that the search measured. A refit retains them, so it cannot lose the peak."""

    @classmethod
    def from_components(cls, components: Sequence[StudentT]) -> "ModeProposal":
        return cls(Mixture.from_components(components), components[-1], list(components))


@dataclass(frozen=True)
class Proposal:
    mode_proposals: Sequence[ModeProposal]
    shares: Floats

    @cached_property
    def mixture(self) -> Mixture:
        """The components of all the modes, as one mixture."""
        mixtures = [proposal.mixture for proposal in self.mode_proposals]
        shares = [share * mixture.shares for share, mixture in zip(self.shares, mixtures, strict=True)]
        return Mixture([part for mixture in mixtures for part in mixture.components], np.concatenate(shares))

    def compute_log_terms(self, points: Floats) -> Floats:
        """Return the log of share times density, with shape (modes, points)."""
        log_densities = np.array(
            [proposal.mixture.compute_log_density(points) for proposal in self.mode_proposals]
        )
        return log_densities + np.log(self.shares)[:, None]

    def evaluate_points(self, points: Floats) -> tuple[Floats, Ints, Floats]:
        """Return each point's log density, its dominant mode (that of the largest term), and that term's fraction."""
        results = []
        for batch in np.array_split(points, 1 + len(points) // PROPOSAL.points_per_batch):
            log_terms = self.compute_log_terms(batch)
            log_total = log_sum_exp(log_terms)
            results.append((log_total, log_terms.argmax(axis=0), np.exp(log_terms.max(axis=0) - log_total)))
        log_densities, dominant_modes, responsibilities = map(np.concatenate, zip(*results, strict=True))
        return log_densities, dominant_modes, responsibilities

    def compute_log_density(self, points: Floats) -> Floats:
        return self.evaluate_points(points)[0]

    def find_dominant_modes(self, points: Floats) -> Ints:
        return self.evaluate_points(points)[1]


def compute_sampling_shares(masses: Floats) -> Floats:
    """Return proposal shares for estimated masses. Light modes are oversampled."""
    masses, (linear, root, constant) = masses / masses.sum(), PROPOSAL.share_weights
    return linear * masses + root * np.sqrt(masses) / np.sqrt(masses).sum() + constant / len(masses)


@dataclass(frozen=True)
class _Probes:
    points: Floats
    log_volumes: Floats
    """The volume that each point represents, relative to the volume of the mode's Laplace approximation."""
    ray_point_count: int
    """The first points lie in random directions. The rest lie on the axes."""


def build_initial_proposal(target: Target, modes: Sequence[Mode], rng: np.random.Generator) -> Proposal:
    """Put a Student t at each mode, and a wider one too where probes find mass that the first does not cover."""
    log_masses, dims = np.array([mode.log_mass for mode in modes]), len(modes[0].point)
    max_log_mass = log_masses.max()
    components = [[StudentT.from_gaussian(mode.point, mode.scale)] for mode in modes]
    axis_probed_count = max(1, PROPOSAL.max_axis_probes // (2 * dims * len(PROPOSAL.axis_stretches)))
    if dims > PROPOSAL.max_axis_probe_dims:
        axis_probed_count = 0
    all_probes = [_draw_probes(mode, index < axis_probed_count, rng) for index, mode in enumerate(modes)]
    points = np.concatenate([probes.points for probes in all_probes])
    log_densities = target.log_density(points)[0]
    narrow_log_densities = _combine_components(components, log_masses).compute_log_density(points)
    log_ratios = log_densities - narrow_log_densities - max_log_mass - dims / 2 * np.log(2 * np.pi)
    uncovered = np.where(log_ratios > np.log(PROPOSAL.uncovered_ratio), log_densities, -np.inf)
    uncovered_by_mode = np.split(uncovered, np.cumsum([len(probes.points) for probes in all_probes])[:-1])
    for index, (mode, probes) in enumerate(zip(modes, all_probes, strict=True)):
        wide_log_masses = mode.log_mass + uncovered_by_mode[index] - mode.log_density + probes.log_volumes
        best = int(np.argmax(wide_log_masses))
        if wide_log_masses[best] > max_log_mass + np.log(PROPOSAL.min_wide_mass):
            scale = _expand_scale(mode, probes.points[best], is_isotropic=best < probes.ray_point_count)
            components[index].append(StudentT.from_gaussian(mode.point, scale))
            log_masses[index] = max(log_masses[index], min(wide_log_masses[best], max_log_mass))
    return _combine_components(components, log_masses)


def _combine_components(components: list[list[StudentT]], log_masses: Floats) -> Proposal:
    # The masses are only Laplace estimates, so their square roots set the shares.
    shares = compute_sampling_shares(np.exp((log_masses - log_masses.max()) / 2))
    return Proposal(list(map(ModeProposal.from_components, components)), shares)


def _draw_probes(mode: Mode, with_axes: bool, rng: np.random.Generator) -> _Probes:
    dims, stretches = len(mode.point), np.array(PROPOSAL.ray_stretches)
    rays = rng.normal(size=(PROPOSAL.ray_count, dims))
    rays *= np.sqrt(dims) / compute_row_norms(rays)[:, None]
    rays = np.concatenate([rays, -rays]) @ mode.scale.T
    offsets = [(stretches[:, None, None] * rays).reshape(-1, dims)]
    # A typical draw of a Gaussian is 1/2 below its maximum log density, in each stretched dimension.
    log_volumes = [np.repeat(dims * (np.log(stretches) + 1 / 2), len(rays))]
    if with_axes:
        axes, stretches = np.diag(1 / compute_row_norms(mode.whitener.T)), np.array(PROPOSAL.axis_stretches)
        offsets.append((stretches[:, None, None] * np.concatenate([axes, -axes])).reshape(-1, dims))
        log_volumes.append(np.repeat(np.log(stretches) + 1 / 2, 2 * dims))
    return _Probes(mode.point + np.concatenate(offsets), np.concatenate(log_volumes), len(offsets[0]))


def _expand_scale(mode: Mode, point: Floats, is_isotropic: bool) -> Floats:
    """Stretch the mode's scale until `point` is a typical draw: in all directions, or only towards the point."""
    whitened = mode.whitener @ (point - mode.point)
    length = np.linalg.norm(whitened)
    if is_isotropic:
        return mode.scale * length / np.sqrt(len(point))
    return mode.scale + np.outer(point - mode.point, whitened) * (length - 1) / length**2
