"""The effect of deleting observations on the other parameters, when the group effects are estimated again.

The profile density is the joint density at the effects' conditional mode. Its change on deletion is Laplace's
approximation of the deleted observations' log likelihood given all others, less a log determinant. That term reads no
residual, so centring the scores over the deletions removes it. Scale parameters have no joint optimum: they stay at
their posterior mean, and move by their posterior covariance times their score.
"""

from dataclasses import dataclass, replace

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.inference.calibration.deletions import Deletions
from bbstan.inference.calibration.thresholds import THRESHOLDS as CALIBRATION
from bbstan.inference.jackknife.influence import split_indices
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.model.weighted.model import WeightedModel
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization.maximize import maximize
from bbstan.numerics.sparse import ArrowFactor, build_sparse_hessian, find_conditional_modes
from bbstan.numerics.target import Objective

_VECTORS_PER_PROBLEM = 8
"""In proportion to the optimiser's memory for one deletion."""


@dataclass(frozen=True)
class ProfileModel:
    """Coordinates x, with `point + directions @ x` unconstrained, whose posterior covariance is about the identity.

    The first `scale_count` are scale parameters. Along a direction, the `eliminated` coordinates follow their mode.
    """

    weighted: WeightedModel
    point: Floats
    eliminated: Ints
    factor: ArrowFactor | None
    """Of the eliminated coordinates' precision."""
    probes: Floats
    """The directions of the finite differences. `directions` are combinations of them."""
    transform: Floats
    scale_count: int = 0

    @property
    def directions(self) -> Floats:
        return np.asarray(self.probes @ self.transform)

    @classmethod
    def from_draws(
        cls, weighted: WeightedModel, points: Floats, is_eliminated: Bools, is_shared: Bools
    ) -> "ProfileModel":
        """`points` are posterior draws. `is_shared` marks the effects that remain among the coordinates x.

        Raises
        ------
        ConvergenceError
            If the eliminated coordinates have no conditional mode.
        """
        is_bounded, eliminated = weighted.density.bijector.nonlinear_mask, np.flatnonzero(is_eliminated)
        point, factor = _compute_centre(weighted, points), None
        if (is_shared := is_shared & ~is_bounded & ~is_eliminated).any():
            # The mean of a product such as tau * z is not the product of the means. A prior with a kink has no
            # regular mode, and keeps the mean.
            point = (_find_mode(weighted, point, is_shared | is_eliminated) or (point, None))[0]
        kept = np.flatnonzero(~is_eliminated)
        probes = np.zeros((len(point), len(kept)))
        probes[kept, np.arange(len(kept))] = points[:, kept].std(axis=0)
        if len(eliminated):
            if (mode := _find_mode(weighted, point, is_eliminated)) is None:
                raise ConvergenceError("the effects have no regular mode given the other parameters")
            point, factor = mode
            step, target = CALIBRATION.difference_step, weighted.create_target()
            forward, backward = (target.log_density(point + sign * step * probes.T)[1] for sign in (1, -1))
            probes[eliminated] = factor.solve((forward - backward)[:, eliminated] / (2 * step)).T
        model = cls(weighted, point, eliminated, factor, probes, np.eye(len(kept)))
        covariance = np.atleast_2d(np.corrcoef(points[:, kept].T))
        is_scale = is_bounded[kept] | model._flag_scales(covariance, is_eliminated | is_shared)
        return model._whiten_coordinates(covariance, is_scale)

    def _flag_scales(self, covariance: Floats, is_effect: Bools) -> Bools:
        """Flag the probes that act as scales, whatever their constraints. `covariance` is the posterior's.

        The scale of a non-centred effect has a steep joint density. That of a centred one sets its prior's curvature.
        """
        slopes = self.weighted.create_target().log_density(self.point[None])[1][0] @ self.probes
        is_steep = np.abs(slopes) > THRESHOLDS.max_coefficient_slope * np.sqrt(
            np.diag(np.linalg.pinv(covariance))
        )
        offset = (
            CALIBRATION.difference_step * is_effect * np.random.default_rng(0).normal(size=len(self.point))
        )
        points = self.point + np.vstack([0 * offset, self.probes.T * ~is_effect])
        prior = self.weighted.create_target(np.zeros(self.weighted.count))
        curvatures = (prior.log_density(points)[1] - prior.log_density(points + offset)[1]) @ offset
        return np.asarray(
            is_steep | (np.abs(curvatures[1:] / curvatures[0] - 1) > THRESHOLDS.max_prior_change)
        )

    def _whiten_coordinates(self, covariance: Floats, is_scale: Bools) -> "ProfileModel":
        """Whiten the scales by their posterior `covariance`, and the coefficients by their curvature given those."""
        order, count = np.argsort(~is_scale, kind="stable"), int(is_scale.sum())
        root = np.linalg.cholesky(covariance[np.ix_(order, order)] + 1e-10 * np.eye(len(order)))
        root[count:, :count] = 0
        model = replace(self, probes=self.probes[:, order] @ root, scale_count=count)
        curvature = model._differentiate_profile(np.ones((1, self.weighted.count)), True)[1][0]
        eigenvalues, vectors = np.linalg.eigh(curvature[count:, count:])
        whitener = vectors / np.sqrt(np.maximum(eigenvalues, CALIBRATION.min_curvature))
        transform = np.eye(len(order))
        transform[count:, count:] = whitener
        transform[count:, :count] = -whitener @ whitener.T @ curvature[count:, :count]
        return replace(model, transform=transform)

    def whiten_draws(self, points: Floats) -> Floats:
        """Return the coordinates x of each row of `points`."""
        kept = np.delete(np.arange(len(self.point)), self.eliminated)
        return np.asarray(np.linalg.solve(self.directions[kept], (points - self.point)[:, kept].T).T)

    def measure_deletions(self, deletions: Deletions, has_information: bool = True) -> tuple[Floats, Floats]:
        """Return each deletion's change in the gradient, and the information that it removes, in the coordinates x.

        Without `has_information` the matrices are empty, and a deletion costs one solve, not one per coordinate.
        """
        width = self.weighted.count + _VECTORS_PER_PROBLEM * len(self.point)
        full = self._differentiate_profile(np.ones((1, self.weighted.count)), has_information)
        batches = (
            deletions.get_rows(chunk[0], chunk[-1] + 1, keeps_totals=False)
            for chunk in split_indices(len(deletions), width)
        )
        parts = [self._differentiate_profile(weights, has_information) for weights in batches]
        gradients, curvatures = map(np.concatenate, zip(*parts, strict=True))
        return gradients - full[0], full[1] - curvatures

    def _differentiate_profile(self, weights: Floats, has_curvature: bool) -> tuple[Floats, Floats]:
        """Return the profile density's gradient and negative Hessian under each row of `weights`."""
        objective, step = self.weighted.density.bind_weights(weights), CALIBRATION.difference_step
        points, gradients = self._solve_effects(objective, np.tile(self.point, (len(weights), 1)))
        if not has_curvature:
            return gradients, np.empty((len(weights), 0, 0))
        moved = [self._solve_effects(objective, points + step * probe)[1] for probe in self.probes.T]
        differences = (gradients[..., None] - np.stack(moved, axis=-1)) @ self.transform / step
        return gradients, (differences + differences.transpose(0, 2, 1)) / 2

    def _solve_effects(self, objective: Objective, starts: Floats) -> tuple[Floats, Floats]:
        """Maximise each problem over the eliminated coordinates. Return the points, and the gradients in x."""
        factor, points, rows = self.factor, starts, np.arange(len(starts))
        if factor is not None:

            def shift_points(offsets: Floats, rows: Ints) -> Floats:
                shifted = starts[rows]
                shifted[:, self.eliminated] += factor.transform_noise(offsets)
                return shifted

            def evaluate_whitened(offsets: Floats, rows: Ints) -> tuple[Floats, Floats]:
                values, gradients = objective(shift_points(offsets, rows), rows)
                return values, factor.whiten_gradients(gradients[:, self.eliminated])

            origins, unbounded = (
                np.zeros((len(starts), len(self.eliminated))),
                np.zeros(len(self.eliminated), bool),
            )
            result = maximize(evaluate_whitened, origins, unbounded, THRESHOLDS.effect_tolerance)
            if not result.converged.all():
                raise ConvergenceError("the effects have no regular mode after some deletions")
            points = shift_points(result.points, rows)
        gradients = objective(points, rows)[1] @ self.directions
        if not np.isfinite(gradients).all():
            raise ConvergenceError("the gradient is not finite near the posterior mean")
        return points, gradients


def _compute_centre(weighted: WeightedModel, points: Floats) -> Floats:
    """Return the posterior mean on the declared scale, or on the unconstrained one if that violates a constraint.

    A scale near 0 has a long left tail in its logarithm, whose mean would understate the scale's score.
    """
    bijector, centre = weighted.density.bijector, points.mean(axis=0)
    sample = points[:: max(1, len(points) // THRESHOLDS.centre_draw_count)]
    declared = bijector.unconstrain(bijector.forward(sample).mean(axis=0, keepdims=True))[0]
    return np.where(bijector.nonlinear_mask & np.isfinite(declared), declared, centre)


def _find_mode(weighted: WeightedModel, start: Floats, is_free: Bools) -> tuple[Floats, ArrowFactor] | None:
    hessian = build_sparse_hessian(weighted.create_target(), np.flatnonzero(is_free), start)
    hessian = hessian.rescale_steps(hessian.evaluate_points(start[None]).precisions)
    modes = find_conditional_modes(hessian, start[None])
    return (modes.points[0], modes.factors) if modes.converged[0] else None
