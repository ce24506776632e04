"""Detection of summary rows, which are not observations: totals, subtotals, means and footnotes."""

import re

import numpy as np

from bbstan.data.cells import Notation, is_number, parse_cell
from bbstan.data.files.header import (
    MALFORMED_NUMBER,
    MAX_MARGIN_ROWS,
    NOTE_PATTERN,
    Row,
    get_nonblank_cells,
    is_text_row,
)
from bbstan.data.messages import quote_value
from bbstan.data.table import DataTable
from bbstan.errors import DataError

_TOTAL = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt)( ?\(.*\))? ?:?")
_STATISTIC = re.compile(r"(mean|average|avg|median|mittelwert|moyenne|sd|std\.? ?dev\.?|min|max|count):?")
_MAY_BE_TOTAL = re.compile(r"\b(sub-?)?(tota(ls?|le|al)|sum(me|a)?|somme|gesamt|all|overall|combined)\b")
"""Labels such as `North total` or `All schools`, which count as totals only if the numbers add up."""


def has_footer_label(row: Row) -> bool:
    """Return True if the row has a label typical of a total or a footnote."""
    labels = [cell.strip().lower() for cell in row]
    return any(
        _TOTAL.fullmatch(label) or _STATISTIC.fullmatch(label) or NOTE_PATTERN.match(label)
        for label in labels
    )


def find_footer_start(rows: list[Row], lines: list[int], notation: Notation) -> int:
    """Return the index of the first row of totals and footnotes, or the row count if there are none."""
    end, first = len(rows), rows[0]
    for i in range(len(rows) - 1, max(len(rows) - MAX_MARGIN_ROWS, 0), -1):
        row, cells = rows[i], get_nonblank_cells(rows[i])
        words = [j for j, cell in enumerate(row) if not parse_cell(cell)]
        if not words:
            break
        word = row[words[0]].strip().lower()
        has_numbers = any(map(is_number, cells))
        is_misaligned = len(row) != len(first) or is_number(first[words[0]])
        is_apart = lines[i] > lines[i - 1] + 1 and lines[i - 1] - lines[0] < 2 * i - 2
        if _TOTAL.fullmatch(word) or _STATISTIC.fullmatch(word):
            # "Total" names a group if it recurs, and so does "average" or "SD" on a row that is no summary.
            if any(other[words[0] :][:1] == [row[words[0]]] for other in rows[:i]):
                break
            if is_misaligned or is_apart or _TOTAL.fullmatch(word) or _is_summary(rows, i, notation):
                end = i
        elif NOTE_PATTERN.match(word) and (is_misaligned or len(cells) == 1):
            end = i
        elif has_numbers:
            break
        elif is_text_row(row) and any(map(is_number, first)) and not MALFORMED_NUMBER.match(word):
            is_sentence = len(cells) == 1 < len(first) and is_misaligned and " " in word
            end = i if is_apart or is_sentence else end
    return end


def _is_summary(rows: list[Row], i: int, notation: Notation) -> bool:
    """Return True if row `i` is near the end, and each number is the mean, median or sd of those above."""
    if i < max(2, len(rows) - 10):
        return False
    columns = [j for j, cell in enumerate(rows[i]) if is_number(cell)]
    for j in columns:
        try:
            column = notation.parse_column([row[j] if j < len(row) else "" for row in rows[: i + 1]], str)
        except DataError:
            return False
        if not _is_statistic(column[-1], column[:-1]):
            return False
    return bool(columns)


def _is_statistic(value: float, others: np.ndarray) -> bool:
    """Return True if `value` is within 1% of the mean, median or sd of `others`."""
    if len(others) < 2 or not np.abs(others).max() < 1e100:
        return False
    return bool(np.isclose(value, [others.mean(), np.median(others), others.std(ddof=1)], 0.01, 0.005).any())


