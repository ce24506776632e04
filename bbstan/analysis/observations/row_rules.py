"""Classification rules that give a term the rows of a table."""

from collections.abc import Sequence

from bbstan.analysis.dataflow.values import ONE_ROW, RowRef
from bbstan.analysis.observations.prior_rules import is_smoothing_penalty
from bbstan.analysis.observations.state import (
    Classification,
    find_matching_densities,
    has_arithmetic_term,
    is_valid_at,
)
from bbstan.analysis.terms.term import Form, Role, Term

_LATENT_CAUSE = "cannot tell whether this is likelihood, or a prior on a parameter that each row has."


def classify_outcome_term(state: Classification, term: Term) -> None:
    """A density of an outcome, or arithmetic that reads one, is likelihood."""
    outcomes, value = state.outcomes, term.value
    density_variates = [ref for ref in value.variates if ref.role != "cdf"]
    refs = [ref for ref in density_variates or value.variates if ref.name in outcomes.names]
    if refs and value.has_prior:
        raise outcomes.create_refusal(
            term, "this term mixes a prior with the likelihood. Add the two separately."
        )
    if not refs:
        refs = [ref for ref in term.row_reads if ref.name in outcomes.names]
        if density_variates or value.has_prior:
            # The user may name data that are not a variate, as in `mu ~ normal(y, 1)`.
            refs = [ref for ref in refs if ref.name in outcomes.user_named - outcomes.variate_names]
    if refs:
        state.mark_rows(term, refs)
        state.outcome_terms.append(term)


def classify_row_companion(state: Classification, term: Term) -> None:
    """A term with no outcome in it may belong to the rows of one, as a normalising constant does."""
    outcomes, value = state.outcomes, term.value
    densities = find_matching_densities(term, state.outcome_terms)
    read_rows = [ref for ref in value.variates or term.row_reads if outcomes.get_table(ref.name)]
    current_rows = _find_current_row(state, term)
    rows = (
        current_rows
        or read_rows
        or _find_normalized_rows(term, densities)
        or state.find_counted_outcome_rows(term)
    )
    if not rows:
        return
    depends_on_row = any(outcomes.get_table(ref.name) for ref in term.context.reads)
    is_probability = value.densities and (
        read_rows or any(density.is_discrete for density in value.densities)
    )
    is_certain = densities or term.enclosing_variates or depends_on_row or is_probability
    if not is_certain and value.parameters & state.row_parameters:
        shares_statement = any(other.site is term.site for other in state.outcome_terms)
        if read_rows or shares_statement or has_arithmetic_term(state.outcome_terms):
            raise outcomes.create_refusal(term, _LATENT_CAUSE)
        if is_smoothing_penalty(term):
            state.mark_role(term, Role.PRIOR)
        else:
            state.mark_ambiguous(term, _LATENT_CAUSE)
        return
    if current_rows and any(ref.axis >= 0 for ref in read_rows):
        rows = (
            rows + read_rows
        )  # They cannot agree with the current row, so `mark_rows` refuses a joint term.
    if term.form is Form.DENSITY and not term.is_negative and not term.context.reads:
        # Censored times that are as many as the events may still be other units.
        outcomes.names |= {ref.name for ref in value.variates}
    state.mark_rows(term, rows)
    term.outcomes = outcomes.get_table_outcomes(outcomes.get_table(rows[0].name))


def _find_current_row(state: Classification, term: Term) -> list[RowRef]:
    """Return the row that the term's statement, loop or function is processing, if there is one."""
    site = term.site
    single_rows = [
        (other.site, other.rows) for other in state.outcome_terms if other.rows and other.rows.axis == ONE_ROW
    ]
    rows = [ref for other, ref in single_rows if other is site and (site.loops or site.frame.caller)]
    rows = rows or [
        ref
        for other, ref in single_rows
        if (ref.varies_with(site.loop_nodes) or (site.frame.caller and other.frame is site.frame))
        and is_valid_at(ref, term)
    ]
    if len({(state.outcomes.get_table(ref.name), ref.path) for ref in rows}) > 1:
        raise state.outcomes.create_joint_term_error(
            term, "cannot tell which row of the outcome this belongs to."
        )
    return rows[:1]


def _find_normalized_rows(term: Term, densities: Sequence[Term]) -> list[RowRef]:
    """`- normal_lccdf(0 | mu, sigma)` has a term for each element of `mu`, as the matching density has."""
    if term.form is not Form.DENSITY or term.value.variates or not term.is_negative:
        return []
    if all(argument.node.type.is_scalar for argument in term.arguments[1:]):
        return []
    return [
        other.rows
        for other in densities
        if other.rows and other.rows.axis == 0 and is_valid_at(other.rows, term)
    ]


def classify_censored_rows(state: Classification, term: Term) -> None:
    """Censored observations that are stored apart from the outcome are further rows."""
    if term.is_negative or not _is_censoring_term(state, term):
        return
    aligned_refs = [ref for ref in term.row_reads if ref.is_aligned]
    refs = list(term.value.variates) or [ref for ref in aligned_refs if ref.role != "index"] or aligned_refs
    if not refs and not term.value.counted_rows:
        refs = state.find_counted_rows(term)  # A loop in which each censored unit has its own parameters.
    if not refs:
        return
    has_row_data = term.value.variates or term.product.has_row_factor or term.product.repetitions
    if not has_row_data and state.sizes.find_parameters_sized_by(state.sizes.keys[refs[0].name]):
        return  # One term for each element of a parameter is more likely a soft constraint.
    for ref in refs:
        state.outcomes.add_outcome(ref.name)
    state.mark_rows(term, refs)


def _is_censoring_term(state: Classification, term: Term) -> bool:
    if cdf_families := {density.family for density in term.densities if density.is_cdf}:
        return cdf_families <= state.outcome_families
    if term.densities:
        # The ones trick, `1 ~ bernoulli(survival[n])`, or the zeros trick, `0 ~ poisson(rate * time[n])`.
        return bool(term.row_reads) and all(
            item.is_discrete and item.variate == "literal" for item in term.densities
        )
    return term.product.is_log_cdf
