"""Statements that add the log Jacobian of an effect's constraint, with a weight on each element.

Stan adds the Jacobians of all parameters as one sum. An effect's Jacobian belongs inside its group's integral, so the
grouped program is evaluated without Stan's, and adds these statements instead.
"""

from collections.abc import Sequence

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.analysis.effects.hierarchy import ELEMENTWISE_KINDS
from bbstan.analysis.refusals import create_refusal
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt
from bbstan.frontend.rewriting import build_expression, build_statement, create_variable, refer_to_symbol
from bbstan.frontend.types import INT

_VECTOR_TEMPLATES = {
    "simplex": "log($x)",
    "ordered": "log($x - append_row($x[1] - 1, head($x, $n - 1)))",
    "positive_ordered": "log($x - append_row(0, head($x, $n - 1)))",
}
"""The log Jacobian up to a constant, as a vector with one term for each element."""


def has_jacobian(type_spec: ast.TypeSpec) -> bool:
    """Return True if the log Jacobian of a parameter of this type may depend on parameters."""
    if type_spec.kind in ELEMENTWISE_KINDS:
        return bool(type_spec.lower or type_spec.upper or type_spec.multiplier)
    return type_spec.kind != "sum_to_zero_vector"


def build_jacobian_statement(flow: DataFlow, declaration: ast.Declare, weights: Expr) -> Stmt:
    """Return a statement in which element i, in the order of Stan's unconstrained coordinates, takes `weights[i]`."""
    type_spec, variable = declaration.type_spec, refer_to_symbol(declaration.symbol)
    if type_spec.kind not in (*ELEMENTWISE_KINDS, *_VECTOR_TEMPLATES):
        cause = (
            f"`{declaration.name}` is a group effect, and bbstan cannot integrate over a {type_spec.kind}."
        )
        raise create_refusal(flow.program, declaration, cause, "Use `bagged` or `jackknife`, which run NUTS.")
    # The loops run over the array dimensions, down to a part that `to_vector` accepts.
    loop_count = type_spec.array_rank - (type_spec.kind == "real")
    indices = [create_variable(f"{flow.prefix}axis_{axis + 1}", INT) for axis in range(loop_count)]
    part = _apply_indices(variable, indices) if variable.type.rank else build_expression("[$x]'", x=variable)
    offset = create_variable(f"{flow.prefix}used", INT)
    statement = build_statement(
        "{ target += dot_product(segment($w, $offset + 1, $n), $terms); $offset += $n; }",
        w=weights,
        offset=offset,
        n=ast.Call("num_elements", (part,)),
        terms=_build_log_jacobians(type_spec, part, indices),
    )
    for axis in reversed(range(loop_count)):
        array = _apply_indices(variable, indices[:axis])
        statement = build_statement("for ($i in 1:size($x)) $body;", i=indices[axis], x=array, body=statement)
    return build_statement("{ int $offset = 0; $body; }", offset=offset, body=statement)


def _apply_indices(array: Expr, indices: Sequence[Expr]) -> Expr:
    return ast.Index(array, tuple(indices)) if indices else array


def _build_log_jacobians(type_spec: ast.TypeSpec, part: Expr, indices: Sequence[Expr]) -> Expr:
    """Return the vector of log Jacobians of `part`, which `indices` select from the parameter."""
    if type_spec.kind in _VECTOR_TEMPLATES:
        return build_expression(_VECTOR_TEMPLATES[type_spec.kind], x=part, n=type_spec.sizes[0])

    def broadcast_argument(argument: Expr) -> Expr:
        if not argument.type.rank:
            return build_expression("rep_vector($a, num_elements($x))", a=argument, x=part)
        return ast.Call("to_vector", (_apply_indices(argument, indices),))

    if type_spec.multiplier:
        return ast.Call("log", (broadcast_argument(type_spec.multiplier),))
    lower, upper = (bound and broadcast_argument(bound) for bound in (type_spec.lower, type_spec.upper))
    if lower and upper:
        template = "log($x - $lower) + log($upper - $x) - log($upper - $lower)"
    else:
        template = "log($x - $lower)" if lower else "log($upper - $x)"
    return build_expression(template, x=ast.Call("to_vector", (part,)), lower=lower, upper=upper)
