"""Classification rules for observations that have no rows, only a number.

Examples are `k ~ binomial(n, p)` and `N_cens * normal_lccdf(U | mu, sigma)`. Each number gets one weight.
"""

import math
from collections.abc import Sequence

import numpy as np

from bbstan.analysis.dataflow.frames import BoundExpr
from bbstan.analysis.dataflow.provenance import evaluate_for_all_rows
from bbstan.analysis.dataflow.values import ONE_ROW, RowRef, Selection
from bbstan.analysis.observations.outcomes import Outcomes
from bbstan.analysis.observations.prior_rules import AMBIGUOUS_PRIOR_CAUSE
from bbstan.analysis.observations.row_counts import to_counts
from bbstan.analysis.observations.state import Classification, find_matching_densities
from bbstan.analysis.refusals import PRIOR_ADVICE
from bbstan.analysis.terms.normal_form import get_data_names, get_variate_copy_count
from bbstan.analysis.terms.term import Form, Role, Term, WeightGroup
from bbstan.frontend import ast
from bbstan.frontend.types import INT

_ONE = ast.IntLiteral(1)
SCALAR_COUNT_ROW = RowRef("", "data", ONE_ROW, (Selection.from_subscript(_ONE, None),))
"""`Term.rows` of a scalar count: the only weight of its group."""
_COUNT_ADVICE = (
    'If it counts further observations, such as censored ones, give `unit="count"` (`--unit count`). If it counts '
    "some of the outcome's rows, give a column that marks them, and name it with `outcome=` (`--outcome`). "
    + PRIOR_ADVICE
)
_TIME_ADVICE = (
    'If it is the time of one unit, give `unit="count"` (`--unit count`). A total time at risk hides its '
    "observations: give their times as rows."
)


def _mark_count(
    state: Classification, terms: Sequence[Term], groups: tuple[WeightGroup, ...], names: frozenset[str]
) -> None:
    outcomes = state.outcomes
    for term in terms:
        term.rows, term.groups = SCALAR_COUNT_ROW, groups
        term.outcomes = outcomes.sort_names(name for name in names if not outcomes.get_table(name))
        state.mark_role(term, Role.LIKELIHOOD)


# Binomials of scalars


def find_binomials_of_totals(terms: Sequence[Term]) -> list[Term]:
    """Return terms such as `sum(y) ~ binomial(N, p)`, where no other term reads the rows of `y`."""
    row_names = {ref.name for term in terms for ref in term.row_reads}
    binomials = [
        term for term in terms if term.binomial_arguments and term.value.variates and not term.row_reads
    ]
    return [term for term in binomials if row_names.isdisjoint(ref.name for ref in term.value.variates)]


def classify_scalar_trials(state: Classification, term: Term) -> None:
    """A binomial density of scalars gets one weight for its successes and one for its failures."""
    arguments, spec = term.binomial_arguments, state.outcomes.spec
    if not arguments or term.row_reads or term.site.loops or term.enclosing_variates:
        return
    if any(factor.node.type == INT and factor.value.scalars for factor in term.get_scalings("*")):
        return  # That many units each had this result.
    names = get_data_names(arguments[:1])
    if state.outcomes.names and not names:
        return  # Beside other data, `3 ~ binomial(10, p)` may be a prior.
    successes, trials = (to_counts(evaluate_for_all_rows(state.outcomes.flow, item)) for item in arguments)
    if successes is None or trials is None or successes.ndim or trials.ndim or successes > trials:
        return
    groups: tuple[WeightGroup, ...] = (WeightGroup(_ONE),)
    if spec.unit != "row" and spec.refuses_ambiguity:
        first = WeightGroup(
            _ONE, counts=successes[None], count_variables=names, note="Each trial is an observation."
        )
        failures = (trials - successes)[None]
        groups = (
            first,
            WeightGroup(_ONE, counts=failures, count_variables=get_data_names(arguments), same_rows_as=first),
        )
    _mark_count(
        state,
        [term],
        state.trial_groups.setdefault((names, int(successes)) if names else term, groups),
        names,
    )


def fix_arm_sizes(state: Classification) -> None:
    """Give a fixed total to the arms whose size is a literal, or is one variable for several arms."""
    trial_groups = {group for groups in state.trial_groups.values() for group in groups}
    groups_by_size: dict[frozenset[str], set[WeightGroup]] = {}
    for term in state.terms:
        if term.binomial_arguments and trial_groups.intersection(term.groups):
            groups_by_size.setdefault(get_data_names(term.binomial_arguments[1:]), set()).update(term.groups)
    for names, groups in groups_by_size.items():
        if len(groups) > 2 or (not names and len(state.trial_groups) > 1):
            for group in groups:
                group.has_fixed_row_totals = group.counts is not None


