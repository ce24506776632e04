"""From a program and its data to the terms of its log density, their roles and their weights."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bbstan.analysis.dataflow.frames import DataFlow, WorkArrays
from bbstan.analysis.dataflow.sizes import DeclaredSizes, StanEvaluator
from bbstan.analysis.dataflow.statements import ANALYZED_BLOCKS, run_row_analysis
from bbstan.analysis.interpreter import BudgetExceededError
from bbstan.analysis.observations import derived, series
from bbstan.analysis.observations.classification import classify_terms
from bbstan.analysis.observations.count_units import find_histogram_counts
from bbstan.analysis.observations.outcomes import ObservationSpec, Outcomes
from bbstan.analysis.observations.weight_groups import create_weight_groups
from bbstan.analysis.refusals import JOINT_TERM_ADVICE, JointTermError, format_names
from bbstan.analysis.terms.splitting import TermSplitter
from bbstan.analysis.terms.term import Sum, Term, WeightGroup, iter_leaves
from bbstan.analysis.tracing.expressions import UntraceableError
from bbstan.analysis.tracing.units import UnitMaps, find_paired_comparison_matrices, trace_units
from bbstan.errors import AmbiguousObservationError, WeightingError
from bbstan.frontend import Program
from bbstan.frontend.naming import choose_prefix
from bbstan.numerics.arrays import Ints

MAX_NESTING = 150
_NOTHING_COUNTED = '`unit="count"` needs trials, long rows, or whole numbers that multiply every term.'
_OMIT_UNIT_ADVICE = "Leave `unit` out."


@dataclass(eq=False)
class ProgramAnalysis:
    """A program's log density as terms. It is shared once it is returned, so do not modify it or its terms."""

    flow: DataFlow
    sums: list[Sum]
    """What each statement adds to the target."""
    groups: list[WeightGroup] = field(default_factory=list)
    """In the order of a draw's weights. Empty if the terms are not classified."""
    unit_maps: UnitMaps = field(default_factory=UnitMaps)
    """What tracing found, if it was needed."""

    @cached_property
    def terms(self) -> list[Term]:
        """The innermost terms of `sums`."""
        return list(iter_leaves(self.sums))

    @cached_property
    def weight_indices(self) -> dict[WeightGroup, Ints]:
        """The indices of each group's weights within a draw's weights."""
        ends = np.cumsum([0, *(int(self.flow.sizes.evaluate_scalar(group.size)) for group in self.groups)])
        return {group: np.arange(ends[index], ends[index + 1]) for index, group in enumerate(self.groups)}

    @property
    def weight_count(self) -> int:
        return sum(map(len, self.weight_indices.values()))

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The observed variables, in the order of their declarations."""
        names = {name for term in self.terms for name in term.outcomes}
        return tuple(name for name in self.flow.sizes.symbols if name in names)


class _RowLayout(NamedTuple):
    """Where the rows of a program are. By default they run along the first axis of each variable of the data block."""

    by_column: frozenset[str] = frozenset()
    """The variables whose rows run along their second axis, as in `col(Y, n) ~ multi_normal(...)`."""
    derived_outcomes: frozenset[str] = frozenset()
    """The computed variables whose own elements are rows."""
    work_arrays: WorkArrays | None = None


class ProgramAnalyzer:
    """Analyses one program with one data set. Each data-flow analysis and each classification runs at most once.

    Parameters
    ----------
    program, data
        The data determine which branches run, and whether the rows are too few to be the observations.
    stan_evaluator : callable, optional
        Evaluates the few expressions of transformed data that Python cannot.
    """

    def __init__(
        self, program: Program, data: Mapping[str, Any], stan_evaluator: StanEvaluator | None = None
    ) -> None:
        self.program, self.data, self.stan_evaluator = program, data, stan_evaluator
        self._flows: dict[object, DataFlow] = {}
        self._analyses: dict[ObservationSpec, ProgramAnalysis] = {}
        self._unit_analyses: dict[ObservationSpec, ProgramAnalysis] = {}

    def split_terms(self, outcomes: Sequence[str] = ()) -> ProgramAnalysis:
        """Return new, unclassified terms of the log density."""
        return self._split_terms(_RowLayout(derived_outcomes=frozenset(outcomes)))

    def find_observations(self, spec: ObservationSpec) -> ProgramAnalysis:
        """Return the classified terms with their weights, or raise a `WeightingError` that names the cause."""
        if spec not in self._analyses:
            self._check_outcome_names(spec.outcomes)
            self._analyses[spec] = self._find_observations(spec)
        return self._analyses[spec]

    def find_units(self, spec: ObservationSpec) -> ProgramAnalysis:
        """Return `find_observations`, or else the units that tracing finds where they are not a table's rows."""
        if spec not in self._unit_analyses:
            self._unit_analyses[spec] = self._find_units(spec)
        return self._unit_analyses[spec]

    def try_tracing_units(
        self, spec: ObservationSpec, by_cell: Collection[str] = ()
    ) -> ProgramAnalysis | None:
        """Return the units that tracing finds, or None if it finds no independent ones."""
        flow = self.split_terms(spec.outcomes).flow
        try:
            sums, groups, unit_maps = trace_units(flow, spec, by_cell)
        except AmbiguousObservationError:
            raise
        except (UntraceableError, BudgetExceededError, WeightingError):
            return None
        if spec.unit == "count" and groups[0].counts is None:
            raise WeightingError(f"{self.program.source.name}: {_NOTHING_COUNTED} {_OMIT_UNIT_ADVICE}")
        return ProgramAnalysis(flow, sums, groups, unit_maps)

    def _find_units(self, spec: ObservationSpec) -> ProgramAnalysis:
        try:
            analysis = self.find_observations(spec)
        except JointTermError:
            if not (traced := self.try_tracing_units(spec)):
                raise
            return traced
        if not spec.paired and (matrices := find_paired_comparison_matrices(analysis.flow, analysis.terms)):
            return self.try_tracing_units(spec, matrices) or analysis
        if _outputs_read_longer_table(analysis) and (
            traced := self.try_tracing_units(replace(spec, unit="row"))
        ):
            row_units, (key, *_) = dict(traced.unit_maps.row_units), analysis.groups[0].keys
            units = row_units.pop(key, None)
            if units is not None and np.array_equal(np.sort(units), np.arange(traced.weight_count)):
                # The traced units are this table's rows, so the other tables' rows can take their weights.
                row_units = {other: np.argsort(units)[others] for other, others in row_units.items()}
                return replace(analysis, unit_maps=UnitMaps(row_units=row_units))
        return analysis

    def _split_terms(self, layout: _RowLayout) -> ProgramAnalysis:
        program = self.program
        data_names = {declaration.name for declaration in program.get_declarations("data")}
        derived_outcomes = layout.derived_outcomes - data_names
        key = (layout.by_column, derived_outcomes, bool(layout.work_arrays))
        try:
            if key not in self._flows:
                if any(
                    item.depth > MAX_NESTING
                    for name in ("functions", *ANALYZED_BLOCKS)
                    for item in program.get_statements(name)
                ):
                    raise RecursionError
                sizes = DeclaredSizes(program, self.data, self.stan_evaluator, layout.by_column)
                flow = DataFlow(
                    program, sizes, choose_prefix(program), derived_outcomes, layout.work_arrays or {}
                )
                run_row_analysis(flow)
                self._flows[key] = flow
            flow = self._flows[key]
            return ProgramAnalysis(flow, TermSplitter(flow).split_increments(flow.main))
        except RecursionError:
            raise WeightingError(
                f"{program.source.name} nests statements, operators or calls more than {MAX_NESTING} deep. "
                "Split its longest expression over several statements."
            ) from None

    def _check_outcome_names(self, names: Sequence[str]) -> None:
        declarations = self.program.get_declarations(
            "data", "transformed data", "transformed parameters", "model"
        )
        containers = {item.name: item.symbol for item in declarations if item.symbol.shape}
        data_names = [name for name, symbol in containers.items() if symbol.scope == "data"]
        for name in names:
            if name not in containers:
                raise WeightingError(
                    f"The outcome `{name}` is not an array, vector or matrix of data in {self.program.source.name}. "
                    + (f"Choose among {format_names(data_names)}." if data_names else "Leave `outcome` out.")
                )

    def _find_observations(self, spec: ObservationSpec) -> ProgramAnalysis:
        try:
            layout, analysis, outcomes = self._classify_in_first_valid_layout(spec)
        except WeightingError:
            # In a histogram each term reads two adjacent edges, and the counts that multiply it are the outcome.
            if spec.outcomes or not (counts := find_histogram_counts(self.split_terms().terms)):
                raise
            return self._find_observations(replace(spec, outcomes=counts, unit=spec.unit or "count"))
        spec, terms = outcomes.spec, analysis.terms
        _check_row_counts_are_data(outcomes, terms)
        if spec.refuses_ambiguity and spec.unit != "row":
            matrices = series.find_frequency_matrices(outcomes, terms)
            if not all(map(outcomes.get_table, matrices)) and matrices != spec.outcomes:
                # The matrix's cells are the observations, and the density's variate only labels its columns.
                return self._find_observations(replace(spec, outcomes=matrices))

        shapes: dict[str, series.Shape] = {}
        for table in outcomes.ordered_tables:
            shapes |= series.find_series(outcomes, table, outcomes.select_table_terms(table, terms))
        if shapes and (by_element := self._try_weighting_series(analysis.flow, layout, shapes, spec)):
            analysis = by_element
        else:
            analysis.groups = create_weight_groups(outcomes, terms, {})
        is_split = bool(layout.derived_outcomes - set(spec.outcomes) or analysis.flow.sizes.by_column)
        _check_observation_count(outcomes, analysis, is_split)
        series.check_series_count(outcomes, analysis.terms)
        return analysis

    def _classify_in_first_valid_layout(
        self, spec: ObservationSpec
    ) -> tuple[_RowLayout, ProgramAnalysis, Outcomes]:
        """Classify by the rows of the data. If the likelihood is not a sum over those, try the other layouts."""
        named = frozenset(spec.outcomes)
        layout = _RowLayout(derived_outcomes=named)
        analysis = self._split_terms(layout)
        may_expand = spec.unit != "row" or not analysis.flow.gathers
        if may_expand and (expanded := derived.find_expanded_outcomes(analysis.flow, analysis.terms, named)):
            layout = _RowLayout(derived_outcomes=named.union(expanded))
            analysis = self._split_terms(layout)
        flow, terms = analysis.flow, analysis.terms
        try:
            return layout, analysis, classify_terms(flow, terms, spec)
        except WeightingError:
            alternatives = []
            if work_arrays := derived.find_work_arrays(self.program):
                alternatives.append((layout._replace(work_arrays=work_arrays), spec))
            if matrices := series.find_joint_matrices(flow, terms):
                alternatives.append((layout._replace(by_column=frozenset(matrices)), spec))
            if filtered := derived.find_filtered_outcomes(flow, terms, named):
                alternatives.append(
                    (layout._replace(derived_outcomes=layout.derived_outcomes.union(filtered)), spec)
                )
            if spec.unit != "row" and (tabulated := derived.find_tabulated_outcomes(flow, terms)):
                # Each case was a row of the data, so the cases are the observations however many cells there are.
                alternatives.append(
                    (layout._replace(derived_outcomes=named.union(tabulated)), replace(spec, unit="count"))
                )
            for other_layout, other_spec in alternatives:
                with suppress(WeightingError):
                    analysis = self._split_terms(other_layout)
                    return other_layout, analysis, classify_terms(analysis.flow, analysis.terms, other_spec)
            raise

    def _try_weighting_series(
        self, row_flow: DataFlow, layout: _RowLayout, shapes: dict[str, series.Shape], spec: ObservationSpec
    ) -> ProgramAnalysis | None:
        """Weight the columns if they are paired across the series, or else the elements, or return None."""
        with suppress(WeightingError):
            analysis = self._split_terms(layout._replace(by_column=frozenset(shapes)))
            outcomes = classify_terms(analysis.flow, analysis.terms, replace(spec, refuses_ambiguity=False))
            outcomes.spec = spec
            tables = {table: shape for name, shape in shapes.items() if (table := outcomes.get_table(name))}
            terms = [term for table in tables for term in outcomes.select_table_terms(table, analysis.terms)]
            has_defaults = spec.paired is None and spec.unit is None
            if spec.paired or (
                has_defaults and all(series.has_paired_columns(outcomes, table, terms) for table in tables)
            ):
                outcomes.spec = replace(spec, paired=True)
                analysis.groups = create_weight_groups(outcomes, analysis.terms, {})
                return analysis
            if element_refs := series.select_element_weights(row_flow, terms, shapes):
                analysis.groups = create_weight_groups(outcomes, analysis.terms, tables)
                for term, ref in element_refs.items():
                    term.rows = ref
                return analysis
        return None


