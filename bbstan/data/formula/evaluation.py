"""Evaluation of a formula's variables, such as `log(dose)` or `I(age > 40)`, with R's semantics."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from bbstan.data.column_types import normalize_label
from bbstan.data.formula.functions import CONTRASTS, FUNCTIONS, STATEFUL_FUNCTIONS, FactorValue, to_numeric
from bbstan.data.formula.syntax import Call, Expr, FormulaError, Literal, Name, Operation
from bbstan.errors import DataError

CONSTANTS: dict[str, Any] = {"T": True, "F": False, "pi": np.pi, **CONTRASTS}
"""The names that R predefines. A column of the same name takes precedence."""
_UNARY_OPERATORS: dict[str, Callable[..., Any]] = {"+": np.positive, "-": np.negative, "!": np.logical_not}
_BINARY_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
}


def evaluate_variable(
    node: Expr, columns: Mapping[str, Any], locate_row: Callable[[int], str], fitted: slice
) -> Any:
    """Return the value of `node`: a constant, a float or boolean array, a FactorValue or a Basis.

    A NaN raises DataError where it arises, since a comparison around it would hide it. Means, scales and knots
    are computed from the rows in `fitted`.
    """
    if isinstance(node, Literal):
        return node.value
    if isinstance(node, Name):
        return columns[node.name] if node.name in columns else CONSTANTS[node.name]
    assert isinstance(node, Operation | Call)
    children = node.operands if isinstance(node, Operation) else node.arguments
    arguments = [evaluate_variable(child, columns, locate_row, fitted) for child in children]
    keywords = {
        name.lower().replace(".", "_"): evaluate_variable(child, columns, locate_row, fitted)
        for name, child in (node.keywords if isinstance(node, Call) else ())
    }
    try:
        with np.errstate(all="ignore"):
            if isinstance(node, Operation):
                value = _apply_operator(node.operator, arguments)
            else:
                value = _call_function(node, arguments, keywords, fitted)
    except FormulaError as error:
        raise FormulaError(f"cannot compute {node.text}: {error}") from None
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if np.isnan(value).any():
        raise DataError(
            f"{locate_row(int(np.isnan(value).argmax()))}, {node.text} in the design: NaN is not a finite number. "
            "Change the formula or the value."
        )
    return value if value.ndim else value.item()


def _call_function(call: Call, arguments: list[Any], keywords: dict[str, Any], fitted: slice) -> Any:
    function = FUNCTIONS[call.function]
    if call.function in STATEFUL_FUNCTIONS:
        function = partial(function, fitted)
    if len(keywords) < len(call.keywords):
        raise FormulaError("an argument is given twice.")
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise FormulaError(f"unsupported arguments ({error}).") from None
    return function(*arguments, **keywords)


def _apply_operator(operator: str, operands: list[Any]) -> Any:
    if operator == "(":
        return operands[0]
    if operator in ("==", "!=") and any(isinstance(operand, FactorValue) for operand in operands):
        return _compare_labels(*operands) == (operator == "==")
    function = (_UNARY_OPERATORS if len(operands) == 1 else _BINARY_OPERATORS).get(operator)
    if function is None:
        raise FormulaError(f"`{operator}` is not supported inside a function's argument.")
    return function(*map(to_numeric, operands))  # TRUE counts as 1, so `+` adds logical values


def _compare_labels(left: Any, right: Any) -> np.ndarray:
    """Return the rows in which a factor equals a level or another factor."""
    factor, other = (left, right) if isinstance(left, FactorValue) else (right, left)
    if isinstance(other, FactorValue):
        return np.array(factor.levels)[factor.codes] == np.array(other.levels)[other.codes]
    if not isinstance(other, str | float):
        raise FormulaError("labels can be compared only with a label.")
    return factor.codes == factor.find_level(normalize_label(other))
