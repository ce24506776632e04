"""Parsing of numeric text cells: decimal marks, thousands separators and missing-value markers."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from bbstan.data.json_arrays import parse_numbers
from bbstan.data.messages import quote_value
from bbstan.errors import DataError, LimitExceededError

MAX_CELLS = 25_000_000
MISSING_MARKERS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "-", "?"})
"""The lowercase spellings of a missing value in a numeric column."""
MISSING_LABELS = frozenset({"", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", ".", "?"})
"""The spellings of a missing value among labels. Case matters: `Nan` is a name."""
MISSING_UNLESS_QUOTED = frozenset({"NA", "na", "NULL", "null"})
"""Markers that are also real labels, such as North America's. CSV writers quote the label and not the marker."""
NOT_A_NUMBER_ADVICE = "Correct it. Labels are coded only in a design, or for an index declared int<lower=1>."
_NUMERIC_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
# For each decimal mark: a plain number, or one whose thousands are grouped by a space, an apostrophe or the other mark.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(?:\d*(?:[{mark}]\d*)?(?:e[-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}([ '{other}])(?:\d{{2,3}}\1)*\d{{3}}(?:[{mark}]\d*)?)",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_TO_FLOAT_SYNTAX = {".": str.maketrans("", "", " ',"), ",": str.maketrans(",", ".", " '.")}
# A mark with other than three digits after it or more than three before it, or one that follows another mark.
_UNAMBIGUOUS_MARK = re.compile(r"[.,](?:(?!\d{3}(?![\d.,eE]))|(?<=\d{4}.)|(?<![1-9].)(?<!\d\d.))")
_COLUMN_SAMPLE_SIZE = 100


def check_cell_count(cell_count: int, label: str) -> None:
    """Raise LimitExceededError if the table called `label` has more than MAX_CELLS cells."""
    if cell_count > MAX_CELLS:
        raise LimitExceededError(
            f"{label} has more than {MAX_CELLS:,} cells. Pass arrays from Python instead."
        )


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_MARKERS


def parse_cell(cell: str) -> dict[str, float]:
    """Return the cell's value under each decimal mark that fits it: empty for text, NaN for a missing value."""
    cell = cell.strip().lower()
    if not cell.isascii():
        cell = cell.translate(_TYPOGRAPHIC_TO_ASCII)
    if cell in MISSING_MARKERS or cell in _NUMERIC_WORDS:
        return dict.fromkeys(".,", _NUMERIC_WORDS.get(cell, math.nan))
    return {
        mark: float(cell.translate(_TO_FLOAT_SYNTAX[mark]))
        for mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(cell)
    }


def is_number(cell: str) -> bool:
    return not is_missing(cell) and bool(parse_cell(cell))


@dataclass(frozen=True)
class Notation:
    """A file's decimal mark, which resolves `1.234` or `1,234` in a column that has no unambiguous value."""

    decimal: str = "."
    is_confirmed: bool = False
    """True if other columns show this decimal mark, so that the other mark must group thousands."""

    def parse_column(self, cells: list[str], locate: Callable[[int], str]) -> np.ndarray:
        """Return `cells` as floats, with NaN for missing values. `locate` describes a row in error messages."""
        if (plain := self.parse_plain_column(cells)) is not None:
            return plain
        values_by_cell = {cell: parse_cell(cell) for cell in dict.fromkeys(cells)}

        def make_error(cell: str, cause: str) -> DataError:
            return DataError(f"{locate(cells.index(cell))}: {quote_value(cell)} {cause}")

        example_by_mark: dict[str, str] = {}
        for cell, values in values_by_cell.items():
            if not values:
                raise make_error(cell, "is not a number. " + NOT_A_NUMBER_ADVICE)
            if len(values) == 1:
                example_by_mark.setdefault(next(iter(values)), cell)
        if len(example_by_mark) == 2:
            first, second = example_by_mark.values()
            raise make_error(
                second, f"has another decimal mark than {quote_value(first)} above. Use one throughout."
            )
        mark = next(iter(example_by_mark), self.decimal)
        if not example_by_mark and not self.is_confirmed:
            for cell, values in values_by_cell.items():
                if mark not in cell and abs(values["."] - values[","]) > 0:
                    raise make_error(
                        cell,
                        f"could be {values['.']:g} or {values[',']:g}. Save the file without thousands "
                        "separators, or show a fourth decimal.",
                    )
        return np.array([values_by_cell[cell][mark] for cell in cells], dtype=float)

    def parse_plain_column(self, cells: list[str]) -> np.ndarray | None:
        """Parse a column of plain numbers in one simdjson call. Return None if any cell is not one."""
        text = "\n".join(cells).encode(errors="replace")
        if text.translate(None, b"0123456789+-eE \n" + self.decimal.encode()):
            return None
        values = parse_numbers(b"[%b]" % text.translate(bytes.maketrans(b",\n", b".,")))
        return values if values is not None and len(values) == len(cells) else None


def infer_notation(rows: Sequence[Sequence[str]], separator: str) -> Notation:
    """Return the decimal mark on which the numeric columns agree, or else the usual one for `separator`."""
    width = max(map(len, rows[:_COLUMN_SAMPLE_SIZE]), default=0)
    marks = {_find_decimal_mark(rows, column) for column in range(width)} - {""}
    if len(marks) != 1:
        return Notation("," if separator == ";" else ".")
    mark = marks.pop()
    # Between commas, a quoted "1,2" may be a list: it does not justify reading another column's 1.234 as 1234.
    return Notation(mark, is_confirmed=mark != separator)


def _find_decimal_mark(rows: Sequence[Sequence[str]], column: int) -> str:
    """Return the decimal mark of a numeric column's first unambiguous value, or "" if there is none."""
    cells = (row[column] for row in rows if column < len(row))
    sample = [parse_cell(cell) for cell in islice(cells, _COLUMN_SAMPLE_SIZE)]
    if 2 * sum(map(bool, sample)) <= len(sample):
        return ""
    remainder = map(parse_cell, filter(_UNAMBIGUOUS_MARK.search, cells))
    return next(
        (mark for part in (sample, remainder) for values in part if len(values) == 1 for mark in values), ""
    )
