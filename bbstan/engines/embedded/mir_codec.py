"""The binary format of stanli's MIR, version 2: base64 text of little-endian numbers and counted lists."""

import base64
import io
import struct
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import cache
from typing import TypeVar

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Expression, Leaf, Statement, Type
from bbstan.engines.protocol import UnsupportedProgramError

T = TypeVar("T")
_HEADER = "STANLI2:"
_INT, _REAL = struct.Struct("<i"), struct.Struct("<d")
_EMPTY_TEXT = bytes(_INT.size)
_USER_CALL_PREFIX = "(UserDefined "
_KEYWORD_PREFIX = "_stan_"
_LEAVES, _LIBRARIES = list(Leaf), list(mir.Library)


class _ExpressionTag(IntEnum):
    VARIABLE, INT, REAL, STRING, CALL, PROMOTION, INDEXED, TERNARY, OR, AND, UNKNOWN = range(11)


class _StatementTag(IntEnum):
    DECLARE, ASSIGN, TARGET, BLOCK, SEQUENCE, FOR, IF, WHILE, CALL, RETURN = range(10)
    BREAK, CONTINUE, SKIP, UNKNOWN = range(10, 14)


def decode_program(text: str, first_function: str) -> mir.Program:
    """Decode a program, skipping the one function that precedes `first_function`."""
    try:
        return _Reader(base64.b64decode(text.removeprefix(_HEADER), validate=True)).read_program(
            first_function
        )
    except (ValueError, IndexError, struct.error):
        raise UnsupportedProgramError("stanli's compiler wrote its output in an unknown format") from None


def encode_program(program: mir.Program) -> str:
    writer = _Writer()
    writer.write_program(program)
    return _HEADER + base64.b64encode(writer.payload).decode()


def _encode_text(text: str) -> bytes:
    encoded = text.encode()
    return _INT.pack(len(encoded)) + encoded


@cache
def _decode_type(fields: bytes) -> Type:
    array_rank, leaf, is_data, is_promoted = fields
    return Type(_LEAVES[leaf], array_rank, bool(is_data), bool(is_promoted))


@cache
def _encode_type(value: Type) -> bytes:
    name = "" if value.leaf == Leaf.UNKNOWN else "UArray" if value.array_rank else f"U{value.leaf.stanc_name}"
    return (
        _encode_text(name)
        + bytes([value.array_rank, value.leaf, value.is_data, value.is_promoted])
        + _EMPTY_TEXT
    )


