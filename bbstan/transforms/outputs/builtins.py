"""Calls of Stan's built-in functions."""

from collections.abc import Sequence
from dataclasses import replace

from bbstan.frontend import ast, signatures
from bbstan.frontend.ast import Expr
from bbstan.frontend.rewriting import build_expression
from bbstan.frontend.signatures import split_names
from bbstan.frontend.types import INT, INT_ARRAY, MATRIX, REAL, ROW_VECTOR, UNKNOWN, VECTOR, Type
from bbstan.transforms.outputs import reductions
from bbstan.transforms.outputs.indexing import translate_reshaping, transpose_value
from bbstan.transforms.outputs.simulation import is_in_row_loop
from bbstan.transforms.outputs.state import NEEDS_INTEGER, NO_WEIGHTED_FORM, ORDER_DEPENDENT, State
from bbstan.transforms.outputs.values import (
    UNTRACED,
    CountKind,
    Row,
    Trait,
    TypedCall,
    Value,
    WeightedCount,
    align_axes,
    derive_count,
    derive_value,
    get_expressions,
)

_VALUE_THEN_SIZES = split_names("""
    rep_vector rep_row_vector rep_matrix rep_array to_matrix matrix_power head tail segment col row sub_col sub_row
    block rank
""")
"""Functions whose arguments after the first are sizes or indices."""
_SIZES_ONLY = ("ones_", "zeros_", "one_hot_", "linspaced_", "csr_", "identity_matrix", "uniform_simplex")
"""The prefixes of the functions whose integer arguments are all sizes or indices."""
_MULTIVARIATE_FAMILIES = {
    VECTOR: "dirichlet multi_normal multi_normal_cholesky multi_normal_prec multi_student_t multi_student_t_cholesky",
    MATRIX: "lkj_corr lkj_corr_cholesky wishart wishart_cholesky inv_wishart inv_wishart_cholesky",
    INT_ARRAY: "multinomial multinomial_logit dirichlet_multinomial",
}


def translate_builtin(state: State, node: ast.Call, arguments: Sequence[Value]) -> Value:
    function = node.function
    if function in signatures.SIZE_FUNCTIONS and arguments:
        return _translate_size(state, node, arguments[0])
    if function.endswith("_rng"):
        return _translate_rng(state, node, arguments)
    if node.suffix:
        return _translate_density(state, node, arguments)

    call, operands = _create_call(function, arguments)
    if signatures.is_elementwise(function, [argument.type for argument in arguments]):
        return replace(call, axes=align_axes(*(operand.axes for operand in operands)))
    if reshaped := translate_reshaping(state, function, call, operands):
        return reshaped
    if not any(argument.axes for argument in arguments):
        return call
    if function in ("crossprod", "tcrossprod"):
        matrix, transposed = operands[0], transpose_value(operands[0])
        factors = (transposed, matrix) if function == "crossprod" else (matrix, transposed)
        return reductions.translate_product(state, node, call.expression, *factors)
    if function.startswith(("columns_dot_", "rows_dot_")):
        return reductions.translate_dot_products(state, node, call, operands)
    if function.startswith("sort_"):
        return reductions.translate_sort(state, node, call, operands[0])
    if reduced := reductions.translate_reduction(state, node, call, arguments):
        return reduced
    return state.mark_unweightable(
        call, node, ORDER_DEPENDENT if function == "cumulative_sum" else NO_WEIGHTED_FORM
    )


def create_builtin_call(function: str, arguments: tuple[Expr, ...]) -> Expr:
    """Return a call with its type, which the front end does not infer for `quantile`."""
    if function == "quantile":
        return TypedCall(
            function, arguments, return_type=REAL.add_array_dimensions(arguments[1].type.array_rank)
        )
    return ast.Call(function, arguments)


def count_value_arguments(function: str, argument_count: int) -> int:
    """Return how many of a function's leading arguments are values, and not sizes or indices."""
    return 0 if function.startswith(_SIZES_ONLY) else 1 if function in _VALUE_THEN_SIZES else argument_count


