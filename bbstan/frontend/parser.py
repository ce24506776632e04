"""The parser, which builds the syntax tree from the grammar in stan.lark. It does not resolve names."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bbstan.errors import ProgramError
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Span, Stmt
from bbstan.frontend.signatures import DISCRETE_FAMILIES
from bbstan.frontend.source import Source
from bbstan.runtime.cache import get_cache_directory

PLACEHOLDER_SUFFIX = "__"
"""Stan reserves names with this suffix, so templates use it to mark their placeholders."""
_MAX_INTEGER_DIGITS = 100
"""Stan reports its own lower limit, but Python's `int` raises on thousands of digits."""
_NOT_A_STATEMENT = "this is not a Stan statement."


class ParsedBlock(NamedTuple):
    """One top-level block, such as `transformed data { ... }`."""

    name: str
    statements: tuple[Stmt, ...]
    span: Span


class _Group(NamedTuple):
    """The result of a rule that has no node of its own: parentheses, a list of sizes, a declarator."""

    rule: str
    content: Any
    span: Span


class _InvalidSyntaxError(Exception):
    """Text that the loose grammar accepts and Stan does not. The arguments are the offset and the cause."""


def _split_items(parts: Iterable[Any], separator: str) -> list[Any]:
    """Return the nodes between separators, with None for each gap, as in `x[, 2]` or `T[0, ]`."""
    items = [None]
    for part in parts:
        if isinstance(part, ast.Node):
            items[-1] = part  # type: ignore[call-overload]
        elif part == separator:
            items.append(None)
    return items


