"""The old syntax that today's grammar cannot parse: `#` comments, `<-`, `real x[N]` and reserved names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from bbstan.data.declared import NEWLY_RESERVED
from bbstan.frontend.upgrade.text_edits import Edit, apply_edits

_TOKEN = re.compile(
    r'(?P<comment>//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z))|"[^"\n]*"|\w+|<-|[-+*/<>=!]=|\S', re.DOTALL
)
_TYPE = re.compile(
    r"int|real|complex|(complex_|unit_)?(row_)?vector|(complex_|cov_|corr_)?matrix|simplex|(positive_)?ordered"
    r"|cholesky_factor_(corr|cov)"
)
_STARTS_RIGHT_SIDE = {"=", "<-", "+=", "-=", "*=", "/=", "~", "return"}


@dataclass(frozen=True)
class _Token:
    text: str
    start: int
    end: int


def find_token_edits(text: str) -> list[Edit]:
    """Return the edits that make an old program parse under the current grammar."""
    edits: list[Edit] = []
    tokens = []
    for match in _TOKEN.finditer(text):
        if not match["comment"]:
            tokens.append(_Token(match[0], *match.span()))
        elif match[0].startswith("#"):
            edits.append((match.start(), match.start() + 1, "//"))
    tokens += [_Token("", len(text), len(text))] * 3  # so that looking ahead never runs off the end
    edits += _replace_arrows(tokens)
    edits += _rename_reserved_names(tokens)
    return _move_array_sizes(text, tokens, edits)


def _replace_arrows(tokens: list[_Token]) -> Iterator[Edit]:
    """Replace `<-` where it is a statement's operator. Elsewhere, as in `if (x<-1)`, it is a comparison."""
    depth, on_right_side = 0, False
    for token in tokens:
        if token.text in ("(", "["):
            depth += 1
        elif token.text in (")", "]"):
            depth -= 1
        elif token.text == ";":
            on_right_side = False
        elif depth == 0 and token.text in _STARTS_RIGHT_SIDE:
            if token.text == "<-" and not on_right_side:
                yield token.start, token.end, "="
            on_right_side = True


def _skip_group(tokens: list[_Token], start_index: int, opening: str, closing: str) -> int:
    """Return the index after the bracketed group at `start_index`, or `start_index` if none starts there."""
    if tokens[start_index].text != opening:
        return start_index
    depth = 0
    for position in range(start_index + 1, len(tokens)):
        text = tokens[position].text
        if depth == 0 and text == closing:
            return position + 1
        if text == ";":
            break
        depth += (text in ("(", "[")) - (text in (")", "]"))
    return start_index


def _iter_declarations(tokens: list[_Token]) -> Iterator[tuple[int, int, int]]:
    """Yield the token indexes of each declaration's type keyword, sizes and name."""
    for keyword, token in enumerate(tokens):
        if _TYPE.fullmatch(token.text):
            sizes = _skip_group(tokens, keyword + 1, "<", ">")
            name = _skip_group(tokens, sizes, "[", "]")
            if tokens[name].text.isidentifier():
                yield keyword, sizes, name


def _rename_reserved_names(tokens: list[_Token]) -> Iterator[Edit]:
    """Append an underscore to each variable whose name Stan has since reserved, such as `offset`."""
    declared = {tokens[name].text for _, _, name in _iter_declarations(tokens)}
    reserved = {name for name in declared & NEWLY_RESERVED if name + "_" not in declared}
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_constraint = before.text in ("<", ",") and after.text == "="
        if token.text in reserved and not is_constraint:
            yield token.start, token.end, token.text + "_"


def _move_array_sizes(text: str, tokens: list[_Token], edits: list[Edit]) -> list[Edit]:
    """Add the edits that turn `real x[N]` into `array[N] real x`, and `real[] x` into `array[] real x`."""
    moves: list[Edit] = []
    remaining = set(edits)
    for keyword, sizes, name in _iter_declarations(tokens):
        is_unsized = sizes < name and tokens[sizes + 1].text in (",", "]")
        first = sizes if is_unsized else name + 1
        after = _skip_group(tokens, first, "[", "]")
        if after == first:
            continue
        start, end = tokens[first].start, tokens[after - 1].end
        # Edits inside the brackets move with them.
        inside = [edit for edit in edits if start <= edit[0] < end]
        remaining.difference_update(inside)
        dimensions = apply_edits(text, inside, start, end)
        moves.append((tokens[keyword].start, tokens[keyword].start, f"array{dimensions} "))
        moves.append((start, end, " " if text[end : end + 1].isalpha() else ""))
    return [*remaining, *moves]
