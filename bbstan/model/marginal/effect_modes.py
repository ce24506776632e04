"""Effects that have a distant second mode given the population parameters. Newton's method finds only the nearest."""

from dataclasses import replace
from functools import partial

import numpy as np

from bbstan.model.marginal.rough_search import RoughFit, refine_rough_mode
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization.ray_scan import find_distant_modes, find_heavier_modes
from bbstan.numerics.quadrature.integrator import Integrator
from bbstan.numerics.quadrature.rules import Rule
from bbstan.numerics.quadrature.state import pack_state, unpack_state

_MIN_MASS_RATIO = 0.025
"""A lighter mode lies outside its effect's 95% interval, and hardly changes its group's integral."""
_MAX_ROUNDS = 3
_MAX_INTEGRAL_DIFFERENCE = 0.02
"""In the log of a group's integral."""


def find_other_state(integrator: Integrator, point: Floats, must_be_heavier: bool = False) -> Floats | None:
    """Return the state at `point` with one effect of each group in its heaviest other mode, or None if none has one."""
    tree = integrator.joint.tree

    def evaluate_effects(effects: Floats) -> tuple[Floats, Floats]:
        terms, gradients = integrator.joint.evaluate_terms(point[None], effects[None])
        return terms[0].sum(axis=1), gradients[0]

    locations, sds = unpack_state(integrator.find_states(point[None])[0])
    sets = [np.flatnonzero(tree.position_of_effect == position) for position in range(tree.depth)]
    scan = (
        find_heavier_modes if must_be_heavier else partial(find_distant_modes, min_mass_ratio=_MIN_MASS_RATIO)
    )
    modes = scan(evaluate_effects, locations, sds, sets)
    for mode in {tree.group_of_effect[mode.coordinate]: mode for mode in modes}.values():
        locations[mode.coordinate], sds[mode.coordinate] = mode.location, mode.sd
    return pack_state(locations, sds) if modes else None


def _replace_state(integrator: Integrator, state: Floats) -> Integrator:
    return replace(integrator.remove_predictors(), initial_state=state, trend=None)


def move_to_heaviest_modes(fit: RoughFit) -> RoughFit:
    """Return a fit whose searches for the effects start in their heaviest modes."""
    for _ in range(_MAX_ROUNDS):
        density, points = fit
        if (state := find_other_state(density.integrator, points[0], must_be_heavier=True)) is None:
            break
        fit = refine_rough_mode(
            replace(density, integrator=_replace_state(density.integrator, state)), points[:1], -np.inf
        )
    return fit


def select_covering_rules(
    integrator: Integrator, point: Floats, rules: tuple[Rule, ...], other_state: Floats
) -> tuple[Rule, ...]:
    """Return `rules` from the first that gives the same integrals at `point` from either of an effect's modes.

    All the coarser ones can agree with each other by missing the second mode.
    """
    for index, rule in enumerate(rules):
        if not rule.is_smooth:
            terms, other_terms = (
                replace(_replace_state(integrator, state), rules=(rule,)).integrate(point[None]).terms
                for state in (integrator.initial_state, other_state)
            )
            if np.abs(terms - other_terms).max() < _MAX_INTEGRAL_DIFFERENCE:
                return rules[index:]
    return ()
