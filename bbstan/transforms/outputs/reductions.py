"""The weighted forms of Stan's reductions. Each equals the original on rows repeated by whole-number weights.

In these functions, `call` is the value of the call with its arguments translated but no weights applied.
"""

from collections.abc import Sequence
from dataclasses import replace

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, has_rng_call
from bbstan.frontend.rewriting import build_expression, build_statements, create_type_spec
from bbstan.frontend.signatures import get_argument_ranks, normalize_density_name
from bbstan.frontend.types import MATRIX, REAL, ROW_VECTOR, VECTOR
from bbstan.transforms.outputs.stan_functions import (
    WEIGHTED_REDUCTIONS,
    bind_argument,
    call_library,
    define_function,
)
from bbstan.transforms.outputs.state import ORDER_DEPENDENT, UNTRACED_ROWS, State
from bbstan.transforms.outputs.values import (
    UNTRACED,
    CountKind,
    RowAxis,
    Trait,
    Value,
    WeightedCount,
    align_axes,
    derive_elementwise,
    derive_value,
)

_BINARY_REDUCTIONS = {
    "dot_product": ("sum", ".*"),
    "squared_distance": ("dot_self", "-"),
    "distance": ("norm2", "-"),
}
"""Each is a reduction of one vector, applied to the result of an elementwise operator."""


def mark_reduced(value: Value, axis: RowAxis, expression: Expr | None = None) -> Value:
    """Return `value` as a weighted reduction along `axis`, with a new expression if one is given."""
    traits = (value.traits | Trait.WEIGHTED) & ~(
        Trait.INCLUDES_WEIGHTS | Trait.SIMULATED | Trait.FIXED_ROWS | Trait.GROUP_SUM
    )
    if Trait.SIMULATED in value.traits:
        traits |= Trait.REDUCES_SIMULATED
    return mark_subset(replace(value, expression=expression or value.expression, traits=traits), axis)


def includes_weights(state: State, value: Value, axis: RowAxis) -> bool:
    """Return True if the elements along `axis` are multiplied by their weights already."""
    is_group_sum = Trait.GROUP_SUM in value.traits and axis.key in state.group_axis_keys
    return is_group_sum or Trait.INCLUDES_WEIGHTS in value.traits


def mark_subset(value: Value, axis: RowAxis) -> Value:
    """If `axis` is a subset of the rows, record it in case the value is divided by its length."""
    if not axis.is_subset:
        return value
    subsets = value.summed_subsets | {axis} if axis.length else value.summed_subsets
    return replace(value, traits=value.traits | Trait.SUBSET, summed_subsets=subsets)


def flatten_axes(value: Value, is_row_major: bool = False) -> RowAxis:
    """Return the single axis of a container's elements, by default in the column-major order of `to_vector`."""
    axes = value.axes
    if len(axes) == 2 and 0 in axes and axes[0].is_per_element and axes[0] == axes.get(1):
        return axes[0].map_weights(
            lambda weights: ast.Call("to_vector", (ast.Transpose(weights) if is_row_major else weights,))
        )
    if len(axes) != 1 or value.type.rank > 2 or value.type.base == "unknown":
        return UNTRACED
    ((dimension, axis),) = axes.items()
    if value.type.rank == 1 or axis.weights is None:
        return axis
    if Trait.SIMULATED in value.traits and has_rng_call(value.expression):
        return UNTRACED
    weights = build_expression(
        "to_vector(rep_matrix($weights, dims($container)[$other_dimension]))",
        weights=axis.weights if (dimension == 0) != is_row_major else ast.Transpose(axis.weights),
        container=value.expression,
        other_dimension=2 - dimension,
    )
    identity = build_expression(
        "flatten($rows, $dimension, $order)",
        rows=axis.identity or axis.weights,
        dimension=dimension,
        order=int(is_row_major),
    )
    return RowAxis(weights, identity, is_subset=axis.is_subset)


def _to_vector(value: Value) -> Expr:
    return value.expression if value.type == VECTOR else ast.Call("to_vector", (value.expression,))


