"""The normalised density of some rows of each group, given the group's other rows, with its effects integrated out.

It is the group's integral over its effects, divided by the same integral without those rows. The division also removes
the constants that the program drops, however it writes the effects' density.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError, UnsupportedModelError
from bbstan.model.marginal.cost import list_affordable_rules
from bbstan.model.marginal.effect_modes import find_other_state, select_covering_rules
from bbstan.model.marginal.grouping import Grouping
from bbstan.model.marginal.integral import EffectsIntegral
from bbstan.model.marginal.joint import GroupedProgramDensity
from bbstan.model.marginal.rule_selection import iter_rule_sequences
from bbstan.model.pointwise import PointwiseDensity, is_constant
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.gaussian import compute_cholesky_from_root
from bbstan.numerics.quadrature.integrator import Integrator, pack_state
from bbstan.numerics.quadrature.nesting import NO_INDEX
from bbstan.numerics.quadrature.rules import Rule


class GroupDensitySettings(NamedTuple):
    pilot_draws: int = 8
    """The draws at which rules are compared. The draws with the extremes of a few parameters are added."""
    extreme_parameter_count: int = 8
    max_group_error: float = 0.02
    """In log density, between a rule and each of the next two, for any group at any pilot draw."""
    max_systematic_error: float = 0.005
    """In log density, for the total over the groups divided by the square root of their number. The Monte Carlo error
    of that total is about twice as large."""


GROUP_DENSITY = GroupDensitySettings()


class _ReducedJointDensity(GroupedProgramDensity):
    """The groups' joint density without some of its terms. They share the prior's weight, which is set to zero."""

    def __init__(self, grouping: Grouping, is_omitted_term: Bools) -> None:
        nesting, probe = grouping.nesting, grouping.probe
        block_of_term = np.where(is_omitted_term, nesting.tree.block_count, nesting.block_of_term)
        super().__init__(probe.model, probe.program, replace(nesting, block_of_term=block_of_term))

    def _compute_gradients(self, population: Floats, effects: Floats, weights: Floats | None) -> Floats:
        return super()._compute_gradients(population, effects, np.append(np.ones(self.tree.block_count), 0))


@dataclass(frozen=True)
class GroupDensity:
    """The log density of each group's held-out rows, given the population parameters and the group's other rows."""

    gradient_count: int
    """Roughly how many of the program's gradients one point costs."""
    _integrator: Integrator
    _compute_offsets: Callable[[Floats], Floats]
    _compute_log_jacobian: Callable[[Floats], Floats]

    def evaluate(self, population: Floats) -> tuple[Floats, Floats]:
        """Return the groups' log densities, (points, groups), and the log marginal posterior up to a constant.

        The column of a group with no held-out row is undefined.
        """
        terms = self._integrator.integrate(population).terms
        return (
            terms[:, :-1] + self._compute_offsets(population),
            terms.sum(axis=1) + self._compute_log_jacobian(population),
        )


