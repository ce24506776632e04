"""Evaluation of sizes, bounds and conditions from the data, without running Stan."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr
from bbstan.frontend.types import ROW_VECTOR

MAX_DEPTH = 150


def _is_int(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "iub"


def _divide_integers(a: Any, b: Any) -> Any:
    """Stan's integer division rounds towards zero."""
    return (a - np.fmod(a, b)) // b


def _multiply_values(a: Any, b: Any) -> Any:
    if np.ndim(a) and np.ndim(b):
        raise ValueError("a NumPy array does not distinguish a vector from a row vector")
    return a * b


def _create_extremum(reduce_values: Callable[..., Any]) -> Callable[..., Any]:
    """Stan's `max` and `min` take either one container or two numbers."""
    return lambda *values: reduce_values(values[0] if len(values) == 1 else values)


def _get_matrix_size(axis: int, value: Any) -> int:
    if np.ndim(value) != 2:
        raise ValueError("a NumPy array does not distinguish a vector from a row vector")
    return np.shape(value)[axis]


_UNARY_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.pos,
    "-": operator.neg,
    "!": lambda a: int(not a),
}
_BINARY_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": _multiply_values,
    ".*": operator.mul,
    "/": lambda a, b: _divide_integers(a, b) if _is_int(a) and _is_int(b) else np.divide(a, b),
    "./": np.divide,
    "%/%": _divide_integers,
    "%": np.fmod,
    "^": np.float_power,
    "==": lambda a, b: int(a == b),
    "!=": lambda a, b: int(a != b),
    "<": lambda a, b: int(a < b),
    "<=": lambda a, b: int(a <= b),
    ">": lambda a, b: int(a > b),
    ">=": lambda a, b: int(a >= b),
    "&&": lambda a, b: int(bool(a) and bool(b)),
    "||": lambda a, b: int(bool(a) or bool(b)),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "prod": np.prod,
    "mean": np.mean,
    "max": _create_extremum(np.max),
    "min": _create_extremum(np.min),
    "fmax": lambda a, b: np.fmax(a, b) * 1.0,
    "fmin": lambda a, b: np.fmin(a, b) * 1.0,
    "size": lambda value: len(value) if np.ndim(value) else 1,
    "num_elements": np.size,
    "dims": lambda value: np.array(np.shape(value)),
    "rows": partial(_get_matrix_size, 0),
    "cols": partial(_get_matrix_size, 1),
    "rep_array": lambda value, *shape: np.full((*shape, *np.shape(value)), value),
    "is_nan": lambda value: int(np.isnan(value)),
    "is_inf": lambda value: int(np.isinf(value)),
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "square": lambda value: np.square(value) * 1.0,
    "pow": np.float_power,
    "floor": lambda value: np.floor(value) * 1.0,
    "ceil": lambda value: np.ceil(value) * 1.0,
    "to_int": int,
    "choose": lambda n, k: n * (n - 1) // 2 if k == 2 else None,
    "pi": lambda: np.pi,
    "e": lambda: np.e,
    "positive_infinity": lambda: np.inf,
    "negative_infinity": lambda: -np.inf,
}


def evaluate_constant(expression: Expr, values: Mapping[str, Any]) -> Any:
    """Return the value of an expression of the variables in `values`, or None if only Stan can compute it."""
    if expression.depth > MAX_DEPTH:
        return None
    try:
        with np.errstate(all="raise"):
            value = _evaluate_expression(expression, values)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def apply_constant_operation(operation: Expr, operands: Sequence[Any]) -> Any:
    """Return the result of an operator or a built-in function on these values, or None if only Stan can compute it."""
    match operation:
        case ast.Unary(symbol):
            function = _UNARY_OPERATORS.get(symbol)
        case ast.Binary(symbol):
            function = _BINARY_OPERATORS.get(symbol)
        case ast.Call(name):
            function = _FUNCTIONS.get(name)
        case _:
            return np.array(operands) if isinstance(operation, ast.ArrayLiteral) else None
    try:
        with np.errstate(all="raise"):
            value = function(*operands) if function else None
    except (ArithmeticError, TypeError, ValueError):
        return None
    return value.item() if isinstance(value, np.generic) else value


def _evaluate_expression(expression: Expr, values: Mapping[str, Any]) -> Any:
    evaluate = partial(_evaluate_expression, values=values)
    match expression:
        case ast.Name(name):
            return values[name]
        case ast.IntLiteral() | ast.RealLiteral():
            return expression.value
        case ast.Conditional(condition, if_true, if_false):
            return evaluate(if_true if evaluate(condition) else if_false)
        case ast.Index(base, subscripts):
            value, axis = np.asarray(evaluate(base)), 0
            for subscript in subscripts:
                indices = _evaluate_subscript(subscript, value.shape[axis], values)
                value = np.take(value, indices, axis)
                axis += indices.ndim
            return value
        case ast.ArrayLiteral(elements):
            return np.array(list(map(evaluate, elements)))
        case ast.Unary(symbol, operand):
            return _UNARY_OPERATORS[symbol](evaluate(operand))
        case ast.Binary(symbol, left, right):
            return _BINARY_OPERATORS[symbol](evaluate(left), evaluate(right))
        # NumPy does not distinguish a matrix from an array, or a vector from a row vector, so use the type.
        case ast.Call("size", (operand,)) if operand.type.rank and not operand.type.array_rank:
            return np.size(evaluate(operand))
        case ast.Call("rows" | "cols" as function, (operand,)) if operand.type.rank == 1:
            return len(evaluate(operand)) if (function == "cols") == (operand.type == ROW_VECTOR) else 1
        case ast.Call(function, arguments) if not expression.definition:
            return _FUNCTIONS[function](*map(evaluate, arguments))
    raise ValueError(f"cannot evaluate a {type(expression).__name__}")


def _evaluate_subscript(subscript: Expr, size: int, values: Mapping[str, Any]) -> np.ndarray:
    """Return the 0-based indices that a subscript selects along an axis of length `size`."""
    if isinstance(subscript, ast.Slice):
        low = _evaluate_expression(subscript.low, values) if subscript.low else 1
        high = _evaluate_expression(subscript.high, values) if subscript.high else size
        if high > size or low < 1:
            raise IndexError(high)
        return np.arange(low - 1, high)
    indices = np.asarray(_evaluate_expression(subscript, values)) - 1
    if (indices < 0).any():
        raise IndexError(indices)
    return indices