def translate_reduction(
    state: State, node: ast.Call, call: Value, arguments: Sequence[Value]
) -> Value | None:
    """Translate a built-in function of a whole container, such as `mean`. Return None for any other function."""
    function, container = node.function, arguments[0].to_real()
    if function in _BINARY_REDUCTIONS and len(arguments) == 2:
        function, operator = _BINARY_REDUCTIONS[function]
        operands = [container, arguments[1].to_real()]
        container = derive_elementwise(ast.Binary(operator, *map(_to_vector, operands)), operands)
    elif function == "quantile":
        if arguments[1].axes:
            return None
    elif len(arguments) != 1 or function not in (*WEIGHTED_REDUCTIONS, "softmax", "log_softmax"):
        return None
    axis, vector = flatten_axes(container), _to_vector(container)
    if axis.weights is None:
        return state.mark_unweightable(call, node, UNTRACED_ROWS)

    if includes_weights(state, container, axis):
        if function == "mean":
            return mark_reduced(call, axis, build_expression("sum($x) / $n", x=vector, n=axis.weight_sum))
        if function in ("sum", "max", "min") or node.function == "dot_self":
            return mark_reduced(call, axis)
        return state.mark_unweightable(call, node, "summarises values that already include the weights")
    if function in ("softmax", "log_softmax"):
        if has_rng_call(vector):
            return state.mark_unweightable(
                call, node, "has a random argument; store that in a variable first"
            )
        logs = ast.Binary("-", vector, call_library(state, "log_sum_exp", vector, axis.weights))
        result = ast.Call("exp", (logs,)) if function == "softmax" else logs
        return replace(mark_reduced(call, axis, result), axes=container.axes)
    if function == "quantile":
        function, probabilities = "quantiles" if call.type.array_rank else "quantile", arguments[1].expression
        weighted = call_library(state, function, vector, axis.weights, probabilities, return_type=call.type)
    else:
        weighted = call_library(state, function, vector, axis.weights)
    if function in ("max", "min") and Trait.SIMULATED in call.traits:
        call = call.add_traits(Trait.SINGLE_SIMULATION)
    group_sum = (
        Trait.GROUP_SUM if function in ("sum", "dot_self") and axis.is_subset and call.loops else Trait.NONE
    )
    if call.type.base != "int":
        return mark_reduced(call, axis, weighted).add_traits(group_sum)
    # An extreme of integers stays a whole number, so it can be used wherever a size can.
    kind = CountKind.SIZE if function in ("max", "min") else CountKind.SUM
    return replace(mark_reduced(call, axis).add_traits(group_sum), count=WeightedCount(weighted, kind))


def translate_sort(state: State, node: ast.Call, call: Value, container: Value) -> Value:
    """Translate a `sort_` function. Only an order statistic of the result can be weighted."""
    result = state.mark_unweightable(call.add_traits(Trait.REORDERED), node, ORDER_DEPENDENT)
    axis = container.axes.get(0, UNTRACED)
    if call.failure or not axis.has_weight_vector or call.type.base == "int":
        return result
    if Trait.INCLUDES_WEIGHTS in call.traits or has_rng_call(container.expression):
        return result
    order = ast.Call(f"sort_indices_{node.function.removeprefix('sort_')}", (container.expression,))
    sorted_axis = axis.map_weights(lambda weights: ast.Index(weights, (order,)), is_subset=axis.is_subset)
    return replace(result, axes={0: sorted_axis}, is_sorted=True)


def translate_order_statistic(state: State, container: Value, rank: Value) -> Value:
    """Translate `container[rank]`, where `container.is_sorted`."""
    weights, rank = container.axes[0].weights, rank.to_real()
    assert weights
    expression = call_library(state, "order_statistic", _to_vector(container), weights, rank.expression)
    container = replace(container, failure=None, traits=container.traits & ~Trait.REORDERED)
    return mark_reduced(derive_value(expression, [container, rank]), UNTRACED)


