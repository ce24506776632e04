"""prior_weight * log prior + sum(weight * log marginal likelihood), with a weight for each group."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bbstan.model.bijector import Bijector
from bbstan.model.marginal.reflections import Reflections
from bbstan.model.marginal.surrogate import Surrogate
from bbstan.model.weighted.density import WeightedDensity
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.gaussian import TINY
from bbstan.numerics.optimization import Mode
from bbstan.numerics.optimization.perturbation_test import compute_value_sds
from bbstan.numerics.quadrature.integrator import Integrator
from bbstan.numerics.quadrature.state import unpack_state
from bbstan.numerics.rowwise import compute_max_abs, compute_row_dots, compute_row_norms, multiply_rows
from bbstan.numerics.target import Objective


@dataclass(frozen=True)
class AccuracySettings:
    """The accuracy that each draw is held to."""

    max_shift: float = 0.01
    """In standard errors: the estimated error that an optimum may keep. The manual promises twice this."""
    max_correction: float = 0.016
    """In standard errors: how far the optima under two successive rules may differ. The draw is the finer rule's."""
    max_error_growth: float = 10.0
    """Limits the factor by which both tolerances shrink for an optimum far above the mode."""
    truncation_check_factor: float = 1.15
    """A multiple of a point's distance from the surrogate's centre. The estimated truncation error crosses zero, so
    it must also be small this much further out."""
    max_predicted_steps: int = 8
    """Of one optimisation. A longer one is ill-conditioned, and the errors of predicted nodes can keep it from
    converging, so its later steps search for the modes."""
    parameters_per_predicted_step: int = 20
    """This many parameters add one step to that limit, since BFGS then needs more."""
    nonsmooth_difference_step: float = 0.1
    """In sds, for a Hessian. The gradient jumps whenever a node passes a kink."""
    max_start_distance: float = 2.0
    """In posterior sds. A more distant start, as with restarts, may lead to another mode and is not replaced."""


ACCURACY = AccuracySettings()
_TIMED_CALLS = 32
"""Enough to amortise the overhead of a batch."""


JacobianCorrection = Callable[[Floats], tuple[Floats, Floats]]
"""From rows of points to a further term of the log Jacobian and its gradient, as from a relaxed constraint."""


