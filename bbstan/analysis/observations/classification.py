"""Give each term its role, and each term of the likelihood its rows, by one ordered table of rules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.analysis.observations import count_rules, prior_rules, row_rules
from bbstan.analysis.observations.outcomes import ObservationSpec, Outcomes
from bbstan.analysis.observations.state import Classification
from bbstan.analysis.refusals import DEFAULT_ADVICE, format_names
from bbstan.analysis.terms.term import Role, Term
from bbstan.errors import WeightingError

Rule = Callable[[Classification, Term], None]
"""Marks a term's role, raises a `WeightingError`, or leaves the term to later rules."""


class Stage(NamedTuple):
    """Each undecided term that `selects` accepts tries `rules` in order, until one decides it."""

    selects: Callable[[Classification, Term], bool]
    rules: dict[str, Rule]


def _require_likelihood(state: Classification, term: Term) -> None:
    if not state.outcomes.names and not any(other.rows for other in state.terms):
        raise _create_no_likelihood_error(state)


_RULES_WITHOUT_OUTCOME: dict[str, Rule] = {
    "other_density_body": prior_rules.classify_other_density_body,
    "other_data_density": prior_rules.classify_other_data_density,
    "parameter_density": prior_rules.classify_parameter_density,
    "prior_normalizer": prior_rules.classify_prior_normalizer,
    "row_companion": row_rules.classify_row_companion,
    "censored_rows": row_rules.classify_censored_rows,
    "arithmetic": prior_rules.classify_arithmetic,
}
STAGES = (
    Stage(lambda state, term: term in state.outcomes.terms, {"outcome": row_rules.classify_outcome_term}),
    # Terms that read rows come before scalar counts, so that the number of censored rows is not taken for one.
    Stage(lambda state, term: bool(state.outcomes.names and term.row_reads), _RULES_WITHOUT_OUTCOME),
    Stage(lambda state, term: True, {"scalar_trials": count_rules.classify_scalar_trials}),
    Stage(lambda state, term: True, {"scalar_count": count_rules.classify_scalar_count}),
    Stage(lambda state, term: True, {"no_likelihood": _require_likelihood, **_RULES_WITHOUT_OUTCOME}),
)


def classify_terms(flow: DataFlow, terms: Sequence[Term], spec: ObservationSpec) -> Outcomes:
    """Set `role`, `rule`, `rows` and `outcomes` on the terms. A scalar count gets its `groups` too."""
    terms = select_variable_terms(terms)
    totals = count_rules.find_binomials_of_totals(terms)
    state = Classification(Outcomes(flow, [term for term in terms if term not in totals], spec), terms)
    if not terms or (spec.outcomes and not state.outcomes.names):
        raise _create_no_likelihood_error(state)
    for stage in STAGES:
        _run_stage(state, stage)
    if not any(term.rows for term in terms):
        raise state.outcomes.create_refusal(
            terms[-1], "found no term that belongs to one row of the outcome."
        )
    count_rules.fix_arm_sizes(state)
    return state.outcomes


def select_variable_terms(terms: Sequence[Term]) -> list[Term]:
    """Mark the terms that are constant or only reject a point, and return the others."""
    for term in terms:
        if not term.parameters or (term.call and term.call.function == "negative_infinity"):
            term.role, term.rule = Role.CONSTANT, "constant"
    return [term for term in terms if not term.role]


def classify_remaining_priors(state: Classification) -> None:
    """Apply the prior rules to the undecided terms, once the whole likelihood has been found in another way."""
    rules = {
        name: rule
        for name, rule in _RULES_WITHOUT_OUTCOME.items()
        if name not in ("row_companion", "censored_rows")
    }
    _run_stage(state, Stage(lambda state, term: True, rules))


def _run_stage(state: Classification, stage: Stage) -> None:
    for term in [term for term in state.terms if stage.selects(state, term)]:
        for state.rule_name, rule in stage.rules.items():
            if not term.role:
                rule(state, term)


def _create_no_likelihood_error(state: Classification) -> WeightingError:
    outcomes, flow = state.outcomes, state.outcomes.flow
    program_name = flow.program.source.name
    if outcomes.user_named:
        return WeightingError(
            f"{program_name}: no term of the log density depends on both the parameters and "
            f"{format_names(outcomes.user_named)}. {DEFAULT_ADVICE}"
        )
    for term in state.terms:
        if any(density.variate == "scalar" and not density.is_cdf for density in term.value.densities):
            cause = (
                "the outcome is one observation, not rows of data. Its weight would always be 1, so reweighting "
                "would show no spread."
            )
            advice = "Give one row for each unit, in an array, or use another method. " + DEFAULT_ADVICE
            return outcomes.create_refusal(term, cause, advice)
    cause = "found no likelihood: no term gives the probability of rows of data given the parameters."
    if flow.dead_branches:
        cause += " A switch in the data, such as `prior_only`, turns part of the program off."
    if not state.terms:
        return WeightingError(f"{program_name}: {cause} {DEFAULT_ADVICE}")
    return outcomes.create_refusal(max(reversed(state.terms), key=lambda term: bool(term.reads)), cause)
