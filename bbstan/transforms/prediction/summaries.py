"""Restriction of a program's summaries to the fitted rows, so that appended rows do not change a centre or a scale.

An axis is recognised at run time by its length, so the rules hold inside functions too. They are not complete: the
caller must check that the fitted rows' densities are unchanged.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from bbstan.analysis.use_def import find_assigned_symbols
from bbstan.frontend import ast
from bbstan.frontend.rewriting import build_expression, create_variable, rewrite_expression
from bbstan.frontend.signatures import SIZE_FUNCTIONS, split_names
from bbstan.frontend.types import INT, MATRIX

_REDUCTIONS = split_names(
    "mean sd variance sum prod min max norm1 norm2 dot_self dot_product quantile crossprod"
)
_REAL_FUNCTIONS = split_names("sqrt inv inv_sqrt log pow")


def create_count(count: int | str) -> ast.Expr:
    return create_variable(count, INT) if isinstance(count, str) else ast.IntLiteral(count)


class SummaryRestriction:
    """A rewriting rule. `sizes` maps each size variable that has grown to its fitted and its present value.

    Each is a number, or the name of a variable that holds it.
    """

    def __init__(
        self, sizes: Mapping[str, tuple[int | str, int | str]], excluded_loops: Collection[ast.Node] = ()
    ) -> None:
        self.sizes, self.excluded_loops = sizes, excluded_loops

    def __call__(self, original: ast.Node, node: Any) -> ast.Node:
        match node:
            case _ if not self.sizes:
                return node
            case ast.Call("qr_thin_R" | "qr_R", (matrix,)):
                return build_expression("qr_thin_R($fitted)", fitted=self._restrict_rows(matrix))
            case ast.Call("qr_thin_Q" | "qr_Q", (matrix,)):
                return build_expression(
                    "$all / qr_thin_R($fitted)", all=matrix, fitted=self._restrict_rows(matrix)
                )
            case ast.Call(function, arguments) if function in _REDUCTIONS and not node.definition:
                count = 2 if function == "dot_product" else 1
                return replace(
                    node, arguments=(*map(self._restrict_rows, arguments[:count]), *arguments[count:])
                )
            case ast.Call(function, arguments) if function in _REAL_FUNCTIONS:
                return replace(node, arguments=tuple(map(self._restrict_counts, arguments)))
            case ast.Binary(_, left, right) if node.type.base not in ("int", "unknown"):
                return replace(node, left=self._restrict_counts(left), right=self._restrict_counts(right))
            case ast.Declare(type_spec, _, ast.Expr() as value) if type_spec.kind == "real":
                return replace(node, value=self._restrict_counts(value))
            case ast.For(_, _, high) if self._is_accumulation(original):
                return replace(node, high=self._restrict_counts(high))
        return node

    def _to_fitted_length(self, length: ast.Expr) -> ast.Expr:
        result = length
        for fitted, total in self.sizes.values():
            template = "$length == $total ? $fitted : $other"
            result = build_expression(
                template, length=length, total=create_count(total), fitted=create_count(fitted), other=result
            )
        return result

    def _may_have_grown(self, symbol: ast.Symbol) -> bool:
        if symbol.scope == "argument":
            return bool(symbol.type.rank)
        return any(
            item.scope != "data" or item.name in self.sizes for size in symbol.shape for item in size.symbols
        )

    def _restrict_rows(self, container: ast.Expr) -> ast.Expr:
        if not any(map(self._may_have_grown, container.symbols)) or not (
            container.type.rank == 1 or container.type == MATRIX
        ):
            return container
        length = ast.Call("rows" if container.type == MATRIX else "size", (container,))
        return ast.Index(container, (ast.Slice(ast.IntLiteral(1), self._to_fitted_length(length)),))

    def _restrict_counts(self, operand: ast.Expr) -> ast.Expr:
        """Replace the number of rows in an integer operand of real arithmetic, such as the `N - 1` of a variance."""

        def replace_count(_: ast.Node, node: ast.Node) -> ast.Node:
            if isinstance(node, ast.Name) and node.type == INT:
                if node.name in self.sizes and node.symbol and node.symbol.scope == "data":
                    return create_count(self.sizes[node.name][0])
                return (
                    self._to_fitted_length(node)
                    if node.symbol and node.symbol.scope in ("argument", "local")
                    else node
                )
            is_length = isinstance(node, ast.Call) and node.function in SIZE_FUNCTIONS and node.type == INT
            return self._to_fitted_length(node) if is_length else node  # type: ignore[arg-type]

        if operand.type != INT or any(isinstance(node, ast.Index) for node in operand.walk()):
            return operand
        return rewrite_expression(operand, replace_count)

    def _is_accumulation(self, loop: ast.Node) -> bool:
        """Return True for a loop that only updates data with no grown axis, as a hand-written mean does."""
        declared = {node.symbol for node in loop.walk() if isinstance(node, ast.Declare)}
        assigned = find_assigned_symbols(loop) - declared
        return loop not in self.excluded_loops and not any(map(self._may_have_grown, assigned))
