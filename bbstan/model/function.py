"""A log density written in Python, inside constraints that Stan declares."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.engines.protocol import Outputs
from bbstan.errors import ArgumentError
from bbstan.model.base import BaseModel
from bbstan.model.bijector import Bijector
from bbstan.model.record import ModelRecord
from bbstan.numerics.arrays import Floats, to_row_matrix

_CHECKED_COORDINATES = 30
_CHECK_STEPS = np.array([1e-3, 1e-5, 1e-7])


class FunctionModel(BaseModel):
    """A Python function of constrained parameters, as a model for `variational`, `laplace` and `multimodal`.

    Parameters
    ----------
    function : callable
        Takes the parameter values as one flat array, in the order of `bijector.names`, and returns their log density
        and its gradient in that order. It leaves the Jacobian to the model. Minus infinity, NaN, a ValueError or an
        ArithmeticError rejects the point.
    declarations : str
        The parameters, as in a Stan `parameters` block.
    data : mapping, optional
        Any sizes and bounds that the declarations name.

    Examples
    --------
    >>> gamma = FunctionModel(lambda x: (np.log(x[0]) - x[0], 1 / x - 1), "real<lower=0> rate;")
    >>> gamma.log_density([0.0])
    -1.0
    """

    def __init__(
        self,
        function: Callable[[Floats], tuple[float, ArrayLike]],
        declarations: str,
        data: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(function) or not isinstance(declarations, str):
            raise ArgumentError(
                'Give a function and its declarations, as in FunctionModel(f, "real mu; real<lower=0> sigma;").'
            )
        self.function, self.bijector = function, Bijector(declarations, data)
        name = getattr(function, "__name__", "")
        self.name = name if name.isidentifier() else "the function"
        self.data = dict(data or {})
        self.engine = "python"
        self._check_gradient()

    def _call_function(self, values: Floats) -> tuple[float, Floats | float, str]:
        """Return the log density, its gradient in the constrained values, and the reason for any rejection."""
        if not np.isfinite(values).all():
            return -np.inf, np.nan, "a parameter overflows"
        try:
            returned = self.function(values.copy())
        except (ValueError, ArithmeticError) as error:
            return -np.inf, np.nan, f"{self.name} raised {type(error).__name__}: {error}"
        try:
            log_density, gradient = returned
            log_density = np.asarray(log_density, dtype=float).item()
            if not np.isfinite(log_density):
                return -np.inf, np.nan, f"{self.name} returned {log_density}"
            gradient = np.atleast_1d(np.asarray(gradient, dtype=float))
            if gradient.shape == values.shape:
                return log_density, gradient, ""
        except (TypeError, ValueError):
            pass
        raise ArgumentError(
            f"{self.name} must return a pair: the log density, and its gradient as a flat array of length "
            f"{len(values)} in the order of bijector.names. It returned {returned!r:.200}."
        )

    @np.errstate(all="ignore")
    def log_density_gradient(self, points: ArrayLike, jacobian: bool = True) -> tuple[Any, Floats]:
        rows = to_row_matrix(points, self.dims)
        values = self.bijector.forward(rows)
        log_densities, value_gradients = np.empty(len(rows)), np.empty_like(values)
        for index, row in enumerate(values):
            log_densities[index], value_gradients[index], _ = self._call_function(row)
        gradients = self.bijector.pull_back(rows, np.where(np.isfinite(value_gradients), value_gradients, 0))
        gradients[~np.isfinite(value_gradients).all(axis=1)] = np.nan
        if jacobian:
            log_densities += self.bijector.log_jacobian(rows)
        else:
            gradients -= self.bijector.log_jacobian_gradient(rows)
        return (log_densities, gradients) if np.ndim(points) == 2 else (float(log_densities[0]), gradients[0])

    @np.errstate(all="ignore")
    def _check_gradient(self) -> None:
        """Compare the gradient with finite differences, since a wrong one gives a fit that looks converged."""
        rng = np.random.default_rng(0)
        points = rng.uniform(-1, 1, (8, self.dims))
        log_densities, gradients = self.log_density_gradient(points)
        for row in np.flatnonzero(np.isfinite(log_densities + gradients.sum(axis=1)))[:2]:
            for axis in rng.permutation(self.dims)[:_CHECKED_COORDINATES]:
                steps = np.outer(_CHECK_STEPS, np.arange(self.dims) == axis)
                forward_values, backward_values = self.log_density(
                    points[row] + np.concatenate([steps, -steps])
                ).reshape(2, -1)
                differences, analytic = (
                    (forward_values - backward_values) / (2 * _CHECK_STEPS),
                    gradients[row, axis],
                )
                # Allow for the error of the differences, from a nonsmooth point or single-precision rounding.
                error = abs(differences[1] - differences[0]) + 1e-4 * (1 + abs(log_densities[row]))
                if np.abs(differences - analytic).min() > 0.01 * abs(analytic) + 3 * error:
                    raise ArgumentError(
                        f"The gradient from {self.name} disagrees with its log density in "
                        f"{self.bijector.get_coordinate_name(axis)}: on the unconstrained scale it gives "
                        f"{analytic:.6g}, and "
                        f"finite differences give {differences[1]:.6g}. "
                        "It must be the gradient in the parameter values."
                    )

    @np.errstate(all="ignore")
    def explain_rejection(self, point: Floats) -> str:
        return self._call_function(self.bijector.forward(point))[2]

    def compute_outputs(self, points: Floats, seed: int) -> Outputs:
        return Outputs(self.bijector.columns, self.bijector.forward(points))

    def to_record(self) -> ModelRecord:
        return ModelRecord(name=self.name, text=None, data=self.data)

    def get_versions(self) -> dict[str, str]:
        from bbstan import __version__

        return {"bbstan": __version__, "numpy": np.__version__}

    def __repr__(self) -> str:
        return f"FunctionModel({self.name}, {self.bijector!r})"
