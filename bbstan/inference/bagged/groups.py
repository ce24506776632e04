"""Bags that weight the groups of a multilevel program.

A weight w must raise a group's marginal likelihood to the power w. Raising its joint density p(y | u) p(u | theta)
instead would narrow the effect's own distribution by sqrt(w), and bias the spread between groups. So the population
parameters are sampled with the effects integrated out. Stan cannot run its sampler on that integral, which is why
this file has plain Hamiltonian Monte Carlo (Neal, 2011). The chains of several bags advance as one batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bbstan.inference.bagged.bags import CHAINS, BagChains
from bbstan.inference.bagged.full_data import draw_posterior_points
from bbstan.inference.bagged.thresholds import THRESHOLDS
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.marginal.rule_selection import select_rule_for_draws
from bbstan.model.weighted.density import WeightedDensity
from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian, compute_cholesky_from_root
from bbstan.numerics.rowwise import compute_row_dots
from bbstan.numerics.target import Objective


@dataclass(frozen=True)
class _HmcSettings:
    warmup: int
    draws: int
    step_factor: float
    duration: float
    """The integration time of a trajectory. Under the right metric, a Gaussian's draws are independent at pi / 2."""


_SETTINGS_BY_ATTEMPT = (
    _HmcSettings(6, 40, 1.0, 1.5),
    _HmcSettings(12, 60, 0.6, 1.8),
    _HmcSettings(50, 150, 0.2, 3.0),
)
_PILOT_POINTS = 12


@dataclass(frozen=True)
class GroupSampler:
    """A `BagSampler` that takes its starts and its metric from a Gaussian fit to the full data."""

    density: WeightedDensity
    gaussian: Gaussian
    batch_size: int
    attempt_count: int = len(_SETTINGS_BY_ATTEMPT)

    @classmethod
    def from_full_data(cls, marginal: MarginalModel, seed: int) -> "GroupSampler":
        # A call has a fixed cost that a batch shares. It is far larger if the call starts a process.
        batch_size = 13 if marginal.capabilities.in_process else 50
        gaussian = _fit_gaussian(marginal, seed)
        noise = np.sqrt(2) * np.random.default_rng(0).standard_normal((_PILOT_POINTS, marginal.dims))
        density = select_rule_for_draws(
            replace(marginal.build_marginal_density(), scale=gaussian.scale),
            gaussian.transform_noise(noise),
            THRESHOLDS.max_quadrature_error,
        )
        return cls(density, gaussian, batch_size)

    def sample_chains(
        self, weights: Floats, rngs: Sequence[np.random.Generator], attempt: int, min_draws: int
    ) -> list[BagChains]:
        settings, dims = _SETTINGS_BY_ATTEMPT[attempt], len(self.gaussian.location)
        draws = max(settings.draws, min_draws)
        # Acceptance stays the same in more dimensions if the step shrinks as their fourth root.
        step_size = settings.step_factor * min(0.75, 1.25 * dims**-0.25)
        objective = self.density.bind_weights(np.repeat(weights, CHAINS, axis=0))
        chains = _Chains(objective, self.gaussian, rngs)
        history = [
            chains.advance_chains(step_size, math.ceil(settings.duration / step_size))
            for _ in range(settings.warmup + draws)
        ]
        transitions = history[settings.warmup :]
        points = np.stack([points for points, _ in transitions], axis=1).reshape(
            len(weights), CHAINS, draws, dims
        )
        errors = np.stack([errors for _, errors in transitions], axis=1).reshape(len(weights), -1)
        acceptances = np.exp(-np.maximum(errors, 0)).mean(axis=1)
        divergences = (errors > THRESHOLDS.divergent_energy_error).sum(axis=1)
        return [
            BagChains(points[bag], acceptances[bag], int(divergences[bag])) for bag in range(len(weights))
        ]


def _fit_gaussian(marginal: MarginalModel, seed: int) -> Gaussian:
    """Return the moments of a run of `sample`, or Laplace's approximation where that run would be slow or too short.

    With few groups the log of a scale has a long tail, for which Laplace's approximation is too narrow.
    """
    modes = marginal.mode_search.modes
    if len(modes) == 1 and (
        marginal.dims > THRESHOLDS.max_moment_dims or not marginal.capabilities.in_process
    ):
        return Gaussian(modes[0].point, compute_cholesky_from_root(modes[0].scale))
    points = marginal.extract_population_points(draw_posterior_points(marginal.joint, seed))
    deviations = (points - points.mean(axis=0)) / np.sqrt(len(points))
    # A small ridge keeps the rank full with more parameters than draws.
    ridge = 1e-3 * np.diag(np.linalg.norm(deviations, axis=0))
    return Gaussian(points.mean(axis=0), compute_cholesky_from_root(np.hstack([deviations.T, ridge])))


class _Chains:
    """`CHAINS` chains for each generator, as the rows of one batch."""

    def __init__(self, objective: Objective, gaussian: Gaussian, rngs: Sequence[np.random.Generator]) -> None:
        self.objective, self.gaussian, self.rngs = objective, gaussian, rngs
        self.rows = np.arange(CHAINS * len(rngs))
        self.points = gaussian.transform_noise(self._draw_normals())
        self.log_densities, self.gradients = objective(self.points, self.rows)
        if (rejected := ~np.isfinite(self.log_densities)).any():
            self.points[rejected] = gaussian.location
            self.log_densities, self.gradients = objective(self.points, self.rows)

    def _draw_normals(self) -> Floats:
        return np.vstack([rng.standard_normal((CHAINS, len(self.gaussian.location))) for rng in self.rngs])

    def _draw_uniforms(self) -> Floats:
        return np.concatenate([rng.random(CHAINS) for rng in self.rngs])

    @np.errstate(all="ignore")
    def advance_chains(self, step_size: float, steps: int) -> tuple[Floats, Floats]:
        """Advance every chain once. Return the new points, and each proposal's energy error."""
        # Random step sizes let a chain enter regions that are narrower than the metric expects.
        sizes = step_size * (0.6 + 0.7 * self._draw_uniforms())[:, None]
        momenta = self._draw_normals()
        energies = compute_row_dots(momenta, momenta) / 2 - self.log_densities
        points, log_densities, gradients = self.points, self.log_densities, self.gradients
        for _ in range(steps):
            momenta = momenta + sizes / 2 * self.gaussian.whiten_gradients(gradients)
            points = points + (sizes * momenta) @ self.gaussian.scale.T
            # A diverged trajectory is rejected through its NaN momentum. Its point only has to stay finite.
            has_diverged = ~np.isfinite(points).all(axis=1)
            points[has_diverged] = self.points[has_diverged]
            log_densities, gradients = self.objective(points, self.rows)
            momenta = momenta + sizes / 2 * self.gaussian.whiten_gradients(gradients)
        errors = compute_row_dots(momenta, momenta) / 2 - log_densities - energies
        errors[np.isnan(errors)] = np.inf
        accepted = np.log(self._draw_uniforms()) < -errors
        self.points = np.where(accepted[:, None], points, self.points)
        self.log_densities = np.where(accepted, log_densities, self.log_densities)
        self.gradients = np.where(accepted[:, None], gradients, self.gradients)
        return self.points, errors
