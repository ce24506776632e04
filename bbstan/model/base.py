"""The interface that every kind of model offers to the inference methods."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.engines.protocol import Capabilities, Outputs
from bbstan.errors import ArgumentError, LimitExceededError, UnsupportedModelError
from bbstan.model.bijector import Bijector
from bbstan.model.record import ModelRecord
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import ModeSearch, run_default_search
from bbstan.numerics.target import Target
from bbstan.runtime.validation import MAX_DRAWS, validate_integer, validate_result_size

MAX_HESSIAN_PARAMETERS = 5000
"""A dense Hessian takes 200 MB at this size."""


class BaseModel(ABC):
    """A log density on unconstrained parameters, with the map from those to named values."""

    name: str
    engine: str
    data: Mapping[str, Any]
    bijector: Bijector

    @property
    def dims(self) -> int:
        """The number of unconstrained parameters."""
        return self.bijector.dims

    def _count_columns(self) -> int:
        return len(self.bijector.columns)

    def validate_draw_count(self, draws: object, minimum: int = 1) -> int:
        """Return `draws` as an int, after checking that a result with so many draws is within the limit of size."""
        count = validate_integer("draws", draws, minimum, MAX_DRAWS)
        advice = (
            "Reduce draws, or move large outputs into a local block { ... }, whose variables are not stored."
        )
        validate_result_size(count, self._count_columns(), advice)
        return count

    @property
    def data_size(self) -> int:
        """The number of elements in the data's arrays: a deterministic proxy for the cost of a gradient."""
        return sum(value.size for value in self.data.values() if isinstance(value, np.ndarray))

    @property
    def capabilities(self) -> Capabilities:
        """The capabilities of the engine that runs the model."""
        return Capabilities(in_process=True, optimize=False, pathfinder=False)

    def select_fastest_engine(self) -> "BaseModel":
        """Return the same model on the engine with the lowest call overhead that can run it."""
        return self

    @abstractmethod
    def log_density_gradient(self, points: ArrayLike, jacobian: bool = True) -> tuple[Any, Floats]:
        """The log density and its gradient. Constants are dropped as Stan drops them.

        Parameters
        ----------
        points : array
            One unconstrained point, or rows of them, which go in one batch. `bijector.inverse` makes them from values.
        jacobian : bool
            Whether to add the log Jacobian of the constraints, which makes it the density of the points.

        Returns
        -------
        log_density : float or array
            Minus infinity at a point that is rejected.
        gradient : array
            In the shape of `points`.

        Examples
        --------
        >>> import bbstan
        >>> bbstan.Model("parameters { real mu; } model { mu ~ std_normal(); }").log_density_gradient([2.0])
        (-2.0, array([-2.]))
        """

    def log_density(self, points: ArrayLike, jacobian: bool = True) -> Any:
        """`log_density_gradient` without the gradient."""
        return self.log_density_gradient(points, jacobian)[0]

    @abstractmethod
    def explain_rejection(self, point: Floats) -> str:
        """Return the reason why the density is zero at `point`, or "" if it is unknown."""

    @abstractmethod
    def compute_outputs(self, points: Floats, seed: int) -> Outputs:
        """Return every column of a result at rows of points. A row of NaN gives a row of NaN."""

    @abstractmethod
    def get_versions(self) -> dict[str, str]:
        """Return the versions of the software that a run depends on."""

    @abstractmethod
    def to_record(self) -> ModelRecord:
        """Return the model as plain data, for storage in a result."""

    @property
    def target(self) -> Target:
        """The log posterior density of the unconstrained parameters, Jacobian included."""
        return Target(self.log_density_gradient, self.bijector, self.explain_rejection)

    def get_hessian_target(self) -> Target:
        """Return `target`, after checking that the number of parameters allows a dense Hessian."""
        if self.dims == 0:
            raise UnsupportedModelError(f"{self.name} has no parameters, so there is nothing to fit.")
        if self.dims > MAX_HESSIAN_PARAMETERS:
            raise LimitExceededError(
                f"{self.name} has {self.dims:,} parameters, and this method takes at most "
                f"{MAX_HESSIAN_PARAMETERS:,}. Use sample, which has no such limit."
            )
        return self.target

    @cached_property
    def mode_search(self) -> ModeSearch:
        """A quick search for the posterior's modes, which the methods share. Treat it as read-only."""
        return run_default_search(self.get_hessian_target())


def require_model(model: object) -> None:
    if not isinstance(model, BaseModel):
        raise ArgumentError('The first argument must be a model, as in bbstan.Model("model.stan", data).')
