"""The inputs and outputs of a worker."""

from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np

from bbstan.inference.bootstrap.optima.expansion import Expansion
from bbstan.inference.bootstrap.optima.full_data import WarmStart
from bbstan.model.weighted.density import WeightedDensity
from bbstan.model.weighted.weights import GivenWeights, RandomWeights, draw_prior_weights
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization import Mode
from bbstan.numerics.optimization.preconditioner import Preconditioner


class Status(IntEnum):
    """The outcome of one draw's optimisation."""

    INTERIOR = 0
    ON_BOUND = 1
    FAILED = 2


@dataclass(frozen=True)
class Fits:
    """One row per draw. Points are unconstrained, and NaN where the draw failed."""

    points: Floats
    log_densities: Floats
    status: Ints
    retried: Bools
    gradient_counts: Ints
    """The number of gradient evaluations."""
    starts: Floats
    inexact: Bools
    """A mask of the draws at which the density reports that its approximation error exceeds its tolerance."""

    @staticmethod
    def join_parts(parts: list["Fits"]) -> "Fits":
        return Fits(
            *(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Fits))
        )


@dataclass(frozen=True)
class Job:
    """The state that all draws share. It is sent to each worker once."""

    density: WeightedDensity
    warm_starts: list[WarmStart]
    """One for each full-data optimum, the highest first."""
    expansion: Expansion | None
    """At the first warm start. None with restarts."""
    tolerance: float
    """In sds."""
    observation_count: int
    prior_weight: float | str
    seed: int
    use_stan_optimizer: bool = False
    """Whether each draw first runs the engine's optimiser, if the engine has one."""
    may_be_rank_deficient: bool = False
    """Whether zero weights could leave some direction without any curvature."""
    refines_optima: bool = True
    """Whether each optimum is checked on the density's finer quadrature rules."""

    @property
    def laplace_modes(self) -> list[Mode]:
        """The Laplace approximation at each full-data optimum."""
        return [start.full_data.laplace for start in self.warm_starts]

    @property
    def preconditioners(self) -> list[tuple[WarmStart, Preconditioner]]:
        """Those of all the warm starts, each with its warm start."""
        return [
            (start, preconditioner) for start in self.warm_starts for preconditioner in start.preconditioners
        ]

    def build_program_weights(self, observations: Floats, prior: Floats) -> Floats:
        """Build the program's weights. Without a prior weight, dividing the others by it gives the same optimum."""
        if self.density.weight_count > self.observation_count:
            return np.column_stack([observations, prior])
        return observations if self.prior_weight == 1 else observations / prior[:, None]

    def compute_mean_weights(self, weights: Floats) -> Floats:
        """Return the observations' mean in each row of the program's `weights`. The curvature is proportional to it."""
        return np.asarray(weights[:, : self.observation_count].mean(axis=1))

    def generate_weights(self, scheme: RandomWeights | GivenWeights, start: int, stop: int) -> Floats:
        """Return the program's weights for the draws in `range(start, stop)`."""
        return self.build_program_weights(
            scheme.get_rows(start, stop), draw_prior_weights(self.prior_weight, self.seed, start, stop)
        )


@dataclass(frozen=True)
class Task:
    """The draws in `range(start, stop)`."""

    start: int
    stop: int
    weights: RandomWeights | GivenWeights
    restarts: Floats | None
    """Starting points, of shape (draws, restarts, parameters)."""