class GroupDensityBuilder:
    """Prepares the integrals over the effects of `grouping`, whose groups must consist of rows.

    `points` are posterior draws of the whole model. The constructor and `build_density` raise `UnsupportedModelError`
    or `ConvergenceError` if an integral cannot be computed accurately, as when the effects' own density is improper.
    """

    def __init__(self, grouping: Grouping, rows: PointwiseDensity, points: Floats) -> None:
        self._grouping, self._rows = grouping, rows
        self._integral = EffectsIntegral(grouping.probe.model, grouping)
        self.population_coordinates = self._integral.joint_density.population_coordinates
        self.group_of_observation = np.asarray(grouping.map_rows_to_groups())[rows.weight_indices]
        self._population = points[:, self.population_coordinates]
        self._pilot_points = points[_select_pilot_draws(self._population)]
        self._pilot = self._pilot_points[:, self.population_coordinates]
        state = pack_state(
            self._extract_effects(points.mean(axis=0)), self._extract_effects(points.std(axis=0), 1)
        )
        self._exact = replace(self._integral.initial_density.integrator, initial_state=state, rules=())

    def build_density(self, is_held_out: Bools) -> GroupDensity:
        """Return the density of the observations in the mask `is_held_out`."""
        reduced_joint = _ReducedJointDensity(self._grouping, self._find_terms(is_held_out))
        full, reduced = self._exact, replace(self._exact, joint=reduced_joint)
        # An exact integral omits a constant that a rule includes, so both must be of one kind.
        if not (full.is_gaussian_at(self._pilot) and reduced.is_gaussian_at(self._pilot)):
            full, reduced = self._quadrature, self._select_rule(reduced)
        dropped = self._compute_dropped_terms(reduced_joint, is_held_out)

        def compute_offsets(population: Floats) -> Floats:
            return dropped - reduced.integrate(population).terms[:, :-1]

        offsets, compute_log_jacobian = compute_offsets(self._pilot), self._integral.bijector.log_jacobian
        if not np.isfinite(offsets).all():
            raise ConvergenceError("Without the held-out rows, the integral over the effects is not finite.")
        # Whole groups leave only the effects' own density, whose integral is constant unless it is truncated.
        if is_constant(offsets[:, np.unique(self.group_of_observation[is_held_out])]):
            return GroupDensity(_count_gradients(full), full, lambda _: offsets[0], compute_log_jacobian)
        gradient_count = _count_gradients(full) + _count_gradients(reduced)
        return GroupDensity(gradient_count, full, compute_offsets, compute_log_jacobian)

    def _extract_effects(self, points: Floats, padding: float = 0) -> Floats:
        coordinates = self._grouping.nesting.coordinates
        return np.where(coordinates == NO_INDEX, padding, points[..., coordinates])

    def _find_terms(self, is_held_out: Bools) -> Bools:
        """Return a mask of the grouped program's terms that hold the held-out observations."""
        probe, nesting = self._grouping.probe, self._grouping.nesting
        if probe.program.row_count:
            return np.isin(np.arange(probe.program.term_count), self._rows.weight_indices[is_held_out])
        # The terms are elements of rows, and only their groups are known.
        group_of_term = nesting.tree.group_of_block[nesting.block_of_term]
        return probe.is_observation & np.isin(group_of_term, self.group_of_observation[is_held_out])

    def _compute_dropped_terms(self, reduced_joint: GroupedProgramDensity, is_held_out: Bools) -> Floats:
        """Return what the program drops from each group's held-out rows: constants, and Jacobians of the outcome."""
        joint, effects = self._integral.joint_density, self._extract_effects(self._pilot_points)[:, None]
        full_terms, reduced_terms = (
            density.evaluate_terms(self._pilot, effects)[0][:, 0, :-1] for density in (joint, reduced_joint)
        )
        normalized = [
            np.bincount(self.group_of_observation, values * is_held_out, joint.tree.group_count)
            for values in self._rows.evaluate(self._pilot_points)
        ]
        dropped = np.array(normalized) - joint.tree.sum_subtrees(full_terms - reduced_terms)
        if not is_constant(dropped):
            raise UnsupportedModelError(
                "The groups' terms differ from their rows' densities by more than a constant."
            )
        return np.asarray(dropped[0])

    @cached_property
    def _quadrature(self) -> Integrator:
        return self._select_rule(self._exact)

    def _select_rule(self, integrator: Integrator) -> Integrator:
        """Return `integrator` with the coarsest rule that the next two confirm, and with starts near the draws."""
        rules = list_affordable_rules(integrator.joint.tree)
        mean, draw_count = self._population.mean(axis=0), len(self._population)
        scale = compute_cholesky_from_root((self._population - mean).T / np.sqrt(draw_count))
        integrator = replace(integrator, rules=rules).move_start(
            mean, scale if draw_count > 2 * len(mean) else None
        )
        if (
            self._integral.outlier_free_log_scale is not None
            and (other_state := find_other_state(integrator, mean)) is not None
        ):
            rules = select_covering_rules(integrator, mean, rules, other_state)

        @cache
        def integrate_pilot(rule: Rule) -> Floats:
            return replace(integrator, rules=(rule,)).integrate(self._pilot).terms[:, :-1]

        def measure_errors(rule: Rule, finer_rule: Rule) -> Floats:
            return np.asarray(np.abs(integrate_pilot(finer_rule) - integrate_pilot(rule)).max(axis=1))

        for sequence in iter_rule_sequences(integrator.joint.tree, rules, measure_errors):
            coarse, *finer = map(integrate_pilot, sequence[:3])
            if not np.isfinite([coarse, *finer]).all():
                break
            if all(_is_negligible(values - coarse) for values in finer):
                return replace(integrator, rules=sequence)
        raise ConvergenceError("Quadrature over the effects did not converge under the finest rule.")


def _count_gradients(integrator: Integrator) -> int:
    """Count the nodes, and the gradients of one Newton step if the integral is exact, or else of three."""
    depth = integrator.joint.tree.depth
    return 2 * (depth + 1) if integrator.is_exact else 3 * (2 * depth + 1) + integrator.rules[0].size


def _is_negligible(errors: Floats) -> bool:
    """`errors` has a row for each pilot draw, and a column for each group."""
    systematic_error = errors[: GROUP_DENSITY.pilot_draws].mean(axis=0).sum() / np.sqrt(errors.shape[1])
    return bool(
        np.abs(errors).max() <= GROUP_DENSITY.max_group_error
        and abs(systematic_error) <= GROUP_DENSITY.max_systematic_error
    )


def _select_pilot_draws(population: Floats) -> Ints:
    """Return evenly spaced draws, then the extreme draws of the widest parameters, which tend to be log scales."""
    widest = population[:, np.argsort(-population.std(axis=0))[: GROUP_DENSITY.extreme_parameter_count]]
    spaced = np.linspace(0, len(population) - 1, GROUP_DENSITY.pilot_draws).astype(int)
    return np.concatenate([spaced, widest.argmin(axis=0), widest.argmax(axis=0)])
