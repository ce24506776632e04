"""Restart points that escape the spurious optima of a covariance parameterised by sds and correlations.

Where an sd is 0, negating its effect's correlations leaves the density unchanged but negates its derivative in that
sd. An optimum on that bound may therefore have an ascent direction after the reflection.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bbstan.model.bijector import Bijector
from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.correlations import find_correlation_coordinates


@dataclass(frozen=True)
class ReflectionSettings:
    """All on the unconstrained scale."""

    bound_distance: float = 5.0
    """A log sd this far below the posterior mode (a factor of 150) counts as on its bound."""
    restart_distance: float = 4.0
    """A restart puts the log sd this far below the mode: close enough to 0 to compare the slopes there."""
    strong_correlation: float = 3.0
    """A correlation of at least 0.9. The slope in the sd is proportional to the correlation, so weak ones hide it."""


REFLECTION = ReflectionSettings()


@dataclass(frozen=True)
class Reflections:
    """The sign changes that a model's correlations allow."""

    signs: Floats
    """A row for each effect that has correlations: -1 at the coordinates of those correlations, and 1 elsewhere."""
    may_be_log_sd: Bools
    """For each coordinate."""
    mode: Floats

    @classmethod
    def from_bijector(cls, bijector: Bijector, mode: Floats) -> "Reflections | None":
        """Return None if the model has no correlations."""
        signs: dict[tuple[str, ...], Floats] = {}
        may_be_log_sd = bijector.nonlinear_mask.copy()
        for coordinate, values in zip(*find_correlation_coordinates(bijector), strict=True):
            may_be_log_sd[coordinate] = False
            name, *indices = bijector.columns[values.argmax()].split(".")
            for index in indices[-2:] or [""]:
                signs.setdefault((name, *indices[:-2], index), np.ones(len(mode)))[coordinate] = -1
        return cls(np.unique(list(signs.values()), axis=0), may_be_log_sd, mode) if signs else None

    def generate_starts(self, optima: Floats) -> Iterator[tuple[Bools, Floats]]:
        """Yield a mask over `optima` and a restart point for each selected row.

        The sds on their bound are released one at a time, and then all together.
        """
        is_on_bound = self.may_be_log_sd & (optima < self.mode - REFLECTION.bound_distance)
        columns = np.arange(is_on_bound.shape[1])
        releases = [is_on_bound & (columns == column) for column in np.flatnonzero(is_on_bound.any(axis=0))]
        releases.append(is_on_bound & (is_on_bound.sum(axis=1, keepdims=True) > 1))
        for is_released in releases:
            if (rows := np.asarray(is_released.any(axis=1))).any():
                for reflected in self._reflect_points(optima[rows]):
                    yield (
                        rows,
                        np.where(is_released[rows], self.mode - REFLECTION.restart_distance, reflected),
                    )

    def _reflect_points(self, points: Floats) -> Iterator[Floats]:
        """Yield each reflection of `points`, and variants with strong correlations of either sign."""
        strengthened = np.copysign(np.maximum(np.abs(points), REFLECTION.strong_correlation), points)
        for signs in self.signs:
            yield points * signs
            for other_signs in (1, *self.signs):
                yield np.where(signs < 0, strengthened * other_signs, points)
