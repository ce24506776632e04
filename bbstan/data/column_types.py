"""The type of a column. Indexes, designs and `cluster` or `strata` labels all use this one classification."""

import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from bbstan.data.cells import MISSING_LABELS, MISSING_UNLESS_QUOTED, is_missing, is_number
from bbstan.data.values import Locator, ParsedArray, is_null

NESTED_TYPES = (list, tuple, Mapping, np.ndarray)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?(?:[a-z]{1,4}|[-+][\d:]+))?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:\d{{1,4}}([-/.]) ?\d\d?\1 ?\d{{1,4}}|[12]\d{{3}}[-/](?:0\d|1[0-2])|\d\d?/[12]\d{{3}}"
    rf"|(?:(?:{_DAY}|\d{{4}})[-/ ]?)?{_MONTH}[-/ ]?(?:{_DAY},?[-/ ])?\d{{1,4}}|{_DAY}[-/ ]{_MONTH})"
    rf"(?:[t, ]+{_TIME})?|{_TIME}",
    re.IGNORECASE,
)
_CURRENCY = (
    r"[A-Z]{0,3}[$\u00a2-\u00a5\u20a0-\u20c0]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|Rs\.?|kr\.?"
    r"|\\x80|\\xa3"  # the euro and pound signs of a Windows-1252 file, as normalize_label escapes them
)
_QUANTITY = re.compile(
    rf"[-+\u2212(]*(?P<currency>{_CURRENCY})?\s?[-+\u2212(]?[.,]?\d(?:[\d.,'\s]*\d)?\s?(?P<unit>[^\d\s]\D{{0,11}}\d?)?"
)
_ANNOTATED_DECIMAL = re.compile(r"[<>~=\u2264\u2265 ]*-?\d+\.\d+\D*")  # such as `<0.5` or `1.5k`
_ORDINAL_SUFFIX = re.compile(r"(?:st|nd|rd|th)\b")


class ColumnType(Enum):
    """Each value completes the sentence "The column holds ..."."""

    NUMERIC = "numbers"
    LOGICAL = "TRUE and FALSE"
    TEXT = "labels"
    CATEGORICAL = "categories"
    ORDERED = "ordered categories"
    DATE = "dates or times"
    QUANTITY = "numbers with a unit, a percent sign or a currency"
    MIXED = "both numbers and text"


@dataclass(frozen=True)
class Column:
    """A column's type and, if it can be read as labels that are not just numbers, their codes."""

    type: ColumnType
    labels: ParsedArray | None = None
    example_row: int = 0
    """For DATE, QUANTITY and MIXED, the index of a row that shows the type."""

    @property
    def example(self) -> str:
        """The label in `example_row`, or the first level if that row is missing."""
        assert self.labels is not None
        return self.labels.levels[int(np.nan_to_num(self.labels.array[self.example_row], nan=1)) - 1]


class Factor(np.ndarray):
    """The 1-based codes of an R factor, with NaN for missing values. It converts to numbers as its codes."""

    levels: Sequence[str] = ()
    is_ordered = False


def normalize_label(cell: object) -> str:
    """Return the label for `cell`: stripped, in Unicode form NFC, with bytes that were not UTF-8 escaped."""
    if isinstance(cell, float | np.floating):
        number = float(cell)
        return str(int(number)) if number.is_integer() and abs(number) < 2**53 else f"{number:.15g}"
    label = str(cell).strip()
    if label.isascii():
        return label
    return (
        unicodedata.normalize("NFC", label).encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
    )


def classify_column(raw: Any, locate: Locator, is_quoted: Callable[[int], bool] | None = None) -> Column:
    """Decide the type of a column.

    Parameters
    ----------
    raw
        The cells. Anything but a flat sequence is NUMERIC, so that the conversion to numbers reports it.
    locate
        Describes an element in error messages.
    is_quoted
        For a file's cells, tells whether the cell in a row was quoted. Python and JSON strings count as quoted.
    """
    categorical = getattr(raw, "cat", raw)
    if isinstance(raw, Factor) and raw.levels:
        return _classify_categorical(np.nan_to_num(np.asarray(raw)) - 1, raw.levels, raw.is_ordered, locate)
    if hasattr(categorical, "categories"):
        return _classify_categorical(categorical.codes, categorical.categories, categorical.ordered, locate)
    if hasattr(raw, "__array__"):
        array = np.asanyarray(raw)
        if array.ndim != 1 or array.dtype.kind not in "OUTmM":
            return Column(ColumnType.LOGICAL if array.dtype.kind == "b" else ColumnType.NUMERIC)
        if array.dtype.kind in "mM":
            text = np.where(np.isnat(array), "", array.astype(str)).tolist()
            return Column(ColumnType.DATE, encode_labels(text, locate, None), int(np.isnat(array).argmin()))
        raw = array.tolist()
    if not isinstance(raw, list | tuple):
        return Column(ColumnType.NUMERIC)
    cell_types = set(map(type, raw))
    if cell_types != {str}:
        if cell_types <= {int, float} or any(
            issubclass(t, NESTED_TYPES) for t in cell_types - {type(np.ma.masked)}
        ):
            return Column(ColumnType.NUMERIC)
        raw = ["" if is_null(cell) else normalize_label(cell) for cell in raw]
    has_dates = any(issubclass(t, datetime.date | datetime.time | datetime.timedelta) for t in cell_types)
    return _classify_text(raw, locate, is_quoted, has_dates)