@dataclass(frozen=True)
class MarginalDensity(WeightedDensity):
    """The weighted density of the population parameters. `WeightedDensity` documents the inherited members."""

    integrator: Integrator
    bijector: Bijector
    jacobian: bool
    """Whether the population parameters' Jacobian is included. That of the effects always is."""
    weight_count: int
    scale: Floats | None = None
    """A square root of the posterior covariance, in which errors are measured. None until a mode is known."""
    centre: Floats | None = None
    """That mode. With `scale`, it gives the standard errors on the declared scale."""
    floors: Floats | None = None
    """For each coordinate, or -inf. Below the floor of a log scale, the groups' terms are extrapolated linearly in the
    scale. Centred effects are then so close to their mean that rounding error would dominate the gradient. The prior is
    not extrapolated, since it may be zero or infinite in the limit."""
    reflections: Reflections | None = None
    surrogate: Surrogate | None = None
    """Its optimum is the optimiser's start."""
    trusts_surrogate: bool = False
    """Whether that optimum is also the draw, wherever its estimated errors are small."""
    has_precise_warm_start: bool = False
    tolerance: float = 0.01
    max_batch: int = 256
    in_process: bool = True
    noise: float = 0.03
    jacobian_correction: JacobianCorrection | None = None

    def evaluate_rowwise(
        self, points: Floats, weights: Floats, corrections: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return the log density and its gradient at each point, under that point's row of `weights`.

        `corrections` is as for `Integrator.integrate`.
        """
        weights, clipped_points = self.append_prior_weight(weights), self.clip_to_floors(points)
        log_densities, gradients = np.zeros(len(points)), np.zeros(points.shape)
        prior_weights = weights[:, -1]
        if weights[:, :-1].any():
            prior_weights = prior_weights * (clipped_points > points).any(axis=1)
            weights = np.column_stack([weights[:, :-1], weights[:, -1] - prior_weights])
            integrals = self.integrator.integrate(clipped_points, weights, corrections)
            assert integrals.gradients is not None
            scale_ratios = np.exp(points - clipped_points)
            log_densities += _sum_weighted_terms(integrals.terms, weights)
            log_densities += compute_row_dots(integrals.gradients, scale_ratios - 1)
            gradients += integrals.gradients * scale_ratios
        if len(rows := np.flatnonzero(prior_weights)):
            log_priors, prior_gradients = self.integrator.evaluate_prior(points[rows])
            log_densities[rows] += prior_weights[rows] * log_priors
            gradients[rows] += prior_weights[rows, None] * prior_gradients
        if self.jacobian:
            log_jacobians, jacobian_gradients = self.evaluate_log_jacobian(points)
            log_densities += log_jacobians
            gradients += jacobian_gradients
        is_failed = ~np.isfinite(log_densities + gradients.sum(axis=1))
        log_densities[is_failed], gradients[is_failed] = -np.inf, np.nan
        return log_densities, gradients

    def evaluate_log_jacobian(self, points: Floats) -> tuple[Floats, Floats]:
        """Return what `jacobian=True` adds to the log density and to its gradient."""
        values, gradients = self.bijector.log_jacobian(points), self.bijector.log_jacobian_gradient(points)
        if self.jacobian_correction is None:
            return values, gradients
        corrections, correction_gradients = self.jacobian_correction(points)
        return values + corrections, gradients + correction_gradients

    def clip_to_floors(self, points: Floats) -> Floats:
        return points if self.floors is None else np.maximum(points, self.floors)

    def evaluate(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        return self.evaluate_rowwise(points, np.broadcast_to(weights, (len(points), len(weights))))

    def bind_weights(self, weights: Floats) -> Objective:
        # One Newton step is exact from any start of the right magnitude, which is known once there is a `scale`.
        if self.integrator.is_exact and self.scale is not None:
            return lambda points, rows: self.evaluate_rowwise(points, weights[rows])
        return _StatefulObjective(self, weights)

    def bind_refined(self, weights: Floats, coarse_objective: Objective, rows: Ints) -> Objective:
        objective, size = _StatefulObjective(self, weights), len(self.integrator.initial_state)
        if isinstance(coarse_objective, _StatefulObjective):
            objective.corrections[:, :size] = coarse_objective.corrections[rows, :size]
        return objective

    def compute_log_likelihoods(self, points: Floats, weights: Floats) -> Floats:
        """Return each group's log marginal likelihood, up to a constant, then the log prior if that has a weight."""
        return self.integrator.integrate(points).terms[:, : self.weight_count]

    def compute_warm_start(self, starts: Floats, weights: Floats) -> Floats | None:
        if self.surrogate is None or self.centre is None:
            return None
        optima = self.surrogate.find_optima(starts, self.append_prior_weight(weights), self.jacobian)
        is_near = (
            Mode(self.centre, 0.0, self.surrogate.preconditioner).compute_distances(starts)
            < ACCURACY.max_start_distance
        )
        return np.where(np.isfinite(optima) & is_near[:, None], optima, starts)

    def bind_approximation(self, weights: Floats) -> Objective | None:
        if (surrogate := self.surrogate) is None:
            return None
        return surrogate.bind_weights(
            surrogate.coefficients, self.append_prior_weight(weights), self.jacobian
        )

    def find_higher_starts(self, optima: Floats, weights: Floats) -> Floats:
        starts, best_log_densities = np.full_like(optima, np.nan), np.full(len(optima), np.nan)
        for is_selected, points in self.reflections.generate_starts(optima) if self.reflections else ():
            if (is_unevaluated := is_selected & np.isnan(best_log_densities)).any():
                best_log_densities[is_unevaluated] = self.compute_log_densities(
                    optima[is_unevaluated], weights[is_unevaluated]
                )
            rows = np.flatnonzero(is_selected)
            log_densities = self.compute_log_densities(points, weights[rows])
            is_higher = log_densities > best_log_densities[rows]
            starts[rows[is_higher]] = points[is_higher]
            best_log_densities[rows[is_higher]] = log_densities[is_higher]
        return starts

    def compute_log_densities(self, points: Floats, weights: Floats) -> Floats:
        """Return the log densities without their gradients, at half the cost."""
        terms = self.integrator.integrate(self.clip_to_floors(points)).terms
        terms[:, -1] = self.integrator.evaluate_prior(points)[0]
        log_densities = _sum_weighted_terms(terms, self.append_prior_weight(weights))
        return log_densities + self.evaluate_log_jacobian(points)[0] if self.jacobian else log_densities

    def get_min_difference_step(self) -> float:
        rules = self.integrator.rules
        return ACCURACY.nonsmooth_difference_step if rules and not rules[0].is_smooth else 0.0

    def measure_call_seconds(self, point: Floats) -> float:
        effects = np.tile(unpack_state(self.integrator.initial_state)[0], (1, _TIMED_CALLS, 1))
        start_time = time.thread_time()
        self.integrator.joint.evaluate_terms(point[None], effects)
        return (time.thread_time() - start_time) / _TIMED_CALLS

    def refine_density(self) -> Self | None:
        integrator = self.integrator.refine_rule()
        if integrator is None:
            return None
        return replace(self, integrator=integrator, trusts_surrogate=False, has_precise_warm_start=False)

    def confirm_optima(self, points: Floats, weights: Floats) -> Bools:
        return self.is_surrogate_optimum(points, weights) | self.integrator.is_exact

    def measure_changes(self, points: Floats, refined_points: Floats) -> Floats:
        """Compare the values on the declared scale, since a log or logit can move far with no effect near a bound."""
        values, refined_values = np.split(self.bijector.forward(np.vstack([points, refined_points])), 2)
        changes = np.abs(refined_values - values) / np.maximum(self._standard_errors, TINY)
        return compute_max_abs(changes) * self._compute_error_growth(points) / ACCURACY.max_correction

    def _compute_error_growth(self, points: Floats) -> Floats:
        """Return the factor by which a tolerance shrinks: the largest ratio of a bounded value to that at the mode.

        A larger sd makes the effects less Gaussian than at the pilot's points, so that successive rules can share much
        of their error. And an error in a log is a larger error in a large value.
        """
        if self.centre is None:
            return np.ones(len(points))
        log_ratios = ((points - self.centre) * self._log_value_slopes).max(axis=1, initial=0)
        return np.asarray(np.exp(np.minimum(log_ratios, np.log(ACCURACY.max_error_growth))))

    @cached_property
    def _log_value_slopes(self) -> Floats:
        """Of the log distance from a lower bound, at the mode: 1 for a log, and 1 - p for the logit of p."""
        assert self.centre is not None
        slopes = (1 + self.bijector.log_jacobian_gradient(self.centre[None])[0]) / 2
        return np.asarray(slopes.clip(0, 1) * self.bijector.nonlinear_mask)

    @cached_property
    def _standard_errors(self) -> Floats:
        """Each value's posterior sd, or the sd of its draws if that is known to be smaller."""
        if self.centre is None or self.scale is None:
            return np.ones(1)
        sds = [compute_value_sds(self.bijector.forward, self.centre, scale) for scale in self._scales]
        return np.asarray(np.min(sds, axis=0))

    @property
    def _scales(self) -> list[Floats]:
        """Square roots of the covariances that are known: the posterior's and the draws'."""
        assert self.scale is not None
        return [self.scale, self.surrogate.scale] if self.surrogate else [self.scale]

    def compute_optimum_shifts(self, gradients: Floats) -> Floats:
        """For each change of the gradient, return the largest shift of a parameter's optimum, in standard errors."""
        if self.scale is None:
            return compute_max_abs(gradients)
        steps = multiply_rows(multiply_rows(gradients, self.scale), self.scale.T)
        return compute_max_abs(steps / np.min([compute_row_norms(scale) for scale in self._scales], axis=0))

    def is_surrogate_optimum(self, points: Floats, weights: Floats) -> Bools:
        """Return which points the surrogate confirms as optima, with no integral."""
        return ~np.isnan(self.evaluate_surrogate_optima(points, weights)[0])

    def evaluate_surrogate_optima(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the surrogate's log density and gradient. The first is NaN except at its accurate optima."""
        surrogate = self.surrogate
        if surrogate is None or not self.trusts_surrogate or surrogate.truncation_error is None:
            return np.full(len(points), np.nan), np.full_like(points, np.nan)
        tolerances = (
            ACCURACY.max_shift * self._compute_mean_weights(weights) / self._compute_error_growth(points)
        )
        weights = self.append_prior_weight(weights)
        log_densities, gradients = surrogate.evaluate_polynomial(
            surrogate.coefficients, points, weights, self.jacobian
        )
        is_accurate = surrogate.is_within_design(points) & (
            self.compute_optimum_shifts(gradients) <= tolerances
        )
        outer_points = surrogate.centre + ACCURACY.truncation_check_factor * (points - surrogate.centre)
        for error_coefficients, check_points in (
            (surrogate.rule_error, points),
            (surrogate.truncation_error, points),
            (surrogate.truncation_error, outer_points),
        ):
            if error_coefficients is not None and len(rows := np.flatnonzero(is_accurate)):
                _, errors = surrogate.evaluate_polynomial(
                    error_coefficients, check_points[rows], weights[rows], self.jacobian
                )
                is_accurate[rows] = self.compute_optimum_shifts(errors) <= tolerances[rows]
        return np.where(is_accurate, log_densities, np.nan), gradients

    def append_prior_weight(self, weights: Floats) -> Floats:
        has_prior_weight = weights.shape[1] > self.integrator.group_count
        return weights if has_prior_weight else np.column_stack([weights, np.ones(len(weights))])

    def _compute_mean_weights(self, weights: Floats) -> Floats:
        """The curvature is proportional to these, and `scale` assumes that they are 1."""
        return np.asarray(weights[:, : self.integrator.group_count].mean(axis=1))


def _sum_weighted_terms(terms: Floats, weights: Floats) -> Floats:
    """A term with no weight is left out, even if it is not finite."""
    return compute_row_dots(np.where(weights == 0, 0, terms), weights)


class _StatefulObjective:
    """An `Objective` that starts each problem's search for the effects' modes where its previous one ended."""

    def __init__(self, density: MarginalDensity, weights: Floats) -> None:
        integrator, self._weights = density.integrator, weights
        self._density, self._unpredicted = (
            density,
            replace(density, integrator=integrator.remove_predictors()),
        )
        self.corrections = np.zeros((len(weights), integrator.correction_count))
        """As for `Integrator.integrate`."""
        covers_draws = integrator.predictor and integrator.predictor.covers_draws
        max_steps = (
            ACCURACY.max_predicted_steps + density.bijector.dims // ACCURACY.parameters_per_predicted_step
        )
        self._predicted_steps_left = np.full(len(weights), max_steps if covers_draws else 0)

    def __call__(self, points: Floats, rows: Ints) -> tuple[Floats, Floats]:
        log_densities, gradients = self._density.evaluate_surrogate_optima(points, self._weights[rows])
        needs_integral, is_predicted = np.isnan(log_densities), self._predicted_steps_left[rows] > 0
        self._predicted_steps_left[rows] -= 1
        for density, is_assigned in ((self._density, is_predicted), (self._unpredicted, ~is_predicted)):
            if len(selected := rows[mask := is_assigned & needs_integral]):
                corrections = self.corrections[selected]
                log_densities[mask], gradients[mask] = density.evaluate_rowwise(
                    points[mask], self._weights[selected], corrections
                )
                self.corrections[selected] = corrections
        return log_densities, gradients
