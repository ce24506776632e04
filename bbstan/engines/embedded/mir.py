"""stanli's MIR: the typed tree that its stanc makes of a program, and that its runtime executes.

The passes rewrite this tree and not the source, because it has the type of every expression. Expressions are
treated as immutable and may be shared. A pass may modify a statement in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


class Leaf(IntEnum):
    """A type without its array dimensions. The values are stanli's tags."""

    UNKNOWN = 0
    INT = 1
    REAL = 2
    COMPLEX = 3
    VECTOR = 4
    ROW_VECTOR = 5
    MATRIX = 6

    @property
    def stanc_name(self) -> str:
        """`RowVector` for `ROW_VECTOR`. stanc prefixes `U` for an unsized type and `S` for a sized one."""
        return self.name.title().replace("_", "")


class Library(IntEnum):
    STAN = 0
    """Stan's functions, operators and index descriptors such as `IndexSingle`."""
    INTERNAL = 1
    """Functions that only stanc generates, such as `FnReadParam`."""
    USER = 2


class Type(NamedTuple):
    leaf: Leaf
    array_rank: int = 0
    is_data: bool = False
    """stanc's label. It is True for every integer, even one that depends on the parameters."""
    is_promoted: bool = False
    """True if this is an integer expression that is used as a real."""

    @property
    def is_scalar(self) -> bool:
        return self.array_rank == 0 and self.leaf in (Leaf.INT, Leaf.REAL)


INT, REAL, VECTOR = Type(Leaf.INT, is_data=True), Type(Leaf.REAL), Type(Leaf.VECTOR)
NO_TYPE = Type(Leaf.UNKNOWN)


class Expression:
    __slots__ = ("type",)
    type: Type

    @property
    def operands(self) -> Sequence[Expression]:
        return ()

    def map_operands(self, transform: Transform) -> Expression:
        """Return a copy with `transform` applied to each operand, from left to right."""
        return self


Transform = Callable[[Expression], Expression]


@dataclass(slots=True, eq=False)
class Variable(Expression):
    name: str
    type: Type


@dataclass(slots=True, eq=False)
class Literal(Expression):
    value: int | float | str
    type: Type


@dataclass(slots=True, eq=False)
class Call(Expression):
    name: str
    arguments: Sequence[Expression]
    type: Type
    library: Library = Library.STAN
    drops_constants: bool = False
    """True for `_lupdf`, `_lupmf` and the density of a `~` statement."""

    @property
    def operands(self) -> Sequence[Expression]:
        return self.arguments

    def map_operands(self, transform: Transform) -> Call:
        arguments = [transform(argument) for argument in self.arguments]
        return Call(self.name, arguments, self.type, self.library, self.drops_constants)


@dataclass(slots=True, eq=False)
class Indexed(Expression):
    base: Expression
    indices: Sequence[Expression]
    """Calls of `IndexSingle`, `IndexBetween`, `IndexUpfrom`, `IndexMulti` or `IndexAll`."""
    type: Type

    @property
    def operands(self) -> Sequence[Expression]:
        return (self.base, *self.indices)

    def map_operands(self, transform: Transform) -> Indexed:
        return Indexed(transform(self.base), [transform(index) for index in self.indices], self.type)


@dataclass(slots=True, eq=False)
class Ternary(Expression):
    condition: Expression
    if_true: Expression
    if_false: Expression
    type: Type

    @property
    def operands(self) -> Sequence[Expression]:
        return self.condition, self.if_true, self.if_false

    def map_operands(self, transform: Transform) -> Ternary:
        return Ternary(
            transform(self.condition), transform(self.if_true), transform(self.if_false), self.type
        )


@dataclass(slots=True, eq=False)
class Logical(Expression):
    operator: str
    """`&&` or `||`."""
    left: Expression
    right: Expression
    type: Type

    @property
    def operands(self) -> Sequence[Expression]:
        return self.left, self.right

    def map_operands(self, transform: Transform) -> Logical:
        return Logical(self.operator, transform(self.left), transform(self.right), self.type)


@dataclass(slots=True, eq=False)
class UnknownExpression(Expression):
    """An expression that stanli cannot represent, such as a tuple's member."""

    type: Type


@dataclass(slots=True, eq=False)
class SizedType:
    base: str
    """`SInt`, `SVector`, `SArray`, ... Empty if `unsized_text` gives the type."""
    sizes: Sequence[Expression] = ()
    array_element: str = ""
    unsized_text: str = ""


@dataclass(slots=True, eq=False)
class Constraint:
    tag: int
    arguments: Sequence[Expression]
    """Bounds, or an offset and a multiplier."""
    unsupported_text: str

    def map_arguments(self, transform: Transform) -> Constraint:
        return Constraint(self.tag, list(map(transform, self.arguments)), self.unsupported_text)


