"""Classification rules for the terms that keep weight 1. Their checks keep observations from passing as priors."""

import math
from collections.abc import Sequence

from bbstan.analysis.dataflow.frames import BoundExpr
from bbstan.analysis.dataflow.values import ONE_ROW
from bbstan.analysis.observations.state import Classification, find_matching_densities, has_arithmetic_term
from bbstan.analysis.refusals import DEFAULT_ADVICE, PRIOR_ADVICE, format_names
from bbstan.analysis.terms.normal_form import to_linear_form
from bbstan.analysis.terms.term import Form, Role, Term
from bbstan.frontend import ast
from bbstan.frontend.constant_evaluation import evaluate_constant

AMBIGUOUS_PRIOR_CAUSE = "cannot tell whether this is a prior or stands for observations."
_TOTAL_ADVICE = (
    "A total, such as a time at risk, hides its observations: give them as rows, and name them with `outcome=` "
    "(`--outcome`)."
)
_LITERAL_ADVICE = (
    "If it stands for observations, give them as rows of data. To leave it unweighted, name the observed data with "
    "`outcome=` (`--outcome`)."
)
_EVENT_FAMILIES = (
    "exponential",
    "poisson",
    "weibull",
    "gamma",
    "neg_binomial",
    "rayleigh",
    "pareto",
    "frechet",
)
"""With these, a total time at risk multiplied by a rate is the likelihood of the units that had no event."""


def classify_other_density_body(state: Classification, term: Term) -> None:
    """A term inside the program's own density of data that are not an outcome is assumed to be prior."""
    if term.enclosing_variates and not state.is_in_outcome_density(term):
        state.mark_role(term, Role.ASSUMED_PRIOR)


def classify_other_data_density(state: Classification, term: Term) -> None:
    """A density of data that are not an outcome is ambiguous."""
    if names := {ref.name for ref in term.value.variates if ref.role != "cdf"}:
        state.mark_ambiguous(
            term, f"cannot tell whether this term in {format_names(names)} is likelihood or prior."
        )


def classify_parameter_density(state: Classification, term: Term) -> None:
    """A density of a parameter is a prior, unless it reads rows as a likelihood would."""
    if not term.value.has_prior:
        return
    if _is_censored_imputation(state, term):
        cause = "these parameters seem to stand for censored observations, which would get no weights."
        state.mark_ambiguous(term, cause + " Integrate them out with the `_lccdf` or `_lcdf` function.")
    elif name := _find_possible_outcome(state, term):
        state.mark_ambiguous(term, f"cannot tell whether this is a prior or the likelihood of `{name}`.")
    else:
        state.mark_role(term, Role.PRIOR)


def _find_possible_outcome(state: Classification, term: Term) -> str | None:
    """Return data of which a parameter's density may be the likelihood, as `y` in `mu ~ normal(y, s)`."""
    outcomes, sizes = state.outcomes, state.sizes
    for ref in sorted(term.row_reads, key=lambda ref: ref.name):
        if ref.axis == ONE_ROW and not ref.varies_with(term.site.loop_nodes):
            continue
        has_row_parameter = term.value.parameters & sizes.find_parameters_sized_by(sizes.keys[ref.name])
        is_reversed = ref.role == "data" and ref.is_aligned and _has_constant_scalar_variate(term)
        is_passed_to_function = term.call in term.site.frame.callees and outcomes.get_table(ref.name)
        if ref.name in outcomes.names or ((is_reversed or is_passed_to_function) and not has_row_parameter):
            return ref.name
    return None


def _has_constant_scalar_variate(term: Term) -> bool:
    if term.form is not Form.DENSITY:
        return False
    variate = term.arguments[0].node
    return variate.type.is_scalar and not any(symbol.loop for symbol in variate.symbols)


