"""Tree-to-tree rewriting, and templates from which transforms build new nodes."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Stmt, Symbol
from bbstan.frontend.parser import PLACEHOLDER_SUFFIX, parse_blocks
from bbstan.frontend.source import Source
from bbstan.frontend.types import Type

Replacement = Node | Sequence[Node]
"""A sequence is spliced into a list of statements or arguments. As the body of a loop or branch it gets braces."""
Rule = Callable[[Any, Any], Replacement]
"""A function of the original node, and of that node with its children already rewritten."""


def rewrite_nodes(roots: Iterable[Node], rule: Rule) -> tuple[Any, ...]:
    """Apply `rule` to every node, children first and from left to right. Unchanged subtrees keep their identity."""
    roots = tuple(roots)
    results: dict[Node, Replacement] = {}
    stack, reverse_postorder = list(roots), []
    while stack:
        reverse_postorder.append(stack.pop())
        stack += reverse_postorder[-1].children
    for node in reversed(reverse_postorder):
        if node not in results:
            results[node] = _inherit_span(rule(node, _replace_children(node, results)), node)
    return _splice_results(roots, results)


def rewrite_expression(expression: Expr, rule: Rule) -> Expr:
    (result,) = rewrite_nodes([expression], rule)
    return result


def replace_nodes(roots: Iterable[Node], replacements: Mapping[Any, Replacement]) -> tuple[Any, ...]:
    """Replace the nodes that are keys of `replacements`."""
    return rewrite_nodes(roots, lambda original, rebuilt: replacements.get(original, rebuilt))


class Rewrites:
    """Changes to a tree, collected by node and applied in one pass. It is a `Rule`."""

    def __init__(self) -> None:
        self._updates: dict[Node, Callable[[Any], Replacement]] = {}
        self._prologues: dict[Node, list[Stmt]] = {}
        self._scoped_nodes: set[Node] = set()

    def __bool__(self) -> bool:
        return bool(self._updates or self._prologues)

    def __call__(self, original: Node, rebuilt: Node) -> Replacement:
        result = self._updates[original](rebuilt) if original in self._updates else rebuilt
        if original not in self._prologues:
            return result
        statements: tuple[Any, ...] = (
            *self._prologues[original],
            *([result] if isinstance(result, Node) else result),
        )
        return ast.Block(statements) if original in self._scoped_nodes else statements

    def update_node(self, node: Node, function: Callable[[Any], Replacement]) -> None:
        """Replace a node by a function of it, which receives the node with its descendants rewritten."""
        assert node not in self._updates, "a node has one replacement"
        self._updates[node] = function

    def replace_node(self, node: Node, replacement: Replacement) -> None:
        self.update_node(node, lambda _: replacement)

    def insert_before(self, statement: Stmt, statements: Iterable[Stmt]) -> None:
        """Put statements before one, or before what replaces it, in the same scope."""
        self._prologues.setdefault(statement, []).extend(statements)

    def declare_counter(self, loop: Stmt, counter: ast.Name) -> None:
        """Declare an integer that starts at 0, in braces around a loop. Transformed parameters need the braces."""
        self.insert_before(loop, build_statements("int $counter = 0;", counter=counter))
        self._scoped_nodes.add(loop)


def _splice_results(nodes: Iterable[Node], results: Mapping[Node, Replacement]) -> tuple[Node, ...]:
    spliced: list[Node] = []
    for node in nodes:
        result = results[node]
        spliced += [result] if isinstance(result, Node) else result
    return tuple(spliced)


def _replace_children(node: Node, results: Mapping[Node, Replacement]) -> Node:
    if all(results[child] is child for child in node.children):
        return node
    changes: dict[str, Any] = {}
    for name, value in node.syntax_fields:
        if isinstance(value, Node):
            result: Any = results[value]
            changes[name] = result if isinstance(result, Node) else join_statements(result)
        elif isinstance(value, tuple):
            changes[name] = _splice_results(value, results)
    return replace(node, **changes)


def _inherit_span(result: Replacement, original: Node) -> Replacement:
    """Give a created statement the span of the one that it replaces, so that Stan's errors name that line."""
    if result is original or not isinstance(original, Stmt) or not original.span:
        return result
    if isinstance(result, Node):
        return result if result.span else replace(result, span=original.span)
    return [node if node.span else replace(node, span=original.span) for node in result]


