"""Elimination of `break`, `continue` and early `return`, which stanli miscomputes in several positions.

Where one arm of an `if` always jumps, the statements after the `if` move into the other arm. Any other jump sets an
integer flag, and the statements that it would skip run only while the flag is 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Break, Continue, Return, Statement

JumpKinds = frozenset[type[Statement]]
_NO_JUMPS: JumpKinds = frozenset()
_RESULT_NAME = "result__"


def eliminate_loop_jumps(section: list[Statement], is_interpreted: bool) -> None:
    """Remove `break` and `continue` from a section. Its only `return`s are stanc's, between groups of outputs.

    If `is_interpreted`, a `for` loop ends with `if (flag) break;`, which stanli's interpreter executes correctly.
    """
    if any(isinstance(statement, Break | Continue) for statement in mir.list_statements(section)):
        converter = _Converter(is_interpreted)
        section[:] = [
            converted
            for statement in section
            for converted in (
                [statement]
                if _find_jumps([statement])
                else converter.convert_body([statement], {}, _NO_JUMPS)
            )
        ]


def convert_to_single_exit(body: list[Statement]) -> list[Statement]:
    """Return a function's body with no jump but one final `return`, or none if the function is void."""
    converter, flag = _Converter(is_interpreted=False), _Flag("returned__")
    if body and isinstance(body[-1], Return) and body[-1].value and not _find_jumps(body[:-1]):
        return [*converter.convert_body(body[:-1], {}, _NO_JUMPS), body[-1]]
    values = [node.value for node in mir.list_statements(body) if isinstance(node, Return) and node.value]
    if values:
        value_type = values[0].type._replace(is_data=all(value.type.is_data for value in values))
        converter.result = mir.create_variable(_RESULT_NAME, value_type)
    statements = converter.convert_body(body, {Return: flag}, _NO_JUMPS)
    statements[:0] = flag.declare_if_used()
    if result := converter.result:
        return [mir.declare_variable(result), *statements, Return(result)]
    return statements


def _find_jumps(statements: list[Statement]) -> JumpKinds:
    """Return the kinds of jump that can leave these statements."""
    kinds = _NO_JUMPS
    for statement in statements:
        if isinstance(statement, Break | Continue | Return):
            kinds |= {type(statement)}
        for body in statement.bodies:
            kinds |= (
                _find_jumps(body) & {Return}
                if isinstance(statement, mir.For | mir.While)
                else _find_jumps(body)
            )
    return kinds


def _always_jumps(statements: list[Statement]) -> bool:
    return any(
        isinstance(statement, Break | Continue | Return)
        or (isinstance(statement, mir.If | mir.Block) and all(map(_always_jumps, statement.bodies)))
        for statement in statements
    )


@dataclass
class _Flag:
    name: str
    is_used: bool = False

    def create_reference(self) -> mir.Variable:
        self.is_used = True
        return mir.Variable(self.name, mir.INT)

    def declare_if_used(self) -> list[Statement]:
        return (
            [mir.declare_variable(self.create_reference()), mir.Assign(self.name, mir.create_int(0))]
            if self.is_used
            else []
        )


Flags = dict[type[Statement], _Flag]


def _build_clear_flags_test(flags: Flags, kinds: JumpKinds) -> mir.Expression:
    total, *others = (flag.create_reference() for kind, flag in flags.items() if kind in kinds)
    sum_of_flags: mir.Expression = total
    for other in others:
        sum_of_flags = mir.create_call("Plus__", mir.INT, sum_of_flags, other)
    return mir.create_call("Equals__", mir.INT, sum_of_flags, mir.create_int(0))


@dataclass
class _Converter:
    is_interpreted: bool
    result: mir.Variable | None = None
    loop_numbers: Iterator[int] = field(default_factory=count)

    def convert_body(self, statements: list[Statement], flags: Flags, tested: JumpKinds) -> list[Statement]:
        """Return `statements` without jumps. `tested` holds the kinds whose flag some later code reads."""
        converted: list[Statement] = []
        for index, statement in enumerate(statements):
            if not (kinds := _find_jumps([statement])):
                converted += self.convert_statement(statement, flags, tested)
                continue
            rest = [] if _always_jumps([statement]) else statements[index + 1 :]
            return converted + self.convert_jumping_statement(statement, kinds, rest, flags, tested)
        return converted

    def convert_jumping_statement(
        self, statement: Statement, kinds: JumpKinds, rest: list[Statement], flags: Flags, tested: JumpKinds
    ) -> list[Statement]:
        if not rest:
            return self.convert_statement(statement, flags, tested)
        # Merging scopes is safe, because the inliner then gives every declaration a distinct name.
        match statement:
            case mir.Block(body):
                return self.convert_body(body + rest, flags, tested)
            case mir.If(condition, then_body, else_body) if _always_jumps(then_body):
                return self.convert_body([mir.If(condition, then_body, else_body + rest)], flags, tested)
            case mir.If(condition, then_body, else_body) if _always_jumps(else_body):
                return self.convert_body([mir.If(condition, then_body + rest, else_body)], flags, tested)
        converted = self.convert_statement(statement, flags, tested | kinds)
        return [
            *converted,
            mir.If(_build_clear_flags_test(flags, kinds), self.convert_body(rest, flags, tested)),
        ]

    def convert_statement(self, statement: Statement, flags: Flags, tested: JumpKinds) -> list[Statement]:
        match statement:
            case Break() | Continue() | Return():
                converted: list[Statement] = [
                    mir.Assign(_RESULT_NAME, value) for value in statement.expressions
                ]
                if type(statement) in tested:
                    converted.append(
                        mir.Assign(flags[type(statement)].create_reference().name, mir.create_int(1))
                    )
                return converted
            case mir.Block(body):
                return [mir.Block(self.convert_body(body, flags, tested))]
            case mir.If(condition, then_body, else_body):
                return [
                    mir.If(
                        condition,
                        self.convert_body(then_body, flags, tested),
                        self.convert_body(else_body, flags, tested),
                    )
                ]
            case mir.For() | mir.While():
                return self.convert_loop(statement, flags)
        return [statement]

    def convert_loop(self, loop: mir.For | mir.While, outer_flags: Flags) -> list[Statement]:
        number = next(self.loop_numbers)
        flags = outer_flags | {Break: _Flag(f"exited{number}__"), Continue: _Flag(f"continued{number}__")}
        exits = _find_jumps(loop.body) - {Continue}
        body = self.convert_body(loop.body, flags, exits)
        body[:0] = flags[Continue].declare_if_used()
        is_running = _build_clear_flags_test(flags, exits) if exits else None
        converted: Statement
        if isinstance(loop, mir.While):
            condition = loop.condition
            converted = mir.While(
                mir.Logical("&&", is_running, condition, condition.type._replace(leaf=mir.Leaf.INT))
                if is_running
                else condition,
                body,
            )
        elif not is_running:
            converted = mir.For(loop.name, loop.lower, loop.upper, body)
        elif self.is_interpreted:
            converted = mir.For(loop.name, loop.lower, loop.upper, [*body, mir.If(is_running, [], [Break()])])
        else:
            converted = mir.For(loop.name, loop.lower, loop.upper, [mir.If(is_running, body)])
        return [*flags[Break].declare_if_used(), converted]
