"""The tails of bounded effects, beyond the point where their values round to the bound.

`inv_logit(x)` is exactly 1 above x = 37, where Stan's density is 0 or infinite. A beta effect with a second shape of
0.05 has a sixth of its mass there. The log of a power of the distance from the bound is linear in x, so it is
extrapolated from where it is still accurate.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bbstan.model.bijector import Bijector
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.target import LogDensity


@dataclass(frozen=True)
class SaturationSettings:
    """All are on the unconstrained scale."""

    rounding_limit: float = 22.0
    """Here the distance from a bound other than 0 has a relative rounding error of 4e-7."""
    underflow_limit: float = 300.0
    """Here a value's square, and the reciprocal of that, are still normal floating-point numbers."""
    difference_step: float = 4.0
    """The longest step back from a limit that measures the slope."""
    probe_magnitudes: tuple[float, float] = (45.0, 50.0)
    """A value rounds to its bound if it is the same at both."""


SATURATION = SaturationSettings()


def find_saturation_limits(bijector: Bijector, elements: Mapping[str, Ints]) -> Floats:
    """Return each coordinate's lower and upper limit, (2, dims). They are infinite unless it is a bounded effect.

    `elements` has the coordinate of each element of each effect.
    """
    signs, magnitudes = np.array([[-1], [1]]), np.full((2, bijector.dims), np.inf)
    # One effect can be the scale of another. Their density then depends on their ratio, which clipping would change.
    underflow_limit = SATURATION.underflow_limit if len(elements) == 1 else np.inf
    for name, coordinates in elements.items():
        if (is_bounded := bijector.nonlinear_mask[coordinates]).any():
            points = np.ones((2, 2, bijector.dims))  # A parameter that is a bound must not be 0.
            points[..., coordinates] = (signs * SATURATION.probe_magnitudes)[..., None]
            values = bijector.variables(bijector.forward(points.reshape(4, -1)))[name].reshape(2, 2, -1)
            changes = signs * (values[:, 1] - values[:, 0])
            # The mask also has the unbounded parameters that are bounds of others.
            is_bounded &= (changes == 0).any(axis=0) | ~np.isclose(*changes)
            limits = np.where(changes == 0, SATURATION.rounding_limit, underflow_limit)
            magnitudes[:, coordinates] = np.where(is_bounded, limits, np.inf)
    return np.asarray(signs * magnitudes)


@dataclass(frozen=True)
class _ExtrapolatedDensity:
    log_density: LogDensity
    limits: Floats

    @np.errstate(all="ignore")
    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        values = points[:, : self.limits.shape[1]]
        rows = np.flatnonzero(((values < self.limits[0]) | (values > self.limits[1])).any(axis=1))
        if not len(rows):
            return self.log_density(points)
        clipped = points.copy()
        clipped[rows, : values.shape[1]] = values[rows].clip(*self.limits)
        excesses = points[rows] - clipped[rows]
        ratios = np.maximum(np.abs(excesses).max(axis=1, keepdims=True) / SATURATION.difference_step, 1)
        results = np.column_stack(self.log_density(np.vstack([clipped, clipped[rows] - excesses / ratios])))
        results[rows] += ratios * (results[rows] - results[len(points) :])
        log_densities = results[: len(points), 0]
        return np.where(np.isfinite(log_densities), log_densities, -np.inf), results[: len(points), 1:]


def extrapolate_density(log_density: LogDensity, limits: Floats) -> LogDensity:
    """Return `log_density`, continued linearly outside `limits`. Any further coordinates of a point have none."""
    return _ExtrapolatedDensity(log_density, limits) if np.isfinite(limits).any() else log_density
