"""The symbolic shapes of simple expressions, as far as the declarations determine them."""

from collections.abc import Mapping
from typing import Any

from bbstan.frontend import Program, ast
from bbstan.frontend.printer import format_expression
from bbstan.frontend.signatures import ELEMENTWISE_FUNCTIONS

Shape = tuple[str, ...] | None
"""The printed expression for each size, so `()` is a scalar. None is unknown, which is always a safe answer."""

_MAX_DEPTH = 100


class ShapeInference:
    def __init__(self, program: Program) -> None:
        self._last_assignments: dict[ast.Symbol | None, int] = {
            root.symbol: node.span.start
            for node in program.iter_nodes()
            if isinstance(node, ast.Assign) and node.span and (root := ast.get_root_name(node.target))
        }
        """The source offset of the last assignment to each variable."""

    def get_declared_shape(self, symbol: ast.Symbol) -> Shape:
        """Return None if a size reads a variable that is assigned to after the declaration."""
        if symbol.type.is_scalar:
            return ()
        if not symbol.shape or symbol.type.members:
            return None
        for size in symbol.shape:
            if size.span and any(
                self._last_assignments.get(read, -1) > size.span.start for read in size.symbols
            ):
                return None
        return tuple(map(format_expression, symbol.shape))

    def is_nonempty(self, expression: ast.Expr, data: Mapping[str, Any]) -> bool:
        """Return True if each size of the expression is a positive literal or a positive integer of the data."""
        shape = self.infer_shape(expression)
        return shape is not None and all(
            (int(size) if size.isdigit() else data.get(size, 0)) > 0 for size in shape
        )

    def infer_shape(self, expression: ast.Expr, depth: int = 0) -> Shape:
        if depth > _MAX_DEPTH:
            return None
        match expression:
            case ast.Name(symbol=ast.Symbol() as symbol):
                return self.get_declared_shape(symbol)
            case ast.IntLiteral() | ast.RealLiteral():
                return ()
            case ast.Unary(_, operand):
                return self.infer_shape(operand, depth + 1)
            case ast.Binary(operator, left, right):
                return _infer_binary_shape(
                    operator, self.infer_shape(left, depth + 1), self.infer_shape(right, depth + 1)
                )
            case ast.Index():
                return self._infer_index_shape(expression, depth + 1)
            case ast.Call(function, (operand,), overloads=()) if function in ELEMENTWISE_FUNCTIONS:
                return self.infer_shape(operand, depth + 1)
            case ast.Call("rep_vector" | "rep_row_vector", (_, size)):
                return (format_expression(size),)
        return () if expression.depth < _MAX_DEPTH and expression.type.is_scalar else None

    def _infer_index_shape(self, index: ast.Index, depth: int) -> Shape:
        base = self.infer_shape(index.base, depth)
        if base is None:
            return () if index.depth < _MAX_DEPTH and index.type.is_scalar else None
        sizes: list[str] = []
        for size, subscript in zip(base, index.subscripts, strict=False):
            selected: Shape
            if isinstance(subscript, ast.Slice):
                selected = None if subscript.children else (size,)
            else:
                selected = self.infer_shape(subscript, depth)
            if selected is None:
                return None
            sizes += selected
        return (*sizes, *base[len(index.subscripts) :])


def _infer_binary_shape(operator: str, left: Shape, right: Shape) -> Shape:
    if () in (left, right):
        return right if left == () else left
    if operator in ("+", "-", ".*", "./"):
        return left or right  # stanli checks that the two agree
    if operator == "*" and left and right and len(left) == 2:
        return left[:1] + right[1:]
    return None
