"""Expressions: the dispatch on their form, variables, and operators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node
from bbstan.frontend.rewriting import build_expression, rewrite_expression
from bbstan.frontend.types import COMPARISON_OPERATORS, INT, MATRIX, UNKNOWN
from bbstan.transforms.outputs.builtins import create_builtin_call, translate_builtin
from bbstan.transforms.outputs.divisors import check_divisor, find_divisor_counts
from bbstan.transforms.outputs.functions import translate_user_call
from bbstan.transforms.outputs.indexing import create_slice, translate_index, transpose_value
from bbstan.transforms.outputs.reductions import translate_product
from bbstan.transforms.outputs.sample_data import (
    describes_latent_rows,
    find_row_group,
    record_normaliser,
    track_sources,
)
from bbstan.transforms.outputs.simulation import mark_simulated_reduction
from bbstan.transforms.outputs.state import NEEDS_INTEGER, NO_WEIGHTED_FORM, ORDER_DEPENDENT, State, Variable
from bbstan.transforms.outputs.units import assign_rows_to_units, holds_group_means
from bbstan.transforms.outputs.values import (
    ANY_PARAMETER,
    ANY_RANDOM_NUMBER,
    CONSTANT,
    UNTRACED,
    CountKind,
    Trait,
    Value,
    WeightedCount,
    compute_key,
    derive_count,
    derive_elementwise,
    derive_value,
    get_expressions,
    merge_dependencies,
    shift_axes,
)

DIVISION_OPERATORS = ("/", "./", "%/%")


def translate_expression(state: State, node: Expr) -> Value:
    """Return the abstract value of an expression of the original program."""
    state.interpreter.count_steps(node)
    value = assign_rows_to_units(state, track_sources(state, _translate_node(state, node)))
    value = mark_simulated_reduction(state, value)
    if state.is_back_transform(node):
        return Value(rewrite_expression(node, _add_builtin_type), loops=value.loops)
    value = state.check_rescaling_conflict(value, node)
    return _attach_count(state, node, value) if value.type.is_scalar or isinstance(node, ast.Name) else value


def _add_builtin_type(_: Node, node: Node) -> Node:
    if isinstance(node, ast.Call) and node.definition is None:
        return create_builtin_call(node.function, node.arguments)
    return node


def mark_grid(state: State, value: Value) -> Value:
    """A row's index is not sample data. Read as a real number, as in `n * step`, it is a point of a fixed grid."""
    is_index = (
        value.is_position and not value.count and not value.loops.isdisjoint(state.frame.iteration_rows)
    )
    return value.add_traits(Trait.FIXED_ROWS) if is_index and Trait.WEIGHTED not in value.traits else value


def _fix_operands(state: State, nodes: Sequence[Expr], operands: Sequence[Value]) -> Sequence[Value]:
    """Beside fixed rows and no sample data, `N` and `rep_vector(1, N)` refer to those rows, and take no weights."""
    if not any(operand.is_fixed_rows for operand in operands):
        return operands
    combined = merge_dependencies(*operands)
    is_poststratified = describes_latent_rows(state, combined) and any(
        operand.is_fixed_rows and not state.fixed_data.isdisjoint(operand.reads) for operand in operands
    )
    if combined.sources and not is_poststratified and not holds_group_means(state, operands):
        return operands
    fixed_operands = []
    for node, operand in zip(nodes, operands, strict=True):
        if Trait.WEIGHTED not in operand.to_real().traits and Trait.GROUP_SUM not in combined.traits:
            expression = operand.expression
            if state.uses_generated_names(expression):
                expression = rewrite_expression(node, _add_builtin_type)
            traits = operand.traits & ~Trait.READS_SIZE
            operand = replace(operand, expression=expression, count=None, length_of=None, traits=traits)
        fixed_operands.append(
            replace(operand, axes={}, rows=frozenset(), sources=frozenset(), is_sorted=False)
        )
    return fixed_operands


def _attach_count(state: State, node: Expr, value: Value) -> Value:
    """Give a weighted count to an expression that is a number of rows, or a subset's size within a divisor."""
    may_be_size = bool(node.symbols) and all(symbol.is_data for symbol in node.symbols)
    if not may_be_size and not state.frame.divisor_counts:
        return value
    key = compute_key(rewrite_expression(node, _to_integer_literal))
    if count := state.frame.divisor_counts.get(key):
        if key in state.count_meanings:
            state.assumed_counts[key] = state.count_meanings[key]
        return replace(value, count=count).convert_to(value.type)
    if may_be_size and (axis := find_row_group(state, key)):
        return replace(value, length_of=axis, count=WeightedCount(axis.weight_sum, CountKind.SIZE))
    return value


