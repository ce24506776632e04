"""How subscripts, products and reshaping move rows from the axes of their operands to those of the result."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bbstan.analysis.dataflow.values import (
    ONE_ROW,
    WEIGHTS,
    AbstractValue,
    RowRef,
    Selection,
    combine_arbitrarily,
    combine_elementwise,
)
from bbstan.frontend import ast
from bbstan.frontend.rewriting import build_expression
from bbstan.frontend.signatures import is_first_size_function
from bbstan.frontend.types import MATRIX, ROW_VECTOR, UNKNOWN, VECTOR, Type, infer_binary_type

MAX_PATH_LENGTH = 6
"""Without a limit, `v = v[order]` in a loop would have no fixed point."""

AxisMap = dict[int, int]
"""The result's axis for each axis of an operand that is not reduced over."""

_PRODUCT_AXES: dict[tuple[Type, Type], list[AxisMap]] = {
    (MATRIX, VECTOR): [{0: 0}, {}],
    (MATRIX, MATRIX): [{0: 0}, {1: 1}],
    (ROW_VECTOR, MATRIX): [{}, {1: 0}],
    (ROW_VECTOR, VECTOR): [{}, {}],
    (VECTOR, ROW_VECTOR): [{0: 0}, {0: 1}],
}
# Keyed by the function and the type of its first argument.
_FUNCTION_AXES: dict[tuple[str, Type], list[AxisMap]] = {
    ("rows_dot_product", MATRIX): [{0: 0}, {0: 0}],
    ("rows_dot_product", VECTOR): [{0: 0}, {0: 0}],
    ("rows_dot_self", MATRIX): [{0: 0}],
    ("columns_dot_product", MATRIX): [{1: 0}, {1: 0}],
    ("columns_dot_self", MATRIX): [{1: 0}],
    ("diag_pre_multiply", VECTOR): [{0: 0}, {0: 0, 1: 1}],
    ("diag_post_multiply", MATRIX): [{0: 0, 1: 1}, {0: 1}],
    ("mdivide_left_tri_low", MATRIX): [{}, {1: 1}],
    ("append_col", MATRIX): [{0: 0}, {0: 0}],
    ("append_col", VECTOR): [{0: 0}, {0: 0}],
    ("rep_matrix", VECTOR): [{0: 0}, {}],
    ("rep_matrix", ROW_VECTOR): [{0: 1}, {}],
    ("to_matrix", MATRIX): [{0: 0, 1: 1}],
    ("to_matrix", Type("real", 2)): [{0: 0, 1: 1}],
    ("to_matrix", Type("int", 2)): [{0: 0, 1: 1}],
    ("to_matrix", Type("row_vector", 1)): [{0: 0, 1: 1}],
}


def select_elements(base: AbstractValue, selections: Sequence[Selection | None]) -> AbstractValue:
    """Return `base[...]`. None stands for a subscript that moves no element, such as `:` or `1:n`."""
    is_single = [selection is not None and selection.is_single for selection in selections]

    def move_ref(ref: RowRef) -> RowRef:
        if ref.axis < 0:
            return ref
        axis = ref.axis - sum(is_single[: ref.axis])
        if ref.axis >= len(selections):
            return ref._replace(axis=axis)
        selection = selections[ref.axis]
        if selection is None:
            return ref._replace(axis=axis, is_exact=False)
        if len(ref.path) >= MAX_PATH_LENGTH:
            return ref.drop_alignment()
        is_open_ended = isinstance(selection.subscript, ast.Slice) and not selection.subscript.high
        axis = ONE_ROW if selection.is_single else axis
        return ref._replace(
            axis=axis, path=(*ref.path, selection), is_exact=ref.is_exact or not is_open_ended
        )

    return base.map_refs(move_ref)._replace(counted_rows=None)


def assign_elements(
    value: AbstractValue,
    selections: Sequence[Selection | None],
    has_same_length: bool,
    outer_loops: Collection[ast.Loop],
) -> AbstractValue:
    """Return the dependences that a variable gains from `variable[...] = value`.

    Parameters
    ----------
    value : AbstractValue
    selections : sequence
        One for each axis of the variable.
    has_same_length : bool
        Whether the variable has exactly one element for each row that `value` reads.
    outer_loops : collection
        The loops whose variables are constant for the lifetime of the assigned variable.
    """
    open_axes = [axis for axis, selection in enumerate(selections) if not (selection and selection.is_single)]
    subscript_symbols = {symbol for selection in selections if selection for symbol in selection.symbols}
    varying_symbols = {symbol for symbol in subscript_symbols if symbol.loop not in outer_loops}

    def move_ref(ref: RowRef) -> RowRef:
        if ref.axis == ONE_ROW:
            if ref.path[-1] in selections:
                is_exact = has_same_length and len(ref.path) == 1
                return ref._replace(
                    axis=selections.index(ref.path[-1]), path=ref.path[:-1], is_exact=is_exact
                )
            return ref.drop_alignment() if any(step.symbols & varying_symbols for step in ref.path) else ref
        if ref.axis < 0:
            return ref
        if ref.axis >= len(open_axes):
            return ref.drop_alignment()
        axis = open_axes[ref.axis]
        if selections[axis] is None:
            return ref._replace(axis=axis, is_exact=False)
        if ref.path and ref.path[-1] == selections[axis]:
            return ref._replace(axis=axis, path=ref.path[:-1], is_exact=False)
        return ref.drop_alignment()

    return value.map_refs(move_ref)


