"""Quadrature over single effects in one evaluation for each node, near a point where the nodes are known.

With many groups the population parameters vary little, so the nodes and their probabilities are nearly linear in them.
Predicted nodes need no search for the modes. Predicted probabilities can weight the gradient in the same evaluation
that gives the actual ones, and the scores at the centre are a control variate for the difference. Where that
correction is large, the gradient is evaluated again with the actual probabilities. An optimiser adds each step's
prediction errors to the next step's predictions, so the correction vanishes as it converges.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.quadrature.integral import Integrals, sum_over_nodes
from bbstan.numerics.quadrature.rules import Rule
from bbstan.numerics.quadrature.state import StateTrend, unpack_state
from bbstan.numerics.quadrature.stein import enforce_stein_identities
from bbstan.numerics.quadrature.tree import JointDensity
from bbstan.numerics.rowwise import compute_max_abs, compute_row_norms, multiply_rows


@dataclass(frozen=True)
class PredictionSettings:
    """When a predicted integral is accepted."""

    difference_step: float = 0.01
    """In sds of the population parameters."""
    max_moment_error: float = 0.2
    """Of any standardised effect's mean or mean square. A larger error shows that its nodes are misplaced."""
    max_error: float = 0.003
    """In sds of the population parameters, for the estimated error of the Newton step."""
    max_relative_error: float = 0.4
    """The same as a fraction of that step, in an optimiser. Its later steps remove the error. The estimate uses the
    worst `NodePredictor.error_ratio`, so the typical error is several times smaller."""
    max_final_step: float = 0.016
    """In sds. No later step corrects one this short, so that fraction applies only to the length beyond it."""
    max_bounded_offset: float = 1.0
    """Of a log or logit from the centre. The gradient vanishes towards a bound, and the control variate's error does
    not."""
    min_radius_margin: float = 0.5
    """In sds beyond sqrt(parameters), the typical distance of a draw. A smaller radius does not cover the draws."""
    sufficient_radius: float = 5.0
    """In sds. With many parameters a draw lies further out, but an optimiser's corrections then bridge the gap."""
    min_error_ratio: float = 0.03
    """A floor for `NodePredictor.error_ratio`, which is estimated from few points."""


PREDICTION = PredictionSettings()