def join_statements(statements: Sequence[Stmt]) -> Stmt:
    """Return one statement that runs these in a scope of their own."""
    if len(statements) == 1 and not isinstance(statements[0], ast.Declare):
        return statements[0]
    return ast.Block(tuple(statements))


def create_variable(name: str, variable_type: Type) -> ast.Name:
    """Return a reference to a variable that a transform declares, so that expressions built on it are typed."""
    return ast.Name(name, symbol=Symbol(name, variable_type, "local"))


def refer_to_symbol(symbol: Symbol) -> ast.Name:
    return ast.Name(symbol.name, symbol=symbol)


def create_type_spec(variable_type: Type, shape: Sequence[Expr] = ()) -> ast.TypeSpec:
    """Return an unconstrained declared type. With no `shape` it is unsized, as in a function's signature."""
    rank = variable_type.array_rank
    members = tuple(map(create_type_spec, variable_type.members))
    return ast.TypeSpec(
        variable_type.base, rank, tuple(shape[:rank]), sizes=tuple(shape[rank:]), members=members
    )


def to_expression(value: Expr | Symbol | str | float) -> Expr:
    """Convert a symbol, an identifier or a finite number to a node."""
    if isinstance(value, Node):
        return value
    if isinstance(value, Symbol):
        return refer_to_symbol(value)
    if isinstance(value, str):
        assert value.isidentifier(), f"{value!r} is not an identifier: pass a node, not Stan text"
        return ast.Name(value)
    assert math.isfinite(value), f"Stan has no literal for {value}"
    if value < 0:
        return ast.Unary("-", to_expression(-value))
    return ast.IntLiteral(value) if isinstance(value, int) else ast.RealLiteral(repr(float(value)))


def build_statements(template: str, /, **bindings: Any) -> tuple[Stmt, ...]:
    """Build statements or function definitions from a constant template in which `$name` marks a placeholder.

    In place of an expression, a binding is a node, a symbol, an identifier or a number; among arguments or
    subscripts it may be a sequence of those. In place of an identifier (a declared name, a loop variable, a
    function) it is a string, a `Name` or a symbol. In `$name;` it is a statement or a sequence of statements.

    Examples
    --------
    >>> from bbstan.frontend.printer import format_statements
    >>> format_statements(build_statements("target += $w * $term;", w=2, term=build_expression("a + b")))
    'target += 2 * (a + b);'
    """
    return tuple(_instantiate_all(_parse_template(template), bindings))


def build_statement(template: str, /, **bindings: Any) -> Stmt:
    (statement,) = build_statements(template, **bindings)
    return statement


def build_expression(template: str, /, **bindings: Any) -> Expr:
    """Build an expression from a template, as `build_statements` does. Operands need no parentheses."""
    (statement,) = _parse_template(f"target += {template};")
    (expression,) = _instantiate_all(statement.children, bindings)
    return expression


@lru_cache(maxsize=1024)
def _parse_template(template: str) -> tuple[Stmt, ...]:
    text = re.sub(r"\$(\w+)", rf"\1{PLACEHOLDER_SUFFIX}", template)
    return parse_blocks(Source.from_text(f"model {{ {text}\n}}", "template"))[0].statements


def _instantiate_all(templates: Iterable[Node], bindings: Mapping[str, Any]) -> list[Any]:
    """Copy template nodes without their spans, replacing the placeholders."""
    nodes: list[Node] = []
    for template in templates:
        match template:
            case ast.Name(name) | ast.CallStatement(ast.Call(name, span=None)) if name.endswith(
                PLACEHOLDER_SUFFIX
            ):
                value = bindings[name.removesuffix(PLACEHOLDER_SUFFIX)]
                nodes += map(to_expression, value if isinstance(value, list | tuple) else [value])
            case _:
                nodes.append(
                    type(template)(
                        *(_instantiate_field(value, bindings) for _, value in template.syntax_fields)
                    )
                )
    return nodes


def _instantiate_field(value: Any, bindings: Mapping[str, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_instantiate_all(value, bindings))
    if isinstance(value, Node):
        nodes = _instantiate_all([value], bindings)
        return join_statements(nodes) if isinstance(value, Stmt) else nodes[0]
    if isinstance(value, str) and value.endswith(PLACEHOLDER_SUFFIX):
        identifier = bindings[value.removesuffix(PLACEHOLDER_SUFFIX)]
        return identifier if isinstance(identifier, str) else identifier.name
    return value
