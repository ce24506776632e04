"""Excel workbooks. A sheet's cells are converted to text, and then treated like a CSV file's."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbstan.data.cells import Notation, check_cell_count
from bbstan.data.files.grid import build_table
from bbstan.data.files.header import MAX_MARGIN_ROWS, Row
from bbstan.data.messages import quote_value
from bbstan.data.table import NUMBERED_COLUMN, DataTable
from bbstan.errors import DataError
from bbstan.runtime.console import log_message

_UNCOMPUTED = "#UNCOMPUTED!"
"""The text of a formula cell that has no saved value."""
Cells = dict[tuple[int, int], Any]
"""openpyxl's cells, by 1-based row and column."""


def read_workbook(path: Path, label: str, expected_names: Collection[str]) -> DataTable:
    """Return the table on the sheet whose header has the most of `expected_names`."""
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # openpyxl warns of styles and extensions that it skips
            sheets, merged_ranges = _load_sheets(path)
    except Exception as error:  # a damaged workbook raises errors of zipfile, XML and openpyxl alike
        raise DataError(
            f"Cannot read {label} as a workbook ({error}). Save it again as .xlsx or CSV."
        ) from None
    rows_by_sheet = {name: _arrange_rows(texts, label) for name, texts in sheets.items() if texts}
    if not rows_by_sheet:
        raise DataError(f"{label} is empty. Give a file that holds the data.")
    scores = {name: _count_names(list(rows.values()), expected_names) for name, rows in rows_by_sheet.items()}
    best, *ties = [name for name in scores if scores[name] == max(scores.values())]
    if ties:
        raise DataError(
            f"{label}: the sheets {quote_value(best)} and {quote_value(ties[0])} fit the program equally well. "
            "Save the right sheet as a separate file, or pass pandas.read_excel(path, sheet_name=...)."
        )
    if len(scores) > 1:
        label = f"{label}, sheet {quote_value(best)}"
    rows = rows_by_sheet[best]
    table = build_table(list(rows.values()), list(rows), label, expected_names, lambda _: Notation(), "row")
    resolved_columns: dict[int, list[str]] = {}

    def get_cells(column: int) -> list[str]:
        if column not in resolved_columns:
            resolved_columns[column] = _resolve_cells(table, column, merged_ranges[best])
        return resolved_columns[column]

    return replace(table, get_cells=get_cells)


def _load_sheets(path: Path) -> tuple[dict[str, dict[tuple[int, int], str]], dict[str, list[Any]]]:
    """Return each sheet's non-blank cells as text, and its merged ranges."""
    import openpyxl

    def load_cells(data_only: bool) -> tuple[dict[str, Cells], dict[str, list[Any]]]:
        with path.open("rb") as file:
            worksheets = openpyxl.load_workbook(file, data_only=data_only, keep_links=False).worksheets
        # The public iterators would create every cell up to the last formatted one, which may be in row 1,048,576.
        cells = {sheet.title: sheet._cells for sheet in worksheets}
        return cells, {sheet.title: list(sheet.merged_cells.ranges) for sheet in worksheets}

    sheets, merged_ranges = load_cells(data_only=False)
    formulas = [
        (name, key) for name, cells in sheets.items() for key, cell in cells.items() if cell.data_type == "f"
    ]
    if formulas:
        sheets = load_cells(data_only=True)[0]
        results = [sheets[name][key] for name, key in formulas]
        # XlsxWriter saves 0 for every formula, and asks the spreadsheet program to recalculate.
        has_placeholders = not any(cell.value for cell in results) and _requests_recalculation(path)
        for cell in results:
            if has_placeholders or (
                cell.value is None and cell.data_type != "str"
            ):  # "str": the result is ""
                cell.value = _UNCOMPUTED
    texts = {
        name: {key: text for key, cell in cells.items() if (text := _format_cell(cell)).strip()}
        for name, cells in sheets.items()
    }
    return texts, merged_ranges


def _requests_recalculation(path: Path) -> bool:
    # openpyxl reports an absent fullCalcOnLoad attribute as true.
    with zipfile.ZipFile(path) as archive:
        return bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))


def _format_cell(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":  # #DIV/0!, #REF! and other error values
        return "#N/A"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float):
        # A fourth decimal keeps 1.234 from being read as 1234 beside text cells with decimal commas.
        text = repr(value).removesuffix(".0")
        return text + "0" if text[-4:-3] == "." else text
    return "" if value is None else str(value)


def _arrange_rows(texts: dict[tuple[int, int], str], label: str) -> dict[int, Row]:
    """Return the non-blank rows by their row numbers, all of the same length."""
    width = max(column for _, column in texts)
    row_numbers = sorted({row for row, _ in texts})
    check_cell_count(width * len(row_numbers), label)
    rows = {number: [""] * width for number in row_numbers}
    for (row, column), text in texts.items():
        rows[row][column - 1] = text
    return rows


def _resolve_cells(table: DataTable, column: int, merged_ranges: list[Any]) -> list[str]:
    """Return a column's cells, with each vertically merged value repeated in the rows that it spans.

    Raise DataError for formulas with no saved value, and for cells that are merged across columns.
    """
    cells = table.get_cells(column)
    uncomputed = [
        str(number) for number, cell in zip(table.line_numbers, cells, strict=True) if cell == _UNCOMPUTED
    ]
    if uncomputed:
        rows = ", ".join(uncomputed[:8]) + (", ..." if len(uncomputed) > 8 else "")
        raise DataError(
            f"{table.locate_cell(column)}, row{'s' * (len(uncomputed) > 1)} {rows}: a formula has no saved value. "
            "Open the workbook in a spreadsheet program and save it, so that its formulas are computed."
        )
    index_by_number = {number: index for index, number in enumerate(table.line_numbers)}
    filled_count = 0
    for merged in (merged for merged in merged_ranges if merged.min_col <= column + 1 <= merged.max_col):
        numbers = range(merged.min_row, merged.max_row + 1)
        indexes = [index_by_number[number] for number in numbers if number in index_by_number]
        if indexes and merged.min_col < merged.max_col:
            raise DataError(
                f"{table.locate_cell(column, indexes[0])}: the cells {merged.coord} are merged across columns. "
                "Unmerge them, and give each column its value."
            )
        for index in indexes[1:]:
            cells[index] = cells[indexes[0]]
            filled_count += 1
    if filled_count:
        log_message(
            f"{table.locate_cell(column)}: the value of each merged cell is used for every row that it spans."
        )
    return cells


def _count_names(rows: list[Row], expected_names: Collection[str]) -> int:
    """Return the largest number of `expected_names` in any one row near the top."""
    lowercase_names = {name.lower() for name in expected_names}
    counts = []
    for row in rows[:MAX_MARGIN_ROWS]:
        names = {cell.strip().lower()[:200] for cell in row}
        names |= {match[1] for name in names if (match := NUMBERED_COLUMN.fullmatch(name))}
        counts.append(len(names & lowercase_names))
    return max(counts)
