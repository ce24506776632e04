"""Markdown formatting functions for templates. `Markup` marks text that is already Markdown."""

from __future__ import annotations

import math
import re
from numbers import Integral, Real
from typing import Any

import pandas as pd
from markupsafe import Markup

from bbstan.report.csv_text import get_column_labels, move_index_to_columns

MISSING = "\N{EN DASH}"

_SPECIAL = re.compile(
    r"""
    [\\`*\[\]<>&|~$\#@]
    | (?<![^\W_])_ | _(?![^\W_])        # inside a word, an underscore is only an underscore
    | :(?=\S) | (?<=www)\.              # code hosts make links and emoji of these
    | ^[-+=](?![\d.]) | ^\( | !$        # a list, a rule, or half of a link with the text next to it
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?!\d)")


def escape_text(value: object) -> Markup:
    """Return `value` as one line of Markdown that renders as exactly its text."""
    if isinstance(value, Markup):
        return value
    line = _collapse_whitespace(value)
    text = _LIST_NUMBER.sub(r"\1\\\2", _SPECIAL.sub(r"\\\g<0>", line.strip()))
    before, after = " " * line.startswith(" "), " " * (line.endswith(" ") and bool(text))
    return Markup(before + text + after)


def format_code(value: object) -> Markup:
    """Return a code span. Backticks in a template around an escaped value would show its backslashes."""
    text = _collapse_whitespace(value).strip() or " "
    ticks = _make_fence(text, 1)
    return Markup(f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`")


def format_code_block(value: object, language: str = "") -> Markup:
    """Return a fenced code block. It must be placed at the start of a line."""
    text = str(value).strip("\r\n")
    fence = _make_fence(text, 3)
    return Markup(f"{fence}{language}\n{text}\n{fence}")


def format_number(value: Any, digits: int = 3) -> str:
    """Format `value` to `digits` significant figures, without rounding digits before the decimal point."""
    if pd.isna(value):
        return MISSING
    if isinstance(value, Integral):
        return f"{int(value):,}"
    value = float(value)
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if value == 0:
        return "0"
    mantissa, _, power = f"{value:.{digits - 1}e}".partition("e")
    exponent = int(power)
    if not -5 < exponent < 9:
        return f"{mantissa}e{exponent}"
    return f"{value:,.{max(0, digits - 1 - exponent)}f}"


def format_table(frame: pd.DataFrame, digits: int = 3) -> Markup:
    """Return a Markdown table, with numbers rounded and right-aligned."""
    frame = move_index_to_columns(frame)
    columns = []
    for position, label in enumerate(get_column_labels(frame)):
        values = frame.iloc[:, position].tolist()
        rule = "--:" if all(_is_number(value) or _is_missing(value) for value in values) else ":--"
        columns.append([escape_text(label), rule, *(_format_cell(value, digits) for value in values)])
    return Markup("\n" + "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True)))


def format_image(file_name: str, caption: object) -> Markup:
    """Return an image with its caption below it."""
    text = escape_text(caption).strip()
    return Markup(f"\n![{text}]({file_name})\n" + (f"\n*{text}*\n" if text else ""))


def _format_cell(value: object, digits: int) -> str:
    return format_number(value, digits) if _is_number(value) or _is_missing(value) else escape_text(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_missing(value: object) -> bool:
    return value is None or value is pd.NA or value is pd.NaT


def _collapse_whitespace(value: object) -> str:
    return re.sub(r"[\s\x00-\x1f]+", " ", str(value))


def _make_fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