def share_table_weights(outcomes: Outcomes, term: Term, table_groups: Sequence[WeightGroup]) -> None:
    """In `N_seen ~ binomial(N, p)` the successes may be an outcome's rows, which already have weights."""
    sizes = outcomes.sizes
    for group in term.groups:
        keys = {sizes.keys.get(name) for name in group.count_variables}
        for table in table_groups:
            is_derived = any(sizes.symbols[name].scope != "data" for name in table.variables)
            may_be_counted = (
                table.counts is None and table.shape is None and (is_derived or keys.intersection(table.keys))
            )
            if (
                may_be_counted
                and group.counts is not None
                and group.counts[0] == sizes.evaluate_key(table.keys[0])
            ):
                successes, failures = term.groups
                failures.same_rows_as = None
                successes.has_fixed_row_totals = failures.has_fixed_row_totals = False
                term.groups = tuple(table if other is group else other for other in term.groups)
                return


# Multiples of a log probability


def classify_scalar_count(state: Classification, term: Term) -> None:
    """A number in the data that multiplies a log probability, or repeats it in a loop, counts observations.

    Like terms are classified together, when the first is reached: `(N - N_seen) * f` has been split into two.
    """
    if not _may_have_count(state, term):
        return
    like_terms = [
        other
        for other in state.terms
        if other.site.frame is term.site.frame
        and other.product.key == term.product.key
        and _may_have_count(state, other)
    ]
    if like_terms[0] is term:
        _classify_like_terms(state, term, like_terms)


def _may_have_count(state: Classification, term: Term) -> bool:
    if term.row_reads or term.value.has_prior or (term.rows and term.rule != state.rule_name):
        return False
    if any(term.site.shares_loop_with(other.site) for other in state.outcome_terms):
        return False
    return len(term.product.repetitions) == len(term.site.loops) and all(
        map(_is_single_term, term.product.parameter_factors)
    )


def _is_single_term(factor: BoundExpr) -> bool:
    """Return False for a density of a vector, which stands for one observation for each element."""
    call = factor.node.density if isinstance(factor.node, ast.Truncated) else factor.node
    if not (isinstance(call, ast.Call) and call in factor.frame.pointwise):
        return factor.node.type.is_scalar
    return all(
        argument.type.is_scalar for argument in call.arguments[1 if get_variate_copy_count(call) else 0 :]
    )


def _classify_like_terms(state: Classification, first: Term, terms: list[Term]) -> None:
    outcomes, product, outcome_terms = state.outcomes, first.product, state.outcome_terms
    row_multiples = [term for term in state.terms if state.find_counted_outcome_rows(term)]
    if outcome_terms and not any(
        first.parameters & term.parameters for term in [*outcome_terms, *row_multiples]
    ):
        return
    is_tail = _is_tail_probability(state, first)
    terms, sign = _select_counting_terms(state, terms, row_multiples, is_tail)
    if not terms:
        return
    names = get_data_names(
        factor for term in terms for factor in _get_integer_multipliers(term) or _get_multipliers(term)
    )
    count = _sum_multipliers(state, terms, sign, includes_reals=product.is_log_probability)
    if count is None and is_tail:
        # `- N_cens * lccdf(lower)` truncates units that an earlier term has counted.
        negated_count = _sum_multipliers(state, terms, -sign, includes_reals=True)
        if negated_count is not None and (
            group := _find_same_units(state, names, negated_count, is_tail=False)
        ):
            _mark_count(state, terms, (group,), names)
    literal_count = math.prod(
        factor.node.value for factor in product.data_factors if isinstance(factor.node, ast.IntLiteral)
    )
    if is_tail and outcome_terms and not names and literal_count > 1:
        count = to_counts(product.sign * literal_count)
    elif not names and not (first.form is Form.DENSITY and find_matching_densities(first, outcome_terms)):
        return
    if count is None:
        return
    # An exponential's log tail at a total of times equals the sum of its log tails at each time.
    may_be_total_time = any(density.family == "exponential" and density.is_cdf for density in first.densities)
    if not names and count == 1 and may_be_total_time and outcomes.spec.unit != "count":
        raise outcomes.create_ambiguity_error(
            first, "cannot tell whether this is one censored unit or several.", _TIME_ADVICE
        )

    complements_rows = any(
        term.parameters == first.parameters for term in row_multiples
    )  # as a hurdle's zeros do
    is_certain = is_tail or (
        product.is_log_probability and (first.densities or complements_rows or not outcome_terms)
    )
    if is_certain or outcomes.spec.unit == "count":
        group = _find_same_units(state, names, count, is_tail) or WeightGroup(
            _ONE, counts=count[None], count_variables=names
        )
        _mark_count(state, terms, (group,), names)
    elif outcome_terms and not (outcomes.spec.unit == "row" and outcomes.user_named):
        raise outcomes.create_ambiguity_error(first, AMBIGUOUS_PRIOR_CAUSE, _COUNT_ADVICE)


