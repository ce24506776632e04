"""The log density that the algorithms work on, with the metadata that error messages need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints

LogDensity = Callable[[Floats], tuple[Floats, Floats]]
"""Returns the log densities and gradients at rows of unconstrained points."""
Objective = Callable[[Floats, Ints], tuple[Floats, Floats]]
"""A batch of problems: maps rows of points and the problem index of each row to log densities and gradients."""

SOLVER_NOISE = 1e-3
"""The noise of a density that calls an ODE solver, and is no integral. It jumps wherever the solver changes its steps,
by up to about 1,000 times the usual tolerance."""


def restrict_objective(objective: Objective, problems: Ints) -> Objective:
    """Return the objective whose problem i is problem `problems[i]` of `objective`."""
    return lambda points, rows: objective(points, problems[rows])


def fix_coordinates(objective: Objective, is_fixed: Bools) -> Objective:
    """Return `objective` with no gradient in the `is_fixed` coordinates, which then stay at their starts."""

    def evaluate_free(points: Floats, rows: Ints) -> tuple[Floats, Floats]:
        log_densities, gradients = objective(points, rows)
        return log_densities, np.where(is_fixed, 0, gradients)

    return evaluate_free


class Coordinates(Protocol):
    """The map from a target's unconstrained coordinates to named parameter values. `Bijector` implements it."""

    @property
    def dims(self) -> int: ...

    @property
    def nonlinear_mask(self) -> Bools:
        """A mask of the coordinates that a constraint transforms nonlinearly."""

    @property
    def is_invertible(self) -> bool:
        """Whether distinct points always give distinct parameter values."""

    @property
    def names(self) -> list[str]:
        """The name of each value that `forward` returns."""

    def forward(self, points: Any) -> Floats:
        """Map unconstrained points to parameter values."""

    def log_jacobian_gradient(self, points: Floats) -> Floats:
        """Return the gradient of log |det J| of `forward` at rows of points."""

    def describe_direction(self, direction: Floats) -> str:
        """Format the names of the parameters that dominate `direction`."""


@dataclass(frozen=True)
class Target:
    log_density: LogDensity
    bijector: Coordinates
    rejection: Callable[[Floats], str] = lambda _point: ""
    """Returns the reason why the density is zero at a point, or an empty string."""
    engine_optimizer: Callable[[Floats], Floats] | None = None
    """The engine's optimiser, where that is faster than `maximize`. Its results are used only as starting points."""
    noise: float = 0.0
    """A bound on the inconsistency between the log density and its gradient, such as quadrature error. The line
    search tests a step that changes the log density by less than this with the gradient alone."""
    min_difference_step: float = 0.0
    """In sds. Over a shorter step, a finite difference of the gradient is mostly noise."""

    @property
    def is_integral(self) -> bool:
        return self.noise > SOLVER_NOISE

    def evaluate_objective(self, points: Floats, _rows: Ints) -> tuple[Floats, Floats]:
        """Evaluate the target as an `Objective` in which all problems are the same."""
        return self.log_density(points)