class Statement:
    __slots__ = ()

    @property
    def expressions(self) -> Sequence[Expression]:
        """The statement's own expressions, without those of nested statements."""
        return ()

    @property
    def bodies(self) -> Sequence[list[Statement]]:
        """The lists of directly nested statements."""
        return ()

    def map_expressions(self, transform: Transform) -> Statement:
        """Return a copy with `transform` applied to its own expressions. It shares the original's `bodies`."""
        return self


@dataclass(slots=True, eq=False)
class Declare(Statement):
    name: str
    sized_type: SizedType
    is_data: bool
    value: Expression | None = None
    """For a parameter a call of `FnReadParam`, and for a size that stanc stores, that size. Otherwise None."""
    constraint: Constraint | None = None
    read_sizes: Sequence[Expression] = ()

    @property
    def expressions(self) -> Sequence[Expression]:
        bounds = self.constraint.arguments if self.constraint else ()
        return (*self.sized_type.sizes, *bounds, *self.read_sizes, *([self.value] if self.value else ()))

    def map_expressions(self, transform: Transform) -> Declare:
        old = self.sized_type
        return Declare(
            self.name,
            SizedType(old.base, list(map(transform, old.sizes)), old.array_element, old.unsized_text),
            self.is_data,
            self.value and transform(self.value),
            self.constraint and self.constraint.map_arguments(transform),
            list(map(transform, self.read_sizes)),
        )


@dataclass(slots=True, eq=False)
class Assign(Statement):
    name: str
    value: Expression
    indices: Sequence[Expression] = ()

    @property
    def expressions(self) -> Sequence[Expression]:
        return (self.value, *self.indices)

    def map_expressions(self, transform: Transform) -> Assign:
        return Assign(self.name, transform(self.value), list(map(transform, self.indices)))


@dataclass(slots=True, eq=False)
class TargetIncrement(Statement):
    value: Expression

    @property
    def expressions(self) -> Sequence[Expression]:
        return (self.value,)

    def map_expressions(self, transform: Transform) -> TargetIncrement:
        return TargetIncrement(transform(self.value))


@dataclass(slots=True, eq=False)
class CallStatement(Statement):
    """A call of a void function, or of an internal one such as `FnReject`, `FnCheck` or `FnWriteParam`."""

    name: str
    arguments: Sequence[Expression]
    constraint: Constraint | None = None
    checked_name: str = ""
    is_user_defined: bool = False

    @property
    def expressions(self) -> Sequence[Expression]:
        return (*self.arguments, *self.constraint.arguments) if self.constraint else self.arguments

    def map_expressions(self, transform: Transform) -> CallStatement:
        arguments = list(map(transform, self.arguments))
        constraint = self.constraint and self.constraint.map_arguments(transform)
        return CallStatement(self.name, arguments, constraint, self.checked_name, self.is_user_defined)


@dataclass(slots=True, eq=False)
class Block(Statement):
    body: list[Statement]

    @property
    def bodies(self) -> Sequence[list[Statement]]:
        return (self.body,)


@dataclass(slots=True, eq=False)
class For(Statement):
    name: str
    lower: Expression
    upper: Expression
    body: list[Statement]

    @property
    def expressions(self) -> Sequence[Expression]:
        return self.lower, self.upper

    @property
    def bodies(self) -> Sequence[list[Statement]]:
        return (self.body,)

    def map_expressions(self, transform: Transform) -> For:
        return For(self.name, transform(self.lower), transform(self.upper), self.body)


@dataclass(slots=True, eq=False)
class While(Statement):
    condition: Expression
    body: list[Statement]

    @property
    def expressions(self) -> Sequence[Expression]:
        return (self.condition,)

    @property
    def bodies(self) -> Sequence[list[Statement]]:
        return (self.body,)

    def map_expressions(self, transform: Transform) -> While:
        return While(transform(self.condition), self.body)


@dataclass(slots=True, eq=False)
class If(Statement):
    condition: Expression
    then_body: list[Statement]
    else_body: list[Statement] = field(default_factory=list)

    @property
    def expressions(self) -> Sequence[Expression]:
        return (self.condition,)

    @property
    def bodies(self) -> Sequence[list[Statement]]:
        return self.then_body, self.else_body

    def map_expressions(self, transform: Transform) -> If:
        return If(transform(self.condition), self.then_body, self.else_body)


@dataclass(slots=True, eq=False)
class Return(Statement):
    value: Expression | None = None

    @property
    def expressions(self) -> Sequence[Expression]:
        return (self.value,) if self.value else ()

    def map_expressions(self, transform: Transform) -> Return:
        return Return(self.value and transform(self.value))


class Break(Statement):
    __slots__ = ()


class Continue(Statement):
    __slots__ = ()


