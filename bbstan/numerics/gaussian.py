"""A Gaussian distribution on the unconstrained space."""

from dataclasses import dataclass

import numpy as np

from bbstan.numerics.arrays import Floats

MAX_MAGNITUDE = 1e100
"""The largest coordinate or scale that the algorithms accept. Its square is still far from overflow."""
TINY = 1e-300
"""Added to a denominator or a weight so that it is never exactly zero."""
_MAX_LOG_RATIO_SD = 1.0
"""The sd of the log importance ratios at which a Gaussian's importance sampling efficiency falls to about 37%."""


def compute_cholesky_from_root(root: Floats) -> Floats:
    """Return the Cholesky factor of `root @ root.T`. Forming that product would square the condition number."""
    upper = np.asarray(np.linalg.qr(root.T, mode="r"), dtype=float)
    return upper.T * np.where(upper.diagonal() < 0, -1, 1)


def compute_whitener(scale: Floats) -> Floats:
    """Invert a square root of a covariance. Rows are equilibrated first, so that units do not affect accuracy."""
    sds = np.linalg.norm(scale, axis=1)
    return np.linalg.inv(scale / sds[:, None]) / sds


def is_adequate_fit(log_ratios: Floats) -> bool:
    """Return True if the log importance ratios of a Gaussian's draws are finite and vary little."""
    return bool(np.isfinite(log_ratios).all() and log_ratios.std() < _MAX_LOG_RATIO_SD)


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The distribution of `location + scale @ noise` for standard normal `noise`.

    `scale` is lower triangular, or a vector that holds the diagonal of a mean-field Gaussian.
    """

    location: Floats
    scale: Floats

    @classmethod
    def create_standard(cls, dims: int, mean_field: bool) -> "Gaussian":
        return cls(np.zeros(dims), np.ones(dims) if mean_field else np.eye(dims))

    @property
    def mean_field(self) -> bool:
        return self.scale.ndim == 1

    @property
    def diagonal(self) -> Floats:
        return self.scale if self.mean_field else self.scale.diagonal()

    @property
    def sds(self) -> Floats:
        return self.scale if self.mean_field else np.sqrt(np.einsum("ij,ij->i", self.scale, self.scale))

    @property
    def is_representable(self) -> bool:
        """Whether the location and scale are clear of overflow and underflow."""
        magnitude = np.abs(self.scale).max() + np.abs(self.location).max()
        return bool(magnitude < MAX_MAGNITUDE and self.diagonal.min() > 1 / MAX_MAGNITUDE)

    def to_mean_field(self) -> "Gaussian":
        """Return the mean-field Gaussian that is nearest in KL divergence. Its sds are the conditional sds."""
        if self.mean_field:
            return self
        return Gaussian(self.location, 1 / np.linalg.norm(compute_whitener(self.scale), axis=0))

    def transform_noise(self, noise: Floats) -> Floats:
        """Map standard normal noise to points."""
        return self.location + (noise * self.scale if self.mean_field else noise @ self.scale.T)

    def to_noise(self, points: Floats) -> Floats:
        """Map rows of points to standard normal noise."""
        offsets = points - self.location
        return offsets / self.scale if self.mean_field else offsets @ compute_whitener(self.scale).T

    def whiten_gradients(self, gradients: Floats) -> Floats:
        """Convert gradients with respect to the points to gradients with respect to the noise."""
        return gradients * self.scale if self.mean_field else gradients @ self.scale

    def compute_log_density(self, noise: Floats) -> Floats:
        """Return the normalised log density at the points that rows of `noise` map to."""
        constant = np.log(self.diagonal).sum() + len(self.location) * np.log(2 * np.pi) / 2
        return -np.einsum("ij,ij->i", noise, noise) / 2 - constant

    def compose_with(self, inner: "Gaussian") -> "Gaussian":
        """Convert `inner` from this Gaussian's noise coordinates to its point coordinates."""
        scale = self.scale * inner.scale if self.mean_field else self.scale @ inner.scale
        return Gaussian(self.transform_noise(inner.location), scale)

    def extrapolate_from(self, previous: "Gaussian") -> "Gaussian":
        """Apply once more the affine map, in noise coordinates, that leads from `previous` to this Gaussian."""
        if self.mean_field:
            scale = self.scale / previous.scale
        else:
            scale = np.tril(compute_whitener(previous.scale) @ self.scale)
        return self.compose_with(Gaussian(previous.to_noise(self.location), scale))

    def compute_movements(self, previous: "Gaussian") -> Floats:
        """Return the signed change from `previous` in each coordinate's mean (in sds), and then in each log sd."""
        sds, previous_sds = self.sds, previous.sds
        shifts = (self.location - previous.location) / np.minimum(sds, previous_sds)
        return np.concatenate([shifts, np.log(sds / previous_sds)])

    def measure_change(self, other: "Gaussian") -> float:
        """Return the largest difference in any coordinate's mean (in sds) or log sd."""
        return float(np.abs(self.compute_movements(other)).max())
