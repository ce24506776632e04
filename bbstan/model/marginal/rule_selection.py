"""The choice of the coarsest quadrature rules that are accurate at the pilot's points."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from bbstan.model.marginal.cost import list_affordable_rules
from bbstan.model.marginal.density import ACCURACY, MarginalDensity
from bbstan.model.marginal.effect_modes import select_covering_rules
from bbstan.model.marginal.pilot import attach_predictor, draw_pilot
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import (
    Mode,
)
from bbstan.numerics.quadrature.integrator import Integrator
from bbstan.numerics.quadrature.rules import RULES, Rule, build_quadrature_rules
from bbstan.numerics.quadrature.tree import EffectTree


@dataclass(frozen=True)
class RuleSelectionSettings:
    """The comparison of rules at the pilot's points."""

    max_shift: float = ACCURACY.max_shift / 2
    """In standard errors, from each of the next two rules. The margin lets most draws pass their own check."""
    max_coarse_shift: float = 0.7 * ACCURACY.max_correction
    """In standard errors, at the median point, for the rule that the draws are first optimised on. A draw that fails
    its check moves to finer rules, so this one only has to suit a typical draw."""
    max_check_shift: float = ACCURACY.max_shift / 4
    """In standard errors, at every point, between the rule that checks a single effect's draws and the next."""
    max_outliers: int = 1
    """Of the points. One may lie where no rule converges, and every draw is checked later in any case."""
    min_staggered_rules: int = 5
    max_shift_growth: float = 1.2
    """A point whose shift is already near or above `max_shift` may grow by this factor when a level is coarsened."""
    min_wide_gain: float = 2.0
    """The change between two Gauss-Hermite rules over that between the wide rules of the same orders."""
    max_wide_order: int = 121
    """An integrand that needs more nodes is not smooth, and the other rules allow for that."""
    max_final_shift: float = 0.05
    """In standard errors, between the two finest rules. If most points exceed it, quadrature has not converged."""


RULE_SELECTION = RuleSelectionSettings()


def select_quadrature_rule(
    density: MarginalDensity, centre: Floats, scale: Floats, other_state: Floats | None = None
) -> MarginalDensity | None:
    """Return the density under the coarsest rule that the next two agree with, or None if there is none.

    The rule must also cover the effects' modes in `other_state`.
    """
    evaluate_pilot, tree = _build_pilot(density, centre, scale), density.integrator.joint.tree
    # Each level starts one order above its parent, unless that leaves too few rules to compare.
    rules = list_affordable_rules(tree, RULES.orders[: len(tree.levels)])
    if len(rules) < RULE_SELECTION.min_staggered_rules:
        rules = list_affordable_rules(tree)
    if other_state is not None:
        rules = select_covering_rules(density.integrator, centre, rules, other_state)
        if len(rules) < 2:
            return None

    def measure_shifts(rule: Rule, finer_rule: Rule) -> Floats:
        return density.compute_optimum_shifts(evaluate_pilot(rule) - evaluate_pilot(finer_rule))

    for sequence in iter_rule_sequences(tree, rules, measure_shifts):
        reference_rule = sequence[2]
        shifts = np.maximum(
            measure_shifts(sequence[0], sequence[1]), measure_shifts(sequence[0], reference_rule)
        )
        if (shifts < RULE_SELECTION.max_shift).sum() >= len(shifts) - RULE_SELECTION.max_outliers:
            break
    else:
        sequence, reference_rule = rules[-2:], rules[-1]
        shifts = measure_shifts(sequence[0], reference_rule)
        if (shifts < RULE_SELECTION.max_final_shift).sum() < len(shifts) / 2:
            return None
    if len(tree.levels) == 1 or other_state is not None:
        return _replace_rules(density, sequence)
    max_shifts = np.maximum(RULE_SELECTION.max_shift, RULE_SELECTION.max_shift_growth * shifts)

    def is_accurate(rule: Rule) -> bool:
        return bool((measure_shifts(rule, reference_rule) < max_shifts).all())

    rule = _coarsen_rule(tree, sequence[0], is_accurate)
    return _replace_rules(density, list_affordable_rules(tree, rule.orders, rule.is_wide))


def iter_rule_sequences(
    tree: EffectTree, rules: tuple[Rule, ...], measure_shifts: Callable[[Rule, Rule], Floats]
) -> Iterator[tuple[Rule, ...]]:
    """Yield each candidate followed by its finer rules, of which there are at least two.

    `measure_shifts` returns a rule's error at each of the pilot's points, against a finer rule.
    After a Gauss-Hermite rule that has a wide counterpart, the wide rules come next if they converge faster there.
    """

    def measure_change(sequence: Sequence[Rule]) -> float:
        return float(np.median(measure_shifts(sequence[1], sequence[2])))

    may_try_wide_rules, min_gain = True, RULE_SELECTION.min_wide_gain
    for index, rule in enumerate(rules[:-2]):
        yield rules[index:]
        if may_try_wide_rules and RULES.min_wide_order <= rule.order <= RULES.max_smooth_order:
            wide_rules = list_affordable_rules(tree, rule.orders, is_wide=True)
            if len(wide_rules) > 2 and measure_change(rules[index:]) > min_gain * measure_change(wide_rules):
                may_try_wide_rules = False
                count = sum(wide.order <= RULE_SELECTION.max_wide_order for wide in wide_rules[:-2])
                yield from (wide_rules[start:] for start in range(count))


