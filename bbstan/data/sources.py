"""Opening of any supported data argument as a table or a document of named values."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bbstan.data.files.delimited import read_table
from bbstan.data.files.r_dump import R_DUMP_START, parse_dump
from bbstan.data.files.workbook import read_workbook
from bbstan.data.json_text import parse_json
from bbstan.data.messages import quote_value
from bbstan.data.table import DataTable
from bbstan.errors import DataError, LimitExceededError

MAX_FILE_BYTES = 500_000_000
_IN_MEMORY = "The data"


@dataclass(frozen=True)
class Document:
    """Data that are not a table: usually a mapping, or a bare list of observations."""

    label: str
    content: Any

    def require_mapping(self) -> Mapping[str, Any]:
        if not isinstance(self.content, Mapping):
            raise DataError(
                f"{self.label} holds a {type(self.content).__name__} with no variable names. Give a "
                'mapping such as {"y": [1.5, 2.5]}, a DataFrame, or the path of a data file.'
            )
        return self.content

    def as_table(self) -> DataTable:
        """Return a view of the mapping with its keys as columns, for a design formula."""
        keys = list(self.require_mapping())
        names = [str(key) for key in keys]
        return DataTable(self.label, names, lambda j: self.content[keys[j]], lambda i: f"row {i + 1}")


def to_table(source: DataTable | Document) -> DataTable:
    return source if isinstance(source, DataTable) else source.as_table()


@dataclass(frozen=True, eq=False)
class FilteredData:
    """The user's data, with the mask of the rows that remain after dropping missing values."""

    data: Any
    row_mask: np.ndarray
    """True for each remaining row."""


def open_data(data: Any, expected_names: Collection[str]) -> DataTable | Document:
    """Open a file or wrap an object. `expected_names` distinguish a table's header from a title."""
    label = _IN_MEMORY
    if isinstance(data, str | os.PathLike):
        label, path = str(data), Path(os.path.expanduser(data))  # noqa: PTH111 (never raises)
        suffix = path.suffix.lower()
        if suffix in (".xlsx", ".xlsm"):
            return read_workbook(path, label, expected_names)
        text = _read_text(path, label)
        if suffix in (".r", ".rdump") or R_DUMP_START.match(text):
            return Document(label, parse_dump(text, label))
        looks_like_json = suffix not in (".csv", ".tsv") and re.match(r"\s*[{[]", text)
        if suffix != ".json" and not looks_like_json and not re.match(r'\s*\{\s*"', text):
            return read_table(text, label, expected_names)
        data = parse_json(text, label)
    if hasattr(data, "columns") and not isinstance(data, Mapping):
        return _wrap_frame(data)
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data):
        keys = list({key: None for item in data for key in item})
        names = [str(key) for key in keys]
        return DataTable(
            label, names, lambda j: [item.get(keys[j]) for item in data], lambda i: f"record {i + 1}"
        )
    return Document(label, {} if data is None and label is _IN_MEMORY else data)


def _wrap_frame(frame: Any) -> DataTable:
    keys = list(frame.columns)
    is_pandas = hasattr(frame, "iloc")
    return DataTable(
        "The DataFrame",
        [str(key).strip() for key in keys],
        lambda j: frame.iloc[:, j] if is_pandas else frame[keys[j]],
        lambda row: f"row {row + 1}" + (f" (index {quote_value(frame.index[row])})" if is_pandas else ""),
    )


def _read_text(path: Path, label: str) -> str:
    try:
        if path.is_dir():
            raise DataError(f"{label} is a directory. Give the path of a data file.")
        # Bytes that are not UTF-8 stay distinct and harmless: they can only be in labels or unused text.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            too_large = path.stat().st_size > MAX_FILE_BYTES
            text = "" if too_large else file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        shown = label if label.isprintable() and len(label) < 300 else quote_value(label)
        raise DataError(f"Cannot read {shown}: {cause}. Check the data file's path.") from None
    if too_large or len(text) > MAX_FILE_BYTES:
        raise LimitExceededError(
            f"{label} is larger than the limit of 500 MB. Pass arrays from Python instead."
        )
    if "\0" in text:
        raise DataError(
            f"{label} is not UTF-8 text (an .xls workbook, a binary R data file, an archive or UTF-16?). "
            "Save it as .xlsx or 'CSV UTF-8' from a spreadsheet, or with write.csv() from R."
        )
    if not text or text.isspace():
        raise DataError(f"{label} is empty. Give a data file that holds the data.")
    return text
