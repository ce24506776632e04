"""Syntax trees as Stan text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Stmt
from bbstan.frontend.source import Source

_BINARY_OPERATORS = ("||", "&&", "== !=", "< <= > >=", "+ -", "* / % .* ./", "\\ %/%", "", "^ .^")
"""From the loosest binding to the tightest. The gap is the level of the unary operators."""
_PRECEDENCE = {
    operator: level for level, line in enumerate(_BINARY_OPERATORS, 1) for operator in line.split()
}
_CONDITIONAL, _UNARY, _TRANSPOSE = 0, _BINARY_OPERATORS.index("") + 1, len(_BINARY_OPERATORS) + 1
_POSTFIX = _TRANSPOSE + 1
"""Stan does not allow a subscript directly after a transposition."""
_STRING_OR_COMMENT = re.compile(r'"[^"\n]*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)


class _Line(NamedTuple):
    text: str
    offset: int | None
    """Where its statement starts in the source. None for a created statement or a closing brace."""


def format_expression(expression: Node) -> str:
    """Return the canonical text of an expression or a type. It is equal for nodes of equal structure."""
    texts: dict[Node, str] = {}
    for node in reversed(list(expression.walk())):
        texts[node] = _format_node(node, texts)
    return texts[expression]


def format_statements(statements: Sequence[Stmt]) -> str:
    return "\n".join(line.text for line in _format_sequence(statements))


def format_program(
    blocks: Mapping[str, Sequence[Stmt]], origin: Source, keep_comments: bool = False
) -> Source:
    """Print a program. Each line is attributed to the line of `origin` that its statement came from."""
    lines = []
    for name, statements in blocks.items():
        lines += [_Line(f"{name} {{", None), *_indent_lines(_format_sequence(statements)), _Line("}", None)]
    if keep_comments:
        lines = _insert_comments(lines, origin.text)
    origins, line_index, offset = [], 0, 0
    for line in lines:
        if line.offset is not None:
            newline_count = origin.text.count("\n", *sorted((offset, line.offset)))
            line_index, offset = (
                line_index + (newline_count if line.offset > offset else -newline_count),
                line.offset,
            )
        origins.append(origin.origins[line_index])
    text = "".join(f"{line.text}\n" for line in lines)
    return Source(text, origin.name, (*origins, origin.origins[line_index]), origin.files)


def _get_precedence(node: Node) -> int:
    match node:
        case ast.Binary(operator):
            return _PRECEDENCE[operator]
        case ast.Unary():
            return _UNARY
        case ast.Conditional():
            return _CONDITIONAL
        case ast.Transpose():
            return _TRANSPOSE
    return _POSTFIX


def _format_node(node: Node, texts: Mapping[Node, str]) -> str:
    """Format one node, given the texts of its children."""

    def format_operand(operand: Node, precedence: int) -> str:
        return texts[operand] if _get_precedence(operand) >= precedence else f"({texts[operand]})"

    def join_texts(nodes: Sequence[Node | None], separator: str = ", ") -> str:
        return separator.join(texts[item] if item else "" for item in nodes)

    match node:
        case ast.Name(text) | ast.RealLiteral(text) | ast.ImaginaryLiteral(text):
            return text
        case ast.IntLiteral(value):
            return str(value)
        case ast.StringLiteral(text):
            return f'"{text}"'
        case ast.Binary("^" | ".^" as operator, left, right):
            return f"{format_operand(left, _TRANSPOSE)} {operator} {format_operand(right, _UNARY)}"
        case ast.Binary(operator, left, right):
            precedence = _PRECEDENCE[operator]
            return f"{format_operand(left, precedence)} {operator} {format_operand(right, precedence + 1)}"
        case ast.Unary(operator, operand):
            return operator + format_operand(operand, _UNARY + 1)
        case ast.Conditional(condition, if_true, if_false):
            return f"{format_operand(condition, 1)} ? {format_operand(if_true, 1)} : {texts[if_false]}"
        case ast.Call(function, (variate, _, *_) as arguments) if node.suffix:
            return f"{function}({texts[variate]} | {join_texts(arguments[1:])})"
        case ast.Call(function, arguments):
            return f"{function}({join_texts(arguments)})"
        case ast.Truncated(density, lower, upper):
            return f"{texts[density]} T[{join_texts([lower, upper])}]"
        case ast.Slice(low, high):
            return ":".join(format_operand(end, 1) if end else "" for end in (low, high))
        case ast.Index(base, subscripts):
            return f"{format_operand(base, _POSTFIX)}[{join_texts(subscripts)}]"
        case ast.Member(base, position):
            return f"{format_operand(base, _POSTFIX)}.{position}"
        case ast.Transpose(operand):
            return f"{format_operand(operand, _TRANSPOSE)}'"
        case ast.ArrayLiteral(elements):
            return f"{{{join_texts(elements)}}}"
        case ast.RowLiteral(elements):
            return f"[{join_texts(elements)}]"
        case ast.TupleLiteral(elements):
            return f"({join_texts(elements)}{',' * (len(elements) == 1)})"
        case ast.Argument(type_spec, name, is_data):
            return f"{'data ' * is_data}{texts[type_spec]} {name}"
    assert isinstance(node, ast.TypeSpec), f"{type(node).__name__} is not an expression"
    text = node.kind
    if node.members:
        text += f"({join_texts(node.members)}{',' * (len(node.members) == 1)})"
    if node.constraints:
        bounds = (
            f"{name}={format_operand(bound, _PRECEDENCE['+'])}" for name, bound in node.constraints.items()
        )
        text += f"<{', '.join(bounds)}>"
    if node.sizes:
        text += f"[{join_texts(node.sizes)}]"
    if node.array_rank:
        text = f"array[{join_texts(node.array_sizes) or ',' * (node.array_rank - 1)}] {text}"
    return text


def _indent_lines(lines: Sequence[_Line]) -> list[_Line]:
    return [_Line(f"  {text}", offset) for text, offset in lines]


def _format_sequence(statements: Sequence[Stmt]) -> list[_Line]:
    preorder, stack = [], list(statements)
    while stack:
        preorder.append(stack.pop())
        stack += [child for child in preorder[-1].children if isinstance(child, Stmt)]
    lines: dict[Stmt, list[_Line]] = {}
    for statement in reversed(preorder):
        lines[statement] = _format_statement(statement, lines)
    return [line for statement in statements for line in lines[statement]]


def _format_statement(statement: Stmt, lines: Mapping[Stmt, list[_Line]]) -> list[_Line]:
    """Format one statement, given the lines of the statements inside it."""
    offset = statement.span.start if statement.span else None

    def attach_body(header: str, body: Stmt, needs_braces: bool = False) -> list[_Line]:
        first, *rest = lines[body]
        if isinstance(body, ast.Block) or (isinstance(body, ast.If) and header == "else"):
            return [_Line(f"{header} {first.text}", offset), *rest]
        if needs_braces:
            return [_Line(f"{header} {{", offset), *_indent_lines(lines[body]), _Line("}", None)]
        return [_Line(header, offset), *_indent_lines(lines[body])]

    def format_end(end: Expr) -> str:
        return f"({format_expression(end)})" if isinstance(end, ast.Conditional) else format_expression(end)

    match statement:
        case ast.Block(statements, profile):
            inner = _indent_lines([line for child in statements for line in lines[child]])
            return [
                _Line("{" if profile is None else f'profile("{profile}") {{', offset),
                *inner,
                _Line("}", None),
            ]
        case ast.If(condition, then_branch, None):
            return attach_body(f"if ({format_expression(condition)})", then_branch)
        case ast.If(condition, then_branch, Stmt() as else_branch):
            # Braces keep the `else` from binding to an `if` inside the first branch.
            *head, _ = attach_body(f"if ({format_expression(condition)})", then_branch, needs_braces=True)
            first, *rest = attach_body("else", else_branch, needs_braces=True)
            return [*head, _Line(f"}} {first.text}", lines[else_branch][0].offset), *rest]
        case ast.While(condition, body):
            return attach_body(f"while ({format_expression(condition)})", body)
        case ast.For(name, low, high, body):
            return attach_body(f"for ({name} in {format_end(low)}:{format_end(high)})", body)
        case ast.ForEach(name, container, body):
            return attach_body(f"for ({name} in {format_expression(container)})", body)
        case ast.FunctionDefinition(return_type, name, arguments, body):
            header = (
                f"{format_expression(return_type)} {name}({', '.join(map(format_expression, arguments))})"
            )
            return [_Line(f"{header};", offset)] if isinstance(body, ast.Skip) else attach_body(header, body)
    return [_Line(f"{_format_simple_statement(statement)};", offset)]


def _format_simple_statement(statement: Any) -> str:
    match statement:
        case ast.Declare(type_spec, name, value):
            return f"{format_expression(type_spec)} {name}" + (
                f" = {format_expression(value)}" if value else ""
            )
        case ast.Assign(target, operator, value):
            return f"{format_expression(target)} {operator} {format_expression(value)}"
        case ast.TargetIncrement(value):
            return f"target += {format_expression(value)}"
        case ast.JacobianIncrement(value):
            return f"jacobian += {format_expression(value)}"
        case ast.Tilde(value):
            variate, *arguments = map(format_expression, statement.density.arguments)
            text = f"{variate} ~ {statement.density.family}({', '.join(arguments)})"
            if isinstance(value, ast.Truncated):
                lower, upper = (
                    format_expression(bound) if bound else "" for bound in (value.lower, value.upper)
                )
                text += f" T[{lower}, {upper}]"
            return text
        case ast.CallStatement(call):
            return format_expression(call)
        case ast.Return(value):
            return f"return {format_expression(value)}" if value else "return"
    return {ast.Break: "break", ast.Continue: "continue", ast.Skip: ""}[type(statement)]


def _insert_comments(lines: Sequence[_Line], text: str) -> list[_Line]:
    """Put each comment of `text` after the statement on whose line it stood, or else before the next one."""
    pending = [match for match in _STRING_OR_COMMENT.finditer(text) if match[1]][::-1]
    result: list[_Line] = []
    for line in [*lines, _Line("", len(text))]:
        if line.offset is None:
            result.append(line)
            continue
        indentation = line.text[: len(line.text) - len(line.text.lstrip())]
        while pending and pending[-1].start() < line.offset:
            result += [_Line(indentation + part.strip(), None) for part in pending.pop()[1].split("\n")]
        if pending and "\n" not in text[line.offset : pending[-1].end()]:
            line = line._replace(text=f"{line.text}  {pending.pop()[1]}")
        result.append(line)
    return result[:-1]
