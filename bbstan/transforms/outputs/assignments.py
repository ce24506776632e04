"""Declarations and assignments. One that accumulates over observations gives each term its weight."""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from bbstan.analysis.use_def import find_header_symbols, find_target_symbols
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Loop, Stmt
from bbstan.frontend.rewriting import build_statement, replace_nodes
from bbstan.transforms.outputs.divisors import MAY_COUNT_SUBSET
from bbstan.transforms.outputs.expressions import mark_grid, translate_expression, translate_operation
from bbstan.transforms.outputs.reductions import includes_weights, mark_reduced
from bbstan.transforms.outputs.sample_data import track_sources
from bbstan.transforms.outputs.simulation import mark_simulated_reduction, share_weight
from bbstan.transforms.outputs.state import UNTRACED_ROWS, State
from bbstan.transforms.outputs.units import is_stored_by_unit
from bbstan.transforms.outputs.values import (
    UNTRACED,
    CountKind,
    Row,
    SignedTerm,
    Trait,
    Value,
    WeightedCount,
    compute_key,
    derive_value,
    join_values,
    merge_dependencies,
    split_terms,
    sum_terms,
)
from bbstan.transforms.outputs.variables import (
    VariableWrite,
    declare_variable,
    get_count_variable,
    is_injective_index,
)

# `log(ceil(fmin(w, 1)))` is minus infinity at weight 0, and 0 otherwise, as in the library's weighted `max`.
_WEIGHTED_UPDATES = {
    "+": "$total += $weight * $term;",
    "*": "$total *= pow($term, $weight);",
    ".*": "$total .*= pow($term, $weight);",
    "log_sum_exp": "$total = log_sum_exp($total, log($weight) + $term);",
    "max": "$total = fmax($total, $term + log(ceil(fmin($weight, 1))));",
    "min": "$total = fmin($total, $term - log(ceil(fmin($weight, 1))));",
}
_ACCUMULATING_FUNCTIONS = {
    "log_sum_exp": "log_sum_exp",
    "max": "max",
    "fmax": "max",
    "min": "min",
    "fmin": "min",
}


def translate_declaration(state: State, statement: ast.Declare) -> list[Stmt]:
    symbol = statement.symbol
    value = translate_expression(state, statement.value).convert_to(symbol.type) if statement.value else None
    auxiliary_declarations = declare_variable(state, symbol)
    declaration = statement
    if symbol not in state.frame.fixed_symbols:
        sizes = dict(zip(symbol.shape, state.store[symbol].sizes, strict=True))
        (type_spec,) = replace_nodes([statement.type_spec], sizes)
        if state.frame.is_recomputation or state.get_site(symbol) in state.requirements.weighted_variables:
            # A weighted value may exceed a bound that the unweighted value respects, if only by rounding error.
            type_spec = replace(type_spec, lower=None, upper=None, offset=None, multiplier=None)
        declaration = replace(statement, type_spec=type_spec, value=value.expression if value else None)
    if value is None:
        return [declaration, *auxiliary_declarations]
    return [
        *auxiliary_declarations,
        *_write_value(VariableWrite(state, statement, symbol), value, declaration),
    ]


def translate_assignment(state: State, statement: ast.Assign) -> list[Stmt]:
    if state.is_back_transform(statement):
        return [statement]
    if accumulation := translate_accumulation(state, statement):
        return accumulation
    if statement.operator == "=":
        value = translate_expression(state, statement.value)
    else:
        value = translate_operation(
            state, statement, statement.operator[:-1], statement.target, statement.value
        )
        value = state.check_rescaling_conflict(mark_simulated_reduction(state, value), statement)
    write = _resolve_target(state, statement, statement.target)
    if write is None:
        return [_translate_tuple_assignment(state, statement, value)]
    value = value.convert_to(write.symbol.type)
    if write.symbol in value.reads:
        value = replace(value, loops=value.loops | (frozenset(state.loops) - write.variable.reset_loops))
    translated = ast.Assign(write.target, "=", value.expression)
    is_changed = not write.is_fixed and state.uses_generated_names(translated)
    return _write_value(write, value, translated if is_changed else statement)


def _resolve_target(state: State, statement: Stmt, target: Expr) -> VariableWrite | None:
    """Return the write to `target`, or None for a tuple, a tuple's member, or a subscript on a slice."""
    subscripts: list[Value] = []
    while isinstance(target, ast.Index):
        inner_subscripts = [translate_expression(state, subscript) for subscript in target.subscripts]
        if subscripts and not all(subscript.type.is_scalar for subscript in inner_subscripts):
            return None
        target, subscripts = target.base, inner_subscripts + subscripts
    if isinstance(target, ast.Name) and target.symbol:
        return VariableWrite(state, statement, target.symbol, subscripts)
    return None


