"""Each unit's likelihood, as a function of the parameters that importance sampling reweights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bbstan.inference.model_comparison.posterior import Posterior
from bbstan.inference.model_comparison.units import CrossValidationUnits
from bbstan.numerics.arrays import Floats, Ints


@dataclass(frozen=True)
class UnitLikelihoods:
    """The functions take rows of the model's points, restricted to `coordinates`."""

    unit_indices: Ints
    """The units that it has, in ascending order."""
    coordinates: Ints | slice
    integrated_names: tuple[str, ...]
    batch_size: int
    evaluate: Callable[[Floats], Floats]
    """Returns the log likelihoods, (points, units), for a batch of points."""
    evaluate_with_posterior: Callable[[Floats], tuple[Floats, Floats]]
    """Also returns the log posterior density, up to a constant."""

    def evaluate_unit(self, points: Floats, unit: int) -> Floats:
        """Return one unit's log likelihood at any number of points."""
        column = np.searchsorted(self.unit_indices, unit)
        return np.concatenate(
            [self.evaluate(batch)[:, column].copy() for batch in self._split_points(points)]
        )

    def evaluate_posteriors(self, points: Floats, unit: int) -> tuple[Floats, Floats]:
        """Return the log posterior density at any number of points, and the same without `unit`."""
        column, parts = np.searchsorted(self.unit_indices, unit), []
        for batch in self._split_points(points):
            log_likelihoods, log_posteriors = self.evaluate_with_posterior(batch)
            with np.errstate(invalid="ignore"):
                parts.append((log_posteriors, log_posteriors - log_likelihoods[:, column]))
        with_unit, without_unit = np.hstack(parts)
        return with_unit, without_unit

    def _split_points(self, points: Floats) -> list[Floats]:
        return np.array_split(points, -(-len(points) // self.batch_size))


def create_conditional_likelihoods(posterior: Posterior, units: CrossValidationUnits) -> UnitLikelihoods:
    """Return the likelihood of every unit, given all parameters."""

    def evaluate(points: Floats) -> Floats:
        return units.sum_by_unit(posterior.density.evaluate(points))

    return UnitLikelihoods(
        np.arange(len(units)),
        slice(None),
        (),
        posterior.batch_size,
        evaluate,
        lambda points: (evaluate(points), posterior.model.log_density(points)),
    )
