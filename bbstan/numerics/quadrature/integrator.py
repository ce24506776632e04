"""Integration of a joint density over its effects, at batches of population parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.quadrature.conditional import (
    ConditionalGaussian,
    fit_approximate_conditional,
    fit_exact_conditional,
)
from bbstan.numerics.quadrature.duplicates import DuplicateGroups
from bbstan.numerics.quadrature.integral import Integrals, integrate_by_rule, integrate_gaussian
from bbstan.numerics.quadrature.prediction import NodePredictor
from bbstan.numerics.quadrature.rules import Rule
from bbstan.numerics.quadrature.sampling import (
    RandomStreams,
    sample_gaussian_effects,
    sample_metropolis_effects,
)
from bbstan.numerics.quadrature.state import TREND, StateTrend, pack_state, unpack_state
from bbstan.numerics.quadrature.tree import EffectTree, JointDensity


@dataclass(frozen=True)
class GaussianTestSettings:
    """The test of whether two Newton steps from different starts give the same Gaussian."""

    start_distance: float = 3.0
    """Of the second start from the first result, in sds: far enough to expose a density that is not quadratic."""
    step_ratio: float = 2.0
    """Of the second finite-difference step to the first result's sd."""
    tolerance: float = 1e-4
    """On the change of the mean in sds, and on the relative change of the sd."""
    min_relative_sd: float = 1e-3
    """Relative to the mean's magnitude. It is added to the sd, because the mean's rounding error grows with it."""


GAUSSIAN_TEST = GaussianTestSettings()


