"""Draws of the proposal with their importance weights, and the estimates that they give."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.basins import Basins
from bbstan.inference.multimodal.importance.proposal import Proposal, compute_sampling_shares
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.hmc import HamiltonianKernel, anneal_particles
from bbstan.numerics.mixture import log_sum_exp
from bbstan.numerics.psis import PARETO, PSIS, smooth_importance_ratios
from bbstan.numerics.resampling import resample_systematic
from bbstan.numerics.target import Target


class _SampleSettings(NamedTuple):
    unimodal_mass: float = 0.999
    """A sample is unimodal if one mode has more than this share of the weight."""
    top_weight_count: int = 10
    min_points_per_mode: int = 3
    """In a resample that must represent every mode."""
    min_relative_weight: float = 1e-6
    """Relative to the mean weight. The mode of a lighter point is not worth an ascent."""
    base_ascents: int = 100
    evaluations_per_ascent: int = 30
    """The ascents are limited so that assigning the points to modes costs no more than weighting them."""
    particles_per_batch: int = 2000
    """The step size of annealing adapts between batches, and their size bounds the memory."""


_SETTINGS = _SampleSettings()


@dataclass(frozen=True)
class WeightedPoints:
    points: Floats
    weights: Floats
    """They sum to 1."""
    strata: Ints
    """The proposal component that each point was drawn from."""

    def estimate_mean(self, values: Floats) -> tuple[float, float]:
        """Return a posterior mean and its standard error under stratified sampling."""
        estimate = self.weights @ values
        terms = self.weights * (values - estimate)
        counts = np.bincount(self.strata)
        stratum_means = np.where(counts > 1, np.bincount(self.strata, terms) / counts.clip(1), 0)
        squares = (terms - stratum_means[self.strata]) ** 2
        return float(estimate), float(np.sqrt(squares @ (counts / (counts - 1).clip(1))[self.strata]))


@dataclass(frozen=True)
class ImportanceSample:
    """One row per point."""

    points: Floats
    log_densities: Floats
    raw_log_weights: Floats
    log_ratios: Floats
    """The log of the target density over the proposal density. Without annealing, these are the raw log weights."""
    strata: Ints
    dominant_modes: Ints
    """The mode with the largest term in the proposal density."""
    modes: Ints
    """The mode whose basin contains the point."""
    proxies: Ints
    """The row whose ascent decided `modes`. It is the point's own row, unless too many points were ambiguous."""

    def __len__(self) -> int:
        return len(self.points)

    def __add__(self, other: "ImportanceSample") -> "ImportanceSample":
        other = replace(other, proxies=other.proxies + len(self))
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return ImportanceSample(*map(np.concatenate, pairs))

    @property
    def is_degenerate(self) -> bool:
        """Whether the weights cannot be normalised, as when the density is zero at every point."""
        return not np.isfinite(self.raw_log_weights.max())

    @cached_property
    def _psis(self) -> PSIS:
        if self.is_degenerate:
            return PSIS(np.full(len(self), -np.log(len(self))), np.inf)
        return smooth_importance_ratios(self.raw_log_weights)

    @cached_property
    def weights(self) -> Floats:
        """The Pareto-smoothed weights, which sum to 1."""
        return np.exp(self._psis.log_weights)

    @property
    def pareto_k(self) -> float:
        return float(self._psis.pareto_k)

    @cached_property
    def ess(self) -> float:
        return float(1 / (self.weights @ self.weights))

    @property
    def efficiency(self) -> float:
        return self.ess / len(self)

    @cached_property
    def is_unimodal(self) -> bool:
        return bool(np.bincount(self.modes, self.weights).max() > _SETTINGS.unimodal_mass)

    @cached_property
    def top_share(self) -> float:
        """The sum of the largest weights if their variance is infinite, and otherwise 0."""
        if self.pareto_k < PARETO.finite_variance_k:
            return 0.0
        return float(np.sort(self.weights)[-_SETTINGS.top_weight_count :].sum())

    @property
    def log_evidence(self) -> float:
        """An estimate of the log of the target's normalising constant."""
        return float(log_sum_exp(self.raw_log_weights) - np.log(len(self)))

    @property
    def weighted_points(self) -> WeightedPoints:
        return WeightedPoints(self.points, self.weights, self.strata)

    @cached_property
    def basin_points(self) -> Floats:
        """The points for fitting a mode's shape. One that a proxy reassigned is replaced by that proxy."""
        return np.where((self.modes != self.dominant_modes)[:, None], self.points[self.proxies], self.points)

    def sum_weights(self, labels: Ints, label_count: int) -> Floats:
        """Return the total weight of the points with each label."""
        return np.bincount(labels, self.weights, label_count).astype(float)

    def estimate_masses(self, mode_count: int) -> tuple[Floats, Floats]:
        """Return each mode's mass and its standard error, which includes the variance from assignment by proxy."""
        estimates = [
            self.weighted_points.estimate_mean(1.0 * (self.modes == mode)) for mode in range(mode_count)
        ]
        masses, errors = np.array(estimates).T
        is_reassigned = self.modes != self.dominant_modes
        proxies = np.unique(self.proxies[is_reassigned])
        variances = np.bincount(self.proxies[is_reassigned], self.weights[is_reassigned])[proxies] ** 2
        proxy_variances = sum(
            np.bincount(labels[proxies], variances, mode_count)
            for labels in (self.modes, self.dominant_modes)
        )
        return masses, np.sqrt(errors**2 + proxy_variances)

    def resample_every_mode(self, mode_count: int, count: int, rng: np.random.Generator) -> Floats:
        """Resample about `count` points, with a few from even the lightest mode."""
        selected = []
        for mode, share in enumerate(
            compute_sampling_shares(self.sum_weights(self.dominant_modes, mode_count))
        ):
            rows = np.flatnonzero((self.dominant_modes == mode) & np.isfinite(self.raw_log_weights))
            if len(rows):
                weights = np.exp(self.raw_log_weights[rows] - self.raw_log_weights[rows].max())
                size = max(_SETTINGS.min_points_per_mode, round(share * count))
                selected.append(rows[resample_systematic(weights, size, rng)])
        return self.points[np.concatenate(selected)]