class UnknownStatement(Statement):
    """A statement that stanli cannot represent, such as `jacobian +=`."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class Function:
    name: str
    argument_names: Sequence[str]
    argument_types: Sequence[Type]
    body: list[Statement]


@dataclass(slots=True, eq=False)
class Program:
    data_types: dict[str, SizedType]
    transformed_data: list[Statement]
    """Reads the data, then runs the transformed data block."""
    log_density: list[Statement]
    """Reads the parameters, then runs the transformed parameters and model blocks."""
    outputs: list[Statement]
    """Writes the parameters, transformed parameters and generated quantities."""
    functions: list[Function]
    output_names: Sequence[str]
    unconstrain: list[Statement]
    """Maps parameter values to an unconstrained point."""

    @property
    def sections(self) -> Sequence[list[Statement]]:
        return self.transformed_data, self.log_density, self.outputs, self.unconstrain

    @property
    def procedures(self) -> Sequence[list[Statement]]:
        """The sections and the bodies of the functions."""
        return (*self.sections, *(function.body for function in self.functions))


def list_statements(statements: Iterable[Statement]) -> list[Statement]:
    """Return the statements and all that are nested in them, parents first."""
    result = list(statements)
    for statement in result:
        for body in statement.bodies:
            result += body
    return result


def list_subexpressions(expressions: Iterable[Expression]) -> list[Expression]:
    """Return the expressions and all their operands, parents first."""
    result = list(expressions)
    for expression in result:
        result += expression.operands
    return result


def list_expressions(statements: Iterable[Statement]) -> list[Expression]:
    """Return every expression at any depth of the statements."""
    return list_subexpressions(
        root for statement in list_statements(statements) for root in statement.expressions
    )


def count_expressions(statements: Iterable[Statement]) -> int:
    """Count the statements' own expressions and their operands, without those of nested statements."""
    return len(list_subexpressions(root for statement in statements for root in statement.expressions))


def iterate_bodies(statements: list[Statement]) -> Iterator[list[Statement]]:
    """Iterate over `statements` and every list nested in it, innermost first. The caller may modify each in place."""
    yield from [body for statement in reversed(list_statements(statements)) for body in statement.bodies]
    yield statements


def get_variable_names(expressions: Iterable[Expression]) -> set[str]:
    return {node.name for node in list_subexpressions(expressions) if isinstance(node, Variable)}


def get_assigned_names(statements: Iterable[Statement]) -> set[str]:
    return {statement.name for statement in list_statements(statements) if isinstance(statement, Assign)}


def get_empty_declared_names(statements: Iterable[Statement]) -> set[str]:
    """Return the containers that are declared with a literal size of 0, and so take the size of their first value."""
    declarations = (node for node in list_statements(statements) if isinstance(node, Declare))
    return {
        node.name
        for node in declarations
        if any(isinstance(size, Literal) and not size.value for size in node.sized_type.sizes)
    }


def is_parameter(statement: Statement) -> bool:
    return (
        isinstance(statement, Declare)
        and isinstance(statement.value, Call)
        and statement.value.name == "FnReadParam"
    )


def only_writes_outputs(statement: Statement) -> bool:
    """Return True for a call of `FnWriteParam`, and for the loops and branches that stanc puts around such calls."""
    nested = [node for body in statement.bodies for node in body]
    if nested:
        return all(map(only_writes_outputs, nested))
    return isinstance(statement, CallStatement) and statement.name == "FnWriteParam"


def is_stateful(expression: Expression) -> bool:
    """Return True for a call that reads or changes the target or the random number generator."""
    return isinstance(expression, Call) and (
        expression.name == "target" or expression.name.endswith(("_rng", "_lp", "_jacobian"))
    )


def create_int(value: int) -> Literal:
    return Literal(value, INT)


def create_call(name: str, result_type: Type, *arguments: Expression) -> Call:
    """Return a call of one of Stan's functions, which is data if it has arguments and they all are."""
    is_data = bool(arguments) and all(argument.type.is_data for argument in arguments)
    return Call(name, arguments, result_type._replace(is_data=is_data))


def create_variable(name: str, value_type: Type) -> Variable:
    """Return a variable that can hold a value of this type."""
    return Variable(
        name, Type(value_type.leaf, value_type.array_rank, value_type.is_data or value_type.leaf == Leaf.INT)
    )


LEAF_RANKS = {Leaf.VECTOR: 1, Leaf.ROW_VECTOR: 1, Leaf.MATRIX: 2}


def declare_variable(variable: Variable) -> Declare:
    """Declare a temporary. A container is declared empty, so that it takes the size of its first value."""
    leaf, array_rank, is_data, _ = variable.type
    sizes, base = [create_int(0)] * (array_rank + LEAF_RANKS.get(leaf, 0)), f"S{leaf.stanc_name}"
    return Declare(
        variable.name, SizedType("SArray", sizes, base) if array_rank else SizedType(base, sizes), is_data
    )
