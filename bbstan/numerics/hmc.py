"""Vectorised Hamiltonian Monte Carlo (Neal, 2011) with local metrics from a mixture, and annealing with it.

Before each transition a chain draws a nearby component of the mixture, and uses that component's scale as its metric.
The component is an auxiliary variable in the Metropolis test, so the target stays invariant. A mixture that fits a
funnel or a curved ridge therefore lets the chains move along it.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.gaussian import MAX_MAGNITUDE
from bbstan.numerics.mixture import Mixture, log_sum_exp
from bbstan.numerics.rowwise import compute_row_dots
from bbstan.numerics.target import Target


class HmcSettings(NamedTuple):
    leapfrog_steps: int = 5
    """Per transition. With a local metric, a short trajectory already decorrelates a chain."""
    initial_step_size: float = 0.8
    """In sds, for one dimension. It scales as dims ** -0.25, which keeps the acceptance rate constant."""
    target_acceptance: float = 0.6
    """Near the optimum for HMC, which is 0.65 in many dimensions."""
    responsibility_power: float = 0.5
    """Components are drawn by this power of their responsibility. At 1, a chain seldom changes component."""
    jitter_offset: float = 0.7
    jitter_scale: float = 0.5
    """The log step size varies by offset - scale * gamma(2). The long left tail suits regions narrower than the fit."""
    long_step_probability: float = 0.1
    long_step_log_factors: tuple[float, float] = (1.0, 3.5)
    """Occasional long steps suit regions that are wider than the fit."""


HMC = HmcSettings()


@dataclass(frozen=True)
class ChainState:
    """The current state of a population of chains, with one row per chain."""

    points: Floats
    log_densities: Floats
    gradients: Floats
    log_terms: Floats
    """The mixture's log terms, with one column per component."""

    @property
    def log_ratios(self) -> Floats:
        """The log of the target density over the mixture density."""
        ratios = self.log_densities - log_sum_exp(self.log_terms.T)
        return np.where(np.isnan(ratios), -np.inf, ratios)

    def replace_rows(self, mask: Bools, other: "ChainState") -> "ChainState":
        rows = mask[:, None]
        return ChainState(
            np.where(rows, other.points, self.points),
            np.where(mask, other.log_densities, self.log_densities),
            np.where(rows, other.gradients, self.gradients),
            np.where(rows, other.log_terms, self.log_terms),
        )


