"""Coordinates in which the marginal density stays nearly polynomial as the effects' sd approaches 0.

A group's likelihood depends on that sd, tau, mostly through tau² + c², where c is the sampling error of its effect. So
it is flat in log(tau) towards 0, and nearly quadratic in log(tau² + c²), where tau = 0 is an ordinary limit.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.optimization import Mode
from bbstan.numerics.target import Target


@dataclass(frozen=True)
class VarianceScaleSettings:
    """Which coordinates are transformed, and how. Distances are in log(tau)."""

    min_sd: float = 0.2
    """With a smaller posterior sd, 0 is over five sds away, and the draws do not approach it."""
    probe_distance: float = 7.0
    """Below the mode: a factor of a thousand."""
    max_probe_slope: float = 0.05
    """Of the log density there. With a steeper one the density vanishes at 0, as for a residual sd."""
    offset_ratio: float = 1.3
    """c over the posterior sd of tau. The fit changes little between 1 and 2."""
    min_ratio: float = 0.01
    """The smallest tau over c. A centred program cannot be evaluated at 0."""


VARIANCE_SCALE = VarianceScaleSettings()


@dataclass(frozen=True)
class VarianceScale:
    """Maps each of `columns` from log(tau) to an affine function of log(1 + tau² / c²).

    The value and the derivative at the mode are unchanged, so the mode's point and scale apply in both coordinates.
    """

    columns: Ints
    log_offsets: Floats
    """log(c)."""
    intercepts: Floats
    slopes: Floats
    centre: Floats
    """Where the draws lie. Without the Jacobian, an sd near 0 is well below its posterior mode, by a Newton step."""

    @classmethod
    def from_mode(cls, target: Target, mode: Mode) -> Self:
        """Transform the logs and logits that are near a lower bound at which `target` has a finite limit."""
        settings = VARIANCE_SCALE
        columns = np.flatnonzero(target.bijector.nonlinear_mask & (mode.sds > settings.min_sd))
        gradient = np.zeros_like(mode.point)
        if len(columns):
            probes = mode.point - settings.probe_distance * np.eye(len(mode.point))[columns]
            gradients = target.log_density(np.vstack([probes, mode.point]))[1]
            columns = columns[np.abs(gradients[np.arange(len(columns)), columns]) < settings.max_probe_slope]
            gradient = gradients[-1] if len(columns) else gradient
        log_sds, ratios = mode.point[columns], settings.offset_ratio * mode.sds[columns]
        slopes = (1 + ratios**2) / 2
        intercepts = log_sds - slopes * np.log1p(ratios**-2)
        centre = mode.point + gradient @ mode.scale @ mode.scale.T
        centre[columns] = np.maximum(centre[columns], intercepts)
        return cls(columns, log_sds + np.log(ratios), intercepts, slopes, centre)

    @property
    def lower_limits(self) -> Floats:
        """Of `columns`, in the transformed coordinates."""
        return self.intercepts + self.slopes * VARIANCE_SCALE.min_ratio**2

    def from_points(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the transformed coordinates of unconstrained points, and their derivatives in those."""
        values, derivatives = points.copy(), np.ones_like(points)
        exponents = 2 * (points[:, self.columns] - self.log_offsets)
        logs = np.logaddexp(0, exponents)
        values[:, self.columns] = self.intercepts + self.slopes * logs
        derivatives[:, self.columns] = 2 * self.slopes * np.exp(exponents - logs)
        return values, derivatives

    def to_points(self, values: Floats) -> Floats:
        """Return the unconstrained points. A value below its lower limit is reflected in that limit."""
        points, limits = values.copy(), self.lower_limits
        logs = (limits + np.abs(values[:, self.columns] - limits) - self.intercepts) / self.slopes
        points[:, self.columns] = self.log_offsets + np.log(np.expm1(logs)) / 2
        return points
