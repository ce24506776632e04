"""Lay out the weights of a classified likelihood: each table's samples and counts, then the scalar counts."""

from collections.abc import Sequence
from dataclasses import replace

from bbstan.analysis.observations.count_rules import SCALAR_COUNT_ROW, share_table_weights
from bbstan.analysis.observations.count_units import choose_counts
from bbstan.analysis.observations.outcomes import Outcomes
from bbstan.analysis.observations.row_counts import CountReader
from bbstan.analysis.observations.samples import split_into_samples
from bbstan.analysis.observations.series import Shape
from bbstan.analysis.terms.term import Term, WeightGroup
from bbstan.frontend import ast

_ELEMENT_NOTE = (
    'The rows are few, so each element is an independent observation (unit="row" weights whole rows, and '
    "paired=True whole columns)."
)


def create_weight_groups(
    outcomes: Outcomes, terms: Sequence[Term], element_shapes: dict[str, Shape]
) -> list[WeightGroup]:
    """Return all groups in order, and set `Term.groups`. `element_shapes` has the tables weighted by element."""
    samples: list[list[WeightGroup]] = []
    for table in outcomes.ordered_tables:
        if table_terms := outcomes.select_table_terms(table, terms):
            samples += _create_samples(outcomes, table, table_terms, element_shapes.get(table))
    groups = [group for sample in samples for group in sample]
    count_terms = [term for term in terms if term.rows == SCALAR_COUNT_ROW]
    for term in count_terms:
        if len(term.groups) == 2:
            share_table_weights(outcomes, term, groups)

    # Censored units are a random share of one sample, so their weights must not have a fixed total.
    uncensored = {
        group
        for term in terms
        if any(ref.role != "cdf" for ref in term.value.variates)
        for group in term.groups
    }
    if (
        outcomes.spec.paired is False
        and not count_terms
        and all(sample[0] in uncensored for sample in samples)
    ):
        for index, sample in enumerate(samples):
            for group in sample:
                group.sample_index = index
    return list(dict.fromkeys([*groups, *(group for term in count_terms for group in term.groups)]))


def _create_samples(
    outcomes: Outcomes, table: str, terms: list[Term], shape: Shape | None
) -> list[list[WeightGroup]]:
    groups = _create_table_groups(outcomes, table, terms, shape)
    # Trials and elements are independent, so it does not matter whether their rows are paired.
    if shape or len(groups) > 1:
        return [groups]
    samples = split_into_samples(outcomes, table, terms)
    return (
        [groups]
        if len(samples) == 1
        else [_create_table_groups(outcomes, table, sample, None) for sample in samples]
    )


def _create_table_groups(
    outcomes: Outcomes, table: str, terms: Sequence[Term], shape: Shape | None
) -> list[WeightGroup]:
    """Return one group for the rows or elements, or else one for each column of counts."""
    keys = tuple(dict.fromkeys([table, *(key for key, other in outcomes.tables.items() if other == table)]))
    variables = frozenset(name for term in terms for name in outcomes.find_row_variables(term))
    row_group = WeightGroup(outcomes.sizes.get_expression(table), keys, variables)
    if shape:
        row_group = replace(
            row_group, size=ast.IntLiteral(shape[0] * shape[1]), shape=shape, note=_ELEMENT_NOTE
        )
    elif variables & outcomes.sizes.by_column:
        row_group.note = "Each column is an observation."
    counts, note = choose_counts(CountReader(outcomes, table, terms, shape))
    if not counts:
        for term in terms:
            term.groups = (row_group,)
        return [row_group]

    groups: dict[object, WeightGroup] = {}
    for key, column in {column.key: column for term in terms for column in counts[term]}.items():
        first = next(iter(groups.values()), None)
        groups[key] = replace(
            row_group,
            counts=column.values.ravel(),
            count_variables=column.names,
            same_rows_as=first,
            note=note,
        )
    for term in terms:
        term.groups = tuple(groups[column.key] for column in counts[term])
        if len(term.groups) == 2 and term.groups[0].count_variables == term.groups[1].count_variables:
            # All rows have one number of trials, as in `binomial(50, p)`, so no variable could hold a row's new total.
            term.groups[0].has_fixed_row_totals = term.groups[1].has_fixed_row_totals = True
    return list(groups.values())