def _classify_categorical(codes: Any, categories: Iterable[Any], is_ordered: bool, locate: Locator) -> Column:
    """Keep the user's levels and their order. `codes` are 0-based, with -1 for a missing value."""
    labels = [normalize_label(category) for category in categories]
    code_by_level = {level: code for code, level in enumerate(dict.fromkeys(labels), 1)}
    new_codes = np.array([*(code_by_level[label] for label in labels), np.nan])
    parsed = ParsedArray(
        new_codes[np.asarray(codes, dtype=int)], locate, levels=tuple(code_by_level), is_categorical=True
    )
    return Column(ColumnType.ORDERED if is_ordered else ColumnType.CATEGORICAL, parsed)


def _classify_text(
    cells: Sequence[str], locate: Locator, is_quoted: Callable[[int], bool] | None, has_dates: bool
) -> Column:
    distinct_cells = dict.fromkeys(cells)
    non_numbers = [cell for cell in distinct_cells if not is_number(cell)]
    numbers = distinct_cells.keys() - non_numbers
    words = [cell for cell in non_numbers if not is_missing(cell)]
    if numbers and not words:
        is_logical = all(cell.strip().lower() in ("true", "false") for cell in numbers)
        # Among numbers, `none` and `-` are missing values. Inside factor() they are levels.
        has_labels = any(cell.strip().lower() in ("none", "-") for cell in non_numbers)
        labels = encode_labels(cells, locate, lambda _: False) if has_labels else None
        return Column(ColumnType.LOGICAL if is_logical else ColumnType.NUMERIC, labels)
    labels = encode_labels(cells, locate, is_quoted)
    if not labels.levels:
        return Column(ColumnType.NUMERIC)
    if any(character.isdigit() for cell in numbers for character in cell):
        return Column(ColumnType.MIXED, labels, cells.index(words[0]))
    formats = {cell: "date" if has_dates else _detect_format(normalize_label(cell)) for cell in words}
    majority_format, count = Counter(formats.values()).most_common(1)[0] if formats else ("", 0)
    # A unit in letters must recur, since `4WD` alone is a label. So must most values: `1A, 1B, 2A, 2B` are labels.
    if majority_format and 2 * count > len(words) and (count > 1 or not majority_format.startswith("unit")):
        example = next(cell for cell in words if formats[cell] == majority_format)
        column_type = ColumnType.DATE if majority_format == "date" else ColumnType.QUANTITY
        return Column(column_type, labels, cells.index(example))
    return Column(ColumnType.TEXT, labels)


def _detect_format(label: str) -> str:
    """Return "date", "quantity", or "unit" followed by the unit. Return "" for a plain label."""
    if len(label) > 60:
        return ""
    if _DATE.fullmatch(label):
        return "date"
    if _ANNOTATED_DECIMAL.fullmatch(label):
        return "quantity"
    match = _QUANTITY.fullmatch(label)
    if not match:
        return ""
    unit = match["unit"] or ""
    if match["currency"] or re.search(_CURRENCY, unit):
        return "quantity"
    if unit in ("%", "%)", "\u2030"):
        return "quantity"
    # Ordinals (`1st`) and ranges (`1-5`, `65+`) name categories.
    return (
        ""
        if not unit or unit[0] in "-+\u2013" or _ORDINAL_SUFFIX.match(unit)
        else f"unit {unit.lower().rstrip('s')}"
    )


def encode_labels(
    cells: Sequence[str], locate: Locator, is_quoted: Callable[[int], bool] | None
) -> ParsedArray:
    """Code the labels 1, 2, ... in sorted order, with NaN for missing values."""
    index_by_cell = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
    indexes = np.fromiter(map(index_by_cell.__getitem__, cells), dtype=int, count=len(cells))
    labels = [*map(normalize_label, index_by_cell), ""]
    markers = set(MISSING_LABELS.intersection(labels))
    for index, label in enumerate(labels):
        if is_quoted and label in MISSING_UNLESS_QUOTED:
            unquoted_rows = [row for row in np.flatnonzero(indexes == index).tolist() if not is_quoted(row)]
            indexes[unquoted_rows] = len(labels) - 1
            markers |= {label} if unquoted_rows else set()
    levels = tuple(sorted({labels[index] for index in np.flatnonzero(np.bincount(indexes))} - MISSING_LABELS))
    code_by_level = {level: code for code, level in enumerate(levels, 1)}
    codes = np.array([code_by_level.get(label, np.nan) for label in labels], dtype=float)[indexes]
    return ParsedArray(codes, locate, levels=levels, missing_marker=max(markers, default=""))