def _write_value(write: VariableWrite, value: Value, statement: Stmt) -> list[Stmt]:
    """Update the store. Return `statement` with the updates of the variable's trackers and weighted count."""
    write.assign_value(value if write.symbol.type.base == "int" else mark_grid(write.state, value))
    if write.site not in write.state.requirements.counts:
        return [*write.tracker_updates, statement]
    count_target = write.apply_subscripts(get_count_variable(write.state, write.symbol))
    if value.count:
        return [*write.tracker_updates, ast.Assign(count_target, "=", value.count.expression), statement]
    return [*write.tracker_updates, statement, ast.Assign(count_target, "=", write.target)]


def _translate_tuple_assignment(state: State, statement: ast.Assign, value: Value) -> Stmt:
    """Assume that any part of the value may reach any of the assigned variables."""
    symbols, frame = find_target_symbols(statement.target), state.frame
    for symbol in symbols:
        previous = state.store[symbol].value
        rank = max(symbol.type.rank, symbol.type.base == "tuple")
        axes = dict.fromkeys(range(rank), UNTRACED) if value.axes else {}
        stored = derive_value(
            previous.expression, [value.to_real(), frame.control, frame.jump_control], axes=axes
        )
        if value.count or previous.count:
            stored = state.mark_unweightable(stored, statement, "puts a weighted count into a tuple")
        VariableWrite(state, statement, symbol).store_value(join_values(stored, previous))
    if symbols & frame.fixed_symbols or statement.operator != "=":
        return statement
    return replace(statement, value=value.expression)


class _Accumulation(NamedTuple):
    """A statement that combines terms into a total by a commutative and associative operation."""

    total: Expr
    operator: str
    """A key of `_WEIGHTED_UPDATES`."""
    terms: Sequence[SignedTerm]


def _match_accumulation(statement: Stmt) -> _Accumulation | None:
    """Match `s += e`, `s = s + e`, `s *= e`, `s = log_sum_exp(s, e)`, `s = fmax(s, e)` or `if (e > s) s = e`."""
    match statement:
        case ast.Assign(total, "+=" | "-=" as operator, term):
            return _Accumulation(total, "+", [(operator[0], term)])
        case ast.Assign(total, "*=" | ".*=" as operator, term):
            return _Accumulation(total, operator[:-1], [("+", term)])
        case ast.Assign(total, "=", ast.Binary("+" | "-") as value):
            return _remove_total(total, "+", split_terms(value))
        case ast.Assign(total, "=", ast.Binary("*" | ".*" as operator, left, right)):
            return _remove_total(total, operator, [("+", left), ("+", right)])
        case ast.Assign(total, "=", ast.Call(function, (left, right))) if function in _ACCUMULATING_FUNCTIONS:
            return _remove_total(total, _ACCUMULATING_FUNCTIONS[function], [("+", left), ("+", right)])
        case ast.If(
            ast.Binary("<" | "<=" | ">" | ">=" as comparison, left, right),
            ast.Assign(total, "=", term) | ast.Block((ast.Assign(total, "=", term),)),
            None,
        ):
            descending = list(map(compute_key, (left, right) if comparison[0] == ">" else (right, left)))
            if descending == [compute_key(term), compute_key(total)]:
                return _Accumulation(total, "max", [("+", term)])
            if descending == [compute_key(total), compute_key(term)]:
                return _Accumulation(total, "min", [("+", term)])
    return None


def _remove_total(total: Expr, operator: str, operands: Sequence[SignedTerm]) -> _Accumulation | None:
    """Return the accumulation of the other operands, if exactly one operand is the total itself."""
    total_key = compute_key(total)
    terms = [(sign, term) for sign, term in operands if sign == "-" or compute_key(term) != total_key]
    return _Accumulation(total, operator, terms) if len(terms) == len(operands) - 1 else None


