"""Subscripts, and the functions that select or rearrange elements.

The same selection, made from the weights, gives the weights of the selected observations.
"""

from collections.abc import Sequence
from dataclasses import replace

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr
from bbstan.frontend.rewriting import build_expression
from bbstan.frontend.signatures import split_names
from bbstan.frontend.types import MATRIX, ROW_VECTOR, VECTOR
from bbstan.transforms.outputs.reductions import flatten_axes, mark_subset, translate_order_statistic
from bbstan.transforms.outputs.state import NEEDS_INTEGER, State
from bbstan.transforms.outputs.units import find_unit_row
from bbstan.transforms.outputs.values import (
    ANY_RANDOM_NUMBER,
    CONSTANT,
    FULL_SLICE,
    UNTRACED,
    Axes,
    CountKind,
    Row,
    RowAxis,
    SignedTerm,
    Trait,
    Value,
    align_axes,
    compute_key,
    derive_value,
    get_expressions,
    shift_axes,
    split_terms,
    sum_terms,
)

_UNTRACED_FUNCTIONS = split_names("""
    to_matrix to_array_2d block sub_row diagonal diag_matrix add_diag quad_form_diag gp_exp_quad_cov
    gp_dot_prod_cov gp_exponential_cov gp_matern32_cov gp_matern52_cov gp_periodic_cov
""")
"""Each element of the result comes from one or two rows, but the translation does not trace which."""


def create_slice(low: Value | None, high: Value | None) -> Value:
    expression = ast.Slice(low.expression if low else None, high.expression if high else None)
    length_of = high.length_of if high and _starts_at_one(expression) else None
    return derive_value(
        expression, [end for end in (low, high) if end], is_position=True, length_of=length_of
    )


def is_full_slice(subscript: Expr) -> bool:
    return isinstance(subscript, ast.Slice) and _starts_at_one(subscript) and subscript.high is None


def _starts_at_one(subscript: ast.Slice) -> bool:
    return subscript.low is None or (isinstance(subscript.low, ast.IntLiteral) and subscript.low.value == 1)


def restrict_axis(axis: RowAxis, subscript: Value) -> RowAxis:
    """Return what remains of an axis after a slice or an array of indices."""
    expression = subscript.expression
    if is_full_slice(expression) or (subscript.length_of and subscript.length_of.key == axis.key):
        return axis
    return axis.select_rows(lambda weights: ast.Index(weights, (expression,)), _compute_length(expression))


def _compute_length(subscript: Expr) -> Expr | None:
    """Return a slice's length as a program would write it: `n - m` for `m + 1:n`, or `n` for `i:i + n - 1`."""
    if not isinstance(subscript, ast.Slice) or subscript.high is None:
        return None
    if subscript.low is None or _starts_at_one(subscript):
        return subscript.high
    negated_low = [("+" if sign == "-" else "-", term) for sign, term in split_terms(subscript.low)]
    constant, terms = 1, list[SignedTerm]()
    for sign, term in [*split_terms(subscript.high), *negated_low]:
        opposites = [
            other for other in terms if other[0] != sign and compute_key(other[1]) == compute_key(term)
        ]
        if isinstance(term, ast.IntLiteral):
            constant += term.value if sign == "+" else -term.value
        elif opposites:
            terms.remove(opposites[0])
        else:
            terms.append((sign, term))
    if not terms and subscript.symbols:
        return (
            None  # A literal in a divisor equals the width of a window such as `n - 1:n` too often by chance.
        )
    if constant or not terms:
        terms.append(("-" if constant < 0 else "+", ast.IntLiteral(abs(constant))))
    return sum_terms(terms)


