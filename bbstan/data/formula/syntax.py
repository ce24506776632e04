"""The syntax tree of an R formula, and its parser."""

import functools
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bbstan.data.messages import quote_value
from bbstan.errors import ArgumentError

# R's operators, from the lowest precedence to the highest. `[a, b]` is accepted for `c(a, b)`.
_GRAMMAR = r"""
?start: or
!?or: and | or "|" and -> binary
!?and: not | and "&" not -> binary
!?not: comparison | "!" not -> unary
!?comparison: sum | sum ("<" | "<=" | ">" | ">=" | "==" | "!=") sum -> binary
!?sum: product | sum ("+" | "-") product -> binary
!?product: special | product ("*" | "/") special -> binary
!?special: colon | special ("%in%" | "%%" | "%/%") colon -> binary
!?colon: signed | colon ":" signed -> binary
!?signed: power | ("+" | "-") signed -> unary
!?power: atom | atom ("^" | "**") signed -> binary
?atom: NUMBER -> number | STRING -> string | NAME -> name | "(" or ")" -> parentheses
     | NAME "(" (argument ("," argument)*)? ")" -> call | "[" or ("," or)* "]" -> vector
?argument: or | NAME "=" or -> keyword
NUMBER.2: /(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?L?/
NAME: /([^\W\d]|\.|[^\x00-\x7f\s])([\w.]|[^\x00-\x7f\s])*|`[^`]+`/
STRING: /"[^"\\]*"|'[^'\\]*'/
%ignore /\s+/
"""
_LOGICAL_LITERALS = {"TRUE": True, "FALSE": False, "True": True, "False": False}


class FormulaError(ArgumentError):
    """A formula is invalid, or does not apply to the columns that it reads."""


@dataclass(frozen=True)
class Expr:
    text: str = field(compare=False)
    """The source text without backticks, which labels the expression's columns."""


@dataclass(frozen=True)
class Literal(Expr):
    value: float | bool | str


@dataclass(frozen=True)
class Name(Expr):
    name: str


@dataclass(frozen=True)
class Operation(Expr):
    """A unary or binary operation. Parentheses are the unary operator `(`, as in R."""

    operator: str
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Call(Expr):
    function: str
    arguments: tuple[Expr, ...]
    keywords: tuple[tuple[str, Expr], ...] = ()


def iter_nodes(root: Expr) -> Iterator[tuple[Expr, Expr | None]]:
    """Yield every node with its parent, in source order."""
    stack: list[tuple[Expr, Expr | None]] = [(root, None)]
    while stack:
        node, parent = stack.pop()
        yield node, parent
        if isinstance(node, Operation):
            stack += [(operand, node) for operand in reversed(node.operands)]
        elif isinstance(node, Call):
            stack += [(child, node) for child in reversed([*node.arguments, *dict(node.keywords).values()])]


@functools.cache
def _get_parser() -> Any:
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", propagate_positions=True)


def parse_formula(text: str) -> Expr:
    """Parse the right side of a formula. A leading `~` is optional."""
    from lark import UnexpectedInput

    text = unicodedata.normalize("NFC", text).strip().removeprefix("~")
    try:
        tree = _get_parser().parse(text)
    except UnexpectedInput as error:
        remainder = "" if getattr(error, "token", None) == "" else text[error.pos_in_stream or 0 :]
        if remainder.startswith("~"):
            raise FormulaError("give only the predictors, as in age + site, with no outcome.") from None
        raise FormulaError(
            f"syntax error at {quote_value(remainder) if remainder else 'the end'}. Write it as in age + site, "
            "and put a name with a space in backticks."
        ) from None
    # Convert bottom-up without recursion, since a sum of many predictors is a deep tree.
    nodes: dict[int, Any] = {}
    for subtree in tree.iter_subtrees():
        children = [nodes.get(id(child), child) for child in subtree.children]
        source = text[subtree.meta.start_pos : subtree.meta.end_pos].replace("`", "")
        nodes[id(subtree)] = _build_node(subtree.data, " ".join(source.split()), children)
    return nodes[id(tree)]


def _build_node(rule: str, text: str, children: list[Any]) -> Expr | tuple[str, Expr]:
    first = children[0]
    match rule:
        case "number":
            return Literal(text, float(first.removesuffix("L")))
        case "string":
            return Literal(text, first[1:-1])
        case "name":
            return (
                Literal(text, _LOGICAL_LITERALS[first])
                if first in _LOGICAL_LITERALS
                else Name(text, first.strip("`"))
            )
        case "parentheses":
            return Operation(text, "(", (first,))
        case "unary":
            return Operation(text, str(first), (children[1],))
        case "binary":
            if children[1] == "<" and children[2].text.startswith("-") and "<-" in text:
                raise FormulaError("R reads `<-` as an assignment. Write the comparison as `< -`.")
            return Operation(text, children[1].replace("**", "^"), (first, children[2]))
        case "keyword":
            return str(first), children[1]
        case "vector":
            return Call(text, "c", tuple(children))
    arguments = tuple(child for child in children[1:] if isinstance(child, Expr))
    keywords = tuple(child for child in children[1:] if isinstance(child, tuple))
    return Call(text, first.removeprefix("np."), arguments, keywords)