def _outputs_read_longer_table(analysis: ProgramAnalysis) -> bool:
    """Return True if the outputs may summarise a table in long format, of which the likelihood reads parts."""
    flow, sizes = analysis.flow, analysis.flow.sizes
    if (
        len(analysis.groups) != 1
        or not analysis.groups[0].keys
        or analysis.groups[0].shape
        or sizes.by_column
    ):
        return False
    refs = [ref for term in analysis.terms if term.rows for ref in term.row_reads]
    keys = {sizes.keys[ref.name] for ref in refs} - set(analysis.groups[0].keys)
    has_outputs = bool(flow.program.get_declarations("transformed parameters", "generated quantities"))
    return has_outputs and any((sizes.try_evaluate_key(key) or 0) > analysis.weight_count for key in keys)


def _check_row_counts_are_data(outcomes: Outcomes, terms: Sequence[Term]) -> None:
    for size in map(outcomes.sizes.get_expression, outcomes.ordered_tables):
        if not all(symbol.is_data for symbol in size.symbols):
            size_text = outcomes.flow.program.quote_node(size)
            cause = f"the number of rows, `{size_text}`, is not known before the parameters."
            raise outcomes.create_refusal(
                next(term for term in terms if term.rows), cause, "Compute it in transformed data."
            )


