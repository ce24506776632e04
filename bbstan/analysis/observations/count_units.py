"""Decide whether the observations are the rows that hold counts, or the trials and cases that they count.

A count is never expanded into rows. Its weight is the mean of its observations' weights.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bbstan.analysis.observations.outcomes import ObservationSpec, Outcomes
from bbstan.analysis.observations.row_counts import CountColumns, CountReader, has_multinomial_cells
from bbstan.analysis.refusals import JOINT_TERM_ADVICE, UNIT_ADVICE, format_names
from bbstan.analysis.terms.term import Form, Term
from bbstan.errors import WeightingError

# Weighting n rows understates the spread of p parameters by a factor of about sqrt(1 - p / n).
_MIN_SURPLUS_ROWS = 10
_MIN_ROWS_PER_PARAMETER = 3


def has_too_few_rows(outcomes: Outcomes, row_count: int, terms: Sequence[Term]) -> bool:
    parameter_count = count_unpooled_parameters(outcomes, terms)
    return row_count < max(parameter_count + _MIN_SURPLUS_ROWS, _MIN_ROWS_PER_PARAMETER * parameter_count)


def count_unpooled_parameters(outcomes: Outcomes, terms: Sequence[Term]) -> int:
    """Count the parameters of these terms, apart from the effects that have a hierarchical prior."""
    names = frozenset().union(*(term.parameters for term in terms))
    for prior in outcomes.terms:
        if prior.form is Form.DENSITY and prior.value.has_prior:
            variates = prior.arguments[0].value.parameters
            if prior.parameters - variates:
                names -= variates
    return outcomes.sizes.count_parameters(names)


def create_frequency_error(outcomes: Outcomes, term: Term, names: Iterable[str]) -> WeightingError:
    cause = (
        f"cannot tell whether the whole numbers in {format_names(names)} are frequencies or survey weights."
    )
    return outcomes.create_ambiguity_error(term, cause, UNIT_ADVICE)


def choose_counts(reader: CountReader) -> tuple[CountColumns, str]:
    """Return each term's counts with a note for the user. Both are empty if the rows are the observations."""
    outcomes, terms, spec = reader.outcomes, reader.terms, reader.outcomes.spec
    if multinomial := next(filter(has_multinomial_cells, terms), None):
        counts = reader.read_trials()
        if not counts or spec.unit == "row":
            cause = "the data enter as one joint term: of this multinomial, only the trials can be weighted."
            raise outcomes.create_refusal(multinomial, cause, JOINT_TERM_ADVICE)
        return counts, "Each counted case is an observation."
    if spec.unit == "row":
        return {}, ""

    multipliers = reader.read_common_multiplier() or reader.read_separate_multipliers()
    columns = {
        column.key: column for term_columns in multipliers.values() for column in term_columns
    }.values()
    if all(column.values.max(initial=0) <= 1 for column in columns) and spec.unit != "count":
        multipliers = {}  # Zeros and ones are indicators.
    has_variates = any(term.value.variates or term.enclosing_variates for term in terms)
    if not multipliers or not (has_variates or len(columns) == 1):
        # Several multipliers of log probabilities are a hand-written binomial or multinomial.
        return _choose_trials(reader, multipliers)
    names = frozenset().union(*(column.names for column in columns))
    if spec.unit == "count" or _are_frequencies(outcomes, terms, names):
        return multipliers, f"Each case that {format_names(names)} counts is an observation."
    if spec.refuses_ambiguity:
        raise create_frequency_error(outcomes, terms[0], names)
    return {}, ""


def _choose_trials(reader: CountReader, multipliers: CountColumns) -> tuple[CountColumns, str]:
    """Many rows stay whole, which allows for overdispersion. Too few are split into their trials."""
    terms, spec = reader.terms, reader.outcomes.spec
    if spec.unit == "count":
        return multipliers or reader.read_trials(), describe_trials(0, spec)
    if (
        spec.paired
        or not spec.refuses_ambiguity
        or not (multipliers or all(term.binomial_arguments for term in terms))
    ):
        return {}, ""
    row_count = math.prod(reader.shape)
    if not has_too_few_rows(reader.outcomes, row_count, terms):
        return {}, ""
    counts = multipliers or reader.read_trials()
    trial_counts = [np.sum([column.values for column in columns], axis=0) for columns in counts.values()]
    if all(trials.max(initial=0) <= 1 for trials in trial_counts):
        return {}, ""
    return counts, describe_trials(row_count, spec)


def describe_trials(row_count: int, spec: ObservationSpec) -> str:
    """Return the note for rows that are split into their trials."""
    if spec.unit == "count":
        return "Each trial is an observation."
    note = f"So few rows ({row_count:,}) cannot show the spread, so each trial is an independent observation"
    return f'{note} (unit="row" weights the rows).'


def _are_frequencies(outcomes: Outcomes, terms: Sequence[Term], names: frozenset[str]) -> bool:
    """Return True if the program itself shows that the multipliers `names` count observations."""
    is_repeated_in_loop = not any(term.product.has_row_factor for term in terms)
    is_only_row_data = all(
        outcomes.find_row_variables(term) <= names and not term.value.variates for term in terms
    )
    is_censored = len(set(outcomes.tables.values())) > 1 and all(term.product.has_cdf for term in terms)
    return is_repeated_in_loop or is_only_row_data or is_censored


def find_histogram_counts(terms: Sequence[Term]) -> tuple[str, ...]:
    """Return the one integer array that multiplies every term with rows, if all those terms are logs of cdfs."""
    names = set()
    for product in (term.product for term in terms if term.parameters and term.row_reads):
        counts = [factor for factor in product.data_factors if factor.rows and factor.node.type.base == "int"]
        if len(counts) != 1 or not product.is_log_cdf:
            return ()
        names |= {ref.name for ref in counts[0].rows}
    return tuple(names) if len(names) == 1 else ()