class _Reader:
    """Most records end with a text that only stanli's messages use. It is dropped."""

    def __init__(self, payload: bytes) -> None:
        self.payload, self.stream = payload, io.BytesIO(payload)
        self.read = self.stream.read

    def read_int(self) -> int:
        return int(_INT.unpack(self.read(4))[0])

    def read_flag(self) -> bool:
        return self.read(1) == b"\1"

    def read_text(self) -> str:
        """stanc prefixes an identifier that is a C++ keyword, but the data and the outputs have the user's name."""
        return self.read(_INT.unpack(self.read(4))[0]).decode().removeprefix(_KEYWORD_PREFIX)

    def read_list(self, read_item: Callable[[], T]) -> list[T]:
        return [read_item() for _ in range(self.read_int())]

    def read_type(self) -> Type:
        self.read_text()
        result = _decode_type(self.read(4))
        self.read_text()
        return result

    def read_expressions(self) -> list[Expression]:
        return self.read_list(self.read_expression)

    def read_expression(self) -> Expression:
        match tag := self.read(1)[0]:
            case _ExpressionTag.VARIABLE:
                return mir.Variable(self.read_text(), self.read_type())
            case _ExpressionTag.CALL:
                library, name, drops_constants = (
                    _LIBRARIES[self.read(1)[0]],
                    self.read_text(),
                    self.read_flag(),
                )
                return mir.Call(name, self.read_expressions(), self.read_type(), library, drops_constants)
            case _ExpressionTag.INT:
                return mir.Literal(self.read_int(), self.read_type())
            case _ExpressionTag.INDEXED:
                base, *indices = self.read_expressions()
                return mir.Indexed(base, indices, self.read_type())
            case _ExpressionTag.REAL:
                return mir.Literal(_REAL.unpack(self.read(_REAL.size))[0], self.read_type())
            case _ExpressionTag.STRING:
                return mir.Literal(self.read_text(), self.read_type())
            case _ExpressionTag.TERNARY:
                condition, if_true, if_false = self.read_expressions()
                return mir.Ternary(condition, if_true, if_false, self.read_type())
            case _ExpressionTag.OR | _ExpressionTag.AND:
                left, right = self.read_expressions()
                return mir.Logical("||" if tag == _ExpressionTag.OR else "&&", left, right, self.read_type())
            case _ExpressionTag.UNKNOWN:
                return mir.UnknownExpression(self.read_type())
        raise ValueError(f"unknown expression tag {tag}")

    def read_sized_type(self) -> mir.SizedType:
        return mir.SizedType(self.read_text(), self.read_expressions(), self.read_text(), self.read_text())

    def read_constraint(self) -> mir.Constraint | None:
        return (
            mir.Constraint(self.read(1)[0], self.read_expressions(), self.read_text())
            if self.read_flag()
            else None
        )

    def read_statements(self) -> list[Statement]:
        return [statement for _ in range(self.read_int()) for statement in self.read_statement()]

    def read_bodies(self) -> list[list[Statement]]:
        """Read the arms of a branch or the body of a loop, without the block around each."""
        return [_unwrap_block(body) for body in self.read_list(self.read_statement)]

    def read_statement(self) -> list[Statement]:
        """A sequence, which is not a scope, becomes its statements. An empty statement becomes none."""
        statement: Statement
        match tag := self.read(1)[0]:
            case _StatementTag.DECLARE:
                name, sized_type, is_data = self.read_text(), self.read_sized_type(), self.read_flag()
                value = self.read_expression() if self.read_flag() else None
                statement = mir.Declare(
                    name, sized_type, is_data, value, self.read_constraint(), self.read_expressions()
                )
            case _StatementTag.ASSIGN:
                name, indices = self.read_text(), self.read_expressions()
                statement = mir.Assign(name, self.read_expression(), indices)
            case _StatementTag.TARGET:
                statement = mir.TargetIncrement(self.read_expression())
            case _StatementTag.BLOCK:
                statement = mir.Block(self.read_statements())
            case _StatementTag.FOR:
                statement = mir.For(
                    self.read_text(), self.read_expression(), self.read_expression(), *self.read_bodies()
                )
            case _StatementTag.IF:
                statement = mir.If(self.read_expression(), *self.read_bodies())
            case _StatementTag.WHILE:
                statement = mir.While(self.read_expression(), *self.read_bodies())
            case _StatementTag.CALL:
                statement = mir.CallStatement(
                    self.read_text(), self.read_expressions(), self.read_constraint(), self.read_text()
                )
                if statement.name.startswith(_USER_CALL_PREFIX):  # as in `(UserDefined f_lp FnTarget)`
                    statement.name, statement.is_user_defined = (
                        statement.name.split()[1].removeprefix(_KEYWORD_PREFIX),
                        True,
                    )
            case _StatementTag.RETURN:
                statement = mir.Return(self.read_expression() if self.read_flag() else None)
            case _StatementTag.UNKNOWN:
                statement = mir.UnknownStatement()
            case _StatementTag.BREAK:
                return [mir.Break()]
            case _StatementTag.CONTINUE:
                return [mir.Continue()]
            case _StatementTag.SEQUENCE | _StatementTag.SKIP:
                statements = self.read_statements() if tag == _StatementTag.SEQUENCE else []
                self.read_text()
                return statements
            case _:
                raise ValueError(f"unknown statement tag {tag}")
        self.read_text()
        return [statement]

    def read_function(self) -> mir.Function:
        name, argument_names = self.read_text(), self.read_list(self.read_text)
        self.read_list(self.read_text)  # the types again, as text
        views, data_flags = self.read_list(lambda: self.read(2)), self.read_list(self.read_flag)
        types = [
            Type(_LEAVES[leaf], rank, is_data)
            for (rank, leaf), is_data in zip(views, data_flags, strict=True)
        ]
        return mir.Function(name, argument_names, types, _unwrap_block(self.read_statements()))

    def read_program(self, first_function: str) -> mir.Program:
        data_types = dict(self.read_list(lambda: (self.read_text(), self.read_sized_type())))
        transformed_data, log_density, outputs = (self.read_statements() for _ in range(3))
        function_count = self.read_int() - 1
        self.stream.seek(self.payload.index(_encode_text(first_function), self.stream.tell()))
        functions = [self.read_function() for _ in range(function_count)]
        output_names, unconstrain = self.read_list(self.read_text), self.read_statements()
        if self.read(1):
            raise ValueError("trailing bytes")
        return mir.Program(
            data_types, transformed_data, log_density, outputs, functions, output_names, unconstrain
        )


def _unwrap_block(statements: list[Statement]) -> list[Statement]:
    while len(statements) == 1 and isinstance(statements[0], mir.Block):
        statements = statements[0].body
    return statements


