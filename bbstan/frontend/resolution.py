"""Name resolution: attach a symbol to each variable, and the program's definitions to each call.

This is the only code that writes to a node. It runs once, on a tree that the parser has just built.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import FunctionDefinition, Node, Stmt, Symbol
from bbstan.frontend.signatures import normalize_density_name
from bbstan.frontend.types import INT, MATRIX, REAL, UNKNOWN, infer_index_type

_MAX_CONTAINER_DEPTH = 100
"""Type inference recurses, so a `for` loop over a more deeply nested expression gets no element type."""


def resolve_names(blocks: Mapping[str, Sequence[Stmt]]) -> None:
    resolver = _Resolver(blocks.get("functions", ()))
    for block_name, statements in blocks.items():
        global_scope = dict(resolver.scope)
        for statement in statements:
            resolver.resolve_statement(statement, block_name)
        if block_name == "model":
            resolver.scope = global_scope


def _annotate_node(node: Node, **annotations: Any) -> None:
    vars(node).update(annotations)


class _Resolver:
    """Walks with an explicit stack, since a long sum or `else if` chain would pass Python's recursion limit."""

    def __init__(self, functions: Sequence[Stmt]) -> None:
        self.overloads: dict[str, tuple[FunctionDefinition, ...]] = {}
        for function in functions:
            if isinstance(function, FunctionDefinition) and not isinstance(function.body, ast.Skip):
                self.overloads[function.name] = (*self.overloads.get(function.name, ()), function)
        self.scope: dict[str, Symbol] = {}
        self.loop_depth = 0

    def resolve_statement(self, statement: Stmt, block_name: str) -> None:
        stack: list[Node | Callable[[], None]] = [statement]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                stack += self._visit_node(item, block_name if item is statement else "local")[::-1]
            else:
                item()

    def _visit_node(self, node: Node, scope_name: str) -> Sequence[Node | Callable[[], None]]:
        """Resolve one node. Return the children and actions that follow it, in order."""
        match node:
            case ast.Name(name):
                _annotate_node(node, symbol=self.scope.get(name))
            case ast.Call():
                self._resolve_call(node)
            case ast.Tilde() if f"{node.density.function[:-6]}_lpmf" in self.overloads:
                _annotate_node(node.density, function=f"{node.density.function[:-6]}_lupmf")
            case ast.Declare() | ast.Argument():
                scope_name = "argument" if isinstance(node, ast.Argument) else scope_name
                symbol = Symbol(
                    node.name, node.type_spec.type, scope_name, node.type_spec, None, self.loop_depth
                )
                return [*node.children, partial(self._declare_symbol, node, symbol)]
            case ast.For() | ast.ForEach() | ast.While():
                return [*node.children[:-1], partial(self._enter_loop, node), node.body, self._save_scope()]
            case ast.Block() | ast.FunctionDefinition():
                return [*node.children, self._save_scope()]
        return node.children

    def _resolve_call(self, call: ast.Call) -> None:
        name = call.function
        if call.is_reduce_sum and isinstance(call.arguments[0], ast.Name):
            name = call.arguments[0].name
        _annotate_node(call, overloads=self.overloads.get(normalize_density_name(name), ()))

    def _declare_symbol(self, node: Node, symbol: Symbol) -> None:
        self.scope[symbol.name] = symbol
        _annotate_node(node, symbol=symbol)

    def _enter_loop(self, loop: ast.Loop) -> None:
        self.loop_depth += 1
        if isinstance(loop, ast.While):
            return
        element_type = INT
        if isinstance(loop, ast.ForEach):
            container_type = loop.container.type if loop.container.depth < _MAX_CONTAINER_DEPTH else UNKNOWN
            element_type = REAL if container_type == MATRIX else infer_index_type(container_type, [True])
        self._declare_symbol(loop, Symbol(loop.name, element_type, "loop", loop=loop))

    def _save_scope(self) -> Callable[[], None]:
        """Return an action that restores the present scope."""
        symbol_count, loop_depth = len(self.scope), self.loop_depth

        def restore_scope() -> None:
            # Stan forbids shadowing, so the symbols that go out of scope are the last ones declared.
            while len(self.scope) > symbol_count:
                self.scope.popitem()
            self.loop_depth = loop_depth

        return restore_scope
