"""Named columns of equal length, from a CSV file, a DataFrame or JSON records."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bbstan.data.cells import Notation
from bbstan.data.column_types import Column, ColumnType, classify_column, normalize_label
from bbstan.data.messages import format_names, quote_value
from bbstan.data.values import Locator, ParsedArray, to_numbers
from bbstan.errors import DataError

NUMBERED_COLUMN = re.compile(r"(.+?)(?:\[(\d{1,6})\]|\.(\d{1,6})\.?|[_ ]?(\d{1,6}))")
"""A matrix's column: `X[1]`, `X.1`, `X_1` or `X1`."""


@dataclass(frozen=True)
class DataTable:
    """A table whose columns are converted on demand, so that an invalid unused column is not an error."""

    label: str
    """The table's name in messages: the file, or `The DataFrame`."""
    names: list[str]
    get_cells: Callable[[int], Any]
    """Returns the unconverted cells of the column at an index."""
    locate_row: Callable[[int], str]
    """Returns the description of the row at an index, such as `line 3`."""
    notation: Notation | None = None
    """The number format if the cells are text from a file, and otherwise None."""
    parsed: Mapping[int, np.ndarray] = field(default_factory=dict)
    """The columns that were converted to numbers while the file was split."""
    line_numbers: Sequence[int] = ()
    """For a file, the 1-based line or sheet row on which each row starts."""
    is_quoted: Callable[[int, int], bool] = lambda _line, _column: False
    """For a file, whether the cell at a line number and a column index is marked as text by quotes."""

    def locate_cell(self, column: int, row: int | None = None) -> str:
        name = quote_value(self.names[column]) if self.names[column] else column + 1
        return f"{self.label}, {'' if row is None else self.locate_row(row) + ', '}column {name}"

    def find_column(self, name: str, reserved_names: Collection[str] = ()) -> int | None:
        """Return the index of the column `name`, or of a case-insensitive match not in `reserved_names`."""
        name = normalize_label(name)
        matches = [j for j, other in enumerate(self.names) if normalize_label(other) == name] or [
            j
            for j, other in enumerate(self.names)
            if other.lower() == name.lower() and other not in reserved_names
        ]
        if len(matches) > 1:
            raise DataError(
                f"{self.label}: columns {matches[0] + 1} and {matches[1] + 1} are both named {quote_value(name)}. "
                "Rename or remove one."
            )
        return matches[0] if matches else None

    def make_locator(self, column: int) -> Locator:
        return lambda index: self.locate_cell(column, *index[:1])

    def classify_column(self, column: int) -> Column:
        """Decide the type of the column at index `column`."""
        if column in self.parsed:
            return Column(ColumnType.NUMERIC)
        cells, locate = self.get_cells(column), self.make_locator(column)
        if self.notation is None:
            return classify_column(cells, locate)
        if self.notation.parse_plain_column(cells) is not None:
            return Column(ColumnType.NUMERIC)
        return classify_column(cells, locate, lambda row: self.is_quoted(self.line_numbers[row], column))

    def read_numbers(self, column: int) -> ParsedArray:
        locate = self.make_locator(column)
        if column in self.parsed:
            return ParsedArray(self.parsed[column], locate, is_table_column=True)
        cells = self.get_cells(column)
        if self.notation:
            return ParsedArray(
                self.notation.parse_column(cells, lambda row: locate((row,))), locate, is_table_column=True
            )
        return ParsedArray(to_numbers(cells, locate), locate, is_table_column=True)

    def compute_row_increments(self, column: int) -> np.ndarray:
        """Return the differences of an integer column, all 1 for an id from 0 or 1. Otherwise return [0]."""
        with contextlib.suppress(DataError):
            array = self.read_numbers(column).array.real.astype(float).ravel()
            array = array[np.isfinite(array)]
            if array.size and (array % 1 == 0).all():
                return np.diff(array, prepend=-1 if array[0] == 0 else 0)
        return np.zeros(1)

    def is_r_row_names(self, column: int) -> bool:
        """Return True for the column `X` that R's read.csv makes of row names, and write.csv saves."""
        return (
            self.names[column] == "X"
            and column < 2 <= len(self.names)
            and self.compute_row_increments(column).min() >= 1
        )

    def read_matrix(self, name: str, reserved_names: Collection[str]) -> ParsedArray | None:
        """Return the columns `name.1`, `name.2`, ... as a matrix, or None if there are none."""
        numbered = [
            (match[1], int(match[match.lastindex or 0]), j)
            for j, other in enumerate(self.names)
            if other not in reserved_names and (match := NUMBERED_COLUMN.fullmatch(other))
        ]
        exact = {(number, j) for stem, number, j in numbered if stem == name}
        other_case = {
            (number, j)
            for stem, number, j in numbered
            if stem.lower() == name.lower() and stem not in (name, *reserved_names)
        }
        # `x3` continues `X1, X2`, whereas `x1, x2` beside them are something else.
        clashes = {number for number, _ in exact} & {number for number, _ in other_case}
        parts = sorted(exact if clashes else exact | other_case)
        if not parts:
            return None
        numbers, columns = zip(*parts, strict=True)
        first = min(numbers[0], 1)
        if numbers != tuple(range(first, first + len(numbers))):
            raise DataError(
                f"{self.label}: the columns of {name} ({format_names(self.names[j] for j in columns)}) skip or "
                f"repeat a number. Name them {name}.1, {name}.2, ..."
            )
        return ParsedArray(
            np.stack([self.read_numbers(j).array for j in columns], axis=1),
            lambda index: self.locate_cell(columns[index[1]], index[0]) if index else f"{self.label}, {name}",
            is_table_column=True,
        )
