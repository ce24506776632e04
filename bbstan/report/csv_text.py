"""Tables as CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from bbstan.numerics.arrays import Floats

# Where the list separator is a semicolon or a tab, a spreadsheet starts a new cell after one.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[ \"\u00a0]*[=+\-@])")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def format_table_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV, at full precision and with `'` before text that could be read as a formula.

    Missing values are empty. The index is written unless it is only unnamed row numbers.
    """
    frame = move_index_to_columns(frame)
    blocks, start = [], 0
    for are_floats, run in itertools.groupby(dtype == "float64" for dtype in frame.dtypes):
        stop = start + len(list(run))
        if are_floats:
            blocks.append(_format_float_rows(frame.iloc[:, start:stop].to_numpy()))
        else:
            blocks += [_format_cells(frame.iloc[:, position]) for position in range(start, stop)]
        start = stop
    return _join_blocks(get_column_labels(frame), blocks)


def format_matrix_csv(labels: Sequence[str], values: Floats) -> str:
    """Return a matrix of floats as CSV, without pandas, which is slow to import."""
    return _join_blocks(labels, [_format_float_rows(values)])


def _join_blocks(labels: Sequence[str], blocks: list[list[str]]) -> str:
    """Join a header and column blocks. Each block has one string for each row, for one or more columns."""
    rows = itertools.chain([map(_escape_text, labels)], zip(*blocks, strict=True))
    return "".join((",".join(row) or '""') + "\n" for row in rows)  # readers skip a blank line


def move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its row labels, if it has any, as its first columns."""
    if frame.index.names == [None] and frame.index.dtype.kind in "iu":
        return frame
    return frame.rename_axis([name or "" for name in frame.index.names]).reset_index(allow_duplicates=True)


def get_column_labels(frame: pd.DataFrame) -> list[str]:
    """Return one string for each column, joining the levels of a MultiIndex."""
    return [
        " ".join(map(str, label)).strip() if isinstance(label, tuple) else str(label)
        for label in frame.columns
    ]


def _format_float_rows(block: Floats) -> list[str]:
    """Format each row with orjson, which prints the shortest exact digits much faster than Python."""
    import numpy as np
    import orjson

    values = np.ascontiguousarray(block)
    rows = [orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].decode() for row in values]
    for index in np.flatnonzero(~np.isfinite(values).all(axis=1)):
        row = values[index]
        spellings = tuple("" if np.isnan(value) else str(value) for value in row[~np.isfinite(row)])
        rows[index] = rows[index].replace("null", "%s") % spellings
    return rows


def _format_cells(column: pd.Series[Any]) -> list[str]:
    format_value = str if column.dtype.kind in "biuf" else _escape_text
    values = column.to_numpy() if column.dtype == "float32" else column.tolist()
    return [
        "" if missing else format_value(value) for value, missing in zip(values, column.isna(), strict=True)
    ]


def escape_formula(text: str) -> str:
    """Put `'` before text that a spreadsheet would read as a formula."""
    return text if _NUMBER.fullmatch(text) else _FORMULA_START.sub("'", text)


def _escape_text(value: object) -> str:
    text = str(value) if isinstance(value, float) else escape_formula(str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
