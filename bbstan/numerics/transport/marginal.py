"""Laplace's approximation of the hyperparameters' marginal density."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.runs import CALL_COST
from bbstan.numerics.sparse import (
    ConditionalModes,
    SparseHessian,
    build_sparse_hessian,
    find_conditional_modes,
)
from bbstan.numerics.target import Target
from bbstan.numerics.transport.settings import TRANSPORT

_MICROSECONDS_PER_OPERATION = 0.004
"""For each elementwise operation of a factorisation or a product, with its share of the copies around it."""
_MAX_PATH_STEP = 1.0
"""In a log scale."""


class Tilt(NamedTuple):
    """A linear correction of the log marginal, which is constant beyond `radii` from `center`."""

    center: Floats
    slopes: Floats
    radii: Floats


class OutlierFreeScale(NamedTuple):
    log_scale: float
    """With all log scales at this value, no observation is an outlier."""
    is_constrained: Bools
    is_effect_scale: Bools
    """Masks of the hyperparameters."""

    def build_path(self, location: Floats) -> Floats:
        """Return rows of hyperparameters along which the conditional mode keeps fitting every group.

        All scales start large. Those of the likelihood then return to `location` in small steps. If the effects' scales
        shrank with them, a distant group would become noise again.
        """
        start = np.where(self.is_constrained, self.log_scale, location)
        end = np.where(self.is_effect_scale, start, location)
        return np.linspace(start, end, 1 + int(np.abs(end - start).max() / _MAX_PATH_STEP))


@dataclass(frozen=True, eq=False)
class LaplaceMarginal:
    hessian: SparseHessian
    """Among the latent coordinates."""
    hyperparameters: Ints
    gradient_cost: float
    """An estimate in microseconds. It comes from sizes and never from a clock, so that a seed repeats a run."""
    tilt: Tilt | None = None
    outlier_free_scale: OutlierFreeScale | None = None
    """None unless the likelihood can treat a distant group as noise."""

    @classmethod
    def from_target(
        cls,
        target: Target,
        hyperparameters: Ints,
        gradient_cost: float,
        known_point: Floats | None = None,
        outlier_free_scale: OutlierFreeScale | None = None,
    ) -> "LaplaceMarginal":
        """Find the Hessian's sparsity near the origin, and near `known_point` for a density that may be flat there."""
        latent = np.delete(np.arange(target.bijector.dims), hyperparameters)
        # A length scale that is too short or too long makes some links between effects vanish in rounding.
        centers = np.zeros((2, target.bijector.dims))
        centers[:, hyperparameters] = np.array(TRANSPORT.pattern_locations)[:, None]
        if outlier_free_scale:
            # Exponential tails have no curvature, so at a small scale the rows link no effects.
            centers = np.vstack([centers, centers[0]])
            centers[-1, hyperparameters] = outlier_free_scale.build_path(centers[-1, hyperparameters])[0]
        if known_point is not None:
            centers = np.vstack([centers, known_point])
        return cls(
            build_sparse_hessian(target, latent, centers),
            hyperparameters,
            gradient_cost,
            outlier_free_scale=outlier_free_scale,
        )

    @property
    def is_constrained(self) -> Bools:
        """A mask of the hyperparameters that are logs or logits."""
        return self.hessian.target.bijector.nonlinear_mask[self.hyperparameters]

    @property
    def product_cost(self) -> float:
        """Of one gradient with respect to the noise."""
        layout = self.hessian.layout
        return self.gradient_cost + _MICROSECONDS_PER_OPERATION * (4 * layout.size + layout.entry_count / 4)

    @property
    def conditional_cost(self) -> float:
        """Of one conditional mode from a good start, with its factor."""
        algebra_cost = _MICROSECONDS_PER_OPERATION * self.hessian.layout.factorization_cost
        return self.hessian.gradient_count * self.gradient_cost + algebra_cost + 3 * self.product_cost

    @property
    def is_expensive(self) -> bool:
        return self.conditional_cost > TRANSPORT.expensive_cost

    def with_meter(self, charge_cost: Callable[[float], None]) -> "LaplaceMarginal":
        """Return a copy that passes `charge_cost` the estimated microseconds of each batch of gradients."""
        target, point_cost = self.hessian.target, self.conditional_cost / (self.hessian.gradient_count + 3)

        def evaluate_points(points: Floats) -> tuple[Floats, Floats]:
            charge_cost(CALL_COST + len(points) * point_cost)
            return target.log_density(points)

        return replace(self, hessian=self.hessian.with_target(replace(target, log_density=evaluate_points)))

    @cached_property
    def _positions(self) -> Ints:
        return np.argsort(np.append(self.hyperparameters, self.hessian.coordinates))

    def join_points(self, hyperparameters: Floats, latents: Floats) -> Floats:
        return np.concatenate([hyperparameters, latents], axis=1).take(self._positions, axis=1)

    def join_maximum(self, maximum: "Maximum") -> Floats:
        """Return one row with all the coordinates."""
        return self.join_points(maximum.gaussian.location[None], maximum.latents[None])

    def get_latents(self, points: Floats) -> Floats:
        return points.take(self.hessian.coordinates, axis=-1)

    def find_modes(
        self,
        hyperparameters: Floats,
        starts: Floats,
        tolerance: float = TRANSPORT.fitting_tolerance,
        max_iterations: int = TRANSPORT.max_newton_iterations,
    ) -> tuple[ConditionalModes, Floats]:
        """Return the conditional modes from the latent `starts`, and the log marginal, for rows of hyperparameters."""
        starts = np.broadcast_to(starts, (len(hyperparameters), self.hessian.layout.size))
        points = self.join_points(hyperparameters, starts)
        tolerance *= min(1, np.sqrt(TRANSPORT.tolerance_size / starts.shape[1]))
        modes = find_conditional_modes(self.hessian, points, tolerance, max_iterations)
        values = modes.compute_log_marginals()
        if self.tilt:
            center, slopes, radii = self.tilt
            values = values + np.clip(hyperparameters - center, -radii, radii) @ slopes
        return modes, values


class Maximum(NamedTuple):
    gaussian: Gaussian
    """Laplace's approximation of the hyperparameters."""
    latents: Floats
    """The conditional mode at its location."""
    log_mass: float
    is_converged: bool = True
    """If False, this is only a point near a maximum that Newton's method cannot locate, and `gaussian` is a guess."""
    are_latents_converged: bool = True
