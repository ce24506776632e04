"""The typed syntax tree.

Nodes are immutable and compare by identity, so they can key a dictionary. To compare two expressions by structure,
compare their `printer.format_expression` texts. A node's positional fields are its syntax, and can be matched:

    case Binary("*", left, Call("log", (argument,))): ...

Parentheses have no node: the printer restores them from precedence. `real a, b;` is two `Declare` statements.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from bbstan.frontend import signatures, types
from bbstan.frontend.types import INT, INT_ARRAY, MATRIX, REAL, ROW_VECTOR, UNKNOWN, Type


class Span(NamedTuple):
    """The node's source is `text[start:end]`."""

    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Node:
    span: Span | None = field(default=None, kw_only=True, repr=False)
    """None for a node that a transform created."""

    @property
    def syntax_fields(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in self.__match_args__]  # type: ignore[var-annotated]

    @cached_property
    def children(self) -> tuple[Node, ...]:
        children: list[Node] = []
        for _, value in self.syntax_fields:
            if isinstance(value, Node):
                children.append(value)
            elif isinstance(value, tuple):
                children += value
        return tuple(children)

    def walk(self) -> Iterator[Node]:
        """Iterate over this node and its descendants, parents first."""
        stack: list[Node] = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children[::-1]

    @cached_property
    def variable_names(self) -> frozenset[str]:
        """The names that occur as `Name` nodes in this subtree."""
        return frozenset(node.name for node in self.walk() if isinstance(node, Name))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The resolved variables that occur in this subtree."""
        return frozenset(node.symbol for node in self.walk() if isinstance(node, Name) and node.symbol)

    @cached_property
    def depth(self) -> int:
        """The number of levels below this node. Check it before recursing into a user's program."""
        depth, level = 0, self.children
        while level:
            depth, level = depth + 1, tuple(child for node in level for child in node.children)
        return depth


@dataclass(frozen=True, eq=False)
class Symbol:
    """A declared variable, loop variable or function argument. Two declarations of one name are two symbols."""

    name: str
    type: Type
    scope: str
    """The block at whose top level it is declared, or else `local`, `argument` or `loop`."""
    type_spec: TypeSpec | None = field(default=None, repr=False)
    """Its declared type. None for a loop variable."""
    loop: Loop | None = field(default=None, repr=False)
    """The loop that declares a loop variable."""
    loop_depth: int = 0
    """The number of loops around its declaration, within its function or block."""

    @property
    def shape(self) -> tuple[Expr, ...]:
        """Its declared sizes. Empty for a scalar, an argument or a loop variable."""
        return self.type_spec.shape if self.type_spec else ()

    @property
    def is_data(self) -> bool:
        return self.scope in ("data", "transformed data")


# Expressions


class Expr(Node):
    @property
    def type(self) -> Type:
        """Inferred from the operands on first use, so created nodes are typed too."""
        return UNKNOWN


@dataclass(frozen=True, eq=False)
class Name(Expr):
    name: str
    symbol: Symbol | None = field(default=None, kw_only=True, repr=False)
    """None for the name of a function, and for an undeclared variable."""

    @property
    def type(self) -> Type:
        return self.symbol.type if self.symbol else UNKNOWN


@dataclass(frozen=True, eq=False)
class IntLiteral(Expr):
    value: int

    @property
    def type(self) -> Type:
        return INT


@dataclass(frozen=True, eq=False)
class RealLiteral(Expr):
    text: str

    @property
    def value(self) -> float:
        return float(self.text)

    @property
    def type(self) -> Type:
        return REAL


@dataclass(frozen=True, eq=False)
class ImaginaryLiteral(Expr):
    text: str


@dataclass(frozen=True, eq=False)
class StringLiteral(Expr):
    text: str
    """Without the quotation marks."""


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """A function call. In `y ~ normal(mu, 1)` it is `normal_lupdf(y | mu, 1)`."""

    function: str
    arguments: tuple[Expr, ...]
    overloads: tuple[FunctionDefinition, ...] = field(default=(), kw_only=True, repr=False)
    """The program's own definitions of the function. For `reduce_sum`, those of its partial sum function."""

    @cached_property
    def family(self) -> str:
        """`normal` for `normal_lpdf` or `normal_lccdf`. Empty if it is not a distribution function."""
        return signatures.split_distribution_name(self.function)[0]

    @cached_property
    def suffix(self) -> str:
        """`lpdf`, `lupdf`, `lpmf`, `lupmf`, `cdf`, `lcdf` or `lccdf`. Empty for any other function."""
        return signatures.split_distribution_name(self.function)[1]

    @property
    def is_reduce_sum(self) -> bool:
        return self.function in signatures.REDUCE_SUM_FUNCTIONS and len(self.arguments) >= 3

    @cached_property
    def bound_arguments(self) -> tuple[Expr | None, ...]:
        """The expression passed for each argument of `definition`. `reduce_sum` supplies the two that are None."""
        if self.is_reduce_sum:
            return (self.arguments[1], None, None, *self.arguments[3:])
        return self.arguments

    @cached_property
    def definition(self) -> FunctionDefinition | None:
        """The overload that needs the fewest promotions. None for a built-in function."""
        return next(iter(self.best_overloads), None)

    @cached_property
    def best_overloads(self) -> tuple[FunctionDefinition, ...]:
        """The overloads that tie for the fewest promotions: several only if an argument's type is unknown."""
        if not self.overloads:
            return ()
        actual_types = [argument.type if argument else INT for argument in self.bound_arguments]
        costs = {
            overload: cost
            for overload in self.overloads
            if (cost := overload.count_promotions(actual_types)) is not None
        }
        return tuple(overload for overload, cost in costs.items() if cost == min(costs.values()))

    @cached_property
    def type(self) -> Type:
        if self.suffix or self.is_reduce_sum:
            return REAL
        if self.definition:
            return self.definition.return_type.type
        return signatures.infer_builtin_type(self.function, [argument.type for argument in self.arguments])


