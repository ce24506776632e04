"""Read the counts in a table's terms: binomial trials, multinomial cells and whole-number multipliers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bbstan.analysis.dataflow.frames import BoundExpr
from bbstan.analysis.dataflow.provenance import evaluate_for_all_rows
from bbstan.analysis.dataflow.values import ONE_ROW
from bbstan.analysis.observations.outcomes import Outcomes
from bbstan.analysis.terms.normal_form import to_linear_form
from bbstan.analysis.terms.term import Term

_INTEGER_TOLERANCE = 1e-6
"""The absolute rounding error allowed in a count that is computed as a share times a total."""


def to_counts(values: np.ndarray | float | None) -> np.ndarray | None:
    """Return the values as integers, or None unless they are all whole and non-negative."""
    if values is None or not np.isfinite(values).all():
        return None
    rounded = np.rint(values)
    if (
        (rounded < 0).any()
        or (rounded > 2**53).any()
        or not np.allclose(values, rounded, rtol=0, atol=_INTEGER_TOLERANCE)
    ):
        return None
    return np.asarray(rounded, dtype=np.int64)


class Column(NamedTuple):
    """A number for each row, and the data variables that it is computed from."""

    names: frozenset[str]
    values: np.ndarray

    @property
    def key(self) -> tuple[frozenset[str], bytes]:
        return self.names, self.values.tobytes()

    def to_counts(self) -> "Column | None":
        counts = to_counts(self.values)
        return None if counts is None else Column(self.names, counts)


CountColumns = dict[Term, tuple[Column, ...]]
"""For each term, the number of observations in each row: one column, or a binomial's successes and failures."""


def _multiply_columns(columns: Sequence[Column]) -> Column:
    return Column(
        frozenset().union(*(column.names for column in columns)),
        np.prod([column.values for column in columns], axis=0),
    )


def has_multinomial_cells(term: Term) -> bool:
    """Return True if a term's rows are the categories of a multinomial."""
    return term.is_multinomial and term.rows is not None and term.rows.axis != ONE_ROW


class CountReader:
    """Reads the counts of the terms of one table. `element_shape` is given if each element has a weight."""

    def __init__(
        self,
        outcomes: Outcomes,
        table: str,
        terms: Sequence[Term],
        element_shape: tuple[int, int] | None = None,
    ) -> None:
        self.outcomes, self.table, self.terms, self.element_shape = outcomes, table, terms, element_shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self.element_shape or (self.outcomes.sizes.evaluate_key(self.table),)

    def read_trials(self) -> CountColumns:
        """Return each binomial's successes and failures, and each multinomial's cells, if all terms are such."""
        counts: CountColumns = {}
        for term in self.terms:
            arguments = term.arguments[:1] if has_multinomial_cells(term) else term.binomial_arguments
            columns = [column for argument in arguments if (column := self._read_column(term, argument))]
            if len(columns) == 2:
                successes, trials = columns
                columns[1] = Column(successes.names | trials.names, trials.values - successes.values)
            counts[term] = tuple(filter(None, map(Column.to_counts, columns)))
            if not arguments or len(counts[term]) < len(arguments):
                return {}
        return counts

    def read_common_multiplier(self) -> CountColumns:
        """Return whole numbers that multiply every term, as `w[n]` does in `w[n] * (y[n] * eta[n] - exp(eta[n]))`."""
        outcomes, terms = self.outcomes, self.terms
        if not all(term.product.has_row_factor or term.product.repetitions for term in terms):
            return {}
        # brms gives each response its own copy of a column, so beside densities only the values are compared.
        ignores_names = all(term.value.variates for term in terms)
        by_term = [
            {column.key[ignores_names:]: column for column in self._read_multipliers(term)} for term in terms
        ]
        shared = [
            Column(frozenset().union(*(columns[key].names for columns in by_term)), column.values)
            for key, column in by_term[0].items()
            if all(key in columns for columns in by_term)
        ]
        counts = list(filter(None, map(Column.to_counts, shared))) or self._scale_shares(shared)
        if not counts:
            return {}
        multiplier = _multiply_columns(counts)
        # In `-rate * sum(t_censored)` the times are the observations, and multiply no likelihood.
        is_whole_likelihood = len(terms) > 1 or len(set(outcomes.tables.values())) == 1
        multiplies_likelihood = any(
            term.product.is_log_probability
            or (is_whole_likelihood and not outcomes.find_row_variables(term) <= multiplier.names)
            for term in terms
        )
        return dict.fromkeys(terms, (multiplier,)) if multiplies_likelihood else {}

    def read_separate_multipliers(self) -> CountColumns:
        """Return a multiplier for each log probability, as in `y[n] * log(p[n]) + (trials[n] - y[n]) * log1m(p[n])`."""
        if not all(term.product.is_log_probability and term.product.has_row_factor for term in self.terms):
            return {}
        totals: dict[object, Column] = {}
        for term in self.terms:
            if not (columns := self._read_multipliers(term)):
                return {}
            names, values = _multiply_columns(columns)
            previous = totals.get((term.site, term.product.key), Column(names, np.zeros(())))
            totals[term.site, term.product.key] = Column(
                previous.names | names, previous.values + term.product.sign * values
            )
        counts = {key: column for key, total in totals.items() if (column := total.to_counts())}
        return (
            {term: (counts[term.site, term.product.key],) for term in self.terms}
            if len(counts) == len(totals)
            else {}
        )

    def _read_column(self, term: Term, expression: BoundExpr) -> Column | None:
        """Return an expression's value in each of the term's rows, or None if it does not align with them."""
        assert term.rows
        outcomes, table = self.outcomes, self.outcomes.get_table(term.rows.name)
        refs = [ref for ref in term.reads | term.value.variates if ref.is_aligned]
        aligned_names = {ref.name for ref in refs if outcomes.get_table(ref.name) == table}
        aligned_names -= {ref.name for ref in refs if ref.path != term.rows.path}
        names = frozenset(ref.name for ref in expression.rows)
        values = evaluate_for_all_rows(outcomes.flow, expression) if names <= aligned_names else None
        if values is None or values.shape not in ((), self.shape, self.shape[1:]):
            return None
        return Column(names, np.broadcast_to(values, self.shape))

    def _read_multipliers(self, term: Term) -> list[Column]:
        """Return the columns that multiply a term, or that say how often a loop repeats it."""
        repetition_counts = [
            high for low, high in term.product.repetitions if to_linear_form(low.node) == (1, ())
        ]
        factors = [factor for factor in [*term.product.data_factors, *repetition_counts] if factor.rows]
        return [column for factor in factors if (column := self._read_column(term, factor))]

    def _scale_shares(self, shared: list[Column]) -> list[Column]:
        """Return the frequencies in `total * share[k] * ...`, if those products are whole."""
        totals = set()
        for term in self.terms:
            values = [
                evaluate_for_all_rows(self.outcomes.flow, item)
                for item in term.product.data_factors
                if not item.rows
            ]
            totals.add(math.prod(float(value) for value in values if value is not None and not value.ndim))
        if len(shared) != 1 or len(totals) != 1:
            return []
        return list(filter(None, [Column(shared[0].names, totals.pop() * shared[0].values).to_counts()]))
