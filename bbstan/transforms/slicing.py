"""Remove the statements, data and functions on which a program's log density does not depend."""

from bbstan.analysis.use_def import increments_density
from bbstan.frontend import ast
from bbstan.frontend.ast import Stmt, has_rng_call
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.signatures import split_distribution_name


def remove_dead_statements(builder: ProgramBuilder) -> None:
    """Keep the parameters, and each top-level statement that the log density needs.

    The analysis is by name, so it also covers nodes that a transform created. Checks that only reject a point may be
    removed, so the result is valid where the original density is positive.
    """
    builder.remove_block("generated quantities")
    live_names: set[str] = set()
    live: set[Stmt] = set()
    definitions = {
        statement: _find_defined_names(statement) for body in builder.blocks.values() for statement in body
    }
    worklist = [
        statement
        for block_name, body in builder.blocks.items()
        for statement in body
        if block_name == "parameters" or (block_name != "functions" and _has_side_effect(statement))
    ]
    while worklist:
        live.update(worklist)
        live_names.update(*map(_find_used_names, worklist))
        worklist = [
            statement
            for statement, names in definitions.items()
            if statement not in live and not live_names.isdisjoint(names)
        ]
    builder.blocks = {
        name: tuple(statement for statement in body if statement in live)
        for name, body in builder.blocks.items()
    }


def _has_side_effect(statement: Stmt) -> bool:
    """Return True if it adds to the density, or advances the random number generator of transformed data."""
    return has_rng_call(statement) or any(
        isinstance(node, ast.Tilde | ast.TargetIncrement) or increments_density(node)
        for node in statement.walk()
    )


def _get_family(name: str) -> str:
    """A density, its unnormalised form and the cdfs that a truncation calls count as one name."""
    return split_distribution_name(name)[0] or name


def _find_defined_names(statement: Stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDefinition | ast.Declare):
        return {_get_family(statement.name)}
    targets = [node.target for node in statement.walk() if isinstance(node, ast.Assign)]
    elements = (
        element
        for target in targets
        for element in (target.walk() if isinstance(target, ast.TupleLiteral) else [target])
        if isinstance(element, ast.Expr)
    )
    return {_get_family(root.name) for element in elements if (root := ast.get_root_name(element))}


def _find_used_names(statement: Stmt) -> set[str]:
    """A declaration uses its own name, so that a live one keeps the assignments that satisfy its constraints."""
    return {
        _get_family(node.function if isinstance(node, ast.Call) else node.name)
        for node in statement.walk()
        if isinstance(node, ast.Name | ast.Call) or (node is statement and isinstance(node, ast.Declare))
        if not (isinstance(node, ast.Name) and node.symbol and node.symbol.scope in ("argument", "loop"))
    }
