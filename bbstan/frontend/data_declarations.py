"""The declarations of the data block, described for `bbstan.data`, and the declared shapes of variables."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from bbstan.data.declared import DataVariable, Expression
from bbstan.frontend import ast
from bbstan.frontend.constant_evaluation import evaluate_constant
from bbstan.frontend.printer import format_expression
from bbstan.frontend.program import OUTPUT_BLOCKS, Program


def get_data_variables(program: Program) -> list[DataVariable]:
    """Describe the data block's declarations for `bbstan.data`, which cannot import the front end."""

    def wrap_expression(node: ast.Expr) -> Expression:
        return Expression(format_expression(node), node.variable_names, partial(evaluate_constant, node))

    variables = []
    for declaration in program.get_declarations("data"):
        type_spec = declaration.type_spec
        variables.append(
            DataVariable(
                name=declaration.name,
                scalar=type_spec.element_kind,
                kind=type_spec.kind,
                shape=tuple(map(wrap_expression, type_spec.shape)),
                lower=wrap_expression(type_spec.lower) if type_spec.lower else None,
                upper=wrap_expression(type_spec.upper) if type_spec.upper else None,
                text=program.quote_node(declaration),
                source_location=program.locate_node(declaration),
            )
        )
    return variables


def evaluate_declared_shape(
    program: Program, name: str, data: Mapping[str, Any]
) -> tuple[int | None, ...] | None:
    """Return a top-level variable's sizes, with None for one that only Stan can compute. None if undeclared."""
    for declaration in program.get_declarations("data", *OUTPUT_BLOCKS):
        if declaration.name == name:
            return tuple(evaluate_constant(size, data) for size in declaration.type_spec.shape)
    return None
