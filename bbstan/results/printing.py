"""Tables of numbers for a terminal and for a notebook. It does not use pandas, which is slow to import."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from itertools import compress
from typing import Any

_MIN_DIGITS = 4
_SCALE_DIGITS = 2
"""A location is printed down to the second significant digit of its scale."""
_MAX_DIGITS = 15
"""All that a float holds reliably."""
_CONSTANT_DIGITS = 12
"""For a location whose scale is zero or mere rounding error."""
_ROUNDING_ERROR = 1e-13
"""Relative to the location."""
_MAX_LISTED_CONSTANTS = 4
_MAX_WHOLE_DIGITS = 9
"""Whole digits are not rounded away, unless there are more than this."""


def format_number(value: float, scale: float = math.nan) -> str:
    """Format `value` with at least four significant digits, and with enough to resolve `scale`, such as its sd.

    Examples
    --------
    >>> format_number(199999.4213, scale=0.43), format_number(0.123456, scale=0.43)
    ('199999.42', '0.1235')
    """
    if math.isnan(value):
        return "NaN"
    if value == 0 or math.isinf(value):
        return f"{value:g}"
    whole_digits = math.floor(math.log10(abs(value))) + 1
    digits = max(_MIN_DIGITS, whole_digits if whole_digits <= _MAX_WHOLE_DIGITS else 0)
    if scale <= _ROUNDING_ERROR * abs(value):
        digits = max(_CONSTANT_DIGITS, whole_digits if whole_digits <= _MAX_DIGITS else 0)
    elif math.isfinite(scale):
        digits = max(digits, whole_digits - math.floor(math.log10(scale)) - 1 + _SCALE_DIGITS)
    text = f"{value:.{min(digits, _MAX_DIGITS)}g}"
    # Rounding up can add a whole digit, as from 9999.7, and `g` then switches to an exponent.
    return f"{float(text):.0f}" if "e+" in text and whole_digits <= _MAX_WHOLE_DIGITS else text


def _format_cell(column: str, value: Any, scale: float) -> str:
    if not isinstance(value, float):
        return str(value)
    if column == "r_hat" and math.isfinite(value):
        return f"{value:.3f}"
    if column in ("ess_bulk", "ess_tail") and math.isfinite(value):
        return f"{value:.0f}"
    return format_number(value, scale)


def _is_location(column: str) -> bool:
    """Return True for the columns of a summary that hold a mean or a quantile."""
    return column == "mean" or column.endswith("%")


def _compute_row_scale(row: Mapping[str, Any]) -> float:
    """Return the smallest spread in a summary's row. Under heavy tails the quantiles' range is far below the sd."""
    numbers = {
        name: value for name, value in row.items() if isinstance(value, float) and math.isfinite(value)
    }
    quantiles = [value for name, value in numbers.items() if name.endswith("%")]
    spreads = [numbers[name] for name in ("sd", "robust_sd") if name in numbers]
    if len(quantiles) > 1:
        spreads.append(max(quantiles) - min(quantiles))
    return min((spread for spread in spreads if spread > 0), default=0.0 if spreads else math.nan)


def describe_constants(constants: Sequence[tuple[str, float]]) -> str:
    """Return the note that stands for rows with these names and constant values."""
    listed = [f"{name} = {format_number(value, 0)}" for name, value in constants[:_MAX_LISTED_CONSTANTS]]
    remainder = f", and {len(constants) - len(listed):,} more" * (len(constants) > len(listed))
    return f"Constant in every draw: {', '.join(listed)}{remainder}."


def _wrap_in_tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


@dataclass(frozen=True, repr=False)
class PrintedTable:
    """Named rows and columns, with warnings above and notes below.

    A mean or quantile gets the digits that its row's sd needs.
    """

    rows: Sequence[str]
    columns: Mapping[str, Iterable[Any]]
    notes: Sequence[str] = ()
    index_name: str = ""
    """The heading of the row names."""
    column_scales: Mapping[str, float] = field(default_factory=dict)
    """For a table with a column for each parameter: the sd that the column's digits must resolve."""
    warnings: Sequence[str] = ()

    def add_notes(self, notes: Sequence[str], warnings: Sequence[str]) -> "PrintedTable":
        """Return the table with `notes`, of which those in `warnings` go above it."""
        other_notes = [note for note in notes if note not in warnings]
        return replace(
            self, notes=[*self.notes, *other_notes], warnings=[f"Warning: {text}" for text in warnings]
        )

    def omit_constant_rows(self, is_constant: Sequence[bool]) -> "PrintedTable":
        """Return the table with one note in place of these rows, unless they are all its rows."""
        if all(is_constant) or not any(is_constant) or "mean" not in self.columns:
            return self
        constants = zip(
            compress(self.rows, is_constant), compress(self.columns["mean"], is_constant), strict=True
        )
        is_shown = [not flag for flag in is_constant]
        return replace(
            self,
            rows=list(compress(self.rows, is_shown)),
            columns={name: list(compress(values, is_shown)) for name, values in self.columns.items()},
            notes=[describe_constants(list(constants)), *self.notes],
        )

    def format_cells(self) -> list[list[str]]:
        """Return the cells row by row, the header first."""
        lines = [[self.index_name, *self.columns]]
        for row_name, *values in zip(self.rows, *self.columns.values(), strict=True):
            row = dict(zip(self.columns, values, strict=True))
            row_scale = _compute_row_scale(row)
            cells = (
                _format_cell(
                    name, value, self.column_scales.get(name, row_scale if _is_location(name) else math.nan)
                )
                for name, value in row.items()
            )
            lines.append([row_name, *cells])
        return lines

    def __repr__(self) -> str:
        rows = self.format_cells()
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]
        return "\n".join([*self.warnings, *lines, *self.notes])

    def _repr_html_(self) -> str:
        header, *rows = self.format_cells()
        head = f"<thead><tr>{_wrap_in_tags('th', header)}</tr></thead>"
        body = "".join(
            f"<tr>{_wrap_in_tags('th', row[:1])}{_wrap_in_tags('td', row[1:])}</tr>" for row in rows
        )
        table = f'<table class="dataframe">{head}<tbody>{body}</tbody></table>'
        return _wrap_in_tags("p", self.warnings) + table + _wrap_in_tags("p", self.notes)