@dataclass(frozen=True)
class NodePredictor:
    """One rule's nodes and their probabilities, as linear functions of the population parameters."""

    rule: Rule
    state: Floats
    """At the centre of `trend`."""
    trend: StateTrend
    probabilities: Floats
    """At that centre: (nodes, groups)."""
    probability_slopes: Floats
    """(parameters, nodes * groups), per sd."""
    scores: Floats
    """The gradient of each group's term at each node, with the node fixed: (nodes * groups, parameters), per sd."""
    responses: Floats
    """The derivatives of `probabilities` in the nodes' centre, per sd of the effect, and in their log sd."""
    group_count: int
    """With the duplicates. A row of weights divided by this sums to its mean weight."""
    radius: float = np.inf
    """In sds from the centre. Further out, a prediction is not worth an attempt."""
    error_ratio: float = 0.0
    """The error that the control variate leaves, relative to its correction."""

    @classmethod
    @np.errstate(all="ignore")
    def from_trend(
        cls, joint: JointDensity, rule: Rule, state: Floats, trend: StateTrend, group_count: int
    ) -> Self:
        step = PREDICTION.difference_step

        def evaluate_nodes(offset: Floats) -> tuple[Floats, Floats, Floats, Floats]:
            effects, log_sds = _place_nodes(rule, (state + offset @ trend.slopes)[None])
            terms, gradients = joint.evaluate_terms((trend.centre + trend.scale @ offset)[None], effects)
            probabilities = _sum_single_effects(joint, rule, terms, gradients, log_sds)[1]
            return effects[0], terms[0, :, :-1], gradients[0], probabilities[0]

        effects, terms, gradients, probabilities = evaluate_nodes(np.zeros(len(trend.centre)))
        slopes, scores = [], []
        for offset in step * np.eye(len(trend.centre)):
            moved_effects, moved_terms, _, moved_probabilities = evaluate_nodes(offset)
            slopes.append((moved_probabilities - probabilities) / step)
            scores.append((moved_terms - terms - gradients * (moved_effects - effects)).ravel() / step)
        sds = unpack_state(state)[1]
        responses = probabilities * gradients * sds * np.array([np.ones_like(rule.nodes), rule.nodes])
        responses -= probabilities * responses.sum(axis=1, keepdims=True)
        # The trend measures each curvature at the mode before the step, so its slopes of the log sds are inaccurate.
        state_slopes, remainders = _recentre_nodes(rule, responses, sds, np.array(slopes))
        trend = replace(trend, slopes=trend.slopes + state_slopes)
        return cls(
            rule, state, trend, probabilities, remainders, np.column_stack(scores), responses, group_count
        )

    @np.errstate(all="ignore")
    def calibrate_errors(self, joint: JointDensity, population: Floats, weights: Floats) -> Self:
        """Return a copy with the `radius` and `error_ratio` that a second evaluation at these points implies."""
        states, predicted = self._predict_nodes(population)
        integrals, controls = self._evaluate_once(joint, population, weights, states, predicted)
        probabilities = np.asarray(integrals.probabilities)
        expected = self._evaluate_once(joint, population, weights, states, probabilities)[0].gradients
        errors = self._measure_steps((np.asarray(integrals.gradients) - expected) @ self.trend.scale)
        corrections = self._measure_steps(controls)
        # The error of a linear prediction grows as the squared distance.
        moment_errors = self._measure_moments(probabilities - predicted)
        radii = compute_row_norms(self.trend.whiten_points(population)) * np.sqrt(
            PREDICTION.max_moment_error / moment_errors
        )
        error_ratio = np.maximum(errors / corrections, PREDICTION.min_error_ratio).max()
        return replace(
            self,
            radius=min(float(np.nan_to_num(radii).min()), self.trend.max_distance),
            error_ratio=float(error_ratio),
        )

    @property
    def covers_draws(self) -> bool:
        """Whether a typical draw lies within `radius`, or within reach of an optimiser's corrections."""
        typical_distance = np.sqrt(len(self.trend.centre)) + PREDICTION.min_radius_margin
        return bool(self.radius > min(typical_distance, PREDICTION.sufficient_radius))

    def is_near(self, population: Floats, corrections: Floats | None = None) -> Bools:
        """Return a mask of the points within `radius`, or within the trend's range if they have `corrections`."""
        offsets, radii = population - self.trend.centre, np.full(len(population), self.radius)
        if corrections is not None:
            radii[corrections.any(axis=1)] = self.trend.max_distance
        is_within_radius = compute_row_norms(multiply_rows(offsets, self.trend.whitener.T)) < radii
        return is_within_radius & (self._measure_bounded_offsets(population) < PREDICTION.max_bounded_offset)

    def predict_probabilities(self, population: Floats) -> Floats:
        """Return the linear prediction of the nodes' probabilities: (points, nodes, groups)."""
        changes = multiply_rows(self.trend.whiten_points(population), self.probability_slopes, 1)
        return self.probabilities + changes.reshape(-1, *self.probabilities.shape)

    @np.errstate(all="ignore")
    def integrate(
        self,
        joint: JointDensity,
        population: Floats,
        weights: Floats | None,
        corrections: Floats | None = None,
    ) -> tuple[Integrals, Bools]:
        """Return the integrals, as `integrate_by_rule` does, and a mask of the points at which they are accurate.

        A row of `corrections` is added to the predicted state, followed by the predicted probabilities.
        """
        states, linear_probabilities = self._predict_nodes(population)
        predicted = linear_probabilities
        if corrections is not None:
            states += corrections[:, : len(self.state)]
            predicted = predicted + corrections[:, len(self.state) :].reshape(predicted.shape)
        integrals, controls = self._evaluate_once(joint, population, weights, states, predicted)
        gradients, probabilities = integrals.gradients, np.asarray(integrals.probabilities)
        is_accurate = (
            self._measure_moments(probabilities - linear_probabilities) < PREDICTION.max_moment_error
        )
        if weights is None or gradients is None:
            return integrals, is_accurate
        flattening = np.exp(self._measure_bounded_offsets(population))
        max_errors = PREDICTION.max_error * weights[:, :-1].sum(axis=1) / self.group_count / flattening
        if corrections is not None:
            steps = self._measure_steps(multiply_rows(gradients, self.trend.scale))
            max_errors = np.maximum(
                max_errors, PREDICTION.max_relative_error * (steps - PREDICTION.max_final_step)
            )
        # The second evaluation is blended in, since a jump in the gradient could leave an optimiser with no root.
        shares = np.minimum(self.error_ratio * self._measure_steps(controls) / max_errors - 1, 1)
        if len(rows := np.flatnonzero(is_accurate & ~(shares <= 0))):
            arguments = population[rows], weights[rows], states[rows], probabilities[rows]
            exact = self._evaluate_once(joint, *arguments)[0].gradients
            gradients[rows] += shares[rows, None] * (np.asarray(exact) - gradients[rows])
        return integrals, is_accurate & np.isfinite(gradients).all(axis=1)

    @np.errstate(all="ignore")
    def compute_corrections(self, population: Floats, probabilities: Floats, corrections: Floats) -> Floats:
        """Return the `corrections` for an optimiser's next step, given the `probabilities` that this step measured."""
        states, predicted = self._predict_nodes(population)
        state_corrections = corrections[:, : len(self.state)]
        sds = unpack_state(states + state_corrections)[1]
        changes, remainders = _recentre_nodes(self.rule, self.responses, sds, probabilities - predicted)
        return np.hstack([state_corrections + changes, remainders])

    def _predict_nodes(self, population: Floats) -> tuple[Floats, Floats]:
        """Return the predicted states and probabilities."""
        return self.state + self.trend.predict_change(population), self.predict_probabilities(population)

    def _evaluate_once(
        self,
        joint: JointDensity,
        population: Floats,
        weights: Floats | None,
        states: Floats,
        predicted: Floats,
    ) -> tuple[Integrals, Floats]:
        """Return the integrals, and the whitened correction of their gradients for the error in `predicted`."""
        rule = self.rule
        effects, log_sds = _place_nodes(rule, states)
        if weights is None:
            terms, effect_gradients = joint.evaluate_terms(population, effects)
        else:
            shares = np.dstack([predicted, np.full(predicted.shape[:2], 1 / rule.size)])
            shares *= weights[:, None]
            terms, node_gradients, effect_gradients = joint.evaluate_weighted(population, effects, shares)
            effect_gradients = effect_gradients / shares[..., :-1]
        log_integrals, probabilities = _sum_single_effects(joint, rule, terms, effect_gradients, log_sds)
        terms = np.column_stack([log_integrals, terms[:, 0, -1]])
        if weights is None:
            return Integrals(terms, None, probabilities), np.zeros_like(population)
        errors = (probabilities - predicted) * weights[:, None, :-1]
        controls = multiply_rows(errors.reshape(len(errors), -1), self.scores, 1)
        gradients = node_gradients.sum(axis=1) + multiply_rows(controls, self.trend.whitener)
        return Integrals(terms, gradients, probabilities), controls

    def _measure_bounded_offsets(self, population: Floats) -> Floats:
        """Return each point's largest distance from the centre in a log or logit."""
        return compute_max_abs((population - self.trend.centre) * self.trend.is_bounded)

    def _measure_moments(self, errors: Floats) -> Floats:
        """Return the largest change of a standardised effect's mean or mean square, from probability `errors`."""
        return compute_max_abs(np.hstack([(errors * self.rule.nodes**power).sum(axis=1) for power in (1, 2)]))

    def _measure_steps(self, gradients: Floats) -> Floats:
        """Return the largest coordinate, in sds, of the Newton step for each row of whitened `gradients`."""
        scale = self.trend.scale
        return compute_max_abs(multiply_rows(gradients, scale.T) / compute_row_norms(scale))


