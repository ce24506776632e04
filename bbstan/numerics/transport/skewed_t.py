"""A heavy-tailed distribution for a few scales on the unconstrained space, and its fit to weighted points.

The log of a scale that may be near zero has a long exponential tail on one side. So each coordinate has its own skew,
and a share of the draws is stretched along one axis, which covers a tail that the fit has not seen.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian, compute_whitener
from bbstan.numerics.rowwise import compute_row_dots
from bbstan.numerics.transport.settings import TRANSPORT

_SKEWS = np.linspace(-0.7, 0.7, 15)


def _unskew_values(values: Floats, skews: Any) -> tuple[Floats, Floats]:
    """Solve values = y + skews * (sqrt(1 + y^2) - 1) for y. Return it with the log derivative of that map."""
    shifted, complements = values + skews, 1 - skews * skews
    roots = (shifted - skews * np.sqrt(shifted * shifted + complements)) / complements
    return roots, np.log1p(skews * roots / np.sqrt(1 + roots * roots))


@dataclass(frozen=True, eq=False)
class SkewedT:
    centers: Floats
    sds: Floats
    skews: Floats
    shape: Gaussian
    """The location and the scale matrix of Student's t, for the standardised coordinates."""

    @classmethod
    def from_gaussian(cls, gaussian: Gaussian, inflation: float) -> "SkewedT":
        zeros, sds = np.zeros(len(gaussian.location)), gaussian.sds
        return cls(gaussian.location, inflation * sds, zeros, Gaussian(zeros, gaussian.scale / sds[:, None]))

    @classmethod
    def fit_points(cls, points: Floats, weights: Floats) -> "SkewedT":
        """Choose each skew by a Gaussian's likelihood, and match the moments. `weights` are normalised."""
        centers, dims = weights @ points, points.shape[1]
        sds = np.sqrt(weights @ (points - centers) ** 2)
        roots, log_slopes = _unskew_values(((points - centers) / sds).T, _SKEWS[:, None, None])
        variances = roots**2 @ weights - (roots @ weights) ** 2
        best = np.argmin(np.log(variances) / 2 + log_slopes @ weights, axis=0), np.arange(dims)
        location = roots[best] @ weights
        deviations = roots[best] - location[:, None]
        # Shrinking the correlations by a point's weight keeps the covariance positive definite.
        covariance = deviations * weights @ deviations.T + np.diag(variances[best]) * (weights @ weights)
        return cls(centers, sds, _SKEWS[best[0]], Gaussian(location, np.linalg.cholesky(covariance)))

    def measure_change(self, other: "SkewedT") -> float:
        return Gaussian(self.centers, self.sds).measure_change(Gaussian(other.centers, other.sds))

    @cached_property
    def _whitener(self) -> Floats:
        return compute_whitener(self.shape.scale)

    @cached_property
    def _axes(self) -> Floats:
        """Each column is the unit vector of the noise that moves one coordinate alone."""
        return np.asarray(self._whitener / np.linalg.norm(self._whitener, axis=0))

    @cached_property
    def central_log_density(self) -> float:
        return float(self.compute_log_density(self.centers[None])[0])

    def standardize_points(self, points: Floats) -> Floats:
        return _unskew_values((points - self.centers) / self.sds, self.skews)[0]

    def whiten_points(self, points: Floats) -> Floats:
        return (self.standardize_points(points) - self.shape.location) @ self._whitener.T

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        degrees, dims = TRANSPORT.degrees_of_freedom, len(self.centers)
        noise = rng.standard_normal((count, dims)) * np.sqrt(degrees / rng.chisquare(degrees, (count, 1)))
        rows = np.flatnonzero(rng.random(count) < TRANSPORT.stretched_share)
        axes = self._axes.T[rng.integers(dims, size=len(rows))]
        noise[rows] += (TRANSPORT.stretch_factor - 1) * compute_row_dots(noise[rows], axes)[:, None] * axes
        roots = self.shape.transform_noise(noise)
        return np.asarray(self.centers + self.sds * (roots + self.skews * (np.sqrt(1 + roots * roots) - 1)))

    def compute_log_density(self, points: Floats) -> Floats:
        """Up to a constant that depends only on the dimension."""
        degrees, share, factor = (
            TRANSPORT.degrees_of_freedom,
            TRANSPORT.stretched_share,
            TRANSPORT.stretch_factor,
        )
        roots, log_slopes = _unskew_values((points - self.centers) / self.sds, self.skews)
        noise, dims = (roots - self.shape.location) @ self._whitener.T, len(self.centers)
        bases, power = degrees + compute_row_dots(noise, noise), -(degrees + dims) / 2
        stretched_ratios = (1 - (1 - factor**-2) * (noise @ self._axes).T ** 2 / bases) ** power
        log_kernels = power * np.log(bases) + np.log(
            1 - share + share / factor * stretched_ratios.mean(axis=0)
        )
        return np.asarray(
            log_kernels - log_slopes @ np.ones(dims) - np.log(self.sds * self.shape.diagonal).sum()
        )
