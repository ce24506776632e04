"""The independent units of a traced likelihood: the connected components of its terms and the rows that they read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bbstan.analysis.dataflow.frames import DataFlow, Site
from bbstan.analysis.dataflow.values import DATA_SUMMARY, ONE_ROW, RowRef, Selection
from bbstan.analysis.observations import count_units, series
from bbstan.analysis.observations.classification import classify_remaining_priors, select_variable_terms
from bbstan.analysis.observations.outcomes import ObservationSpec, Outcomes
from bbstan.analysis.observations.row_counts import to_counts
from bbstan.analysis.observations.state import Classification
from bbstan.analysis.terms.splitting import TermSplitter
from bbstan.analysis.terms.term import Role, Sum, Term, WeightGroup, iter_leaves
from bbstan.analysis.tracing.domain import TracingDomain
from bbstan.analysis.tracing.expressions import UntraceableError
from bbstan.frontend import ast
from bbstan.frontend.ast import Symbol
from bbstan.frontend.rewriting import create_variable
from bbstan.frontend.types import INT, INT_ARRAY
from bbstan.numerics.arrays import Ints

NO_UNIT = -1


@dataclass
class UnitMaps:
    """How a traced program finds each term's unit, and how its tables' rows belong to the units."""

    data: dict[str, Ints] = field(default_factory=dict)
    """Further data for the weighted program: for each term, the 1-based unit of each of its instances."""
    counters: dict[Site, ast.Name] = field(default_factory=dict)
    """For each statement in a loop, the variable that counts its executions."""
    row_units: dict[str, Ints] = field(default_factory=dict)
    """For the key of each table that has a unit for every row, the 0-based unit of each."""
    unmapped_names: set[str] = field(default_factory=set)
    """The data that hold observations and whose rows are not in `row_units`."""


class _OutermostCallSplitter(TermSplitter):
    """Leaves a call inside a loop whole, so that each execution is one instance."""

    def split_call(self, term: Term, call: ast.Call) -> Term:
        return term if term.site.loops else super().split_call(term, call)


def trace_units(
    flow: DataFlow, spec: ObservationSpec, by_cell: Collection[str] = ()
) -> tuple[list[Sum], list[WeightGroup], UnitMaps]:
    """Classify the terms by tracing. Raise `UntraceableError` if that shows no independent units."""
    sums = _OutermostCallSplitter(flow).split_increments(flow.main)
    terms = select_variable_terms(list(iter_leaves(sums)))
    if not terms or any(loop.frame is not term.site.frame for term in terms for loop in term.site.loops):
        raise UntraceableError
    state = Classification(Outcomes(flow, terms, replace(spec, paired=None, refuses_ambiguity=False)), terms)
    state.outcomes.spec, state.rule_name = spec, "connected_component"
    domain = TracingDomain(flow, terms, by_cell)
    try:
        domain.run_program()
    except (IndexError, ValueError) as error:  # An index or a size that Stan rejects too.
        raise UntraceableError from error
    finder = _UnitFinder(state, domain)
    groups = finder.create_groups()
    maps = finder.assign_weights(groups)
    classify_remaining_priors(state)
    return sums, list(groups), maps


class _UnitFinder:
    def __init__(self, state: Classification, domain: TracingDomain) -> None:
        self.state, self.outcomes, self.domain, self.flow = state, state.outcomes, domain, domain.flow
        self.nodes = {
            term: np.array(trace.nodes, dtype=np.intp)
            for term, trace in domain.traces.items()
            if self._may_be_likelihood(term)
        }
        if not self.nodes or not domain.sources:
            raise UntraceableError
        self.instances = np.concatenate(list(self.nodes.values()))
        self.linking = {
            symbol: nodes for symbol, nodes in domain.sources.items() if self._is_linking(symbol, nodes)
        }
        if not self.linking:
            raise UntraceableError
        sources = np.concatenate(list(self.linking.values()))
        components = domain.graph.find_components(self.instances, sources)
        # Units are numbered in the order of the first rows that they read.
        labels = components[sources]
        labels = labels[np.sort(np.unique(labels, return_index=True)[1])]
        labels = labels[labels >= 0]
        self.unit_count = len(labels)
        renumbered = np.full(self.unit_count + 1, NO_UNIT)
        renumbered[labels] = np.arange(self.unit_count)
        self.node_units = renumbered[components]
        self.term_units = {
            term: self.node_units[nodes]
            for term, nodes in self.nodes.items()
            if (self.node_units[nodes] >= 0).any()
        }
        self._check_independence()
        self._add_companions()

    def _may_be_likelihood(self, term: Term) -> bool:
        variates = {ref.name for ref in term.value.variates if ref.role != "cdf"}
        if term.value.has_prior and variates:
            raise UntraceableError
        return not term.value.has_prior and (not variates or not variates.isdisjoint(self.outcomes.names))

    def _get_row_key(self, symbol: Symbol) -> str:
        return self.flow.sizes.get_key(symbol.shape[0])

    def _is_linking(self, symbol: Symbol, sources: Ints) -> bool:
        """Return True if terms that read one row of this variable belong to one unit.

        That holds for all data except a lookup table: one that is no outcome's table, and has a row that several
        instances of one term read. Without densities to identify the outcome, nothing is taken for a lookup table.
        """
        outcomes, origins = (
            self.outcomes,
            {ref.name for ref in self.flow.constants[symbol].reads if ref.axis != DATA_SUMMARY},
        )
        is_in_outcome_table = self._get_row_key(symbol) in outcomes.tables or origins & outcomes.names
        if is_in_outcome_table or not outcomes.variate_names & outcomes.names:
            return True
        components = self.domain.graph.find_components(self.instances, sources)
        labels = [components[nodes][components[nodes] >= 0] for nodes in self.nodes.values()]
        return all(len(np.unique(term_labels)) == len(term_labels) for term_labels in labels)

    def _check_independence(self) -> None:
        """Require several units, and no pairing of rows that the trace cannot see."""
        is_read = [self.node_units[nodes] >= 0 for nodes in self.linking.values()]
        read_symbols = [symbol for symbol, flags in zip(self.linking, is_read, strict=True) if flags.any()]
        if self.unit_count < 2:
            raise UntraceableError
        # Variables that share no unit may be independent samples or paired ones, which only the user can say.
        unit_sets = [
            set(self.node_units[self.linking[symbol]].tolist()) - {NO_UNIT} for symbol in read_symbols
        ]
        connected = unit_sets.pop()
        while overlapping := [units for units in unit_sets if units & connected]:
            connected = connected.union(*overlapping)
            unit_sets = [units for units in unit_sets if units not in overlapping]
        if unit_sets:
            raise UntraceableError
        # Transformed data that mix rows would link terms in a way that the trace has not followed.
        for symbol in read_symbols:
            refs = [ref for ref in self.flow.constants[symbol].reads if ref.axis != DATA_SUMMARY]
            if any(ref.name in self.outcomes.names and ref.role != "index" and ref.axis != 0 for ref in refs):
                raise UntraceableError

    def _add_companions(self) -> None:
        """Give an instance that reads no row, such as a normalising constant, the unit of its loop's iteration."""
        traces, iteration_units = self.domain.traces, dict[int, set[int]]()
        for term, units in self.term_units.items():
            for iterations, unit in zip(traces[term].iterations, units.tolist(), strict=True):
                for _, _, identifier in iterations if unit != NO_UNIT else ():
                    iteration_units.setdefault(identifier, set()).add(unit)
        for term in [term for term in self.nodes if term not in self.term_units]:
            if any(
                term.site.shares_loop_with(other.site) for other in self.term_units
            ) and not self._reads_loop_parameter(term):
                self.term_units[term] = np.full(len(self.nodes[term]), NO_UNIT)
        for term, units in self.term_units.items():
            for index in np.flatnonzero(units == NO_UNIT):
                iterations = traces[term].iterations[index]
                candidates = next(
                    (iteration_units[item[2]] for item in reversed(iterations) if item[2] in iteration_units),
                    None,
                )
                if candidates and len(candidates) > 1:
                    raise UntraceableError
                if not candidates:  # An empty unit, such as a person with no rows.
                    candidates, self.unit_count = {self.unit_count}, self.unit_count + 1
                    iteration_units.update({item[2]: candidates for item in iterations[-1:]})
                (units[index],) = candidates

    def _reads_loop_parameter(self, term: Term) -> bool:
        """Arithmetic on a parameter that each iteration has may be its prior, which the prior rules must judge."""
        sizes = self.flow.sizes
        keys = [sizes.get_key(loop.high) for loop in term.site.loop_nodes if isinstance(loop, ast.For)]
        return any(term.parameters & sizes.find_parameters_sized_by(key) for key in keys)

    def find_row_units(self) -> dict[str, Ints]:
        """Return the unit of each row of each table that has one. A row that no term reads becomes a unit."""
        tables: dict[str, list[Ints]] = {}
        for symbol, nodes in self.linking.items():
            is_in_order = all(not ref.path for ref in self.flow.constants[symbol].reads)
            if symbol.name not in self.domain.by_cell and is_in_order and (self.node_units[nodes] >= 0).any():
                tables.setdefault(self._get_row_key(symbol), []).append(self.node_units[nodes])
        for term, units in self.term_units.items():
            match term.site.loop_nodes:
                case [ast.For(_, ast.IntLiteral(1), high), *_] if high.symbols and all(
                    item.is_data for item in high.symbols
                ):
                    numbers = [iterations[0][1] for iterations in self.domain.traces[term].iterations]
                    column = np.full(
                        self.flow.sizes.evaluate_key(key := self.flow.sizes.get_key(high)), NO_UNIT
                    )
                    column[numbers] = units
                    if (column[numbers] == units).all():
                        tables.setdefault(key, []).append(column)
        row_units = {}
        for key, columns in tables.items():
            units = np.max(columns, axis=0)
            is_read_directly = any(self._get_row_key(symbol) == key for symbol in self.linking)
            if all(((column == units) | (column == NO_UNIT)).all() for column in columns) and (
                is_read_directly or (units >= 0).all()
            ):
                unread_count = int((units == NO_UNIT).sum())
                units[units == NO_UNIT] = np.arange(self.unit_count, self.unit_count + unread_count)
                row_units[key], self.unit_count = units, self.unit_count + unread_count
        return row_units

    def create_groups(self) -> tuple[WeightGroup, ...]:
        """Return one group with a weight for each unit, or a binomial's two if its trials are the observations."""
        spec, terms = self.outcomes.spec, list(self.term_units)
        self.row_units = {} if self.domain.by_cell else self.find_row_units()
        row_count = max(np.count_nonzero(self.node_units[nodes] >= 0) for nodes in self.linking.values())
        series.check_unit_length(self.outcomes, terms[0], self.unit_count, int(row_count))
        noun = "cells" if self.domain.by_cell else "rows"
        note = f"The {row_count:,} {noun} form {self.unit_count:,} independent units."
        group = WeightGroup(ast.IntLiteral(self.unit_count), note=note if row_count > self.unit_count else "")
        if spec.unit == "row":
            return (group,)
        if (frequencies := self._read_frequencies()) is not None:
            if spec.unit is None and spec.refuses_ambiguity:
                names = {ref.name for factor in terms[0].get_scalings("*") for ref in factor.rows}
                raise count_units.create_frequency_error(self.outcomes, terms[0], names)
            return (replace(group, counts=frequencies if spec.unit else None),)
        trials = self._read_trials(terms)
        if trials is not None and spec.refuses_ambiguity and trials[1].max() > 1:
            used_count = int(np.count_nonzero(trials[1]))
            if spec.unit == "count" or count_units.has_too_few_rows(self.outcomes, used_count, terms):
                successes = replace(
                    group, counts=trials[0], note=count_units.describe_trials(used_count, spec)
                )
                return successes, replace(successes, counts=trials[1] - trials[0], same_rows_as=successes)
        return (group,)

    def _read_frequencies(self) -> Ints | None:
        """Return whole numbers, some above 1, that multiply all the terms of each unit."""
        frequencies = np.ones(self.unit_count)
        pairs = [(units, self.domain.traces[term].multipliers) for term, units in self.term_units.items()]
        for units, multipliers in pairs:
            frequencies[units] = multipliers
        counts = (
            to_counts(frequencies)
            if all((frequencies[units] == values).all() for units, values in pairs)
            else None
        )
        return counts if counts is not None and counts.max() > 1 else None

    def _read_trials(self, terms: Sequence[Term]) -> Ints | None:
        """Return the successes and trials of each unit, if each is one instance of a binomial density."""
        counts = [item for term in terms for item in self.domain.traces[term].binomial_counts]
        units = np.concatenate([self.term_units[term] for term in terms])
        if not len(counts) == len(units) == self.unit_count or not all(
            isinstance(value, int) for item in counts for value in item
        ):
            return None
        return np.array(counts)[np.argsort(units)].T

    def assign_weights(self, groups: tuple[WeightGroup, ...]) -> UnitMaps:
        """Mark the terms of the likelihood, with the selections by which they find their units' weights."""
        maps, prefix = UnitMaps(row_units=self.row_units), self.flow.prefix
        for number, (term, units) in enumerate(self.term_units.items(), 1):
            unit_map, call = create_variable(f"{prefix}units_{number}", INT_ARRAY), term.site.frame.call
            maps.data[unit_map.name] = units + 1
            position: ast.Expr = ast.IntLiteral(1)
            if term.site.loops:
                position = maps.counters.setdefault(
                    term.site, create_variable(f"{prefix}position_{number}", INT)
                )
            if self.domain.traces[term].is_vectorized:
                term.rows = RowRef("", "data", 0, (Selection.from_subscript(unit_map, None),))
            elif (
                call
            ):  # A function cannot read data, so it receives the weights in the order of its instances.
                term.rows = RowRef(
                    "",
                    "data",
                    ONE_ROW,
                    (Selection.from_subscript(unit_map, None), Selection.from_subscript(position, call)),
                )
            else:
                term.rows = RowRef(
                    "", "data", ONE_ROW, (Selection.from_subscript(ast.Index(unit_map, (position,)), None),)
                )
            read_names = {ref.name for ref in term.reads | term.enclosing_variates if ref.role != "index"}
            if self.outcomes.variate_names or self.outcomes.user_named:
                read_names &= self.outcomes.names
            term.groups, term.outcomes = groups, self.outcomes.sort_names(read_names)
            term.role, term.rule = Role.LIKELIHOOD, self.state.rule_name
            self.state.outcome_terms.append(term)
        maps.unmapped_names = {
            symbol.name
            for symbol in self.linking
            if symbol.name in self.outcomes.names | set(self.domain.by_cell)
            and self._get_row_key(symbol) not in maps.row_units
        }
        return maps