def _is_censored_imputation(state: Classification, term: Term) -> bool:
    """Return True if a parameter that is bounded by data has the distribution of the outcome."""
    if term.form is not Form.DENSITY:
        return False
    variates = term.arguments[0].value.parameters
    hyperparameters = term.value.parameters - variates
    is_bounded_by_data = any(
        bound.variable_names & state.sizes.symbols.keys()
        for declaration in state.outcomes.flow.program.get_declarations("parameters")
        if declaration.name in variates
        for bound in declaration.type_spec.constraints.values()
    )
    return is_bounded_by_data and any(
        hyperparameters
        and hyperparameters <= other.value.parameters
        and not variates & other.value.parameters
        for other in state.outcome_terms
        if term.value.families & other.value.families
    )


def classify_prior_normalizer(state: Classification, term: Term) -> None:
    """A cdf that matches a prior's density is the normalising constant of its truncation."""
    priors = [
        other for other in state.terms if not other.rows and (other.value.variates or other.value.has_prior)
    ]
    densities = find_matching_densities(term, priors)
    if not any(other.site is term.site for other in densities):
        if densities and find_matching_densities(term, state.outcome_terms):
            raise state.outcomes.create_refusal(
                term, "cannot tell whether this belongs to the likelihood or to a prior."
            )
        if not (densities and (term.is_negative or term.value.variates)):
            return
    state.mark_role(term, Role.PRIOR)


def is_smoothing_penalty(term: Term) -> bool:
    """Return True for squares of parameters that data only index, as in a spatial prior."""
    has_square = any(
        isinstance(node, ast.Call) and node.function in ("dot_self", "square") for node in term.node.walk()
    )
    return has_square and not term.value.densities and all(ref.role == "index" for ref in term.reads)


def classify_arithmetic(state: Classification, term: Term) -> None:
    """Any other term is a prior, unless there is evidence that it stands for observations."""
    outcomes, sizes = state.outcomes, state.sizes
    likelihood = state.outcome_terms or [other for other in state.terms if other.rows]
    scalars = term.value.scalars | term.context.scalars
    counts = {name for name in scalars if name in sizes.keys}
    counts |= {name for name in term.value.extents | term.context.extents if outcomes.get_table(name)}
    reals, containers = scalars - sizes.keys.keys(), {ref.name for ref in term.reads}
    is_in_row_loop = any(term.site.shares_loop_with(other.site) for other in likelihood)
    is_arithmetic_likelihood = has_arithmetic_term(likelihood)

    densities = find_matching_densities(term, likelihood)
    if densities and (counts or not any(other.site is term.site for other in densities)):
        raise outcomes.create_joint_term_error(
            term, "this belongs to the likelihood, but to no one row of the outcome."
        )
    if any(map(outcomes.get_table, containers | counts)) and (
        is_arithmetic_likelihood or containers & outcomes.names
    ):
        raise outcomes.create_joint_term_error(
            term, "this depends on all the rows together, and cannot be split among them."
        )
    if is_arithmetic_likelihood and is_in_row_loop:
        raise outcomes.create_joint_term_error(term, "cannot tell which row of the outcome this belongs to.")
    if is_smoothing_penalty(term) and not any(map(outcomes.get_table, containers)):
        state.mark_role(term, Role.ASSUMED_PRIOR)
        return

    counts = {name for name in counts if not sizes.find_parameters_sized_by(sizes.keys[name])}
    _refuse_likelihood_form(state, term, likelihood, counts, reals)
    has_observed_variate = any(
        item.is_discrete or item.variate == "scalar" for item in term.densities if not item.is_cdf
    )
    if (
        has_observed_variate
        or containers
        or counts
        or is_in_row_loop
        or term.value.parameters & state.row_parameters
    ):
        state.mark_ambiguous(term, AMBIGUOUS_PRIOR_CAUSE)
    elif not outcomes.user_named and _may_have_literal_count(term, likelihood):
        cause = "cannot tell whether the number in this term is part of a prior or stands for observations."
        raise outcomes.create_refusal(term, cause, f"{_LITERAL_ADVICE} {PRIOR_ADVICE}")
    else:
        state.mark_role(term, Role.PRIOR if term.densities and not reals else Role.ASSUMED_PRIOR)


def _has_events(likelihood: Sequence[Term]) -> bool:
    families = {family for term in likelihood for family in term.value.families}
    return has_arithmetic_term(likelihood) or any(family.startswith(_EVENT_FAMILIES) for family in families)