def _to_integer_literal(_: Node, node: Node) -> Node:
    """Rewrite `15.0` as `15`, so that it matches the length of a slice."""
    if isinstance(node, ast.RealLiteral) and node.value.is_integer():
        return ast.IntLiteral(int(node.value))
    return node


def _translate_node(state: State, node: Expr) -> Value:
    match node:
        case ast.Name() if node.symbol and node.symbol in state.store:
            return _read_variable(state, node, state.store[node.symbol])
        case ast.Binary(operator, left, right):
            return translate_operation(state, node, operator, left, right)
        case ast.Slice(low, high):
            return create_slice(*(translate_expression(state, end) if end else None for end in (low, high)))
        case ast.Call("inv", (divisor,)):
            operands = [_translate_divisor(state, divisor, CONSTANT)]
        case _:
            children: Any = node.children
            operands = [translate_expression(state, child) for child in children]
            if not isinstance(node, ast.Call) or not node.definition:
                operands = list(_fix_operands(state, children, operands))
    match node:
        case ast.Call():
            return _translate_call(state, node, operands)
        case ast.Index():
            return translate_index(state, node, operands[0], operands[1:])
        case ast.Transpose():
            return transpose_value(operands[0])
        case ast.Unary("!"):
            condition = to_condition(operands[0])
            return derive_value(ast.Unary("!", condition.expression), [condition])
        case ast.Unary(operator):
            return _combine_operands(lambda parts: ast.Unary(operator, *parts), operands)
        case ast.Conditional():
            return _combine_operands(
                lambda parts: ast.Conditional(*parts), [to_condition(operands[0]), *operands[1:]]
            )
        case ast.ArrayLiteral() | ast.RowLiteral():
            container = _combine_operands(type(node), operands)
            return replace(container, axes=shift_axes(container.axes, 1))
        case ast.TupleLiteral():
            axes = {0: UNTRACED} if any(operand.axes for operand in operands) else {}
            value = derive_value(ast.TupleLiteral(get_expressions(operands)), operands, axes=axes)
            has_count = any(
                operand.count and operand.count.kind is not CountKind.SIZE for operand in operands
            )
            return state.mark_unweightable(value, node, NEEDS_INTEGER) if has_count else value
        case ast.Member(_, position):
            member = ast.Member(operands[0].expression, position)
            axes = dict.fromkeys(range(member.type.rank), UNTRACED) if operands[0].axes else {}
            return derive_value(member, operands, axes=axes)
    return Value(node, is_position=isinstance(node, ast.IntLiteral))


def _read_variable(state: State, node: ast.Name, variable: Variable) -> Value:
    """Return a variable's value. Within a loop over rows, a partial sum or a carried value cannot be weighted."""
    value = replace(variable.value, expression=node, reads=variable.value.reads | {variable.symbol})
    value = value.convert_to(node.type)
    if variable.carried_loops:
        value = state.mark_unweightable(
            value, node, f"carries a value from row to row, so it {ORDER_DEPENDENT}"
        )
    if variable.partial_sum_loops:
        failure = state.describe_failure(node, f"is read before its sum is complete, so it {ORDER_DEPENDENT}")
        if value.count is None:
            return value.add_failure(failure)
        return replace(value, count=replace(value.count, failure=value.count.failure or failure))
    return value


def _translate_call(state: State, node: ast.Call, arguments: Sequence[Value]) -> Value:
    if node.definition and not node.is_reduce_sum:
        value = translate_user_call(state, node, node.definition, arguments)
    else:
        value = translate_builtin(state, node, arguments)
    return (
        replace(value, reads=value.reads | {ANY_RANDOM_NUMBER}) if node.function.endswith("_rng") else value
    )


def to_condition(value: Value) -> Value:
    """Return a number as a condition. A weighted sum is true if it is not zero."""
    if value.count is None or value.count.kind is CountKind.SIZE:
        return replace(value, count=None)
    real = value.to_real()
    return replace(real, expression=build_expression("$count != 0", count=real.expression))


def _combine_operands(create_node: Callable[[tuple[Expr, ...]], Expr], operands: Sequence[Value]) -> Value:
    """Translate an elementwise operation. If it gives an integer, its weighted count is computed beside it."""
    real_operands = [operand.to_real() for operand in operands]
    expression, real_expression = (
        create_node(get_expressions(operands)),
        create_node(get_expressions(real_operands)),
    )
    if expression.type.base != "int":
        return derive_elementwise(real_expression, real_operands)
    return derive_elementwise(expression, operands, count=derive_count(real_expression, operands))


