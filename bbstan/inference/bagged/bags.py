"""Samples a batch of bags: runs short chains, checks them, and retries those that fail with safer settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bbstan.inference.bagged.thresholds import THRESHOLDS
from bbstan.model.weighted.weights import WeightScheme
from bbstan.numerics.arrays import Floats
from bbstan.numerics.chain_diagnostics import compute_chain_diagnostics
from bbstan.runtime.seeds import create_random_stream

CHAINS = 2
"""The number of chains in each bag."""

_CHAIN_STREAMS = 20


@dataclass(frozen=True)
class BagChains:
    """One bag's chains after their warm-up."""

    points: Floats
    """Unconstrained, of shape (chains, draws, dims). NaN if the sampler could not run."""
    acceptance: float
    divergences: int


class BagSampler(Protocol):
    """Samples the posterior under given weights. It must be picklable."""

    @property
    def attempt_count(self) -> int:
        """The largest number of attempts at a bag. Each is slower and safer than the last."""

    @property
    def batch_size(self) -> int:
        """The number of bags in one task."""

    def sample_chains(
        self, weights: Floats, rngs: Sequence[np.random.Generator], attempt: int, min_draws: int
    ) -> list[BagChains]:
        """Run chains of at least `min_draws` draws for each row of `weights`, with that row's generator."""


@dataclass(frozen=True)
class Bag:
    """One bag's draws for the pool, and the diagnostics of its last attempt."""

    points: Floats
    r_hat: float
    divergences: int
    converged: bool
    retried: bool


@dataclass(frozen=True)
class BaggingJob:
    """The inputs that all bags share."""

    sampler: BagSampler
    scheme: WeightScheme
    draws_per_bag: int
    seed: int


def sample_bags(job: BaggingJob, bag_indices: range) -> list[Bag]:
    """Sample the bags at `bag_indices`. One that fails every attempt is still returned, marked as not converged."""
    weights = job.scheme.get_rows(bag_indices.start, bag_indices.stop)
    min_draws = -(-job.draws_per_bag // CHAINS)
    bags: dict[int, Bag] = {}
    pending = list(range(len(bag_indices)))
    for attempt in range(job.sampler.attempt_count):
        rngs = [
            create_random_stream(job.seed, _CHAIN_STREAMS, bag_indices[index], attempt) for index in pending
        ]
        for index, chains in zip(
            pending, job.sampler.sample_chains(weights[pending], rngs, attempt, min_draws), strict=True
        ):
            bags[index] = _check_chains(chains, job.draws_per_bag, retried=attempt > 0)
        pending = [index for index in pending if not bags[index].converged]
        if not pending:
            break
    return [bags[index] for index in range(len(bag_indices))]


def compute_max_r_hat(points: Floats) -> float:
    """Return the largest split R-hat of any coordinate. It is infinite if a chain is constant."""
    r_hats = compute_chain_diagnostics(points, with_mcse=False)["r_hat"]
    return float(np.nan_to_num(r_hats, nan=np.inf, posinf=np.inf).max())


def _check_chains(chains: BagChains, draw_count: int, retried: bool) -> Bag:
    points = chains.points.reshape(-1, chains.points.shape[-1])
    r_hat = compute_max_r_hat(chains.points)
    converged = (
        r_hat <= THRESHOLDS.max_r_hat
        and chains.acceptance >= THRESHOLDS.min_acceptance
        and chains.divergences <= THRESHOLDS.max_divergent_share * len(points)
    )
    evenly_spaced = np.linspace(len(points) - 1, 0, draw_count).round().astype(int)[::-1]
    return Bag(points[evenly_spaced], r_hat, chains.divergences, converged, retried)