def _sum_single_effects(
    joint: JointDensity, rule: Rule, terms: Floats, effect_gradients: Floats, log_sds: Floats
) -> tuple[Floats, Floats]:
    """Return the log integrals and the probabilities that weight the gradient, as `integrate_by_rule` has them."""
    log_integrals, probabilities = sum_over_nodes(joint.tree, rule, terms, log_sds)
    scores = effect_gradients * np.exp(log_sds)[:, None]
    return log_integrals, enforce_stein_identities(probabilities, rule.nodes[:, 0], scores)


def _recentre_nodes(rule: Rule, responses: Floats, sds: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """Split `errors` in the probabilities, (points, nodes, groups), into a change of the state and a flat remainder.

    To first order, the change cancels the errors in each standardised effect's mean and mean square.
    """
    powers = np.array([rule.nodes[:, 0], rule.nodes[:, 0] ** 2])
    # Cramer's rule for each group's 2 by 2 system.
    ((a, c), (b, d)), (means, squares) = powers @ responses, (powers @ errors).swapaxes(0, 1)
    shifts, log_ratios = np.nan_to_num(
        np.array([b * squares - d * means, c * means - a * squares]) / (a * d - b * c), posinf=0, neginf=0
    )
    remainders = errors + responses[0] * shifts[:, None] + responses[1] * log_ratios[:, None]
    return np.hstack([sds * shifts, log_ratios]), remainders.reshape(len(errors), -1)


def _place_nodes(rule: Rule, states: Floats) -> tuple[Floats, Floats]:
    """Return the effects, (points, nodes, groups), and their log sds."""
    modes, sds = unpack_state(states)
    return modes[:, None] + sds[:, None] * rule.nodes, np.log(sds)