def translate_index(state: State, node: ast.Index, base: Value, subscripts: Sequence[Value]) -> Value:
    """Translate `base[subscripts]`. On a row axis, a single index selects a row and a multiple index a subset."""
    is_single = [subscript.type.is_scalar for subscript in subscripts]
    if base.is_sorted and is_single == [True] and not _may_visit_every_element(state, subscripts[0]):
        return translate_order_statistic(state, base, subscripts[0])
    base_axes = base.axes
    if 0 in base_axes and base_axes[0].is_per_element:
        base_axes = _select_series(base_axes[0], subscripts)
    axes: dict[int, RowAxis] = {}
    rows, operands = set(), [base]
    for dimension in range(max(len(subscripts), max(base_axes, default=-1) + 1)):
        axis, result_dimension = base_axes.get(dimension), dimension - sum(is_single[:dimension])
        subscript = subscripts[dimension] if dimension < len(subscripts) else FULL_SLICE
        if subscript.has_count(CountKind.SUM) and Trait.WEIGHTED in subscript.traits and not subscript.loops:
            subscript = state.mark_unweightable(subscript, node, NEEDS_INTEGER)
        if unit_row := find_unit_row(state, axis, subscript):
            rows.add(unit_row)
            operands.append(replace(subscript, rows=frozenset(), traits=Trait.NONE))
            continue
        if axis and not subscript.is_position and (not base.sources or axis.key in state.group_axis_keys):
            axis = None  # A lookup in a covariate of the groups runs along the sample only if its subscript does.
            subscript = subscript.add_traits(Trait.NONE if subscript.sources else Trait.FIXED_ROWS)
        if axis is None:
            if 0 in subscript.axes:  # A lookup such as `alpha[group]` runs along the rows of its subscript.
                axes[result_dimension] = subscript.axes[0]
            operands.append(subscript)
            continue
        if ANY_RANDOM_NUMBER in subscript.reads:
            subscript = state.mark_unweightable(
                subscript, node, "selects rows at random, ignoring their weights"
            )
        if not subscript.type.is_scalar:
            axes[result_dimension] = restrict_axis(axis, subscript)
        elif subscript.loops:
            rows.add(Row(subscript.loops, axis, subscript.expression))
            operands.append(mark_subset(CONSTANT, _find_visited_rows(state, axis, subscript.expression)))
        traits = Trait.NONE if subscript.is_position else Trait.REORDERED | Trait.SUBSET
        operands.append(replace(subscript, rows=frozenset(), traits=traits))
    for row in rows:
        state.record_row(row)
    indices = get_expressions(subscripts)
    count = base.count and replace(base.count, expression=ast.Index(base.count.expression, indices))
    value = derive_value(ast.Index(base.expression, indices), operands, axes=axes, count=count)
    if base.is_fixed_rows and not value.sources:
        value = replace(
            value, fixed_loops=value.fixed_loops | value.loops.intersection(state.frame.iteration_rows)
        )
    return value.add_rows(rows)


def _find_visited_rows(state: State, axis: RowAxis, index: Expr) -> RowAxis:
    """Return the part of `axis` that `index` visits, if it is a loop variable with known bounds."""
    if isinstance(index, ast.Name) and index.symbol in state.frame.loop_ranges and not axis.is_subset:
        return restrict_axis(axis, state.frame.loop_ranges[index.symbol])
    return axis


def _may_visit_every_element(state: State, subscript: Value) -> bool:
    is_while_counter = any(isinstance(loop, ast.While) and loop in subscript.loops for loop in state.loops)
    has_loop_variable = any(symbol.scope == "loop" for symbol in subscript.expression.symbols)
    return is_while_counter or has_loop_variable or bool(subscript.rows)


def _select_series(axis: RowAxis, subscripts: Sequence[Value]) -> Axes:
    """Return the axes of data with per-element weights, where a single index selects one row or column of them."""
    for dimension, subscript in enumerate(subscripts[:2]):
        if subscript.type.is_scalar:
            template, length = ("$w[:, $i]", None) if dimension else ("$w[$i]'", axis.length)
            break
    else:
        return {0: UNTRACED, 1: UNTRACED}
    series = axis.map_weights(
        lambda weights: build_expression(template, w=weights, i=subscript.expression),
        length=length,
        is_subset=True,
    )
    return {1 - dimension: series}


def transpose_value(value: Value) -> Value:
    axes = value.axes
    if value.type == MATRIX:
        axes = {1 - dimension: axis for dimension, axis in shift_axes(axes, 0).items()}
    return replace(value, expression=ast.Transpose(value.expression), axes=axes)


