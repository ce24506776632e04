"""Rewriting a regression so that each product `X * b` of a large data matrix is a parameter of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbstan.engines.embedded.shapes import ShapeInference
from bbstan.frontend import Program, Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.rewriting import build_expression, build_statement

MIN_ELEMENTS, MIN_COLUMNS = 50_000, 10
"""With fewer, passing the predictor in and its gradient out costs more than Stan's own product does."""

_GLM_ARGUMENT_INDICES = {
    **dict.fromkeys(
        ["bernoulli_logit_glm", "poisson_log_glm", "normal_id_glm", "neg_binomial_2_log_glm"], (1, 3)
    ),
    "binomial_logit_glm": (2, 4),
    "ordered_logistic_glm": (1, 2),
}
"""Of the matrix and of the coefficients. The outcome is argument 0."""


@dataclass(frozen=True)
class PredictorProgram:
    source: Source
    """The program's density, with one vector for each product before its own parameters."""
    products: list[tuple[str, ast.Declare]]
    """The matrix and the coefficients of each product, in the order of those vectors."""


def is_large_matrix(value: Any) -> bool:
    is_matrix = isinstance(value, np.ndarray) and value.ndim == 2
    return is_matrix and value.size >= MIN_ELEMENTS and value.shape[1] >= MIN_COLUMNS


def extract_predictors(program: Program, data: Mapping[str, Any]) -> PredictorProgram | None:
    """Return None if the density has no product of a large data matrix."""
    eligible_products = _find_eligible_products(program, data)
    predictors: dict[tuple[str, str], ast.Name] = {}

    def get_predictor(matrix: ast.Expr, coefficients: ast.Expr) -> ast.Name | None:
        match matrix, coefficients:
            case ast.Name(left), ast.Name(right) if (left, right) in eligible_products:
                return predictors.setdefault((left, right), ast.Name(f"bb_predictor_{len(predictors)}"))
        return None

    def replace_product(_original: ast.Node, node: ast.Node) -> ast.Node:
        match node:
            case ast.Binary("*", ast.Index(matrix, (rows, *columns)), coefficients) if all(
                map(_is_full_slice, columns)
            ):
                if predictor := get_predictor(matrix, coefficients):
                    return predictor if _is_full_slice(rows) else ast.Index(predictor, (rows,))
            case ast.Binary("*", matrix, coefficients):
                return get_predictor(matrix, coefficients) or node
            case ast.Call(overloads=()) if node.family in _GLM_ARGUMENT_INDICES:
                arguments, (first, second) = list(node.arguments), _GLM_ARGUMENT_INDICES[node.family]
                if predictor := get_predictor(arguments[first], arguments[second]):
                    # A GLM of one column is faster than the plain distribution, and drops the same constants.
                    arguments[first], arguments[second] = (
                        ast.Call("to_matrix", (predictor,)),
                        build_expression("[1.0]'"),
                    )
                    return replace(node, arguments=tuple(arguments))
        return node

    builder = ProgramBuilder(program)
    builder.remove_block("generated quantities")
    for block_name in ("transformed parameters", "model"):
        builder.rewrite_nodes(replace_product, block_name)
    if not predictors:
        return None
    _remove_unread_data(builder, {matrix for matrix, _ in predictors})
    declarations = (
        build_statement("vector[$size] $name;", size=len(data[matrix]), name=name)
        for (matrix, _), name in predictors.items()
    )
    builder.prepend_statements("parameters", declarations)
    return PredictorProgram(builder.to_source(), [(pair[0], eligible_products[pair]) for pair in predictors])


def _is_full_slice(subscript: ast.Expr) -> bool:
    return isinstance(subscript, ast.Slice) and not subscript.children


def _find_eligible_products(program: Program, data: Mapping[str, Any]) -> dict[tuple[str, str], ast.Declare]:
    """Return the pairs whose sizes match, and whose coefficients are their own unconstrained coordinates."""
    shapes = ShapeInference(program)
    return {
        (matrix.name, vector.name): vector
        for matrix in _list_untransformed(program, "data", "matrix")
        if is_large_matrix(data[matrix.name]) and np.isfinite(data[matrix.name]).all()
        for vector in _list_untransformed(program, "parameters", "vector")
        if (shapes.get_declared_shape(matrix.symbol) or ())[1:] == shapes.get_declared_shape(vector.symbol)
    }


def _list_untransformed(program: Program, block_name: str, kind: str) -> list[ast.Declare]:
    """Return the declarations of this kind with no array dimension, bound, offset or multiplier."""
    declarations = program.get_declarations(block_name)
    return [
        item
        for item in declarations
        if item.type_spec.kind == kind and item.type_spec.children == item.type_spec.sizes
    ]


def _remove_unread_data(builder: ProgramBuilder, matrix_names: set[str]) -> None:
    """Remove the matrices that nothing reads any longer, so that Stan never receives them."""
    bodies = (body for name, body in builder.blocks.items() if name != "functions")
    unread_names = matrix_names.difference(
        *(statement.variable_names for body in bodies for statement in body)
    )
    builder.blocks["data"] = tuple(
        item for item in builder.program.get_declarations("data") if item.name not in unread_names
    )
