"""A buffer for the statements that replace one statement of the program."""

from collections.abc import Callable, Sequence
from typing import Any

from bbstan.analysis.dataflow.values import ONE_ROW
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt
from bbstan.frontend.rewriting import build_expression, create_type_spec, create_variable, join_statements
from bbstan.frontend.types import INT, MATRIX, VECTOR, Type


def to_vector(operand: Expr) -> Expr:
    """Convert a container to a vector. A scalar is left to broadcast."""
    return operand if operand.type.is_scalar or operand.type == VECTOR else ast.Call("to_vector", (operand,))


class Emitter:
    """Collects statements. `create_increment` returns the statement that adds one term to the sum being built."""

    def __init__(
        self,
        prefix: str,
        keeps_constants: bool,
        create_increment: Callable[[Expr], Stmt] = ast.TargetIncrement,
    ) -> None:
        self.prefix, self.create_increment = prefix, create_increment
        self.keeps_constants = keeps_constants
        """Whether a closed form has the constants that `~` drops."""
        self.statements: list[Stmt] = []
        self.index = create_variable(f"{prefix}i", INT)
        """The variable of the loops that `add_loop` creates."""
        self._local_count = 0

    def add_term(self, template: str, /, **bindings: Any) -> None:
        self.statements.append(self.create_increment(build_expression(template, **bindings)))

    def add_loop(self, count: Expr, *body: Stmt, start: int = 1) -> None:
        self.statements.append(ast.For(self.index.name, ast.IntLiteral(start), count, join_statements(body)))

    def declare_local(self, local_type: Type, shape: Sequence[Expr], value: Expr | None) -> ast.Name:
        self._local_count += 1
        name = f"{self.prefix}{self._local_count}"
        self.statements.append(ast.Declare(create_type_spec(local_type, shape), name, value))
        return create_variable(name, local_type)

    def hoist_operand(self, operand: Expr, length: Expr | None = None) -> Expr:
        """Store an expression in a local variable, so that a loop evaluates it once. `length` is its first size."""
        operand_type = operand.type
        if isinstance(operand, ast.Name | ast.IntLiteral | ast.RealLiteral) or operand_type.base in (
            "unknown",
            "tuple",
        ):
            return operand
        if operand_type.rank == 1:
            shape = [build_expression("num_elements($x)", x=operand)]
        elif operand_type == MATRIX:
            shape = [build_expression("rows($x)", x=operand), build_expression("cols($x)", x=operand)]
        else:
            shape = [
                build_expression("dims($x)[$axis]", x=operand, axis=axis + 1)
                for axis in range(operand_type.rank)
            ]
        return self.declare_local(operand_type, [length, *shape[1:]] if length else shape, operand)

    def add_weighted_sum(self, container: Expr, weights: Expr | None, axis: int = ONE_ROW) -> None:
        """Add a container's elements, with one weight for all of them or with a vector of weights along `axis`."""
        self.statements.append(self._create_weighted_sum(container, weights, axis))

    def _create_weighted_sum(self, container: Expr, weights: Expr | None, axis: int) -> Stmt:
        if container.type.is_nested:
            index = create_variable(f"{self.prefix}i{container.type.array_rank}", INT)
            if weights and axis == 0:
                weights = ast.Index(weights, (index,))
            body = self._create_weighted_sum(ast.Index(container, (index,)), weights, max(axis - 1, ONE_ROW))
            return ast.For(index.name, ast.IntLiteral(1), ast.Call("size", (container,)), body)
        if axis == ONE_ROW:
            total = ast.Call("sum", (container,)) if container.type.rank else container
            return self.create_increment(ast.Binary("*", weights, total) if weights else total)
        if container.type == MATRIX:
            matrix = ast.Transpose(container) if axis else container
            return self.create_increment(
                build_expression("sum(head($w, rows($x))' * $x)", w=weights, x=matrix)
            )
        template = "dot_product(head($w, size($x)), $vector)"
        return self.create_increment(
            build_expression(template, w=weights, x=container, vector=to_vector(container))
        )