@dataclass(frozen=True, eq=False)
class Truncated(Expr):
    """`normal(mu, 1) T[lower, upper]`, with at least one bound. It occurs only as the value of a `Tilde`."""

    density: Call
    lower: Expr | None
    upper: Expr | None

    @property
    def type(self) -> Type:
        return REAL


@dataclass(frozen=True, eq=False)
class Slice(Expr):
    """The subscript `low:high`. An empty subscript, as in `x[, 2]`, has neither end."""

    low: Expr | None
    high: Expr | None

    @property
    def type(self) -> Type:
        return INT_ARRAY


@dataclass(frozen=True, eq=False)
class Index(Expr):
    base: Expr
    subscripts: tuple[Expr, ...]

    @cached_property
    def type(self) -> Type:
        return types.infer_index_type(self.base.type, [not item.type.array_rank for item in self.subscripts])


@dataclass(frozen=True, eq=False)
class Member(Expr):
    """A tuple's member, as in `pair.1`."""

    base: Expr
    position: int

    @cached_property
    def type(self) -> Type:
        members = self.base.type.members
        return members[self.position - 1] if 0 < self.position <= len(members) else UNKNOWN


@dataclass(frozen=True, eq=False)
class Unary(Expr):
    operator: str
    operand: Expr

    @cached_property
    def type(self) -> Type:
        return INT if self.operator == "!" else self.operand.type


@dataclass(frozen=True, eq=False)
class Transpose(Expr):
    operand: Expr

    @cached_property
    def type(self) -> Type:
        return types.infer_transpose_type(self.operand.type)


@dataclass(frozen=True, eq=False)
class Binary(Expr):
    operator: str
    left: Expr
    right: Expr

    @cached_property
    def type(self) -> Type:
        return types.infer_binary_type(self.operator, self.left.type, self.right.type)


@dataclass(frozen=True, eq=False)
class Conditional(Expr):
    condition: Expr
    if_true: Expr
    if_false: Expr

    @cached_property
    def type(self) -> Type:
        return types.promote_types([self.if_true.type, self.if_false.type])


@dataclass(frozen=True, eq=False)
class ArrayLiteral(Expr):
    """`{a, b}`."""

    elements: tuple[Expr, ...]

    @cached_property
    def type(self) -> Type:
        return types.promote_types([element.type for element in self.elements]).add_array_dimensions(1)


@dataclass(frozen=True, eq=False)
class RowLiteral(Expr):
    """`[a, b]`: a row vector, or a matrix if the elements are row vectors."""

    elements: tuple[Expr, ...]

    @cached_property
    def type(self) -> Type:
        return MATRIX if self.elements and self.elements[0].type.rank else ROW_VECTOR


@dataclass(frozen=True, eq=False)
class TupleLiteral(Expr):
    elements: tuple[Expr, ...]

    @cached_property
    def type(self) -> Type:
        return Type("tuple", 0, tuple(element.type for element in self.elements))


# Declared types


