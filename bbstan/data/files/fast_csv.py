"""The fast path for a long CSV file with only a header and values, which one library call splits and converts.

pandas would do as well, but importing it takes longer than reading all but the largest files.
"""

import re
from typing import Any

import numpy as np

from bbstan.data.cells import Notation
from bbstan.data.files.header import Row
from bbstan.data.json_arrays import parse_numbers
from bbstan.data.table import DataTable

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *")


def parse_regular_table(
    body: list[str], separator: str, names: Row, sample: list[Row], label: str, notation: Notation
) -> DataTable | None:
    """Parse the lines below the header. Return None if any line is irregular and needs the general path.

    `sample` holds the first rows. A column with only plain numbers there must have them throughout.
    """
    if any(len(row) != len(names) for row in sample):
        return None
    numeric = [j for j in range(len(names)) if all(_PLAIN_NUMBER.fullmatch(row[j]) for row in sample)]

    def load_columns(dtype: Any, column: int | None = None) -> np.ndarray:
        return np.loadtxt(
            body, np.dtype(dtype), comments=None, delimiter=separator, quotechar='"', usecols=column
        )

    block = _parse_numeric_lines(body, separator) if len(numeric) == len(names) else None
    if block is not None:
        columns = list(block.T)
    else:
        try:
            records = load_columns([(str(j), float if j in numeric else object) for j in range(len(names))])
        except ValueError:
            return None
        columns = [records[str(j)] for j in range(len(names))]
    # Blank lines and cells of several lines leave fewer rows than lines.
    if not numeric or len(columns) != len(names) or columns[0].size != len(body):
        return None
    return DataTable(
        label,
        names,
        get_cells=lambda j: (load_columns(object, j) if j in numeric else columns[j]).tolist(),
        locate_row=lambda i: f"line {i % len(body) + 2}",
        notation=notation,
        line_numbers=range(2, len(body) + 2),
        parsed={j: columns[j] for j in numeric},
    )


def _parse_numeric_lines(body: list[str], separator: str) -> np.ndarray | None:
    """Lines of bare numbers between commas are JSON arrays, which simdjson reads faster than numpy does."""
    text = "],[".join(body).encode(errors="replace")
    added_brackets = 2 * (len(body) - 1)
    if separator != "," or len(text.translate(None, b"0123456789+-.eE, ")) != added_brackets:
        return None
    return parse_numbers(b"[[%b]]" % text)