def _get_nodes(parts: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(part for part in parts if isinstance(part, ast.Node))


def _get_statements(parts: Iterable[Any]) -> tuple[Stmt, ...]:
    """Return the statements among `parts`, with one for each name of a declaration."""
    return tuple(
        node for part in parts for node in _get_nodes(part.content if type(part) is _Group else [part])
    )


def _to_statement(part: Any) -> Stmt:
    return ast.Block(tuple(part.content), span=part.span) if type(part) is _Group else part


def _build_block(parts: list[Any], span: Span) -> Stmt:
    profile = parts[2][1:-1] if parts[0] == "profile" else None
    return ast.Block(_get_statements(parts), profile, span=span)


def _build_section(parts: list[Any], span: Span) -> ParsedBlock:
    return ParsedBlock(" ".join(parts[: parts.index("{")]), _get_statements(parts), span)


def _build_number(parts: list[Any], span: Span) -> Expr:
    digits = parts[0].replace("_", "")
    if not digits.isdigit():
        return (ast.ImaginaryLiteral if "i" in digits else ast.RealLiteral)(digits, span=span)
    if len(digits) > _MAX_INTEGER_DIGITS:
        raise _InvalidSyntaxError(span.start, "this integer is too large for Stan.")
    return ast.IntLiteral(int(digits), span=span)


def _build_parentheses(parts: list[Any], span: Span) -> Any:
    if len(parts) == 3:
        return _Group("paren", parts[1], span)
    return ast.TupleLiteral(_get_nodes(parts), span=span)


def _build_member(parts: list[Any], span: Span) -> Expr:
    position = parts[1][1:]
    if not position.isdigit() or len(position) > _MAX_INTEGER_DIGITS:
        raise _InvalidSyntaxError(span.end - len(position), "this is not the position of a tuple's member.")
    return ast.Member(parts[0], int(position), span=span)


def _build_index(parts: list[Any], span: Span) -> Expr:
    subscripts = [item or ast.Slice(None, None) for item in _split_items(parts[1:], ",")]
    return ast.Index(parts[0], tuple(subscripts), span=span)


def _build_truncation(parts: list[Any], span: Span) -> _Group:
    if parts[0] != "T":
        raise _InvalidSyntaxError(span.start, _NOT_A_STATEMENT)
    return _Group("truncation", _split_items(parts, ","), span)


def _build_tilde(parts: list[Any], span: Span) -> Stmt:
    """Name resolution corrects the suffix of a mass function that the program defines."""
    family = parts[2]
    suffix = "lupmf" if family in DISCRETE_FAMILIES else "lupdf"
    density = ast.Call(f"{family}_{suffix}", _get_nodes(parts), span=span)
    lower, upper = parts[-2].content if type(parts[-2]) is _Group else (None, None)
    return ast.Tilde(
        ast.Truncated(density, lower, upper, span=span) if lower or upper else density, span=span
    )


def _build_call_statement(parts: list[Any], span: Span) -> Stmt:
    match parts[0]:
        case ast.Call():
            return ast.CallStatement(parts[0], span=span)
        case ast.Name(name) if name.endswith(PLACEHOLDER_SUFFIX):
            return ast.CallStatement(ast.Call(name, ()), span=span)
    raise _InvalidSyntaxError(span.start, _NOT_A_STATEMENT)


def _build_assignment(parts: list[Any], span: Span) -> Stmt:
    match parts:
        case [ast.Name("target"), "+=", value, _]:
            return ast.TargetIncrement(value, span=span)
        case [ast.Name("jacobian"), "+=", value, _]:
            return ast.JacobianIncrement(value, span=span)
    return ast.Assign(parts[0], str(parts[1]), parts[2], span=span)


def _build_constraint(parts: list[Any], span: Span) -> _Group:
    if parts[0] not in ("lower", "upper", "offset", "multiplier"):
        raise _InvalidSyntaxError(span.start, f"Stan has no constraint named `{parts[0][:40]}`.")
    return _Group("constraint", (str(parts[0]), parts[2]), span)


def _get_contents(parts: Sequence[Any]) -> list[Any]:
    return [part.content for part in parts if type(part) is _Group]


def _build_type(parts: list[Any], span: Span) -> ast.TypeSpec:
    groups = {part.rule: part.content for part in parts if type(part) is _Group}
    dimensions = groups.get("dimensions", ())
    return ast.TypeSpec(
        next(str(part) for part in parts if isinstance(part, str)),
        len(dimensions),
        _get_nodes(dimensions),
        sizes=groups.get("sizes", ()),
        members=_get_nodes(parts),
        span=span,
        **groups.get("constraints", {}),
    )


def _build_declaration(parts: list[Any], span: Span) -> Any:
    statements = [ast.Declare(parts[0], *declarator, span=span) for declarator in _get_contents(parts)]
    return _Group("declare", statements, span)


def _build_function(parts: list[Any], span: Span) -> Stmt:
    body = _to_statement(parts[-1])
    return ast.FunctionDefinition(parts[0], str(parts[1]), _get_nodes(parts[2:-1]), body, span=span)


# For each rule of the grammar, a function of the rule's tokens and nodes, and of their span.
_BUILDERS: dict[str, Callable[[list[Any], Span], Any]] = {
    "section": _build_section,
    "function": _build_function,
    "argument": lambda parts, span: ast.Argument(parts[-2], str(parts[-1]), len(parts) == 3, span=span),
    "type": _build_type,
    "dimensions": lambda parts, span: _Group("dimensions", _split_items(parts, ","), span),
    "sizes": lambda parts, span: _Group("sizes", _get_nodes(parts), span),
    "constraints": lambda parts, span: _Group("constraints", dict(_get_contents(parts)), span),
    "constraint": _build_constraint,
    "declare": _build_declaration,
    "declarator": lambda parts, span: _Group("declarator", (str(parts[0]), *parts[2:]), span),
    "assign": _build_assignment,
    "tilde": _build_tilde,
    "truncation": _build_truncation,
    "do": _build_call_statement,
    "if_": lambda parts, span: ast.If(parts[2], *map(_to_statement, parts[4::2]), span=span),
    "while_": lambda parts, span: ast.While(parts[2], _to_statement(parts[4]), span=span),
    "for_": lambda parts, span: ast.For(
        str(parts[2]), parts[4], parts[6], _to_statement(parts[8]), span=span
    ),
    "foreach": lambda parts, span: ast.ForEach(str(parts[2]), parts[4], _to_statement(parts[6]), span=span),
    "block": _build_block,
    "return_": lambda parts, span: ast.Return(*_get_nodes(parts), span=span),
    "jump": lambda parts, span: (ast.Break if parts[0] == "break" else ast.Continue)(span=span),
    "skip": lambda parts, span: ast.Skip(span=span),
    "ternary": lambda parts, span: ast.Conditional(*parts[::2], span=span),
    "binary": lambda parts, span: ast.Binary(str(parts[1]), parts[0], parts[2], span=span),
    "unary": lambda parts, span: ast.Unary(str(parts[0]), parts[1], span=span),
    "name": lambda parts, span: ast.Name(str(parts[0]), span=span),
    "number": _build_number,
    "string": lambda parts, span: ast.StringLiteral(parts[0][1:-1], span=span),
    "call": lambda parts, span: ast.Call(str(parts[0]), _get_nodes(parts), span=span),
    "paren": _build_parentheses,
    "array": lambda parts, span: ast.ArrayLiteral(_get_nodes(parts), span=span),
    "row": lambda parts, span: ast.RowLiteral(_get_nodes(parts), span=span),
    "index": _build_index,
    "slice": lambda parts, span: ast.Slice(*_split_items(parts, ":"), span=span),
    "member": _build_member,
    "transpose": lambda parts, span: ast.Transpose(parts[0], span=span),
}


def _apply_builder(build: Callable[[list[Any], Span], Any], parts: list[Any]) -> Any:
    """Call a builder with the span of `parts`, which includes any parentheses, and with those removed."""
    first, last = parts[0], parts[-1]
    start = first.span.start if hasattr(first, "span") else first.start_pos
    end = last.span.end if hasattr(last, "span") else last.end_pos
    operands = [part.content if type(part) is _Group and part.rule == "paren" else part for part in parts]
    return build(operands, Span(start, end))


class _Transformer:
    """Lark calls the attribute that is named after each rule."""

    def __init__(self) -> None:
        vars(self).update(
            {rule: functools.partial(_apply_builder, build) for rule, build in _BUILDERS.items()}
        )
        self.start = list


@functools.cache
def _load_parser() -> Any:
    from lark import Lark

    cache_directory = get_cache_directory()
    with contextlib.suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    # Lark rebuilds its tables if the cache file is stale, damaged or cannot be written.
    return Lark(
        Path(__file__).with_name("stan.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        keep_all_tokens=True,
        maybe_placeholders=False,
        transformer=_Transformer(),
        cache=str(cache_directory / f"grammar-{sys.implementation.cache_tag}.lark"),
    )


def create_syntax_error(source: Source, offset: int, cause: str) -> ProgramError:
    return ProgramError(
        f"{source.locate_offset(offset)}: {cause}\n    {source.quote_line(offset)}\n"
        "Look there and just before it for a missing `;`, bracket or brace."
    )


def parse_blocks(source: Source) -> list[ParsedBlock]:
    """Parse the top-level blocks of a program, whatever their names and order."""
    from lark import UnexpectedCharacters, UnexpectedToken

    try:
        return _load_parser().parse(source.text)
    except UnexpectedCharacters as error:
        offset, cause = error.pos_in_stream or 0, f"Stan does not allow the character {error.char!r} here."
    except UnexpectedToken as error:
        offset, cause = error.token.start_pos or 0, f"Stan's syntax does not allow `{error.token[:40]}` here."
        if error.token.type == "$END":
            cause = "the program ends too early."
    except _InvalidSyntaxError as error:
        offset, cause = error.args
    raise create_syntax_error(source, offset, cause)