def transpose_value(value: AbstractValue, operand_type: Type) -> AbstractValue:
    return value.map_axes({0: 1, 1: 0}) if operand_type == MATRIX else value


def _combine_along_axes(values: Sequence[AbstractValue], axis_maps: Sequence[AxisMap]) -> AbstractValue:
    is_summary = not any(value.parameters for value in values)
    return combine_elementwise(
        value.map_axes(axes, is_summary) for value, axes in zip(values, axis_maps, strict=True)
    )


def apply_operator(operator: str, left: Type, right: Type, values: Sequence[AbstractValue]) -> AbstractValue:
    """Return the result of a binary operator on operands of these types and values."""
    if operator == "*" and (left, right) in _PRODUCT_AXES:
        return _combine_along_axes(values, _PRODUCT_AXES[left, right])
    is_solve = operator == "\\" or (operator == "/" and right == MATRIX)
    if is_solve or infer_binary_type(operator, left, right) == UNKNOWN:
        return combine_arbitrarily(values)
    return combine_elementwise(values)


def apply_builtin(call: ast.Call, values: Sequence[AbstractValue]) -> AbstractValue:
    """Return the result of a built-in function that is neither elementwise nor a selection."""
    axis_maps = _FUNCTION_AXES.get((call.function, call.arguments[0].type), []) if values else []
    if len(axis_maps) == len(values):
        return _combine_along_axes(values, axis_maps)
    # Sorted or concatenated data are not a summary: they still hold the rows, in another order.
    value = combine_elementwise(values).map_axes({}, is_summary=False if call.type.rank == 1 else None)
    return value.as_summary() if call.type.is_scalar else value


def flatten_value(value: AbstractValue, operand: ast.Expr, call: ast.Call | None) -> AbstractValue:
    """Return `to_vector(operand)` or `to_array_1d(operand)`, evaluated within `call`."""
    if operand.type.rank == 1:
        return value
    if operand.type == MATRIX:
        size_templates, fastest_axis = ("rows($x)", "cols($x)"), 0
    elif operand.type.rank == operand.type.array_rank == 2:
        size_templates, fastest_axis = ("size($x)", "dims($x)[2]"), 1
    else:
        return value.map_axes({})
    sizes = [build_expression(template, x=operand) for template in size_templates]

    def move_ref(ref: RowRef) -> RowRef:
        if ref.axis < 0:
            return ref
        if len(ref.path) >= MAX_PATH_LENGTH:
            return ref.drop_alignment()
        weights = build_expression("head($w, $size)", w=WEIGHTS, size=sizes[ref.axis])
        template = build_expression(
            "to_vector(rep_matrix($weights, $copies))",
            weights=weights if ref.axis == fastest_axis else ast.Transpose(weights),
            copies=sizes[1 - ref.axis],
        )
        selection = replace(
            Selection.from_template(template, call, False), is_fastest_axis=ref.axis == fastest_axis
        )
        return ref._replace(axis=0, path=(*ref.path, selection), is_exact=True)

    return value.map_refs(move_ref)


def measure_size(function: str, operand_type: Type, value: AbstractValue) -> AbstractValue:
    """Return `size`, `num_elements`, `rows`, `cols` or `dims` of a value."""
    measured = [ref for ref in value.reads if ref.axis >= 0]
    if function == ("size" if operand_type.array_rank else "rows"):
        measured = [ref for ref in measured if ref.axis == 0]
    elif function == "cols":
        measured = [ref for ref in measured if ref.axis == operand_type.rank - 1]
    rows = [ref for ref in measured if ref.axis == 0 and ref.role != "index"]
    counted_rows = None
    if is_first_size_function(function, operand_type) and len({ref.path for ref in rows}) == 1:
        counted_rows = min(rows, key=lambda ref: ref.name)
    return AbstractValue(scalars=frozenset(ref.name for ref in measured), counted_rows=counted_rows)
