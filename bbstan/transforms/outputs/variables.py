"""Declaring variables and writing values to them.

A variable may get two kinds of auxiliary variable. An integer that counts rows gets a real variable for its weighted
count. A container that is filled from selected rows, as in `subset[k] = y[n]`, gets a tracker: a vector that is
filled in the same way with the weight of each element.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Loop, Stmt, Symbol
from bbstan.frontend.rewriting import build_expression, build_statement, create_type_spec, refer_to_symbol
from bbstan.frontend.types import VECTOR, to_real_type
from bbstan.transforms.outputs.expressions import translate_expression
from bbstan.transforms.outputs.indexing import is_full_slice, restrict_axis
from bbstan.transforms.outputs.sample_data import find_declared_axes, track_sources
from bbstan.transforms.outputs.state import ORDER_DEPENDENT, State, Variable
from bbstan.transforms.outputs.units import is_stored_by_unit
from bbstan.transforms.outputs.values import (
    FULL_SLICE,
    UNTRACED,
    Row,
    RowAxis,
    RowSource,
    Trait,
    Value,
    compute_key,
    derive_value,
    get_expressions,
    join_values,
    merge_dependencies,
)


def get_count_variable(state: State, symbol: Symbol) -> ast.Name:
    return state.create_name(f"count_{symbol.name}", symbol, to_real_type(symbol.type))


def _get_tracker(state: State, symbol: Symbol, dimension: int) -> ast.Name:
    return state.create_name(f"weights{dimension}_{symbol.name}", symbol, VECTOR)


def _to_tracker_value(state: State, weights: Expr | None) -> Expr | None:
    """Return what a tracker stores for these weights. In transformed data, it stores their indices."""
    if weights and state.frame.block == "transformed data":
        return state.inputs.convert_to_indices(weights)
    return weights


def _find_tracked_axes(state: State, variable: Variable) -> dict[int, RowAxis]:
    """Return the axes that have trackers. Two that one assignment each fills in the same way have equal keys."""
    axes = {}
    for dimension, size in enumerate(variable.sizes):
        if sources := state.requirements.tracked_axes.get((state.get_site(variable.symbol), dimension)):
            identity = next(iter(sources.values())) if len(sources) == 1 else None
            tracker = _get_tracker(state, variable.symbol, dimension)
            axes[dimension] = RowAxis(tracker, identity, length=size, is_subset=True)
    return axes


def declare_variable(state: State, symbol: Symbol) -> list[Stmt]:
    """Add a variable to the store. Return the declarations of its auxiliary variables."""
    sizes = [translate_expression(state, size) for size in symbol.shape]
    axes, loops = find_declared_axes(state, sizes), frozenset(state.loops)
    value = Value(refer_to_symbol(symbol), is_position=True)
    variable = Variable(symbol, value, axes, get_expressions(sizes), enclosing_loops=loops, reset_loops=loops)
    tracked_axes = _find_tracked_axes(state, variable)
    state.store_variable(replace(variable, value=replace(value, axes=axes | tracked_axes)))

    declarations: list[Stmt] = []
    if state.get_site(symbol) in state.requirements.counts:
        count = get_count_variable(state, symbol)
        declarations.append(ast.Declare(create_type_spec(count.type, variable.sizes), count.name))
    template, default = "vector[$size] $tracker = $initial;", "rep_vector(1, $size)"
    if state.frame.block == "transformed data":
        template, default = "array[$size] int $tracker = $initial;", "rep_array(1, $size)"
    for dimension, axis in tracked_axes.items():
        initial = _to_tracker_value(state, axes.get(dimension, UNTRACED).weights)
        initial = initial or build_expression(default, size=axis.length)
        declarations.append(
            build_statement(template, size=axis.length, tracker=axis.weights, initial=initial)
        )
    return declarations


def is_injective_index(subscript: Value, row: Row, loops: Set[Loop]) -> bool:
    """Return True if the subscript maps each observation of `loops` to a distinct element."""
    return row.is_indexed_by(subscript.expression) or (subscript.is_position and loops <= subscript.loops)


class VariableWrite:
    """The effect of one assignment, `symbol[subscripts] = value`, on the store and on the trackers."""

    def __init__(
        self, state: State, statement: Stmt, symbol: Symbol, subscripts: Sequence[Value] = ()
    ) -> None:
        self.state, self.statement, self.symbol, self.subscripts = state, statement, symbol, subscripts
        self.variable, self.site = state.store[symbol], state.get_site(symbol)
        self.is_fixed = symbol in state.frame.fixed_symbols
        self.tracker_updates: list[Stmt] = []
        """The statements that must precede the assignment."""
        self._is_reordered = False

    def apply_subscripts(self, base: Expr) -> Expr:
        """Return the element or slice of `base` that the assignment writes."""
        return ast.Index(base, get_expressions(self.subscripts)) if self.subscripts else base

    @property
    def target(self) -> Expr:
        return self.apply_subscripts(refer_to_symbol(self.symbol))

    @property
    def free_dimensions(self) -> list[int]:
        """The variable's dimensions that no single index removes. They are the dimensions of the assigned value."""
        return [
            index for index in range(self.symbol.type.rank) if not self._get_subscript(index).type.is_scalar
        ]

    def assign_value(self, value: Value) -> None:
        """Update the store for a plain assignment."""
        state, variable = self.state, self.variable
        # The position at which a counter stores a row does not make that row a summary.
        subscripts = [
            replace(subscript, traits=subscript.traits & ~Trait.WEIGHTED)
            if subscript.is_position
            else subscript
            for subscript in self.subscripts
        ]
        context = merge_dependencies(state.frame.control, state.frame.jump_control, *subscripts)
        count = value.count and replace(value.count, expression=get_count_variable(state, self.symbol))
        stored = derive_value(
            variable.value.expression, [value, context], count=count, is_position=value.is_position
        )
        self._is_reordered = Trait.REORDERED in value.traits
        axes = {
            dimension: self._write_axis(dimension, value.axes[value_dimension])
            for value_dimension, dimension in enumerate(self.free_dimensions)
            if value_dimension in value.axes
        }
        partial_sum_loops = variable.partial_sum_loops
        if self.subscripts:
            stored = join_values(self.distribute_rows(replace(stored, axes=axes)), variable.value)
        else:
            # A tuple has no dimensions, but marks untraced observations in its members by an axis.
            axes = {**variable.declared_axes, **_find_tracked_axes(state, variable), **value.axes, **axes}
            length_of = (
                value.length_of if value.length_of and state.is_invariant(value.length_of.weights) else None
            )
            is_sorted = value.is_sorted and not context.failure and axes[0].has_weight_vector
            stored = replace(stored, axes=axes, length_of=length_of, is_sorted=is_sorted)
            partial_sum_loops = frozenset()
        reset_loops = variable.reset_loops | frozenset(() if self.symbol in value.reads else state.loops)
        self.store_value(
            stored, reset_loops=reset_loops, carried_loops=frozenset(), partial_sum_loops=partial_sum_loops
        )

    def store_value(self, value: Value, **variable_fields: Any) -> None:
        """Put the variable's new value in the store, and record what it requires of the declaration."""
        state, value = self.state, track_sources(self.state, value)
        if self.is_fixed:
            value = replace(value.add_traits(value.to_real().traits), count=None)
        if Trait.SIMULATED in value.traits:
            state.simulated_symbols.add(self.symbol)
        if value.count:
            state.requirements.counts.add(self.site)
        if Trait.WEIGHTED in value.traits:
            state.requirements.weighted_variables.add(self.site)
        state.invalidate_selections({self.symbol})
        state.store_variable(replace(self.variable, value=value, **variable_fields))

    def distribute_rows(self, value: Value) -> Value:
        """Convert the single rows that the subscripts lay out along a dimension, as `e[n] = y[n]` does, to axes."""
        rows_by_dimension: dict[int, list[Row]] = {}
        remaining_rows, mixed_dimensions = set(), set[int]()
        unit_rows = {
            row
            for row in value.rows
            if is_stored_by_unit(self.state, row, self.variable.declared_axes, self.subscripts)
        }
        for row in value.rows - unit_rows:
            loops = (row.loops & frozenset(self.state.loops)) - self.variable.enclosing_loops
            injective_dimensions = [
                dimension
                for dimension, subscript in enumerate(self.subscripts)
                if loops and subscript.type.is_scalar and is_injective_index(subscript, row, loops)
            ]
            varying_dimensions = {
                index for index, subscript in enumerate(self.subscripts) if subscript.loops & loops
            }
            if injective_dimensions:
                rows_by_dimension.setdefault(injective_dimensions[0], []).append(row)
            elif varying_dimensions:
                mixed_dimensions |= varying_dimensions
            else:
                remaining_rows.add(row)
        if any(
            subscript.is_position and subscript.loops & value.fixed_loops for subscript in self.subscripts
        ):
            value = value.add_traits(Trait.FIXED_ROWS)
        axes = dict(value.axes)
        for dimension in sorted(rows_by_dimension.keys() | mixed_dimensions):
            if dimension not in mixed_dimensions and len(rows_by_dimension[dimension]) == 1:
                axes[dimension] = self._write_row(dimension, rows_by_dimension[dimension][0])
                continue
            axes[dimension] = self._find_covariate_axis(dimension) or UNTRACED
            if self.symbol in value.reads and Trait.SIMULATED not in value.traits:
                cause = f"is a recursion over the rows, so it {ORDER_DEPENDENT}"
                value = self.state.mark_unweightable(value, self.statement, cause)
        distributed_loops = {row.loops for row in value.rows - remaining_rows}
        sources = {RowSource(source.symbol) for source in value.sources if source.loops in distributed_loops}
        return replace(value, axes=axes, rows=frozenset(remaining_rows), sources=value.sources | sources)

    def _get_subscript(self, dimension: int) -> Value:
        return self.subscripts[dimension] if dimension < len(self.subscripts) else FULL_SLICE

    def _is_tracked(self, dimension: int) -> bool:
        return (self.site, dimension) in self.state.requirements.tracked_axes

    def _find_covariate_axis(self, dimension: int) -> RowAxis | None:
        """Return the declared axis of a fixed variable. A derived covariate, such as a lag, belongs to its new row."""
        return (
            self.variable.declared_axes.get(dimension) if self.is_fixed and not self._is_reordered else None
        )

    def _write_axis(self, dimension: int, source: RowAxis) -> RowAxis:
        """Return the variable's axis after a range of its elements has received the observations of `source`."""
        subscript, declared = self._get_subscript(dimension), self.variable.declared_axes.get(dimension)
        is_full = is_full_slice(subscript.expression)
        if covariate_axis := self._find_covariate_axis(dimension):
            return covariate_axis
        if source.weights is None or (source.is_per_element and self.subscripts):
            return UNTRACED
        if not self._is_tracked(dimension):
            if declared and self.subscripts and restrict_axis(declared, subscript).key == source.key:
                return declared
            if is_full and self.state.is_invariant(source.weights):
                return source
        if source.is_per_element or self._varies_in_other_dimensions(dimension):
            return UNTRACED
        return self._track_weights(dimension, source.weights, source.identity or source.weights)

    def _write_row(self, dimension: int, row: Row) -> RowAxis:
        """Return the variable's axis after one of its elements has received the observation `row`."""
        state, index = self.state, self.subscripts[dimension].expression
        is_compacted = any(
            symbol in state.store and not state.store[symbol].is_constant for symbol in index.symbols
        )
        if not is_compacted and (covariate_axis := self._find_covariate_axis(dimension)):
            return covariate_axis
        if row.weight is None:
            return UNTRACED
        if not self._is_tracked(dimension) and row.is_indexed_by(index):
            declared = self.variable.declared_axes.get(dimension)
            if declared and declared.key == row.axis.key:
                return declared
            has_same_length = compute_key(row.axis.length) == compute_key(self.variable.sizes[dimension])
            if not declared and has_same_length and state.is_invariant(row.axis.weights):
                return row.axis
        if self._varies_in_other_dimensions(dimension, state.find_innermost_loop(row.loops)):
            return UNTRACED
        identity = build_expression(
            "$rows[$index]", rows=row.axis.identity or row.axis.weights, index=row.index
        )
        return self._track_weights(dimension, row.weight, identity)

    def _varies_in_other_dimensions(self, dimension: int, row_loop: Loop | None = None) -> bool:
        """Return True if the other subscripts may change an element's observation, so one tracker cannot hold it."""
        loops = self.state.loops
        inner_loops = set(loops[loops.index(row_loop) + 1 :]) if row_loop else set()
        return any(
            other.loops - inner_loops for index, other in enumerate(self.subscripts) if index != dimension
        )

    def _track_weights(self, dimension: int, weights: Expr, identity: Expr) -> RowAxis:
        """Assign `weights` to the dimension's tracker, at the subscript that this assignment writes."""
        state, subscript = self.state, self._get_subscript(dimension).expression
        tracker_value = _to_tracker_value(state, weights)
        if tracker_value is None:
            return UNTRACED
        target: Expr = _get_tracker(state, self.symbol, dimension)
        if not is_full_slice(subscript):
            target, identity = ast.Index(target, (subscript,)), ast.Call("scatter", (identity, subscript))
        state.requirements.tracked_axes.setdefault((self.site, dimension), {})[self.statement] = identity
        self.tracker_updates.append(ast.Assign(target, "=", tracker_value))
        return _find_tracked_axes(state, self.variable)[dimension]
