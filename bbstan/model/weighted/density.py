"""The weighted log density, for many sets of weights at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bbstan.engines.protocol import LoadedProgram
from bbstan.frontend.naming import GIVEN_WEIGHT_COUNT, GIVEN_WEIGHTS
from bbstan.model.bijector import Bijector
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.target import Objective, Target
from bbstan.runtime import processes

MAX_BATCH_ELEMENTS = 2**20
"""The number of weights that are held in memory at once."""


class WeightedDensity(Protocol):
    """A model's log density and gradient under any weights.

    An implementation must be picklable and thread-safe. Subclass this protocol to inherit the defaults.
    """

    bijector: Any
    """The `Coordinates` of a point: a `Bijector`, or any object with the methods that `numerics` calls."""
    jacobian: bool
    """Whether the density is that of the unconstrained parameters."""
    weight_count: int
    """The length of a weight vector: one for each observation, and a last one if the prior has its own."""
    max_batch: int
    """The largest number of weight vectors to pass to `bind`."""
    requires_integer_weights: bool = False
    """Whether it takes only weights that are whole numbers."""
    in_process: bool = True
    """False if each call starts a process, so that batches should be as large as memory allows."""
    noise: float = 0.0
    """See `Target.noise`."""
    tolerance: float = 0.0
    """The density's own error, in posterior sds. Optima need not be located more precisely."""
    has_precise_warm_start: bool = False
    """True if `compute_warm_start` should always be used, and is accurate enough for one gradient to confirm it."""

    def bind_weights(self, weights: Floats) -> Objective:
        """Return the objective in which problem i has `weights[i]`. One call evaluates each problem at most once.

        It serves one batch in one thread, so it may keep state for each problem, but none that problems share.
        """

    def bind_refined(self, weights: Floats, coarse_objective: Objective, rows: Ints) -> Objective:
        """Return `bind_weights(weights)`, starting from the state of `rows` in the previous density's objective."""
        return self.bind_weights(weights)

    def evaluate(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the log density and its gradient at each row of `points`, under one weight vector."""

    def compute_log_likelihoods(self, points: Floats, weights: Floats) -> Floats | None:
        """Return the log density's derivative in each weight, of shape (points, width), or None if unavailable."""
        return None

    def compute_warm_start(self, starts: Floats, weights: Floats) -> Floats | None:
        """Return an approximate optimum for each start and row of weights, or None if there is no cheap one."""
        return None

    def bind_approximation(self, weights: Floats) -> Objective | None:
        """Return a cheap approximation to `bind_weights` that gives each problem's curvature, or None."""
        return None

    def confirm_optima(self, points: Floats, weights: Floats) -> Bools:
        """Return a mask of the optima that are known to be accurate. The others are checked on `refine_density`."""
        return np.ones(len(points), dtype=bool)

    def measure_changes(self, points: Floats, refined_points: Floats) -> Floats:
        """Return the distance from a coarser density's optima to this one's. At most 1 confirms the latter."""
        return np.zeros(len(points))

    def get_min_difference_step(self) -> float:
        """Return `Target.min_difference_step`."""
        return 0.0

    def measure_call_seconds(self, point: Floats) -> float | None:
        """Return the time of one call of the engine, if a gradient takes several. Only those calls run in parallel."""
        return None

    def find_higher_starts(self, optima: Floats, weights: Floats) -> Floats:
        """Return a higher starting point for each spurious optimum on a bound, and NaN for the other optima."""
        return np.full_like(optima, np.nan)

    def refine_density(self) -> "WeightedDensity | None":
        """Return a more accurate and costlier density, on which optima are checked, or None."""
        return None


@dataclass(frozen=True)
class WeightsAsParameters(WeightedDensity):
    """The weights are the program's last parameters, so one loaded program serves every draw."""

    loaded: LoadedProgram
    bijector: Bijector
    jacobian: bool
    weight_count: int
    noise: float = 0.0
    max_batch: int = 2048

    def __post_init__(self) -> None:
        object.__setattr__(self, "in_process", self.loaded.engine.capabilities.in_process)

    def bind_weights(self, weights: Floats) -> Objective:
        dims = self.bijector.dims
        buffer = np.empty((len(weights), dims + self.weight_count))
        buffer[:, dims:] = weights

        def evaluate_objective(points: Floats, rows: Ints) -> tuple[Floats, Floats]:
            processes.raise_if_stopping()
            buffer[rows, :dims] = points
            return self.loaded.log_density(buffer, self.jacobian, rows, keep=dims)

        return evaluate_objective

    def evaluate(self, points: Floats, weights: Floats, keep: int | None = None) -> tuple[Floats, Floats]:
        """`keep` is the number of gradient components to return: the parameters' first, then the weights'."""
        parts = [
            self.loaded.log_density(
                np.hstack([chunk, np.broadcast_to(weights, (len(chunk), self.weight_count))]),
                self.jacobian,
                keep=keep or self.bijector.dims,
            )
            for chunk in np.array_split(
                points, min(len(points), 1 + len(points) * self.weight_count // MAX_BATCH_ELEMENTS)
            )
        ]
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def compute_log_likelihoods(self, points: Floats, weights: Floats) -> Floats:
        dims = self.bijector.dims
        return self.evaluate(points, weights, keep=dims + self.weight_count)[1][:, dims:]

    def compute_warm_start(self, starts: Floats, weights: Floats) -> Floats | None:
        if not self.loaded.engine.capabilities.optimize:
            return None
        extras = [{GIVEN_WEIGHT_COUNT: self.weight_count, GIVEN_WEIGHTS: row} for row in weights]
        return np.asarray(self.loaded.optimize(starts, self.jacobian, extras))


@dataclass(frozen=True)
class WeightsAsData(WeightedDensity):
    """A weight variable that cannot be a parameter. The program is loaded again for every draw."""

    model: Model
    variable: str
    jacobian: bool
    weight_count: int
    max_batch: int = 1
    bijector: Bijector = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bijector", self.model.bijector)
        is_integer = self.model.data[self.variable].dtype.kind == "i"
        object.__setattr__(self, "requires_integer_weights", is_integer)

    def reweight_model(self, weights: Floats) -> Model:
        """Return the model with its declared weights, such as survey weights, multiplied by `weights`."""
        product = self.model.data[self.variable] * weights
        # Whole counts times their mean weights are whole numbers up to rounding error.
        return self.model.with_data(
            **{self.variable: product.round(9) if self.requires_integer_weights else product}
        )

    def bind_weights(self, weights: Floats) -> Objective:
        models = [self.reweight_model(row) for row in weights]

        def evaluate_objective(points: Floats, rows: Ints) -> tuple[Floats, Floats]:
            processes.raise_if_stopping()
            pairs = [
                models[row].log_density_gradient(point, self.jacobian)
                for point, row in zip(points, rows, strict=True)
            ]
            return np.array([pair[0] for pair in pairs]), np.array([pair[1] for pair in pairs])

        return evaluate_objective

    def evaluate(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        return self.reweight_model(weights).log_density_gradient(points, self.jacobian)

    def compute_warm_start(self, starts: Floats, weights: Floats) -> Floats | None:
        if not self.model.optimizer:
            return None
        optimizers: Sequence[Any] = [self.reweight_model(row).optimizer for row in weights]
        return np.vstack(
            [optimize(start[None], self.jacobian) for optimize, start in zip(optimizers, starts, strict=True)]
        )


def create_weighted_target(density: WeightedDensity, weights: Floats) -> Target:
    """Return the density under one weight vector."""
    return Target(
        lambda points: density.evaluate(points, weights),
        density.bijector,
        noise=density.noise,
        min_difference_step=density.get_min_difference_step(),
    )