def reject_embedded_totals(table: DataTable, first: Row, last: Row) -> None:
    """Raise DataError for a total among the data rows, where dropping it would be a guess.

    `first` and `last` are the cells of the table's first and last rows.
    """
    for column in range(len(table.names)):
        if column not in table.parsed:
            _reject_labelled_totals(table, column)
    for row, cells, end in ((-1, last, "last"), (0, first, "first")):
        if _is_column_sum(table, row, cells):
            raise DataError(
                f"{table.label}, {table.locate_row(row)}: the {end} row is the sum of the other rows. Remove it "
                "if it is a total, or move it among them if it is an observation."
            )


def _parse_summable_column(table: DataTable, column: int) -> np.ndarray | None:
    """Return the column as numbers, or None if it has text or its sum could overflow."""
    try:
        values = table.read_numbers(column).array
    except DataError:
        return None
    return None if (np.abs(values) > 1e100).any() else values


def _is_column_sum(table: DataTable, row: int, cells: Row) -> bool:
    """Return True if each number in a row is the sum of the rest of its column, and chance is unlikely."""
    is_significant = False
    for j in (j for j, cell in enumerate(cells) if is_number(cell)):
        column = _parse_summable_column(table, j)
        if column is None or len(column) < 4:
            return False
        total, others = column[row], np.delete(column, row)
        if j == 0 and total == row % len(column) + 1:
            continue  # the row's number
        if not np.isclose(total, others.sum(), rtol=1e-6, atol=0):
            return False
        # Small integers add up by chance, as 1, 2, 3, 6 do.
        terms = np.count_nonzero(others)
        has_many_digits = abs(total - round(total, 2)) > 1e-9 and terms > 1
        is_large = abs(total) > abs(others).max() and terms > (4 if total % 1 == 0 else 2)
        is_significant |= bool(has_many_digits or is_large)
    return is_significant


def _reject_labelled_totals(table: DataTable, column: int) -> None:
    cells = table.get_cells(column)
    if table.notation and table.notation.parse_plain_column(cells) is not None:
        return
    labels = {cell: cell.strip().lower() for cell in set(cells)}
    candidates = {cell for cell, label in labels.items() if _MAY_BE_TOTAL.search(label)}
    rows = [i for i, cell in enumerate(cells) if cell in candidates] if candidates else []
    subtotals = [i for i in rows if labels[cells[i]].startswith(("subtotal", "sub-total"))]
    if subtotals:
        raise DataError(
            f"{table.label}, {table.locate_row(subtotals[0])}: a subtotal among the observations. Remove it."
        )
    top = labels[cells[0]]
    if not rows and not _STATISTIC.fullmatch(top):
        return
    numbers = [
        values for j in range(len(table.names)) if (values := _parse_summable_column(table, j)) is not None
    ]
    stated = [values for values in numbers if not np.isnan(values[0])]
    is_mean = _STATISTIC.fullmatch(top) and stated and all(_is_statistic(x[0], x[1:]) for x in stated)
    # A label that recurs may name a group, so only the numbers can tell.
    if (_TOTAL.fullmatch(top) or is_mean) and cells.count(cells[0]) == 1 < len(cells):
        rows = [0]
    elif not rows or not any(_has_matching_sums(values, rows) for values in numbers):
        return
    raise DataError(
        f"{table.label}, {table.locate_row(rows[0])}: the row {quote_value(cells[rows[0]].strip())} "
        "sums up other rows. Remove every such row, or change its label if it is an observation."
    )


def _has_matching_sums(values: np.ndarray, rows: list[int]) -> bool:
    """Return True if most of `rows` hold the sum of the segment above, the segment below, or all others."""
    values = np.nan_to_num(values)
    rest = np.delete(values, rows)
    edges = [-1, *rows, len(values)]
    matches = 0
    for before, row, after in zip(edges, rows, edges[2:], strict=False):
        segments = [values[before + 1 : row], values[row + 1 : after], *([rest] if len(rows) < 100 else [])]
        matches += any(
            np.count_nonzero(terms) > 1 and np.isclose(values[row], terms.sum(), rtol=1e-3, atol=0)
            for terms in segments
        )
    return 2 * matches > len(rows)
