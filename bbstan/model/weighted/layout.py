"""From the weight groups of an analysis to what each weight stands for, and where it sits in the data."""

from collections.abc import Sequence

import numpy as np

from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Form, Sum, WeightGroup
from bbstan.model.weighted.design import Units
from bbstan.numerics.arrays import Ints
from bbstan.transforms.outputs.layout import CountVariable, RowGroup, WeightLayout


def create_units(analysis: ProgramAnalysis) -> Units:
    indices = analysis.weight_indices
    counts, samples, next_row = [], [], 0
    rows: dict[WeightGroup, Ints] = {}
    for group, group_indices in indices.items():
        counts.append(np.ones_like(group_indices) if group.counts is None else group.counts)
        if group.same_rows_as:
            rows[group] = rows[group.same_rows_as]
        else:
            row_count, row_length = group.shape or (len(group_indices), 1)
            rows[group] = next_row + np.repeat(np.arange(row_count), row_length)
            next_row += row_count
        if group.has_fixed_row_totals:
            # Each row gets a sample index above those of the ordinary samples.
            samples.append(len(indices) + indices[group.same_rows_as or group])
        else:
            samples.append(np.full_like(group_indices, group.sample_index))
    sample_indices = np.unique(np.concatenate(samples), return_inverse=True)[1]
    return Units(np.concatenate(counts), sample_indices, np.concatenate(list(rows.values())))


def create_weight_layout(analysis: ProgramAnalysis) -> WeightLayout:
    """Return what the weighting of generated quantities needs to know about the weights."""
    sizes, indices = analysis.flow.sizes, analysis.weight_indices
    row_groups = tuple(
        RowGroup(_find_row_sizes(analysis, group), indices[group], group.variables)
        for group in analysis.groups
        if group.counts is None and group.keys and not group.shape
    )
    row_groups += tuple(RowGroup((key,), units) for key, units in analysis.unit_maps.row_units.items())
    row_keys = {key for group in row_groups for key in group.sizes}
    elements, tallies = {}, {}
    untraced_names = set(analysis.unit_maps.unmapped_names)
    for group in analysis.groups:
        count_names = {name for name in group.count_variables if sizes.keys.get(name) not in row_keys}
        for name in count_names:
            if tally := _find_tally(analysis, name):
                tallies[name] = tally
            else:
                untraced_names |= count_names
        if group.shape and group.counts is None:
            names = [name for name in sizes.by_column if sizes.keys[name] in group.keys]
            elements.update(dict.fromkeys(names, indices[group].reshape(group.shape)))
    tallies = {name: tally for name, tally in tallies.items() if name not in untraced_names}
    untraced_names |= {
        name for name in _find_outcome_sources(analysis) if sizes.keys[name] not in row_keys
    } - tallies.keys()
    accumulators = _find_accumulators(analysis.sums)
    return WeightLayout(
        row_groups, tallies, elements, frozenset(untraced_names), accumulators, _find_multipliers(analysis)
    )


def _find_row_sizes(analysis: ProgramAnalysis, group: WeightGroup) -> tuple[str, ...]:
    """Return a group's size keys, and those of covariates that are declared with another size of the same value."""
    sizes, row_count = analysis.flow.sizes, len(analysis.weight_indices[group])
    covariate_keys = {
        sizes.keys[ref.name]
        for term in analysis.terms
        if term.rows and group in term.groups
        for ref in term.reads
        if (ref.axis, ref.path) == (term.rows.axis, term.rows.path)
    }
    covariate_keys -= {key for other in analysis.groups for key in other.keys}
    return (*group.keys, *sorted(key for key in covariate_keys if sizes.try_evaluate_key(key) == row_count))


def _find_outcome_sources(analysis: ProgramAnalysis) -> set[str]:
    """Return the containers from which transformed data compute an outcome that has rows of its own."""
    flow, names = analysis.flow, set(analysis.outcomes)
    for symbol, sites in reversed(flow.main.assignments.items()):
        if symbol.name in names and symbol.scope == "transformed data":
            for site in sites.values():
                values = [site.control, *(site.frame.values.get(node) for node in site.statement.walk())]
                names |= {ref.name for value in values if value for ref in value.reads}
    return {name for name in names - set(analysis.outcomes) if flow.sizes.symbols[name].type.rank}


def _find_accumulators(sums: Sequence[Sum]) -> frozenset[str]:
    """Return the variables of the main program that sum terms of the likelihood."""
    terms = [term for statement_sum in sums for term in statement_sum.terms if term.form is Form.ACCUMULATOR]
    names = [term.node.variable_names for term in terms if any(leaf.rows for leaf in term.iter_leaves())]
    return frozenset().union(*names, *(_find_accumulators(term.parts) for term in terms))


def _find_multipliers(analysis: ProgramAnalysis) -> frozenset[str]:
    """Return the data that multiply every term of the likelihood, and those that give a term its counts."""
    names_by_term = {
        term: {
            name
            for factor in [*term.product.data_factors, *term.binomial_arguments]
            for name in factor.node.variable_names
        }
        for term in analysis.terms
        if term.rows
    }
    count_names = [
        names
        for term, names in names_by_term.items()
        if any(group.counts is not None for group in term.groups)
    ]
    return frozenset(set.intersection(*names_by_term.values()).union(*count_names))


def _find_tally(analysis: ProgramAnalysis, name: str) -> CountVariable | None:
    """Express a data variable as one group's counts, or as the sum of two groups', such as successes and failures."""
    sizes = analysis.flow.sizes
    values = np.ravel(sizes.data.get(name, np.nan))
    tallies: dict[frozenset[WeightGroup], CountVariable] = {}
    for group in (group for group in analysis.groups if name in group.count_variables):
        # `n - k` omits what `k` counts, and `N - N_seen` the rows that `N_seen` counts.
        other_names = group.count_variables - {name}
        other_names |= {sizes.keys.get(other, other) for other in other_names}
        partners = [
            other
            for other in analysis.groups
            if other_names.intersection(other.count_variables or other.keys)
        ]
        for groups in [*([group, partner] for partner in partners if partner is not group), [group]]:
            tally = _create_tally(analysis, groups, len(values))
            if tally and np.array_equal(np.bincount(tally.elements, tally.amounts, len(values)), values):
                tallies[frozenset(groups)] = tally
                break
    # The successes of one binomial may be the trials of another, and then have two different weighted values.
    is_ambiguous = len(tallies) > 1 and not all(
        group.has_fixed_row_totals for groups in tallies for group in groups
    )
    return None if is_ambiguous else next(iter(tallies.values()), None)


def _create_tally(
    analysis: ProgramAnalysis, groups: Sequence[WeightGroup], element_count: int
) -> CountVariable | None:
    """Sum the counts of these groups into a variable of `element_count` elements. None if the sizes do not allow it."""
    parts = []
    for group in groups:
        indices = analysis.weight_indices[group]
        if element_count != 1 and (element_count != len(indices) or group.counts is None):
            return None
        elements = np.arange(len(indices)) if element_count > 1 else np.zeros_like(indices)
        parts.append(
            (elements, indices, np.ones(len(indices)) if group.counts is None else group.counts.astype(float))
        )
    return CountVariable(*map(np.concatenate, zip(*parts, strict=True)))
