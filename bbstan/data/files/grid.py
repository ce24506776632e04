"""Conversion of a file's rows of text cells to a table: header and footer removal, and row padding."""

from collections import Counter
from collections.abc import Callable, Collection
from itertools import pairwise
from operator import itemgetter

from bbstan.data.cells import Notation, check_cell_count, is_number
from bbstan.data.files.header import MAX_MARGIN_ROWS, Row, read_header
from bbstan.data.files.totals import find_footer_start, reject_embedded_totals
from bbstan.data.messages import quote_value
from bbstan.data.table import DataTable
from bbstan.errors import DataError
from bbstan.runtime.console import log_message


def build_table(
    rows: list[Row],
    lines: list[int],
    label: str,
    expected_names: Collection[str],
    infer_notation: Callable[[list[Row]], Notation],
    line_word: str = "line",
    may_be_decimals: Callable[[int], bool] = lambda _: False,
) -> DataTable:
    """Return the table among a file's rows.

    `lines` has each row's number in the file, and `expected_names` distinguish a header from a title.
    `may_be_decimals` says whether the first comma on a line could be a decimal mark.
    """
    if not any(map(any, rows)):
        raise DataError(f"{label} is empty. Give a file that holds the data.")
    header, top = read_header(rows[:MAX_MARGIN_ROWS], lines, expected_names, label)
    rows, lines = rows[top:], lines[top:]
    if not rows:
        raise DataError(f"{label} has a header and no rows of values. Give a file that holds the data.")
    notation = infer_notation(rows)
    if (end := find_footer_start(rows, lines, notation)) < len(rows):
        log_message(f"{label}: left out the totals or notes from {line_word} {lines[end]} on.")
        del rows[end:], lines[end:]
    if header and _has_row_names(header, rows, may_be_decimals(lines[0])):
        header = ["", *header]
    names = _pad_rows(header, rows, lines, label)
    if len(names) == 1 and lines[-1] - lines[0] >= len(lines):
        blank = next(line + 1 for line, following in pairwise(lines) if following > line + 1)
        log_message(f"{label}: skipped blank lines among the values, first {line_word} {blank}.")
    table = DataTable(
        label,
        names,
        lambda j: list(map(itemgetter(j), rows)),
        lambda i: f"{line_word} {lines[i]}",
        notation,
        line_numbers=lines,
    )
    reject_embedded_totals(table, rows[0][: len(names)], rows[-1][: len(names)])
    return table


def _has_row_names(header: Row, rows: list[Row], may_be_decimals: bool) -> bool:
    """Return True if the rows start with row names, for which R's write.table writes no header."""
    if not all(len(row) == len(header) + 1 for row in rows[:2]) or not any(row[-1].strip() for row in rows):
        return False
    names = [row[0] for row in rows]
    if may_be_decimals and any(map(is_number, names)):
        return len(names) > 2 and names == [str(i + 1) for i in range(len(names))]
    return len(set(names)) == len(names) and not any(is_number(n) for n in names if not n.isdigit())


def _pad_rows(header: Row, rows: list[Row], lines: list[int], label: str) -> Row:
    """Pad short rows in place and return the column names. Raise DataError if cells may be misaligned."""
    lengths = Counter(map(len, rows))
    modal_width = max(lengths, key=lambda length: (lengths[length], length))
    width = len(header) or modal_width
    check_cell_count(width * len(rows), label)
    named = max((j + 1 for j, name in enumerate(header) if name), default=width)
    uneven = [i for i, row in enumerate(rows) if len(row) != width]
    short = sum(len(rows[i]) < named for i in uneven)
    # Trailing separators are often omitted when the last column is sparse.
    is_sparse = short and (
        2 * short >= len(rows) > 1 or any(len(row) >= named and not row[named - 1].strip() for row in rows)
    )
    for i in uneven:
        row = rows[i]
        too_long = len(row) > width and (len(row) > modal_width or "".join(row[width:]).strip())
        if too_long or (len(row) < named and not is_sparse):
            cells = "1 cell" if len(row) == 1 else f"{len(row)} cells"
            raise DataError(
                f"{label}, line {lines[i]}: {cells} starting {quote_value(row[0])}, "
                f"where the table has {width}. Look for a lost or stray separator, such as a decimal comma."
            )
        row.extend([""] * (width - len(row)))
    return header or [""] * width
