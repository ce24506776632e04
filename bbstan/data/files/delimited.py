"""CSV files: detection of the separator, and splitting into rows."""

import csv
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from bbstan.data.cells import MAX_CELLS, check_cell_count, infer_notation, is_number
from bbstan.data.files.fast_csv import parse_regular_table
from bbstan.data.files.grid import build_table
from bbstan.data.files.header import MAX_MARGIN_ROWS, NOTE_PATTERN, Row, read_header
from bbstan.data.files.totals import has_footer_label, reject_embedded_totals
from bbstan.data.messages import quote_value
from bbstan.data.table import DataTable
from bbstan.errors import DataError

_NO_SEPARATOR = "\0"
"""A separator that no text holds."""


def read_table(text: str, label: str, expected_names: Collection[str]) -> DataTable:
    """Parse the table in `text`. `expected_names` distinguish its header from a title."""
    if len(text) > MAX_CELLS:
        check_cell_count(text.count("\n"), label)
    text_lines = text.split("\n")
    if stated := re.fullmatch(r'"?sep=([^"])\W*', text_lines[0], re.IGNORECASE):
        text_lines[0] = ""
    separator = stated[1] if stated else _detect_separator(text_lines, label)
    if len(text) > MAX_CELLS:
        check_cell_count(text.count(separator), label)

    table = None
    has_padded_quotes = '"' in text and ' "' in text  # numpy would take these for part of the cell
    if separator in ",;\t|" and not has_padded_quotes:
        table = _read_if_regular(text_lines, separator, label, expected_names)
    table = table or build_table(
        *_split_rows(text_lines, separator, label),
        label,
        expected_names,
        lambda rows: infer_notation(rows, separator),
        may_be_decimals=lambda line: separator == "," and not text_lines[line - 1].startswith('"'),
    )
    return replace(
        table, is_quoted=lambda line, column: _is_quoted_text(text_lines[line - 1], column, separator)
    )


def _is_quoted_text(line: str, column: int, separator: str) -> bool:
    """Return True if a cell is quoted, on a line whose writer did not quote the numbers as well."""
    if '"' not in line:
        return False
    # The csv module does not report quoting, so split the line again with a marker for each quoted cell.
    cells = next(_make_reader([line], separator))
    markers = next(_make_reader([re.sub(r'"(?:[^"]|"")*"', "\1", line)], separator))
    is_quoted = [marker.strip() == "\1" for marker in markers]
    if len(is_quoted) != len(cells) or column >= len(cells):
        return False
    # R quotes its row names, so a number in the first cell does not count.
    return is_quoted[column] and not (all(is_quoted) and any(map(is_number, cells[1:])))


def _read_if_regular(
    text_lines: list[str],
    separator: str,
    label: str,
    expected_names: Collection[str],
) -> DataTable | None:
    """Parse a long file by the fast path. Return None if it may have a title, a footer or decimal commas."""
    body = text_lines[1:] if text_lines[-1] else text_lines[1:-1]
    if len(body) < MAX_MARGIN_ROWS:
        return None
    try:
        rows, lines = _split_rows(text_lines[:MAX_MARGIN_ROWS], separator, label)
        last_rows, _ = _split_rows(body[-1:], separator, label)
    except DataError:
        return None  # the sample may end inside a multi-line cell
    if (
        len(rows) < MAX_MARGIN_ROWS
        or not last_rows
        or has_footer_label(last_rows[0])
        or not any(map(is_number, rows[1]))
    ):
        return None
    names, top = read_header(rows, lines, expected_names, label)
    notation = infer_notation(rows[1:], separator)
    # A comma in a number needs the decimal mark, which may show only below the sample.
    is_undecided = not notation.is_confirmed and any(
        "," in cell and is_number(cell) for row in rows for cell in row
    )
    if top != 1 or notation.decimal != "." or is_undecided:
        return None
    table = parse_regular_table(body, separator, names, rows[1:], label, notation)
    if table is not None:
        reject_embedded_totals(table, rows[1], last_rows[0])
    return table


def _make_reader(text_lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    terminated_lines = (
        line + "\n" for line in (map(str.strip, text_lines) if separator == " " else text_lines)
    )
    return csv.reader(terminated_lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _detect_separator(text_lines: list[str], label: str) -> str:
    """Return the separator that splits the rows and yields the most numeric cells."""
    nonblank_lines = (line[:1000] for line in text_lines if line.strip() and not NOTE_PATTERN.match(line))
    sample = list(islice(nonblank_lines, MAX_MARGIN_ROWS))
    if not sample or _is_single_column(sample, label):
        return _NO_SEPARATOR

    def score_separator(separator: str) -> int:
        rows = list(_make_reader(sample, separator))
        counts = [sum(map(is_number, row)) for row in rows if len(row) > 1]
        is_split = len(rows[0]) > 1 or 2 * len(counts) >= len(rows) or sum(counts) > 1
        return sum(counts) if is_split and (separator != " " or any(counts)) else -1

    candidates = "\t;|," if re.search(r"[\t;|,]", sample[0]) else "\t;|, "
    scores = {separator: score_separator(separator) for separator in candidates}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] >= 0 else _NO_SEPARATOR


def _is_single_column(sample: list[str], label: str) -> bool:
    """Return True if lines such as `1,5` or `1 234` are one number each, and no header says otherwise."""
    first = next((i for i, line in enumerate(sample) if is_number(line)), len(sample))
    numbers = [line.strip() for line in sample[first:] if is_number(line)]
    header = re.sub(r'"[^"]*"', "name", sample[first - 1]).strip(" ") if first else ""
    if 2 * len(numbers) <= len(sample) - first:
        return False
    if all(re.fullmatch(r"-?\d+,\d+", line) for line in numbers):
        looks_decimal = any(re.search(r",0\d|^-0,|,\d{7}", line) for line in numbers)
        if looks_decimal and ", " in header:
            return True
        if (not header and not looks_decimal) or re.fullmatch(r"\D[^,]*, [^,]*", header):
            raise DataError(
                f"{label}: {quote_value(numbers[0])} could be one number with a decimal comma, or two columns. "
                "Start the file with a header that tells, such as x or x,y."
            )
    return not re.search(r"[\t;|, ]" if all(" " in line for line in numbers) else r"[\t;|,]", header)


def _split_rows(text_lines: list[str], separator: str, label: str) -> tuple[list[Row], list[int]]:
    """Return the non-blank rows, and the 1-based line on which each starts."""
    rows, lines, line = [], [], 1
    reader = _make_reader([*text_lines, ""], separator)
    try:
        for row in reader:
            if reader.line_num > line:
                # A cell of several lines passes a strict reading, and a stray quotation mark does not.
                next(_make_reader(text_lines[line - 1 : reader.line_num], separator, strict=True))
            # A lone "" is how pandas writes a missing value in a single column.
            if any(map(str.strip, row)) or (
                row and separator == _NO_SEPARATOR and text_lines[line - 1] == '""'
            ):
                rows.append(row)
                lines.append(line)
            line = reader.line_num + 1
    except csv.Error:
        raise DataError(
            f"{label}, line {line}: a quotation mark is not closed, or a cell has more than "
            f"{csv.field_size_limit():,} characters. Correct that row."
        ) from None
    return rows, lines
