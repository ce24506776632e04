"""Variants of a program with which Stan computes what would otherwise need a density or a transform in Python."""

import re
from collections.abc import Iterable, Sequence

from bbstan.frontend import Program, Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.rewriting import build_expression, build_statement

COPY_SUFFIX = "_bb_copy"


def remove_generated_quantities(program: Program) -> str:
    builder = ProgramBuilder(program)
    builder.remove_block("generated quantities")
    return builder.to_source().text


def copy_transformed_parameters(program: Program) -> Source:
    """Declare each transformed parameter again as a generated quantity: CmdStan's stand-alone method omits them."""
    declarations = program.get_declarations("transformed parameters")
    if not declarations:
        return program.source
    builder = ProgramBuilder(program)
    copies = [
        ast.Declare(item.type_spec, item.name + COPY_SUFFIX, ast.Name(item.name)) for item in declarations
    ]
    builder.prepend_statements("generated quantities", copies)
    return builder.to_source()


def draws_random_data(program: Program) -> bool:
    """Return True if transformed data calls an `_rng` function. No other function can draw random numbers."""
    return any(name.endswith("_rng") for name in program.find_identifiers("transformed data"))


def list_parameter_data(program: Program) -> list[ast.Declare]:
    """Return the declarations of the data on which the parameters' sizes and constraints depend."""
    if _reads_transformed_data(program):
        return program.get_declarations("data")
    required_names, declarations = set(program.find_identifiers("parameters")), []
    for declaration in reversed(program.get_declarations("data")):
        if declaration.name in required_names:
            required_names |= declaration.variable_names
            declarations.append(declaration)
    return declarations[::-1]


def _reads_transformed_data(program: Program) -> bool:
    names = program.find_identifiers("parameters")
    return any(declaration.name in names for declaration in program.get_declarations("transformed data"))


def _calls_user_function(declarations: Iterable[ast.Declare]) -> bool:
    return any(isinstance(node, ast.Call) and node.overloads for item in declarations for node in item.walk())


def extract_parameters_block(
    program: Program, probed: Sequence[str] | None = None, before: ast.Declare | None = None
) -> str:
    """Return the parameters block and only what it reads. The log density of the result is the log Jacobian.

    With `probed`, the names of the parameters' columns, the target also gains the dot product of their values with a
    last parameter. The gradient in that parameter is the values, and the rest is that parameter pulled back through
    the transform. With `before`, the block ends before that declaration.
    """
    data, parameters = list_parameter_data(program), program.get_declarations("parameters")
    builder = ProgramBuilder(program)
    builder.blocks = {
        "data": tuple(data),
        "parameters": tuple(parameters[: parameters.index(before) if before else None]),
    }
    if _reads_transformed_data(program):
        builder.append_statements("transformed data", program.get_statements("transformed data"))
    if _reads_transformed_data(program) or _calls_user_function([*data, *parameters]):
        builder.append_statements("functions", program.functions)
    if probed is not None:
        builder.append_statements(
            "parameters", [build_statement("vector[$size] bb_probe;", size=len(probed))]
        )
        template = "target += bb_probe[$index] * $element;"
        terms = (
            build_statement(template, index=index, element=_build_element(column))
            for index, column in enumerate(probed, start=1)
        )
        builder.append_statements("model", terms)
    return builder.to_source().text


def _build_element(column: str) -> ast.Expr:
    """Return the expression for a CSV column such as `Sigma.1.2`, `pair:1` or `z.real`."""
    name, *selectors = re.split(r"(?=[.:])", column)
    element: ast.Expr = ast.Name(name)
    for selector in selectors:
        if selector in (".real", ".imag"):
            element = build_expression("$part($value)", part=f"get_{selector[1:]}", value=element)
        elif selector.startswith(":"):
            element = ast.Member(element, int(selector[1:]))
        elif isinstance(element, ast.Index):
            element = ast.Index(element.base, (*element.subscripts, ast.IntLiteral(int(selector[1:]))))
        else:
            element = ast.Index(element, (ast.IntLiteral(int(selector[1:])),))
    return element
