"""Which variables hold the sample, and which are fixed. This module alone decides that.

A declared size only makes a data variable a candidate. Sample data are the candidates that the model reads, the
other columns of their table, and those that an output combines with them row by row. Only they get row axes. Any
other candidate, and a parameter with one element per row or group, has `Trait.FIXED_ROWS` instead.

A container that reads neither kind, such as `rep_vector(mu, N)` or a covariate of the groups, has row axes but no
`Value.sources`. It is weighted, like `N` itself, until it is combined with fixed rows.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Symbol
from bbstan.frontend.rewriting import refer_to_symbol
from bbstan.transforms.outputs.state import AUXILIARY_SCOPE, State, Variable
from bbstan.transforms.outputs.values import (
    ANY_PARAMETER,
    UNTRACED,
    CountKind,
    RowAxis,
    RowSource,
    Trait,
    Value,
    WeightedCount,
    compute_key,
)


def find_row_group(state: State, size_key: str) -> RowAxis | None:
    """Return the only group of rows with this size. Within a function, sizes come from the arguments instead."""
    groups = state.row_sizes.get(size_key, ())
    return groups[0] if len(groups) == 1 and not state.interpreter.calls else None


def is_row_count(state: State, expression: Expr | Symbol) -> bool:
    """Return True if the expression or variable is the size of some group of rows."""
    return (expression.name if isinstance(expression, Symbol) else compute_key(expression)) in state.row_sizes


def find_declared_axes(state: State, sizes: Sequence[Value]) -> dict[int, RowAxis]:
    """Return the row axes that a variable with these sizes may have."""
    axes = (find_row_group(state, compute_key(size.expression)) or size.length_of for size in sizes)
    return {dimension: axis for dimension, axis in enumerate(axes) if axis}


def describes_latent_rows(state: State, value: Value) -> bool:
    """Return True for row-level effects with their covariates but no outcome, such as the estimates of small areas.

    Data that multiply them, such as population shares, do not join the sample for that.
    """
    return Trait.LATENT_ROWS in value.traits and all(
        source.symbol not in state.outcomes for source in value.sources
    )


def track_sources(state: State, value: Value) -> Value:
    """Record the data that a new value combines row by row. Return it with only the rows that it still holds."""
    normalisers = state.requirements.normalisers
    if normalisers and not normalisers.isdisjoint(value.reads | value.expression.symbols):
        value = replace(value, traits=value.traits & ~Trait.FIXED_ROWS)
    is_concatenation = any(
        isinstance(axis.weights, ast.Call) and axis.weights.function == "append_row"
        for axis in value.axes.values()
    )
    if (
        len(value.sources) > 1
        and len(value.axes) < 2
        and not is_concatenation
        and not describes_latent_rows(state, value)
    ):
        for loops in {source.loops for source in value.sources}:
            state.row_links.add(frozenset(source.symbol for source in value.sources if source.loops == loops))
    if value.sources:
        caller_loops = frozenset(state.interpreter.loops[: state.frame.loop_offset])
        row_loops = {row.loops for row in value.rows}
        sources = frozenset(
            source
            for source in value.sources
            if (source.loops in row_loops or source.loops <= caller_loops if source.loops else value.axes)
        )
        value = replace(value, sources=sources)
    return replace(value, axes={}, rows=frozenset(), is_sorted=False) if value.is_fixed_rows else value


def record_normaliser(state: State, node: Expr, dividend: Value, divisor: Value) -> None:
    """Record `v` in `sum(v .* y) / sum(v)`, if it is a grid or a row-level parameter. Data are linked instead."""
    if not divisor.is_fixed_rows or Trait.WEIGHTED not in dividend.traits or dividend.is_fixed_rows:
        return
    is_sum = all(part.function in ("sum", "mean") for part in node.walk() if isinstance(part, ast.Call))
    reads_data = any(symbol.scope == "data" and symbol.type.rank for symbol in divisor.reads)
    is_row_level = Trait.LATENT_ROWS in divisor.traits or ANY_PARAMETER not in divisor.reads
    if is_sum and is_row_level and not reads_data:
        shared = divisor.reads & dividend.reads
        state.requirements.normalisers |= {symbol for symbol in shared if symbol.type.rank or symbol.loop}


def find_linked_data(state: State, symbols: Set[Symbol]) -> set[Symbol]:
    """Return `symbols` with the data that were combined with them row by row, directly or transitively."""
    linked = set(symbols)
    while new_links := [link for link in state.row_links if link & linked and not link <= linked]:
        linked = linked.union(*new_links)
    return linked


def classify_data_variable(state: State, variable: Variable) -> Variable:
    """Return a declared data variable with the axes and the weighted count that the layout gives it."""
    symbol, inputs, axes = variable.symbol, state.inputs, dict(variable.value.axes)
    name, reference = symbol.name, refer_to_symbol(symbol)
    for dimension, size in enumerate(variable.sizes):
        if len(state.row_sizes.get(compute_key(size), ())) > 1:
            groups = zip(inputs.layout.groups, inputs.group_axes, strict=True)
            candidates = [axis for group, axis in groups if name in group.variables]
            axes[dimension] = candidates[0] if len(candidates) == 1 else UNTRACED
    is_untraced = name in inputs.layout.untraced_variables
    if name in inputs.element_axes:
        axes = dict.fromkeys((0, 1), inputs.element_axes[name])
    elif is_untraced:
        axes = dict.fromkeys(range(symbol.type.rank), UNTRACED)
    count = (
        WeightedCount(inputs.weighted_data[name], CountKind.DATA) if name in inputs.weighted_data else None
    )
    if is_untraced and symbol.type.base == "int":
        count = WeightedCount(
            reference, CountKind.DATA, f"`{name}` counts observations whose weights cannot be traced"
        )
    traits = Trait.INCLUDES_WEIGHTS if name == inputs.weight_variable and axes else Trait.NONE
    value = Value(reference, axes, count=count, is_position=symbol.type.is_scalar, traits=traits)
    has_rows = _has_observation_axis(state, value)
    if symbol in state.fixed_data or (axes and not has_rows and symbol not in state.model_symbols):
        value = replace(value, axes={}, traits=Trait.FIXED_ROWS)
    elif has_rows:
        value = replace(value, sources=frozenset([RowSource(symbol)]))
        if not count and (symbol not in state.model_symbols or name in inputs.layout.multipliers):
            shares = inputs.normalise_shares(symbol, axes.get(0, UNTRACED))
            value = replace(value, count=WeightedCount(shares, CountKind.DATA)) if shares else value
    return replace(variable, value=value, declared_axes=value.axes, is_constant=True)


def _has_observation_axis(state: State, value: Value) -> bool:
    return any(axis.key not in state.effect_axis_keys for axis in value.axes.values())


def classify_fixed_variable(state: State, variable: Variable) -> Variable:
    """Return a fixed variable as later blocks see it: like data, whatever it was computed from.

    Transformed data, parameters, and the transformed parameters that the model reads are fixed. If they followed
    the weights, a parameter would have a different meaning in every draw. `totals.py` makes the exceptions.
    """
    symbol, value, inputs = variable.symbol, variable.value, state.inputs
    if symbol.name in inputs.layout.elements or symbol.name in inputs.layout.untraced_variables:
        return classify_data_variable(state, variable)
    axes = dict(value.axes)
    for dimension in range(len(variable.sizes)):
        if value.failure and Trait.REORDERED in value.traits and symbol.type.rank == 1:
            axes[dimension] = UNTRACED
        elif dimension in variable.declared_axes and axes.get(dimension, UNTRACED).weights is None:
            axes[dimension] = variable.declared_axes[dimension]
    reads = frozenset([ANY_PARAMETER])
    if symbol.is_data:
        axes = {dimension: _resolve_indices(state, axis) for dimension, axis in axes.items()}
        reads = frozenset(source for source in value.reads if source.name == inputs.weight_variable)
    length_of = value.length_of and _resolve_indices(state, value.length_of)
    fixed = Value(
        refer_to_symbol(symbol),
        axes,
        count=WeightedCount(length_of.weight_sum, CountKind.SIZE)
        if length_of and length_of.weights
        else None,
        length_of=length_of,
        is_position=symbol.type.is_scalar,
        reads=reads,
        traits=value.traits & (Trait.INCLUDES_WEIGHTS | Trait.FIXED_ROWS | Trait.LATENT_ROWS),
        sources=value.sources,
    )
    if symbol.scope == "parameters":
        if any(is_row_count(state, size) for size in variable.sizes):
            fixed = fixed.add_traits(Trait.FIXED_ROWS)
        if _has_observation_axis(state, fixed):
            fixed = fixed.add_traits(Trait.LATENT_ROWS)
    elif _has_observation_axis(state, fixed):
        if symbol.is_data and symbol in state.model_symbols:
            fixed = replace(fixed, sources=fixed.sources | {RowSource(symbol)})
        elif value.failure and not fixed.sources:
            # A function with no weighted form, such as a cumulative sum, does not pass its sources on.
            sources = (state.store[used].value.sources for used in value.reads if used in state.store)
            fixed = replace(fixed, sources=frozenset().union(*sources))
    return replace(variable, value=track_sources(state, fixed), is_constant=True)


def _resolve_indices(state: State, axis: RowAxis) -> RowAxis:
    """Convert an axis of transformed data, whose tracker holds indices, to one that reads the weights."""
    if axis.weights is None or all(symbol.scope != AUXILIARY_SCOPE for symbol in axis.weights.symbols):
        return axis
    if not isinstance(axis.weights, ast.Name):
        return UNTRACED
    weights = state.inputs.convert_to_weights(axis.weights)
    return replace(axis, weights=weights, identity=axis.identity or axis.weights)