class _Writer:
    def __init__(self) -> None:
        self.payload = bytearray()
        self.write, self.write_byte = self.payload.extend, self.payload.append

    def write_text(self, text: str) -> None:
        self.write(_encode_text(text))

    def write_list(self, items: Sequence[T], write_item: Callable[[T], None]) -> None:
        self.write(_INT.pack(len(items)))
        for item in items:
            write_item(item)

    def write_optional(self, item: T | None, write_item: Callable[[T], None]) -> None:
        self.write_byte(item is not None)
        if item is not None:
            write_item(item)

    def write_expressions(self, expressions: Sequence[Expression]) -> None:
        self.write_list(expressions, self.write_expression)

    def write_expression(self, expression: Expression) -> None:
        match expression:
            case mir.Variable():
                self.write_byte(_ExpressionTag.VARIABLE)
                self.write_text(expression.name)
            case mir.Call():
                self.write((_ExpressionTag.CALL, expression.library))
                self.write_text(expression.name)
                self.write_byte(expression.drops_constants)
                self.write_expressions(expression.arguments)
            case mir.Literal(int(value)):
                self.write_byte(_ExpressionTag.INT)
                self.write(_INT.pack(value))
            case mir.Literal(float(value)):
                self.write_byte(_ExpressionTag.REAL)
                self.write(_REAL.pack(value))
            case mir.Literal(str(value)):
                self.write_byte(_ExpressionTag.STRING)
                self.write_text(value)
            case mir.Indexed() | mir.Ternary():
                self.write_byte(
                    _ExpressionTag.INDEXED if isinstance(expression, mir.Indexed) else _ExpressionTag.TERNARY
                )
                self.write_expressions(expression.operands)
            case mir.Logical(operator):
                self.write_byte(_ExpressionTag.OR if operator == "||" else _ExpressionTag.AND)
                self.write_expressions(expression.operands)
            case _:
                self.write_byte(_ExpressionTag.UNKNOWN)
        self.write(_encode_type(expression.type))

    def write_sized_type(self, sized_type: mir.SizedType) -> None:
        self.write_text(sized_type.base)
        self.write_expressions(sized_type.sizes)
        self.write_text(sized_type.array_element)
        self.write_text(sized_type.unsized_text)

    def write_constraint(self, constraint: mir.Constraint) -> None:
        self.write_byte(constraint.tag)
        self.write_expressions(constraint.arguments)
        self.write_text(constraint.unsupported_text)

    def write_statements(self, statements: Sequence[Statement]) -> None:
        self.write_list(statements, self.write_statement)

    def write_bodies(self, bodies: Iterable[list[Statement]]) -> None:
        self.write_statements([mir.Block(body) for body in bodies])

    def write_statement(self, statement: Statement) -> None:
        match statement:
            case mir.Declare():
                self.write_byte(_StatementTag.DECLARE)
                self.write_text(statement.name)
                self.write_sized_type(statement.sized_type)
                self.write_byte(statement.is_data)
                self.write_optional(statement.value, self.write_expression)
                self.write_optional(statement.constraint, self.write_constraint)
                self.write_expressions(statement.read_sizes)
            case mir.Assign():
                self.write_byte(_StatementTag.ASSIGN)
                self.write_text(statement.name)
                self.write_expressions(statement.indices)
                self.write_expression(statement.value)
            case mir.TargetIncrement():
                self.write_byte(_StatementTag.TARGET)
                self.write_expression(statement.value)
            case mir.CallStatement():
                self.write_byte(_StatementTag.CALL)
                self.write_text(statement.name)
                self.write_expressions(statement.arguments)
                self.write_optional(statement.constraint, self.write_constraint)
                self.write_text(statement.checked_name)
            case mir.Block():
                self.write_byte(_StatementTag.BLOCK)
                self.write_statements(statement.body)
            case mir.For():
                self.write_byte(_StatementTag.FOR)
                self.write_text(statement.name)
                self.write_expression(statement.lower)
                self.write_expression(statement.upper)
                self.write_bodies(statement.bodies)
            case mir.If():
                self.write_byte(_StatementTag.IF)
                self.write_expression(statement.condition)
                self.write_bodies(statement.bodies if statement.else_body else [statement.then_body])
            case mir.While():
                self.write_byte(_StatementTag.WHILE)
                self.write_expression(statement.condition)
                self.write_bodies(statement.bodies)
            case mir.Return():
                self.write_byte(_StatementTag.RETURN)
                self.write_optional(statement.value, self.write_expression)
            case mir.Break() | mir.Continue():
                self.write_byte(
                    _StatementTag.BREAK if isinstance(statement, mir.Break) else _StatementTag.CONTINUE
                )
                return
            case _:
                self.write_byte(_StatementTag.UNKNOWN)
        self.write(_EMPTY_TEXT)

    def write_function(self, function: mir.Function) -> None:
        types = function.argument_types
        self.write_text(function.name)
        self.write_list(function.argument_names, self.write_text)
        spellings = [f"{'(UArray ' * rank}U{leaf.stanc_name}{')' * rank}" for leaf, rank, *_ in types]
        self.write_list(spellings, self.write_text)
        self.write_list([(value.array_rank, value.leaf) for value in types], self.write)
        self.write_list([value.is_data for value in types], self.write_byte)
        self.write_bodies([function.body])

    def write_program(self, program: mir.Program) -> None:
        self.write(_INT.pack(len(program.data_types)))
        for name, sized_type in program.data_types.items():
            self.write_text(name)
            self.write_sized_type(sized_type)
        for section in (program.transformed_data, program.log_density, program.outputs):
            self.write_statements(section)
        self.write_list(program.functions, self.write_function)
        self.write_list(program.output_names, self.write_text)
        self.write_statements(program.unconstrain)