def _may_have_literal_count(term: Term, likelihood: Sequence[Term]) -> bool:
    """Return True if a literal may be a time at risk, as in `-190 * rate`, or a count, as in `30 * log1m(p)`."""
    product = term.product
    if term.is_penalty or not any(term.parameters & other.parameters for other in likelihood):
        return False
    literals = [evaluate_constant(factor.node, {}) for factor in product.data_factors]
    if not literals or not all(isinstance(literal, int | float) for literal in literals):
        return False
    coefficient = product.sign * math.prod(literals)
    if not product.is_log_probability:
        return coefficient < -1 and _has_events(likelihood)
    is_discrete = any(density.is_discrete for other in likelihood for density in other.densities)
    return (
        coefficient > 1
        and coefficient % 1 == 0
        and (is_discrete or _has_events(likelihood) or bool(term.densities))
    )


def _refuse_likelihood_form(
    state: Classification, term: Term, likelihood: Sequence[Term], counts: set[str], reals: frozenset[str]
) -> None:
    """Refuse a term that has the form of a likelihood, even if the user has named other data as the outcome."""
    outcomes = state.outcomes
    densities = [density for density in term.densities if not density.is_cdf]
    if any(density.is_discrete and (density.variate == "scalar" or reals) for density in densities):
        advice = f"If it stands for observations, give a row for each. {DEFAULT_ADVICE}"
        raise outcomes.create_refusal(term, AMBIGUOUS_PRIOR_CAUSE, advice)
    if densities or not any(term.parameters & other.parameters for other in likelihood):
        return
    if _has_shifted_shape(state, term):
        return

    containers = {ref.name for ref in term.row_reads if ref.role != "index"}
    if term.is_penalty:
        containers = {name for name in containers if not _has_parameter_size(state, name, term)}
    if containers:
        names = ", ".join(f'"{name}"' for name in outcomes.sort_names(containers | outcomes.names))
        advice = f"If {format_names(containers)} holds observations, give `outcome=[{names}]` (`--outcome`)."
        raise outcomes.create_refusal(term, AMBIGUOUS_PRIOR_CAUSE, f"{advice} {PRIOR_ADVICE}")

    totals = reals | {
        ref.name for ref in term.reads if ref.role != "index" and not outcomes.get_table(ref.name)
    }
    is_tail = reals and term.product.has_cdf
    is_exposure = totals and _has_events(likelihood) and not term.is_penalty
    if is_tail or is_exposure or (counts and outcomes.spec.unit != "row"):
        names = format_names(totals | counts)
        cause = f"cannot tell whether this term in {names} is a prior or stands for observations."
        raise outcomes.create_refusal(term, cause, f"{_TOTAL_ADVICE} {PRIOR_ADVICE}")


def _has_parameter_size(state: Classification, name: str, term: Term) -> bool:
    """Return True if a container shares a size with one of the term's parameters, as a prior's mean does."""
    sizes = state.sizes
    return any(
        sizes.find_parameters_sized_by(sizes.get_key(size)) & term.parameters
        for size in sizes.symbols[name].shape
    )


def _has_shifted_shape(state: Classification, term: Term) -> bool:
    """Return True if the statement has the `shape - 1` or `shape + 1` of a gamma, beta or Dirichlet log density.

    The sum may be written in any order, or distributed, as in `shape * log(x) - log(x)`.
    """

    def is_shape(expression: BoundExpr) -> bool:
        value = expression.value
        is_real_data = (
            expression.node.type.base != "int" and not value.parameters and (value.scalars or value.reads)
        )
        return bool(is_real_data) and all(_has_parameter_size(state, ref.name, term) for ref in value.reads)

    site = term.site
    for node in site.expression.walk():
        if isinstance(node, ast.Binary) and node.operator in ("+", "-"):
            constant, operands = to_linear_form(node)
            if abs(constant) == 1 and is_shape(BoundExpr(node, site.frame)) and operands:
                return True
    products = [
        other.product for other in state.terms if other.site is site and other.product.is_log_probability
    ]
    unit_keys = {product.key for product in products if not product.data_factors}
    return any(product.key in unit_keys and any(map(is_shape, product.data_factors)) for product in products)
