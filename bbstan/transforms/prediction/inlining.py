"""Inlining of the functions that contain built-in densities, so that every density is in a block of the program."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from bbstan.analysis.outcome_density import is_builtin_density
from bbstan.frontend import Program, ast, parse
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.naming import choose_prefix
from bbstan.frontend.rewriting import (
    Replacement,
    build_expression,
    build_statement,
    create_type_spec,
    rewrite_nodes,
)
from bbstan.frontend.types import INT, MATRIX, REAL

_MAX_CALL_DEPTH = 6


class _EarlyReturnError(Exception):
    """A function returns from inside a loop, so its body cannot replace a call."""


def inline_densities(program: Program) -> Program:
    """Return the program with those calls inlined, or `program` itself if it has none."""
    for _ in range(_MAX_CALL_DEPTH):
        builder = ProgramBuilder(program)
        builder.rewrite_nodes(
            _Inliner(choose_prefix(program)).rewrite_statement, "transformed parameters", "model"
        )
        if builder.blocks == program.block_bodies:
            break
        program = parse(builder.to_source())
    return program


def _contains_density(call: ast.Call, callers: frozenset[ast.Node] = frozenset()) -> bool:
    definition = call.definition
    if definition is None or definition in callers:
        return is_builtin_density(call)
    calls = (node for node in definition.walk() if isinstance(node, ast.Call))
    return any(_contains_density(inner, callers | {definition}) for inner in calls)


def _has_return(node: ast.Node) -> bool:
    return any(isinstance(item, ast.Return) for item in node.walk())


def _replace_returns(
    statements: Sequence[ast.Stmt], emit: Callable[[ast.Expr], ast.Stmt]
) -> tuple[ast.Stmt, ...]:
    """Replace each `return value` by `emit(value)`. The statements after a returning branch move into the other one."""
    for index, statement in enumerate(statements):
        head, tail = tuple(statements[:index]), statements[index + 1 :]
        match statement:
            case ast.Return(value):
                return (*head, emit(value)) if value else head
            case _ if not _has_return(statement):
                continue
            case ast.Block(body):
                return (*head, ast.Block(_replace_returns([*body, *tail], emit)))
            case ast.If(condition, then_branch, else_branch):
                branches = (then_branch, else_branch or ast.Skip())
                return (
                    *head,
                    ast.If(
                        condition, *(ast.Block(_replace_returns([item, *tail], emit)) for item in branches)
                    ),
                )
            case _:
                raise _EarlyReturnError
    return tuple(statements)


class _Inliner:
    def __init__(self, prefix: str) -> None:
        self._names: Iterator[str] = (f"{prefix}{number}" for number in itertools.count(1))

    def rewrite_statement(self, _: ast.Node, statement: ast.Node) -> Replacement:
        """Inline the outermost calls of one simple statement."""
        try:
            match statement:
                case (
                    ast.Tilde(ast.Call() as call)
                    | ast.TargetIncrement(ast.Call() as call)
                    | ast.CallStatement(call)
                ) if call.definition and _contains_density(call):
                    return self._inline_call(call, ast.TargetIncrement)
                case ast.TargetIncrement() | ast.Assign() | ast.Declare():
                    return self._hoist_calls(statement)
        except _EarlyReturnError:
            pass
        return statement

    def _hoist_calls(self, statement: ast.Stmt) -> Replacement:
        prologue: list[ast.Stmt] = []

        def hoist_call(_: ast.Node, node: ast.Node) -> ast.Node:
            if not (
                isinstance(node, ast.Call)
                and node.definition
                and node.type == REAL
                and _contains_density(node)
            ):
                return node
            name = next(self._names)
            body = self._inline_call(node, lambda value: ast.Assign(ast.Name(name), "=", value))
            prologue.extend([build_statement("real $name;", name=name), body])
            return ast.Name(name)

        (rewritten,) = rewrite_nodes([statement], hoist_call)
        return [*prologue, rewritten] if prologue else statement

    def _inline_call(self, call: ast.Call, emit: Callable[[ast.Expr], ast.Stmt]) -> ast.Stmt:
        definition, arguments = call.definition, list(call.bound_arguments)
        assert definition
        if call.is_reduce_sum:  # One partial sum covers all the terms.
            arguments[1:3] = ast.IntLiteral(1), build_expression("size($terms)", terms=arguments[0])
        prologue: list[ast.Stmt] = []
        values = {
            formal.symbol: self._bind_argument(formal, actual, prologue)
            for formal, actual in zip(definition.arguments, arguments, strict=True)
            if actual
        }
        declarations = [
            node for node in definition.walk() if isinstance(node, ast.Declare | ast.For | ast.ForEach)
        ]
        names = {node.symbol: f"{next(self._names)}_{node.name}" for node in declarations}
        values |= {symbol: ast.Name(name) for symbol, name in names.items()}

        def rename_variable(_: ast.Node, node: Any) -> ast.Node:
            if isinstance(node, ast.Name):
                return values.get(node.symbol, node)  # type: ignore[arg-type]
            return replace(node, name=names[node.symbol]) if getattr(node, "symbol", None) in names else node

        body = _replace_returns(rewrite_nodes([definition.body], rename_variable), emit)
        return ast.Block((*prologue, *body))

    def _bind_argument(self, formal: ast.Argument, actual: ast.Expr, prologue: list[ast.Stmt]) -> ast.Expr:
        """Return the expression that replaces `formal`. A computed value is declared in `prologue`, to run once."""
        formal_type = formal.type_spec.type
        is_promoted = formal_type == REAL and actual.type == INT
        if not is_promoted and (ast.get_root_name(actual) or isinstance(actual, ast.IntLiteral)):
            return actual
        size_functions = ("rows", "cols") if formal_type == MATRIX else ("size",) * formal_type.rank
        if formal_type != MATRIX and (formal_type.rank > 1 or formal_type.base in ("tuple", "unknown")):
            return actual
        name, shape = next(self._names), [ast.Call(function, (actual,)) for function in size_functions]
        prologue.append(ast.Declare(create_type_spec(formal_type, shape), name, actual))
        return ast.Name(name)