@dataclass(frozen=True)
class ImportanceSampler:
    target: Target
    basins: Basins
    temperatures: int = 0
    """The number of annealing steps from the proposal to the target. With 0, this is plain importance sampling."""

    @property
    def proposal(self) -> Proposal:
        return self.basins.proposal

    @property
    def mode_count(self) -> int:
        return len(self.basins.modes)

    def replace_proposal(self, proposal: Proposal) -> "ImportanceSampler":
        return replace(self, basins=replace(self.basins, proposal=proposal))

    def create_kernel(self) -> HamiltonianKernel:
        return HamiltonianKernel(self.target, self.proposal.mixture)

    def draw_sample(
        self, count: int, rng: np.random.Generator, assign_basins: bool = True
    ) -> ImportanceSample:
        """Draw and weight `count` points. Without `assign_basins`, each point is assigned to its dominant mode."""
        points, strata = self.proposal.mixture.draw_points(count, rng)
        if self.temperatures:
            points, log_weights = self._anneal_points(points, rng)
        log_proposals, dominant_modes, responsibilities = self.proposal.evaluate_points(points)
        log_densities, gradients = self.target.log_density(points)
        log_ratios = np.nan_to_num(log_densities - log_proposals, nan=-np.inf, neginf=-np.inf)
        if not self.temperatures:
            log_weights = log_ratios
        modes, proxies = dominant_modes.copy(), np.arange(count)
        if assign_basins and self.mode_count > 1:
            weights = np.exp(log_weights - log_weights.max())
            ambiguous = self.basins.is_ambiguous(
                points, log_densities, gradients, dominant_modes, responsibilities
            )
            ambiguous &= weights > _SETTINGS.min_relative_weight * weights.mean()
            max_ascents = (
                _SETTINGS.base_ascents + count * (1 + self.temperatures) // _SETTINGS.evaluations_per_ascent
            )
            proxies = _choose_proxies(np.flatnonzero(ambiguous), dominant_modes, weights, max_ascents, rng)
            rows = np.unique(proxies[ambiguous])
            modes[rows] = self.basins.run_ascents(
                self.target, points[rows], log_densities[rows], gradients[rows]
            )
        return ImportanceSample(
            points, log_densities, log_weights, log_ratios, strata, dominant_modes, modes[proxies], proxies
        )

    def _anneal_points(self, points: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        kernel, end_points, log_weights = self.create_kernel(), np.empty_like(points), np.empty(len(points))
        # The points are sorted by component, and the step size should adapt to a representative batch.
        for rows in np.array_split(
            rng.permutation(len(points)), 1 + len(points) // _SETTINGS.particles_per_batch
        ):
            state, log_weights[rows] = anneal_particles(kernel, points[rows], self.temperatures, rng)
            end_points[rows] = state.points
        return end_points, log_weights


def _choose_proxies(
    ambiguous_rows: Ints, dominant_modes: Ints, weights: Floats, max_ascents: int, rng: np.random.Generator
) -> Ints:
    """Return for each point the row whose ascent decides its mode.

    If there are more ambiguous points than ascents, a weighted subsample ascends. Each other point copies the result
    of one with the same dominant mode, which keeps the masses unbiased.
    """
    proxies = np.arange(len(dominant_modes))
    if len(ambiguous_rows) <= max_ascents:
        return proxies
    for mode in np.unique(dominant_modes[ambiguous_rows]):
        rows = rng.permutation(ambiguous_rows[dominant_modes[ambiguous_rows] == mode])
        share = weights[rows].sum() / weights[ambiguous_rows].sum()
        selected = resample_systematic(weights[rows], 1 + int(max_ascents * share), rng)
        proxies[rows] = rows[selected[np.searchsorted(selected, np.arange(len(rows))) % len(selected)]]
    return proxies
