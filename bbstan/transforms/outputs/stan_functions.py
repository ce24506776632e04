"""The Stan functions that the new program calls: a library of weighted reductions, and generated functions."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt
from bbstan.frontend.rewriting import build_statements, create_type_spec
from bbstan.frontend.signatures import split_names
from bbstan.frontend.types import MATRIX, REAL, REAL_ARRAY, ROW_VECTOR, VECTOR, Type
from bbstan.transforms.outputs.state import State
from bbstan.transforms.outputs.values import TypedCall

WEIGHTED_REDUCTIONS = split_names("sum mean dot_self variance sd prod log_sum_exp max min norm1 norm2")
"""The built-in functions of one container that have a counterpart `f(x, w)` in the library."""

# A function that reads x twice copies it first: the embedded engine may evaluate an argument at each use, and the
# argument may draw random numbers.
_LIBRARY = """
real $sum(vector x, vector w) { return dot_product(w, x); }
real $mean(vector x, vector w) { return dot_product(w, x) / sum(w); }
real $dot_self(vector x, vector w) { return dot_product(w, square(x)); }
// The divisor is n - 1 for two rows or more, and stays positive for a subset of little weight.
real $variance(vector x, vector w) {
  vector[rows(w)] v = x;
  return $dot_self(v - $mean(v, w), w) / fmax(sum(w) - 1, sum(w) / 2);
}
real $sd(vector x, vector w) { return sqrt($variance(x, w)); }
real $prod(vector x, vector w) { return prod(pow(x, w)); }
real $log_sum_exp(vector x, vector w) { return log_sum_exp(x + log(w)); }
// The added term is minus infinity at weight 0, and 0 otherwise. A branch on the weights is ten times slower.
real $max(vector x, vector w) { return max(x + log(ceil(fmin(w, 1)))); }
real $min(vector x, vector w) { return -$max(-x, w); }
real $norm1(vector x, vector w) { return dot_product(w, abs(x)); }
real $norm2(vector x, vector w) { return sqrt($dot_self(x, w)); }
// Give each sorted row an interval as long as its weight. The kth value is the mean over the interval (k - 1, k).
// For a fractional k, this interpolates as Stan's quantile does, which is R's type 7.
real $order_statistic(vector sorted, vector w, real k) {
  vector[rows(w)] ends = cumulative_sum(w) - fmax(fmin(k, sum(w)) - 1, 0);
  vector[rows(w)] overlaps = fmin(fmax(ends, 0), 1) - fmin(fmax(ends - w, 0), 1);
  return dot_product(overlaps, sorted) / sum(overlaps);
}
real $quantile(vector x, vector w, real p) {
  vector[rows(w)] v = x;
  array[rows(w)] int order = sort_indices_asc(v);
  return $order_statistic(v[order], w[order], 1 + p * (sum(w) - 1));
}
array[] real $quantiles(vector x, vector w, array[] real p) {
  vector[rows(w)] v = x;
  array[size(p)] real result;
  for (k in 1:size(p)) result[k] = $quantile(v, w, p[k]);
  return result;
}
"""
_SIZE_FUNCTIONS = {VECTOR: ["rows"], ROW_VECTOR: ["cols"], MATRIX: ["rows", "cols"], REAL_ARRAY: ["size"]}


def _get_library_name(prefix: str, function: str) -> str:
    return f"{prefix}rows_{function}"


@cache
def build_library(prefix: str) -> dict[str, Any]:
    """Return the definition of each weighted reduction, by its name in the new program."""
    functions = [*WEIGHTED_REDUCTIONS, "order_statistic", "quantile", "quantiles"]
    definitions: Any = build_statements(
        _LIBRARY, **{name: _get_library_name(prefix, name) for name in functions}
    )
    return {definition.name: definition for definition in definitions}


def call_library(state: State, function: str, *arguments: Expr, return_type: Type = REAL) -> Expr:
    return TypedCall(_get_library_name(state.inputs.prefix, function), arguments, return_type=return_type)


def define_function(
    state: State,
    name: str,
    return_type: ast.TypeSpec,
    bindings: Sequence[tuple[ast.Argument, Expr]],
    body: Sequence[Stmt],
) -> Expr:
    """Add a function for one call site, and return the call. `bindings` pairs formal and actual arguments.

    A container that is passed as a compound expression is copied to a local variable. The embedded engine would
    otherwise evaluate that expression once for each subscript on it, which takes quadratic time. No argument is
    qualified as `data`, since it may now depend on the weights.
    """
    formals, copies = [], []
    for formal, actual in bindings:
        formal_name, formal_type = formal.name, formal.type_spec.type
        if formal_type in _SIZE_FUNCTIONS and not isinstance(actual, ast.Name):
            formal_name = f"{state.inputs.prefix}passed_{formal.name}"
            shape = [
                ast.Call(function, (ast.Name(formal_name),)) for function in _SIZE_FUNCTIONS[formal_type]
            ]
            copies.append(
                ast.Declare(create_type_spec(formal_type, shape), formal.name, ast.Name(formal_name))
            )
        formals.append(ast.Argument(formal.type_spec, formal_name))
    state.functions.pop(name, None)  # Keep each function after those that it calls.
    state.functions[name] = ast.FunctionDefinition(
        return_type, name, tuple(formals), ast.Block((*copies, *body))
    )
    return TypedCall(name, tuple(actual for _, actual in bindings), return_type=return_type.type)


def bind_argument(name: str, actual: Expr, formal_type: Type) -> tuple[ast.Argument, Expr]:
    return ast.Argument(create_type_spec(formal_type), name), actual