def find_paired_comparison_matrices(flow: DataFlow, terms: Sequence[Term]) -> set[str]:
    """Return the square outcomes whose row and column both index one parameter, and the other data of their shape.

    Cell (i, j) of such a matrix concerns i and j alike, so its rows are not independent.
    """
    shapes = {
        name: list(map(flow.sizes.get_key, symbol.shape)) for name, symbol in flow.sizes.symbols.items()
    }
    square_shapes = []
    for term in terms:
        if not (
            term.rows
            and term.site.loops
            and len(shape := shapes.get(term.rows.name, [])) == 2
            and shape[0] == shape[1]
        ):
            continue
        indices = [node for node in term.site.loops[0].node.walk() if isinstance(node, ast.Index)]
        cells = [
            node
            for node in indices
            if (root := ast.get_root_name(node)) and root.name == term.rows.name and node.type.is_scalar
        ]
        cell_symbols = {symbol for node in cells for symbol in node.symbols if symbol.loop}
        symbols_by_parameter: dict[str, set[Symbol]] = {}
        for node in indices:
            base = term.site.frame.values.get(node.base)
            if isinstance(node.base, ast.Name) and base and base.parameters:
                symbols_by_parameter.setdefault(node.base.name, set()).update(node.subscripts[0].symbols)
        if len(cell_symbols) == 2 and any(
            cell_symbols <= symbols for symbols in symbols_by_parameter.values()
        ):
            square_shapes.append(shape)
    return {name for name, shape in shapes.items() if shape in square_shapes}