def _select_counting_terms(
    state: Classification, terms: list[Term], row_multiples: Sequence[Term], is_tail: bool
) -> tuple[list[Term], int]:
    """Return the like terms whose multipliers add up to a count of further units, and the sign of that count."""
    is_log_probability = terms[0].product.is_log_probability
    if not is_tail:
        if not is_log_probability and terms[0].is_penalty:
            return [], 1
        # Real and literal multipliers are the shape parameters of a hand-written prior.
        terms = [term for term in terms if _has_data_integer(state, term)]
    others = [term for term in terms if term not in row_multiples]
    counts_outcome_rows = any(state.outcomes.get_table(ref.name) for term in others for ref in term.reads)
    if not others or (counts_outcome_rows and not is_tail):
        return [], 1
    sign = (
        1 if is_log_probability else others[0].product.sign
    )  # The sign of `-rate * time` is part of the probability.
    # A multiple of a table's row count belongs to that table, unless it is part of a difference.
    is_difference = len({term.product.sign for term in terms}) > 1
    if not is_difference or (not is_tail and all(term.product.sign != sign for term in others)):
        return others, sign
    return terms, sign


def _get_multipliers(term: Term) -> list[BoundExpr]:
    return [*term.product.data_factors, *(bound for bounds in term.product.repetitions for bound in bounds)]


def _get_integer_multipliers(term: Term) -> list[BoundExpr]:
    return [factor for factor in _get_multipliers(term) if factor.node.type == INT]


def _has_data_integer(state: Classification, term: Term) -> bool:
    """Return True if a term is multiplied by an integer of the data that is not the size of a parameter."""
    sizes, integers = state.sizes, _get_integer_multipliers(term)
    keys = {sizes.keys.get(name, name) for factor in integers for name in factor.value.scalars}
    return bool(get_data_names(integers)) and not any(map(sizes.find_parameters_sized_by, keys))


def _is_tail_probability(state: Classification, term: Term) -> bool:
    """Return True for the log probability of a censored value: a cdf of the outcome's family, or a hand-written one."""
    cdf_families = {density.family for density in term.densities if density.is_cdf}
    return term.product.is_log_cdf and (cdf_families <= state.outcome_families or not state.outcome_families)


def _find_same_units(
    state: Classification, names: frozenset[str], count: np.ndarray, is_tail: bool
) -> WeightGroup | None:
    """`N_cens * log(p)` describes the units of `N_cens * lccdf(...)`. Two tails describe different units."""
    for term in state.terms:
        if term.rows == SCALAR_COUNT_ROW and not (is_tail and term.product.has_cdf):
            for group in term.groups:
                if group.count_variables == names and group.counts is not None and group.counts[0] == count:
                    return group
    return None


def _sum_multipliers(
    state: Classification, terms: Sequence[Term], sign: int, includes_reals: bool
) -> np.ndarray | None:
    """Return the sum of the terms' multipliers as a count. If it is not whole, real factors only temper the term."""
    flow, total = state.outcomes.flow, 0.0
    for product in (term.product for term in terms):
        factors = [
            item
            for item in product.data_factors
            if item.node.type == INT or (includes_reals and get_data_names([item]))
        ]
        values = [evaluate_for_all_rows(flow, factor) for factor in factors]
        for bounds in product.repetitions:
            low, high = (evaluate_for_all_rows(flow, bound) for bound in bounds)
            values.append(None if low is None or high is None else np.maximum(high - low + 1, 0))
        scalars = [float(value) for value in values if value is not None and not value.ndim]
        if len(scalars) < len(values) or not (scalars or includes_reals):
            return None
        total += sign * product.sign * math.prod(scalars)
    count = to_counts(total)
    return (
        _sum_multipliers(state, terms, sign, includes_reals=False)
        if count is None and includes_reals
        else count
    )