def _check_observation_count(outcomes: Outcomes, analysis: ProgramAnalysis, is_split: bool) -> None:
    """Refuse weights that could show no spread, and a `unit="count"` that had no effect."""
    first_term, sizes = next(term for term in analysis.terms if term.rows), analysis.flow.sizes
    counts = [group.counts for group in analysis.groups if group.counts is not None]
    if outcomes.spec.unit == "count" and not counts and not is_split:
        raise outcomes.create_refusal(first_term, _NOTHING_COUNTED, _OMIT_UNIT_ADVICE)
    totals = [
        sizes.try_evaluate_key(sizes.get_key(group.size)) if group.counts is None else int(group.counts.sum())
        for group in analysis.groups
    ]
    if None not in totals and sum(filter(None, totals)) < 2:
        cause = "the data hold no observations."
        if any(totals):
            cause = (
                "the data hold one observation. Its weight would always be 1, so the draws would not vary."
            )
        raise outcomes.create_refusal(first_term, cause, "Give more rows. " + JOINT_TERM_ADVICE)
    if len(counts) == len(analysis.groups) and sum(map(np.count_nonzero, counts)) < 2:
        cause = "all the counted observations are alike, so reweighting them would show no spread."
        raise outcomes.create_refusal(first_term, cause, "Use `sample`, whose spread comes from the model.")