@dataclass(frozen=True)
class Integrator:
    """Integrates at rows of population parameters. The result at one point does not depend on the other points."""

    joint: JointDensity
    rules: tuple[Rule, ...]
    """The rule in use, then the finer ones. Empty where the effects are Gaussian and the integral is exact."""
    initial_state: Floats
    max_batch_elements: int
    """The most values of effects that one call of `joint` receives, unless a single point needs more."""
    trend: StateTrend | None = None
    predictor: NodePredictor | None = None
    """For the rule in use. It is tried first at the points within its radius."""
    finer_predictor: NodePredictor | None = None
    """For the next finer rule."""
    duplicates: DuplicateGroups | None = None
    """If set, `joint` and the states have only the representatives. Weights, terms and draws still have all groups."""

    @property
    def group_count(self) -> int:
        return self._full_joint.tree.group_count

    @property
    def _full_joint(self) -> JointDensity:
        return self.duplicates.joint if self.duplicates else self.joint

    @property
    def correction_count(self) -> int:
        """The length of a row of `corrections` in `integrate`."""
        return len(self.initial_state) + (self.predictor.probabilities.size if self.predictor else 0)

    @property
    def is_exact(self) -> bool:
        return not self.rules

    def refine_rule(self) -> Self | None:
        """Return a copy that uses the next finer rule, or None if there is none."""
        if len(self.rules) < 2:
            return None
        return replace(self, rules=self.rules[1:], predictor=self.finer_predictor, finer_predictor=None)

    def merge_groups(self, joint: JointDensity, duplicates: DuplicateGroups) -> Self:
        """Return a copy that integrates `joint`, the density of the representatives."""
        state = duplicates.select_representatives(self.initial_state)
        return replace(
            self.remove_predictors(), joint=joint, initial_state=state, trend=None, duplicates=duplicates
        )

    def merge_weights(self, weights: Floats) -> Floats:
        """Convert rows of weights for all groups and the prior to weights for `joint`."""
        return self.duplicates.merge_weights(weights) if self.duplicates else weights

    def get_initial_moments(self) -> tuple[Floats, Floats]:
        """Return the modes and the sds in `initial_state`, for the effects of all groups."""
        state = self.initial_state
        return unpack_state(self.duplicates.expand_effects(state) if self.duplicates else state)

    def remove_predictors(self) -> Self:
        """Return a copy that searches for the modes at every point."""
        return replace(self, predictor=None, finer_predictor=None)

    def move_start(
        self,
        point: Floats,
        scale: Floats | None = None,
        is_central: bool = True,
        is_bounded: Bools | bool = False,
    ) -> Self:
        """Return a copy whose searches start from the state at `point`, or `self` if that cannot be computed.

        With `scale`, a square root of the population parameters' covariance, the copy also has a `trend`, from
        central or one-sided differences. `is_bounded` is as in `StateTrend`.
        """
        state = self.find_states(point[None])[0]
        if not np.isfinite(state).all():
            return self
        moved = replace(self.remove_predictors(), initial_state=state, trend=None)
        if scale is None or self.is_exact or len(point) * len(state) > TREND.max_elements:
            return moved
        slopes = moved.find_states(point + scale.T) - state
        if is_central:
            slopes = (slopes + state - moved.find_states(point - scale.T)) / 2
        return replace(moved, trend=StateTrend(point, scale, np.nan_to_num(slopes), is_bounded))

    def build_predictor(self) -> NodePredictor | None:
        """Return a predictor for the rule in use, or None if the tree or the rule does not allow one."""
        tree, trend = self.joint.tree, self.trend
        # Two nodes cannot show an error in the sd.
        if trend is None or tree.depth > 1 or not self.rules[0].is_smooth or self.rules[0].size < 3:
            return None
        if len(trend.centre) * self.rules[0].size * tree.group_count > TREND.max_elements:
            return None
        return NodePredictor.from_trend(
            self.joint, self.rules[0], self.initial_state, trend, self.group_count
        )

    def find_states(self, population: Floats) -> Floats:
        """Return the state at each point."""
        states = self._predict_states(population)
        for rows in self._split_rows(np.arange(len(population))):
            conditional = self._fit_conditional(population[rows], states[rows])
            states[rows] = pack_state(conditional.mean, conditional.sds)
        return states

    def integrate(
        self, population: Floats, weights: Floats | None = None, corrections: Floats | None = None
    ) -> Integrals:
        """Return each group's log integral at each point and, with a row of `weights` for each, the gradient.

        `corrections` has a row for each point, which is added to the predicted state and node probabilities. It is
        overwritten with the predictions' errors, so that an optimiser's next step starts nearer the modes.
        """
        point_count, state_size = len(population), len(self.initial_state)
        terms, gradients = np.empty((point_count, self.joint.tree.group_count + 1)), np.empty_like(population)

        def select_weights(rows: Ints) -> Floats | None:
            return None if weights is None else self.merge_weights(weights[rows])

        def store_integrals(rows: Ints, integrals: Integrals) -> None:
            terms[rows], gradients[rows] = integrals.terms, integrals.gradients
            if self.predictor and corrections is not None and integrals.probabilities is not None:
                errors = integrals.probabilities - self.predictor.predict_probabilities(population[rows])
                corrections[rows, state_size:] = np.nan_to_num(errors).reshape(len(rows), -1)

        is_predicted = np.zeros(point_count, dtype=bool)
        if predictor := self.predictor:
            for rows in self._split_rows(
                np.flatnonzero(predictor.is_near(population, corrections)), predictor.rule.size
            ):
                integrals, is_predicted[rows] = predictor.integrate(
                    self.joint,
                    population[rows],
                    select_weights(rows),
                    None if corrections is None else corrections[rows],
                )
                terms[rows], gradients[rows] = integrals.terms, integrals.gradients
                if corrections is not None and len(accepted := rows[is_predicted[rows]]):
                    probabilities = np.asarray(integrals.probabilities)[is_predicted[rows]]
                    corrections[accepted] = predictor.compute_corrections(
                        population[accepted], probabilities, corrections[accepted]
                    )
        for rows in self._split_rows(np.flatnonzero(~is_predicted)):
            states = self._predict_states(population[rows])
            conditional = self._fit_conditional(
                population[rows], states if corrections is None else states + corrections[rows, :state_size]
            )
            if self.is_exact:
                store_integrals(
                    rows, integrate_gaussian(self.joint, population[rows], conditional, select_weights(rows))
                )
            else:
                # A rule has many more nodes than the search for the modes has sets, so it takes smaller batches.
                for subset in self._split_rows(np.arange(len(rows)), self.rules[0].size):
                    arguments = (
                        population[rows[subset]],
                        conditional.select_rows(subset),
                        self.rules[0],
                        select_weights(rows[subset]),
                    )
                    store_integrals(rows[subset], integrate_by_rule(self.joint, *arguments))
            if corrections is not None:
                is_finite = np.isfinite(terms[rows]).all(axis=1)
                corrections[rows[is_finite], :state_size] = (
                    pack_state(conditional.mean, conditional.sds) - states
                )[is_finite]
        terms = self.duplicates.expand_terms(terms) if self.duplicates else terms
        return Integrals(terms, None if weights is None else gradients)

    def evaluate_prior(self, population: Floats) -> tuple[Floats, Floats]:
        """Return the log prior and its gradient at each point. They read no effect, so they need no integral."""
        effects = np.tile(unpack_state(self.initial_state)[0], (len(population), 1, 1))
        weights = np.append(np.zeros(self.joint.tree.block_count), 1)
        terms, gradients, _ = self.joint.evaluate_weighted(population, effects, weights[None, None])
        return terms[:, 0, -1], gradients[:, 0]

    def sample_effects(
        self, population: Floats, rng: np.random.Generator, is_approximate: bool = False
    ) -> Floats:
        """Draw the effects from their conditional distribution at each point.

        A draw depends only on its point, its index in `population` and the seed of `rng`. With `is_approximate`,
        it comes from a Gaussian approximation, which takes few or no evaluations.
        """
        joint, streams = self._full_joint, RandomStreams(*rng.spawn(2))
        effects = np.empty((len(population), joint.tree.effect_count))
        for batch in self._split_rows(np.arange(len(population)), tree=joint.tree):
            points = population[batch]
            conditional = self._approximate_conditional(points, is_approximate)
            if self.duplicates:
                conditional = self.duplicates.expand_conditional(conditional)
            if self.is_exact or is_approximate:
                effects[batch] = sample_gaussian_effects(joint.tree, conditional, streams)
            else:
                effects[batch] = sample_metropolis_effects(joint, points, conditional, self.rules[0], streams)
        return effects

    def is_gaussian_at(self, population: Floats) -> bool:
        """Return whether the log density is quadratic in the effects at every point where it can be computed."""
        joint, test = self.joint, GAUSSIAN_TEST
        first = fit_exact_conditional(joint, population, *unpack_state(self._predict_states(population)))
        is_finite = np.isfinite(first.mean + first.sds).all(axis=1)
        noise = np.random.default_rng(0).standard_normal(first.mean.shape)
        second_start = first.transform_noise(joint.tree, test.start_distance * noise)
        second = fit_exact_conditional(joint, population, second_start, test.step_ratio * first.sds)
        mean_changes = np.abs(second.mean - first.mean) / (
            first.sds + test.min_relative_sd * np.abs(first.mean)
        )
        sd_changes = np.abs(second.sds / first.sds - 1)
        return bool(
            is_finite.any() and (np.maximum(mean_changes, sd_changes)[is_finite] < test.tolerance).all()
        )

    def _predict_states(self, population: Floats) -> Floats:
        if self.trend:
            return self.initial_state + self.trend.predict_change(population)
        return np.tile(self.initial_state, (len(population), 1))

    def _fit_conditional(self, population: Floats, states: Floats) -> ConditionalGaussian:
        fit = fit_exact_conditional if self.is_exact else fit_approximate_conditional
        return fit(self.joint, population, *unpack_state(states))

    def _approximate_conditional(self, population: Floats, is_approximate: bool) -> ConditionalGaussian:
        """Return the predicted conditional if `is_approximate` or within the predictor's radius, else fit it."""
        states = self._predict_states(population)
        if self.predictor is None:
            return self._fit_conditional(population, states)
        conditional = ConditionalGaussian.from_single_effects(*unpack_state(states))
        if not is_approximate and len(rows := np.flatnonzero(~self.predictor.is_near(population))):
            conditional.set_rows(rows, self._fit_conditional(population[rows], states[rows]))
        return conditional

    def _split_rows(
        self, rows: Ints, sets_per_point: int = 0, tree: EffectTree | None = None
    ) -> Iterator[Ints]:
        """By default there are as many sets as the search for the modes evaluates at once."""
        tree = tree or self.joint.tree
        size = max(1, self.max_batch_elements // ((sets_per_point or 2 * tree.depth) * tree.effect_count))
        return (rows[start : start + size] for start in range(0, len(rows), size))
