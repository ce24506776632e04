"""Columns that no Stan declaration describes: `cluster` or `strata` labels, and a study's observations."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bbstan.data.cells import is_number
from bbstan.data.column_types import NESTED_TYPES, ColumnType, classify_column, encode_labels
from bbstan.data.json_text import DUPLICATE_KEY
from bbstan.data.messages import format_names
from bbstan.data.sources import FilteredData, open_data
from bbstan.data.table import DataTable
from bbstan.data.values import (
    FILL_OR_REMOVE_ADVICE,
    Locator,
    ParsedArray,
    describe_shape,
    is_null,
    make_element_locator,
    to_numbers,
)
from bbstan.errors import DataError
from bbstan.runtime.console import log_message

_ROW_NAMES = re.compile(r"|_row|Unnamed: 0|\.\.\.1|row\.?names?", re.IGNORECASE)


def read_column(data: Any, name: str) -> np.ndarray | None:
    """Return the column or key `name` as one label for each row, or None if `data` has no such name."""
    row_mask = None
    if isinstance(data, FilteredData):
        data, row_mask = data.data, data.row_mask
    source = open_data(data, [name])
    if isinstance(source, DataTable):
        index = source.find_column(name)
        if index is None:
            return None
        raw, locate, column = (
            source.get_cells(index),
            source.make_locator(index),
            source.classify_column(index),
        )
    elif name in source.require_mapping():
        raw, locate = source.content[name], make_element_locator(source.label, name)
        column = classify_column(raw, locate)
    else:
        return None
    cells = ParsedArray(_to_flat_array(raw, locate), locate)
    labels = column.labels
    if row_mask is not None and len(cells.array) == len(row_mask):
        cells = cells.take_indices(np.flatnonzero(row_mask), 0)
        labels = labels and labels.take_indices(np.flatnonzero(row_mask), 0)
    if cells.array.dtype.kind in "biuf":
        return cells.require_complete(FILL_OR_REMOVE_ADVICE).array.copy()
    items = cells.array.tolist()
    if isinstance(source, DataTable) and source.notation:
        # Only plain integers become numbers: 1.1 and 1.10, or 7 and 007, are different labels.
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", item.strip()) for item in set(items)):
            return np.array(list(map(int, items)), dtype=np.int64)
    elif column.type is not ColumnType.DATE and all(
        isinstance(item, int | float | np.number) for item in items
    ):
        return ParsedArray(np.array(items), cells.locate).require_complete(FILL_OR_REMOVE_ADVICE).array
    labels = labels or encode_labels(
        ["" if is_null(item) else str(item) for item in items], cells.locate, lambda _: False
    )
    codes = labels.require_complete(FILL_OR_REMOVE_ADVICE).array.astype(int)
    # Objects, since a fixed-width string array would pad every row to the longest label.
    return np.array(labels.levels, dtype=object)[codes - 1]


def _to_flat_array(raw: Any, locate: Locator) -> np.ndarray:
    """Return `raw` as a one-dimensional array of numbers or objects, with None for a masked element."""
    if raw is DUPLICATE_KEY:
        to_numbers(raw, locate)  # raises the error for a duplicate key
    if isinstance(raw, np.ma.MaskedArray):
        raw = raw.tolist()
    if hasattr(raw, "__array__"):
        array = np.atleast_1d(np.asarray(raw))
    else:
        array = np.fromiter(raw if isinstance(raw, list | tuple | range) else [raw], dtype=object)
    item_types = set(map(type, array)) if array.dtype == object else set()
    if array.ndim != 1 or any(issubclass(item_type, NESTED_TYPES) for item_type in item_types):
        raise DataError(f"{locate(())}: not a flat list. Give one label for each observation.")
    return array


def read_observations(data: Any, name: str) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the finite observations called `name`, and a mapping's other keys except `N`."""
    source = open_data(data, [name])
    others: dict[str, Any] = {}
    if isinstance(source, DataTable):
        parsed = source.read_numbers(_find_observation_column(source, name))
    else:
        raw = source.content
        if isinstance(raw, Mapping):
            key = _find_observation_key(raw, name, source.label)
            others = {other: _parse_setting(raw[other], source.label, other) for other in raw if other != key}
            raw = raw[key]
        locate = make_element_locator(source.label, name)
        parsed = ParsedArray(to_numbers(raw, locate), locate)
    array = parsed.array
    if not array.size:
        raise DataError(f"{parsed.locate(())}: there are no observations. Give at least one.")
    if array.size != max(array.shape, default=1) or array.dtype.kind == "c":
        raise DataError(f"{parsed.locate(())}: {describe_shape(array.shape)}. Give one list of real numbers.")
    parsed.require_complete(FILL_OR_REMOVE_ADVICE).reject_where(
        np.isinf(array), "VALUE is not finite. Correct it or remove that observation."
    )
    if "N" in others:
        locate = make_element_locator(source.label, "N")
        stated = ParsedArray(to_numbers(others.pop("N"), locate), locate)
        cause = f"it is VALUE, but {name} has {describe_shape((array.size,))}. Correct N or remove it."
        stated.reject_where(stated.array != array.size, cause)
    return array.astype(np.float64).ravel(), others


def _find_observation_key(values: Mapping[Any, Any], name: str, label: str) -> Any:
    keys = [name] if name in values else [key for key in values if str(key).strip().lower() == name.lower()]
    if len(keys) != 1:
        raise DataError(
            f"{label} has no {name}; it has {format_names(values) or 'no names'}. Name the observations {name}."
        )
    return keys[0]


def _parse_setting(value: Any, label: str, name: str) -> Any:
    """Convert jsonlite's `[0.8]` or numeric text to a number. Return any other value unchanged."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is DUPLICATE_KEY or (isinstance(value, str) and "," not in value and is_number(value)):
        return to_numbers(value, make_element_locator(label, name)).item()
    return value


def _find_observation_column(table: DataTable, name: str) -> int:
    named = table.find_column(name)
    if named is not None and not table.is_r_row_names(named):
        return named
    candidates = [
        j
        for j in range(len(table.names))
        if _has_numbers(table, j)
        and not _is_row_names(table, j)
        and not (table.compute_row_increments(j) == 1).all()
    ]
    if len(candidates) > 1:
        shown = format_names(table.names[j] or f"column {j + 1}" for j in candidates)
        raise DataError(
            f"{table.label} has several columns of numbers ({shown}). Name the observations' column {name}."
        )
    if not candidates and named is None and len(table.names) != 1:
        # If there is no other candidate, a column 1, 2, 3 beside the row names holds the observations.
        candidates = [j for j in range(len(table.names)) if not _is_row_names(table, j)]
        if len(candidates) != 1 or table.names[candidates[0]].lower() == "id":
            raise DataError(
                f"{table.label} has no column of observations among {format_names(table.names) or 'none'}. "
                f"Name that column {name}."
            )
    column = candidates[0] if candidates else named or 0
    if column != named and any(table.names):
        log_message(f"{table.locate_cell(column)} is taken as the observations.")
    return column


def _has_numbers(table: DataTable, column: int) -> bool:
    """Return True if any cell is a number, so that a column with one invalid cell is still a candidate."""
    texts = map(str, table.get_cells(column))
    return any(is_number(text) and text.strip().lower() not in ("true", "false") for text in texts)


def _is_row_names(table: DataTable, column: int) -> bool:
    name = table.names[column]
    return bool(_ROW_NAMES.fullmatch(name) and (name or column == 0) and any(table.names))