def translate_accumulation(state: State, statement: Stmt) -> list[Stmt] | None:
    """Return the weighted form of a statement that accumulates over observations, or None for any other."""
    accumulation = _match_accumulation(statement) if state.loops else None
    write = _resolve_target(state, statement, accumulation.total) if accumulation else None
    if accumulation is None or write is None:
        return None
    operator, variable = accumulation.operator, write.variable
    terms = [translate_expression(state, term) for _, term in accumulation.terms]
    operands = [*terms, *write.subscripts, state.frame.control, state.frame.jump_control]
    total = track_sources(state, derive_value(variable.value.expression, operands))
    loops = frozenset(state.loops) - variable.reset_loops
    rows = _find_summed_rows(state, total, write.subscripts, loops)
    rows = {
        row for row in rows if not is_stored_by_unit(state, row, variable.declared_axes, write.subscripts)
    }
    if not rows or (operator == "*" and terms[0].type.rank):
        return None

    total = replace(mark_reduced(total, UNTRACED), rows=total.rows - rows, loops=total.loops | loops)
    if any(subscript.rows for subscript in write.subscripts):
        total = total.add_traits(Trait.SUBSET)  # Each element receives the rows of one group.
    real_terms = [term.to_real() for term in terms]
    weight, term_dependencies = _compute_joint_weight(state, rows), merge_dependencies(*real_terms)
    failure = term_dependencies.failure if weight else state.describe_failure(statement, UNTRACED_ROWS)
    if (Trait.SUBSET | Trait.FIXED_DIVISOR) in total.traits:
        failure = failure or state.describe_failure(
            statement, f"divides by a fixed number that {MAY_COUNT_SUBSET}"
        )
    if any(includes_weights(state, term_dependencies, row.axis) for row in rows):
        weight = ast.IntLiteral(1)
    is_by_group = write.subscripts or len(loops) < len(state.loops)
    if operator == "+" and is_by_group and Trait.GROUP_DIVISOR not in total.traits:
        total = total.add_traits(Trait.GROUP_SUM)
    if Trait.REDUCES_SIMULATED in total.traits:
        if operator in ("max", "min"):
            total = total.add_traits(Trait.SINGLE_SIMULATION)
        if not state.interpreter.calls:
            total = replace(total, traits=total.traits & ~Trait.REDUCES_SIMULATED)
            if weight and operator not in ("max", "min"):
                weight = share_weight(state, weight)

    if write.symbol.type.base == "int":
        kind = CountKind.SIZE if operator in ("max", "min") else CountKind.SUM
        count = WeightedCount(get_count_variable(state, write.symbol), kind, failure)
        total = replace(total, count=count, is_position=operator == "+")
        weighted_target = write.apply_subscripts(count.expression)
        statements = [_create_integer_update(write.target, operator, _sum_values(accumulation, terms))]
    else:
        total, weighted_target = total.add_failure(failure), write.target
        statements = [] if weight else [statement]
    if weight:
        term = _sum_values(accumulation, real_terms)
        statements.insert(
            0, build_statement(_WEIGHTED_UPDATES[operator], total=weighted_target, weight=weight, term=term)
        )

    dimensions = dict(enumerate(write.free_dimensions))
    axes = {
        dimensions[index]: axis for term in terms for index, axis in term.axes.items() if index in dimensions
    }
    total = write.distribute_rows(
        replace(total, axes=axes, traits=total.traits & ~(Trait.FIXED_DIVISOR | Trait.GROUP_DIVISOR))
    )
    row_loops = frozenset(filter(None, (state.find_innermost_loop(row.loops) for row in rows)))
    write.store_value(
        join_values(total, variable.value), partial_sum_loops=variable.partial_sum_loops | row_loops
    )
    return [*write.tracker_updates, *([statement] if write.is_fixed else statements)]


def _sum_values(accumulation: _Accumulation, values: Sequence[Value]) -> Expr:
    return sum_terms(
        [(sign, value.expression) for (sign, _), value in zip(accumulation.terms, values, strict=True)]
    )


def _create_integer_update(total: Expr, operator: str, term: Expr) -> Stmt:
    """Return the unweighted update. The integer itself goes on counting rows, for use in sizes and subscripts."""
    if operator in ("max", "min"):
        return ast.Assign(total, "=", ast.Call(operator, (total, term)))
    return ast.Assign(total, f"{operator}=", term)


def _find_summed_rows(state: State, total: Value, subscripts: Sequence[Value], loops: Set[Loop]) -> set[Row]:
    """Return the rows that change over `loops` while the assigned element stays the same."""
    rows, fixed_loops = {row for row in total.rows if row.loops & loops}, total.fixed_loops
    if Trait.FIXED_ROWS in total.traits:
        rows = {row for row in rows if any(source.loops == row.loops for source in total.sources)}
        fixed_loops = total.loops
    # A loop over fixed rows or over group effects takes no weight, even around a loop over the sample.
    for loop in loops - fixed_loops - {state.find_innermost_loop(row.loops) for row in rows}:
        # `count += 1` reads no row, but runs once for each.
        if loop and (row := state.get_iteration_row(loop)):
            rows.add(row)
    # Each row has its group's weight already.
    rows = {row for row in rows if row.axis.key not in state.group_axis_keys} or rows
    indices = [subscript for subscript in subscripts if subscript.type.is_scalar]
    return {
        row for row in rows if not any(is_injective_index(index, row, row.loops & loops) for index in indices)
    }


def _compute_joint_weight(state: State, rows: Set[Row]) -> Expr | None:
    """Return one row's weight, or the product of weights for independent nested loops, as over all pairs of rows."""
    weights: list[Any] = [row.weight for row in sorted(rows, key=lambda row: row.key)]
    if None in weights:
        return None
    if len(rows) > 1:
        loops = {loop for row in rows if (loop := state.find_innermost_loop(row.loops))}
        is_triangular = any(symbol.scope == "loop" for loop in loops for symbol in find_header_symbols(loop))
        control_traits = state.frame.control.traits | state.frame.jump_control.traits
        if len(loops) < len(rows) or is_triangular or Trait.COMPARES_POSITIONS in control_traits:
            return None
    return reduce(lambda product, weight: ast.Binary("*", product, weight), weights)