def translate_reshaping(state: State, function: str, call: Value, arguments: Sequence[Value]) -> Value | None:
    """Return `call` with its row axes, or None if the function does not select or rearrange elements."""
    if function == "transpose":
        return transpose_value(arguments[0])
    if function in ("segment", "row", "sub_col", "block") and (
        unit_row := find_unit_row(state, arguments[0].axes.get(0), arguments[1])
    ):
        state.record_row(unit_row)
        return call.add_rows([unit_row])
    if function in ("row", "col", "sub_col") and arguments[0].axes:
        return _translate_row_or_column(state, function, call, arguments)
    if function.startswith(("one_hot_", "linspaced_")):
        return call.add_traits(Trait.FIXED_ROWS)
    axes = _find_constructor_axes(function, arguments)
    if not axes and any(argument.axes for argument in arguments):
        axes = _find_selection_axes(function, arguments) or _find_concatenation_axes(
            function, call, arguments
        )
        if not axes and function in _UNTRACED_FUNCTIONS:
            axes = dict.fromkeys(range(call.type.rank or 2), UNTRACED)
    if not axes:
        return None
    return replace(call, axes=axes).add_traits(Trait.REORDERED if function == "reverse" else Trait.NONE)


def _find_constructor_axes(function: str, arguments: Sequence[Value]) -> Axes:
    """A container that is constructed with the size of the rows runs along them."""
    if function.startswith(("ones_", "zeros_", "uniform_simplex")):
        return {0: arguments[0].length_of} if arguments[0].length_of else {}
    if not function.startswith("rep_"):
        return {}
    element, *sizes = arguments
    offset = 1 if function == "rep_matrix" and element.type == VECTOR else 0
    axes = {offset + dimension: size.length_of for dimension, size in enumerate(sizes) if size.length_of}
    return axes | shift_axes(element.axes, 0 if offset else len(sizes))


def _find_selection_axes(function: str, arguments: Sequence[Value]) -> Axes:
    container, bounds = arguments[0], get_expressions(arguments[1:])
    if function in ("to_vector", "to_row_vector", "to_array_1d") and not bounds:
        return {
            0: flatten_axes(container, is_row_major=function == "to_array_1d" and container.type != MATRIX)
        }
    if function in ("to_matrix", "to_array_2d") and not bounds:
        return shift_axes(container.axes, 1) if container.type == ROW_VECTOR else container.axes
    if function not in ("head", "tail", "segment", "reverse"):
        return {}
    axes = dict(container.axes)
    if 0 in axes:
        length = bounds[-1] if bounds else None
        axes[0] = axes[0].select_rows(lambda weights: ast.Call(function, (weights, *bounds)), length)
    return axes


def _find_concatenation_axes(function: str, call: Value, arguments: Sequence[Value]) -> Axes:
    if function in ("diag_pre_multiply", "diag_post_multiply"):
        left, right = arguments
        return align_axes(
            left.axes, right.axes if function == "diag_pre_multiply" else shift_axes(right.axes, 1)
        )
    if function not in ("append_row", "append_col", "append_array"):
        return {}
    dimension = 1 if function == "append_col" and call.type == MATRIX else 0
    operand_axes = [
        shift_axes(argument.axes, 1 if argument.type == ROW_VECTOR and call.type == MATRIX else 0)
        for argument in arguments
    ]
    axes = align_axes(*operand_axes)
    if dimension in axes:
        head, tail = (operand.get(dimension, UNTRACED).weights for operand in operand_axes)
        axes[dimension] = RowAxis(ast.Call("append_row", (head, tail))) if head and tail else UNTRACED
    return axes


def _translate_row_or_column(state: State, function: str, call: Value, arguments: Sequence[Value]) -> Value:
    """Translate `row(X, i)`, `col(X, j)` or `sub_col(X, i, j, length)`."""
    axes, index = shift_axes(arguments[0].axes, 0), arguments[2 if function == "sub_col" else 1]
    indexed_axis, result_axis = (
        (axes.get(0), axes.get(1)) if function == "row" else (axes.get(1), axes.get(0))
    )
    if result_axis and function == "sub_col":
        _, start, _, length = get_expressions(arguments)
        result_axis = result_axis.select_rows(
            lambda weights: ast.Call("segment", (weights, start, length)), length
        )
    if indexed_axis and index.loops:
        row = Row(index.loops, indexed_axis, index.expression)
        state.record_row(row)
        call = call.add_rows([row])
    return replace(call, axes={0: result_axis} if result_axis else {})
