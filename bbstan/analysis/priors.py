"""Which terms of the log density are likelihood. Unlike weighting, this needs no rows."""

from collections.abc import Sequence

from bbstan.analysis.effects.hierarchy import is_parameter_density
from bbstan.analysis.observations.outcomes import ObservationSpec, Outcomes
from bbstan.analysis.program_analysis import ProgramAnalysis, ProgramAnalyzer
from bbstan.analysis.refusals import create_refusal
from bbstan.analysis.terms.term import Role, Term
from bbstan.errors import WeightingError

_UNDECIDED_ADVICE = (
    "Name the observed data with `outcome=` (`--outcome`), so that other terms count as prior. Or write the term as "
    "a density: of a parameter if it is a prior, and of the data if it is likelihood."
)


def find_likelihood_terms(
    analyzer: ProgramAnalyzer, outcome_names: Sequence[str] = ()
) -> tuple[ProgramAnalysis, set[Term]]:
    """Return the program's terms, and those of them that are likelihood.

    The roles are those of the weighting. Where that finds no rows, as in a Gaussian process, they follow from the
    data that each term reads.

    Raises
    ------
    WeightingError
        If a term may be prior or likelihood.
    """
    spec = ObservationSpec(tuple(outcome_names), unit="row", refuses_ambiguity=False)
    try:
        analysis = analyzer.find_observations(spec)
    except WeightingError:
        analysis = analyzer.split_terms(spec.outcomes)
        terms = [term for term in analysis.terms if term.parameters]
        outcomes = Outcomes(analysis.flow, terms, spec)
        if not outcomes.user_named <= outcomes.names:
            raise
    else:
        return analysis, {term for term in analysis.terms if term.role is Role.LIKELIHOOD}
    return analysis, _select_joint_likelihood(outcomes, terms)


def _select_joint_likelihood(outcomes: Outcomes, terms: Sequence[Term]) -> set[Term]:
    likelihood = [term for term in terms if _reads_outcome(outcomes, term)]
    priors = [
        term
        for term in terms
        if term not in likelihood and term.value.has_prior and not term.value.variates
        # Without a likelihood, `mu ~ normal(y, s)` may be one with its arguments exchanged.
        if likelihood or not term.row_reads
    ]
    selected = set(likelihood)
    for term in terms:
        if term in selected or term in priors or any(term.site is prior.site for prior in priors):
            continue
        if _accompanies_likelihood(outcomes, term, likelihood):
            selected.add(term)
        elif not (outcomes.user_named or _is_prior_arithmetic(term, likelihood)):
            cause = "cannot tell whether this term is prior or likelihood."
            raise create_refusal(outcomes.flow.program, term.site.statement, cause, _UNDECIDED_ADVICE)
    return selected


def _reads_outcome(outcomes: Outcomes, term: Term) -> bool:
    """Return True for a density of an outcome or of a scalar datum, and for arithmetic on an outcome."""
    refs = term.value.variates | term.enclosing_variates
    if not term.value.has_prior:
        refs |= frozenset(term.row_reads)
        if not outcomes.user_named and any(
            density.variate == "scalar" and not density.is_cdf for density in term.densities
        ):
            return True
    return any(ref.name in outcomes.names for ref in refs)


def _accompanies_likelihood(outcomes: Outcomes, term: Term, likelihood: Sequence[Term]) -> bool:
    """Return True for a normaliser such as `-N * log(sigma)`: it counts the rows, or is added with their terms."""
    if term.value.has_prior or term.value.variates:
        return False
    site, counts = term.site, term.value.scalars | term.context.scalars | term.context.extents
    return any(map(outcomes.get_table, counts)) or any(
        other.site is site
        or site.shares_loop_with(other.site)
        or (site.frame is other.site.frame and site.frame.caller is not None)
        for other in likelihood
    )


def _is_prior_arithmetic(term: Term, likelihood: Sequence[Term]) -> bool:
    """Return True for a penalty or a Jacobian, beside a likelihood whose densities include their normalisers."""
    has_only_densities = all(other.densities for other in likelihood)
    reads_scalars = bool(term.value.scalars | term.context.scalars)
    return is_parameter_density(term) and (term.is_penalty or (has_only_densities and not reads_scalars))
