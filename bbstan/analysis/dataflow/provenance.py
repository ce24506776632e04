"""Queries on a finished analysis: where an expression's value was defined, and what numbers it stands for."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from bbstan.analysis.dataflow.frames import BoundExpr, DataFlow
from bbstan.analysis.dataflow.values import DATA_SUMMARY
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Symbol
from bbstan.frontend.signatures import CONVERSION_FUNCTIONS

_MAX_DEPTH = 20
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    ".*": operator.mul,
    "/": np.divide,
    "./": np.divide,
    "==": np.equal,
    "!=": np.not_equal,
}


def get_indexed_symbol(expression: Expr) -> Symbol | None:
    """Return the variable `y` of `y` or `y[n][k]`, or None for any other expression."""
    while isinstance(expression, ast.Index):
        expression = expression.base
    return expression.symbol if isinstance(expression, ast.Name) else None


def reads_only_data(expression: Expr) -> bool:
    """Return True if an expression would mean the same at the end of transformed data."""
    names = (node for node in expression.walk() if isinstance(node, ast.Name))
    return all(name.symbol and name.symbol.is_data for name in names)


def find_definitions(expression: BoundExpr, operators: Collection[str] = ("=",)) -> list[BoundExpr]:
    """Return what a local variable was assigned, an argument was passed, or a called function returns.

    The list is empty for data, and for a variable that is assigned with any operator outside `operators`.
    """
    node, frame = expression
    if node in frame.callees:
        return [BoundExpr(site.expression, site.frame) for site in frame.callees[node].returns.values()]
    symbol = get_indexed_symbol(node)
    if symbol is None or symbol.is_data:
        return []
    if isinstance(symbol.loop, ast.ForEach):
        return [expression.bind(symbol.loop.container)]
    if symbol.scope == "argument" and frame.call and frame.call.definition and frame.caller:
        position = [argument.symbol for argument in frame.call.definition.arguments].index(symbol)
        actual_argument = frame.call.bound_arguments[position]
        return [BoundExpr(actual_argument, frame.caller)] if actual_argument else []
    sites = frame.get_assignments(symbol)
    return (
        [expression.bind(site.expression) for site in sites]
        if all(site.operator in operators for site in sites)
        else []
    )


def evaluate_for_all_rows(flow: DataFlow, expression: BoundExpr, depth: int = 0) -> np.ndarray | None:
    """Return one number, or one for each row: `trials[n] - y[n]` gives `trials - y`. None if that is not possible."""
    node, value, sizes = expression.node, expression.value, flow.sizes

    def evaluate_operand(operand: Expr) -> np.ndarray | None:
        return evaluate_for_all_rows(flow, expression.bind(operand), depth + 1)

    if value.parameters or depth > _MAX_DEPTH:
        return None
    if node.type.is_scalar and not expression.rows and reads_only_data(node):
        return np.asarray(sizes.evaluate_scalar(node))
    if value.counted_rows and value.counted_rows.is_exact and not value.counted_rows.path:
        return np.asarray(float(sizes.evaluate_key(sizes.keys[value.counted_rows.name])))
    match node:
        case ast.Name(symbol=Symbol(is_data=True) as symbol):
            refs = [ref for ref in flow.constants.get(symbol, value).reads if ref.axis != DATA_SUMMARY]
            is_reordered = any(ref.path or ref.axis < 0 for ref in refs)
            return None if is_reordered else sizes.evaluate_elements(symbol)
        case ast.Index(base):
            values = evaluate_operand(base)
            return (
                values
                if values is None or values.ndim != 2 or sizes.by_column
                else _select_column(values, node)
            )
        case ast.Binary("/") if node.type.base == "int":
            return None
        case ast.Binary(symbol_text, left, right) if symbol_text in _OPERATORS:
            return _apply_operator(symbol_text, evaluate_operand(left), evaluate_operand(right))
        case ast.Transpose(operand):
            return evaluate_operand(operand)
        case ast.Call(function, (operand, *_)) if function in (
            *CONVERSION_FUNCTIONS,
            "segment",
            "head",
            "rep_array",
        ):
            return evaluate_operand(operand)
        case ast.Call("sum", (ast.Index(_, (_,)) as row,)) if not sizes.by_column:
            values = evaluate_operand(row)
            return values.sum(axis=1) if values is not None and values.ndim == 2 else None
    definitions = find_definitions(expression)
    return evaluate_for_all_rows(flow, definitions[0], depth + 1) if len(definitions) == 1 else None


def _apply_operator(symbol: str, left: np.ndarray | None, right: np.ndarray | None) -> np.ndarray | None:
    if left is None or right is None or (left.ndim and right.ndim and left.shape != right.shape):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_OPERATORS[symbol](left, right), dtype=float)


def _select_column(table: np.ndarray, index: ast.Index) -> np.ndarray | None:
    """Ignore a subscript that selects rows, and apply one that selects a constant column."""
    if len(index.subscripts) == 1 and index.base.type.rank == 2:
        return table
    match index.subscripts[-1]:
        case ast.IntLiteral(column) if 1 <= column <= table.shape[1]:
            return table[:, column - 1]
    return None
