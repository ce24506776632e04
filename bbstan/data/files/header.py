"""Detection of the rows above a table's values: titles, the header and a row of units."""

import re
from collections.abc import Collection

from bbstan.data.cells import is_number, parse_cell
from bbstan.data.table import NUMBERED_COLUMN
from bbstan.errors import DataError
from bbstan.runtime.console import log_message

MAX_MARGIN_ROWS = 100
"""The number of rows at each end of a file that are searched for titles, totals and notes."""
NOTE_PATTERN = re.compile(r"[#*]+ |(notes?|sources?) ?:|(generated|exported|end of) ", re.IGNORECASE)
_UNIT = re.compile(r"[(\[][^\d.,$-].*[)\]]")
MALFORMED_NUMBER = re.compile(r"[-+\u2212<>~$(]?[.,]?\d|#[A-Z/]+0?[!?]|[a-zA-Z.]+ -?\d+[.,]\d+$")
Row = list[str]


def read_header(
    rows: list[Row], lines: list[int], expected_names: Collection[str], label: str
) -> tuple[Row, int]:
    """Return the column names (empty if there is no header) and the index of the first data row."""
    top = _find_named_row(rows, {name.lower() for name in expected_names})
    if top is None:
        top = _skip_titles(rows, lines)
        if not _is_header(rows[top], rows[top + 1 :], f"{label}, line {lines[top]}"):
            return [], top
    below = get_nonblank_cells(rows[top + 1]) if top + 1 < len(rows) else []
    has_units = bool(below) and all(map(_UNIT.fullmatch, below))
    if has_units:
        log_message(f"{label}: left out the units on line {lines[top + 1]}.")
    return [cell.strip() for cell in rows[top]], top + (2 if has_units else 1)


def get_nonblank_cells(row: Row) -> list[str]:
    """Return the non-blank cells, stripped."""
    return [cell.strip() for cell in row if cell.strip()]


def is_text_row(row: Row) -> bool:
    """Return True if the row has text, and neither a number nor a missing-value marker."""
    cells = get_nonblank_cells(row)
    return bool(cells) and not any(map(parse_cell, cells))


def _find_named_row(rows: list[Row], expected_names: set[str]) -> int | None:
    """Return the index of the row above the values that has the most of `expected_names`."""
    best, best_count = None, 0
    for i, row in enumerate(rows):
        cells = get_nonblank_cells(row)
        if (
            cells
            and all(map(is_number, cells))
            and len(cells) >= len(get_nonblank_cells(rows[len(rows) // 2]))
        ):
            break
        names = {cell.lower() for cell in cells}
        if is_text_row(row):
            names |= {match[1] for name in names if (match := NUMBERED_COLUMN.fullmatch(name[:200]))}
        elif i and (best is not None or len(rows[i - 1]) == len(row) == len(get_nonblank_cells(rows[i - 1]))):
            continue  # a data row whose label equals an expected name
        if (count := len(names & expected_names)) > best_count:
            best, best_count = i, count
    return best


def _skip_titles(rows: list[Row], lines: list[int]) -> int:
    """Return the index of the table's first row, when no expected name identifies its header."""
    width = len(get_nonblank_cells(rows[len(rows) // 2]))
    top = 0
    for i in range(1, len(rows)):
        above, row = get_nonblank_cells(rows[i - 1]), get_nonblank_cells(rows[i])
        if any(map(is_number, above)) and len(above) >= width:
            break
        # Text below a header may be invalid data, so a title must be narrower or followed by a blank line.
        is_apart = lines[i] > lines[i - 1] + 1 or not above
        is_narrower = len(above) + (not rows[i - 1][0].strip()) < len(row)
        is_comment = NOTE_PATTERN.match(rows[i - 1][0]) and len(above) < max(width, 2)
        if is_comment or (is_text_row(rows[i]) and (is_apart or is_narrower)):
            top = i
    return top


def _is_header(row: Row, below: list[Row], location: str) -> bool:
    """Return True if a table's first row holds column names and not values."""
    counting = [str(i) for i in range(len(row))]
    if below and len(row) > 1 and row == ["", *counting[:-1]]:
        return True  # pandas's names for unnamed columns
    if below and row == counting and all("." in cell for other in below for cell in other):
        raise DataError(
            f"{location}: 0 could be a value, or pandas's name for the column. Write the column's name in "
            "its place, or above it if it is a value."
        )
    # A mistyped first value, such as `1.5x`, is not a name, and nor is a label beside a number.
    names = [
        j for j, cell in enumerate(row) if not MALFORMED_NUMBER.match(cell.strip()) and not parse_cell(cell)
    ]
    if any(map(is_number, row)):
        return any(is_number(other[j]) for other in below[:3] for j in names if j < len(other))
    return bool(names)