def translate_product(state: State, node: Node, expression: Expr, left: Value, right: Value) -> Value:
    """Translate `left * right` for two containers, weighting the inner sum if it runs along observations."""
    if left.type == VECTOR:
        outer_axes = {**left.axes, **({1: right.axes[0]} if right.axes else {})}
        return derive_value(expression, [left, right], axes=outer_axes)
    outer_axes = {0: left.axes[0]} if left.type == MATRIX and 0 in left.axes else {}
    if right.type == MATRIX and 1 in right.axes:
        outer_axes[expression.type.rank - 1] = right.axes[1]
    product = derive_value(expression, [left, right], axes=outer_axes)
    inner_axes = (left.axes.get(left.type.rank - 1), right.axes.get(0))
    if right.type == VECTOR:
        template = "$left * ($w .* $right)"
    elif left.type == ROW_VECTOR:
        template = "($w' .* $left) * $right"
    else:
        template = "$left * diag_pre_multiply($w, $right)"
    axis = align_axes(*({0: axis} for axis in inner_axes if axis)).get(0)
    return _weight_inner_sum(state, node, product, axis, template, left, right)


def translate_dot_products(state: State, node: ast.Call, call: Value, arguments: Sequence[Value]) -> Value:
    """Translate `columns_dot_product`, `rows_dot_product` and their `_self` forms."""
    left, right = arguments[0], arguments[-1]
    axes = align_axes(left.axes, right.axes)
    if left.type == ROW_VECTOR:
        axes = {1: axes[0]}
    if node.function.startswith("columns"):
        inner_axis, outer_axis, template = axes.get(0), axes.get(1), "$w' * to_matrix($left .* $right)"
    else:
        inner_axis, outer_axis, template = axes.get(1), axes.get(0), "to_matrix($left .* $right) * $w"
    call = replace(call, axes={0: outer_axis} if outer_axis else {})
    return _weight_inner_sum(state, node, call, inner_axis, template, left, right)


def _weight_inner_sum(
    state: State, node: Node, product: Value, axis: RowAxis | None, template: str, left: Value, right: Value
) -> Value:
    """Replace a product that sums along `axis` by its weighted form, `template`."""
    if axis is None:
        return product
    if not axis.has_weight_vector:
        return state.mark_unweightable(product, node, UNTRACED_ROWS)
    if includes_weights(state, product, axis):
        return mark_reduced(product, axis)
    weighted = build_expression(template, w=axis.weights, left=left.expression, right=right.expression)
    return mark_reduced(product, axis, weighted)


def translate_vectorised_density(
    state: State, node: ast.Call, call: Value, arguments: Sequence[Value]
) -> Value:
    """Translate a vectorised log density or log cdf to the weighted sum of its terms."""
    not_a_sum = state.mark_unweightable(call, node, "is not a sum over the observations")
    ranks = get_argument_ranks(node.family, len(arguments))
    has_unknown_type = any(argument.type.base in ("unknown", "tuple") for argument in arguments)
    if ranks is None or node.suffix == "cdf" or has_unknown_type:
        return not_a_sum
    axes = align_axes(*(argument.axes for argument in arguments))
    # A GLM accepts a matrix of one row where it would not accept a row vector.
    row_template = "$x[n:n]" if node.family.endswith("_glm") else "$x[n]"
    bindings, term_arguments = [], []
    for number, (argument, rank) in enumerate(zip(arguments, ranks, strict=True)):
        is_vectorised = argument.type.rank > rank
        if set(axes) != {0} or (argument.axes and not is_vectorised):
            return not_a_sum
        bindings.append(bind_argument(f"x{number}", argument.expression, argument.type))
        term_arguments.append(build_expression(row_template if is_vectorised else "$x", x=f"x{number}"))
    if axes[0].weights is None or Trait.INCLUDES_WEIGHTS in call.traits:
        return state.mark_unweightable(call, node, UNTRACED_ROWS)
    bindings.append(bind_argument("w", axes[0].weights, VECTOR))
    body = build_statements(
        "vector[rows(w)] terms; for (n in 1:rows(w)) terms[n] = $term; return dot_product(w, terms);",
        term=ast.Call(normalize_density_name(node.function), tuple(term_arguments)),
    )
    name = state.create_name("terms", node, REAL).name
    total = mark_reduced(call, axes[0], define_function(state, name, create_type_spec(REAL), bindings, body))
    return total.add_traits(Trait.GROUP_SUM) if axes[0].is_subset and call.loops else total