def _translate_divisor(state: State, node: Expr, dividend: Value) -> Value:
    frame, outer_counts = state.frame, state.frame.divisor_counts
    frame.divisor_counts = {**outer_counts, **find_divisor_counts(state, node, dividend)}
    divisor = translate_expression(state, node)
    frame.divisor_counts = outer_counts
    if Trait.FULL_DATA_TRIALS in dividend.traits and divisor.has_count(CountKind.SUM):
        return Value(node, loops=divisor.loops, reads=divisor.reads)
    record_normaliser(state, node, dividend, divisor)
    return check_divisor(state, node, dividend, divisor)


def translate_operation(state: State, node: Node, operator: str, left_node: Expr, right_node: Expr) -> Value:
    """Translate a binary operation. `node` is that expression, or a compound assignment."""
    left = translate_expression(state, left_node)
    if operator in DIVISION_OPERATORS:
        right = _translate_divisor(state, right_node, left)
    else:
        right = translate_expression(state, right_node)
    if ast.Binary(operator, left.expression, right.expression).type.base != "int":
        left, right = mark_grid(state, left), mark_grid(state, right)
    left, right = _fix_operands(state, [left_node, right_node], [left, right])
    if operator in ("&&", "||"):
        left, right = to_condition(left), to_condition(right)
    elif operator in COMPARISON_OPERATORS:
        left, right = _convert_compared_operands(left, right)
        if Trait.REDUCES_SIMULATED in left.traits | right.traits:
            left = left.add_traits(Trait.SINGLE_SIMULATION)
        if state.loops and any(
            ANY_PARAMETER in side.reads or Trait.WEIGHTED in side.traits for side in (left, right)
        ):
            state.frame.compares_parameters = True
    expression = ast.Binary(operator, left.expression, right.expression)
    if expression.type.base == "int":
        return _translate_integer_operation(expression, left, right)
    left, right = left.to_real(), right.to_real()
    expression = ast.Binary(operator, left.expression, right.expression)
    is_linear_solve = operator == "\\" or (operator == "/" and right.type == MATRIX)
    if (is_linear_solve or expression.type == UNKNOWN) and (left.axes or right.axes):
        return state.mark_unweightable(derive_value(expression, [left, right]), node, NO_WEIGHTED_FORM)
    if operator == "*" and left.type.rank and right.type.rank:
        return translate_product(state, node, expression, left, right)
    value = derive_elementwise(expression, [left, right])
    if operator not in DIVISION_OPERATORS or not (right.loops or right.type.rank):
        return value
    if Trait.WEIGHTED not in right.traits:
        value = value.add_traits(Trait.RATIO) if left.sources else value
        if Trait.FIXED_ROWS in value.traits and holds_group_means(state, [value]):
            return replace(value, sources=frozenset())  # As in `share[j] * total[j] / size[j]`.
        return value
    # A divisor that varies by group cancels the group's weight.
    value = replace(value, traits=value.traits & ~Trait.GROUP_SUM)
    return value.add_traits(Trait.GROUP_DIVISOR | Trait.RATIO) if left.sources else value


def _convert_compared_operands(left: Value, right: Value) -> tuple[Value, Value]:
    """Sizes and loop counters are compared as integers. Any other count is compared in its weighted form."""
    has_only_sizes = all(
        side.type == INT
        and (not side.count or side.has_count(CountKind.SIZE))
        and Trait.WEIGHTED not in side.traits
        for side in (left, right)
    )
    is_counter = [side.is_position and bool(side.loops) for side in (left, right)]
    if not has_only_sizes and not any(is_counter):
        return left.to_real(), right.to_real()
    if all(is_counter):
        left = left.add_traits(Trait.COMPARES_POSITIONS)

    def drop_count(side: Value) -> Value:
        # The number of rows selected so far depends on their order.
        failure = side.count.failure if side.count and Trait.SUBSET in side.traits else None
        return replace(side, count=None).add_failure(failure)

    return drop_count(left), drop_count(right)


def _translate_integer_operation(expression: ast.Binary, left: Value, right: Value) -> Value:
    operator, count = expression.operator, None
    if left.count or right.count:
        a, b = left.to_real().expression, right.to_real().expression
        real_expression: Expr = ast.Binary(operator, a, b)
        if operator in DIVISION_OPERATORS:
            # The factor allows for a sum of weights that falls short of a whole number by rounding error.
            real_expression = build_expression("trunc(1.000000000001 * $a / $b)", a=a, b=b)
        elif operator == "%":
            real_expression = ast.Call("fmod", (a, b))
        count = derive_count(real_expression, [left, right])
    if count and operator == "%":
        count = replace(
            count, kind=CountKind.SUM
        )  # A test for an even number of rows must read the weighted count.
    is_position = operator in ("+", "-", "*") and left.is_position and right.is_position
    return derive_elementwise(expression, [left, right], count=count, is_position=is_position)