@dataclass(frozen=True, eq=False)
class TypeSpec(Node):
    """A type as it is declared, with its sizes and constraints."""

    kind: str
    """Stan's name for the type inside any array: `int`, `vector`, `simplex`, `void`, ..."""
    array_rank: int = 0
    array_sizes: tuple[Expr, ...] = ()
    """Empty in a function's signature."""
    lower: Expr | None = None
    upper: Expr | None = None
    offset: Expr | None = None
    multiplier: Expr | None = None
    sizes: tuple[Expr, ...] = ()
    """The sizes of the vector or matrix."""
    members: tuple[TypeSpec, ...] = ()

    @property
    def element_kind(self) -> Literal["int", "real", "complex", "tuple"]:
        if self.kind == "int":
            return "int"
        if self.kind == "tuple":
            return "tuple"
        return "complex" if self.kind.startswith("complex") else "real"

    @cached_property
    def shape(self) -> tuple[Expr, ...]:
        """The size of every axis. A square matrix that is declared with one size has it twice."""
        is_square = len(self.sizes) == 1 and self.kind.startswith(("cov_", "corr_", "cholesky_"))
        return self.array_sizes + self.sizes * (1 + is_square)

    @property
    def constraints(self) -> dict[str, Expr]:
        """Those of `lower`, `upper`, `offset` and `multiplier` that are given."""
        given = {
            "lower": self.lower,
            "upper": self.upper,
            "offset": self.offset,
            "multiplier": self.multiplier,
        }
        return {name: expression for name, expression in given.items() if expression}

    @property
    def is_constrained(self) -> bool:
        """True if it has a bound or a constrained kind. An offset or a multiplier is not a constraint."""
        if self.lower or self.upper or any(member.is_constrained for member in self.members):
            return True
        return self.element_kind == "real" and self.kind not in ("real", "vector", "row_vector", "matrix")

    @cached_property
    def type(self) -> Type:
        base = self.kind
        if self.element_kind == "complex" or base == "void":
            base = "unknown"
        elif base.endswith("matrix") or base.startswith("cholesky"):
            base = "matrix"
        elif base not in ("int", "real", "row_vector", "tuple"):
            base = "vector"
        return Type(base, self.array_rank, tuple(member.type for member in self.members))


# Statements


class Stmt(Node):
    pass


@dataclass(frozen=True, eq=False)
class Declare(Stmt):
    type_spec: TypeSpec
    name: str
    value: Expr | None = None
    symbol: Symbol = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]
    """Set by name resolution."""


@dataclass(frozen=True, eq=False)
class Assign(Stmt):
    target: Expr
    operator: str
    """`=`, `+=`, `.*=`, ..."""
    value: Expr


@dataclass(frozen=True, eq=False)
class TargetIncrement(Stmt):
    """`target += value;`"""

    value: Expr


@dataclass(frozen=True, eq=False)
class JacobianIncrement(Stmt):
    """`jacobian += value;`"""

    value: Expr


@dataclass(frozen=True, eq=False)
class Tilde(Stmt):
    """A `~` statement. `value` is what it adds to the target."""

    value: Call | Truncated

    @property
    def density(self) -> Call:
        return self.value.density if isinstance(self.value, Truncated) else self.value


@dataclass(frozen=True, eq=False)
class CallStatement(Stmt):
    """A call of a void function, `print` or `reject`."""

    call: Call


@dataclass(frozen=True, eq=False)
class Return(Stmt):
    value: Expr | None = None


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    pass


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    pass


@dataclass(frozen=True, eq=False)
class Skip(Stmt):
    """An empty statement."""


@dataclass(frozen=True, eq=False)
class Block(Stmt):
    statements: tuple[Stmt, ...]
    profile: str | None = None
    """The name in `profile("name") { ... }`."""


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then_branch: Stmt
    else_branch: Stmt | None = None


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Stmt


@dataclass(frozen=True, eq=False)
class For(Stmt):
    name: str
    low: Expr
    high: Expr
    body: Stmt
    symbol: Symbol = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class ForEach(Stmt):
    name: str
    container: Expr
    body: Stmt
    symbol: Symbol = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]


Loop = For | ForEach | While


@dataclass(frozen=True, eq=False)
class Argument(Node):
    """A formal argument of a function."""

    type_spec: TypeSpec
    name: str
    is_data: bool = False
    symbol: Symbol = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class FunctionDefinition(Stmt):
    return_type: TypeSpec
    name: str
    arguments: tuple[Argument, ...]
    body: Stmt
    """`Skip` in a forward declaration."""

    def count_promotions(self, actual_types: list[Type]) -> int | None:
        """Return how many promotions a call with these types needs, or None if they do not match."""
        if len(actual_types) != len(self.arguments):
            return None
        pairs = zip(actual_types, self.arguments, strict=True)
        counts = [types.count_promotions(actual, argument.type_spec.type) for actual, argument in pairs]
        return None if None in counts else sum(filter(None, counts))


def split_subscripts(target: Expr) -> tuple[Expr, tuple[Expr, ...]]:
    """Split `x[i][j, k]` into `x` and `(i, j, k)`. The split stops at an inner subscript that is not a scalar."""
    subscripts: tuple[Expr, ...] = ()
    while isinstance(target, Index):
        if subscripts and not all(subscript.type.is_scalar for subscript in target.subscripts):
            break
        subscripts = target.subscripts + subscripts
        target = target.base
    return target, subscripts


def get_root_name(expression: Expr) -> Name | None:
    """Return the variable `y` of `y`, `y[n][k]` or `y.1`, or None if the expression does not start from one."""
    while isinstance(expression, Index | Member):
        expression = expression.base
    return expression if isinstance(expression, Name) else None


def has_rng_call(node: Node) -> bool:
    """Return True if `node` draws a random number. Stan lets a function do so only if its name ends in `_rng`."""
    return any(isinstance(item, Call) and item.function.endswith("_rng") for item in node.walk())
