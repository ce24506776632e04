"""Coding of label columns as Stan indexes: labels become 1, 2, ... in sorted order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bbstan.data.column_types import Column, ColumnType
from bbstan.data.declared import DataVariable
from bbstan.data.messages import format_names, quote_value
from bbstan.data.values import ParsedArray, describe_declaration
from bbstan.errors import DataError


def is_index(variable: DataVariable) -> bool:
    """Return True if `variable` is a one-dimensional integer array with `lower=1`."""
    starts_at_one = variable.lower is not None and variable.lower.text == "1"
    return variable.scalar == "int" and len(variable.shape) == 1 and starts_at_one


def get_index_codes(column: Column, variable: DataVariable) -> ParsedArray | None:
    """Return the codes of `column` for the index `variable`, or None if it is to be read as numbers."""
    labels = column.labels
    if labels is None or column.type in (ColumnType.NUMERIC, ColumnType.LOGICAL):
        return None
    if labels.is_categorical:
        return None if all(re.fullmatch(r"-?\d+|True|False", level) for level in labels.levels) else labels
    # Without a named upper bound, the declaration may be of a count and not of an index.
    has_named_bound = variable.upper is not None and bool(variable.upper.names)
    if column.type is ColumnType.MIXED or (column.type is ColumnType.QUANTITY and not has_named_bound):
        raise DataError(
            f"{labels.locate((column.example_row,))}: {quote_value(column.example)} is not a number, and "
            f"{describe_declaration(variable)}. The column holds {column.type.value}. Correct the value. If these "
            "are labels, rename them so that none is a number, or give a pandas categorical."
        )
    return labels


def get_observed_levels(parsed: ParsedArray) -> tuple[str, ...]:
    """Return the levels that occur in a coded column, in level order."""
    return tuple(parsed.levels[int(code) - 1] for code in np.unique(parsed.array[~np.isnan(parsed.array)]))


def recode_levels(parsed: ParsedArray, levels: tuple[str, ...]) -> ParsedArray:
    """Return the same labels, coded by their position in `levels`."""
    code_by_level = {level: code for code, level in enumerate(levels, 1)}
    new_codes = np.array([np.nan, *(code_by_level.get(level, np.nan) for level in parsed.levels)])
    return replace(parsed, array=new_codes[np.nan_to_num(parsed.array).astype(int)], levels=levels)


def merge_shared_levels(
    arrays: Mapping[str, ParsedArray], variables: Mapping[str, DataVariable]
) -> dict[str, ParsedArray]:
    """Return the coded arrays, with one coding for all indexes that share an upper bound."""
    by_bound: dict[str, list[str]] = {}
    for name in (name for name in arrays if arrays[name].levels):
        upper = variables[name].upper
        by_bound.setdefault(upper.text if upper and upper.names else f"only {name}", []).append(name)
    shared: dict[str, ParsedArray] = {}
    for names in by_bound.values():
        columns = [arrays[name] for name in names]
        levels = columns[0].levels
        if not all(column.is_categorical and column.levels == levels for column in columns):
            levels = tuple(sorted({level for column in columns for level in get_observed_levels(column)}))
            columns = [replace(column, is_categorical=False) for column in columns]
        shared |= {name: recode_levels(column, levels) for name, column in zip(names, columns, strict=True)}
    _reject_conflicting_codings(
        {name: shared[name] for key, (name, *_) in by_bound.items() if key == f"only {name}"}
    )
    return shared


def _reject_conflicting_codings(unbounded: Mapping[str, ParsedArray]) -> None:
    """Raise DataError if indexes with no named bound give one label different codes.

    Nothing then says whether they index the same groups.
    """
    seen: dict[str, tuple[str, int]] = {}
    for name, column in unbounded.items():
        for code, level in enumerate(() if column.is_categorical else column.levels):
            other, other_code = seen.setdefault(level, (name, code))
            if other_code != code:
                raise DataError(
                    f"{column.locate(())}: {format_names([level])} would get another code here than in {other}. "
                    "Declare each with a named bound such as upper=J, the same one if they index the same groups."
                )


def describe_coding(name: str, levels: tuple[str, ...]) -> str:
    """Return a note that gives the code of each level."""
    pairs = [f"{code} = {level}" for code, level in enumerate(levels, 1)]
    if len(pairs) > 8:
        pairs = [*pairs[:4], "...", pairs[-1]]
    return f"{name} is coded {', '.join(pairs)}.{describe_similar_levels(levels)}"


def describe_similar_levels(levels: tuple[str, ...]) -> str:
    """Return a sentence, with a leading space, on levels that may be one label in two spellings; or ""."""
    keys = [
        re.sub(r"[\s\xad\u200b-\u200f\u2060\ufeff]", "", unicodedata.normalize("NFKC", level))
        .casefold()
        .rstrip(".")
        for level in levels
    ]
    counts = Counter(keys)
    similar = [level for level, key in zip(levels, keys, strict=True) if counts[key] > 1]
    if not similar:
        return ""
    return f" {format_names(similar)} differ only in letter case, spacing or punctuation, and are separate levels."