def select_rules_for_optima(density: MarginalDensity, mode: Mode, centre: Floats) -> MarginalDensity:
    """Return the density under a coarse rule, whose optima the next rule can mostly correct by one Newton step.

    A draw takes several evaluations to converge, and then only one under the next rule. The draws lie
    around `centre`.
    """
    tree, rules = density.integrator.joint.tree, density.integrator.rules
    if not rules or not rules[0].is_smooth:
        return density
    evaluate_pilot = _build_pilot(density, centre, mode.scale)
    gradients = evaluate_pilot(rules[0])

    def is_accurate(max_shift: float, rule: Rule) -> bool:
        return bool(np.median(density.compute_optimum_shifts(evaluate_pilot(rule) - gradients)) < max_shift)

    coarse_rule = _coarsen_rule(tree, rules[0], partial(is_accurate, RULE_SELECTION.max_coarse_shift))
    # Each of these refines every level, so that the check covers them all.
    # A wide rule's error oscillates with its order, so a single effect skips every second one.
    stride = 2 if coarse_rule.is_wide and tree.depth == 1 else 1
    finer_rules = list_affordable_rules(tree, coarse_rule.orders, coarse_rule.is_wide)[stride::stride]
    while (
        len(finer_rules) > 1
        and finer_rules[0].size < rules[0].size
        and not is_accurate(RULE_SELECTION.max_shift, finer_rules[0])
    ):
        finer_rules = finer_rules[1:]
    # Two rules can share their error by chance. A single effect can afford a check that has none at any point.
    while tree.depth == 1 and len(finer_rules) > 2 and finer_rules[1].is_smooth:
        shifts = density.compute_optimum_shifts(
            evaluate_pilot(finer_rules[0]) - evaluate_pilot(finer_rules[1])
        )
        if not shifts.max() > RULE_SELECTION.max_check_shift:
            break
        finer_rules = finer_rules[1:]

    def build_integrator(selected_rules: tuple[Rule, ...]) -> Integrator:
        if selected_rules[0].orders == rules[0].orders:
            return replace(density.integrator, rules=selected_rules)
        return attach_predictor(_replace_rules(density, selected_rules), mode.point, mode.scale).integrator

    integrator = build_integrator((coarse_rule, *finer_rules))
    if finer_rules and integrator.predictor and integrator.predictor.covers_draws:
        predictor = build_integrator(finer_rules).predictor
        if predictor and predictor.covers_draws:
            integrator = replace(integrator, finer_predictor=predictor)
    return replace(density, integrator=integrator)


def select_rule_for_draws(density: MarginalDensity, points: Floats, max_shift: float) -> MarginalDensity:
    """Return the density under the coarsest rule that agrees with its own at `points`, but for an outlier.

    A method with a Monte Carlo error can accept a larger `max_shift`, in standard errors, than the optima do.
    """
    integrator = density.integrator
    if integrator.is_exact:
        return density
    weights = np.random.default_rng(0).exponential(size=(len(points), density.weight_count))
    expected = density.evaluate_rowwise(points, weights)[1]
    for rule in list_affordable_rules(integrator.joint.tree, is_wide=integrator.rules[0].is_wide):
        if rule.size >= integrator.rules[0].size:
            break
        coarser = replace(density, integrator=replace(integrator, rules=(rule,)))
        shifts = density.compute_optimum_shifts(coarser.evaluate_rowwise(points, weights)[1] - expected)
        if (shifts <= max_shift).sum() >= len(points) - RULE_SELECTION.max_outliers:
            return coarser
    return density


def _coarsen_rule(tree: EffectTree, rule: Rule, is_accurate: Callable[[Rule], bool]) -> Rule:
    """Lower each level's order for as long as the rule `is_accurate`.

    The cost is the product of the orders. An upper level's effects have many rows, so they are nearly Gaussian.
    """
    for level, order in enumerate(rule.orders):
        for lower_order in reversed(RULES.orders[1 : RULES.orders.index(order)]):
            orders = (*rule.orders[:level], lower_order, *rule.orders[level + 1 :])
            if not is_accurate(trial := build_quadrature_rules(tree.widths, orders, rule.is_wide)[0]):
                break
            rule = trial
    return rule


def _build_pilot(density: MarginalDensity, centre: Floats, scale: Floats) -> Callable[[Rule], Floats]:
    """Return a function that gives a rule's gradients at the pilot's points, and computes them once."""
    points, weights = draw_pilot(density, centre, scale)
    return cache(lambda rule: _replace_rules(density, (rule,)).evaluate_rowwise(points, weights)[1])


def _replace_rules(density: MarginalDensity, rules: tuple[Rule, ...]) -> MarginalDensity:
    return replace(density, integrator=replace(density.integrator.remove_predictors(), rules=rules))