class HamiltonianKernel:
    """Transitions for a population of chains. The step size adapts to the population's acceptance rate."""

    def __init__(self, target: Target, mixture: Mixture) -> None:
        self.target, self.mixture = target, mixture
        self.step_size = HMC.initial_step_size * target.bijector.dims**-0.25

    def create_state(self, points: Floats) -> ChainState:
        return ChainState(points, *self.target.log_density(points), self.mixture.compute_log_terms(points).T)

    @np.errstate(all="ignore")
    def advance_chains(self, state: ChainState, rng: np.random.Generator, power: float = 1.0) -> ChainState:
        """Make one transition per chain, leaving target ** power * mixture ** (1 - power) invariant."""
        chain_count = len(state.points)
        gumbel_noise = rng.gumbel(size=state.log_terms.shape)
        components = np.argmax(HMC.responsibility_power * state.log_terms + gumbel_noise, axis=1)
        momenta = rng.normal(size=state.points.shape)
        step_sizes = self._draw_step_sizes(chain_count, rng)
        trial, final_momenta = self._integrate_leapfrog(state, components, momenta, step_sizes, power)
        log_acceptance = _compute_log_joint(trial, components, final_momenta, power)
        log_acceptance -= _compute_log_joint(state, components, momenta, power)
        accepted = log_acceptance > -rng.exponential(size=chain_count)
        self.step_size *= float(np.exp(accepted.mean() - HMC.target_acceptance))
        return state.replace_rows(accepted, trial)

    def _draw_step_sizes(self, count: int, rng: np.random.Generator) -> Floats:
        log_factors = HMC.jitter_offset - HMC.jitter_scale * rng.gamma(2, size=count)
        is_long = rng.random(count) < HMC.long_step_probability
        log_factors += np.where(is_long, rng.uniform(*HMC.long_step_log_factors, count), 0)
        return self.step_size * np.exp(log_factors)

    def _integrate_leapfrog(
        self, state: ChainState, components: Ints, momenta: Floats, step_sizes: Floats, power: float
    ) -> tuple[ChainState, Floats]:
        """Integrate each trajectory in the whitened coordinates of its chain's component.

        The mixture's force is approximated by that component's. The Metropolis test corrects the error.
        """
        # After sorting by component, each component's chains are a slice.
        order = np.argsort(components, kind="stable")
        edges = np.searchsorted(components[order], np.arange(len(self.mixture.components) + 1))
        groups = [
            (component, slice(low, high))
            for component, (low, high) in zip(self.mixture.components, pairwise(edges), strict=True)
            if high > low
        ]
        starts, momenta, steps = state.points[order], momenta[order], step_sizes[order, None]
        whitened = np.concatenate([component.whiten_points(starts[rows]) for component, rows in groups])
        dfs = np.array([component.df for component in self.mixture.components])[components[order]]

        def compute_forces(gradients: Floats, whitened: Floats) -> Floats:
            target_forces = np.concatenate([gradients[rows] @ component.scale for component, rows in groups])
            precisions = (dfs + whitened.shape[1]) / (dfs + compute_row_dots(whitened, whitened))
            return power * target_forces + (1 - power) * (-whitened * precisions[:, None])

        points, forces = starts, compute_forces(state.gradients[order], whitened)
        for _ in range(HMC.leapfrog_steps):
            momenta = momenta + steps / 2 * forces
            moves = steps * momenta
            whitened = whitened + moves
            points = points + np.concatenate([moves[rows] @ component.scale.T for component, rows in groups])
            diverged = ~(np.abs(points) < MAX_MAGNITUDE).all(axis=1)
            points[diverged], momenta[diverged] = starts[diverged], np.nan
            log_densities, gradients = self.target.log_density(points)
            forces = compute_forces(gradients, whitened)
            momenta = momenta + steps / 2 * forces
        inverse_order = np.argsort(order)
        points = points[inverse_order]
        log_terms = self.mixture.compute_log_terms(points).T
        trial = ChainState(points, log_densities[inverse_order], gradients[inverse_order], log_terms)
        return trial, momenta[inverse_order]


def _compute_log_joint(state: ChainState, components: Ints, momenta: Floats, power: float) -> Floats:
    """Return the joint log density of each chain's position, component and momentum."""
    tempered = HMC.responsibility_power * state.log_terms
    log_component = tempered[np.arange(len(components)), components] - log_sum_exp(tempered.T)
    log_position = power * state.log_densities + (1 - power) * log_sum_exp(state.log_terms.T)
    return log_position + log_component - compute_row_dots(momenta, momenta) / 2


@dataclass(frozen=True)
class Trace:
    """The pooled states of all chains, in order of transition."""

    points: Floats
    log_densities: Floats
    log_ratios: Floats
    """The log of the target density over the mixture density."""


def run_chains(
    kernel: HamiltonianKernel, starts: Floats, transitions: int, rng: np.random.Generator, burn_in: int = 0
) -> Trace:
    """Run a chain from each row of `starts`, and discard its first `burn_in` transitions."""
    state, history = kernel.create_state(starts), []
    for _ in range(transitions):
        state = kernel.advance_chains(state, rng)
        history.append((state.points, state.log_densities, state.log_ratios))
    return Trace(*map(np.concatenate, zip(*history[burn_in:], strict=True)))


def anneal_particles(
    kernel: HamiltonianKernel, points: Floats, temperatures: int, rng: np.random.Generator
) -> tuple[ChainState, Floats]:
    """Run annealed importance sampling (Neal, 2001) along the geometric path from the mixture to the target.

    The particles are never resampled, so they stay independent and the usual weight diagnostics apply.

    Parameters
    ----------
    points : ndarray
        Draws of `kernel.mixture`.
    temperatures : int
        The number of evenly spaced powers of the target in (0, 1]. Each costs one transition. With 0, this is plain
        importance sampling.

    Returns
    -------
    state : ChainState
        The final state of the particles.
    log_weights : ndarray
        The mean of their exponentials estimates the target's normalising constant.
    """
    state = kernel.create_state(points)
    if not temperatures:
        return state, state.log_ratios
    log_weights = np.zeros(len(points))
    for power in np.arange(1, temperatures + 1) / temperatures:
        log_weights += state.log_ratios / temperatures
        state = kernel.advance_chains(state, rng, power)
    return state, log_weights