def _create_call(function: str, arguments: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    """Return the unweighted call and its operands. A function that returns reals reads counts in weighted form."""
    value_count = count_value_arguments(function, len(arguments))
    real_arguments = [*(argument.to_real() for argument in arguments[:value_count]), *arguments[value_count:]]
    real_expressions = get_expressions(real_arguments)
    integer_call = ast.Call(function, get_expressions(arguments))
    if integer_call.type.base == "int":
        count = None
        if not function.startswith("sort_indices"):
            count = derive_count(_create_real_form(function, real_expressions), arguments[:value_count])
        return derive_value(integer_call, arguments, count=count), arguments
    return derive_value(create_builtin_call(function, real_expressions), real_arguments), real_arguments


def _create_real_form(function: str, arguments: tuple[Expr, ...]) -> Expr:
    """Return the counterpart for real arguments of a function that returns integers."""
    if function in ("max", "min") and len(arguments) == 2:
        return ast.Call(f"f{function}", arguments)
    if function == "choose":
        return build_expression("exp(lchoose($arguments))", arguments=arguments)
    return arguments[0] if function == "to_int" else ast.Call(function, arguments)


def _translate_size(state: State, node: ast.Call, container: Value) -> Value:
    """Translate `size`, `rows` and their like. The weighted size of a row axis is the sum of its weights."""
    function, axes = node.function, container.axes
    call = ast.Call(function, (container.expression,))
    if function == "dims":
        lengths = tuple(
            axes[dimension].weight_sum
            if axes.get(dimension, UNTRACED).has_weight_vector
            else ast.Index(call, (ast.IntLiteral(dimension + 1),))
            for dimension in range(container.type.rank)
        )
        count = WeightedCount(ast.ArrayLiteral(lengths), CountKind.SIZE) if axes else None
        return Value(call, count=count, loops=container.loops)
    if function in ("rows", "cols"):
        axis = axes.get((function == "cols") - (container.type == ROW_VECTOR))
    elif function == "size" and container.type.array_rank:
        axis = axes.get(0)
    else:
        axis = reductions.flatten_axes(container) if axes else None
    size = Value(call, loops=container.loops, is_position=not container.loops)
    if axis is None:
        return size
    if axis.is_per_element:
        return replace(size, count=WeightedCount(call, CountKind.SIZE))
    if axis.weights is None:
        failure = state.describe_failure(node, "counts rows that cannot be traced")
        return replace(size, count=WeightedCount(call, CountKind.SIZE, failure), length_of=axis)
    return replace(size, count=WeightedCount(axis.weight_sum, CountKind.SIZE), length_of=axis)


def _convert_distribution_arguments(
    state: State, node: ast.Call, family: str, arguments: Sequence[Value]
) -> list[Value]:
    """A discrete distribution keeps its integer arguments, so it cannot take a weighted sum.

    A random number generator reads a total of transformed data at its full-data value, as it would a size.
    """
    if family not in signatures.DISCRETE_FAMILIES:
        return [argument.to_real() for argument in arguments]
    return [
        state.mark_unweightable(argument, node, NEEDS_INTEGER)
        if argument.has_count(CountKind.SUM) and (node.suffix or Trait.WEIGHTED in argument.traits)
        else argument
        for argument in arguments
    ]


def _get_variate_type(family: str) -> Type:
    for variate_type, families in _MULTIVARIATE_FAMILIES.items():
        if family in families.split():
            return variate_type
    if family in signatures.DISCRETE_FAMILIES:
        return INT
    return REAL if family in signatures.UNIVARIATE_FAMILIES else UNKNOWN


def _translate_rng(state: State, node: ast.Call, arguments: Sequence[Value]) -> Value:
    """Translate a random number generator. A vectorised call draws one value per row, as it does unweighted."""
    family = node.function.removesuffix("_rng")
    arguments = _convert_distribution_arguments(state, node, family, arguments)
    ranks = signatures.get_argument_ranks(family, len(arguments) + 1)
    vectorised, shared = list[Value](), list[Value]()
    for index, argument in enumerate(arguments, 1):
        (vectorised if ranks and argument.type.rank > ranks[index] else shared).append(argument)
    return_type = _get_variate_type(family).add_array_dimensions(1 if vectorised else 0)
    call = TypedCall(node.function, get_expressions(arguments), return_type=return_type)
    is_multivariate = not vectorised and return_type.rank == 1 and family.startswith("multi_")
    row_arguments = (
        [argument for argument in shared if argument.type == VECTOR] if is_multivariate else vectorised
    )
    value = derive_value(call, arguments, axes=align_axes(*(argument.axes for argument in row_arguments)))
    if not is_multivariate and (set(value.axes) - {0} or any(argument.axes for argument in shared)):
        return state.mark_unweightable(value, node, "draws from all observations jointly")
    if any(argument.has_count(CountKind.SUM) for argument in arguments):
        value = value.add_traits(Trait.FULL_DATA_TRIALS)
    if is_multivariate and value.axes:
        return value.add_traits(Trait.SIMULATED | Trait.SINGLE_SIMULATION)  # Its rows are not independent.
    return (
        value.add_traits(Trait.SIMULATED) if value.axes or value.sources or is_in_row_loop(state) else value
    )


def _translate_density(state: State, node: ast.Call, arguments: Sequence[Value]) -> Value:
    arguments = _convert_distribution_arguments(state, node, node.family, arguments)
    call = derive_value(ast.Call(node.function, get_expressions(arguments)), arguments)
    data_counts = [argument for argument in arguments if argument.has_count(CountKind.DATA)]
    if any(argument.type.rank for argument in data_counts):
        return state.mark_unweightable(call, node, NEEDS_INTEGER)
    if data_counts and call.loops:
        # The density of one row of counts is unchanged, but that row has no single weight.
        call = replace(call, rows=call.rows | {Row(call.loops)})
    if any(argument.axes for argument in arguments):
        return reductions.translate_vectorised_density(state, node, call, arguments)
    return call
